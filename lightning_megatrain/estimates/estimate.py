"""One preset's estimate, through the engine's own placement search and cost model."""

import bisect
import math
from dataclasses import dataclass, replace

from ..config import MegaTrainConfig
from ..planning import search
from ..planning.cost import Work, Workload, step_times
from ..planning.plan import FILL
from .model import Model
from .peaks import device_bytes, least_bytes
from .work import Batch, Machine, Training

_TOKENS, _UNIFIED_TOKENS = 16_384, 512
"""In a micro-batch, unless the user says otherwise."""
_MOST_TOKENS = 2**20
"""In a sequence, for a model that states no limit."""


@dataclass(frozen=True)
class Estimate:
    """Memory is for each machine and each device, and speed is for all together."""

    fits: bool
    lacks: str | None
    """The memories that are too small, if any is."""
    host_bytes: int
    device_bytes: int
    hiding_tokens: int | None
    """The smallest micro-batch whose products take as long as its uploads. None if nothing streams."""
    batch_size: int
    tokens_per_second: float
    seconds: float
    bottleneck: str
    precision: str


def estimate(config: MegaTrainConfig, model: Model, machine: Machine, batch: Batch, tokens: int = 0) -> Estimate:
    """For a batch of size 0, it chooses one."""
    hardware, precision = machine.hardware, _precision(config, machine)
    training = Training(model, machine, config, precision)
    hiding = _hiding_tokens(training, batch.length) if training.streams else None
    if not batch.size:
        wanted = math.ceil((_UNIFIED_TOKENS if hiding is None else max(hiding, _TOKENS)) / batch.length)
        batch = _largest_fitting(training, replace(batch, size=wanted), hiding or 0)
    host, device = least_bytes(training, Workload(training.costs(batch), training.window), batch)
    training.copies *= 2 * hardware.devices * training.copies <= machine.host_memory - host
    workload = Workload(training.costs(batch), training.window, batch.accumulate, training.update(batch))
    host, placement = host + hardware.devices * training.copies, search.leanest(workload)
    if training.budget is not None:
        spare = int(FILL * training.budget) - device - training.window  # The engine's measured peak has that margin.
        placement = search.best_placement(
            workload, hardware, spare, max(machine.host_memory - host, 0) // (2 * hardware.devices)
        )
        host += hardware.devices * search.extra_host_bytes(workload, placement)
        device = max(device, device_bytes(training, workload, placement, batch))
    times, lacks = step_times(workload, placement, hardware), " and ".join(sorted(_shortages(training, batch)))
    rate = hardware.devices * hardware.machines * batch.tokens * batch.accumulate / sum(times.values())
    bottleneck = max(times, key=times.__getitem__)
    return Estimate(
        not lacks, lacks or None, host, device, hiding, batch.size, rate, tokens / rate, bottleneck, precision
    )


def _precision(config: MegaTrainConfig, machine: Machine) -> str:
    """Folding cannot wait to see whether a step overflows."""
    return "32-true" if machine.card.precision == "16-mixed" and config.gradients == "fold" else machine.card.precision


def longest(config: MegaTrainConfig, model: Model, machine: Machine, accumulate: int) -> int:
    """The longest single sequence that fits and that the model takes, in whole multiples of 1,024 tokens."""
    training, most = Training(model, machine, config, _precision(config, machine)), model.longest or _MOST_TOKENS

    def is_too_long(length: int) -> bool:
        return bool(_shortages(training, Batch(1, length, accumulate)))

    if not is_too_long(most):
        return most
    return 1024 * bisect.bisect(range(1024, most, 1024), False, key=is_too_long)


def _hiding_tokens(training: Training, length: int) -> int:
    hardware, costs = training.machine.hardware, training.costs(Batch(1, length), only_products=True)
    seconds = Work(up=sum(block.weights for block in costs)).seconds(hardware)
    return math.ceil(seconds * hardware.flops * length / max(sum(block.flops for block in costs), 1))


def _shortages(training: Training, batch: Batch) -> set[str]:
    host, device = least_bytes(training, Workload(training.costs(batch), training.window), batch)
    needs = {"RAM": (host, training.machine.host_memory), "GPU": (device, training.budget or 0)}
    return {name for name, (need, size) in needs.items() if need > size}


def _largest_fitting(training: Training, batch: Batch, hiding: int) -> Batch:
    """In chunks only up to the ``hiding`` tokens. If the RAM is too small for any, the largest that the GPU takes."""
    excused = _shortages(training, replace(batch, size=1)) & {"RAM"}
    low, high = 1, batch.size
    while low < high:
        middle = (low + high + 1) // 2
        tried = replace(batch, size=middle)
        is_whole = not any(training.is_in_chunks(index, tried) for index in range(len(training.blocks)))
        fits = (is_whole or tried.tokens <= hiding) and _shortages(training, tried) <= excused
        low, high = (middle, high) if fits else (low, middle - 1)
    return replace(batch, size=low)
