"""Checkpoints: their format, resuming from them, and bad ones."""

import copy
import errno
import os
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import harness
import pytest
import torch
from harness import EXACT, Task, assert_same, make_trainer, stack, train
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from lightning_megatrain import MuonAdam
from lightning_megatrain.files import atomic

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


@pytest.mark.parametrize("accumulate", [pytest.param(1, marks=pytest.mark.thorough), 2])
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
@pytest.mark.thorough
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


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_disk_that_fills_leaves_the_old_checkpoint(tmp_path):
    import resource

    trainer = train(Model, True, "cpu", SETTINGS["lean"], run=saved(tmp_path / "new" / "a.ckpt")).trainer
    before, limits = (tmp_path / "new" / "a.ckpt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large.*as it was.*a\.ckpt"):
            trainer.save_checkpoint(tmp_path / "new" / "a.ckpt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in (tmp_path / "new").iterdir()] == [before]


@pytest.mark.parametrize("plugins", [[], [AsyncCheckpointIO]], ids=["stock", "async"])
def test_a_run_resumes_from_an_fsspec_path(plugins, where):
    options = dict(settings=SETTINGS["lean"], plugins=[plugin() for plugin in plugins])
    saver = ModelCheckpoint(f"memory://{uuid.uuid4()}", "{epoch}", save_top_k=-1)
    whole = train(Model, True, where, callbacks=[saver], enable_checkpointing=True, max_epochs=2, **options)
    again = train(Model, True, where, run=resumed(f"{saver.dirpath}/epoch=0.ckpt"), max_epochs=2, **options)
    assert_same(outcome(again), outcome(whole), EXACT)


@pytest.mark.parametrize("settings", [{}, SETTINGS["smallest"]], ids=["exact", "smallest"])
def test_a_meta_module_resumes_and_nothing_holds_on_to_the_file(settings, where, tmp_path):
    def blank():
        module = Model()
        module.net.to("meta")
        return module

    train(Model, True, where, settings, run=saved(tmp_path / "a.ckpt"))
    size = "1MiB" if harness.device().type == "sim" else "64MiB"  # CUDA's allocator takes up to 20 MiB at a time.
    budget = dict(device_memory=size, **harness.AUTO) if where == "device" else {}
    again = train(blank, True, where, settings | budget, run=resumed(tmp_path / "a.ckpt"), max_epochs=2)
    with (tmp_path / "a.ckpt").open("r+b") as file:
        file.write(bytes((tmp_path / "a.ckpt").stat().st_size))
    assert_same(outcome(again), outcome(train(Model, True, where, settings, max_epochs=2)), EXACT)


def test_a_module_that_saves_a_part_of_itself_resumes(where, tmp_path):
    class Partial(Model):
        strict_loading = False

        def state_dict(self):
            return {name: value for name, value in super().state_dict().items() if not name.startswith("net.0")}

    train(Partial, True, where, run=saved(tmp_path / "a.ckpt"))
    harness.both_ways(Partial, where, run=resumed(tmp_path / "a.ckpt"), max_epochs=2)


class RunsCode:
    def __reduce__(self):
        return print, ("ran",)


def edited(change):
    def spoil(path):
        checkpoint = torch.load(path)
        change(checkpoint)
        torch.save(checkpoint, path)

    return spoil


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["state_dict"]["net.3.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


FAULTS = {
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:-99]), r"a\.ckpt' is cut short"),
    "empty": (lambda path: path.write_bytes(b""), r"a\.ckpt' is cut short"),
    "one bit": (flip_a_bit, r"a\.ckpt' is cut short, corrupt.*CRC"),
    "missing": (Path.unlink, r"not found.*a\.ckpt"),
    "shape": (
        edited(lambda c: c["state_dict"].update({"net.3.bias": torch.zeros(5)})),
        r"a\.ckpt' has a size mismatch",
    ),
    "key": (edited(lambda c: c["state_dict"].pop("net.3.bias")), r"a\.ckpt' does not fit.*Missing key.*net\.3\.bias"),
    "later format": (
        edited(lambda c: c.update(megatrain={"format": 2})),
        r"a\.ckpt' has megatrain's format 2.*Upgrade",
    ),
    "code": (edited(lambda c: c.update(extra=RunsCode())), "Weights only load failed"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_checkpoint_is_refused_and_changes_no_weight(name, tmp_path, capsys):
    train(Model, True, "cpu", run=saved(tmp_path / "a.ckpt"))
    FAULTS[name][0](tmp_path / "a.ckpt")
    before = copy.deepcopy((module := Model()).state_dict())
    with pytest.raises(Exception, match=FAULTS[name][1]):
        make_trainer(True, "cpu", max_epochs=2).fit(module, ckpt_path=tmp_path / "a.ckpt")
    assert_same(module.state_dict(), before, EXACT)
    assert "ran" not in capsys.readouterr().out


def test_a_read_only_folder_is_named_and_keeps_its_checkpoint(tmp_path, monkeypatch):
    def refuse(path, mode):  # Permissions would not stop root.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    trainer = train(Model, True, "cpu", run=saved(tmp_path / "a.ckpt")).trainer
    before = (tmp_path / "a.ckpt").read_bytes()
    monkeypatch.setattr(atomic, "io", SimpleNamespace(FileIO=refuse))
    with pytest.raises(OSError, match=r"Read-only file system.*a\.ckpt"):
        trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert (tmp_path / "a.ckpt").read_bytes() == before


def test_what_a_killed_save_left_is_cleared_and_a_live_ones_is_not(tmp_path):
    with atomic.replacing(tmp_path / "a") as first:
        dead = Path(first.name).with_suffix(".dead.partial")
        dead.touch()
        with atomic.replacing(tmp_path / "b"):
            assert not dead.exists() and Path(first.name).exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_muon_adam_alone_refuses_packed_state():
    with pytest.raises(ValueError, match="state is packed"):
        MuonAdam(Model()).load_state_dict(torch.load(FORMAT_1)["optimizer_states"][0])


def test_format_1_still_opens():
    """The file is one epoch of ``Model`` under the lean preset, with every packed key of the format. Its entry
    ``"decoded"`` holds the state as the release that wrote it read it."""
    settings = dict(preset="muon")
    ours = train(Model, True, "cpu", settings, run=resumed(FORMAT_1), max_epochs=1)
    assert_same(ours.record["optimizers"][0]["state"], torch.load(FORMAT_1)["decoded"], dict(rtol=1e-5, atol=1e-9))
