"""Fills one frame while its block runs, and sends what that has saved off the device."""

import contextlib
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..matmul.quantized import Form
from ..tensors.packed import Packed
from ..tensors.views import View, is_describable
from ..torch_internals import (
    labelled,
    off_tape,
    version_of,
)
from .audit import Auditor, replays_faithfully
from .block import Block
from .frame import Frame, FrameState, Saved
from .stash import Borrowed, Stash, Stashes
from .tape import Replay, Tape
from .weight import Source, Weights

_facts = operator.attrgetter("facts")


class Room(Protocol):
    """The governor, as a frame that closes sees it."""

    def has_ram(self, size: int) -> bool: ...

    def keep(self, frame: Stash) -> None: ...


class Recorder:
    """An open frame. It decides how each tensor is got back: as a weight, from a stash, or by replaying the tape."""

    def __init__(self, weights: Weights, borrowable: Iterable[Tensor] = (), frame: Frame | None = None) -> None:
        """``borrowable`` are the parameters that are on the device for good, which need no copy."""
        self.frame, self._weights = frame or Frame(), weights
        self._link, self._device = weights.link, weights.link.device
        self._borrowable = {p.untyped_storage(): p for p in borrowable if not isinstance(p, Packed)}
        self._borrowed: dict[torch.UntypedStorage, Borrowed] = {}
        self.stashes = Stashes(self._link)
        self.tape: Tape | None = None
        self.spoilt = False
        """Something that the tape relies on was overwritten."""
        self.functions: set[type] = set()
        """The custom autograd functions that ran."""
        self.bound: dict[Source, Any] = {}
        """The weights that were bound at the start. Each holds its upload until it is used."""
        self.is_library = self.is_bare = False
        """Whether none of the user's code runs in the block, and see Note [Bare layers]."""
        self.uses: dict[Any, Any] = {}
        """The weights that the block has used, so that further uses share one gradient."""
        self.fetched: list[Source] = []
        self.quantized: list[tuple[int, Form | None]] = []
        """For each 8-bit product, its parameter's id. It has a form if it took that matrix itself, and no view."""
        self.asked_dtype: set[int] = set()
        """The ids of the weights whose dtype the block has read."""
        self.writes_weights = False
        self.products: Mapping[int, str] = {}
        """What the plan wants for some of the block's products, by their places. See Note [Spared products]."""
        self.replay: Replay | None = None
        self.chunks: Any = None
        """Set if the block runs in chunks. See Note [Blocks in chunks]."""
        self.lent: tuple[Stash, Tensor] | None = None
        """See Note [Lent inputs]."""
        self.offloaded = self.stashed = 0
        """Bytes. The second counts what a recompute will read, wherever that waits."""

    def pack(self, tensor: Tensor, view: View | None) -> Saved:
        if view is not None:
            return Saved(self.frame, None, view)
        if self.tape is None:  # Under a tape it waits until the frame closes, when most are gone.
            with off_tape() if type(tensor) is Tensor else contextlib.nullcontext():
                tensor = tensor.detach()
        return Saved(self.frame, tensor, None)

    def view(self, tensor: Tensor, storage: torch.UntypedStorage) -> View:
        """Describe a tensor that the tape did not make."""
        if source := self._weights.source_of(tensor, storage):
            return View(source.reading(), tensor)
        if storage in self._borrowable:
            if storage not in self._borrowed:
                self._borrowed[storage] = Borrowed(self._borrowable[storage])
            return View(self._borrowed[storage], tensor)
        return self.stashes.view(tensor, storage)

    def lend(self, arguments: Sequence[Any]) -> None:
        """The first argument, if it fills its storage and has no stash yet."""
        tensor = next(iter(arguments), None)
        if type(tensor) is Tensor and tensor.requires_grad and self.can_move(tensor):
            storage = tensor.untyped_storage()
            is_own = not self.stashes.has(storage) and storage not in self._weights.copies
            if is_own and tensor.nbytes == storage.nbytes() and tensor.is_contiguous():
                self.lent = self.stashes.lend(storage, tensor.dtype), tensor

    def keep_loan(self, bases: Container[Any]) -> None:
        """End it, unless its stash is among those of what autograd has saved."""
        if self.lent is not None and not (self.lent[0] in bases and self.lent[0].will_move):
            self.lent[0].make_private()
            self.lent = None

    def forget(self, storage: torch.UntypedStorage) -> None:
        self.stashes.forget(storage)
        if entry := self._weights.copies.get(storage):
            self._weights.copies[storage] = entry[0], -1  # It is still that weight's, but no longer equals it.
        if self._borrowable.pop(storage, None) is not None:
            self.spoilt = True

    def can_move(self, tensor: Tensor) -> bool:
        if tensor.device != self._device or not is_describable(tensor):
            return False
        return not self._borrowable or tensor.untyped_storage() not in self._borrowable

    def describe(self, tensor: Tensor) -> View:
        """As a part of what the tape makes, where it can."""
        storage = tensor.untyped_storage()
        slot = self.tape.slot_of(storage) if self.tape else None
        return self.view(tensor, storage) if slot is None else View(slot, tensor)

    def movable(self) -> list[tuple[Saved, Tensor]]:
        """A saved tensor that was modified is left where it is, and raises if the backward asks for it."""
        return [
            (saved, tensor)
            for saved in self.frame.saved()
            if saved.view is None and (tensor := saved.tensor) is not None
            if version_of(tensor) == saved.version and self.can_move(tensor)
        ]

    def held_bytes(self, others: Iterable[Tensor] = ()) -> int:
        """What keeping its activations, and those other tensors, would take."""
        tensors = [*(tensor for _, tensor in self.movable()), *others]
        return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})

    def offload(self, bases: Iterable[Any]) -> None:
        """Send the stashes among ``bases`` to the host, while the previous frame's may still be on their way."""
        stashes = [base for base in bases if type(base) is Stash and base.will_move]
        if stashes:
            self._link.retire(keep=self._link.window + self.offloaded + max(stash.nbytes for stash in stashes))
        for stash in stashes:
            self.offloaded += stash.nbytes * stash.will_move
            stash.offload(self._weights.policy.review_room)

    def offload_saved(self) -> None:
        self.keep_loan(())
        with labelled("megatrain: offload"):
            for saved in [saved for saved, _ in self.movable()]:  # Each tensor is freed as soon as it has left.
                tensor = saved.take()
                saved.view, saved.tensor = self.view(tensor, tensor.untyped_storage()), None
                self.offload([saved.view.base])
        self.frame.detach()
        self.frame.become(FrameState.OFFLOADED)

    def drop_saved(self, block: Block, tape: Tape, left: list[Tensor], auditor: Auditor, room: Room) -> bool:
        """Returns False if the replay of what was saved, and of the tensors that were ``left``, cannot be trusted."""
        cut = tape.cut([*(tensor for _, tensor in self.movable()), *left], self.stashes) if self.products else {}
        lent = [stash for stashes in cut.values() for stash in stashes]
        views = {saved: self.describe(tensor) for saved, tensor in self.movable()}
        entries, left_views = list(views), [*map(self.describe, left)]
        replay = checked = tape.replay(slots := slots_of(views.values()))
        if not slots_of(left_views) <= slots:
            checked = tape.replay(slots | slots_of(left_views))
        if self.spoilt or not tape.trusts(checked.program):
            return False
        kind = type(block.module), frozenset(map(_facts, tape.steps)), frozenset(self.functions), frozenset(cut)
        if auditor.is_due(kind, self.frame.has_user_code):
            for stash in lent:
                stash.make_private()
            real = [saved.take for saved in entries] + [tensor.detach for tensor in left]
            if not self._audit(checked, list(zip([*views.values(), *left_views], real, strict=True))):
                return False
            auditor.passed(kind)
        if self.frame.state is FrameState.RECORDING:
            for saved, view in views.items():
                saved.view, saved.tensor, saved.replay = view, None, replay if type(view.base) is int else None
            self.replay = replay
            self.frame.become(FrameState.DROPPED, replay, is_whole=self.is_whole)
        else:
            views = {}
        for stash in lent:
            stash.make_private()
        kept = [stash for place, stashes in cut.items() if self.products[place] == "keep" for stash in stashes]
        bases = [view.base for view in views.values()]
        self.keep_loan(() if left else bases)
        self._send_off(checked.inputs + bases, kept, room)
        return True

    def _send_off(self, bases: Iterable[Any], kept: list[Stash], room: Room) -> None:
        leaving = [s for s in dict.fromkeys(bases) if type(s) is Stash and s.will_move and s not in kept]
        self.stashed = sum(stash.nbytes for stash in leaving)
        if leaving:
            self._link.retire(keep=self._link.window + max(stash.nbytes for stash in leaving))
        for stash in leaving:
            if self.lent is None or stash is not self.lent[0]:
                send(self._weights, room, stash)
        for stash in kept:
            if stash.will_move:
                room.keep(stash)

    @property
    def is_whole(self) -> bool:
        """Whether every weight that it used was bound."""
        return bool(self.bound) and all(map(self.bound.__contains__, self.fetched))

    def _audit(self, replay: Replay, expected: list[tuple[View, Callable[[], Tensor]]]) -> bool:
        with contextlib.suppress(torch.OutOfMemoryError):
            return replays_faithfully(replay, expected)
        self.offload_saved()  # There is no room for two sets of activations, so the real ones wait on the host.
        self._link.retire()
        return replays_faithfully(replay, expected)


def send(weights: Weights, room: Room, stash: Stash) -> None:
    if room.has_ram(stash.nbytes):
        stash.offload(weights.policy.review_room)
    else:
        stash.stay()
        room.keep(stash)


def slots_of(views: Iterable[View]) -> frozenset[int]:
    return frozenset([view.base for view in views if type(view.base) is int])
