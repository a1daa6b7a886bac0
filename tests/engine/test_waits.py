"""Every wait in the package is needed: without any one of them, a scenario below races or gives another result."""

import ast
import contextlib
import copy
import gc
import importlib
import inspect

import pytest
import torch
from harness import EXACT, ROOT, Task, assert_same, sgd, stack, train

pytestmark = pytest.mark.simulated

WAITS = {"wait_event", "wait_stream", "synchronize", "wait_on_host", "wait", "result", "record_stream", "_drain"}
FOLDERS = "memory", "engine", "optim"
FILES = sorted(path for folder in FOLDERS for path in (ROOT / "lightning_megatrain" / folder).glob("*.py"))
# They join the host kernel's threads, and have nothing to do with streams. The workers' own tests hold them.
FILES.remove(ROOT / "lightning_megatrain" / "memory" / "workers.py")
FILES.remove(ROOT / "lightning_megatrain" / "memory" / "timeline.py")  # It changes no result.
FILES.remove(ROOT / "lightning_megatrain" / "engine" / "collectives.py")  # It needs ranks, whose tests hold it.


def is_wait(node):
    function = node.value.func if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else None
    return getattr(function, "attr", getattr(function, "id", None)) in WAITS


def wait_sites():
    for path in FILES:
        for owner in ast.parse(path.read_text()).body:
            for function in owner.body if isinstance(owner, ast.ClassDef) else [owner]:
                if isinstance(function, ast.FunctionDef):
                    name = function.name if function is owner else f"{owner.name}.{function.name}"
                    for wait in filter(is_wait, ast.walk(function)):
                        site = path, name, function, wait
                        yield pytest.param(*site, id=f"{name}: {ast.unparse(wait)}")


@contextlib.contextmanager
def without(path, name, definition, wait):
    class Remove(ast.NodeTransformer):
        def visit_Expr(self, node):
            return ast.Pass() if node is wait else node

    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    function = module
    for part in name.split("."):
        function = getattr(function, part)
    mutant = Remove().visit(definition)
    namespace = dict(vars(module))
    source = "from __future__ import annotations\n" + ast.unparse(ast.fix_missing_locations(mutant))
    exec(source, namespace)
    function, original = inspect.unwrap(function), inspect.unwrap(function).__code__
    function.__code__ = namespace[definition.name].__code__
    try:
        yield
    finally:
        function.__code__ = original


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


# Adam's kernel differs from torch's in the last bit, so these are compared with the engine as it is.
HIDDEN_UPDATES = {
    "hidden update": (wide, {}, None),
    "parked": (lambda: wide(ParksABlock), {}, None),
    "checkpoints": (lambda: wide(TakesCheckpoints), {}, None),
}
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
} | HIDDEN_UPDATES


@pytest.fixture(scope="module")
def expected():
    return {
        name: train(build, name in HIDDEN_UPDATES, **options).record for name, (build, options, _) in SCENARIOS.items()
    }


def check(name, expected):
    import simdevice

    build, options, registrable = SCENARIOS[name]
    simdevice.configure(**{} if registrable is None else {"registrable_bytes": registrable})
    assert_same(train(build, True, **options).record, expected[name], EXACT)
    torch.accelerator.synchronize()


@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("name", [*SCENARIOS, *(pytest.param(n, marks=pytest.mark.threads) for n in HIDDEN_UPDATES)])
def test_no_race_with_every_wait(name, expected):
    check(name, expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path, name, definition, wait", list(wait_sites()))
def test_a_race_shows_without_the_wait(path, name, definition, wait, expected):
    likeliest = HIDDEN_UPDATES if path.name == "schedule.py" else {}  # The first race ends the test.
    with without(path, name, definition, wait), pytest.raises((AssertionError, RuntimeError)) as caught:
        for scenario in likeliest | SCENARIOS:
            check(scenario, expected)
    assert caught.type is AssertionError or "sim race" in str(caught.value)
    del caught
    for _ in range(2):  # Take the reports that are still to come.
        gc.collect()
        with contextlib.suppress(RuntimeError):
            torch.accelerator.synchronize()
