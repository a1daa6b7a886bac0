"""Blocks, and when their weights go up.

Note [Binding]
A layer's first run shows which weights it uses, and in which dtype. Later runs bind those at their start: one batch of
uploads and one look ahead, after which each use only picks up its copy. Any other weight is fetched when an
op asks for it. Both ways give the same copy, so binding changes no bit.

Each use still has an autograd node of its own. One node for the block would hold all of its gradients until its
backward has ended, a window more, and a kernel that writes to its incoming gradient could change one meanwhile.

All prefetching is a hint: a miss costs time, never correctness. About two windows of weights are held either way: the
one in use and the next.
"""

import operator
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import nn

from ..memory.link import Batch, Fetchable, Upload, fetch_all
from ..torch_internals import as_host, in_backward, off_tape
from .weight import Source, Weight

_LOOKAHEAD = 48
"""Weights or stashes."""
_LARGEST_BINDING = 1.25
"""Windows. A larger layer streams weight by weight, which takes less room."""
_load, _nbytes = operator.attrgetter("load"), operator.attrgetter("nbytes")


class BindingState(Enum):
    OBSERVING = auto()
    """No run of the layer has ended yet, or it has no weight that it always uses."""
    BOUND = auto()
    TOO_LARGE = auto()


class Binding:
    """The weights that a layer uses in each run under one autocast setting. Its :class:`Block` owns it."""

    def __init__(self, block: "Block") -> None:
        self.block, self.state = block, BindingState.OBSERVING
        self.sources: Sequence[Source] = ()
        """Empty unless it is BOUND."""
        self._unsteady: weakref.WeakSet[Weight] = weakref.WeakSet()

    def learn(self, fetched: Iterable[Source], room: float) -> None:
        """From a whole run. A weight that one run has left out, as an expert may be, is never bound again."""
        used = tuple(dict.fromkeys(fetched))
        if used != self.sources:
            self._unsteady.update({source.weight for source in self.sources} - {source.weight for source in used})
            used = tuple(source for source in used if source.weight not in self._unsteady)
        if sum(map(_nbytes, used)) > room:
            self.state, self.sources = BindingState.TOO_LARGE, ()
        else:
            self.state, self.sources = BindingState.BOUND if used else BindingState.OBSERVING, used


@dataclass(eq=False)
class Block:
    """A module that is recomputed as one piece. The runtime owns it. Its states are those of its bindings."""

    name: str
    module: nn.Module
    is_layer: bool = False
    """It is made of several modules, and there are others of its class."""
    replayable: bool = True
    """Cleared once its recompute is found not to be trustworthy."""
    bindings: dict[object, Binding] = field(default_factory=dict)
    is_library: tuple[int, bool] = -1, False
    """Whether none of the user's code runs in it, with the number of hooks that had been made when that was checked."""

    @property
    def kind(self) -> str:
        return type(getattr(self.module, "_orig_mod", self.module)).__name__

    def binding(self, device: torch.device, quantizes: bool) -> Binding:
        key = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type), quantizes
        return self.bindings.get(key) or self.bindings.setdefault(key, Binding(self))


_Stop = Source | Binding
"""What a forward fetches at one time."""


def _sources(stop: _Stop) -> Sequence[Source]:
    return stop.sources if isinstance(stop, Binding) else (stop,)


def _block(stop: _Stop) -> object:
    return stop.block if isinstance(stop, Binding) else stop.weight.block


