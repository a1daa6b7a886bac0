"""One contender's timed run. It is meant to have a process to itself."""

import gc
import itertools
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..memory import cuda
from ..memory.system import peak_resident_bytes, resident_bytes, return_freed_memory
from ..memory.timeline import Timeline
from ..plugins.trial import Job, Setup, resolve
from .contenders import CONTENDERS
from .llama import Shape, seeded_llama, seeded_tokens

WARM_UP_STEPS = 2
_TRACED_STEPS = 2
OUT_OF_DEVICE_MEMORY = "out of device memory"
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


def train(name: str, shape: Shape, setup: Setup, device: torch.device, checkpointing: bool) -> Steps:
    steps, count = Steps(setup.accumulate), (WARM_UP_STEPS + setup.steps) * setup.accumulate
    batches = seeded_tokens(shape.vocabulary, count, setup.batch_size, setup.length)
    timelines: list[Timeline] = []
    traces: list[dict[str, Any]] = []

    def record(share: Tensor) -> None:
        steps.record(share)
        left = WARM_UP_STEPS + setup.steps - len(steps.losses)
        if setup.trace is not None and name == "megatrain":
            if left <= _TRACED_STEPS and not timelines:
                timelines.append(Timeline(device))
            if left == 0:
                traces.append(timelines[0].close())

    job = Job(setup, device, batches, adamw_settings(shape), checkpointing, record)
    CONTENDERS[name].train(seeded_llama(shape), job)
    if setup.trace is not None and timelines:
        Path(setup.trace).write_text(json.dumps(traces[0]))
    return steps


def measure(name: str, shape: Shape, setup: Setup, checkpointing: bool) -> dict[str, Any]:
    device, _ = resolve(setup.accelerator, setup.precision)
    result: dict[str, Any] = {"device": cuda.describe(device), "activation_checkpointing": checkpointing}
    with CONTENDERS[name].environment(device):
        # Loads libraries and kernels, which are no part of the model's memory.
        train(name, _WARM_UP_SHAPE, Setup(setup.accelerator, setup.precision, 1, 8, 0, setup.config), device, False)
        gc.collect()
        return_freed_memory()
        baseline = resident_bytes()
        try:
            with cuda.capped(device, setup.device_memory):
                steps = train(name, shape, setup, device, checkpointing)
        except torch.OutOfMemoryError:
            return result | {"error": OUT_OF_DEVICE_MEMORY}
        except MemoryError as error:
            return result | {"error": str(error) or "out of host memory"}
    return result | {
        "tokens_per_second": setup.accumulate * setup.batch_size * setup.length / statistics.median(steps.seconds()),
        "peak_device_bytes": None if cuda.shares_host_memory(device) else torch.accelerator.max_memory_reserved(device),
        "host_bytes_per_parameter": (peak_resident_bytes() - baseline) / shape.parameters(),
        "last_loss": steps.losses[-1],
        "losses": steps.losses,
        "step_seconds": steps.seconds(),
    }
