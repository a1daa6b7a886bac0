"""Measures the rates that the cost model needs, in a few milliseconds."""

import functools
import math
from collections.abc import Callable

import torch

from ..kernels.quantizing import multiplied
from ..memory.link import Link
from ..torch_internals import no_autocast
from .cost import Hardware

_LARGEST_SIDE = 4096
_REPEATS = 3


def probe(link: Link, window: int, dtype: torch.dtype, codes: torch.dtype | None = None) -> Hardware:
    """On a matrix that is no larger than a block's own. RAM is taken to carry both directions of the link at once."""
    device = link.device
    side = min(_LARGEST_SIDE, max(math.isqrt(window // (2 * dtype.itemsize)) // 32 * 32, 32))
    with torch.no_grad(), no_autocast():
        matrix = torch.ones(side, side, dtype=dtype, device=device)
        host = link.pool.take(matrix.nbytes).view(dtype).view(side, side)
        link.memory.pin(host)
        product = seconds(device, lambda: matrix @ matrix)
        copy = seconds(device, lambda: host.copy_(matrix, non_blocking=True))
        bandwidth = 2 * matrix.nbytes / seconds(device, matrix.neg)
        gain = 1 if codes is None else product / seconds(device, functools.partial(multiplied, *[matrix.to(codes)] * 2))
    return Hardware(
        2 * side**3 / product, matrix.nbytes / copy, 2 * matrix.nbytes / copy, bandwidth=bandwidth, gain=gain
    )


def seconds(device: torch.device, work: Callable[[], object]) -> float:
    start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
    work()
    start.record()
    for _ in range(_REPEATS):
        work()
    end.record()
    end.synchronize()
    return max(start.elapsed_time(end) / 1e3 / _REPEATS, 1e-12)
