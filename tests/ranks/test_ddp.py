"""Several ranks and machines against Lightning's DDP, and the lossy presets against one rank."""

import contextlib
import copy
import functools
import itertools
import time
from unittest import mock

import harness
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional
from crew import on_ranks
from harness import ALONE, TO_16_BIT_ROUNDING, TO_ROUNDING, Layer, Task, Validated, both_ways, sgd, stack, train
from ranks.tasks import OWN_BATCHES, Tied, assert_alike_on_all_ranks, like_ddp, like_one_device, with_own_batches
from torch import nn
from unchanged import test_trainer

from lightning_megatrain import MuonAdam
from lightning_megatrain.memory.lane import Lane

WORLDS = pytest.mark.parametrize(
    "world",
    [(1, 2), pytest.param((1, 4), marks=pytest.mark.thorough), (2, 2)],
    ids=["2 ranks", "4 ranks", "2 x 2 ranks"],
)
HARDEST = dict(accumulate_grad_batches=2, gradient_clip_val=0.1)


@WORLDS
@pytest.mark.parametrize("options", [{}, HARDEST], ids=["plain", "accumulating and clipping"])
@on_ranks
def test_the_exact_preset_matches_ddp(world, options, where):
    assert_alike_on_all_ranks(both_ways(Tied, where, **options).module)


@pytest.mark.streaming
@pytest.mark.parametrize("world", [(1, 2), (2, 1)])
@pytest.mark.parametrize("options", [{}, HARDEST, dict(gradient_clip_val=1e-3, gradient_clip_algorithm="value")])
@on_ranks
def test_mixed_precision_matches_ddp(world, options, where="device"):
    both_ways(lambda: Tied(samples=16), where, precision="bf16-mixed", tolerance=TO_16_BIT_ROUNDING, **options)


@pytest.mark.streaming
@on_ranks
def test_gradients_are_widened_before_they_are_summed(where="device"):
    """One step of SGD shows each gradient's last bit."""
    build = functools.partial(Task, optimizer=sgd)
    like_ddp(build, where, precision="bf16-mixed", max_steps=1, tolerance=harness.EXACT)


class OverflowsOnOneRank(test_trainer.Overflows):
    def loss(self, batch):
        return super().loss(batch) if self.global_rank == 1 else Task.loss(self, batch)


@pytest.mark.streaming
@on_ranks
def test_one_ranks_overflow_skips_the_step_on_all(where="device"):
    ours = like_ddp(
        OverflowsOnOneRank, where, precision="16-mixed", gradient_clip_val=0.1, tolerance=TO_16_BIT_ROUNDING
    )
    assert ours.module.notes[-1] == 2**15 and ours.record["optimizers"][0]["state"][0]["step"] == 3


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
@on_ranks
def test_true_precisions(precision, where):
    like_ddp(Task, where, precision=precision, gradient_clip_val=0.1)


class Communicates(Validated, Task):
    def __init__(self):
        torch.manual_seed(dist.get_rank())  # So every rank starts with other weights and buffers.
        super().__init__(nn.Sequential(Layer(), nn.BatchNorm1d(16), Layer()))
        self.register_buffer("offset", torch.randn(16))

    def loss(self, batch):
        output = self(batch + self.offset)
        self.offset += self.global_rank
        self.note(self.all_gather(self.net[0].up.weight.detach().norm()))
        if not self.trainer.predicting:
            self.log("mean", output.mean(), sync_dist=True, batch_size=1)
        return output.square().mean() + self.all_gather(output.mean(0)).square().mean()

    def on_train_batch_end(self, *_):
        self.note(self.trainer.callback_metrics["mean"])
        dist.all_reduce(self.net[0].up.bias.data)
        dist.all_reduce(self.net[0].down.bias.data, async_op=True).wait()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.cat(self.batches), batch_size=12, shuffle=True)


@on_ranks
def test_the_start_buffers_samplers_and_collectives_are_ddps(where):
    def run(trainer, module):
        trainer.fit(module)
        sampler = type(trainer.train_dataloader.sampler)
        return trainer.test(module, verbose=False), trainer.predict(module), sampler

    ours = both_ways(Communicates, where, run=run, max_epochs=2, accumulate_grad_batches=2)
    assert ours.record["returned"][-1] is torch.utils.data.DistributedSampler


@pytest.mark.streaming
@on_ranks
def test_synchronised_batch_norm(where="device"):
    build = lambda: Task(stack(lambda: nn.Sequential(nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh())))  # noqa: E731
    ours = like_ddp(build, where, sync_batchnorm=True)
    alone = train(with_own_batches(build), True, where, **OWN_BATCHES)
    assert not torch.allclose(ours.module.notes[0], alone.module.notes[0])


