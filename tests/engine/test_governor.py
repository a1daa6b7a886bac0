"""``auto`` fills the device, gives way in time, and changes no result."""

import random

import pytest
import torch
from architectures import ModelTask, llama, text
from engine.test_traffic import build, measure
from harness import (
    AUTO,
    EXACT,
    Task,
    Validated,
    assert_same,
    both_ways,
    cap_device,
    make_trainer,
    peak_of,
    stack,
    train,
)

from lightning_megatrain.engine.governor import Governor

pytestmark = pytest.mark.simulated


@pytest.fixture
def placements(monkeypatch):
    chosen, choose = [], Governor.placement
    monkeypatch.setattr(Governor, "placement", lambda *args: (chosen.append(choose(*args)), chosen[-1])[1])
    return chosen


@pytest.mark.parametrize("accumulate", [1, 2])
def test_with_memory_to_spare_nothing_is_recomputed_and_each_weight_goes_up_once(accumulate):
    module = build(3, steps=3 * accumulate)
    ours, plain = (measure(on, module, AUTO, accumulate_grad_batches=accumulate) for on in (True, False))
    assert ours.flops == plain.flops
    embedding = module.net.get_input_embeddings().weight
    once = 2 * sum(parameter.numel() for parameter in module.parameters()) + embedding.nbytes / 2
    assert once <= ours.upload_bytes <= 1.01 * once


def wide(lengths, task=Task):
    return task(stack(depth=8, width=64), [torch.randn(2, length, 64) for length in lengths])


def lean_peak(build):
    return peak_of(lambda: train(build, True))


@pytest.mark.parametrize("seed", range(2))
def test_any_budget_that_fits_the_leanest_plan_gives_its_bits(seed, placements):
    rng = random.Random(seed)
    lengths = [rng.choice([16, 60, 64, 80, 256]) for _ in range(10)]
    options = dict(accumulate_grad_batches=rng.choice([1, 2]))
    expected = train(lambda: wide(lengths), True, **options)
    cap_device(lean_peak(lambda: wide([256] * 2)) * rng.uniform(1.1, 2.5))
    assert_same(train(lambda: wide(lengths), True, settings=AUTO, **options).record, expected.record, EXACT)
    assert any("keep" in placement.activations or placement.resident for placement in placements)


def test_the_plan_fills_the_budget(placements):
    budget = 2.5 * lean_peak(lambda: wide([256] * 3))
    cap_device(budget)
    peak = peak_of(lambda: train(lambda: wide([256] * 3), True, settings=AUTO))
    assert 0.6 * budget < peak and {"keep", "recompute"} <= set(placements[0].activations)


def test_a_longer_sequence_of_as_many_tokens_is_measured_again():
    def build():
        model = llama(attn_implementation="eager", num_hidden_layers=6)
        return ModelTask(model, [*text(2, 16, 8), *text(2, 1, 128)])

    expected = train(build, True)
    cap_device(1.15 * lean_peak(build))
    assert_same(train(build, True, settings=AUTO).record, expected.record, EXACT)


