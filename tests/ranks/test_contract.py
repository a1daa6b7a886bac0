"""The behaviour contract on two ranks, against Lightning's DDP."""

import harness
import pytest
import torch
import torch.distributed as dist
from crew import on_ranks
from harness import both_ways
from unchanged import test_habits, test_model

CASES = test_model.CASES | test_habits.CASES


def with_own_batches(build):
    def built():
        task = build()
        if all(isinstance(batch, torch.Tensor) for batch in task.batches):
            task.batches = [batch.roll(dist.get_rank(), -1) for batch in task.batches]
        return task

    return built


@pytest.mark.parametrize("name", CASES)
@on_ranks
def test_the_contract(name, where):
    both_ways(with_own_batches(CASES[name]), where, use_distributed_sampler=False)
