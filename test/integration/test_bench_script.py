"""scripts/bench.py measures, reports, and keeps off what it was not given. No figure is judged."""

import json
import re
import subprocess

import pytest

from harness import ROOT, unavailable
from pollux_bench import plot, report
from pollux_bench.results import Plot, Results


@pytest.fixture
def bench(build, tmp_path):
    def run(*args, status=0):
        argv = [ROOT / "scripts/bench.py", "--build", build, "-o", tmp_path, "-t0.1", "-n1", *args]
        done = subprocess.run(argv, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stderr
        if status == 2:
            return done.stderr
        return {
            e["name"]: e for e in json.loads((tmp_path / "results.json").read_text())["experiments"]
        }

    return run


def series_of(experiment):
    return {(p["title"], s["label"]): s["points"] for p in experiment["plots"] for s in p["series"]}


def test_a_peer_takes_turns_on_a_named_drive(bench, build, tmp_path):
    drive = tmp_path / "drive"
    drive.write_bytes(bytes(8 << 20))
    flags = ["--quick", "--no-guests", "--drive", drive, "--peer", f"<b>={build}/bin"]
    results = bench("target-tcp", "target-rdma", *flags)
    for label in ("pollux", "<b>"):
        assert (
            series_of(results["target-tcp"])["TCP, 4 KiB random", f"{label} read"][0]["median"] > 0
        )
    assert any(drive.read_bytes())
    assert "--rdma-address" in results["target-rdma"]["not_repeated"][0]["why"]
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt; read" in page and "<b>" not in page
    assert "<svg" in page and not re.search(r"<script|href=|src=", page)


@pytest.mark.full
def test_every_experiment_gives_figures(bench, sanitized):
    if sanitized:
        unavailable("a fio that can load a sanitized plugin")
    results = bench("--quick")
    assert len(results) == 9
    for name, experiment in results.items():
        assert experiment["plots"] or (name == "network" and experiment["not_repeated"])
        assert all(p["median"] > 0 for points in series_of(experiment).values() for p in points)
    assert all(p["emulated"] for p in results["kernel"]["plots"] + results["target-rdma"]["plots"])


def test_a_daemon_that_fails_is_reported(bench, tmp_path):
    broken = tmp_path / "nvmf_tgt"
    broken.write_text('#!/bin/sh\necho "out of luck"\n[ "$1" = --version ]\n')
    broken.chmod(0o755)
    results = bench("target-tcp", "--quick", "--peer", f"broken={tmp_path}", status=1)
    assert "nvmf_tgt logged:\nout of luck" in results["target-tcp"]["failures"][0]


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["nonsense"], "no experiment 'nonsense'"),
        (["--drive", "/no/such/drive"], "/no/such/drive: No such file"),
        (["--target-cores", "9000"], "core 9000 cannot be used"),
        (["--load-cores", "3-1"], "runs backwards"),
        (["--address", "example"], "invalid address"),
        (["--peer", "x=/"], "nvmf_tgt"),
    ],
)
def test_bad_arguments_are_named(bench, args, complaint):
    assert complaint in bench(*args, status=2)


def test_median_and_spread():
    results = Results("name", "summary")
    for y in (90, 100, 130):
        results.add(Plot("title", "x", "y"), "series", 1, y)
    [point] = series_of(results.as_json())["title", "series"]
    assert (point["median"], point["spread"]) == (100, 0.4)
    assert "100 <small>40%</small>" in "".join(report.section(results.as_json()))


@pytest.mark.parametrize(
    ("value", "shown"), [(0.25, "0.25"), (999.7, "1 k"), (12345, "12.3 k"), (999_600, "1 M")]
)
def test_figures_are_short(value, shown):
    assert plot.short(value) == shown
