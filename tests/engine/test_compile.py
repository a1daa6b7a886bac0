"""``compile: true``. The simulated device has no code generator, so there the graphs run eagerly."""

import harness
import numpy as np
import pytest
import torch
from architectures import ModelTask, llama, text
from harness import Layer, Task, Validated, both_ways, make_trainer, sgd, stack, train
from torch import nn
from torch.fx.experimental.symbolic_shapes import has_static_value

from lightning_megatrain.engine import compiled, governor, pieces, tape
from lightning_megatrain.planning.cost import KEEP, OFFLOAD, Placement

COMPILE = dict(compile=True)
# Inductor fuses.
FUSED = dict(rtol=1e-3, atol=1e-5)


@pytest.fixture
def graphs(monkeypatch):
    """Counts compilations, and the runs of what was compiled."""
    torch._dynamo.reset()
    compiled._graphs.clear()
    counts, trace, inductor = dict(compiled=0, runs=0), compiled.compiled_in_pieces, pieces.inductor

    def compile_graph(*arguments):
        counts["compiled"] += 1
        run = trace(*arguments)
        return lambda *inputs: (counts.update(runs=counts["runs"] + 1), run(*inputs))[1]

    def generate(graph, examples):
        return inductor(graph, examples) if counts.get("inductor") else graph.forward

    monkeypatch.setattr(compiled, "compiled_in_pieces", compile_graph)
    monkeypatch.setattr(pieces, "inductor", generate)
    yield counts
    torch._dynamo.reset()


@pytest.mark.streaming
def test_a_llama_compiles_once_and_recomputes_although_its_layers_fill_a_cache(graphs, caplog):
    both_ways(lambda: ModelTask(llama(), text(), sgd), settings=COMPILE)
    assert graphs == dict(compiled=1, runs=9) and "faithfully" not in caplog.text


@pytest.mark.streaming
@pytest.mark.parametrize("preset", ["exact", "8bit", "muon", "lean"])
def test_a_replay_runs_only_what_the_plan_leaves_and_changes_no_bit(preset, graphs, monkeypatch):
    def spare_all(workload, *_, **__):
        blocks = enumerate(workload.blocks)
        products = {i: {each: (KEEP, OFFLOAD)[each.place % 2] for each in block.products} for i, block in blocks}
        return Placement(tuple(block.modes[0] for block in workload.blocks), frozenset(), workload.window, products)

    def replayed_products(settings):
        outcome = train(Task, True, settings=COMPILE | settings | dict(preset=preset), precision="bf16-mixed")
        assert any("megatrain" in str(step.facts.op) for step, _ in programs[-1].steps)
        return outcome.record, sum(step.facts.is_product for step, _ in programs[-1].steps)

    programs, run = [], tape.Replay.run
    monkeypatch.setattr(
        tape.Replay, "run", lambda self, *a, **k: (programs.append(self.program), run(self, *a, **k))[1]
    )
    monkeypatch.setattr(governor, "best_placement", spare_all)
    (recomputed, all_but_the_last), (spared, none) = map(replayed_products, (harness.LEANEST, harness.AUTO))
    assert (all_but_the_last, none) == (1, 0)
    harness.assert_same(spared, recomputed, harness.EXACT)


@pytest.mark.parametrize("settings", [dict(preset="8bit"), dict(preset="lean", weights="int8")])
def test_packed_layers_are_compiled_too(settings, graphs, where, caplog):
    eager, ours = (train(Task, True, where, settings | dict(compile=on)) for on in (False, True))
    harness.assert_same(ours.record["notes"], eager.record["notes"])
    assert graphs["runs"] >= 9 and "faithfully" not in caplog.text and harness.distance(ours, eager, Task) < 0.05


def test_batches_of_many_lengths_compile_twice(graphs, where):
    if harness.device(where).type == "sim":
        pytest.skip("The simulated device's attention takes no symbolic sizes.")
    batches = lambda: [text(1, length=length, padded=False)[0] for length in (20, 12, 9, 17, 14, 20)]  # noqa: E731
    both_ways(lambda: ModelTask(llama(use_cache=False), batches(), sgd), where, COMPILE | dict(activations="recompute"))
    assert graphs == dict(compiled=2, runs=15 if where == "device" else 18)


