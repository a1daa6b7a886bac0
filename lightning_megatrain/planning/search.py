"""Chooses the placement that the cost model finds fastest, among those that fit the device's spare memory."""

import itertools
from collections.abc import Iterator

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
    leaving = max((block.saved for block, mode in changed if mode == OFFLOAD), default=0)
    prefetched = 2 * (placement.ahead - workload.window)
    return kept + leaving + prefetched + sum(blocks[index].held for index in placement.resident)


def extra_host_bytes(workload: Workload, placement: Placement) -> int:
    pairs = zip(workload.blocks, placement.activations, strict=True)
    return sum(block.saved for block, mode in pairs if mode == OFFLOAD != block.modes[0])


def best_placement(
    workload: Workload, hardware: Hardware, device_bytes: int, host_bytes: int, *, residents: bool = True
) -> Placement:
    """The sizes are what is spare under the leanest placement."""
    fitting = [leanest(workload)]
    for candidate in _candidates(workload):
        room = device_bytes - extra_device_bytes(workload, candidate)
        if room >= 0 and extra_host_bytes(workload, candidate) <= host_bytes:
            resident = _spread(workload, room) if residents else frozenset()
            fitting.append(Placement(candidate.activations, resident, candidate.ahead))
    times = [step_seconds(workload, placement, hardware) for placement in fitting]
    close = [placement for placement, time in zip(fitting, times, strict=True) if time <= min(times) * (1 + _NOISE)]
    # The model leaves out Python's time, which recomputing and uploading both cost.
    return max(
        close,
        key=lambda p: (-extra_host_bytes(workload, p), p.activations.count(KEEP), len(p.resident), p.ahead),
    )


def _candidates(workload: Workload) -> Iterator[Placement]:
    """The last blocks are the ones to keep, since the backward frees them first."""
    blocks = workload.blocks
    free = [index for index, block in enumerate(blocks) if KEEP in block.modes[1:]]
    counts = {round(len(free) * step / _MOST_COUNTS) for step in range(_MOST_COUNTS + 1)}
    for count, offloads, depth in itertools.product(sorted(counts), (False, True), _DEPTHS):
        kept = set(free[len(free) - count :])
        modes = tuple(
            KEEP if index in kept else OFFLOAD if offloads and OFFLOAD in block.modes else block.modes[0]
            for index, block in enumerate(blocks)
        )
        yield Placement(modes, frozenset(), depth * workload.window)


def _spread(workload: Workload, room: int) -> frozenset[int]:
    """Resident blocks that lie evenly among the others, whose uploads their compute then hides."""
    blocks, chosen = workload.blocks, set()
    bits = len(blocks).bit_length()
    for back in sorted(range(len(blocks)), key=lambda n: f"{n:0{bits}b}"[::-1]):
        index = len(blocks) - 1 - back
        if 0 < blocks[index].held <= room:
            chosen.add(index)
            room -= blocks[index].held
    return frozenset(chosen)
