"""The examples run as scripts. A tiny local model stands in for the download."""

import functools
import runpy
import sys

import harness
import lightning as L
import pytest
import tiny_models
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_megatrain import MegaTrainStrategy

EXAMPLES = harness.ROOT / "examples"

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args", "ignore:.*tensorboardX", "ignore:No seed found")


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    return run


@pytest.fixture
def on_the_test_device(monkeypatch):
    monkeypatch.setattr(L, "Trainer", functools.partial(L.Trainer, accelerator=harness.device().type))


@pytest.fixture
def model(tmp_path):
    return tiny_models.save(tmp_path / "model")


def test_the_demo_lowers_the_held_out_loss(run, model, capsys):
    run("finetune_smollm2.py", "--model", model, "--steps", 8)
    lines = capsys.readouterr().out.splitlines()
    before, after = (float(line.split()[-1]) for line in lines if "held-out loss" in line)
    assert after < before
    assert sum('The "with" statement' in line for line in lines) == 2


def test_lora(run, model, tmp_path, on_the_test_device, monkeypatch):
    from safetensors.torch import load_file

    run("lora.py", "--model", model, "--steps", 2)
    adapter = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert adapter and all(tensor.any() for tensor in adapter.values())


@pytest.mark.parametrize("script", ["dpo.py", "distillation.py", "grpo.py"])
def test_a_recipe_trains_as_under_plain_lightning(script, run, model, monkeypatch):
    def trainer(strategy, **options):
        strategy = SingleDeviceStrategy(harness.device()) if strategy == "auto" else strategy
        return kind(accelerator=harness.device().type, strategy=strategy, **options)

    kind = L.Trainer
    monkeypatch.setattr(L, "Trainer", trainer)
    plain, ours = (run(script, "--model", model, "--steps", 2, *more)["trainer"] for more in (["--strategy=auto"], []))
    assert isinstance(ours.strategy, MegaTrainStrategy) and ours.global_step == 2
    harness.assert_same(ours.callback_metrics, plain.callback_metrics)
    harness.assert_same(ours.lightning_module.state_dict(), plain.lightning_module.state_dict())
    moments = [state["exp_avg"] for state in ours.optimizers[0].state.values()]
    assert moments and all(moment.any() for moment in moments)


def test_vision(run, on_the_test_device):
    assert run("vision.py")["trainer"].callback_metrics["accuracy"] > 0.9


@pytest.mark.parametrize("flags", [["--trainer.strategy=megatrain"], [f"--config={EXAMPLES / 'lightning_cli.yaml'}"]])
def test_lightning_cli(flags, run, tmp_path, monkeypatch):
    configs, setup = [], MegaTrainStrategy.setup
    monkeypatch.setattr(MegaTrainStrategy, "setup", lambda self, t: (configs.append(self.config), setup(self, t)))
    common = [f"--trainer.accelerator={harness.device().type}", "--trainer.devices=1", "--trainer.max_steps=2"]
    run("lightning_cli.py", "fit", *flags, *common)
    assert configs[0].blocks == (["Residual"] if "config" in flags[0] else "auto")
    assert list(tmp_path.glob("lightning_logs/*/checkpoints/*.ckpt"))
