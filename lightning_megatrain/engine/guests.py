"""Keeps weights on the device while forwards without gradients repeat, as in ``generate()`` or a validation loop.

Note [Guests]
Such a forward saves nothing, so nearly all of the device is free for weights. Once a block runs a second time with no
gradients in between, the weights that those runs have used become guests, as many as fit. A guest stays in the form
in which it travels, so a packed one is unpacked for each use. The room is what the budget has beside all else that is
on the device, so guests leave one by one as a KV cache grows. All leave when an op runs out of memory, and before the
next forward with gradients, backward or update. None of this changes a result.
"""

from collections.abc import Callable

import torch

from ..memory import cuda
from ..planning.plan import FILL, Plan
from .block import Block, Prefetcher
from .weight import Source, Weights

_FEW_TOKENS = 256
"""Up to this many, a forward waits for the link alone, and its own tensors are small."""
_DECODING_FILL = 0.985


class Guests:
    """The governor owns it. It is hosting or not. Use as host. See Note [Guests]."""

    def __init__(self, plan: Plan, weights: Weights, prefetcher: Prefetcher, clear_device: Callable[[], None]) -> None:
        """``clear_device`` drops the weights that are resident for training."""
        self._plan, self._weights, self._prefetcher, self._clear_device = plan, weights, prefetcher, clear_device
        self._is_allowed = plan.device_budget is not None and plan.chooses_residents
        self.is_hosting = self.streams_singly = False
        """The second: a layer's weights go up one at a time, which takes the least room."""
        self.visits: dict[Block, int] = {}
        """The step of each block's last run, since the last one with gradients."""
        self._used: dict[Source, bool] = {}
        """With whether only rows of it were."""
        self._guests: list[Source] = []
        self._planned_for: tuple[int, int] | None = None
        self._first: Block | None = None
        self._slack = self._step = self._working = self._reserve = 0
        self._is_training_step = self._is_step_fresh = self._has_evicted = False
        self._generated: dict[bool, dict[Source, bool]] = {}
        """By the kind of step, what the last one used if it began by generating. The next waits for no repeat."""

    def begin_step(self, trains: bool) -> None:
        self._step, self._is_training_step, self._is_step_fresh = self._step + 1, trains, True
        if self._has_evicted:  # The last step's KV cache is gone.
            self._planned_for, self._has_evicted = None, False

    def note(self, source: Source, only_rows: bool = False) -> None:
        """A forward without gradients has used it."""
        if self._is_allowed and self.visits:
            self._used[source] = only_rows and self._used.get(source, True)

    def enter(self, block: Block, need: Callable[[], tuple[int, int]]) -> bool:
        """For a run without gradients. ``need`` gives its tokens and bytes. Returns whether it is hosting."""
        if not self._is_allowed:
            return False
        if self._is_step_fresh and not self.visits:
            self._used = self._generated.pop(self._is_training_step, {})
            self._first = block if self._used else None
        if self.visits.get(block) == self._step and self._is_step_fresh:
            self._generated[self._is_training_step] = self._used
        self._first = block if self._first is None and block in self.visits else self._first
        self.visits[block] = self._step
        if self._first is not None:
            tokens, size = need()
            self.is_hosting = self._weights.has_guests = True
            self._working = size if block is self._first else max(self._working, size)
            self._review(block, tokens)
        return self.is_hosting

    def _review(self, block: Block, tokens: int) -> None:
        assert self._plan.device_budget is not None
        if block is not self._first and not block.is_layer:
            return
        is_decoding = tokens <= _FEW_TOKENS
        limit = int((_DECODING_FILL if is_decoding else FILL) * self._plan.device_budget) - self._slack - self._working
        if self._planned_for is None or (block.is_layer and self._planned_for != (len(self._used), is_decoding)):
            self._choose(limit, is_decoding)
        while self._guests and self._in_use() + self._reserve > limit:
            self._guests.pop().stop_lodging()
            self._has_evicted = True
            self._set_pace(is_decoding)

    def _in_use(self) -> int:
        """Without what streams."""
        return cuda.allocated_bytes(self._weights.link.device) - self._prefetcher.bytes_ahead()

    def _passing(self, largest: int, is_decoding: bool) -> int:
        """The room to stream weights of up to that size."""
        return 2 * largest if is_decoding or not largest else largest + 3 * self._plan.window

    def _unpacking(self) -> int:
        return 2 * max((each.nbytes for each, rows in self._used.items() if each.is_packed and not rows), default=0)

    def _choose(self, limit: int, is_decoding: bool) -> None:
        """The largest first, since streaming those would take the most room. Tables of rows get what is left."""
        self._planned_for = len(self._used), is_decoding
        self._prefetcher.release()

        def candidates() -> tuple[int, list[Source]]:
            lodged = sum(guest.lodging_bytes for guest in self._guests if guest.is_lodged)
            wanted = sorted((s for s in self._used if s.load or s.is_lodged), key=lambda s: -s.lodging_bytes)
            return limit - self._in_use() + lodged - self._unpacking(), wanted

        room, wanted = candidates()
        if sum(source.lodging_bytes for source in wanted if not self._used[source]) > room:
            self._clear_device()
            room, wanted = candidates()
        sizes = {source: source.lodging_bytes for source in wanted if not self._used[source]}
        chosen, largest, all_fit = list[Source](), 0, sum(sizes.values()) <= room
        for (source, size), following in zip(sizes.items(), [*sizes.values(), 0][1:], strict=False):
            if all_fit or size + self._passing(largest or following, is_decoding) <= room:
                chosen, room = [*chosen, source], room - size
            else:
                largest = largest or size
        for table in (source for source in wanted if self._used[source] and not largest):
            if table.lodging_bytes <= room:
                chosen, room = [*chosen, table], room - table.lodging_bytes
        for source in set(self._guests).difference(chosen):
            source.stop_lodging()
        self._bring(chosen, limit)
        self._set_pace(is_decoding)

    def _bring(self, chosen: list[Source], limit: int) -> None:
        """All at once and the largest first. Among the weights that stream, they would leave holes."""
        device, self._guests = self._weights.link.device, []
        missing = sum(source.lodging_bytes for source in chosen if not source.is_lodged)
        if missing and cuda.reserved_bytes(device) + missing > limit:
            torch.accelerator.empty_cache()
        for source in chosen:
            source.weight.refresh()
            source.is_guest = source.can_prefetch()
            try:
                if source.is_guest:
                    upload = source.fetch(None)
                    if source.is_quantized and not source.is_packed:
                        upload.claim()  # It may have come in 16 bits.
                    self._guests.append(source)
            except torch.OutOfMemoryError:
                source.stop_lodging()

    def _set_pace(self, is_decoding: bool) -> None:
        streamed = (s.travelling_bytes for s, rows in self._used.items() if s.load and not (rows or s.is_guest))
        largest = max(streamed, default=0)
        self._reserve = self._passing(largest, is_decoding) + self._unpacking()
        self.streams_singly = is_decoding and largest > 0
        self._prefetcher.while_hosting = 1 if self.streams_singly else self._plan.window

    def give_way(self) -> bool:
        """Fewer will come back. Returns whether there were any."""
        if not (guests := self._guests):
            return False
        self._guests, self._planned_for = [], None
        self._slack += int((1 - _DECODING_FILL) * (self._plan.device_budget or 0)) + self._slack
        self._prefetcher.release()
        for guest in guests:
            guest.stop_lodging()
        return True

    def leave(self) -> bool:
        """Gradients are next. Returns whether it was hosting."""
        was_hosting, self._is_step_fresh = self.is_hosting, False
        if self.visits:
            for guest in self._guests:
                guest.stop_lodging(may_stay=True)
            self.visits, self._used, self._guests, self._first, self._planned_for = {}, {}, [], None, None
            self.is_hosting = self.streams_singly = self._weights.has_guests = False
            self._prefetcher.while_hosting = None
        if was_hosting:
            self._prefetcher.end_forward()
        return was_hosting
