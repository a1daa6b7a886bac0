"""Times the host kernel beside torch's fused AdamW with the casts that offloading needs around it."""

import contextlib
import statistics
import time
from collections.abc import Callable

import torch

from ..memory.arena import HostMemory, Purpose
from ..memory.workers import Workers
from ..optim.adam_kernel import AdamScalars, adam_tasks

_TENSOR = 2**22
_REPEATS = 9


def time_kernels(parameters: int) -> dict[str, float]:
    """Both take a bf16 gradient, update fp32 weights and moments, and leave bf16 weights. They take turns."""
    sizes = [min(parameters, _TENSOR)] * max(parameters // _TENSOR, 1)
    with contextlib.closing(Workers()) as workers:
        steps = {"megatrain": _ours(sizes, workers), "torch_fused": _torch_fused(sizes)}
        times: dict[str, list[float]] = {name: [] for name in steps}
        for _ in range(1 + _REPEATS):
            for name, step in steps.items():
                start = time.perf_counter()
                step()
                times[name].append(time.perf_counter() - start)
    rates = {name: sum(sizes) / statistics.median(taken[1:]) for name, taken in times.items()}
    return {f"{name}_parameters_per_second": rate for name, rate in rates.items()} | {
        "ratio": rates["megatrain"] / rates["torch_fused"],
        "parameters": sum(sizes),
        "threads": torch.get_num_threads(),
    }


def _ours(sizes: list[int], workers: Workers) -> Callable[[], object]:
    memory = HostMemory(torch.device("cpu"), lambda: None)
    group = torch.optim.AdamW([torch.zeros(1)]).param_groups[0]
    dtypes = (torch.float32, torch.bfloat16, torch.float32, torch.float32)
    tensors = [[memory.empty_like(torch.empty(size), dtype, Purpose.STATE) for dtype in dtypes] for size in sizes]
    for weight, mirror, _, _ in tensors:
        mirror.copy_(weight.normal_())
    scalars = AdamScalars.of(group, 1, 1.0)
    # As in training, the gradient lies in the mirror.
    return lambda: workers.run([task for w, g, m, v in tensors for task in adam_tasks(w, g, m, v, g, scalars)])


def _torch_fused(sizes: list[int]) -> Callable[[], object]:
    weights = [torch.randn(size) for size in sizes]
    narrow = [weight.bfloat16() for weight in weights]
    wide = [torch.zeros_like(weight) for weight in weights]
    optimizer = torch.optim.AdamW(weights, fused=True)
    for weight, gradient in zip(weights, wide, strict=True):
        weight.grad = gradient

    def step() -> None:
        torch._foreach_copy_(wide, narrow)
        optimizer.step()
        torch._foreach_copy_(narrow, weights)

    return step