class Diverges(Task):
    """Each rank runs other layers, in another order. The last layer runs on one rank, once."""

    def __init__(self):
        super().__init__(stack(depth=9), [torch.randn(24, 16) for _ in range(6)])

    def forward(self, x):
        step, rank = self.trainer.fit_loop.batch_idx, self.global_rank
        generator = torch.Generator().manual_seed(100 * step + rank)
        order = torch.randperm(7, generator=generator)[: 1 + (3 * step + 5 * rank) % 7].tolist()
        for index in (order if step % 2 else sorted(order)) + [8] * ((step, rank) == (2, 1)):
            x = self.net[index](x)
        return x

    def on_before_optimizer_step(self, optimizer):
        self.note([parameter.grad is None for parameter in self.parameters()])


@WORLDS
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.thorough
@on_ranks
def test_ranks_may_use_different_parameters(world, accumulate, where):
    ours = like_ddp(Diverges, where, accumulate_grad_batches=accumulate)
    assert_alike_on_all_ranks(ours.module)
    assert ours.module.net[7].up.weight not in ours.trainer.optimizers[0].state


@on_ranks
def test_folding_ranks_may_use_different_parameters(where):
    class Unwatched(Diverges):
        on_before_optimizer_step = Task.on_before_optimizer_step

    like_ddp(Unwatched, where, settings=dict(gradients="fold"))


class UsesASideStream(Task):
    def forward(self, x):
        main, side = torch.accelerator.current_stream(), vars(self).setdefault("side", torch.Stream(x.device))
        x = self.net[0](x)
        side.wait_stream(main)
        with side:
            y = self.net[1](x)
        x.record_stream(side)
        main.wait_stream(side)
        y.record_stream(main)
        return self.net[2](y)


@pytest.mark.streaming
@on_ranks
def test_gradients_from_a_side_stream(where="device"):
    like_ddp(UsesASideStream, where)


class CommunicatesInItsBackward(Task):
    def forward(self, x):
        x = torch.distributed.nn.functional.all_reduce(self.net[0](x))
        return self.net[1:](x) if self.global_rank else x


@pytest.mark.filterwarnings("ignore::FutureWarning")
@on_ranks
def test_different_parameters_around_a_collective_in_the_backward(where):
    like_ddp(CommunicatesInItsBackward, where)


class HasItsOwnRate(Task):
    def on_train_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * (1 + self.global_rank)


@on_ranks
def test_every_layer_trains_at_rank_0s_rate(where="cpu"):
    with pytest.warns(UserWarning, match="'lr' differs") if dist.get_rank() else contextlib.nullcontext():
        like_one_device(HasItsOwnRate, where)


class MakesABufferOfAWeight(Task):
    def on_fit_start(self):
        self.register_buffer("anchor", self.net[0].up.weight.detach() + self.global_rank)


@pytest.mark.streaming
@on_ranks
def test_no_host_tensor_reaches_the_devices_backend(where="device"):
    def strictly(tensor, *arguments, real=dist.broadcast, **options):
        assert not tensor.is_cpu
        return real(tensor, *arguments, **options)

    with mock.patch.object(dist, "broadcast", strictly):
        like_one_device(MakesABufferOfAWeight, where)


class Sparse(Task):
    def __init__(self):
        super().__init__(nn.Embedding(50, 16, sparse=True), optimizer=torch.optim.SparseAdam)

    def forward(self, x):
        return self.net((x[:, 0] * 10).long() % 50)


@on_ranks
def test_sparse_gradients(where="cpu"):
    like_ddp(Sparse, where)


class WritesEverywhere(Task):
    def __init__(self):
        super().__init__()
        self.target = copy.deepcopy(self.net).requires_grad_(False)

    def loss(self, batch):
        return super().loss(batch) + (self.net(batch) - self.target(batch)).float().square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        time.sleep(0.03 * (self.global_rank == batch_idx % 2))  # The others must not write before this one has read.
        self.note(self.net[0].up.weight)
        for target, online in zip(self.target.parameters(), self.net.parameters(), strict=True):
            target.data.mul_(0.5).add_(online.data, alpha=0.5)
        with torch.no_grad():
            torch._foreach_mul_(list(self.net[0].parameters()), 0.9)
            self.net[1].up.weight.clamp_(-0.1, 0.1).add_(0.01)
            torch.add(self.net[2].up.bias, 0.01, out=self.net[2].up.bias)
            self.net[2].up.weight[0] += torch.randn(16, device=self.device)
            nn.init.normal_(self.net[2].down.bias, std=0.1)
        self.trainer.optimizers[0].state[self.net[0].up.weight]["exp_avg"].mul_(0.5)
        self.note(self.net[0].up.weight)


