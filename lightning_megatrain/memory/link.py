"""The link: uploads and downloads, each on a stream of its own.

Note [Slots]
A slot is an ordinary device tensor, allocated on the compute stream and freed only once that stream has waited for the
copy that uses it. The caching allocator may then reuse it at once, in stream order. So device memory is bounded by what
the engine holds, however far the host runs ahead, and ``record_stream`` (which would keep every slot until the device
catches up) is not needed. A view of a weight that outlives its block simply keeps its slot alive.
"""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..kernels.codecs import GROUP, PLAIN, Codec
from ..kernels.layout import flat, pieces
from ..torch_internals import copy_each, current_stream, off_tape
from . import timeline
from .arena import HostMemory, Pool
from .lane import DELIVERY, Job
from .ring import Ring
from .seeds import fresh_seed
from .store import Store, accumulate
from .workers import Workers

_LARGEST_RING = 2**29

_LARGEST_SMALL = 2**19
"""Bytes. Tensors up to this size may travel in a parcel."""
_PARCEL_MEMBERS = 7
"""A parcel holds the bytes of this many of the largest."""
FEWEST_IN_PARCEL = 3
"""Packing fewer costs the host more than the copies that it saves."""

_Pairs = list[tuple[Tensor, Tensor]]
"""Device tensors, each with the host tensor at the other end."""
_Group = list[tuple["Upload", Tensor, bool]]
"""Uploads that share an event, each with its host tensor and whether that is small."""
_Staged = Iterable[tuple[Tensor, Callable[[Tensor], None]]]
"""Parts of a device tensor, each with what moves it on from the ring."""


def ring_size(window: int) -> int:
    return min(2 * window, _LARGEST_RING)


class Upload:
    """A device tensor whose contents may still be on their way."""

    __slots__ = ("__weakref__", "_unpack", "batch", "event", "tensor")

    def __init__(self, tensor: Tensor, batch: "Batch | None" = None, unpack: Callable[..., Tensor] | None = None):
        """``unpack`` turns what arrived into what is claimed. Any sooner, it would make compute wait for a prefetch."""
        self.tensor, self.batch, self._unpack = tensor, batch, unpack
        self.event: torch.Event | None = None
        """Set if it arrives before the rest of its batch."""

    def twin(self) -> "Upload":
        """Of the same copy. Claiming one does not unpack the other."""
        return Upload(self.tensor, self.batch, self._unpack)

    def arrived(self) -> Tensor:
        """As :meth:`claim`, but as it travelled."""
        return Upload(self.tensor, self.batch).claim()

    def claim(self) -> Tensor:
        """The tensor, safe to use on the current stream."""
        if (batch := self.batch) is None:
            return self.tensor
        if batch.held and self.event is not None:
            order_after(batch.owner, self.event)
        elif batch.held:
            batch.order_before_compute()
        if self._unpack is not None:
            with batch.owner, torch.inference_mode(False):
                self.tensor, self._unpack = self._unpack(self.tensor), None
        if (current := current_stream()) != batch.owner:
            # The user's own side stream. It is beyond Note [Slots], so the allocator must be told.
            current.wait_stream(batch.owner)
            self.tensor.record_stream(current)
        return self.tensor


