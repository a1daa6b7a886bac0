"""A small pinned ring, for transfers whose host side cannot be copied to or from directly.

That is so where pinning is refused, and for a gradient or an update that the host must widen, decode or add.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import torch
from torch import Tensor

from .arena import allocate_pinned
from .workers import Workers

_SMALLEST = 2**16
_ALIGNMENT = 256


@dataclass(eq=False)
class Piece:
    """One copy through the ring."""

    start: int
    """Counted in bytes since the ring was made, so it never wraps."""
    event: torch.Event
    deliver: Callable[[], None] | None
    """Moves a download's bytes on to where they belong."""
    delivery: Future[object] | None = None


class Ring:
    def __init__(self, device: torch.device, size: int, workers: Workers) -> None:
        self._workers = workers
        size = 1 << (max(size, _SMALLEST) - 1).bit_length()
        while (memory := allocate_pinned(device, size)) is None and size > _SMALLEST:
            size //= 2
        with torch.inference_mode(False):
            self._memory = torch.empty(size, dtype=torch.uint8, device="cpu") if memory is None else memory
        self._size, self._head = size, 0
        self._copying: deque[Piece] = deque()
        self._delivering: deque[Piece] = deque()
        self.largest_piece = size // 4

    def reserve(self, count: int, dtype: torch.dtype) -> tuple[int, Tensor]:
        """Room for one piece, and its position. Waits for the pieces that last used that room."""
        size = count * dtype.itemsize
        start = self._head + -self._head % _ALIGNMENT
        if start % self._size + size > self._size:
            start += -start % self._size
        self._head = start + size
        # Deliveries start a quarter of a turn before their room is needed, so that they rarely hold the host up.
        self._hand_over(self._head - self._size * 3 // 4 - 1)
        self.finish(self._head - self._size - 1)
        return start, self._memory[start % self._size :][:size].view(dtype)

    def add(self, piece: Piece) -> None:
        self._copying.append(piece)

    def finish(self, position: int | None = None) -> None:
        """Wait until every piece that starts at or before ``position`` is delivered."""
        position = self._head if position is None else position
        self._hand_over(position)
        while self._delivering and self._delivering[0].start <= position:
            if delivery := self._delivering.popleft().delivery:
                delivery.result()

    def _hand_over(self, position: int) -> None:
        while self._copying and self._copying[0].start <= position:
            self._copying[0].event.synchronize()
            piece = self._copying.popleft()
            if piece.deliver is not None:
                piece.delivery = self._workers.later(piece.deliver)
            self._delivering.append(piece)
