import json

import harness
import pytest
import torch

from lightning_megatrain.cli import bench
from lightning_megatrain.cli.llama import Llama, Shape
from lightning_megatrain.cli.main import main

SMALL = ["bench", "--params", "2M", "--length", "16", "--steps", "1"]


def test_bench_reports_both_runs_and_their_ratios(capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", harness.child_environment()["PYTHONPATH"])
    kind = harness.device().type
    accelerator = "simdevice.accelerator.SimAccelerator" if kind == "sim" else kind
    assert main([*SMALL, "--accelerator", accelerator, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    ours, plain = report["megatrain"], report["plain"]
    assert report["ratios"]["tokens_per_second"] == ours["tokens_per_second"] / plain["tokens_per_second"]
    assert ours["last_loss"] == pytest.approx(plain["last_loss"], rel=1e-3)
    assert kind == "cpu" or ours["peak_device_bytes"] < plain["peak_device_bytes"]
    assert report["host_kernel"]["ratio"] > 0

    report["plain"], report["ratios"] = {"error": "out of device memory"}, dict.fromkeys(report["ratios"])
    bench._print(report)
    table = capsys.readouterr().out
    assert "tokens/s" in table and "plain: out of device memory" in table


@pytest.mark.parametrize("count", [10**6, 10**8, 7 * 10**9])
def test_the_model_has_about_the_size_asked_for(count):
    with torch.device("meta"):
        assert sum(p.numel() for p in Llama(Shape.of(count)).parameters()) == pytest.approx(count, rel=0.1)


@pytest.mark.parametrize(
    "flags, message",
    [(["--params", "lots"], "not a count"), (["--params", "900T"], "of RAM"), (["--steps", "0"], "at least 1")],
)
def test_a_bad_flag_is_refused(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *flags])
    assert message in capsys.readouterr().err


def test_a_bad_settings_file_gives_one_line(capsys):
    assert main([*SMALL, "--config", "nowhere.yaml"]) == 2
    assert capsys.readouterr().err.count("\n") == 1
