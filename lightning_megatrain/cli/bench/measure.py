"""One contender's timed run. It is meant to have a process to itself."""

import itertools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...estimates.llama import Shape, empty_llama, seeded_llama, seeded_tokens
from ...memory import cuda
from ...memory.timeline import Timeline
from ..devices import resolve
from . import process_group
from .contenders import CONTENDERS
from .host_memory import PeakMemory, ProportionalMemory
from .processes import OUT_OF_DEVICE_MEMORY, Rank
from .training import Setup, Trial

WARM_UP_STEPS = 2
_TRACED_STEPS = 2
_WARM_UP_SHAPE = Shape(64, 2, 64, 64)


class Steps:
    """Each step's loss, and when it ended."""

    def __init__(self, accumulate: int) -> None:
        self._accumulate = accumulate
        self._shares: list[Tensor] = []
        self._ends: list[float] = []
        self.losses: list[float] = []

    def record(self, share: Tensor) -> None:
        self._shares.append(share.detach())
        if len(self._shares) == self._accumulate:
            self.losses.append(sum(share.item() for share in self._shares))  # Waits for the device.
            self._ends.append(time.perf_counter())
            self._shares.clear()

    def seconds(self) -> list[float]:
        """From the end of one step to the end of the next, which counts an update once wherever it runs."""
        return [after - before for before, after in itertools.pairwise(self._ends[WARM_UP_STEPS - 1 :])]


def adamw_settings(shape: Shape) -> dict[str, Any]:
    """The rate falls with the width, so that the loss falls smoothly at any size and rounding is not amplified."""
    return {"lr": 0.05 / shape.width, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


def train(
    name: str,
    shape: Shape,
    setup: Setup,
    device: torch.device,
    checkpointing: bool,
    rank: int = 0,
    after_last_step: Callable[[], None] = lambda: None,
) -> Steps:
    steps, count = Steps(setup.accumulate), (WARM_UP_STEPS + setup.steps) * setup.accumulate
    whole = seeded_tokens(shape.vocabulary, count, setup.devices * setup.batch_size, setup.length)
    batches = [tokens.chunk(setup.devices)[rank] for tokens in whole]
    timelines: list[Timeline] = []
    traces: list[dict[str, Any]] = []

    def record(share: Tensor) -> None:
        steps.record(share)
        left = WARM_UP_STEPS + setup.steps - len(steps.losses)
        if setup.trace is not None and name == "megatrain" and rank == 0:
            if left <= _TRACED_STEPS and not timelines:
                timelines.append(Timeline(device))
            if left == 0:
                traces.append(timelines[0].close())
        if left == 0:
            after_last_step()

    trial = Trial(setup, device, batches, adamw_settings(shape), checkpointing, record)
    build = empty_llama if rank and CONTENDERS[name].shares_weights else seeded_llama
    CONTENDERS[name].train(build(shape), trial)
    if setup.trace is not None and timelines:
        Path(setup.trace).write_text(json.dumps(traces[0]))
    return steps


def measure(name: str, shape: Shape, setup: Setup, checkpointing: bool) -> dict[str, Any]:
    device, _ = resolve(setup.accelerator, setup.precision)
    with CONTENDERS[name].environment(device):
        return _measure(name, shape, setup, checkpointing, device, 0, PeakMemory)


def measure_rank(rank: Rank, name: str, shape: Shape, setup: Setup, checkpointing: bool) -> dict[str, Any]:
    """One rank's figures, for :func:`combine`. The group stays, as leaving it after a failure can wait for ever."""
    device, _ = resolve(setup.accelerator, setup.precision, setup.devices)
    process_group.join(device, rank.folder, rank.index, setup.devices, with_host=CONTENDERS[name].distributed)
    return _measure(
        name, shape, setup, checkpointing, device, rank.index, lambda: ProportionalMemory(rank.barrier.wait)
    )


def combine(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """The figures of all ranks as those of one run, which is as fast as its slowest rank."""
    slowest = min(ranks, key=lambda rank: rank["tokens_per_second"])
    losses = [statistics.fmean(step) for step in zip(*(rank["losses"] for rank in ranks), strict=True)]
    peaks = [rank["peak_device_bytes"] for rank in ranks]
    return slowest | {
        "tokens_per_second": len(ranks) * slowest["tokens_per_second"],
        "peak_device_bytes": None if None in peaks else max(peaks),
        "host_bytes_per_parameter": sum(rank["host_bytes_per_parameter"] for rank in ranks),
        "last_loss": losses[-1],
        "losses": losses,
    }


def _measure(
    name: str,
    shape: Shape,
    setup: Setup,
    checkpointing: bool,
    device: torch.device,
    rank: int,
    watch_memory: Callable[[], PeakMemory | ProportionalMemory],
) -> dict[str, Any]:
    result: dict[str, Any] = {"device": cuda.describe(device), "activation_checkpointing": checkpointing}
    # Loads libraries and kernels, which are no part of the model's memory.
    warm_up = Setup(
        setup.accelerator, setup.precision, 1, 8, 0, setup.config, devices=setup.devices, matmul=setup.matmul
    )
    train(name, _WARM_UP_SHAPE, warm_up, device, False, rank)
    memory = watch_memory()
    try:
        with cuda.capped(device, setup.device_memory):
            steps = train(name, shape, setup, device, checkpointing, rank, memory.sample)
    except torch.OutOfMemoryError:
        return result | {"error": OUT_OF_DEVICE_MEMORY}
    except MemoryError as error:
        return result | {"error": str(error) or "out of host memory"}
    return result | {
        "tokens_per_second": setup.accumulate * setup.batch_size * setup.length / statistics.median(steps.seconds()),
        "peak_device_bytes": None if cuda.shares_host_memory(device) else torch.accelerator.max_memory_reserved(device),
        "host_bytes_per_parameter": memory.bytes() / shape.parameters(),
        "last_loss": steps.losses[-1],
        "losses": steps.losses,
        "step_seconds": steps.seconds(),
    }
