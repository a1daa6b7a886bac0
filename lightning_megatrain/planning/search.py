"""Chooses the placement that the cost model finds fastest, among those that fit the device's spare memory."""

import itertools
from collections.abc import Iterator, Sequence

from .cost import KEEP, OFFLOAD, Hardware, Placement, Workload, step_seconds

_MOST_COUNTS = 24
"""How many different numbers of kept blocks are tried."""
_DEPTHS = (1, 2, 4)
"""Of prefetching, in windows."""
_NOISE = 0.002
"""Times that differ by less than this share count as equal."""


def leanest(workload: Workload) -> Placement:
    return Placement(tuple(block.modes[0] for block in workload.blocks), frozenset(), workload.window)


def extra_device_bytes(workload: Workload, placement: Placement) -> int:
    """What it takes beyond the leanest placement."""
    blocks = workload.blocks
    changed = [(b, mode) for b, mode in zip(blocks, placement.activations, strict=True) if mode != b.modes[0]]
    kept = sum(block.saved for block, mode in changed if mode == KEEP)
    prefetched = 2 * (placement.ahead - workload.window)
    return (
        kept
        + travelling_bytes(workload, placement)
        + prefetched
        + sum(blocks[index].held for index in placement.resident)
    )


def travelling_bytes(workload: Workload, placement: Placement) -> int:
    """Of offloaded activations: one block's are on their way while another computes."""
    return max(_offloaded(workload, placement), default=0)


def extra_host_bytes(workload: Workload, placement: Placement) -> int:
    return sum(_offloaded(workload, placement))


def _offloaded(workload: Workload, placement: Placement) -> list[int]:
    pairs = zip(workload.blocks, placement.activations, strict=True)
    return [block.saved for block, mode in pairs if mode == OFFLOAD != block.modes[0]]


def best_placement(
    workload: Workload, hardware: Hardware, device_bytes: int, host_bytes: int, *, residents: bool = True
) -> Placement:
    """The sizes are what is spare under the leanest placement."""
    fitting = [leanest(workload)]
    for candidate in _candidates(workload, host_bytes):
        room = device_bytes - extra_device_bytes(workload, candidate)
        if room >= 0:
            resident = _spread([block.held for block in workload.blocks], room) if residents else frozenset()
            fitting.append(Placement(candidate.activations, resident, candidate.ahead))
    times = [step_seconds(workload, placement, hardware) for placement in fitting]
    close = [placement for placement, time in zip(fitting, times, strict=True) if time <= min(times) * (1 + _NOISE)]
    # The model leaves out Python's time, which recomputing and uploading both cost.
    return max(
        close,
        key=lambda p: (-extra_host_bytes(workload, p), p.activations.count(KEEP), len(p.resident), p.ahead),
    )


def _candidates(workload: Workload, host_bytes: int) -> Iterator[Placement]:
    """The last blocks are the ones to keep, since the backward frees them first."""
    blocks = workload.blocks
    free = [index for index, block in enumerate(blocks) if KEEP in block.modes[1:]]
    counts = {round(len(free) * step / _MOST_COUNTS) for step in range(_MOST_COUNTS + 1)}
    for count, room in itertools.product(sorted(counts), sorted({0, host_bytes})):
        kept = set(free[len(free) - count :])
        may_leave = [b.saved * (OFFLOAD in b.modes[1:] and index not in kept) for index, b in enumerate(blocks)]
        chosen = dict.fromkeys(kept, KEEP) | dict.fromkeys(_spread(may_leave, room), OFFLOAD)
        modes = tuple(chosen.get(index, block.modes[0]) for index, block in enumerate(blocks))
        yield from (Placement(modes, frozenset(), depth * workload.window) for depth in _DEPTHS)


def _spread(sizes: Sequence[int], room: int) -> frozenset[int]:
    """As many as fit, lying evenly among the others, so that the link's load is even too."""
    bits, chosen = len(sizes).bit_length(), set()
    for back in sorted(range(len(sizes)), key=lambda n: f"{n:0{bits}b}"[::-1]):
        index = len(sizes) - 1 - back
        if 0 < sizes[index] <= room:
            chosen.add(index)
            room -= sizes[index]
    return frozenset(chosen)
