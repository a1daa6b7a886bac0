"""Measures this machine, in a second or two."""

import contextlib
import functools
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ..kernels.layout import pieces
from ..kernels.quantizing import BY_NAME, multiplied, refusal
from ..memory import cores, cuda
from ..memory.arena import HostMemory, Purpose
from ..memory.system import available_host_bytes
from ..memory.workers import Workers
from ..planning import probe
from .cards import Card

_BYTES = 2**27
"""More than a GPU's cache, and than most processors'."""
_MOST_BYTES = 2**32
_LONG_ENOUGH = 0.05
_LARGEST_SIDE = 8192


@dataclass(frozen=True)
class Measured:
    card: Card
    upload: float | None = None
    download: float | None = None
    pins: bool | None = None


def default_device() -> torch.device:
    """The one that Lightning would choose."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    return torch.device("mps", 0) if torch.backends.mps.is_available() else torch.device("cpu")


@functools.cache
def measure(device: torch.device) -> Measured:
    precision, name = cuda.fastest_precision(device.type), cuda.describe(device)
    dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(precision, torch.float32)
    free = None if cuda.shares_host_memory(device) else cuda.free_device_bytes(device)
    size = min(_BYTES, (free or 8 * _BYTES) // 32 * 4)
    with torch.no_grad():
        flops, ram = _flops(device, dtype, size), _ram()
        bandwidth = ram if device.type == "cpu" else _bandwidth(device, size)
        if cuda.shares_host_memory(device):
            return Measured(Card(name, None, flops, bandwidth, math.inf, ram, None, precision, device.type))
        upload, download, pins = _link(device, size)
    card = Card(name, free, flops, bandwidth, min(upload, download), ram, None, precision, device.type)
    return Measured(replace(card, is_integrated=cuda.is_integrated(device)), upload, download, pins)


@functools.cache
def gain(device: torch.device, matmul: str) -> float | None:
    """How many times as fast products are in an 8-bit format, without the quantizing. None if the device lacks it."""
    if refusal(kind := BY_NAME[matmul], device):
        return None
    card = measure(device).card
    with torch.no_grad():
        return _flops(device, kind, min(_BYTES, (card.memory or 8 * _BYTES) // 8) // 4) / card.flops


def card_for(device: torch.device, matmul: str) -> Card:
    card = measure(device).card
    if matmul == "native":
        return card
    return replace(card, fp8=gain(device, "fp8"), int8=gain(device, "int8"))


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    """The best of a few runs, since a busy machine only ever adds time. Events on MPS cannot time short work."""

    def on_the_clock() -> float:
        start = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - start

    if not cuda.shares_host_memory(device):
        return probe.seconds(device, work)
    return max(min(on_the_clock() for _ in range(4)), 1e-9)


def _flops(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """On larger and larger matrices, until one takes long enough on the wall's clock."""
    side, rate = 256, 0.0
    while True:
        matrix = torch.full((side, side), 1 if dtype.itemsize == 1 else 1 / side, dtype=dtype, device=device)
        product, start = multiplied if dtype.itemsize == 1 else torch.mm, time.perf_counter()
        rate = max(rate, 2 * side**3 / _seconds(device, functools.partial(product, matrix, matrix)))
        if time.perf_counter() - start > 4 * _LONG_ENOUGH or side >= _LARGEST_SIDE or 4 * matrix.nbytes > size:
            return rate
        side *= 2


def _ram() -> float:
    """On the threads of an update, and in place as that is."""
    size = max(_BYTES, min(4 * cores.cache_bytes(), available_host_bytes() // 4, _MOST_BYTES))
    with contextlib.closing(Workers()) as workers:
        values = torch.ones(size // 4, dtype=torch.float32, device="cpu").numpy()
        tasks = [functools.partial(values[piece].__imul__, 1) for piece in pieces(values.size)]
        return 2 * size / _seconds(torch.device("cpu"), lambda: workers.run(tasks))


def _bandwidth(device: torch.device, size: int) -> float:
    values = torch.ones(size // 4, dtype=torch.float32, device=device)
    return 2 * size / _seconds(device, lambda: values.mul_(1))


def _link(device: torch.device, size: int) -> tuple[float, float, bool]:
    drain = functools.partial(torch.accelerator.synchronize, device)
    with contextlib.closing(HostMemory(device, drain)) as memory, warnings.catch_warnings(action="ignore"):
        host, slot = memory.bytes(size, Purpose.TRANSFERS), torch.zeros(size, dtype=torch.uint8, device=device)
        pins = memory.pin(host)
        upload = size / _seconds(device, lambda: slot.copy_(host, non_blocking=True))
        download = size / _seconds(device, lambda: host.copy_(slot, non_blocking=True))
    return upload, download, pins