class Batch:
    """Uploads that start together. It keeps their tensors until compute has waited for the last."""

    __slots__ = ("_in_steps", "_link", "_reserved", "_reserved_at", "_waiting", "event", "held", "is_sent", "owner")

    def __init__(self, in_steps: bool = False) -> None:
        """If it goes ``in_steps``, compute can start on each large tensor as soon as that has arrived."""
        self._in_steps, self.is_sent = in_steps, False
        self.held: list[object] = []
        self._waiting: list[tuple[Upload, Tensor, bool]] = []
        self._reserved: list[Tensor] = []
        self._reserved_at: tuple[torch.Event, Tensor] | None = None
        """The moment when the slots were taken, and room for the parcels."""

    def reserve(self, link: "Link", likes: list[Tensor]) -> None:
        """Take the slots now, so that the copies need not wait for the kernels that are launched before they start."""
        with torch.inference_mode(False):
            self._reserved = [torch.empty_like(like, device=link.device) for like in likes]
            room = link.room_for([like for like in likes if link.is_small(like.nbytes)])
        self._reserved_at = current_stream().record_event(), room

    def add(self, link: "Link", host: Tensor, is_final: bool = False, unpack: Any = None) -> Upload:
        """Of a dense host tensor, which must not change before :func:`wait_on_host` on the event.

        One that ``is_final`` has no download on its way to it, so the host may put it in a parcel. The copy's version
        is zero until something writes to it.
        """
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.add(link, host, is_final, unpack)
        shape, strides, slot = host.shape, host.stride(), self._reserved.pop(0) if self._reserved else None
        if slot is None or (slot.shape, slot.stride(), slot.dtype) != (shape, strides, host.dtype):
            slot, self._reserved_at = torch.empty_strided(shape, strides, dtype=host.dtype, device=link.device), None
        if not self._waiting:
            self._link, self.event, self.owner = link, torch.Event(link.device), current_stream()
        self.held += slot, host
        self._waiting.append((upload := Upload(slot, self, unpack), host, is_final and link.is_small(host.nbytes)))
        return upload

    def send(self) -> None:
        waiting, self._waiting, self._reserved = self._waiting, [], []
        if waiting:
            small, large = [each for each in waiting if each[2]], [each for each in waiting if not each[2]]
            groups = [small] * bool(small) + ([[each] for each in large] if self._in_steps else [large] * bool(large))
            self._link.send_up(groups, self.held, self._reserved_at, self.event)
        self.is_sent = True

    def order_before_compute(self) -> None:
        if self.held:
            order_after(self.owner, self.event)
            self.held = []

    __del__ = order_before_compute


class Fetchable(Protocol):
    """A weight or a stash."""

    is_weight: bool

    @property
    def nbytes(self) -> int: ...

    @property
    def key(self) -> object:
        """Equal for all that fetch the same copy."""

    def fetch(self, batch: Batch | None) -> Upload:
        """If it has to go up, it joins the batch, or starts at once if there is none."""


def fetch_all(items: Iterable[Any], batch: Batch | None = None) -> list[Upload]:
    """Those that are not on the device already go up as one batch."""
    batch = batch or Batch()
    try:
        return [item.fetch(batch) for item in items]
    finally:
        batch.send()


def claimed(item: Any) -> Tensor:
    return item.fetch(None).claim()


def still_on_device(reference: weakref.ref[Upload] | None, batch: Batch | None = None) -> Upload | None:
    """An earlier upload, if someone holds it. After an error that may be one which was never sent."""
    upload = reference() if reference else None
    return upload if upload and (upload.batch is None or upload.batch.is_sent or upload.batch is batch) else None


class Download(NamedTuple):
    """A copy to the host that has started."""

    event: torch.Event | None
    """None if nothing had to travel."""
    delivery: Job | None
    """Set if the last part of the way is the lane's, which no stream can wait for."""

    def wait(self) -> None:
        """Block the host until the bytes are in place."""
        if self.delivery is not None:
            self.delivery.wait()
        elif self.event is not None:
            wait_on_host(self.event, timeline.DOWNLOAD)


