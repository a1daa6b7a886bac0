"""The saved-tensor hooks of a run. They open a frame for each block, and fetch for the backward."""

import contextlib
import functools
import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..memory.cuda import retried
from ..memory.heap import Heap
from ..memory.link import Fetchable
from ..tensors.nested import tensors_in
from ..tensors.views import View, is_describable
from ..torch_internals import (
    as_host,
    asks_torch_function,
    has_storage,
    in_backward,
    is_compiled_function,
    labelled,
    off_tape,
    pop_saved_hooks,
    push_saved_hooks,
    saved_hooks_are_allowed,
    top_saved_hooks,
    transforms_are_active,
    uncompiled,
    version_of,
)
from .audit import Auditor
from .block import Block, Prefetcher
from .eviction import Eviction, is_unshared, left_behind
from .frame import Frame, FrameState, Saved
from .lent_input import LentInput
from .recorder import Recorder, Room, send, slots_of
from .stash import Stashes
from .tape import Recordings, Tape
from .weight import Weights

_FRAMES_AHEAD = 32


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
                self.lent_input.begin(*recorder.lent, functools.partial(send, self._weights, room))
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
        Eviction(group, views, tape.replay(slots) if tape and (slots := slots_of(views)) else None, self._blank)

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
                if tensor is not None and version_of(tensor) == version and id(tensor) in map(id, tensors):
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