class Prefetcher:
    """Starts uploads early, and decides how long copies stay. The runtime owns it. Use as host, and off the tape."""

    def __init__(self, window: int) -> None:
        self.ahead = self._planned = window
        """The bytes to run ahead by, which the governor may raise."""
        self.stashes_ahead = 0
        """The same for stashes, if it is more."""
        self.while_hosting: int | None = None
        """Takes the place of :attr:`ahead`. See Note [Guests]."""
        self._halvings = self._used = 0
        self._next: weakref.WeakKeyDictionary[_Stop, dict[int, weakref.ref[_Stop] | None]] = weakref.WeakKeyDictionary()
        """What followed each stop, by the stop before it, since a shared norm has another successor in every layer."""
        self._last: _Stop | None = None
        self._before_last = 0
        self._at_binding: tuple[_Stop | None, int] = None, 0
        self._ahead: dict[_Stop, dict[Source, Upload]] = {}
        self._recent: OrderedDict[Source, tuple[Upload, int]] = OrderedDict()
        """The last weights of the forward, each with the bytes that holding it takes."""
        self._recent_bytes = 0
        self._backward: dict[object, Upload] = {}
        self._postponed: dict[_Stop, Batch] = {}
        """What waits for its update. The running layer's kernels are launched first."""

    @property
    def _window(self) -> int:
        return self.while_hosting or self.ahead >> self._halvings

    def bytes_ahead(self) -> int:
        """Of the weights that have gone up for a forward, and will not stay."""
        pairs = (pair for uploads in self._ahead.values() for pair in uploads.items())
        return sum(upload.tensor.nbytes for source, upload in pairs if source.load)

    # Forward

    def bind(self, binding: Binding) -> dict[Source, Upload]:
        """Fetch a layer's weights. Without room for all of them, each is left to its first use."""
        try:
            for source in binding.sources:
                source.weight.refresh()
            uploads = self._start(binding)
        except torch.OutOfMemoryError:
            uploads = {}
            self.release()
        self._advance(binding, uploads)
        self._at_binding = self._last, self._before_last
        return uploads

    def learn(self, binding: Binding, fetched: Iterable[Source]) -> None:
        """A layer has run to its end."""
        was_bound = binding.state is BindingState.BOUND
        binding.learn(fetched, _LARGEST_BINDING * (self._planned >> self._halvings))
        if binding.state is BindingState.BOUND and not was_bound and self._at_binding[0] is binding:
            self._last, self._before_last = self._at_binding  # Its weights are no stops of their own from now on.
        if self._postponed:
            with as_host(), off_tape():
                self._start_ahead(list(self._postponed))

    def _start(self, stop: _Stop) -> dict[Source, Upload]:
        sources = [source for source in _sources(stop) if source.can_prefetch()]
        return dict(zip(sources, fetch_all(sources, self._postponed.pop(stop, None) or Batch(True)), strict=True))

    def _start_ahead(self, stops: Iterable[_Stop], may_postpone: bool = False) -> None:
        try:
            for stop in stops:
                sources = _sources(stop)
                if may_postpone and sources and (self._postponed or sources[0].weight.has_running_update):
                    likes = [source.travelling() for source in sources if source.on_device() is None]
                    self._postponed.setdefault(stop, Batch(True)).reserve(sources[0].weight.weights.link, likes)
                else:
                    self._ahead[stop] = self._start(stop)
        except torch.OutOfMemoryError:
            self._shrink()

    def fetch(self, source: Source) -> Upload:
        """For a weight that is not bound."""
        (upload,) = fetch_all([source])
        self._advance(source, {source: upload})
        return upload

    def _advance(self, stop: _Stop, uploads: dict[Source, Upload]) -> None:
        """Start on what followed this stop last time."""
        recomputing = in_backward()  # Under the user's checkpoint, where the next block is not what follows.
        if stop is not self._last:
            if not recomputing:
                self._learn_next(stop)
            self._before_last, self._last = id(self._last), stop
        upcoming, size, count, window = [], 0, 0, self._window
        for following in self._predict(stop):
            if size >= window or count >= _LOOKAHEAD or (recomputing and _block(following) is not _block(stop)):
                break
            sources = _sources(following)
            load = sum(map(_load, sources))
            if len(sources) > 1 and (size or self.while_hosting) and size + load > _LARGEST_BINDING * window:
                break
            upcoming.append(following)
            size, count = size + load, count + max(len(sources), 1)
        if self.while_hosting is None:
            self._hold(uploads, 2 * window - size)
        self._ahead = {following: self._ahead[following] for following in upcoming if following in self._ahead}
        is_bound = isinstance(stop, Binding) and stop.state is BindingState.BOUND
        self._start_ahead([following for following in upcoming if following not in self._ahead], is_bound)

    def _hold(self, uploads: dict[Source, Upload], room: int) -> None:
        """The last weights of a forward are the first of its backward."""
        for source, upload in uploads.items():
            self._recent_bytes += (load := source.load) - self._recent.pop(source, (upload, 0))[1]
            self._recent[source] = upload, load
        while self._recent_bytes > room and len(self._recent) > len(uploads):
            self._recent_bytes -= self._recent.popitem(last=False)[1][1]

    def _learn_next(self, stop: _Stop | None) -> None:
        if self._last is not None:
            successors = self._next.setdefault(self._last, {})
            successors[self._before_last] = successors[0] = weakref.ref(stop) if stop else None

    def _predict(self, stop: _Stop) -> Iterator[_Stop]:
        before = self._before_last
        while successors := self._next.get(stop):
            reference = successors.get(before, successors[0])
            if reference is None or (following := reference()) is None:
                return
            before, stop = id(stop), following
            yield stop

    def end_forward(self) -> None:
        """Nothing follows the last weight. Otherwise the next step's first weights would go up before their update."""
        self._learn_next(None)
        self._at_binding = None, 0
        self._last, self._before_last, self._ahead, self._postponed = None, 0, {}, {}

    # Backward

    def can_wait(self, now: Sequence[Fetchable]) -> bool:
        """Whether the backward has what it needs ``now``, and has used too little to be worth looking ahead again."""
        held = self._backward
        # An item that takes no room still counts for something, or a run of residents would hide what follows it.
        self._used += max(sum(map(_nbytes, now)), self._window // 32)
        return bool(now) and 3 * self._used < self._window and all([item.key in held for item in now])

    def backward(self, soon: Iterable[Sequence[Fetchable]], keep: Iterable[Fetchable]) -> None:
        """Hold what the backward needs ``soon``, a batch for each need, and whatever of ``keep`` is held already."""
        kept = {key: item for item in keep if (key := item.key) in self._backward}
        weights, wanted, batches = sum([item.nbytes for item in kept.values() if item.is_weight]), set(kept), []
        stashes, stash_window = 0, max(self.ahead, self.stashes_ahead) >> self._halvings
        self._used, limit = 0, 2 * self._window
        for position, need in enumerate(soon):
            batch: dict[object, Fetchable] = {}
            for item in need:
                if (key := item.key) in wanted or key in batch:
                    continue
                if not item.is_weight:
                    batch[key], stashes = item, stashes + item.nbytes * (position > 0)
                elif weights < limit:
                    batch[key], weights = item, weights + item.nbytes
            wanted.update(batch)
            batches.append(batch)
            if weights >= limit or stashes >= stash_window or (position and max(position, len(wanted)) >= _LOOKAHEAD):
                break
        held = self._backward | {source: upload for source, (upload, _) in self._recent.items()}
        self._backward = {key: upload for key, upload in held.items() if key in wanted}
        del held
        self._ahead, self._recent, self._recent_bytes = {}, OrderedDict(), 0
        try:
            for batch in batches:
                if missing := [key for key in batch if key not in self._backward]:
                    self._backward.update(zip(missing, fetch_all([batch[key] for key in missing]), strict=True))
        except torch.OutOfMemoryError:
            self._shrink()

    def _shrink(self) -> None:
        """Running ahead filled the device, so do less of it from now on."""
        self._halvings += self.while_hosting is None
        self.release()

    def release(self) -> None:
        self._ahead, self._backward, self._postponed, self._recent, self._recent_bytes = {}, {}, {}, OrderedDict(), 0
