import json
import sys

import harness
import pytest
import torch

from lightning_megatrain.cli.bench import command as bench
from lightning_megatrain.cli.bench import zero3
from lightning_megatrain.cli.bench.table import print_report
from lightning_megatrain.cli.main import main
from lightning_megatrain.estimates.llama import NAMED_SHAPES, Llama, Shape

SMALL = ["bench", "--params", "2M", "--length", "16", "--steps", "1"]


def accelerator():
    return "simdevice.accelerator.SimAccelerator" if harness.device().type == "sim" else harness.device().type


@pytest.fixture
def outcomes(monkeypatch):
    """Stands in for the processes: each contender's result, keyed by its name and whether it checkpoints."""
    results = {}
    monkeypatch.setattr(bench, "_apart", lambda doing, function, name, shape, setup, on: results[name, on])
    return results


def trained(*losses):
    figures = dict(tokens_per_second=1, peak_device_bytes=None, host_bytes_per_parameter=16)
    return dict(figures, losses=losses, last_loss=losses[-1])


@pytest.mark.thorough
def test_bench_reports_both_runs_and_their_ratios(capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", harness.child_environment()["PYTHONPATH"])
    kind = harness.device().type
    chosen = ["--contenders", "megatrain,plain,host_kernel" + ",fsdp2" * (kind == "sim")]
    assert main([*SMALL, "--accelerator", accelerator(), *chosen, "--accumulate", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    ours, plain = report["megatrain"], report["plain"]
    assert report["ratios"]["tokens_per_second"] == ours["tokens_per_second"] / plain["tokens_per_second"]
    assert ours["last_loss"] == pytest.approx(plain["last_loss"], rel=1e-3)
    assert kind == "cpu" or ours["peak_device_bytes"] < plain["peak_device_bytes"]
    assert report["host_kernel"]["ratio"] > 0
    assert len(ours["losses"]) == 3 and len(ours["step_seconds"]) == 1
    assert ours["tokens_per_second"] == 2 * 2 * 16 / ours["step_seconds"][0]
    assert report["devices"] == 1
    assert kind != "sim" or "not sim" in report["fsdp2"]["skipped"]

    report["plain"], report["ratios"] = {"error": "out of device memory"}, dict.fromkeys(report["ratios"])
    print_report(report)
    table = capsys.readouterr().out
    assert "tokens/s" in table and "plain: out of device memory" in table


@pytest.mark.parametrize(
    "ours, theirs, settings, code, line",
    [
        (4.0001, 4, "", 0, "megatrain: losses agree with plain's"),
        (4.01, 4, "", 1, "megatrain: losses DISAGREE"),
        (float("nan"), 4, "", 1, "megatrain: losses DISAGREE"),
        (4.01, 4, "state: int8", 0, "megatrain: losses are not checked"),
        (4.01, 4.01, "state: int8", 1, "fsdp2: losses DISAGREE"),
    ],
)
def test_losses_that_disagree_at_any_step_fail_the_run(ours, theirs, settings, code, line, outcomes, tmp_path, capsys):
    outcomes["plain", False] = trained(5, 4, 3)
    outcomes["megatrain", False], outcomes["fsdp2", False] = trained(5, ours, 3), trained(5, theirs, 3)
    (config := tmp_path / "settings.yaml").write_text(settings)
    flags = ["--accelerator", "cpu", "--contenders", "megatrain,plain,fsdp2", "--config", str(config)]
    assert main([*SMALL, *flags]) == code
    assert line in capsys.readouterr().out


def test_a_peer_that_does_not_fit_tries_checkpointing_and_a_missing_one_is_named(outcomes, capsys, monkeypatch):
    full = {"error": "out of device memory"}
    outcomes.update({("plain", False): full, ("plain", True): full, ("fsdp2", False): full})
    outcomes["megatrain", False], outcomes["fsdp2", True] = trained(5, 4), trained(5, 4)
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    assert main([*SMALL, "--accelerator", "cpu", "--contenders", "megatrain,plain,fsdp2,deepspeed,reflow"]) == 0
    output = capsys.readouterr().out
    assert "fsdp2: losses agree with megatrain's" in output and "plain: out of device memory" in output
    assert "deepspeed, reflow: skipped (DeepSpeed is not installed)" in output


@pytest.mark.thorough
@pytest.mark.simulated
def test_the_cap_holds_for_all_and_checkpointing_lets_plain_lightning_fit(capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", harness.child_environment()["PYTHONPATH"])
    flags = ["--batch-size", "64", "--precision", "32", "--device-memory", "60MB", "--contenders", "megatrain,plain"]
    assert main([*SMALL, "--accelerator", accelerator(), *flags, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["plain"]["activation_checkpointing"]
    assert max(report[name]["peak_device_bytes"] for name in ("megatrain", "plain")) <= 60e6


@pytest.mark.thorough
@pytest.mark.skipif(not zero3.is_installed(), reason="DeepSpeed is not installed")
def test_deepspeed_trains_as_plain_lightning_does(capfd):
    place = "cuda" if harness.device().type == "cuda" else "cpu"
    flags = ["--accelerator", place, "--accumulate", "2", "--contenders", "plain,deepspeed,host_kernel"]
    assert main([*SMALL, *flags, "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert list(report["agreement"]["differences"]) == ["deepspeed"], report["deepspeed"]
    assert report["host_kernel"]["deepspeed_ratio"] > 0


def test_the_named_shape_has_the_size_of_llama_3():
    assert NAMED_SHAPES["llama3-8b"].parameters() == 8_030_261_248


@pytest.mark.parametrize("count", [10**6, 10**8, 7 * 10**9])
def test_the_model_has_about_the_size_asked_for(count):
    with torch.device("meta"):
        assert sum(p.numel() for p in Llama(Shape.of(count)).parameters()) == pytest.approx(count, rel=0.1)


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--params", "lots"], "not a count"),
        (["--params", "900T"], "of RAM"),
        (["--steps", "0"], "at least 1"),
        (["--contenders", "plain,zero"], "not one of"),
        (["--device-memory", "lots"], "not a size"),
    ],
)
def test_a_bad_flag_is_refused(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *flags])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [["--config", "nowhere.yaml"], ["--accelerator", "cpu", "--device-memory", "1GB"], ["--save", "nowhere/a.json"]],
)
def test_a_bad_setting_gives_one_line(flags, capsys):
    assert main([*SMALL, *flags]) == 2
    assert capsys.readouterr().err.count("\n") == 1