def test_records_in_groups_of_any_shape_are_not_compiled_again(graphs):
    from lightning_megatrain.models import isolation

    def build():
        isolation.use(model := llama(use_cache=False), isolation.GROUPED)
        batches = text(4, 1, 64, padded=False)
        for batch, sizes in zip(batches, ([3, 61], [20, 20, 24], [40, 5, 19], [9, 9, 9, 37]), strict=True):
            batch |= isolation.inputs_for(isolation.GROUPED, np.concatenate([*map(np.arange, sizes)])[None])
        return Counts(model, batches, sgd)

    class Counts(ModelTask):
        def on_train_batch_end(self, *_):
            counts.append(graphs["compiled"])

    counts = []
    both_ways(build, "cpu", COMPILE | dict(activations="recompute"))
    assert counts[-1] == counts[-4] > 0


@pytest.mark.parametrize("fault", ["tracing", "compiling", "running"])
def test_a_layer_that_fails_runs_eagerly(fault, graphs, monkeypatch, caplog):
    def fail(*_):
        faults.append(fault)
        raise RuntimeError("a fault in the compiler")

    faults = []
    owner, name = (compiled, "compiled_in_pieces") if fault == "tracing" else (pieces, "inductor")
    monkeypatch.setattr(owner, name, (lambda *_: fail) if fault == "running" else fail)
    both_ways(lambda: Task(optimizer=sgd), "cpu", COMPILE | dict(activations="recompute"))
    assert faults and (fault == "tracing" or "runs eagerly" in caplog.text)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_llama_that_checkpoints_itself_is_compiled(reentrant, graphs, where, caplog):
    def build():
        model = llama(use_cache=False)
        model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
        return ModelTask(model, text(), sgd)

    both_ways(build, where, COMPILE)
    if harness.device(where).type == "sim":
        assert not graphs["runs"] and "LlamaDecoderLayer runs eagerly" in caplog.text
    else:
        assert graphs["runs"] >= 9 and "eagerly" not in caplog.text


class DrawsInACheckpoint(Layer):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self.draw, x, use_reentrant=False)

    def draw(self, x):
        """The second draw does not depend on the first."""
        return self.down(torch.dropout(self.up(x).tanh(), 0.5, True)) + torch.dropout(x, 0.5, True)


def test_the_draws_in_a_checkpoint_keep_their_order(graphs):
    where = harness.cuda_or_cpu()
    both_ways(lambda: Task(stack(DrawsInACheckpoint), optimizer=sgd), where, COMPILE)
    assert graphs["runs"] >= 9


class SavesMore(Layer):
    def forward(self, x):
        """Only a graph with symbolic sizes saves these ones."""
        y = super().forward(x)
        return y if has_static_value(x.shape[0]) else y * (x.new_zeros(16, 16) @ self.up.weight[:16]).exp()[0]


def test_a_checkpoints_recompute_gets_the_forwards_graph_although_another_length_came_between(graphs):
    class Twice(Checkpointed):
        def loss(self, batch):
            return super().loss(batch) + super().loss(batch[:5])

    where = harness.cuda_or_cpu()
    both_ways(lambda: Twice(stack(SavesMore), optimizer=sgd), where, COMPILE)
    assert graphs["runs"]


class CountsInACheckpoint(Layer):
    calls = 0

    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self.count, x, use_reentrant=False)

    def count(self, x):
        self.calls += 1
        return super().forward(x)


def test_a_layer_that_cannot_be_traced_is_reported_once_and_keeps_its_side_effects(graphs, where, caplog):
    ours = both_ways(lambda: Task(stack(CountsInACheckpoint), optimizer=sgd), where, COMPILE)
    assert ours.module.net[0].calls == 2 * len(ours.module.notes)
    assert not graphs["runs"] and caplog.text.count("CountsInACheckpoint runs eagerly") == 1


def test_training_and_validation_match(graphs, where):
    class Both(Validated, Task):
        pass

    both_ways(Both, where, COMPILE, max_epochs=2)
    assert graphs["compiled"] == 3  # For validation, and for an input with and without a gradient.


@pytest.mark.simulated
def test_compiled_layers_move_the_bytes_of_eager_ones(graphs):
    from engine.test_traffic import build, measure

    eager, ours = (measure(True, build(3, use_cache=False), dict(compile=on)) for on in (False, True))
    assert graphs["compiled"] == 1
    assert ours.upload_bytes <= 1.05 * eager.upload_bytes and ours.download_bytes <= 1.05 * eager.download_bytes


