import subprocess
import sys
import time

import harness
import psutil
import pytest
from gpu_check import check, order, report, stage

from lightning_megatrain import plan
from lightning_megatrain.units import parse_count

SUITE = """
import os

def test_passes(): pass
def test_fails(): assert 1 + 1 == 3
def test_imports(): raise ModuleNotFoundError("No module named 'peft'")
def test_dies(): os._exit(7)
def test_later(): pass
"""


def test_a_stage_and_its_workers_end_at_the_deadline():
    ran = stage.run(["sh", "-c", "sleep 60 & echo $!; wait"], time.monotonic() + 0.5)
    assert ran.code is None and ran.seconds < 10 and "Cut off" in report.status(ran)
    with pytest.raises(psutil.NoSuchProcess):
        for _ in range(100):
            if psutil.Process(int(ran.output)).status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(int(ran.output))
            time.sleep(0.05)


def test_the_report_keeps_the_outcomes_of_a_run_that_did_not_finish(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    outcomes = tmp_path / "outcomes"
    command = [sys.executable, "-m", "pytest", "-p", "gpu_check.outcomes", f"--outcomes={outcomes}", tmp_path]
    ran = stage.run([*command, f"--rootdir={tmp_path}"], time.monotonic() + 60, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    section, sound = report.tests(ran, outcomes)
    assert not sound and "1 cut off, 1 failed, 1 lacks a library, 1 not reached, 1 passed" in section
    assert "assert (1 + 1) == 3" in section and "test_dies" in section


@pytest.mark.parametrize("gpu, ram", [(6, 12), (23, 60), (78, 120), (139, 1000)])
def test_the_benchmark_is_sized_for_the_machine(gpu, ram):
    flags = check.bench_flags({"device": "GPU", "device_free": gpu * 2**30, "ram_free": ram * 2**30})
    flags = dict(zip(flags[::2], flags[1::2], strict=True))
    assert 8192 <= flags["--length"] * flags["--batch-size"] * flags["--accumulate"] <= 16384
    assert 10**8 < parse_count(flags["--params"]) < ram * 2**30 / 24


@pytest.mark.parametrize("gpu, ram", [(6, 8), (9.5, 13), (23, 60)])
def test_the_long_context_fits_the_machine(gpu, ram):
    machine = {"device": "GPU", "device_free": int(gpu * 2**30), "ram_free": ram * 2**30, "formats": []}
    *_, (_, _, flags) = check.further_benchmarks(machine)
    flags = dict(zip(flags[::2], flags[1::2], strict=True))
    sizes = dict(device_memory=machine["device_free"], host_memory=machine["ram_free"], batch_size=1)
    assert plan(params=flags["--params"], length=flags["--length"], gpu="3080", **sizes).presets["exact"].fits


def test_each_feature_that_needs_a_card_is_among_the_first_tests():
    for start in order.FIRST + order.LAST:
        path, _, name = start.partition("::")
        assert (harness.ROOT / path).exists() and (not name or f"def {name}" in (harness.ROOT / path).read_text())
    names = [f"{start}_{end}" for start in (order.LAST[0], "other", *order.FIRST) for end in ("a", "inductor")]
    found = order.ordered(names)
    assert sorted(found) == sorted(names) and found[-1].startswith(order.LAST[0])
    assert found[: len(order.FIRST)] == [f"{start}_inductor" for start in order.FIRST]


@pytest.mark.thorough
def test_without_a_gpu_it_says_so_in_one_line(tmp_path):
    command = [sys.executable, "-m", "gpu_check", "--report", tmp_path / "report.md"]
    ran = subprocess.run(command, env=harness.child_environment() | {"CUDA_VISIBLE_DEVICES": ""}, **harness.CAPTURE)
    assert ran.returncode == 2 and ran.stderr.count("\n") == 1 and "no CUDA GPU" in ran.stderr


@pytest.mark.thorough
@pytest.mark.simulated
def test_a_rehearsal_keeps_its_deadline_and_writes_a_report(tmp_path):
    path, start = tmp_path / "report.md", time.monotonic()
    check.main(["--device", "sim", "--seconds", "20", "--report", str(path)])
    assert time.monotonic() - start < 30
    text = path.read_text()
    assert "(simulated)" in text and "Cut off at its deadline" in text and "Not started" in text
