"""Every wait in the package is needed: without any one of them, a scenario below races or gives another result."""

import contextlib
import copy
import functools
import gc
from unittest import mock

import harness
import mutants
import pytest
import torch
from harness import EXACT, TO_ROUNDING, Task, assert_same, sgd, stack, train
from lightning.pytorch.callbacks import LambdaCallback
from optim import test_early
from unchanged import test_aliases

from lightning_megatrain.optim.adam import PlainUpdate
from lightning_megatrain.proxy.guard import Guard

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]

SITES = mutants.sites("memory/*.py", "engine/*.py", "proxy/*.py", "tensors/*.py", "runtime.py", "optim/*.py")


def wide(cls=Task, **options):
    return cls(stack(depth=5, width=64), [torch.randn(96, 64) for _ in range(4)], **options)


def muon(parameters):
    """With these settings no order of operations can change a bit."""
    matrices = [parameter for parameter in parameters if parameter.dim() == 2 and len(parameter) == 64]
    return torch.optim.Muon(matrices, lr=2**-6, weight_decay=0)


class WritesAfterForward(Task):
    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            self(batch)
            for parameter in self.parameters():
                parameter.mul_(0.99)
        return super().training_step(batch, batch_idx)


class UsesASideStream(Task):
    def loss(self, batch):
        main, side = torch.accelerator.current_stream(), torch.Stream(batch.device)
        with torch.no_grad():
            self(batch[:1])
            side.wait_stream(main)
            with side:
                self.net[:3](batch[:1])
            self.net[3](batch[:1])  # Starts uploads on the main stream, for the side stream to use.
            with side:
                self.net[4](batch[:1])
            self(batch[:1])
            main.wait_stream(side)
        return super().loss(batch)


class DropsAPrefetchedBlock(Task):
    def forward(self, x):
        return self.net[: 5 - 3 * (self.global_step % 2)](x)


class WatchesTheHostsLead(Task):
    """The device must have finished the last block's downloads by the time the host reaches the first."""

    def loss(self, batch):
        import simdevice

        def check(gradient):
            streams = not type(self.trainer.strategy).__name__.startswith("SingleDevice")
            assert not streams or simdevice.counters().host_syncs > syncs[0], "the host ran ahead without bound"

        first = self.net[0](batch)
        first.register_hook(check)
        loss, syncs = self.net[1:](first).square().mean(), []
        loss.register_hook(lambda _: syncs.append(simdevice.counters().host_syncs))
        return loss


class StopsMidStep(Task):
    def training_step(self, batch, batch_idx):
        self.notes.append(batch_idx)
        self(batch)


class ParksABlock(Task):
    def on_before_optimizer_step(self, optimizer):
        self.net[0].cpu()

    def on_train_batch_end(self, *_):
        self.note(self.net[0].up.weight)
        self.net[0].to(self.device)


class TakesCheckpoints(Task):
    def on_train_batch_end(self, *_):
        self.notes.append(copy.deepcopy(self.trainer.strategy.lightning_module_state_dict()))


def matrices_only():
    net = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(3)))
    return Task(net, [torch.randn(96, 64)] * 2, sgd)


def after_each_step(act, build=wide, **options):
    class Acts(Task):
        def on_train_batch_end(self, *_):
            self.note(act(self))

    return lambda: build(Acts, **options)


def weight(task):
    return task.net[3].up.weight


class Looks(Task):
    """Up rows of a table."""

    def __init__(self):
        super().__init__(torch.nn.Sequential(torch.nn.Embedding(2000, 16), stack()), list(torch.randint(9, (3, 8))))


class SkipsAnUpdatedBlock(Task):
    """Its gradient is replaced, so the next backward meets memory that the last update still reads."""

    def forward(self, x):
        return self.net[:3](x) + self.net[3].up.weight.cpu().mean() if self.global_step % 2 else self.net(x)


class DropsAGradient(Task):
    def on_after_backward(self):
        self.net[0].up.weight.grad = None
        with torch.no_grad(), torch.autocast("sim"):
            self.note(self.net[0](self.batch))

    def on_train_batch_start(self, batch, index):
        self.batch = batch


def interrupted_by_a_thread(trainer, task):
    """It takes each early update back just before the training thread confirms it."""

    def confirm(update, confirm=PlainUpdate.confirm):
        update.job.wait()
        update.take_back()
        confirm(update)

    with mock.patch.object(PlainUpdate, "confirm", confirm):
        trainer.fit(task)


def fails_and_reads_the_memory(trainer, task):
    def read(*_):
        task.notes.extend(weight.host.numpy().tolist() for weight in trainer.strategy._runtime.weights)

    trainer.callbacks.append(LambdaCallback(on_exception=read))
    test_early.failing_late(trainer, task)


