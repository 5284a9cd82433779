"""rpc_http_proxy.py: one POST a connection, with Basic authentication, relayed to the socket."""

from __future__ import annotations

import argparse
import asyncio
import base64
import contextlib
import hmac
import http.client
import io
import json
import os
import re
import signal
import ssl
import sys
import time
from email.message import Message
from http import HTTPStatus
from pathlib import Path

MAX_HEAD_BYTES = 16 << 10
MAX_BODY_BYTES = 16 << 20  # the daemon's own limit
MAX_STRANGERS = 128
HEAD_SECONDS = 2
# A body, or a reply, has HEAD_SECONDS and what it would take at this rate.
MIN_BYTES_PER_SECOND = 64 << 10
LINGER_SECONDS = 0.5
LOG_LINES_PER_SECOND = 10


class RefusalError(Exception):
    def __init__(self, status: HTTPStatus, why: str) -> None:
        super().__init__(why)
        self.status = status


def too_large() -> RefusalError:
    why = f"A request may have at most {MAX_BODY_BYTES >> 20} MiB."
    return RefusalError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, why)


def parse_head(head: bytes) -> tuple[bytes, Message]:
    line, _, fields = head.partition(b"\r\n")
    request = re.fullmatch(rb"([A-Z]+) \S+ HTTP/1\.[01]", line)
    if not request:
        raise RefusalError(HTTPStatus.BAD_REQUEST, "This is not an HTTP/1 request.")
    try:
        return request[1], http.client.parse_headers(io.BytesIO(fields))
    except http.client.HTTPException:
        why = "There are too many headers."
        raise RefusalError(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, why) from None


def body_length(headers: Message) -> int | None:
    """None for a body in chunks."""
    lengths = [str(value).strip() for value in headers.get_all("Content-Length", [])]
    codings = [str(value).strip().lower() for value in headers.get_all("Transfer-Encoding", [])]
    if codings == ["chunked"] and not lengths:
        return None
    if codings or len(lengths) != 1 or not re.fullmatch("[0-9]{1,30}", lengths[0]):
        status = HTTPStatus.BAD_REQUEST if codings or lengths else HTTPStatus.LENGTH_REQUIRED
        raise RefusalError(status, "Give one Content-Length, or send the body in chunks.")
    if int(lengths[0]) > MAX_BODY_BYTES:
        raise too_large()
    return int(lengths[0])


def seconds_for(byte_count: int) -> float:
    return HEAD_SECONDS + byte_count / MIN_BYTES_PER_SECOND


class BodyReader:
    """Its deadline moves on with what has arrived, and not with what was promised."""

    def __init__(self, reader: asyncio.StreamReader, deadline: asyncio.Timeout) -> None:
        self.reader, self.deadline = reader, deadline
        self.began = asyncio.get_running_loop().time()
        self.body = bytearray()

    async def take(self, count: int) -> None:
        end = len(self.body) + count
        if end > MAX_BODY_BYTES:
            raise too_large()
        while len(self.body) < end:
            self.body += await self.reader.readexactly(min(end - len(self.body), 16 << 10))
            self.deadline.reschedule(self.began + seconds_for(len(self.body)))

    async def take_chunks(self) -> None:
        broken = RefusalError(HTTPStatus.BAD_REQUEST, "A chunk of the body is malformed.")
        while size := re.match(rb"([0-9a-fA-F]{1,16})[;\r]", await self.reader.readuntil(b"\r\n")):
            if not int(size[1], 16):
                return
            await self.take(int(size[1], 16))
            if await self.reader.readexactly(2) != b"\r\n":
                break
        raise broken


def response(status: HTTPStatus, body: bytes) -> bytes:
    kind = "application/json" if status == HTTPStatus.OK else "text/plain; charset=utf-8"
    lines = [
        f"HTTP/1.1 {status.value} {status.phrase}",
        f"Content-Type: {kind}",
        f"Content-Length: {len(body)}",
        "Connection: close",
    ]
    if status == HTTPStatus.UNAUTHORIZED:
        lines.append('WWW-Authenticate: Basic realm="pollux"')
    if status == HTTPStatus.METHOD_NOT_ALLOWED:
        lines.append("Allow: POST, HEAD")
    return "\r\n".join([*lines, "", ""]).encode() + body


