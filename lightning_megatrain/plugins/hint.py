"""Times one early step, and says which number to raise if the device spent it waiting for the link or the host."""

import math
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info

from ..memory.timeline import DOWNLOAD, UPDATE, UPLOAD, Waits
from .batches import tokens_in

_WARM_UP_STEPS = 3
"""The first is measured for the plan, and the next two still pin memory and compile."""
_BOUND, _AIM = 0.25, 0.1
"""The share of a step that waits must take for a hint, and the share that the hint aims for."""


class Hint:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._step: int | None = None
        self._steps_begun = self._micro_batches = 0
        self._tokens: int | None = None
        self._waits: Waits | None = None
        self._is_recording = self._is_over = False

    def begin_batch(self, step: int, batch: Any) -> None:
        if self._is_over:
            return
        if step != self._step:
            self._step, self._steps_begun = step, self._steps_begun + 1
            if self._waits is not None:
                self._waits.stop()
                self._is_recording = False
            elif self._steps_begun > _WARM_UP_STEPS:
                self._waits, self._is_recording = Waits(self._device), True
                self._micro_batches, self._tokens = 0, tokens_in(batch)
        self._micro_batches += self._is_recording
        self.give(wait=False)

    def give(self, wait: bool) -> None:
        if self._waits is not None and not self._is_recording and (wait or self._waits.is_ready):
            waits, self._waits, self._is_over = self._waits, None, True
            if line := advice(*waits.read(), self._micro_batches, self._tokens):
                rank_zero_info(f"megatrain: {line}")

    def close(self) -> None:
        """Forget a step that is half recorded. The next one is timed instead, if there is one."""
        if self._waits is not None and self._is_recording:
            self._waits.drop()
            self._waits, self._is_recording = None, False


def advice(seconds: float, waits: dict[str, float], micro_batches: int, tokens: int | None) -> str | None:
    link, host = waits[UPLOAD] + waits[DOWNLOAD], waits[UPDATE]
    if max(link, host) <= _BOUND * seconds:
        return None
    busy = max(seconds - sum(waits.values()), 1e-3 * seconds)
    if link >= host:
        # A forward has a quarter of the compute and half of the uploads. Either it alone waits, or the backward too.
        factor = math.ceil(min(1 + 4 * link / busy, 2 + 2 * link / busy))
        size = f", from {tokens:,} to about {tokens * factor:,} tokens" if tokens else ""
        return (
            f"the device waits for the link in {link / seconds:.0%} of a step. Raise the DataLoader's batch_size about "
            f"{factor} times{size}, or as far as fits. accumulate_grad_batches does not help with that."
        )
    wanted = math.ceil(micro_batches * host * (1 - _AIM) / (_AIM * busy))
    return (
        f"the device waits for the host's update in {host / seconds:.0%} of a step. Raise accumulate_grad_batches "
        f"from {micro_batches} to about {wanted}, or the batch size as many times."
    )
