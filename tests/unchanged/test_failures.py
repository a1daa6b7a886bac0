"""An error or Ctrl-C leaves nothing behind, and training can go on."""

import contextlib
import copy
import os
import signal

import harness
import pytest
import torch
from harness import EXACT, Layer, Task, adamw, assert_plain, assert_same, make_trainer, sgd, stack, train
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_megatrain.optim import adam
from lightning_megatrain.optim.adam import AdamPass


class Boom(Exception):
    pass


def explode():
    raise Boom


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def ctrl_c_works():
    """Lightning leaves Ctrl-C ignored once it has handled one."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Fragile(Layer):
    forward_fault = backward_fault = None

    def forward(self, x):
        y = self.up(self.norm(x))
        if self.forward_fault:
            self.forward_fault()
        if self.backward_fault:
            y.register_hook(lambda _: self.backward_fault())
        return x + self.down(y.tanh())


class FailsOnTheThirdStep(Task):
    def __init__(self, phase=None, fault=None, optimizer=None):
        super().__init__(stack(Fragile, width=64), [torch.randn(32, 64)] * 4, optimizer)
        self.phase, self.fault = phase, fault

    def on_train_batch_start(self, batch, batch_idx):
        if self.phase:
            setattr(self.net[1], f"{self.phase}_fault", self.fault if self.global_step == 2 else None)


def after(steps, where, optimizer=None, **options):
    return train(lambda: FailsOnTheThirdStep(optimizer=optimizer), True, where, max_steps=steps, **options).module


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("fault, error", [(explode, Boom), (interrupt, SystemExit)], ids=["error", "ctrl-c"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_failed_step_leaves_the_last_whole_one(phase, fault, error, precision, where):
    expected, base = after(2, where, precision=precision), harness.allocated()
    torch.manual_seed(0)
    module, trainer = FailsOnTheThirdStep(phase, fault), make_trainer(True, where, precision=precision)
    with pytest.raises(error):
        trainer.fit(module)
    module.fault = None
    vars(module.net[1]).pop(f"{phase}_fault")
    assert_plain(module.net, expected.net)
    assert_same(module.state_dict(), expected.state_dict(), EXACT)
    assert harness.allocated() - base <= 16 * 1024  # The batch, which Lightning's loop still holds.
    for next_trainer in (trainer, make_trainer(True, where, precision=precision)):
        steps = len(module.notes)
        next_trainer.fit(module)
        assert len(module.notes) > steps and module.notes[-1] < module.notes[0]


@pytest.mark.simulated
@pytest.mark.parametrize("precision", ["bf16-mixed", "32-true"])
@pytest.mark.parametrize(
    "least, chunks, held",
    [(80, "never", 0), (90, "never", 0), (100, "never", 0), (100, "never", 2**20), (80, "always", 0)],
)
@pytest.mark.thorough
def test_running_out_of_memory_at_any_point_is_clean(least, precision, chunks, held):
    import simdevice

    # The budget includes what is held. A small one makes each matrix a block, and those have no chunks.
    _held = torch.empty(held, dtype=torch.uint8, device=harness.device())
    settings = dict(chunk_blocks=chunks, blocks="net.?" if chunks == "always" else "auto")
    expected, base, outcomes = after(2, "device", precision=precision, settings=settings), harness.allocated(), set()
    for kibibytes in range(least, 500, 30):
        if kibibytes >= 350 and "trained" in outcomes:  # Whole layers take more room than single matrices.
            break
        harness.cap_device(kibibytes * 1024 + base * 3 / 97)  # The margin is also 3% of what other tests left.
        torch.manual_seed(0)
        module = FailsOnTheThirdStep()
        try:
            make_trainer(True, settings=settings, precision=precision, max_steps=2).fit(module)
            assert_same(module.state_dict(), expected.state_dict(), EXACT)
            outcomes.add("trained")
        except (torch.OutOfMemoryError, MemoryError) as error:
            outcomes.add(type(error))
        assert_plain(module.net, expected.net)
        del module
        assert harness.allocated() == base and simdevice.registered_bytes() == 0
    assert {"trained", torch.OutOfMemoryError} <= outcomes


@contextlib.contextmanager
def fault_in_the_third_update(fault, kind, monkeypatch):
    """Yields an optimizer factory. The fault comes when about half of the parameters have been stepped."""
    calls = []

    class Faulty(AdamPass):
        def __init__(self, *tensors):
            super().__init__(*tensors)
            calls.append(None)
            self.faults = [fault] * (len(calls) == 2 * 18 + 12)  # The last weight of a block ends its job.

        def tasks(self, *arguments):
            return [*super().tasks(*arguments), *self.faults]

    class Halfway(torch.optim.SGD):
        def step(self, closure=None):
            loss = closure()
            calls.append(None)
            for index, p in enumerate(self.param_groups[0]["params"]):
                p.data.sub_(p.grad, alpha=0.01)
                if len(calls) == 3 and index == 9:
                    fault()
            return loss

    with monkeypatch.context() as patch:
        patch.setattr(adam, "AdamPass", Faulty)
        patch.setattr(adam.AdamRule, "plan_early", lambda *_: None)  # The fault must come after the backward.
        yield adamw if kind == "kernel" else lambda parameters: Halfway(parameters)


@pytest.mark.parametrize("kind", ["kernel", "own code"])
def test_ctrl_c_waits_for_the_update(kind, where, monkeypatch):
    with fault_in_the_third_update(lambda: None, kind, monkeypatch) as optimizer:
        expected = after(3, where, optimizer)
    torch.manual_seed(0)
    with fault_in_the_third_update(interrupt, kind, monkeypatch) as optimizer, pytest.raises(SystemExit):
        make_trainer(True, where).fit(module := FailsOnTheThirdStep(optimizer=optimizer))
    assert module.global_step == next(iter(module.trainer.optimizers[0].state.values()), {}).get("step", 3) == 3
    assert_same(module.state_dict(), expected.state_dict(), EXACT)
    assert_plain(module.net, expected.net)


@pytest.mark.parametrize("kind", ["kernel", "own code"])
def test_half_a_step_is_reported_and_never_replaces_a_checkpoint(kind, where, monkeypatch, tmp_path):
    class SavesOnException(ModelCheckpoint):
        def on_exception(self, trainer, module, exception):
            trainer.save_checkpoint(self.last_model_path)
            trainer.strategy.remove_checkpoint(self.best_model_path)

    saver = SavesOnException(tmp_path, every_n_train_steps=1, save_last=True)
    trainer = make_trainer(True, where, callbacks=[saver], enable_checkpointing=True)
    with fault_in_the_third_update(lambda: None, kind, monkeypatch) as optimizer:
        expected = after(2, where, optimizer)
    torch.manual_seed(0)
    with (
        fault_in_the_third_update(explode, kind, monkeypatch) as optimizer,
        pytest.raises(Boom) as caught,
        pytest.warns(UserWarning, match="some weights have been updated"),
    ):
        trainer.fit(module := FailsOnTheThirdStep(optimizer=optimizer))
    assert "some weights have been updated" in caught.value.__notes__[0]
    assert_plain(module.net, expected.net)
    with pytest.raises(RuntimeError, match="will not replace"):
        trainer.save_checkpoint(tmp_path / "last.ckpt")
    saved = list(tmp_path.iterdir())
    assert len(saved) == 2
    for path in saved:
        assert_same(torch.load(path, weights_only=True)["state_dict"], expected.state_dict(), EXACT)

    module.optimizer = sgd if kind == "own code" else adamw
    with pytest.warns(UserWarning, match="callbacks used to create the checkpoint"):
        (resumed := make_trainer(True, where)).fit(module, ckpt_path=tmp_path / "last.ckpt")
    resumed.save_checkpoint(tmp_path / "last.ckpt")
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["global_step"] == 4


def test_an_error_that_user_code_catches_does_not_spoil_the_next_step(where):
    class Retries(FailsOnTheThirdStep):
        def training_step(self, batch, batch_idx):
            for phase in ("forward", "backward"):
                setattr(self.net[1], f"{phase}_fault", explode)
                with pytest.raises(Boom):
                    self.loss(batch).backward()
                setattr(self.net[1], f"{phase}_fault", None)
            return super().training_step(batch, batch_idx)

    harness.both_ways(Retries, where)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_cannot_change_the_trained_weights(where):
    weight = train(Task, True, where).module.net[0].up.weight.detach().numpy()
    before = weight.copy()
    if (child := os.fork()) == 0:
        weight.fill(0)
        os._exit(0)
    os.waitpid(child, 0)
    assert (weight == before).all()


@pytest.mark.streaming
def test_nothing_stays_on_the_device_or_in_torch_after_a_run():
    base, module = harness.allocated(), Task()
    module.on_train_end = lambda: setattr(module, "held", (module.state_dict(), copy.deepcopy(module.net)))
    (trainer := make_trainer(True, precision="bf16-mixed", settings=dict(resident_blocks=2))).fit(module)
    assert all(type(value) is torch.Tensor for value in module.held[0].values())
    assert_plain(module.held[1], stack())
    assert torch.autograd.is_multithreading_enabled() and "apply" not in vars(
        torch.autograd.function._SingleLevelFunction
    )
    assert trainer.global_step == 4 and harness.allocated() - base <= 4096  # Lightning keeps the last loss.