class Proxy:
    def __init__(self, socket_path: str, credentials: bytes) -> None:
        self.socket_path = socket_path
        self.token = base64.b64encode(credentials)
        # Connections that have not shown the password, oldest first.
        self.strangers: dict[asyncio.StreamWriter, None] = {}
        self.log_second, self.log_count = 0, 0

    def log(self, text: str) -> None:
        second = int(time.monotonic())
        self.log_count = self.log_count + 1 if second == self.log_second else 1
        self.log_second = second
        if self.log_count <= LOG_LINES_PER_SECOND:
            with contextlib.suppress(OSError):
                print(text, file=sys.stderr, flush=True)

    def check_password(self, headers: Message) -> None:
        scheme, _, token = str(headers.get("Authorization", "")).partition(" ")
        is_right = hmac.compare_digest(token.strip().encode(errors="replace"), self.token)
        if scheme.lower() != "basic" or not is_right:
            raise RefusalError(HTTPStatus.UNAUTHORIZED, "Wrong user or password.")

    async def receive(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> bytes | None:
        """The body; None for HEAD, which tells anyone that the proxy is up."""
        async with asyncio.timeout(HEAD_SECONDS) as deadline:
            method, headers = parse_head(await reader.readuntil(b"\r\n\r\n"))
            if method == b"HEAD":
                return None
            self.check_password(headers)
            self.strangers.pop(writer, None)
            if method != b"POST":
                raise RefusalError(HTTPStatus.METHOD_NOT_ALLOWED, "POST a JSON-RPC request.")
            length, body = body_length(headers), BodyReader(reader, deadline)
            deadline.reschedule(body.began + HEAD_SECONDS)
            if str(headers.get("Expect", "")).lower() == "100-continue":
                writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await (body.take_chunks() if length is None else body.take(length))
            return bytes(body.body)

    async def relay(self, request: bytes) -> bytes:
        """The daemon closes once it has answered, so a notification gives no bytes."""
        try:
            json.loads(request)
        except (ValueError, RecursionError):
            raise RefusalError(HTTPStatus.INTERNAL_SERVER_ERROR, "The body is not JSON.") from None
        try:
            reader, writer = await asyncio.open_unix_connection(self.socket_path)
            with contextlib.closing(writer):
                writer.write(request)
                writer.write_eof()
                reply = await reader.read()
        except OSError as error:
            why = f"Cannot reach the daemon at {self.socket_path}: {error.strerror}."
            raise RefusalError(HTTPStatus.INTERNAL_SERVER_ERROR, why) from None
        if not reply.endswith(b"\n") and wants_reply(json.loads(request)):
            why = "The daemon closed the connection without a reply."
            raise RefusalError(HTTPStatus.INTERNAL_SERVER_ERROR, why)
        return reply

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bytes:
        try:
            request = await self.receive(reader, writer)
            return response(HTTPStatus.OK, b"" if request is None else await self.relay(request))
        except RefusalError as error:
            refusal = error
        except TimeoutError:
            refusal = RefusalError(HTTPStatus.REQUEST_TIMEOUT, "The request came too slowly.")
        except asyncio.LimitOverrunError:
            status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
            refusal = RefusalError(status, f"Headers may have {MAX_HEAD_BYTES >> 10} KiB.")
        peer = writer.get_extra_info("peername") or ["a client"]
        self.log(f"{refusal.status.value} for {peer[0]}: {refusal}")
        return response(refusal.status, os.fsencode(f"{refusal}\n"))

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self.strangers) >= MAX_STRANGERS:
            oldest = next(iter(self.strangers))
            del self.strangers[oldest]
            oldest.transport.abort()
        self.strangers[writer] = None
        # The client has gone, or the proxy is stopping.
        with contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            await deliver(reader, writer, await self.answer(reader, writer))
        self.strangers.pop(writer, None)
        writer.transport.abort()


def wants_reply(request: object) -> bool:
    calls = request if isinstance(request, list) else [request]
    return any(not isinstance(call, dict) or call.get("id") is not None for call in calls)


async def deliver(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, data: bytes) -> None:
    writer.transport.set_write_buffer_limits(0)
    async with asyncio.timeout(seconds_for(len(data))):
        writer.write(data)
        if not writer.can_write_eof():
            writer.close()
            await writer.wait_closed()
            return
        await writer.drain()
    # To close over bytes that were not read resets the connection, and may lose the answer.
    writer.write_eof()
    async with asyncio.timeout(LINGER_SECONDS):
        while await reader.read(1 << 16):
            pass


def port_number(text: str) -> int:
    if not 0 < int(text) < 1 << 16:
        raise ValueError(text)
    return int(text)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=Path(sys.argv[0]).name,
        description="Relays JSON-RPC from HTTP or HTTPS to a Pollux daemon's socket.",
    )
    add = parser.add_argument
    add("host", help="the address to listen on")
    add("port", type=port_number, help="the port")
    add("user", help="the user name that clients must give")
    add("password", nargs="?", help="and their password")
    add("-s", dest="socket", default="/var/tmp/spdk.sock", help="the daemon's socket (%(default)s)")
    add("-c", dest="cert", help="a PEM file with a certificate and its key: serve HTTPS")
    add("--password-file", metavar="FILE", help="read the password there, where ps cannot see it")
    args = parser.parse_intermixed_args(argv)
    if (args.password is None) == (args.password_file is None):
        parser.error("give either a password or --password-file")
    return args


def credentials_of(args: argparse.Namespace) -> bytes:
    if args.password_file is None:
        return os.fsencode(f"{args.user}:{args.password}")
    password = Path(args.password_file).read_bytes().rstrip(b"\r\n")
    if not password:
        raise OSError(f"{args.password_file} is empty")
    return os.fsencode(args.user) + b":" + password


def tls_context(path: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(path)
    except OSError as error:
        raise OSError(f"{path} must hold a certificate and its key, in PEM ({error})") from None
    return context


async def run(args: argparse.Namespace) -> None:
    server = await asyncio.start_server(
        Proxy(args.socket, credentials_of(args)).serve,
        args.host,
        args.port,
        limit=MAX_HEAD_BYTES,
        backlog=1024,
        ssl=tls_context(args.cert) if args.cert else None,
        ssl_handshake_timeout=HEAD_SECONDS if args.cert else None,
    )
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    print(f"Started the RPC proxy on {args.host} port {args.port}", flush=True)
    await stop.wait()
    server.close()


def main(argv: list[str]) -> int:
    args = parse_arguments(argv)
    try:
        asyncio.run(run(args))
    except OSError as error:
        print(f"{Path(sys.argv[0]).name}: cannot start: {error}", file=sys.stderr)
        return 1
    return 0
