"""``MegaTrainMonitor``."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import pytorch_lightning

from ..memory import cuda, timeline
from ..memory.system import resident_bytes
from .batches import samples_in, tokens_in


class MegaTrainMonitor(pl.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Sends throughput, memory and the device's waits to the Trainer's loggers, every ``log_every_n_steps`` steps.

    Args:
        count_tokens: Gives the number of tokens in a batch. By default it is the size of ``input_ids``, or of the
            batch's first tensor if that has rows of integers. Without one, only samples are counted.
    """

    def __init__(self, count_tokens: Callable[[Any], int] | None = None) -> None:
        self._count_tokens = count_tokens or tokens_in
        self._totals: Counter[str] = Counter()
        self._waits: timeline.Waits | None = None
        self._since = self._seconds = 0.0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not trainer.loggers:
            raise ValueError("MegaTrainMonitor has no logger to write to. Give the Trainer one, such as CSVLogger.")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._totals, self._seconds = Counter(), 0.0

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._since = timeline.now()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._drop_waits()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._since = timeline.now()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._waits is None and _is_due(trainer):
            self._waits = timeline.Waits(trainer.strategy.root_device)
        self._totals.update(samples=samples_in(batch) or 0, tokens=self._count_tokens(batch) or 0)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        has_stepped = not trainer.fit_loop._should_accumulate()
        self._totals["steps"] += has_stepped
        waits = self._waits.read()[1] if self._waits is not None and has_stepped else None  # The device catches up.
        self._seconds, self._since = self._seconds + (now := timeline.now()) - self._since, now
        if waits is not None:
            metrics = self._rates(trainer.world_size) | _memory(trainer.strategy.root_device)
            metrics |= {f"{cause}_wait_seconds": seconds for cause, seconds in waits.items()}
            for logger in trainer.loggers:
                named = {f"megatrain{logger.group_separator}{name}": float(value) for name, value in metrics.items()}
                logger.log_metrics(named, step=trainer.fit_loop.epoch_loop._batches_that_stepped)
            self._totals, self._seconds, self._waits = Counter(), 0.0, None

    def _rates(self, ranks: int) -> dict[str, float]:
        seconds, totals = max(self._seconds, 1e-12), self._totals
        rates = {f"{unit}_per_second": ranks * totals[unit] / seconds for unit in ("samples", "tokens") if totals[unit]}
        return rates | {"step_seconds": seconds / totals["steps"]}

    def _drop_waits(self) -> None:
        if self._waits is not None:
            self._waits.drop()
            self._waits = None

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._drop_waits()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._drop_waits()


def _is_due(trainer: Any) -> bool:
    """Whether Lightning will log after the step that this batch belongs to."""
    every = trainer.log_every_n_steps
    return bool(every) and (trainer.fit_loop.epoch_loop._batches_that_stepped + 1) % every == 0


def _memory(device: Any) -> dict[str, float]:
    on_device = {} if cuda.shares_host_memory(device) else {"device_bytes": cuda.allocated_bytes(device, "peak")}
    return on_device | {"host_bytes": resident_bytes()}
