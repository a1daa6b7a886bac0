"""Products that are kept or offloaded while the rest of their block is recomputed, and inputs that RAM cannot take."""

import types

import harness
import pytest
import torch
from architectures import CORE, ModelTask
from harness import AUTO, EXACT, Layer, Task, both_ways, sgd, stack
from torch import nn

from lightning_megatrain.engine import governor, stash, tape
from lightning_megatrain.planning.cost import KEEP, OFFLOAD, RECOMPUTE, Placement

pytestmark = pytest.mark.streaming


@pytest.fixture(params=[KEEP, OFFLOAD])
def replayed(request, monkeypatch):
    """Spares every product. Gives the number that each replay has still run."""

    def place(workload, *_, **__):
        modes = tuple(block.modes[0] for block in workload.blocks)
        recomputed = [index for index, mode in enumerate(modes) if mode == RECOMPUTE]
        products = {index: dict.fromkeys(workload.blocks[index].products, request.param) for index in recomputed}
        return Placement(modes, frozenset(), workload.window, products)

    def counted(self, *args, **kwargs):
        counts.append(sum(step.facts.is_product for step, _ in self.program.steps))
        return run(self, *args, **kwargs)

    counts, run = [], tape.Replay.run
    monkeypatch.setattr(governor, "best_placement", place)
    monkeypatch.setattr(tape.Replay, "run", counted)
    return counts


@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet"])
def test_a_model_matches_and_replays_no_product(name, replayed):
    model, batches = CORE[name]
    both_ways(lambda: ModelTask(model(), batches(), sgd), settings=AUTO)
    assert max(replayed) > 0 and replayed[-3:] == [0, 0, 0]


class WritesToIt(Layer):
    def forward(self, x):
        hidden = self.up(self.norm(x))
        before = (hidden * 3).tanh()
        return x + self.down(before + hidden.relu_())


class WritesToItLater(Layer):
    def forward(self, x):
        self.hidden = self.up(self.norm(x))
        return x + self.down((self.hidden * 3).tanh())


class WritesToItsWeight(Layer):
    def forward(self, x):
        hidden = self.up(self.norm(x))
        self.up.weight.data.mul_(0.99)
        return x + self.down((hidden * 3).tanh())


class Zeroes(Task):
    def on_before_backward(self, loss):
        for layer in self.net:
            vars(layer).pop("hidden", torch.empty(1)).data.zero_()


@pytest.mark.parametrize("layer, left", [(WritesToIt, 1), (WritesToItLater, 0), (WritesToItsWeight, 0)])
def test_a_write_to_a_product_is_not_seen_by_its_replay(layer, left, replayed):
    both_ways(lambda: Zeroes(stack(layer), optimizer=sgd), settings=AUTO, tolerance=EXACT | dict(atol=1e-7))
    assert replayed[-1] == left


class Routes(Layer):
    def forward(self, x, log):
        log.items.append(hidden := self.up(self.norm(x)))
        return x + self.down(hidden.tanh())


def test_a_product_that_is_left_in_an_argument_is_read_later(replayed):
    class Balances(Task):
        def loss(self, x):
            log = types.SimpleNamespace(items=[])
            for layer in self.net:
                x = layer(x, log)
            return x.square().mean() + sum(each.square().mean() for each in log.items)

    both_ways(lambda: Balances(stack(Routes), optimizer=sgd), settings=AUTO)


class SquareInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].mul_(2).mul_(gradient)


class ReusesAProduct(Layer):
    def forward(self, x):
        hidden = self.up(self.norm(x))
        return x + (hidden.tanh() + SquareInPlace.apply(hidden))[:, :16]


class ReusesItsInput(Layer):
    def forward(self, x):
        return (self.up((x * 3).tanh())[:, :16] + SquareInPlace.apply(x)) / 4


@pytest.mark.parametrize("layer", [ReusesAProduct, ReusesItsInput])
def test_a_backward_may_overwrite_what_it_saved(layer, replayed):
    for settings in (AUTO, dict(activations="offload")):
        both_ways(lambda: Task(stack(layer), optimizer=sgd), settings=settings)


@pytest.mark.parametrize("replayed", [KEEP], indirect=True)
def test_kept_products_give_way(replayed):
    class GivesWay(Task):
        def on_before_backward(self, loss):
            if (runtime := getattr(self.trainer.strategy, "_runtime", None)) and self.global_step == 2:
                before = harness.allocated()
                with torch._C.DisableTorchFunctionSubclass():
                    assert runtime.governor.give_way()
                assert before - harness.allocated() >= 3 * 24 * 32 * 4

    both_ways(lambda: GivesWay(optimizer=sgd), settings=AUTO)