class Normalised(Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(16)


class Counts(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Clamps(Layer):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class AsksForTheDtype(Layer):
    def forward(self, x):
        return super().forward(x) * (1 if self.up.weight.dtype is torch.float32 else 2)


class HooksOneLayer(Task):
    def on_train_batch_start(self, *_):
        if self.global_step in (0, 2):
            self.net[1 + self.global_step // 2].up.register_forward_hook(lambda _, __, output: output * 2)


class Checkpointed(Task):
    def forward(self, x):
        for layer in self.net:
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
        return x


class Retains(Task):
    def loss(self, batch):
        loss = super().loss(batch)
        if self.global_step == 2:
            torch.autograd.grad(loss, self.net[0].up.weight, retain_graph=True)
        return loss


class DrawsInABranch(Layer):
    def forward(self, x):
        hidden = self.up(x)
        noise = torch.cond(hidden.sum() > 0, torch.rand_like, lambda like: torch.rand_like(like) * 2, (x.detach(),))
        return x + self.down(hidden.tanh()) * noise


def test_a_draw_inside_a_higher_order_op_is_not_made_again(graphs):
    settings = COMPILE | dict(activations="recompute")
    both_ways(lambda: Task(stack(DrawsInABranch, 2), optimizer=sgd), "cpu", settings, max_steps=2)


def test_a_forward_without_gradients_draws_as_one_with_them_and_no_piece_returns_a_view(graphs, monkeypatch):
    """A reentrant checkpoint runs one of each. Inductor has draws of its own."""

    def generate(graph, _):
        nodes = [node for node in graph.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
        assert not any(torch.Tag.nondeterministic_seeded in node.target.tags for node in nodes)
        assert not any(node.target.is_view for node in graph.graph.output_node().all_input_nodes)
        checked.append(graph)
        return graph.forward

    def function(x):
        padded = torch.nn.functional.pad(x.tanh(), (0, 3))
        return torch.dropout(x * 2, 0.5, True), padded, padded[:, :2].T

    checked = []
    monkeypatch.setattr(pieces, "inductor", generate)
    with torch.no_grad():
        torch.compile(function, backend=pieces.compiled_in_pieces)(torch.ones(4, 4))
    assert len(checked) == 1


@pytest.mark.streaming
@pytest.mark.parametrize(
    "task, layer",
    [
        (Task, Normalised),
        (Task, Counts),
        (Task, Clamps),
        (Task, AsksForTheDtype),
        (Checkpointed, Layer),
        (HooksOneLayer, Layer),
        (Retains, Layer),
    ],
)
def test_side_effects_happen_once_and_weights_look_as_they_are(task, layer, graphs):
    both_ways(lambda: task(stack(layer), optimizer=sgd), settings=COMPILE, precision="bf16-mixed")
    assert bool(graphs["runs"]) == (layer is not Clamps)


@pytest.mark.thorough
@pytest.mark.parametrize("activations", ["keep", "recompute"])
def test_inductor(activations, graphs, where, caplog):
    if harness.device(where).type == "sim":
        pytest.skip("The simulated device has no code generator.")
    if where == "device" and harness.is_dry():
        pytest.skip("A dry run computes no values for Triton's kernels.")
    graphs["inductor"] = True
    settings = COMPILE | dict(activations=activations)
    both_ways(lambda: Task(optimizer=sgd), where, settings, tolerance=FUSED)
    assert graphs["compiled"] == 2 and "eagerly" not in caplog.text and "faithfully" not in caplog.text


@pytest.mark.thorough
def test_inductor_on_a_llama_whose_batches_vary(graphs, caplog):
    graphs["inductor"] = True
    batches = lambda: [text(1, length=length, padded=False)[0] for length in (12, 9, 17)]  # noqa: E731
    settings = COMPILE | dict(activations="recompute")
    both_ways(lambda: ModelTask(llama(use_cache=False), batches(), sgd), "cpu", settings, tolerance=FUSED)
    assert graphs == dict(compiled=2, runs=9, inductor=True)
    assert "eagerly" not in caplog.text and "faithfully" not in caplog.text


@pytest.mark.thorough
def test_inductor_on_a_llama_that_checkpoints_itself(graphs, caplog):
    def build():
        (model := llama(use_cache=False)).gradient_checkpointing_enable()
        return ModelTask(model, text(3), sgd)

    graphs["inductor"] = True
    where = harness.cuda_or_cpu(runs_triton=True)
    both_ways(build, where, COMPILE, tolerance=FUSED)
    assert graphs["runs"] >= 6 and "eagerly" not in caplog.text


def test_a_missing_toolchain_is_refused_before_training(monkeypatch):
    from torch._inductor import cpp_builder, exc

    def missing():
        raise exc.InvalidCxxCompiler

    monkeypatch.setattr(cpp_builder, "get_cpp_compiler", missing)
    with pytest.raises(ValueError, match=r"needs a C\+\+ compiler"):
        make_trainer(True, "cpu", COMPILE).fit(Task())
