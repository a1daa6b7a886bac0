"""What happens to the tensors that a forward saves: kept, offloaded, or dropped and recomputed."""

import contextlib
import functools
import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..memory.cuda import retried
from ..memory.heap import Heap
from ..memory.link import Fetchable, claimed
from ..tensors.nested import tensors_in
from ..tensors.packed import Packed
from ..tensors.views import View, is_describable
from ..torch_internals import (
    as_host,
    asks_torch_function,
    graph_is_retained,
    has_storage,
    in_backward,
    is_compiled_function,
    labelled,
    modified_in_place,
    off_tape,
    pop_saved_hooks,
    push_saved_hooks,
    saved_hooks_are_allowed,
    top_saved_hooks,
    transforms_are_active,
    uncompiled,
    version_of,
)
from .audit import Auditor, replays_faithfully
from .block import Block, Prefetcher
from .eviction import Eviction, is_unshared, left_behind
from .lent_input import LentInput
from .stash import Borrowed, Stash, Stashes
from .tape import Recordings, Replay, Tape
from .weight import Reading, Source, Weights

_FRAMES_AHEAD = 32
_facts = operator.attrgetter("facts")


class Room(Protocol):
    """The governor, as a frame that closes sees it."""

    def has_ram(self, size: int) -> bool: ...

    def keep(self, frame: Stash) -> None: ...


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
        self.uses: dict[Any, Tensor | None] = {}
        """The weights that the block has used, so that further uses share one gradient."""
        self.fetched: list[Source] = []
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
        replay = checked = tape.replay(slots := _slots(views.values()))
        if not _slots(left_views) <= slots:
            checked = tape.replay(slots | _slots(left_views))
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
                _send(self._weights, room, stash)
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


def _send(weights: Weights, room: Room, stash: Stash) -> None:
    if room.has_ram(stash.nbytes):
        stash.offload(weights.policy.review_room)
    else:
        stash.stay()
        room.keep(stash)


def _slots(views: Iterable[View]) -> frozenset[int]:
    return frozenset([view.base for view in views if type(view.base) is int])


