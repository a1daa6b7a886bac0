import json
import subprocess
import sys

import harness
import pytest
from cli.test_bench import accelerator

from lightning_megatrain.cli import doctor
from lightning_megatrain.cli.flags import BENCHED
from lightning_megatrain.cli.main import main
from lightning_megatrain.estimates import machine
from lightning_megatrain.kernels.adam import AdamScalars

HEALTHY = dict(
    self_check=dict(passed=True),
    accelerator="cuda",
    precision="bf16-mixed",
    flops_per_second=165e12,
    upload_bytes_per_second=25e9,
    download_bytes_per_second=25e9,
    pins=True,
    pcie_width=[16, 16],
    ram_bytes_per_second=50e9,
    threads=8,
    free_host_bytes=60e9,
    host_bytes=64e9,
)


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(pcie_width=[4, 16]), "4 of the card's 16 lanes"),
        (dict(download_bytes_per_second=6e9), "27,500 tokens"),
        (dict(pins=False), "refuses to pin"),
        (dict(precision="16-mixed"), "no bf16"),
        (dict(free_host_bytes=14.1e9), "1.0B parameters fit under exact"),
        (dict(ram_bytes_per_second=9e9), "9.0 GB/s (threads: 8)"),
    ],
)
def test_each_weakness_gets_one_finding(change, message):
    assert not list(doctor.findings(HEALTHY))
    (finding,) = doctor.findings(HEALTHY | change)
    assert message in finding


def test_the_pcie_width_comes_from_linux(tmp_path):
    (folder := tmp_path / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
    (folder / "current_link_width").write_text("4\n")
    (folder / "max_link_width").write_text("16\n")
    assert doctor.pcie_width("0000:01:00.0", tmp_path) == [4, 16] and doctor.pcie_width(None, tmp_path) is None


@pytest.mark.simulated
def test_it_measures_the_simulated_card(capsys):
    import simdevice

    machine.measure.cache_clear()
    machine.gain.cache_clear()
    simdevice.configure(memory_bytes=2**28, link_bytes_per_second=6e9, flops_per_second=1e12, registrable_bytes=2**30)
    assert main(["doctor", "--accelerator", accelerator(), "--json"]) == 0
    machine.measure.cache_clear()
    machine.gain.cache_clear()
    facts = json.loads(capsys.readouterr().out)
    rates = facts["upload_bytes_per_second"], facts["download_bytes_per_second"]
    assert rates == pytest.approx((6e9, 6e9), rel=1e-9)  # Each is a difference of two readings of the clock.
    assert facts["flops_per_second"] == pytest.approx(1e12, rel=0.01) and facts["pins"]
    assert facts["matmul_gains"] == pytest.approx({"fp8": 2, "int8": 2}, rel=0.01)
    assert facts["self_check"]["passed"] and any("link is slow" in line for line in facts["findings"])


def test_a_wrong_update_fails_the_self_check(capsys, monkeypatch):
    assert main(["doctor", "--accelerator", "cpu"]) == 0
    assert "passed" in (printed := capsys.readouterr().out) and "No GPU is in use" in printed
    real = AdamScalars.of
    monkeypatch.setattr(AdamScalars, "of", lambda group, *rest: real(group | {"lr": 1.1 * group["lr"]}, *rest))
    assert main(["doctor", "--accelerator", "cpu"]) == 1
    assert "FAILED" in capsys.readouterr().out


COMMAND = """
import sys
from lightning_megatrain.cli.main import main
try:
    code = main()
finally:
    assert not {"torch", "lightning", "numba", "transformers"} & sys.modules.keys()
sys.exit(code)
"""


@pytest.mark.parametrize(
    "flags, code",
    [
        ("--help", 0),
        ("bench --help", 0),
        ("", 2),
        ("plan", 2),
        ("finetune --model m --data no --steps 1 --output o", 2),
    ],
)
def test_help_and_early_mistakes_import_nothing_slow(flags, code, tmp_path):
    (script := tmp_path / "megatrain").write_text(COMMAND)
    ran = subprocess.run(
        [sys.executable, script, *flags.split()], cwd=tmp_path, env=harness.child_environment(), **harness.CAPTURE
    )
    assert ran.returncode == code and ran.stderr.count("\n") == bool(code), ran.stderr


def test_the_flags_list_what_exists():
    from lightning_megatrain.cli import flags
    from lightning_megatrain.cli.bench.contenders import CONTENDERS
    from lightning_megatrain.config import PRESETS

    assert (*CONTENDERS, "host_kernel") == BENCHED and tuple(PRESETS) == flags._PRESETS