class Link:
    """Joins host and device for one run. The runtime owns it. Where they are one, it is a :class:`SameMemory`."""

    streams = True

    def __init__(self, device: torch.device, window: int, workers: Workers, codec: Codec | None = None) -> None:
        """``window`` is about the size of one block. ``codec`` compresses gradients and updates."""
        self.device, self.window, self.workers, self._codec = device, window, workers, codec
        self._ring_size, self._largest_small = ring_size(window), min(window // 32, _LARGEST_SMALL)
        self._leaving: deque[tuple[torch.Event, torch.Stream, int, object]] = deque()
        self._retired: deque[tuple[torch.Event, int]] = deque()
        self._leaving_bytes, self._retired_bytes, self._run_ahead = 0, 0, 2 * window
        self._rings: list[Ring] = []
        self.last_download: torch.Event | None = None
        self._last_awaited: torch.Event | None = None
        self.memory = HostMemory(device, self.drain)
        self.pool, self._staging = Pool(self.memory), Pool(self.memory)
        self._staged: list[tuple[Tensor, torch.Event]] = []
        if self.streams:
            self._up, self._down = torch.Stream(device), torch.Stream(device)
            if self.memory.has_quota:  # What cannot be pinned depends on the rings, so they are made first.
                _ = self._up_ring, self._down_ring, self.parcel_ring

    def _ring(self, size: int) -> Ring:
        self._rings.append(Ring(self.device, size))
        self.memory.pinnable -= self._rings[-1].size
        return self._rings[-1]

    @functools.cached_property
    def _up_ring(self) -> Ring:
        return self._ring(self._ring_size)

    @functools.cached_property
    def _down_ring(self) -> Ring:
        return self._ring(self._ring_size)

    @functools.cached_property
    def parcel_ring(self) -> Ring:
        return self._ring(4 * (_PARCEL_MEMBERS + 1) * self._largest_small)

    @functools.cached_property
    def parcel_capacity(self) -> int:
        return min(_PARCEL_MEMBERS * self._largest_small, self.parcel_ring.largest_piece)

    def is_small(self, size: int) -> bool:
        return 0 < size <= self._largest_small and size <= self.parcel_capacity

    def compresses(self, tensor: Tensor) -> bool:
        return self._codec is not None and tensor.dim() >= 2 and tensor.dtype in PLAIN and tensor.numel() > 0

    def compressed(self, tensor: Tensor, purpose: int | str) -> Store:
        """A dense device tensor, as it should cross the link."""
        if self._codec is None or not self.compresses(tensor):
            return Store.over(tensor)
        return Store.empty(self._codec, tensor.numel(), tensor.device).write(flat(tensor), fresh_seed("link", purpose))

    # Up

    def upload(self, host: Tensor, batch: Batch | None = None, is_final: bool = False, unpack: Any = None) -> Upload:
        """See :meth:`Batch.add`. Without a ``batch`` it starts at once."""
        if batch is not None:
            return batch.add(self, host, is_final, unpack)
        upload = (batch := Batch()).add(self, host, False, unpack)
        batch.send()
        return upload

    def upload_after(self, download: Download) -> None:
        """Later uploads may read what it brings."""
        if download.delivery is not None:
            download.wait()
        elif download.event is not None:
            self._up.wait_event(download.event)

    def upload_made(self, size: int, fill: Callable[[Tensor], object]) -> Tensor:
        """Bytes that the host has yet to write. It writes them to pinned memory, and waits for no stream."""
        self._staged = [(buffer, event) for buffer, event in self._staged if not event.query()]
        fill(buffer := self._staging.take(size))
        upload = self.upload(buffer)
        self._staged += [(buffer, upload.batch.event)] if upload.batch else []
        return upload.claim()

    def upload_copy(self, host: Tensor) -> Tensor:
        """Of a small tensor that is not pinned."""
        data = self.upload_made(host.nbytes, lambda buffer: buffer.view(host.dtype).view(host.shape).copy_(host))
        return data.view(host.dtype).view(host.shape)

    def room_for(self, small: list[Tensor]) -> Tensor:
        return torch.empty(sum(tensor.nbytes for tensor in small), dtype=torch.uint8, device=self.device)

    def send_up(self, groups: list[_Group], held: list[object], reserved: Any, event: torch.Event) -> None:
        """Start a batch's copies. What must live until they end is added to ``held``."""
        try:
            pairs, (taken, room) = (
                [[(up.tensor.data, host) for up, host, _ in group] for group in groups],
                reserved or (None, None),
            )
            parcels = []
            if groups[0][0][2] and len(groups[0]) >= FEWEST_IN_PARCEL:
                held.append(room := self.room_for([host for _, host in pairs[0]]) if room is None else room)
                parcels, pairs[0] = self._parcels(pairs[0], room), []
            # Earlier kernels may still use recycled memory.
            self._up.wait_event(taken or current_stream().record_event())
            with self._up:
                for whole, members in parcels:
                    self._copy_up_parcel(whole, members)
                for group, copies in zip(groups, pairs, strict=True):
                    for slot, host in copies:
                        (self._copy_up if self.memory.pin(host) else self._copy_up_staged)(slot, host)
                    arrival = None if group is groups[-1] else self._up.record_event()
                    for upload, _, _ in group:
                        upload.event = arrival
        finally:
            self._up.record_event(event)
            self._last_awaited = None

    def await_upload(self, event: torch.Event) -> None:
        """On the host. The weights of a batch all ask for one event."""
        if event is not self._last_awaited:
            wait_on_host(event, timeline.UPLOAD)
            self._last_awaited = event

    def _parcels(self, small: _Pairs, whole: Tensor) -> list[tuple[Tensor, _Pairs]]:
        """Each with its part of the ``whole``. The widest elements come first, which aligns each tensor."""
        groups: list[_Pairs] = []
        room = 0
        for slot, host in sorted(small, key=lambda pair: -pair[1].itemsize):
            if host.nbytes > room:
                groups.append([])
                room = self.parcel_capacity
            groups[-1].append((slot, host))
            room -= host.nbytes
        sizes = [sum(host.nbytes for _, host in group) for group in groups]
        with off_tape():
            return list(zip(whole[: sum(sizes)].split(sizes), groups, strict=True))

    def _copy_up_parcel(self, whole: Tensor, members: _Pairs) -> None:
        with off_tape():
            slots, hosts = ([flat(tensor).view(torch.uint8) for tensor in side] for side in zip(*members, strict=True))
            staged = self.parcel_ring.reserve(len(whole), torch.uint8)
            self._copy_up(whole, torch.cat(hosts, out=staged))
            self.parcel_ring.occupy(functools.partial(wait_on_host, self._up.record_event(), timeline.UPLOAD))
            copy_each(slots, whole.split([len(slot) for slot in slots]))

    def _copy_up(self, tensor: Tensor, pinned: Tensor) -> None:
        with timeline.copying(timeline.UPLOAD):
            tensor.copy_(pinned, non_blocking=True)

    def _copy_up_staged(self, tensor: Tensor, host: Tensor) -> None:
        ring, tensor, host = self._up_ring, flat(tensor), flat(host)
        for piece in pieces(host.numel(), ring.largest_piece // host.itemsize):
            staged = ring.reserve(piece.stop - piece.start, host.dtype)
            accumulate(self.workers, staged, host[piece], add=False)
            self._copy_up(tensor[piece], staged)
            ring.occupy(functools.partial(wait_on_host, self._up.record_event(), timeline.UPLOAD))

    # Down

    def download(self, tensor: Tensor, host: Tensor, *, add: bool = False) -> Download:
        """Start ``host[:] = tensor`` or ``host += tensor``. Both are dense and ordered alike; ``host`` may be wider.

        The link keeps ``tensor`` until :meth:`retire` lets it go, and nothing may write to it before then.
        """
        if self.goes_straight(tensor, host, add):
            return self.download_straight([(tensor, host)])
        ring, deliver = self._down_ring, functools.partial(accumulate, self.workers, add=add)
        spans = pieces(tensor.numel(), ring.largest_piece // tensor.itemsize)
        parts = [(flat(tensor)[span], functools.partial(deliver, flat(host)[span])) for span in spans]
        return self.download_through(ring, tensor, parts)

    def read(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start downloading a small contiguous tensor. The result waits for that alone, and gives it on the host."""
        host = self.pool.take(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
        download = self.download(tensor, host)

        def result() -> Tensor:
            download.wait()
            return host

        return result

    def goes_straight(self, tensor: Tensor, host: Tensor, add: bool) -> bool:
        """Whether that download needs no ring and no work of the host's."""
        return not add and tensor.dtype is host.dtype and self.memory.pin(host)

    def download_straight(self, pairs: _Pairs) -> Download:
        compute = self._begin_download()
        with self._down, timeline.copying(timeline.DOWNLOAD):
            for tensor, host in pairs:
                is_alike = host.shape == tensor.shape and host.stride() == tensor.stride()
                (host if is_alike else flat(host)).copy_(tensor if is_alike else flat(tensor), non_blocking=True)
        return Download(self._leave(compute, pairs, sum([tensor.nbytes for tensor, _ in pairs])), None)

    def send(self, values: Tensor, purpose: int | str, consume: Callable[[Store], None]) -> Download:
        """Like :meth:`download`, but compressed. Each part is shown to ``consume``, on the lane, and then dropped."""

        def deliver(count: int, start: int, staged: Tensor) -> None:
            consume(Store(staged, codec, count, start))

        store = self.compressed(values, purpose)
        codec, ring = store.codec, self._down_ring
        parts = map(store.part, pieces(store.count, ring.largest_piece // codec.group_bytes * GROUP))
        staged = [(part.data, functools.partial(deliver, part.count, part.start)) for part in parts]
        return self.download_through(ring, store.data, staged)

    def download_through(self, ring: Ring, tensor: Tensor, parts: _Staged) -> Download:
        compute, delivery = self._begin_download(), None
        for part, deliver in parts:
            staged = ring.reserve(part.numel(), part.dtype)
            with self._down, timeline.copying(timeline.DOWNLOAD):
                staged.copy_(part, non_blocking=True)
            work = functools.partial(deliver, staged)
            delivery = self.workers.lane.submit("delivery", work, self._down.record_event(), DELIVERY)
            ring.occupy(delivery.wait)
        return Download(self._leave(compute, tensor, tensor.nbytes), delivery)

    def _begin_download(self) -> torch.Stream:
        compute = current_stream()
        self._down.wait_stream(compute)
        return compute

    def _leave(self, compute: torch.Stream, held: object, size: int) -> torch.Event:
        event = self.last_download = self._down.record_event()
        self._leaving.append((event, compute, size, held))
        self._leaving_bytes += size
        return event

    def retire(self, keep: int = 0) -> None:
        """Free the slots of the oldest downloads, until at most ``keep`` bytes are left."""
        while self._leaving and self._leaving_bytes > keep:
            event, compute, size = self._leaving[0][:3]
            with timeline.stalling(timeline.DOWNLOAD):
                compute.wait_event(event)
            self._leaving_bytes -= size
            self._leaving.popleft()
            self._retired.append((event, size))
            self._retired_bytes += size
        # The host may run ahead by a few blocks, which keeps the device fed. More would only delay errors and Ctrl-C.
        while self._retired and self._retired_bytes - self._retired[0][1] > self._run_ahead:
            event, size = self._retired.popleft()
            self._retired_bytes -= size
            wait_on_host(event, timeline.DOWNLOAD)

    def set_apart(self, tensor: Tensor) -> Tensor:
        """A copy that will stay for long. Among others, it would keep a large free block of the allocator's in two.

        Each stream has blocks of its own, and nothing else is allocated on this one.
        """
        with self._down:
            copy = torch.empty_like(tensor)
        copy.record_stream(current_stream())
        return copy.copy_(tensor)

    def drain(self) -> None:
        torch.accelerator.synchronize(self.device)

    def close(self) -> None:
        with contextlib.closing(self.memory):
            self.retire()
            for name in ("_up_ring", "_down_ring", "parcel_ring"):
                vars(self).pop(name, None)
            while self._rings:
                self._rings.pop().finish()
            self._staged.clear()
            self.pool.clear()
            self._staging.clear()


class SameMemory(Link):
    """The link of a device that computes in the host's memory, such as the CPU or a Mac's GPU. Nothing moves."""

    streams = False

    def upload(self, host: Tensor, batch: Batch | None = None, is_final: bool = False, unpack: Any = None) -> Upload:
        return Upload(host)

    def download(self, tensor: Tensor, host: Tensor, *, add: bool = False) -> Download:
        """Only for what :meth:`upload` gave, which is in place already."""
        return Download(None, None)

    def read(self, tensor: Tensor) -> Callable[[], Tensor]:
        return tensor.cpu

    def send(self, values: Tensor, purpose: int | str, consume: Callable[[Store], None]) -> Download:
        consume(Store.over(values))
        return Download(None, None)

    def close(self) -> None:
        """Nothing is pinned."""


def order_after(stream: torch.Stream, upload: torch.Event) -> None:
    with timeline.stalling(timeline.UPLOAD):
        stream.wait_event(upload)


def wait_on_host(event: torch.Event, cause: str) -> None:
    with timeline.stalling(cause):
        event.synchronize()
