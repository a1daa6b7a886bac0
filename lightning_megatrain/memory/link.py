"""The link: uploads and downloads, each on a stream of its own.

Note [Slots]
A slot is an ordinary device tensor, allocated on the compute stream and freed only once that stream has waited for the
copy that uses it. The caching allocator may then reuse it at once, in stream order. So device memory is bounded by what
the engine holds, however far the host runs ahead, and ``record_stream`` (which would keep every slot until the device
catches up) is not needed. A view of a weight that outlives its block simply keeps its slot alive.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .arena import HostMemory, Pool
from .codecs import GROUP
from .formats import accumulate
from .layout import flat
from .staging import Piece, Ring
from .store import Store
from .workers import Workers, pieces

_LARGEST_RING = 2**29

_Staged = Iterable[tuple[Tensor, Callable[[Tensor], None]]]
"""Parts of a device tensor, each with what moves it on from the ring."""


class Upload:
    """A device tensor whose contents may still be on their way."""

    __slots__ = ("__weakref__", "_owner", "_source", "_tensor", "event", "unpack")

    def __init__(
        self,
        tensor: Tensor,
        event: torch.Event | None = None,
        source: Tensor | None = None,
        owner: torch.Stream | None = None,
    ) -> None:
        """``source`` is kept until the copy is waited for. ``owner`` is the stream that allocated ``tensor``."""
        self._tensor, self.event, self._source, self._owner = tensor, event, source, owner
        self.unpack: Callable[[Tensor], Tensor] | None = None
        """Turns what arrived into what is claimed. Running it any sooner would make compute wait for a prefetch."""

    def claim(self) -> Tensor:
        """The tensor, safe to use on the current stream."""
        self.order_before_compute()
        if self.unpack is not None:
            assert self._owner is not None
            with self._owner, torch.inference_mode(False):
                self._tensor, self.unpack = self.unpack(self._tensor), None
        if self._owner is not None and (current := torch.accelerator.current_stream()) != self._owner:
            # The user's own side stream. It is beyond Note [Slots], so the allocator must be told.
            current.wait_stream(self._owner)
            self._tensor.record_stream(current)
        return self._tensor

    def order_before_compute(self) -> None:
        if self._source is not None:
            assert self._owner is not None and self.event is not None
            self._owner.wait_event(self.event)
            self._source = None

    def storage(self) -> torch.UntypedStorage:
        return self._tensor.untyped_storage()

    __del__ = order_before_compute


class Link:
    def __init__(self, device: torch.device, window: int, workers: Workers) -> None:
        """``window`` is about the size of one block."""
        self.device, self._workers = device, workers
        self._ring_size = min(2 * window, _LARGEST_RING)
        self._up, self._down = torch.Stream(device), torch.Stream(device)
        self._leaving: deque[tuple[torch.Event, torch.Stream, Tensor, Tensor | None]] = deque()
        self._retired: deque[tuple[torch.Event, int]] = deque()
        self._leaving_bytes, self._retired_bytes, self._run_ahead = 0, 0, 2 * window
        self.memory = HostMemory(device, self.drain)
        self.pool = Pool(self.memory)

    @functools.cached_property
    def _up_ring(self) -> Ring:
        return Ring(self.device, self._ring_size, self._workers)

    @functools.cached_property
    def _down_ring(self) -> Ring:
        return Ring(self.device, self._ring_size, self._workers)

    def upload(self, host: Tensor) -> Upload:
        """Start copying a dense host tensor, which must not change before :func:`wait_on_host` on the event.

        The copy's ``_version`` is zero until something writes to it.
        """
        with torch.inference_mode(False):
            tensor = torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device=self.device)
        pinned = self.memory.pin(host)
        compute = torch.accelerator.current_stream()
        self._up.wait_stream(compute)  # Earlier kernels may still be using the recycled memory.
        with self._up:
            if pinned:
                tensor.data.copy_(host, non_blocking=True)
            else:
                self._upload_staged(flat(tensor.data), flat(host))
        return Upload(tensor, self._up.record_event(), host, compute)

    def _upload_staged(self, tensor: Tensor, host: Tensor) -> None:
        ring = self._up_ring
        for piece in pieces(host.numel(), ring.largest_piece // host.itemsize):
            start, staged = ring.reserve(piece.stop - piece.start, host.dtype)
            tensor[piece].copy_(staged.copy_(host[piece]), non_blocking=True)
            ring.add(Piece(start, self._up.record_event(), None))

    def download(self, tensor: Tensor, host: Tensor, *, add: bool = False) -> "Download":
        """Start ``host[:] = tensor`` or ``host += tensor``. Both are dense and ordered alike; ``host`` may be wider.

        The link keeps ``tensor`` until :meth:`retire` lets it go, and nothing may write to it before then.
        """
        if not add and tensor.dtype is host.dtype and self.memory.pin(host):
            return self._leave(tensor, host, None)
        spans = pieces(tensor.numel(), self._down_ring.largest_piece // tensor.itemsize)
        deliver = functools.partial(accumulate, self._workers, add=add)
        return self._leave(tensor, host, [(flat(tensor)[s], functools.partial(deliver, flat(host)[s])) for s in spans])

    def send(self, store: Store, consume: Callable[[Store], None]) -> "Download":
        """Like :meth:`download`, but each part is shown to ``consume``, on a host thread, and then dropped."""

        def deliver(count: int, start: int, staged: Tensor) -> None:
            consume(Store(staged, codec, count, start))

        codec = store.codec
        parts = map(store.part, pieces(store.count, self._down_ring.largest_piece // codec.group_bytes * GROUP))
        return self._leave(store.data, None, [(p.data, functools.partial(deliver, p.count, p.start)) for p in parts])

    def _leave(self, tensor: Tensor, host: Tensor | None, staged: _Staged | None) -> "Download":
        compute = torch.accelerator.current_stream()
        self._down.wait_stream(compute)
        with self._down:
            if staged is None:
                assert host is not None
                flat(host).copy_(flat(tensor), non_blocking=True)
            finish = None if staged is None else self._download_staged(staged)
        event = self._down.record_event()
        self._leaving.append((event, compute, tensor, host))
        self._leaving_bytes += tensor.nbytes
        return Download(finish or functools.partial(wait_on_host, event), staged=staged is not None)

    def _download_staged(self, parts: _Staged) -> Callable[[], None]:
        ring, start = self._down_ring, -1
        for part, deliver in parts:
            start, staged = ring.reserve(part.numel(), part.dtype)
            staged.copy_(part, non_blocking=True)
            ring.add(Piece(start, self._down.record_event(), functools.partial(deliver, staged)))
        return functools.partial(ring.finish, start)

    def retire(self, keep: int = 0) -> None:
        """Free the slots of the oldest downloads, until at most ``keep`` bytes are left."""
        while self._leaving and self._leaving_bytes > keep:
            event, compute, tensor, _ = self._leaving[0]
            compute.wait_event(event)
            self._leaving_bytes -= tensor.nbytes
            self._leaving.popleft()
            self._retired.append((event, tensor.nbytes))
            self._retired_bytes += tensor.nbytes
        # The host may run ahead by a few blocks, which keeps the device fed. More would only delay errors and Ctrl-C.
        while self._retired and self._retired_bytes - self._retired[0][1] > self._run_ahead:
            event, size = self._retired.popleft()
            self._retired_bytes -= size
            event.synchronize()

    def drain(self) -> None:
        torch.accelerator.synchronize(self.device)

    def close(self) -> None:
        with contextlib.closing(self.memory):
            self.retire()
            for name in ("_up_ring", "_down_ring"):
                if ring := vars(self).pop(name, None):
                    ring.finish()
            self.pool.clear()


class Download:
    __slots__ = ("staged", "wait")

    def __init__(self, wait: Callable[[], None], staged: bool) -> None:
        self.wait = wait
        """Blocks the host until the bytes are in place."""
        self.staged = staged
        """Whether the last part of the way is a host thread's, which no stream can wait for."""


def wait_on_host(event: torch.Event) -> None:
    event.synchronize()