class Tied(test_aliases.SharesAVector):
    def __init__(self):
        super().__init__(stack(width=64), [torch.randn(8, 64)] * 3)


class Bare(Task):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(loss := self.loss(batch))
        self.optimizers().step()
        self.optimizers().step()
        self.note(loss)


def held(task):
    task.held = getattr(task, "held", None) or [test_aliases.ALIASES["dlpack"](weight(task))]
    return task.held[0] * 1


def moments(task):
    return task.trainer.optimizers[0].state[weight(task)]["exp_avg"]


MIXED, SHORT = dict(precision="bf16-mixed"), dict(precision="bf16-mixed", settings=dict(host_memory=1_300_000))


# What builds the task, the Trainer's options, and the bytes that can be pinned.
def quantized():
    """With nothing else to send down, a weight's 8-bit copy is still on its way when it is wanted again."""

    class Repeats(Task):
        def loss(self, batch):
            with torch.no_grad():
                self(batch)
                self(batch)
            return super().loss(batch)

    return Repeats(stack(depth=4, width=128), [torch.randn(8, 128)], sgd)


QUANTIZED = dict(settings=dict(matmul="fp8"))
SCENARIOS = {
    "matrices only": (matrices_only, {}, None),
    "plain": (lambda: wide(optimizer=sgd), {}, None),
    "accumulating": (lambda: wide(optimizer=sgd), dict(precision="bf16-mixed", accumulate_grad_batches=2), None),
    "muon": (lambda: wide(optimizer=muon), {}, None),
    "pinning refused": (lambda: wide(optimizer=sgd), {}, 0),
    "write after forward": (lambda: wide(WritesAfterForward, optimizer=sgd), {}, None),
    "side stream": (lambda: wide(UsesASideStream, optimizer=sgd), {}, None),
    "skipped blocks": (lambda: wide(DropsAPrefetchedBlock, optimizer=sgd), {}, None),
    "long backward": (lambda: WatchesTheHostsLead(stack(depth=9, width=64), [torch.randn(2, 64)], sgd), {}, None),
    "no backward": (lambda: wide(StopsMidStep).requires_grad_(), dict(limit_train_batches=1), None),
}
# Adam's kernel differs from torch's in the last bit, so these are compared with the engine as it is.
HIDDEN_UPDATES = {
    "hidden update": (wide, {}, None),
    "mixed": (wide, MIXED, None),
    "short of RAM": (wide, SHORT, None),
    "parked": (lambda: wide(ParksABlock), {}, None),
    "checkpoints": (lambda: wide(TakesCheckpoints), {}, None),
    "reads": (after_each_step(lambda task: weight(task).tolist()), {}, None),
    "reads a view": (after_each_step(lambda task: vars(task).setdefault("view", weight(task).data).tolist()), {}, None),
    "reads state": (after_each_step(lambda task: moments(task).tolist()), {}, None),
    "reads a gradient": (after_each_step(lambda task: weight(task).grad.mul_(2).sum()), {}, None),
    "reads a clipped gradient": (
        after_each_step(lambda task: weight(task).grad.sum()),
        dict(gradient_clip_val=0.01),
        None,
    ),
    "zeroes a lost gradient": (
        after_each_step(lambda task: task.global_step > 2 and task.zero_grad(False)),
        SHORT,
        None,
    ),
    "reads by address": (after_each_step(held), {}, None),
    "rebinds": (
        after_each_step(lambda task: setattr(weight(task), "data", torch.ones(128, 64, device="sim"))),
        {},
        None,
    ),
    "rows": (Looks, {}, None),
    "tied": (Tied, {}, None),
    "steps twice": (lambda: wide(Bare), {}, None),
    "skips": (lambda: wide(SkipsAnUpdatedBlock), MIXED, None),
    "drops a gradient": (lambda: wide(DropsAGradient), SHORT, None),
    "8bit": (wide, dict(MIXED, settings=dict(preset="8bit")), None),
    "muon and adam": (wide, dict(MIXED, settings=dict(preset="muon")), None),
    "lean": (wide, dict(MIXED, settings=dict(preset="lean"), accumulate_grad_batches=2), None),
    "lean and clipped": (wide, dict(MIXED, settings=dict(preset="lean"), gradient_clip_val=0.01), None),
    "quantized": (quantized, QUANTIZED, None),
    "quantized, not pinned": (quantized, QUANTIZED, 0),
    "rate set late": (test_early.deep, dict(run=test_early.acting(test_early.ACTS["sets the rate"])), None),
    "weight read early": (test_early.deep, dict(run=test_early.acting(test_early.ACTS["reads the weight"])), None),
    "error": (test_early.deep, dict(run=fails_and_reads_the_memory), None),
    "taken back by a thread": (wide, dict(run=interrupted_by_a_thread), None),
    "clipped": (wide, dict(gradient_clip_val=0.01), None),
}

