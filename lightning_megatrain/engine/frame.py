"""What happens to the tensors that a forward saves: kept, offloaded, or dropped and recomputed."""

import operator
import weakref
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any

from torch import Tensor

from ..memory.link import Fetchable, claimed
from ..tensors.views import View
from ..torch_internals import (
    graph_is_retained,
    modified_in_place,
    version_of,
)
from .stash import Stash
from .tape import Replay
from .weight import Reading


class Saved:
    """What autograd holds in place of a saved tensor: the tensor itself, or a view of where to get it."""

    __slots__ = ("__weakref__", "frame", "replay", "taken_in", "tensor", "version", "view")

    def __init__(self, frame: "Frame", tensor: Tensor | None, view: View | None) -> None:
        self.frame, self.tensor, self.view = frame, tensor, view
        self.version = 0 if tensor is None else version_of(tensor)
        self.replay: Replay | None = None
        self.taken_in = -1
        """The last backward that took it."""
        frame.add(self)

    @property
    def inputs(self) -> Sequence[Fetchable]:
        return (self.view.base,) if self.view is not None and self.replay is None else ()

    def take(self) -> Tensor:
        if (view := self.view) is None:
            assert self.tensor is not None
            if version_of(self.tensor) != self.version:
                raise modified_in_place(f"a tensor of shape {list(self.tensor.shape)}")
            return self.tensor
        if self.replay is None:
            if type(view.base) is Reading:
                view.base.check_unchanged()
            memory = claimed(view.base)
            return view.over(memory.clone() if self.frame.has_user_code and type(view.base) is Stash else memory)
        if self.tensor is None:
            self.frame.restore(self.replay)
        tensor = self.tensor
        assert tensor is not None
        if graph_is_retained():  # Otherwise autograd drops this object when its node has run.
            self.tensor = None
        return tensor


class FrameState(Enum):
    RECORDING = auto()
    KEPT = auto()
    """Its activations stay on the device. The governor may still offload them."""
    OFFLOADED = auto()
    DROPPED = auto()
    RESTORED = auto()
    """A replay has made its activations again. They are DROPPED once more when that backward ends."""


class Frame:
    """What one run of a block saved, or the stretch of a step between two blocks. Autograd keeps it alive.

    It goes from RECORDING to KEPT, OFFLOADED or DROPPED. Weights are never part of it, in any state: it only has their
    readings.
    """

    def __init__(self) -> None:
        self.state = FrameState.RECORDING
        self.position: int | None = None
        """Its place among the frames that have something to fetch."""
        self.taken_in = -1
        self.has_user_code = False
        """A custom function's backward may write to what it saved, which a replay or a download has yet to read."""
        self.is_tight = False
        """Its block runs in chunks. That takes far longer than any copy, so room is worth more than overlap."""
        self._saved: list[weakref.ref[Saved]] = []
        self._needs: list[weakref.ref[Saved | Replay]] = []
        self._whole: list[weakref.ref[Fetchable]] | None = None
        """Set if all that it needs is fetched at once, as a bound layer's weights were."""

    @property
    def is_empty(self) -> bool:
        return not self._needs

    def add(self, saved: Saved) -> None:
        self._saved.append(reference := weakref.ref(saved))
        self._needs.append(reference)  # type: ignore[arg-type]

    def saved(self) -> list[Saved]:
        return list(filter(None, map(operator.call, self._saved)))

    def detach(self) -> None:
        """A saved output and its node hold each other, in a cycle that the garbage collector cannot see."""
        for saved in self.saved():
            if saved.tensor is not None and saved.tensor.grad_fn is not None:
                saved.tensor = saved.tensor.detach()

    def become(self, state: FrameState, replay: Replay | None = None, is_whole: bool = False) -> None:
        """From now on it lists only what a backward will have to fetch for."""
        needs: list[Any] = [saved for saved in self.saved() if saved.view is not None and saved.replay is None]
        needs += [replay] if replay is not None and replay.inputs else []
        if needs or state is not FrameState.KEPT:
            self._needs = list(map(weakref.ref, needs))
        inputs = dict.fromkeys([item for need in reversed(needs) for item in need.inputs] if is_whole else ())
        self.state, self._whole = state, list(map(weakref.ref, inputs)) if is_whole else None

    def need_of(self, saved: Saved) -> "Frame | Replay | Saved":
        """What is fetched for as one, when the backward asks for this."""
        return self if self._whole is not None else saved.replay or saved

    @property
    def inputs(self) -> Sequence[Fetchable]:
        return list(filter(None, map(operator.call, self._whole or ())))

    def pending(self, backward: int) -> Iterator[Sequence[Fetchable]]:
        """What that backward has yet to fetch here, in the likely order."""
        while self._needs and self._needs[-1]() is None:
            self._needs.pop()
        for need in [self] if self._whole is not None else map(operator.call, reversed(self._needs)):
            if need is not None and need.taken_in != backward and (inputs := need.inputs):
                yield inputs

    def restore(self, replay: Replay) -> None:
        """Make all that was dropped, when the first of it is needed."""
        waiting: dict[int, list[tuple[Saved, View]]] = {}
        for saved in self.saved():
            if saved.replay is not None and saved.view is not None:
                waiting.setdefault(saved.view.base, []).append((saved, saved.view))
        self.state = FrameState.RESTORED
        with replay.context():
            for slot, memory in replay.run(frozenset(waiting)):
                for saved, view in waiting[slot]:
                    saved.tensor = memory if view.is_of(memory) else view.over(memory)

    def release(self) -> None:
        if self.state is FrameState.RESTORED:
            self.state = FrameState.DROPPED
            for saved in self.saved():
                if saved.replay is not None:
                    saved.tensor = None
