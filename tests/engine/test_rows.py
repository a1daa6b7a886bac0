"""Random chains of calls on deferred tensors give the values and the gradients of real ones."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same

from lightning_megatrain.engine.chunking import Chunks
from lightning_megatrain.rows import logits
from lightning_megatrain.rows.stand_in import StandIn


def like(z, rng, dims=None):
    """An operand that broadcasts to it."""
    shape = [size if rng.random() < 0.6 else 1 for size in z.shape][rng.randrange(z.dim()) if dims is None else 0 :]
    return torch.randn(shape, dtype=z.dtype, generator=torch.Generator().manual_seed(rng.randrange(99)))


def some_dim(z, rng):
    return rng.randrange(-z.dim(), z.dim())


def sliced(z, rng):
    dim = some_dim(z, rng) % z.dim()
    return z[(*[slice(None)] * dim, slice(rng.randrange(2), None, rng.choice([1, 1, 2])))]


def hooked(z, rng):
    if z.requires_grad:
        z.register_hook(lambda gradient: gradient * 2)
    return z


def written_through_a_view(z, rng):
    z = z * 1
    z[..., :1].mul_(3)
    return z


def operand_written(z, rng):
    z = z + (operand := like(z, rng))
    operand.zero_()
    return z


CALLS = [
    *[sliced] * 3,
    hooked,
    written_through_a_view,
    operand_written,
    lambda z, rng: z.float().double(),
    lambda z, rng: z * 0.5,
    lambda z, rng: z.tanh(),
    lambda z, rng: z * like(z, rng),
    lambda z, rng: like(z, rng) - z,
    lambda z, rng: z * z.detach().sigmoid(),
    lambda z, rng: (z + 1).mul_(like(z, rng)),
    lambda z, rng: torch.where(like(z, rng) > 0, z, -z),
    lambda z, rng: z - z.mean(some_dim(z, rng), keepdim=True),
    lambda z, rng: z.unsqueeze(some_dim(z, rng)),
    lambda z, rng: z.squeeze(),
    lambda z, rng: z.select(some_dim(z, rng), 0),
    lambda z, rng: z[:, None].expand(-1, 2, *z.shape[1:]),
    lambda z, rng: z[torch.tensor([0, 0, -1])],
    lambda z, rng: z[torch.arange(len(z)) % 3 != 1],
    lambda z, rng: z.index_select(some_dim(z, rng), torch.tensor([0, 0])),
    lambda z, rng: z.reshape(-1, z.shape[-1]),
    lambda z, rng: z.flatten(some_dim(z, rng)),
    lambda z, rng: z.unflatten(dim := some_dim(z, rng), (-1, 2 - z.shape[dim] % 2)),
    lambda z, rng: z.transpose(some_dim(z, rng), some_dim(z, rng)),
    lambda z, rng: z.contiguous(),
    lambda z, rng: z.chunk(2, some_dim(z, rng))[-1],
    lambda z, rng: sum(z.unbind(some_dim(z, rng))),
    lambda z, rng: z.log_softmax(some_dim(z, rng)),
    lambda z, rng: z.logsumexp(some_dim(z, rng), keepdim=rng.random() < 0.5),
    lambda z, rng: z.sum(some_dim(z, rng)),
    lambda z, rng: z.mean([0, -1] if z.dim() > 1 else 0, keepdim=True),
    lambda z, rng: z.cumsum(some_dim(z, rng)),
    lambda z, rng: z.flip(some_dim(z, rng)),
    lambda z, rng: z.gather(some_dim(z, rng), torch.zeros(z.shape, dtype=torch.long)),
    lambda z, rng: torch.cat([z, z.cos()], some_dim(z, rng)),
    lambda z, rng: torch.stack([z, like(z, rng).expand_as(z)], some_dim(z, rng)),
    lambda z, rng: F.layer_norm(z, z.shape[-rng.randint(1, min(2, z.dim())) :], eps=0.1),
    lambda z, rng: F.linear(z, torch.eye(5, z.shape[-1], dtype=z.dtype) + 0.1),
]


def chain(z, seed):
    """Also gives how many calls were put off."""
    rng, results, deferred = random.Random(seed), [z], 0
    for _ in range(6):
        before = results[-1] if rng.random() < 0.8 else rng.choice(results)
        if before.dim() and before.numel():
            results.append(after := rng.choice(CALLS)(before, rng))
            deferred += isinstance(after, StandIn) and after.memory.values is None
    return [results[-1], rng.choice(results)], deferred


def outcome(results, inputs, is_twice):
    loss = sum((each * 0.3).sin().sum() for each in results)
    if is_twice:
        loss = loss + torch.autograd.grad(loss, inputs[0], create_graph=True)[0].square().sum()
    gradients = torch.autograd.grad(loss, inputs)
    return [(each.shape, each.dtype) for each in results], [each.tolist() for each in results], loss, gradients


class Nowhere:
    """A run with no weights."""

    link = type("Link", (), dict(device=torch.device("cpu")))
    staleness = staticmethod(lambda _: None)
    tape = None


def as_logits(hidden, weight, bias, seed):
    return chain(logits.defer(hidden, weight, bias), seed)


def in_a_block(hidden, weight, bias, seed):
    with Chunks(hidden[..., 0].numel(), Nowhere, Nowhere).running():
        return chain(F.linear(hidden.clone(), weight, bias), seed)


@pytest.mark.parametrize("deferring", [as_logits, in_a_block])
def test_a_random_chain_of_calls_stands_for_the_real_one(deferring):
    count, put_off = int(os.environ.get("RANDOM_CHAINS", 60)), 0
    for seed in range(count):
        torch.manual_seed(seed)
        shapes = [(4, 6, 3), (1, 7, 3), (9, 3), (2, 3, 4, 3)][seed % 4], (12, 3), (12,)
        inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        expected = outcome(chain(F.linear(*inputs), seed)[0], inputs, seed % 7 == 0)
        results, deferred = deferring(*inputs, seed)
        assert_same(outcome(results, inputs, seed % 7 == 0), expected, dict(rtol=1e-5, atol=1e-6), f"seed {seed}")
        put_off += deferred
    assert put_off > 2 * count