UNDOING = "rate set late", "weight read early", "error", "taken back by a thread"


def run(name, streamed):
    import simdevice

    build, options, registrable = (SCENARIOS | HIDDEN_UPDATES)[name]
    simdevice.configure(**{} if registrable is None or not streamed else {"registrable_bytes": registrable})
    record = train(build, streamed, **options).record
    torch.accelerator.synchronize()
    return record


@functools.cache
def expected(name):
    with harness.latest_host():
        return run(name, name in HIDDEN_UPDATES)


def check(name, tolerance=EXACT):
    """The guard would make up for many a missing wait on this thread, so it is off unless the scenario is about it."""
    reference = expected(name)
    with contextlib.nullcontext() if name == "reads by address" else mock.patch.object(Guard, "_meet", lambda *_: None):
        assert_same(run(name, True), reference, tolerance)


@pytest.mark.parametrize("threads", [False, pytest.param(True, marks=pytest.mark.threads)])
@pytest.mark.parametrize("name", SCENARIOS | HIDDEN_UPDATES)
@pytest.mark.thorough
def test_no_race_with_every_wait(name, threads):
    # How much of an early update has to be undone depends on the thread's pace, and undoing costs the last bit.
    check(name, TO_ROUNDING if threads and name in UNDOING else EXACT)


def races(site, name):
    expected(name)
    try:
        with mutants.without(SITES[site]):
            check(name)
    except (AssertionError, RuntimeError) as error:
        assert isinstance(error, AssertionError) or "sim race" in str(error)
    else:
        return False
    for _ in range(2):  # Take the reports that are still to come.
        gc.collect()
        with contextlib.suppress(RuntimeError):
            torch.accelerator.synchronize()
    return True


ELSEWHERE = {
    "Workers.run: wait": "tests/memory/test_workers.py holds it, since it has nothing to do with streams",
    "Workers.run: result": "the same",
    "Waits._spans: synchronize": "it changes a timing, and no result",
    "Timeline.__init__: synchronize": "the same",
    "Governor.placement: await_update": "the same",
    "Link.set_apart: record_stream": "only expandable segments and cudaMallocAsync need it, and neither is simulated",
    "on_copies: wait": "tests/ranks/test_waits.py holds it",
    "Clipper.change: meet": "the same",
}
LIKELIEST = {
    "Router.prepare": "reads",
    "Gradient._before_change": "reads a clipped gradient",
    "Gradient._widen": "drops a gradient",
    "Gradient.collect": "clipped",
    "Gradient.discard": "drops a gradient",
    "Gradient.": "parked",
    "Guard.": "reads by address",
    "Link.upload_after: wait_event": "quantized",
    "Link.upload_after": "quantized, not pinned",
    "Link.read": "lean and clipped",
    "Stash.": "pinning refused",
    "Ring.": "pinning refused",
    "Ties.": "tied",
    "Weight._invalidate: await_update": "steps twice",
    "await_upload": "write after forward",
    "Weight.upload_rows": "rows",
    "Weights.await_tensor: await_update": "reads",
    "Weights.await_tensor": "reads state",
    "Weight": "hidden update",
    "Upload.claim": "side stream",
    "PlainUpdate.confirm": "taken back by a thread",
    "PlainUpdate.wait": "rate set late",
    "Schedule.check_early": "rate set late",
    "Schedule.take_back": "error",
    "Schedule._submit": "parked",
    "Schedule.finish": "short of RAM",
    "Stepper.": "muon and adam",
    "wait_on_host": "long backward",
    "": "no backward",
}
"""By a part of the wait's name, the scenario to try first. That only saves time."""


@pytest.mark.parametrize("site", [site for site in SITES if site not in ELSEWHERE])
@pytest.mark.thorough
def test_a_race_shows_without_the_wait(site):
    first = next(name for part, name in LIKELIEST.items() if part in site)
    assert any(races(site, name) for name in dict.fromkeys([first, *SCENARIOS, *HIDDEN_UPDATES]))


def test_each_mutant_lacks_one_wait_and_no_other():
    assert ELSEWHERE.keys() <= SITES.keys()
    first, second = (mutants.mutant_source(SITES[f"Link.retire: {name}"])[1] for name in ("wait_event", "wait_on_host"))
    assert "wait_event(" not in first and "wait_on_host(" in first
    assert "wait_event(" in second and "wait_on_host(" not in second
