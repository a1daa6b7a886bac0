"""Tasks for several ranks."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import ALONE, Task, both_ways, stack
from torch import nn

OWN_BATCHES = dict(use_distributed_sampler=False)


def with_own_batches(build):
    def built():
        task = build()
        if all(isinstance(batch, torch.Tensor) for batch in task.batches):
            task.batches = [batch.roll(dist.get_rank(), -1) for batch in task.batches]
        return task

    return built


def like_ddp(build, where, **options):
    return both_ways(with_own_batches(build), where, **OWN_BATCHES | options)


def like_one_device(build, where, **options):
    """For what DDP refuses, or lets diverge. Every rank has the same batches, so their mean is each one's gradient."""
    return both_ways(build, where, oracle=ALONE, **OWN_BATCHES | options)


def assert_alike_on_all_ranks(module):
    state = {name: parameter.detach().float().clone() for name, parameter in module.named_parameters()}
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, state)
    for other in states:
        torch.testing.assert_close(other, state, rtol=0, atol=0)


class Tied(Task):
    """A language model with a tied head and a batch norm, whose samples Lightning divides among the ranks."""

    def __init__(self, optimizer=None, samples=48, width=32, batch_size=2, plain=False):
        super().__init__(stack(width=width, dropout=0.0 if plain else 0.1), torch.randint(96, (samples, 9)), optimizer)
        self.embedding, self.head = nn.Embedding(96, width), nn.Linear(width, 96, bias=False)
        self.head.weight, self.batch_size = self.embedding.weight, batch_size
        self.norm = nn.LayerNorm(width) if plain else nn.BatchNorm1d(width)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def loss(self, tokens):
        hidden = self.norm(self.net(self.embedding(tokens[:, :-1])).flatten(0, 1))
        return F.cross_entropy(self.head(hidden).float(), tokens[:, 1:].flatten())

    def train_dataloader(self):
        sampler = torch.utils.data.DistributedSampler(
            self.batches, self.trainer.world_size, self.global_rank, shuffle=False
        )
        return torch.utils.data.DataLoader(self.batches, self.batch_size, sampler=sampler)
