"""The distribution's fio with build/fio/spdk_bdev."""

import json
import os
import subprocess

import pytest

from harness import RpcClient, unavailable, wait_for
from harness.scripted_target import NQN, ScriptedTarget
from harness.util import DIE_WITH_PARENT, plugin_env

RAM_DISKS = "[Malloc]\nNumberOfLuns 3\nLunSizeInMB 2\n[Null]\nDev Null0 1 4096\n"
VERIFY = "rw=randwrite\nbsrange=512-64k\niodepth=16\nverify=crc32c\nverify_state_save=0\n"


class Fio:
    def __init__(self, plugin, folder, env):
        self.plugin, self.folder, self.env = plugin, folder, env

    def start(self, conf, jobs, option="spdk_conf", preload=False):
        (self.folder / "conf").write_text(conf)
        engine = "spdk_bdev" if preload else self.plugin
        shared = f"[global]\nioengine={engine}\n{option}=conf\nspdk_mem=128\nthread=1\n"
        (self.folder / "jobs").write_text(shared + jobs)
        env = os.environ | self.env
        if preload:
            env["LD_PRELOAD"] += f" {self.plugin}"
        return subprocess.Popen(
            [*DIE_WITH_PARENT, "fio", "--output-format=json", "--output=output", "jobs"],
            cwd=self.folder,
            env=env,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process, fails=False):
        errors = process.communicate(timeout=60)[1]
        assert process.returncode >= 0 and bool(process.returncode) == fails, errors
        assert "Sanitizer" not in errors, errors
        output = (self.folder / "output").read_text()
        return errors + output if fails else json.loads(output[output.index("{") :])["jobs"]

    def __call__(self, *args, fails=False, **options):
        return self.finish(self.start(*args, **options), fails)


@pytest.fixture
def fio(build, tmp_path):
    plugin = build / "fio/spdk_bdev"
    if not plugin.exists():
        pytest.skip("the plugin was not built")
    env = plugin_env(plugin)
    if "libtsan" in env["LD_PRELOAD"]:
        unavailable("a fio that is built with ThreadSanitizer")
    return Fio(plugin, tmp_path, env)


def test_jobs_side_by_side_and_one_after_another(fio):
    jobs = fio(
        RAM_DISKS,
        VERIFY + "[a]\nfilename=Malloc0:Malloc1\n[b]\nfilename=Malloc2\ncreate_serialize=0\n"
        "[later]\nstonewall\nfilename=Malloc2\nrw=read\n"
        "bsrange=4k-4k\nexec_prerun=true\nverify=0\n",
        preload=True,
    )
    assert [job["error"] for job in jobs] == [0, 0, 0]
    assert jobs[0]["write"]["io_bytes"] == jobs[0]["read"]["io_bytes"] > 3 << 20
    assert jobs[2]["read"]["io_bytes"] == 2 << 20


def test_writes_flushes_fua_and_trims_reach_an_nvme_disk(fio):
    with ScriptedTarget() as target:
        target.identify_fields = [(520, 2, 4)]  # it takes Dataset Management
        where = {"trtype": "TCP", "traddr": "127.0.0.1", "trsvcid": str(target.port), "subnqn": NQN}
        call = {"method": "bdev_nvme_attach_controller", "params": {"name": "Nvme0", **where}}
        conf = json.dumps({"subsystems": [{"subsystem": "bdev", "config": [call]}]})
        jobs = "filename=Nvme0n1\nsize=64k\n[a]\nrw=write\niodepth=4\nbuffer_pattern=0x5a\n"
        jobs += "end_fsync=1\n[b]\nstonewall\nrw=write\nsync=1\nsize=4k\nbuffer_pattern=0x11\n"
        fio(conf, jobs + "[c]\nstonewall\nrw=trim\noffset=64k\nsize=4k\n", "spdk_json_conf")
        assert target.disk[:65536] == b"\x11" * 4096 + b"\x5a" * 61440
        with_fua = [bool(r.cdw12 >> 30) for r in target.requests if r.is_write]
        assert with_fua == [False] * 16 + [True]
        assert {0, 9} <= {r.opcode for r in target.requests if r.is_io}


@pytest.mark.parametrize("pace", ["iodepth=8", "thinktime=100ms"], ids=["busy", "mostly away"])
def test_rpc_is_served_during_a_job_and_a_deleted_disk_ends_it(fio, pace):
    job = f"spdk_rpc_listen_addr=rpc\n[a]\nfilename=Null0\ntime_based\nruntime=600\n{pace}\n"
    process, client = fio.start(RAM_DISKS, job), RpcClient(fio.folder / "rpc")
    wait_for((fio.folder / "rpc").exists)
    wait_for(lambda: client.bdev_get_iostat(name="Null0")["bdevs"][0]["num_read_ops"])
    client.bdev_null_resize(name="Null0", new_size=2)
    client.call("bdev_null_delete", name="Null0")
    assert "No such device" in fio.finish(process, fails=True)


@pytest.mark.parametrize(
    ("job", "complaint"),
    [
        ("filename=Nothing", "Nothing"),
        ("filename=Null0\nthread=0", "needs thread=1"),
        ("filename=Null0\nbs=512", "block size of Null0, 4096"),
        ("filename=Null0\nspdk_json_conf=conf", "Give one of"),
        ("filename=Null0\nzone_append=1", "no zoned"),
        ("filename=Null0\nrw=write\nverify=crc32c\nverify_state_save=0", "verify"),
    ],
    ids=range(6),
)
def test_a_job_that_cannot_work_says_why(fio, job, complaint):
    assert complaint in fio(RAM_DISKS, f"[a]\n{job}\n", fails=True)
