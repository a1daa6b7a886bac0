"""Random module trees under random Trainer options, trained both ways."""

import functools
import os
import random

import pytest
import torch
import torch.nn.functional as F
from harness import (
    AUTO,
    EXACT,
    TO_16_BIT_ROUNDING,
    TO_ROUNDING,
    Layer,
    Task,
    Validated,
    adamw,
    assert_same,
    both_ways,
    sgd,
    train,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_megatrain.engine import governor
from lightning_megatrain.planning.cost import Placement

COUNT = int(os.environ.get("RANDOM_MODULES", 0))
SEEDS = [pytest.param(seed, marks=[pytest.mark.thorough] * (seed >= 15 > COUNT)) for seed in range(COUNT or 30)]


class Branch(nn.Module):
    """Runs its children in one of several ways, some of which depend on the host's generator."""

    def __init__(self, children, way):
        super().__init__()
        self.way, self.gain = way, nn.Parameter(torch.full((16,), 0.5))
        self.parts = (
            nn.ModuleDict({str(i): c for i, c in enumerate(children)}) if way == "sum" else nn.ModuleList(children)
        )

    def forward(self, x):
        if self.way == "sum":
            return sum(part(x.clone()) for part in self.parts.values()).tanh() * self.gain
        for part in self.parts:
            if self.way == "skip":
                x = part(x) if torch.rand(()) < 0.6 else x
            elif self.way == "repeat":
                x = part(part(x).tanh())
            elif self.way == "checkpoint":
                x = checkpoint(part, x, use_reentrant=False)
            elif self.way == "no grad":
                with torch.no_grad():
                    gate = part(x).sigmoid()
                x = x * gate
        return x.tanh() * self.gain


class InPlace(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        y[:, ::2].mul_(0.5)
        return F.dropout(y.add_(x), 0.2, self.training, inplace=True).clone()


class Transposed(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T.contiguous().T + self.bias[:8].repeat(2)


def random_tree(rng, made, depth):
    if made and rng.random() < 0.12:
        return rng.choice(made)
    if depth == 0 or rng.random() < 0.25:
        linear = rng.choice([nn.Linear, InPlace, Transposed])
        module = rng.choice([Layer, Layer, lambda: linear(16, 16), lambda: nn.BatchNorm1d(16), nn.GELU, nn.Dropout])()
        twins = [other for other in made if isinstance(other, nn.Linear) and isinstance(module, nn.Linear)]
        if twins and rng.random() < 0.4:
            module.weight = rng.choice(twins).weight
    else:
        children = [random_tree(rng, made, depth - 1) for _ in range(rng.randint(1, 4))]
        way = rng.choice(["sequential", "sum", "skip", "repeat", "checkpoint", "no grad"])
        module = nn.Sequential(*children) if way == "sequential" else Branch(children, way)
    if rng.random() < 0.15:
        module.requires_grad_(False)
    made.append(module)
    return module


class RandomTask(Validated, Task):
    pass


def random_task(seed):
    rng, made = random.Random(seed), []
    net = nn.Sequential(*(random_tree(rng, made, 2) for _ in range(3)), nn.Linear(16, 4))
    return RandomTask(net, [torch.randn(rng.choice([8, 40]), 16) for _ in range(5)], rng.choice([adamw, sgd]))


@pytest.mark.streaming
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 6])
@pytest.mark.thorough
def test_a_random_placement_changes_no_bit(seed, monkeypatch):
    def place(workload, *_, **__):
        modes = tuple(rng.choice(block.modes) for block in workload.blocks)
        resident = frozenset(index for index in range(len(modes)) if rng.random() < 0.5)
        products = {
            index: {each: rng.choice(["keep", "offload"]) for each in block.products if rng.random() < 0.7}
            for index, block in enumerate(workload.blocks)
            if modes[index] == "recompute"
        }
        return Placement(modes, resident, rng.choice([1, 4]) * workload.window, products)

    rng = random.Random(seed)
    monkeypatch.setattr(governor, "best_placement", place)
    options = dict(precision=rng.choice(["32-true", "bf16-mixed"]), max_epochs=2)
    runs = (train(lambda: random_task(seed), True, settings=settings, **options) for settings in (AUTO, {}))
    assert_same(*(run.record for run in runs), EXACT)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_tree_matches_plain_lightning(seed, where):
    build = functools.partial(random_task, seed)
    rng = random.Random(-seed - 1)
    precision = rng.choice(["32-true", "bf16-mixed"])
    options = dict(precision=precision, accumulate_grad_batches=rng.choice([1, 1, 2, 3]))
    options |= rng.choice(
        [{}, dict(gradient_clip_val=0.1), dict(gradient_clip_val=0.01, gradient_clip_algorithm="value")]
    )
    options |= dict(val_check_interval=rng.choice([1.0, 2]), num_sanity_val_steps=rng.choice([0, 1]))
    settings = dict(
        activations=rng.choice(["recompute", "recompute", "offload", "keep"]), resident_blocks=rng.choice([0, 0, 2])
    )
    settings["blocks"] = rng.choice(["auto", "auto", "net.*", "Linear"])
    both_ways(
        build, where, settings, tolerance=TO_ROUNDING if precision == "32-true" else TO_16_BIT_ROUNDING, **options
    )
