"""Checkpoints of the lossy presets."""

from pathlib import Path

import pytest
import torch
from harness import EXACT, Task, assert_same, make_trainer, stack, train
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_megatrain import MuonAdam

SETTINGS = {
    "8bit": dict(preset="8bit"),
    "muon": dict(preset="muon"),
    "lean": dict(preset="lean"),
    "smallest": dict(preset="lean", weights="int8", frozen_weights="int4", link="int4"),
    "folded Adam": dict(preset="8bit", gradients="fold", frozen_weights="int8"),
}
FORMAT_1 = Path(__file__).parent / "format_1.ckpt"


class Model(Task):
    def __init__(self):
        net = torch.nn.Sequential(*stack(depth=3, dropout=0), torch.nn.Linear(16, 4))
        super().__init__(net, torch.arange(4 * 24 * 16.0).square().remainder(17).view(4, 24, 16) / 17)
        self.net[0].requires_grad_(False)


def resumed(path):
    return lambda trainer, module: trainer.fit(module, ckpt_path=path)


def saved(path):
    return lambda trainer, module: (trainer.fit(module), trainer.save_checkpoint(path))[0]


def outcome(run):
    return run.record["state"], run.record["optimizers"]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_run_resumes_bit_for_bit(name, accumulate, anywhere, tmp_path):
    options = dict(precision="bf16-mixed", gradient_clip_val=0.1, accumulate_grad_batches=accumulate, max_epochs=3)
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = train(Model, True, anywhere, SETTINGS[name], callbacks=[saver], enable_checkpointing=True, **options)
    again = train(Model, True, anywhere, SETTINGS[name], run=resumed(tmp_path / "epoch=0.ckpt"), **options)
    assert len(again.record["notes"]) == 8
    assert_same(outcome(again), outcome(whole), EXACT)


@pytest.mark.parametrize("name", SETTINGS)
def test_state_is_packed_and_the_weights_load_in_plain_lightning(name, where, tmp_path):
    ours = train(Model, True, where, SETTINGS[name], run=saved(tmp_path / "a.ckpt"))
    checkpoint = torch.load(tmp_path / "a.ckpt", weights_only=True)
    assert checkpoint["megatrain"]["format"] == 1
    state = checkpoint["optimizer_states"][0]["state"][8]
    size = sum(value.nbytes for value in state.values()) / 512
    assert size == pytest.approx({"8bit": 2.1, "muon": 4, "folded Adam": 2.1}.get(name, 0.69), abs=0.01)
    plain = Model.load_from_checkpoint(tmp_path / "a.ckpt")
    assert {type(p) for p in plain.parameters()} == {torch.nn.Parameter}
    assert_same(plain.state_dict(), ours.record["state"], dict(rtol=2**-8 * (name == "smallest"), atol=0))


@pytest.mark.parametrize(
    "before, after",
    [("8bit", "exact"), ("exact", "8bit"), ("lean", "muon"), ("muon", "lean")],
)
def test_state_is_converted_when_the_settings_change(before, after, where, tmp_path):
    train(Model, True, where, dict(preset=before), run=saved(tmp_path / "a.ckpt"), max_epochs=2)
    native = dict(preset="muon" if "muon" in (before, after) else "exact")

    def one_more_step(preset):
        def run(trainer, module):
            trainer.fit(module, ckpt_path=tmp_path / "a.ckpt")
            trainer.save_checkpoint(tmp_path / "b.ckpt")

        keys = train(Model, True, where, dict(preset=preset), run=run, max_steps=9).record["optimizers"][0]["state"][8]
        assert keys.keys() == train(Model, True, where, dict(preset=preset)).record["optimizers"][0]["state"][8].keys()
        unpacked = train(Model, True, where, native, run=resumed(tmp_path / "b.ckpt"), max_steps=9)
        return unpacked.record["optimizers"][0]["state"][8]

    expected, found = one_more_step(before), one_more_step(after)
    assert all((found[key] - value).norm() < 0.15 * value.norm() for key, value in expected.items())


@pytest.mark.parametrize("before, after", [("exact", "muon"), ("lean", "8bit")])
def test_another_optimizers_state_is_refused(before, after, where, tmp_path):
    train(Model, True, where, dict(preset=before), run=saved(tmp_path / "a.ckpt"))
    with pytest.raises(ValueError, match=r"optimizer: muon.*load_from_checkpoint"):
        train(Model, True, where, dict(preset=after), run=resumed(tmp_path / "a.ckpt"), max_epochs=2)


def test_a_weight_that_was_unfrozen_is_not_rounded_to_four_bits_again(where, tmp_path):
    class Thaws(Model):
        def on_train_epoch_start(self):
            self.requires_grad_(self.current_epoch > 0).net[2].requires_grad_()

    settings = dict(preset="8bit", frozen_weights="int4")
    train(Thaws, True, where, settings, run=saved(tmp_path / "a.ckpt"), max_epochs=2)
    again = train(Thaws, True, where, settings, run=resumed(tmp_path / "a.ckpt"), max_epochs=3)
    assert_same(outcome(again), outcome(train(Thaws, True, where, settings, max_epochs=3)), EXACT)


def test_saving_writes_straight_to_a_file_and_a_failure_leaves_the_old_one(tmp_path, monkeypatch):
    def fail(checkpoint, file):
        file.write(b"half")
        assert file.fileno()
        raise OSError("full")

    trainer = train(Model, True, "cpu", SETTINGS["lean"], run=saved(tmp_path / "new" / "a.ckpt")).trainer
    before = (tmp_path / "new" / "a.ckpt").read_bytes()
    trainer.save_checkpoint("memory://elsewhere.ckpt")
    assert_same(Model.load_from_checkpoint("memory://elsewhere.ckpt").state_dict(), trainer.model.state_dict(), EXACT)
    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(OSError, match="full"):
        trainer.save_checkpoint(tmp_path / "new" / "a.ckpt")
    assert [path.read_bytes() for path in (tmp_path / "new").iterdir()] == [before]


def test_muon_adam_alone_refuses_packed_state():
    with pytest.raises(ValueError, match="state is packed"):
        MuonAdam(Model()).load_state_dict(torch.load(FORMAT_1)["optimizer_states"][0])


def test_a_later_format_is_refused(tmp_path):
    checkpoint = torch.load(FORMAT_1)
    torch.save(checkpoint | {"megatrain": {"format": 2}}, tmp_path / "later.ckpt")
    with pytest.raises(ValueError, match="Upgrade lightning-megatrain"):
        make_trainer(True, "cpu", SETTINGS["lean"]).fit(Model(), ckpt_path=tmp_path / "later.ckpt")


def test_format_1_still_opens():
    """The file is one epoch of ``Model`` under the lean preset, with every packed key of the format. Its entry
    ``"decoded"`` holds the state as the release that wrote it read it."""
    settings = dict(preset="muon")
    ours = train(Model, True, "cpu", settings, run=resumed(FORMAT_1), max_epochs=1)
    assert_same(ours.record["optimizers"][0]["state"], torch.load(FORMAT_1)["decoded"], dict(rtol=1e-5, atol=1e-9))
