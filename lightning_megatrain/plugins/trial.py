"""The benchmark's training loop under Lightning, and the terms that every contender trains on."""

import logging
import pkgutil
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .strategy import MegaTrainStrategy


@dataclass(frozen=True)
class Setup:
    accelerator: str
    precision: str
    batch_size: int
    length: int
    steps: int
    config: Any = None
    accumulate: int = 1
    device_memory: int | None = None
    trace: str | None = None
    devices: int = 1


@dataclass(frozen=True)
class Job:
    setup: Setup
    device: torch.device
    batches: Sequence[Tensor]
    adamw: dict[str, Any]
    checkpointing: bool
    record: Callable[[Tensor], None]
    """Takes each micro-batch's share of its step's loss, after any update that the micro-batch ends in."""


class _Task(pl.LightningModule):
    def __init__(self, model: nn.Module, job: Job, fused: bool) -> None:
        super().__init__()
        self.model, self._job, self._fused = model, job, fused

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.model(tokens)

    def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
        self._job.record(outputs["loss"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), **self._job.adamw, fused=self._fused)


class _DDP(DDPStrategy):
    def determine_ddp_device_ids(self) -> list[int] | None:
        """Given any, Lightning makes a CUDA stream, whatever the device is."""
        return super().determine_ddp_device_ids() if self.root_device.type == "cuda" else None


def accelerator_named(name: str) -> Any:
    """By Lightning's name for it, or by the path of its class."""
    return pkgutil.resolve_name(name)() if "." in name else name


def _trainer(accelerator: str, precision: str, strategy: Any, devices: int, accumulate: int = 1) -> pl.Trainer:
    return pl.Trainer(
        accelerator=accelerator_named(accelerator),
        strategy=strategy,
        devices=devices,
        plugins=[LightningEnvironment()] if devices > 1 else None,  # The ranks are ours, also inside a cluster's job.
        use_distributed_sampler=False,
        precision=precision,  # type: ignore[arg-type]
        accumulate_grad_batches=accumulate,
        max_epochs=1,
        barebones=True,
    )


def resolve(accelerator: str, precision: str, devices: int = 1) -> tuple[torch.device, str]:
    """The device that Lightning chooses for this process, and its full name for the precision."""
    disabled = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(action="ignore"):
            trainer = _trainer(accelerator, precision, MegaTrainStrategy(config={}), devices)
    except (MisconfigurationException, AttributeError, TypeError) as error:
        if devices > 1:
            raise ValueError(f"Cannot use --devices {devices}: {' '.join(str(error).split())}") from None
        raise ValueError(f"Cannot use --accelerator {accelerator}: {error}") from None
    finally:
        logging.disable(disabled)
    return trainer.strategy.root_device, str(trainer.precision)


def train_streamed(model: nn.Module, job: Job) -> None:
    strategy = MegaTrainStrategy(config=job.setup.config, device_memory=job.setup.device_memory)
    _fit(_Task(model, job, fused=False), job, strategy)


def train_plain(model: nn.Module, job: Job) -> None:
    strategy = _DDP() if job.setup.devices > 1 else SingleDeviceStrategy(job.device)
    _fit(_Task(model, job, fused=job.device.type in ("cpu", "cuda", "mps")), job, strategy)


def _fit(task: _Task, job: Job, strategy: Any) -> None:
    batches: Any = job.batches
    trainer = _trainer(job.setup.accelerator, job.setup.precision, strategy, job.setup.devices, job.setup.accumulate)
    trainer.fit(task, DataLoader(batches, batch_size=None))
