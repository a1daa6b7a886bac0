"""One timed training run, for the benchmark. It is meant to have a process to itself."""

import itertools
import logging
import pkgutil
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..memory import cuda
from ..memory.system import peak_resident_bytes, resident_bytes, return_freed_memory
from .strategy import MegaTrainStrategy

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Setup:
    accelerator: str
    precision: str
    batch_size: int
    length: int
    steps: int
    config: str | None


class _Task(pl.LightningModule):
    def __init__(self, model: nn.Module, fused: bool) -> None:
        super().__init__()
        self.model, self._fused = model, fused
        self.times: list[float] = []
        self.losses: list[float] = []

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.model(tokens)

    def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
        self.losses.append(outputs["loss"].item())  # Waits for the device, the update included.
        self.times.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=self._fused)


def _trainer(setup: Setup, steps: int, strategy: Any) -> pl.Trainer:
    by_path = "." in setup.accelerator
    return pl.Trainer(
        accelerator=pkgutil.resolve_name(setup.accelerator)() if by_path else setup.accelerator,
        strategy=strategy,
        devices=1,
        precision=setup.precision,  # type: ignore[arg-type]
        max_steps=steps,
        barebones=True,
    )


def run_trial(
    build: Callable[[], nn.Module], warm_up: Callable[[], nn.Module], vocabulary: int, setup: Setup, streamed: bool
) -> dict[str, Any]:
    """Train ``build()`` with this strategy, or with plain Lightning and fused AdamW."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    try:
        device = _trainer(setup, 1, MegaTrainStrategy()).strategy.root_device
    except (MisconfigurationException, AttributeError, TypeError) as error:
        raise ValueError(f"Cannot use --accelerator {setup.accelerator}: {error}") from None

    def train(build: Callable[[], nn.Module], steps: int, shape: tuple[int, int], vocabulary: int) -> _Task:
        torch.manual_seed(0)
        task = _Task(build(), fused=not streamed and device.type in ("cpu", "cuda", "mps"))
        batches: Any = list(torch.randint(vocabulary, (steps, shape[0], shape[1] + 1)))
        strategy = MegaTrainStrategy(config=setup.config) if streamed else SingleDeviceStrategy(device)
        _trainer(setup, steps, strategy).fit(task, DataLoader(batches, batch_size=None))
        return task

    train(warm_up, 2, (1, 8), 2)  # Loads libraries and kernels, which are no part of the model's memory.
    return_freed_memory()
    baseline, has_own_memory = resident_bytes(), not cuda.shares_host_memory(device)
    result: dict[str, Any] = {"device": cuda.describe(device)}
    try:
        task = train(build, WARM_UP_STEPS + setup.steps, (setup.batch_size, setup.length), vocabulary)
    except (torch.OutOfMemoryError, MemoryError) as error:
        return result | {"error": "out of device memory" if isinstance(error, torch.OutOfMemoryError) else str(error)}
    times = task.times[WARM_UP_STEPS - 1 :]
    step = statistics.median(after - before for before, after in itertools.pairwise(times))
    return result | {
        "tokens_per_second": setup.batch_size * setup.length / step,
        "peak_device_bytes": torch.accelerator.max_memory_reserved(device) if has_own_memory else None,
        "host_bytes_per_parameter": (peak_resident_bytes() - baseline) / sum(p.numel() for p in task.parameters()),
        "last_loss": task.losses[-1],
    }