@pytest.mark.parametrize(
    "at_first, now, leave",
    [(2**40, 2**40, True), (2**40, 0, False), (32_000, 2**40, False), (10**6, 10**4, True)],
    ids=["ample", "taken since", "promised to the state", "the state has been loaded"],
)
def test_inputs_stay_on_the_device_when_the_system_has_no_ram_for_them(at_first, now, leave, monkeypatch):
    def noted(self, *args):
        left.append(self.will_move)
        offload(self, *args)

    left, offload = [], stash.Stash.offload
    monkeypatch.setattr(stash.Stash, "offload", noted)
    monkeypatch.setattr(governor, "available_host_bytes", lambda: now)
    monkeypatch.setattr("lightning_megatrain.estimates.budgets.available_host_bytes", lambda: at_first)
    both_ways(lambda: Task(stack(), optimizer=sgd), settings=AUTO, max_steps=1)
    assert any(left) == leave


class Embeds(Task):
    def __init__(self, change):
        net = nn.Sequential(nn.Embedding(400, 16, padding_idx=3), *stack())
        super().__init__(net, list(torch.randint(400, (3, 4, 9))), sgd)
        self.change = change

    def loss(self, batch):
        return super().loss(self.change(batch))


def through_data(batch):
    batch.data[:, 2] = 3
    return batch


def through_a_list(batch):
    torch._foreach_zero_([batch.data[0]])
    return batch


@pytest.mark.parametrize(
    "change, is_known",
    [
        (lambda batch: batch, True),
        (lambda batch: batch[1:, :-1].T, True),
        (lambda batch: batch.clamp_(max=7), False),
        (lambda batch: batch // 2, False),
        (through_data, False),
        (through_a_list, False),
    ],
)
def test_an_embedding_finds_its_rows_on_the_host_unless_the_indices_were_made_or_changed(change, is_known, monkeypatch):
    def noted(indices, **options):
        places.add(indices.is_cpu)
        return unique(indices, **options)

    places, unique = set(), torch.Tensor.unique
    monkeypatch.setattr(torch.Tensor, "unique", noted)
    both_ways(lambda: Embeds(change))
    assert places == {is_known}


@pytest.mark.parametrize("is_automatic", [True, False])
def test_indices_that_change_unseen_stop_the_run_before_any_update(is_automatic):
    def unseen(batch):
        with torch._C._DisableTorchDispatch():
            return through_data(batch)

    class Manual(Embeds):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    module = (Embeds if is_automatic else Manual)(unseen)
    module.automatic_optimization = is_automatic
    before = module.net[0].weight.detach().clone()
    with pytest.raises(RuntimeError, match="looked up the wrong rows"):
        harness.make_trainer(True).fit(module)
    assert torch.equal(module.net[0].weight, before)


@pytest.mark.parametrize("preset", ["exact", "8bit", "muon", "lean"])
def test_a_warm_step_drains_no_stream_and_copies_nothing_pageable(preset):
    if not harness.is_dry():
        pytest.skip("It reads a dry run's counters.")
    import drycuda

    class Counts(Embeds):
        def note(self, value):
            self.notes.append(drycuda.counters())

    module = Counts(lambda batch: batch)
    module.batches, module.optimizer = [each.pin_memory() for each in module.batches] * 3, harness.adamw
    options = dict(precision="bf16-mixed", gradient_clip_val=1.0)
    harness.make_trainer(True, settings=dict(preset=preset), **options).fit(module)
    warm = module.notes[-1] - module.notes[-3]
    assert (warm.stream_syncs, warm.pageable_copies, warm.mallocs) == (0, 0, 0) and warm.launches


@pytest.mark.parametrize("after", ["dropped", "kept", "written"])
def test_a_library_layers_input_is_copied_only_if_the_caller_still_has_it(after, monkeypatch):
    class Calls(Task):
        def forward(self, x):
            x, self.given = x * self.net[0][0].weight, []
            for layer in self.net:
                self.given += [x] * (after != "dropped")
                x = layer(x)
                if after == "written" and self.trainer.strategy.strategy_name == "megatrain":
                    self.given[-1].data.zero_()  # Under plain Lightning this would spoil what the norm has saved.
            return x

    def noted(self):
        before = self._kept.data_ptr() if self._kept is not None else None
        make_private(self)
        copies.append(before is not None and self._kept.data_ptr() != before)

    copies, make_private = [], stash.Stash.make_private
    monkeypatch.setattr(stash.Stash, "make_private", noted)
    layer = lambda: nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.Tanh())  # noqa: E731
    outcome = both_ways(lambda: Calls(stack(layer), optimizer=sgd), settings=dict(blocks="net.?"), tolerance=EXACT)
    assert outcome.trainer.strategy.strategy_name == "megatrain"
    assert copies and sum(copies) == (0 if after == "dropped" else 3 * 4)