@pytest.mark.parametrize("world", [(1, 2), (2, 2)])
@on_ranks
def test_a_write_takes_effect_once(world, where):
    ours = like_ddp(WritesEverywhere, where)
    before = ours.module.net[0].up.weight.detach().clone()
    dist.barrier()
    ours.module.net[0].up.weight.data.add_(1 + dist.get_rank())  # After the run, each rank's weights are its own.
    dist.barrier()
    assert torch.equal(ours.module.net[0].up.weight, before + (1 + dist.get_rank()))


class Lags(Task):
    """One rank reads the weights late, after the others have long been ready to update them."""

    def on_before_optimizer_step(self, optimizer):
        if self.global_rank == self.global_step % 2:
            time.sleep(0.1)
            with torch.no_grad():
                self.note(self.net[0].norm(self.batches[0].to(self.device)))
                self.note([self.net[index].up(self.batches[0].to(self.device)).cpu() for index in range(3)])


@on_ranks
def test_no_update_starts_while_a_rank_still_reads(where):
    mixed = dict(precision="bf16-mixed", tolerance=TO_16_BIT_ROUNDING) if where == "device" else {}
    like_ddp(Lags, where)
    like_ddp(lambda: Lags(optimizer=sgd), where, **mixed)


@pytest.mark.streaming
@on_ranks
def test_a_slow_update_is_waited_for_by_every_rank(where="device"):
    def slowly(lane, job, run=Lane._run):
        time.sleep(0.004 * (dist.get_rank() == 1 and job.name in ("update", "mirror")))
        run(lane, job)

    with mock.patch.object(Lane, "_run", slowly):
        like_ddp(test_trainer.ValidatedTask, where, precision="bf16-mixed", tolerance=TO_16_BIT_ROUNDING, max_epochs=2)
        like_ddp(test_trainer.ValidatedTask, where)


@pytest.mark.simulated
@pytest.mark.parametrize("preset", ["exact", "lean"])
@on_ranks
def test_each_gradient_crosses_the_link_once_and_the_work_is_split(preset, where="device"):
    import simdevice

    class Counts(Task):
        def on_train_batch_start(self, batch, batch_idx):
            simdevice.reset_counters()

        def on_train_batch_end(self, *_):
            self.down = simdevice.counters().download_bytes

    def down(**options):
        build = lambda: Counts(stack(depth=6, width=128), [torch.randn(2, 128)] * 3)  # noqa: E731
        return train(build, True, where, dict(preset=preset), **OWN_BATCHES, **options).module.down

    alone, shares = down(**ALONE), [None, None]
    dist.all_gather_object(shares, down())
    assert sum(shares) == pytest.approx(alone, rel=0.03) and max(shares) < 0.6 * alone


@pytest.mark.simulated
@pytest.mark.parametrize("preset", ["exact", "lean"])
@pytest.mark.thorough
@on_ranks
def test_the_devices_peak_does_not_grow_with_depth(preset, where="device"):
    def peak(depth):
        build = lambda: Task(stack(depth=depth, width=256), [torch.randn(2, 256)] * 2)  # noqa: E731
        return harness.peak_of(lambda: train(build, True, where, dict(preset=preset), **OWN_BATCHES))

    assert peak(14) < 1.1 * peak(6)


@pytest.mark.simulated
@on_ranks
def test_gradients_are_reduced_while_the_backward_runs(where="device"):
    started, seen = [], []

    class Watches(Task):
        def forward(self, x):
            (first := self.net[0](x)).register_hook(lambda _: seen.append(len(started)))
            return self.net[1:](first)

    with mock.patch.object(dist, "reduce", lambda *a, real=dist.reduce, **k: (started.append(1), real(*a, **k))[1]):
        train(lambda: Watches(stack(depth=8, width=64), [torch.randn(8, 64)]), True, where, **OWN_BATCHES)
    assert 0.6 * len(started) < seen[0] < len(started)


@pytest.mark.simulated
@on_ranks
def test_the_test_group_finds_a_missing_wait(where="device"):
    tensor = torch.ones(64, device=harness.device())
    work = dist.all_reduce(tensor, async_op=True)
    with pytest.raises(RuntimeError, match="sim race"):
        tensor + 1
    work.wait()
    assert (tensor + 1).tolist() == [3] * 64


def muon_adam(parameters):
    return MuonAdam(list(parameters), lr=3e-3, eps=1e-4)


