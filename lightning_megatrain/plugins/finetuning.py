"""The LightningModule and the Trainer behind ``megatrain finetune``. Neither does anything that yours could not."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import lightning.pytorch as pl
import numpy as np
import torch
from torch import Tensor, nn

from .devices import placing
from .strategy import MegaTrainStrategy

_IGNORED = -100
_VALIDATIONS, _FEWEST_STEPS_BETWEEN = 10, 50
_MOST_BAD_STEPS = 10
_WORTH_SAVING = 60.0
"""Seconds of training."""


class Data(Protocol):
    """Rows of tokens. One that carries no loss is its complement."""

    held_out: np.ndarray
    targets_per_row: float

    def training_rows(self, first: int, count: int) -> np.ndarray: ...

    def read(self, indices: Any) -> np.ndarray: ...


class Display(Protocol):
    def say(self, line: str) -> None: ...

    def stepped(self, step: int, loss: float, seconds: float) -> None: ...


class StopRequest(Protocol):
    is_made: bool

    def listen(self) -> None: ...


@dataclass(frozen=True)
class Recipe:
    steps: int
    lr: float
    batch_size: int
    accumulate: int
    seed: int


class _Batches:
    """Its order follows from the step, so a resumed run goes on where it stopped."""

    def __init__(self, count: int, first: Callable[[], int], rows: Callable[[int], np.ndarray]) -> None:
        self._count, self._first, self._rows = count, first, rows

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        for index in range(self._first(), self._count):
            rows = torch.from_numpy(self._rows(index))
            yield {"input_ids": torch.where(rows < 0, ~rows, rows), "labels": torch.where(rows < 0, _IGNORED, rows)}


class FineTune(pl.LightningModule):
    def __init__(self, model: nn.Module, data: Data, recipe: Recipe) -> None:
        super().__init__()
        self.model, self._data, self._recipe = model, data, recipe
        self.sums: dict[str, Any] = {"training": 0, "validation": 0}
        """Of the loss and of its tokens, since they were last taken."""

    def _loss(self, batch: dict[str, Tensor], part: str) -> Tensor:
        """Summed over the tokens."""
        count = (batch["labels"][:, 1:] != _IGNORED).sum()
        total = self.model(**batch, use_cache=False).loss * count
        self.sums[part] = self.sums[part] + torch.stack([total.detach().float(), count.float()])
        return total

    def take_mean(self, part: str) -> float:
        sums, self.sums[part] = self.sums[part] + torch.zeros(2, device=self.device), 0
        total, count = self.trainer.strategy.reduce(sums, reduce_op="sum").tolist()
        return total / count

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        """Every token weighs the same, however many its micro-batch has."""
        torch.manual_seed(hash((self._recipe.seed, batch_idx, self.global_rank)) % 2**63)
        return self._loss(batch, "training") / (self._data.targets_per_row * self._recipe.batch_size)

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        if batch_idx * self.trainer.world_size + self.global_rank < self._validation_batches:
            self._loss(batch, "validation")

    def train_dataloader(self) -> _Batches:
        recipe, ranks = self._recipe, self.trainer.world_size

        def rows(index: int) -> np.ndarray:
            return self._data.training_rows((index * ranks + self.global_rank) * recipe.batch_size, recipe.batch_size)

        return _Batches(recipe.steps * recipe.accumulate, lambda: self.global_step * recipe.accumulate, rows)

    @property
    def _validation_batches(self) -> int:
        return math.ceil(len(self._data.held_out) / self._recipe.batch_size)

    def val_dataloader(self) -> _Batches:
        """Every rank gets as many batches, and skips one that is past the end."""
        size, ranks = self._recipe.batch_size, self.trainer.world_size

        def rows(index: int) -> np.ndarray:
            return self._data.read(self._data.held_out[(index * ranks + self.global_rank) * size :][:size])

        return _Batches(math.ceil(self._validation_batches / ranks), lambda: 0, rows)

    def configure_optimizers(self) -> Any:
        """The rate rises over 3% of the steps, and then falls in a straight line to a tenth."""
        steps, warm_up = self._recipe.steps, math.ceil(0.03 * self._recipe.steps)
        optimizer = torch.optim.AdamW(
            [p for p in self.parameters() if p.requires_grad], self._recipe.lr, weight_decay=0
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / warm_up, 1 - 0.9 * step / steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class _Keeper(pl.Callback):
    """Reports each step, saves now and then, and stops after the step in which it was asked to."""

    def __init__(self, display: Display, stop: StopRequest, checkpoint: Path, save_every: float) -> None:
        self._display, self._stop, self._checkpoint, self._save_every = display, stop, checkpoint, save_every
        self._saved = self._began = time.monotonic()
        self._bad_steps = 0
        self._validated: list[float] = []

    def on_sanity_check_start(self, trainer: Any, module: Any) -> None:
        self._stop.listen()  # Lightning's own handler for SIGTERM would end the run in the middle of a step.

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._stop.listen()
        self._saved = self._began = time.monotonic()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        loss, is_last = module.take_mean("training"), trainer.global_step == trainer.max_steps
        self._display.stepped(trainer.global_step, loss, time.monotonic() - self._began)
        self._bad_steps = 0 if math.isfinite(loss) else self._bad_steps + 1
        if self._bad_steps == _MOST_BAD_STEPS or (self._bad_steps and is_last):
            raise _diverged(loss, trainer.global_step)
        if is_last:
            trainer.val_check_batch = 1
        elif trainer.strategy.reduce_boolean_decision(self._stop.is_made, all=False):
            self.save(trainer, after=0)
            trainer.should_stop, trainer.limit_val_batches = True, 0
        else:
            self.save(trainer, after=self._save_every)
        self._began = time.monotonic()

    def save(self, trainer: Any, after: float) -> None:
        """If the last checkpoint is that many seconds old."""
        is_due = trainer.strategy.reduce_boolean_decision(time.monotonic() - self._saved >= after, all=False)
        if is_due and not self._bad_steps:
            trainer.save_checkpoint(self._checkpoint)
            self._saved = time.monotonic()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._validated.append(loss := module.take_mean("validation"))
        if not math.isfinite(loss):
            raise _diverged(loss, trainer.global_step)
        advice = ", which is worse than before. Try a lower --lr or fewer --steps" * (
            loss > 1.02 * min(self._validated)
        )
        self._display.say(f"step {trainer.global_step}: validation loss {loss:.4f}{advice}")
        self._began = time.monotonic()


def _diverged(loss: float, step: int) -> ValueError:
    return ValueError(
        f"The loss is {loss} at step {step}, so no model was written. Start afresh with a lower --lr and --overwrite."
    )


def fit(
    module: FineTune,
    display: Display,
    stop: StopRequest,
    checkpoint: Path,
    *,
    resumes: bool,
    save_every: float,
    **options: Any,
) -> int:
    """``options`` are the Trainer's, with the strategy's ``config``. Returns the step that it has reached."""
    recipe, keeper = module._recipe, _Keeper(display, stop, checkpoint, save_every)
    between = min(max(recipe.steps // _VALIDATIONS, _FEWEST_STEPS_BETWEEN), recipe.steps)
    trainer = pl.Trainer(
        strategy=MegaTrainStrategy(config=options.pop("config")),
        max_steps=recipe.steps,
        accumulate_grad_batches=recipe.accumulate,
        gradient_clip_val=1.0,
        val_check_interval=between * recipe.accumulate,
        limit_val_batches=1.0 if len(module._data.held_out) else 0,
        num_sanity_val_steps=0 if resumes else -1,
        callbacks=[keeper],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **placing(options.pop("accelerator"), options.pop("devices")),
        **options,
    )
    trainer.fit(module, ckpt_path=checkpoint if resumes else None)
    if trainer.global_step == recipe.steps:
        with contextlib.suppress(OSError):  # In case writing the model fails. That may fit where this does not.
            keeper.save(trainer, after=min(save_every, _WORTH_SAVING))
    for optimizer in trainer.optimizers:  # Writing the model may need the room.
        optimizer.state.clear()
        optimizer.zero_grad()
    return trainer.global_step