@pytest.mark.parametrize("when", ["between steps", "in the forward"])
def test_the_plan_gives_way_to_the_users_own_tensors(when):
    lean = lean_peak(lambda: wide([256] * 2))

    class Hoards(Task):
        def forward(self, x):
            for index, layer in enumerate(self.net):
                if self.global_step >= 2 and index == (0 if when == "between steps" else 3):
                    self.hoard = getattr(self, "hoard", [])[:1] or [x.new_empty(int(1.2 * lean) // 4)]
                x = layer(x)
            return x

    expected = train(lambda: wide([256] * 5), True)
    cap_device(2.6 * lean)
    ours = train(lambda: wide([256] * 5, Hoards), True, settings=AUTO)
    assert_same(ours.record, expected.record, EXACT)


class ResetsThePeak(Task):
    def on_train_batch_start(self, *_):
        torch.accelerator.reset_peak_memory_stats()

    on_before_backward = on_train_batch_start


class GainsALossTerm(Task):
    def loss(self, batch):
        y = self(batch)
        extra = torch.dropout(y.repeat(1, 3, 1), 0.1, True).tanh().mean() if self.global_step >= 3 else 0
        return y.square().mean() + extra


class Thaws(Task):
    def on_train_batch_start(self, *_):
        self.net[:-1].requires_grad_(self.global_step >= 3)


@pytest.mark.parametrize("task", [ResetsThePeak, GainsALossTerm, Thaws])
def test_what_fits_the_leanest_plan_fits_whatever_the_first_step_showed(task):
    outcomes = []
    lean = peak_of(lambda: outcomes.append(train(lambda: wide([256] * 5, task), True).record))
    cap_device(1.25 * lean)
    assert_same(train(lambda: wide([256] * 5, task), True, settings=AUTO).record, outcomes[0], EXACT)


@pytest.mark.thorough
def test_the_same_holds_in_chunks(monkeypatch):
    monkeypatch.setattr("lightning_megatrain.rows.runs._CHUNKS", 3)
    outcomes, chunks = [], dict(chunk_blocks="always")
    lean = peak_of(lambda: outcomes.append(train(lambda: wide([256] * 4), True, settings=chunks).record))
    for room in (1.1, 1.5, 2.5):
        cap_device(room * lean)
        assert_same(
            train(lambda: wide([256] * 4, ResetsThePeak), True, settings=AUTO | chunks).record, outcomes[0], EXACT
        )


def test_an_op_that_runs_out_of_memory_runs_again(monkeypatch):
    class Spikes(Task):
        def loss(self, batch):
            y = self(batch)
            return y.square().mean() + (
                torch.rand(lean * 3 // 8, device=y.device).mean() if self.global_step == 3 else 0
            )

    lean, answers, give_way = lean_peak(lambda: wide([256] * 2)), [], Governor.give_way
    monkeypatch.setattr(Governor, "give_way", lambda self: (answers.append(give_way(self)), answers[-1])[1])
    expected = train(lambda: wide([256] * 6, Spikes), True)
    cap_device(2.2 * lean)
    assert_same(train(lambda: wide([256] * 6, Spikes), True, settings=AUTO).record, expected.record, EXACT)
    assert answers == [True]


def test_a_call_between_steps_is_not_taken_for_a_training_step(placements):
    class Samples(Task):
        @torch.no_grad()
        def on_train_batch_end(self, *_):
            self(torch.ones(2, 500, 64, device=self.device))

    cap_device(2.5 * lean_peak(lambda: wide([256] * 2)))
    train(lambda: wide([256] * 4, Samples), True, settings=AUTO)
    assert len(placements) == 1 and "recompute" in placements[0].activations


def test_a_large_validation_batch_empties_the_device():
    class Both(Validated, Task):
        def val_dataloader(self):
            return [torch.randn(2, 1000, 64, generator=torch.Generator().manual_seed(0))]

    def build():
        return wide([16] * 3, Both)

    cap_device(1.1 * lean_peak(build))
    options = dict(max_epochs=2, num_sanity_val_steps=0)
    assert_same(train(build, True, settings=AUTO, **options).record, train(build, True, **options).record, EXACT)


def test_evaluation_keeps_weights_on_the_device():
    import simdevice

    class Both(Validated, Task):
        def on_validation_batch_start(self, *_):
            simdevice.reset_counters()

        def val_dataloader(self):
            return self.train_dataloader()

    make_trainer(True, settings=AUTO).validate(module := wide([1] * 3, Both), verbose=False)
    assert simdevice.counters().upload_bytes < module.net[0].up.weight.nbytes


def test_a_blocks_small_tensors_travel_as_one_copy(monkeypatch):
    from lightning_megatrain.memory.link import Link

    counts = {"_copy_up": 0, "_begin_download": 0}
    for name, copy in [(name, getattr(Link, name)) for name in counts]:
        monkeypatch.setattr(Link, name, lambda *a, n=name, c=copy: (counts.update({n: counts[n] + 1}), c(*a))[1])

    def build():
        task = wide([1] * 3)
        task.on_train_batch_start = lambda *_: counts.update(dict.fromkeys(counts, 0))
        return task

    both_ways(build, settings=dict(activations="keep", resident_blocks=99))
    assert max(counts.values()) <= 8 * 3  # Two matrices and a parcel of four vectors.