@on_ranks
def test_muon_matches_ddp(where):
    tolerance = TO_ROUNDING if where == "cpu" else dict(rtol=1e-2, atol=2e-4)  # The device iterates in bf16.
    both_ways(lambda: Tied(muon_adam, samples=12), where, tolerance=tolerance, gradient_clip_val=0.1)


# How far the weights may end from one rank's, as a share of how far that run moved them.
LOSSY = {
    "8bit": (dict(preset="8bit"), 0.02),
    "muon": (dict(preset="muon"), 0.03),
    "lean": (dict(preset="lean"), 0.15),
    "link int8": (dict(link="int8"), 0.05),
    "lean, link int4": (dict(preset="lean", link="int4"), 0.5),
}
_QUICK_RUNS = {((1, 2), "lean", 2), ((1, 2), "muon", 1), ((2, 2), "lean, link int4", 1)}
_LOSSY_RUNS = itertools.product([(1, 2), (1, 4), (2, 2)], LOSSY, [1, 2])


@pytest.mark.parametrize(
    "world, name, accumulate",
    [pytest.param(*run, marks=[] if run in _QUICK_RUNS else pytest.mark.thorough) for run in _LOSSY_RUNS],
    ids=str,
)
@on_ranks
def test_lossy_presets_match_one_rank_on_the_same_global_batch(world, name, accumulate, where):
    assert_like_one_rank(*LOSSY[name], accumulate, where)


@pytest.mark.streaming
@pytest.mark.parametrize("world", [(1, 2), pytest.param((2, 2), marks=pytest.mark.thorough)])
@on_ranks
def test_8bit_matches_one_rank_in_mixed_precision(world, where="device"):
    assert_like_one_rank(dict(preset="8bit"), 0.05, 1, where, precision="bf16-mixed")


@pytest.mark.parametrize("world", [(1, 2)])
@on_ranks
def test_8_bit_products_match_ddp_on_layers_that_round(world, where):
    from engine.test_matmul import task

    def build(**options):
        module = task(steps=4, **options)
        module.batches = [each * (1 + dist.get_rank()) for each in module.batches]
        return module

    options = OWN_BATCHES | dict(accumulate_grad_batches=2)
    ours = train(build, True, where, dict(matmul="fp8"), **options)
    assert_alike_on_all_ranks(ours.module)
    oracle, plain = (train(functools.partial(build, rounds=each), False, where, **options) for each in ("fp8", None))
    # A sum in another order makes a few values round the other way.
    assert harness.distance(ours, oracle, build) < 0.2 * harness.distance(ours, plain, build)


def assert_like_one_rank(settings, tolerance, accumulate, where, **options):
    optimizer = functools.partial(torch.optim.AdamW, lr=3e-3, eps=1e-4)
    build = functools.partial(Tied, optimizer, samples=48 * accumulate, plain=True)
    options |= dict(gradient_clip_val=0.5, accumulate_grad_batches=accumulate)
    ours = train(lambda: build(batch_size=8 // dist.get_world_size()), True, where, settings, **options)
    assert_alike_on_all_ranks(ours.module)
    losses = torch.stack(ours.module.notes)
    dist.all_reduce(losses)
    alone = train(lambda: build(batch_size=8), True, where, settings, **options, **ALONE)
    torch.testing.assert_close(losses / dist.get_world_size(), torch.stack(alone.module.notes), rtol=5e-3, atol=0)
    assert harness.distance(ours, alone, build) < tolerance


@pytest.mark.parametrize("world", [(2, 1)])
@on_ranks
def test_link_compression_shrinks_what_machines_send(world, where="cpu"):
    def sent(link):
        sizes = []

        def counting(real, position):
            def call(*arguments, **options):
                sizes.append(arguments[position].nbytes * options.get("async_op", False))
                return real(*arguments, **options)

            return call

        with mock.patch.multiple(
            dist, all_reduce=counting(dist.all_reduce, 0), all_gather=counting(dist.all_gather, 1)
        ):
            train(lambda: Task(stack(width=128), [torch.randn(4, 128)]), True, where, dict(link=link), **OWN_BATCHES)
        return sum(sizes)

    native = sent("native")
    assert sent("int8") < 0.28 * native and sent("int4") < 0.16 * native


@pytest.mark.parametrize("settings", [dict(frozen_weights="bf16"), dict(compile=True)], ids=["packed", "compiled"])
@pytest.mark.streaming
@on_ranks
def test_other_settings(settings, where="device"):
    def build():
        task = Task(stack(dropout=0.0), optimizer=test_trainer.trainable)
        task.net[0].bfloat16().float().requires_grad_(False)
        return task

    plain, ours = (train(with_own_batches(build), s, where, settings, **OWN_BATCHES) for s in (False, True))
    harness.assert_same(ours.record, plain.record)
