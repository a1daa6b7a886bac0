"""The benchmark's training loop under Lightning, and the terms that every contender trains on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ...plugins.strategy import MegaTrainStrategy
from ..devices import placing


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
    matmul: str | None = None


@dataclass(frozen=True)
class Trial:
    setup: Setup
    device: torch.device
    batches: Sequence[Tensor]
    adamw: dict[str, Any]
    checkpointing: bool
    record: Callable[[Tensor], None]
    """Takes each micro-batch's share of its step's loss, after any update that the micro-batch ends in."""


class _Task(pl.LightningModule):
    def __init__(self, model: nn.Module, trial: Trial, fused: bool) -> None:
        super().__init__()
        self.model, self._trial, self._fused = model, trial, fused

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.model(tokens)

    def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
        self._trial.record(outputs["loss"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), **self._trial.adamw, fused=self._fused)


class _DDP(DDPStrategy):
    def determine_ddp_device_ids(self) -> list[int] | None:
        """Given any, Lightning makes a CUDA stream, whatever the device is."""
        return super().determine_ddp_device_ids() if self.root_device.type == "cuda" else None


def train_streamed(model: nn.Module, trial: Trial) -> None:
    strategy = MegaTrainStrategy(
        config=trial.setup.config, device_memory=trial.setup.device_memory, matmul=trial.setup.matmul
    )
    _fit(_Task(model, trial, fused=False), trial, strategy)


def train_plain(model: nn.Module, trial: Trial) -> None:
    strategy = _DDP() if trial.setup.devices > 1 else SingleDeviceStrategy(trial.device)
    _fit(_Task(model, trial, fused=trial.device.type in ("cpu", "cuda", "mps")), trial, strategy)


def _fit(task: _Task, trial: Trial, strategy: Any) -> None:
    batches: Any = trial.batches
    setup: Any = trial.setup
    trainer = pl.Trainer(
        strategy=strategy,
        precision=setup.precision,
        accumulate_grad_batches=setup.accumulate,
        max_epochs=1,
        barebones=True,
        **placing(setup.accelerator, setup.devices),
    )
    trainer.fit(task, DataLoader(batches, batch_size=None))