class Frames:
    """The saved-tensor hooks of a run, and the frames that they fill. The runtime owns it."""

    def __init__(
        self, weights: Weights, prefetcher: Prefetcher, give_way: Callable[[], bool], on_backward: Callable[[], None]
    ) -> None:
        """``give_way`` frees device memory. ``on_backward`` is called when autograd asks for something to fetch."""
        self._weights, self._prefetcher, self._give_way, self._on_backward = weights, prefetcher, give_way, on_backward
        self._device, self._auditor, self._heap = weights.link.device, Auditor(), Heap(weights.link.device)
        self._recordings: defaultdict[type, Recordings] = defaultdict(Recordings)
        self._frames: list[weakref.ref[Frame]] = []
        self._restored: list[weakref.ref[Frame]] = []
        self._backwards = 0
        self._previous: tuple[Block, Stashes, list[tuple[weakref.ref[Tensor], int]]] | None = None
        self._blank: Tensor | None = None
        self.between: Recorder | None = None
        """What a step has saved since its last block. None outside a step."""
        self.running: Recorder | None = None
        """The running block's."""
        self.is_inside_layer, self.lent_input = False, LentInput()
        self.has_met_checkpoint = False
        """Whether the user's saved-tensor hooks have been met, whose code a backward then runs."""
        self.sizes = 0
        """A hash of the sizes of all that this step has saved."""

    @property
    def is_checkpointed(self) -> bool:
        return self._foreign_hooks() is not None

    @property
    def is_inside_block(self) -> bool:
        """A block inside a block is part of it, unless a checkpoint in between will run it again by itself."""
        return self.running is not None and self._foreign_hooks() is None

    # Forward

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Watch the code between blocks. What it saves is offloaded when the next block starts, so a loss's stays."""
        self._frames, self.sizes = list(filter(operator.call, self._frames)), 0
        for position, reference in enumerate(self._frames):
            if frame := reference():
                frame.position = position
        outer, self.between = self.between, Recorder(self._weights)
        try:
            with self._hooks() if self._weights.streams else contextlib.nullcontext():
                yield
            self.lent_input.end()
        finally:
            self.between, self._previous = outer, None
            self.lent_input.drop()

    def close_between(self, keeps: bool) -> Frame:
        """What was saved since the last block shares the fate of the next one's activations."""
        assert self.between is not None
        frame = self.between.frame
        if keeps:
            frame.become(FrameState.KEPT)
        else:
            self.between.offload_saved()
        self._enlist(frame)
        self.between = Recorder(self._weights)
        return frame

    def mode_for(self, block: Block, wanted: str, compiled: bool) -> str:
        # Under the user's own checkpointing a block recomputes itself: first under its hooks, then in backward.
        if not torch.is_grad_enabled() or in_backward() or self._foreign_hooks() or under_transform():
            return "keep"
        if wanted == "recompute" and block.replayable and not compiled:
            return "recompute"
        return "offload" if wanted != "keep" and self._weights.streams else "keep"

    @contextlib.contextmanager
    def recording(self, block: Block, arguments: Sequence[Any], mode: str) -> Iterator[Recorder]:
        """Open a frame for one run of a block. :meth:`watching` and :meth:`close` come inside this."""
        outer, was_inside_layer = self.running, self.is_inside_layer
        with as_host():
            borrowable = block.module.parameters() if not self._weights.streams and mode != "keep" else ()
            recorder = Recorder(self._weights, borrowable)
            if mode != "keep":
                self._share_arguments(block, recorder, arguments)
        try:
            self.running, self.is_inside_layer = recorder, was_inside_layer or block.is_layer
            yield recorder
        finally:
            self.running, self.is_inside_layer, recorder.bound = outer, was_inside_layer, {}
            if recorder.tape is not None:
                recorder.tape = None
                with as_host():
                    recorder.frame.detach()

    @contextlib.contextmanager
    def watching(self, block: Block, recorder: Recorder, mode: str, arguments: Any, guard: Any) -> Iterator[None]:
        """Wraps the block's forward. ``guard`` steps aside for a tape, and gives what to run ops through."""
        if recorder.is_bare:
            hooks = top_saved_hooks()
            pop_saved_hooks()
            try:
                with guard:
                    yield
            finally:
                push_saved_hooks(*hooks)
            return
        with self._hooks():
            if mode != "recompute":
                yield
                return
            if recorder.is_library and self.between is not None:
                with as_host():
                    recorder.lend(arguments)
            with guard as run:
                recorder.tape = Tape(
                    self._device, recorder, self._recordings[type(block.module)], run, recorder.products
                )
                with recorder.tape:
                    yield

    def close(
        self,
        block: Block,
        recorder: Recorder,
        mode: str,
        arguments: Sequence[Any],
        output: Any,
        room: Room,
    ) -> None:
        """What the block saved leaves the device, to be replayed if that can be trusted. Call as host."""
        streams, tape = self._weights.streams, recorder.tape
        recorder.frame.has_user_code = not all(map(is_compiled_function, recorder.functions))
        if mode == "keep":
            recorder.frame.become(FrameState.KEPT, is_whole=recorder.is_whole and not in_backward())
        else:
            groups = self._left_behind(recorder, arguments, output) if streams else []
            if tape is not None and not recorder.drop_saved(
                block, tape, [each[0] for each in groups], self._auditor, room
            ):
                self._auditor.failed(block, "offloaded" if streams else "kept")
                recorder.keep_loan(())
                recorder.stashes.clear()  # A kernel that the tape did not see may have written to what they copy.
                tape = None
            if tape is None and streams:
                recorder.offload_saved()
            elif tape is None:
                recorder.frame.become(FrameState.KEPT)
            if recorder.lent is not None:
                self.lent_input.begin(*recorder.lent, functools.partial(_send, self._weights, room))
                recorder.lent = None
            recorder.uses.clear()
            for group in filter(is_unshared, groups):
                self._evict(recorder, tape, group)
            self._heap.check()
        if mode != "keep" or (streams and not recorder.is_bare):
            self._enlist(recorder.frame)

    def _left_behind(self, recorder: Recorder, arguments: Sequence[Any], output: Any) -> list[list[Tensor]]:
        """What the block has made and left in an argument, such as a KV cache."""
        tape, returned = recorder.tape, {id(tensor) for tensor in tensors_in(output)}
        return [
            group
            for group in left_behind(arguments, self._device)
            if returned.isdisjoint(map(id, group)) and all(map(recorder.can_move, group))
            if (tape.slot_of(group[0].untyped_storage()) if tape else group[0].grad_fn) is not None
        ]

    def _evict(self, recorder: Recorder, tape: Tape | None, group: list[Tensor]) -> None:
        if self._blank is None:
            self._blank = torch.zeros(16, dtype=torch.uint8, device=self._device)
        views = [recorder.describe(t) if tape else recorder.view(t, t.untyped_storage()) for t in group]
        recorder.offload([view.base for view in views])
        Eviction(group, views, tape.replay(slots) if tape and (slots := _slots(views)) else None, self._blank)

    def before_write(self, written: Sequence[Tensor]) -> None:
        """The guard has seen a write, which a version may not show. Call as host."""
        self.lent_input.before_write(written)
        if self.running is not None and self.running.chunks is not None:
            self.running.chunks.before_write(written)
        if self._previous is not None and (self.running is None or self.running.stashes is not self._previous[1]):
            for tensor in filter(is_describable, written):
                self._previous[1].forget(tensor.untyped_storage())

    def _share_arguments(self, block: Block, recorder: Recorder, arguments: Sequence[Any]) -> None:
        """A mask or a rotary table that is passed to one block after another is stashed once."""
        tensors = [tensor for tensor in tensors_in(arguments) if recorder.can_move(tensor)]
        if self._previous is not None and self._previous[0] is not block:
            for reference, version in self._previous[2]:
                tensor = reference()
                if tensor is not None and version_of(tensor) == version and any(tensor is t for t in tensors):
                    recorder.stashes.inherit(self._previous[1], tensor.untyped_storage())
        versions = [(weakref.ref(tensor), version_of(tensor)) for tensor in tensors if not tensor.is_inference()]
        self._previous = (block, recorder.stashes, versions) if self.between is not None else None

    def _foreign_hooks(self) -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
        hooks = top_saved_hooks()
        return None if hooks is None or self.is_our_hook(hooks[0]) else hooks

    def is_our_hook(self, pack: object) -> bool:
        return pack == self._pack

    def call_hooked(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """With the hooks that a bare layer has left out. A checkpoint inside that layer has its own, and needs all."""
        is_bare = self.running is not None and self.running.is_bare
        self.has_met_checkpoint |= (is_checkpointed := is_bare and top_saved_hooks() is not None)
        with self._hooks() if is_bare and not is_checkpointed else contextlib.nullcontext():
            return function(*args, **kwargs)

    def _hooks(self) -> contextlib.AbstractContextManager[object]:
        if under_transform():
            return contextlib.nullcontext()
        if (foreign := self._foreign_hooks()) is None:
            return saved_tensors_hooks(self._pack, self._unpack)
        self.has_met_checkpoint = True
        # The other hooks get everything but the weights.
        return saved_tensors_hooks(
            functools.partial(self._pack, otherwise=foreign[0]), functools.partial(self._unpack, otherwise=foreign[1])
        )

    @uncompiled
    def _pack(self, tensor: Tensor, otherwise: Callable[[Tensor], Any] | None = None) -> Any:
        recorder = self.running or self.between or Recorder(self._weights)
        view = self._as_weight(tensor)
        if view is None and otherwise is not None:
            return [otherwise(tensor)]
        with as_host():
            saved = recorder.pack(tensor, view)
        if view is None and type(tensor) is Tensor:
            self.sizes = hash((self.sizes, tensor.numel()))
        elif view is not None and recorder.frame.position is None and not recorder.is_bare:
            self._enlist(recorder.frame)
        return saved

    def hook(self, frame: Frame, saved: Iterable[Any]) -> None:
        """Take what a bare layer has saved into its frame, as if the hooks had been on. Call as host."""
        recorder = Recorder(self._weights, frame=frame)
        for each in saved:
            each.register_hooks(lambda tensor: recorder.pack(tensor, self._as_weight(tensor)), self._unpack)

    def _as_weight(self, tensor: Tensor) -> View | None:
        if type(tensor) is Tensor:
            source = self._weights.source_of(tensor, tensor.untyped_storage()) if has_storage(tensor) else None
            if source is None or not is_describable(tensor):
                return None
            return View(source.reading(not source.is_mirror and "ignores_writes" not in vars(tensor)), tensor)
        # The parameter itself, as an argument of the user's checkpoint, whose recompute will need it on the device.
        if (weight := self._weights.of(tensor)) and asks_torch_function():
            reading = weight.source().reading(follows_writes=True)
            return View(reading, weight.host, int(weight.host.storage_offset()))
        return None

    def _enlist(self, frame: Frame) -> None:
        if frame.position is None and not frame.is_empty:
            frame.position = len(self._frames)
            self._frames.append(weakref.ref(frame))

    # Backward

    @uncompiled
    def _unpack(self, saved: Saved | list[Any], otherwise: Callable[[Any], Tensor] | None = None) -> Tensor:
        if isinstance(saved, list):
            assert otherwise is not None
            return otherwise(saved[0])
        if type(saved.tensor) is Tensor:
            return saved.take()
        with as_host():
            if saved.tensor is not None:
                return saved.take()
            with off_tape():
                if in_backward():
                    self._before_fetch(saved)
                return retried(saved.take, self._give_way)

    def _before_fetch(self, saved: Saved) -> None:
        frame = saved.frame
        if (need := frame.need_of(saved)) is not frame or frame.taken_in != self._backwards:
            self._on_backward()
            need.taken_in = self._backwards
            if self._weights.streams and (need is frame or not self._prefetcher.can_wait(need.inputs)):
                if frame.is_tight:
                    self._weights.link.retire()
                self._prefetch(frame.position, need.inputs)
        if saved.replay is not None and frame.state is not FrameState.RESTORED:
            self._restored.append(weakref.ref(frame))
            self._heap.check()

    def begin_backward(self) -> None:
        """Start on what the backward needs first, while the loss's own backward runs."""
        self.lent_input.end()
        if self._weights.streams and self._frames:
            with as_host(), off_tape():
                self._prefetch(len(self._frames) - 1, ())

    def _prefetch(self, position: int | None, now: Sequence[Fetchable]) -> None:
        def pending(references: Iterable[weakref.ref[Frame]]) -> Iterator[Sequence[Fetchable]]:
            for frame in itertools.islice(filter(None, map(operator.call, references)), _FRAMES_AHEAD):
                if frame.is_tight and not (now and frame.position == position):
                    return
                yield from frame.pending(self._backwards)
                if frame.is_tight:
                    return

        if position is not None:  # Without one, a replay needs nothing fetched.
            earlier = pending(reversed(self._frames[: position + 1]))
            # The user's checkpoint takes its inputs while its block, which is the next frame, has yet to run.
            following = pending(self._frames[position + 1 : position + 2])
            with labelled("megatrain: upload"):
                self._prefetcher.backward(itertools.chain([now], earlier), itertools.chain.from_iterable(following))

    def end_backward(self) -> None:
        self._backwards += 1
        while self._restored:
            if frame := self._restored.pop()():
                frame.release()

    def end_run(self) -> None:
        self.end_backward()
        self._previous = self._blank = None
        self._recordings.clear()
        self._on_backward = lambda: None


def under_transform() -> bool:
    return transforms_are_active() or not saved_hooks_are_allowed()
