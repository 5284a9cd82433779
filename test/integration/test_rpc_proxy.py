"""rpc_http_proxy.py, as spdk-csi and Cinder call it, and as a stranger might."""

import base64
import contextlib
import http.client
import json
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ROOT, free_port
from harness.metrics import connect, exchange, read_reply, trickle
from harness.util import DIE_WITH_PARENT

PROXY = (*DIE_WITH_PARENT, sys.executable, ROOT / "scripts/rpc_http_proxy.py")
TOKEN = "Basic " + base64.b64encode("spdkcsiuser:päss:word".encode()).decode()
STRANGER = b"POST / HTTP/1.1\r\nHost: x\r\n"
FRIEND = STRANGER + f"Authorization: {TOKEN}\r\n".encode()
VERSION = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "spdk_get_version"}).encode()


@contextlib.contextmanager
def proxy(*arguments):
    port = free_port()
    argv = [*PROXY, "127.0.0.1", str(port), "spdkcsiuser", *arguments]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert b"Started" in process.stdout.readline(), process.stderr.read()
            yield port
        finally:
            process.terminate()
        log = process.communicate()[1].decode()
    assert process.returncode == 0 and "Traceback" not in log and "ss:word" not in log, log


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon("nvmf_tgt")


@pytest.fixture(scope="module")
def port(daemon):
    with proxy("päss:word", "-s", daemon.socket_path) as port:
        yield port


@pytest.fixture(scope="module", autouse=True)
def slow_clients(port):
    """They start first, so that their two seconds pass beside the other tests."""
    starts = (STRANGER + b"X: ", FRIEND + b"Content-Length: 16000000\r\n\r\n")
    with ThreadPoolExecutor() as pool:
        yield [pool.submit(trickle, port, start) for start in starts]


def post(connection, body, token=TOKEN):
    with contextlib.closing(connection):
        connection.request("POST", "/", body, {"Authorization": token})
        reply = connection.getresponse()
        return reply.status, reply.read()


def send(port, body, **options):
    return post(http.client.HTTPConnection("127.0.0.1", port, timeout=60), body, **options)


def test_calls_errors_batches_and_notifications_are_relayed(daemon, port):
    def call(request):
        status, body = send(port, json.dumps(request, ensure_ascii=False).encode())
        assert status == 200
        return json.loads(body or "null")

    disk = {"name": "dïsk", "num_blocks": 8, "block_size": 512}
    assert call({"method": "bdev_null_create", "params": disk}) is None
    found = {"id": "a", "method": "bdev_get_bdevs", "params": {"name": "dïsk"}}
    assert call(found)["result"][0]["num_blocks"] == 8
    missing = {"id": 2, "method": "bdev_get_bdevs", "params": {"name": "none"}}
    assert call(missing)["error"]["message"] == "No such device"
    assert [reply["id"] for reply in call([found, missing] * 500)] == ["a", 2] * 500


def test_a_body_may_come_in_chunks_or_after_a_continue(port):
    assert b'"version"' in send(port, iter([VERSION[:9], VERSION[9:]]))[1]
    connection = connect(port)
    connection.sendall(
        FRIEND + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(VERSION)
    )
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(VERSION)
    assert read_reply(connection)[0] == 200


def test_nothing_runs_without_the_password(daemon, port):
    disk = {"name": "stolen", "num_blocks": 8, "block_size": 512}
    body = json.dumps({"id": 1, "method": "bdev_null_create", "params": disk})
    for token in (
        "",
        "Basic",
        TOKEN[:-4],
        TOKEN + "AAAA",
        TOKEN.replace("Basic", "Bearer"),
        "Basic é",
    ):
        assert send(port, body, token=token)[0] == 401
    assert daemon.refused("bdev_get_bdevs", name="stolen")


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"HEAD / HTTP/1.0\r\n\r\n", 200),
        (STRANGER + b"Content-Length: 99999999999\r\n\r\n", 401),
        (FRIEND + b"Content-Length: 16777217\r\n\r\n", 413),
        (FRIEND + b"Transfer-Encoding: chunked\r\n\r\nffffffff\r\n", 413),
        (FRIEND + b"Transfer-Encoding: chunked\r\n\r\n-1\r\n", 400),
        (FRIEND + b"Content-Length: -1\r\n\r\n", 400),
        (FRIEND + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        (FRIEND + b"\r\n", 411),
        (FRIEND.replace(b"POST", b"GET") + b"\r\n", 405),
        (STRANGER + b"X: " + b"x" * 20000, 431),
        (STRANGER + b"X: x\r\n" * 200 + b"\r\n", 431),
        (b"\x16\x03\x01\r\n\r\n", 400),
        (FRIEND + b"Content-Length: 3\r\n\r\n{\xff}", 500),
        (FRIEND + b"Content-Length: 100000\r\n\r\n" + b"[" * 100000, 500),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_a_bad_request_is_refused_without_waiting_for_its_body(port, request_bytes, status):
    assert exchange(port, request_bytes)[0] == status


def test_https_a_password_file_and_a_missing_daemon(tmp_path):
    pem, password = tmp_path / "pem", tmp_path / "password"
    password.write_text("päss:word\n")
    make = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    with proxy("--password-file", password, "-c", pem, "-s", tmp_path / "none") as port:
        context = ssl.create_default_context(cafile=pem)
        status, body = post(
            http.client.HTTPSConnection("127.0.0.1", port, context=context), VERSION
        )
        assert status == 500 and b"Cannot reach the daemon" in body
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            send(port, VERSION)


def test_a_port_in_use_is_one_sentence(port):
    argv = [*PROXY, "127.0.0.1", str(port), "user", "password"]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "in use" in done.stderr


def test_slow_clients_are_cut_off(slow_clients):
    assert [client.result() for client in slow_clients] == [408, 408]


def test_idle_connections_keep_no_client_out(port):
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(connect(port))
        assert send(port, VERSION)[0] == 200
