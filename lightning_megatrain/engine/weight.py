"""A weight: its host tensor, which is the truth, and the caches that are made from it."""

import bisect
import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from ..kernels.codecs import GROUP, Codec
from ..kernels.layout import blank_like, is_dense
from ..memory import pages
from ..memory.arena import Purpose
from ..memory.link import Batch, Link, Upload, order_after, still_on_device
from ..memory.store import Store, accumulate
from ..tensors.packed import Packed, data_of, memory_of
from ..torch_internals import (
    accumulation_hooks,
    as_host,
    current_stream,
    gradient_hooks,
    has_storage,
    modified_in_place,
    off_tape,
    version_of,
)
from .gradient import Gradient, GradientPolicy, Place

_has_readings = operator.attrgetter("has_readings")


class Mirror(Enum):
    """The state of a weight's 16-bit copy on the host."""

    NONE = auto()
    STALE = auto()
    """It must be rebuilt before it goes up. A gradient may lie in it: see Note [Landing in the mirror]."""
    CURRENT = auto()
    LENT = auto()
    """The ranks' shared gradient has its memory, so it cannot be rebuilt. See Note [Mirrors under gradients]."""


class Weight:
    """The engine's record of one parameter that lives on the host. :class:`Weights` owns it.

    Its states are those of its :class:`Mirror` and of its :class:`~.gradient.Gradient`. A write makes the mirror
    STALE and drops the device's copies. An upload or an update makes it CURRENT.
    """

    def __init__(self, parameter: nn.Parameter, name: str, weights: "Weights") -> None:
        self.name, self.weights, self._parameter = name, weights, weakref.ref(parameter)
        self.gradient = Gradient(name, self._parameter, weights.policy)
        self.mirror_state = Mirror.NONE
        self.mirror: Tensor | None = None
        self.shared_mirror: Tensor | None = None
        """Memory for the mirror that the machine's ranks share."""
        self.resident = False
        self.block: object = None
        """The first block that it belongs to. Weights of one block are updated together."""
        self.epoch = 0
        """Counts writes."""
        self.is_being_updated = False
        """Its update has started while the backward goes on."""
        self.turn = 0
        """Its place among the weights of the last forward that used it."""
        self._was_written_elsewhere = False
        self._detoured_in = -1
        self._sources: dict[object, Source] = {}
        self.has_quantized_source = False
        self._last_upload: torch.Event | None = None
        self._bind()

    @property
    def parameter(self) -> nn.Parameter:
        parameter = self._parameter()
        assert parameter is not None
        return parameter

    def _bind(self) -> None:
        with as_host():
            parameter = self.parameter
            is_part = isinstance(parameter, Packed) and parameter.store.count != parameter.numel()
            if is_part or not is_dense(parameter):
                parameter.data = parameter.data.clone()
            self.store = parameter.store if isinstance(parameter, Packed) else None
            """Where a packed weight's values are. Its ``host`` is then a meta tensor."""
            self.host = parameter.data if self.store is None else blank_like(parameter)
            self._stamp = _stamp(parameter)
        self.memory: object = self.store or self.host.untyped_storage()
        self.gradient.fit(self.host, self.store)
        self.sharing = self.weights.enter(self)
        """The weights that have this memory, itself among them: ``a.data = b.data`` makes two."""

    @property
    def _data(self) -> Tensor:
        return self.host if self.store is None else self.store.data

    def version(self) -> int:
        with as_host():
            return self._stamp[0] if self._parameter() is None else version_of(self.parameter)

    def source(self, cast: torch.dtype | None = None) -> "Source":
        """As an op would get it under autocast to that dtype."""
        dtype = cast if cast is not None and self.host.dtype is torch.float32 else self.host.dtype
        return self._sources.get(dtype) or self._sources.setdefault(dtype, Source(self, dtype))

    def source_named(self, name: object, make: Callable[[], "Source"]) -> "Source":
        if name not in self._sources:
            source = self._sources[name] = make()
            self.has_quantized_source |= source.is_quantized
        return self._sources[name]

    @property
    def sources(self) -> list["Source"]:
        return list(self._sources.values())

    @property
    def is_needed(self) -> bool:
        """Whether some backward has yet to fetch it."""
        return any(map(_has_readings, self._sources.values()))

    @property
    def is_trainable(self) -> bool:
        with as_host():
            return (parameter := self._parameter()) is not None and parameter.requires_grad

    @property
    def has_hooks(self) -> bool:
        """Call as host."""
        return bool(gradient_hooks(parameter := self._parameter()) or accumulation_hooks(parameter))

    def note_detour(self) -> None:
        """It was used in a way that autograd will not report to the engine, so its gradient's end cannot be known."""
        self._detoured_in = self.weights.policy.updates

    @property
    def has_detour(self) -> bool:
        """Since the last update."""
        return self._detoured_in == self.weights.policy.updates

    # Going up

    def _current_mirror(self, dtype: torch.dtype) -> Tensor:
        if self.mirror_state is Mirror.NONE:
            self.mirror = self.shared_mirror
            if self.mirror is None:
                self.mirror = self.weights.link.memory.empty_like(self.host, dtype, Purpose.TRANSFERS)
            self.mirror_state = Mirror.STALE
        if self.mirror is None or self.mirror.dtype is not dtype:  # A second 16-bit format is too rare for a mirror.
            return self.host.to(dtype)
        if self.mirror_state is Mirror.STALE:
            self.gradient.leave_mirror()
            accumulate(self.weights.workers, self.mirror, self.host, add=False)
            self.mirror_state = Mirror.CURRENT
        return self.mirror

    def _unpack(self, codec: Codec, source: "Source", epoch: int, then: Any, data: Tensor) -> Tensor:
        with off_tape():
            values = _unpacked(Store(data, codec, self.host.numel()), self.host, source.dtype)
        self.weights.copies[values.untyped_storage()] = source, epoch
        return values if then is None else then(values)

    @property
    def has_rows(self) -> bool:
        """Whether each row of it is a run of bytes."""
        whole_groups = self.store is None or self.store.codec.dtype is not None or self.host.shape[-1] % GROUP == 0
        return self.host.dim() == 2 and self.host.is_contiguous() and whole_groups

    def upload_rows(self, rows: Tensor) -> Tensor:
        """Some of its rows, on the device."""
        self.await_update()
        link, count = self.weights.link, len(self.host)
        table = self._data.view(torch.uint8).view(count, -1)
        pages.touch(table)

        def gather(buffer: Tensor) -> None:
            staged = buffer.view(len(rows), -1)
            self.weights.workers.run([lambda: torch.index_select(table, 0, rows, out=staged)], 2 * staged.nbytes)

        data = link.upload_made(len(rows) * table.shape[1], gather).view(len(rows), -1)
        return self._as_rows(data)

    def rows_from(self, travelled: Tensor, indices: Tensor) -> Tensor:
        """The same, from its bytes on the device."""
        return self._as_rows(travelled.view(torch.uint8).view(len(self.host), -1).index_select(0, indices))

    def _as_rows(self, data: Tensor) -> Tensor:
        if self.store is None:
            return data.view(self.host.dtype)
        like = torch.empty(len(data), self.host.shape[1], dtype=self.host.dtype, device="meta")
        return _unpacked(Store(data.view(-1), self.store.codec, like.numel()), like, like.dtype)

    def values(self, dtype: torch.dtype) -> Tensor:
        """A copy, on the host. Its update must have ended."""
        return self.host.to(dtype, copy=True) if self.store is None else _unpacked(self.store, self.host, dtype)

    def join(self, block: object, resident: bool) -> None:
        self.block, self.resident = self.block or block, self.resident or resident

    def set_resident(self, resident: bool) -> None:
        self.resident = resident
        if not resident:
            self.leave_device()

    def leave_device(self) -> None:
        """A resident weight comes back at its next use."""
        for source in self._sources.values():
            source.leave_device()

    # Lending the mirror

    def lend_mirror(self, dtype: torch.dtype) -> Tensor | None:
        """Give the mirror up to a download of that dtype, if it can take one. See Note [Landing in the mirror]."""
        if self.mirror is None or self.mirror.dtype is not dtype:
            return None
        if self._last_upload is not None:  # Downloads follow compute.
            order_after(current_stream(), self._last_upload)
        self.mirror_state = Mirror.STALE
        return self.mirror

    def use_shared_mirror(self, memory: Tensor | None) -> None:
        self.shared_mirror, self.mirror, self.mirror_state = memory, None, Mirror.NONE

    def lend_shared_mirror(self) -> None:
        if self.shared_mirror is not None:
            self.mirror, self.mirror_state = None, Mirror.LENT

    def take_back_shared_mirror(self, is_rebuilt: bool) -> None:
        if self.shared_mirror is not None:
            self.mirror, self.mirror_state = (self.shared_mirror, Mirror.CURRENT) if is_rebuilt else (None, Mirror.NONE)

    # Writes

    def await_update(self) -> None:
        """Call before the host tensor or the mirror is read or written. See Note [Hidden update]."""
        self.weights.lane.await_memory(self.memory)

    @property
    def has_running_update(self) -> bool:
        return (job := self.weights.lane.job_on(self.memory)) is not None and not job.is_done

    def await_uploads(self) -> None:
        if self._last_upload is not None:
            self.weights.link.await_upload(self._last_upload)
            self._last_upload = None

    def before_write(self) -> None:
        """Call before the host tensor changes in place."""
        for weight in self.sharing:
            weight._invalidate(rebinding=False)

    def note_write_elsewhere(self) -> None:
        """Another thread has written to it, while the training thread may have been making a copy."""
        for weight in self.sharing:
            weight._was_written_elsewhere = True

    def begin_update(self) -> None:
        """For an update that starts during the backward. :meth:`after_update` or :meth:`cancel_update` must follow."""
        self.is_being_updated = True

    def cancel_update(self) -> None:
        self.is_being_updated = False

    def after_update(self, mirror_written: bool) -> None:
        """Call once a host kernel has written the tensor, or is sure to. Autograd does not see that."""
        with as_host():
            increment_version(parameter := self.parameter)
            self._stamp = version_of(parameter), *self._stamp[1:]
        self.is_being_updated = False
        if not mirror_written:
            self._outdate_mirror()
        elif self.mirror_state is not Mirror.LENT:
            self.mirror, self.mirror_state = self.shared_mirror if self.mirror is None else self.mirror, Mirror.CURRENT
            if self.gradient.place is Place.MIRROR:
                self.gradient.lose()

    def refresh(self) -> None:
        """Notice ``parameter.data = new``, and writes that were made behind the engine's back."""
        if (parameter := self._parameter()) is None:
            return
        with as_host():
            stamp = _stamp(parameter)
        if stamp == self._stamp and not self._was_written_elsewhere:
            return
        self._was_written_elsewhere = False
        rebinding = stamp[1:] != self._stamp[1:]
        self._invalidate(rebinding)
        self._stamp = stamp
        if rebinding:
            is_reshaped = stamp[2:] != (self.host.dtype, self.host.shape, self.host.stride())
            if is_reshaped:
                self.gradient.change_layout()
                self._sources = {}
            self.sharing.remove(self)
            self._bind()
            if is_reshaped or self.shared_mirror is not None or self.store is not None:
                self.use_shared_mirror(None)

    def _invalidate(self, rebinding: bool) -> None:
        self.await_update()
        for source in list(self._sources.values()):
            source.invalidate(rebinding)
        self.await_uploads()
        self._outdate_mirror()
        self.epoch += 1

    def _outdate_mirror(self) -> None:
        if self.mirror_state is Mirror.CURRENT:
            self.mirror_state = Mirror.STALE

    # The end of a run

    def close(self) -> None:
        """Drop every cache. A graph that outlives the run can still fetch from the host tensor."""
        for source in self._sources.values():
            source.forget()
        self.use_shared_mirror(None)
        self.resident, self.block = False, None

    def leave_arena(self) -> None:
        """Move back to private memory, where a forked process's writes stay its own."""
        self.refresh()
        if self.store is not None and self.store.recipe is not None:  # The run was refused before it moved in.
            return
        storage = self._data.untyped_storage()
        if storage in pages.on_disk or storage in pages.shared or not self.weights.link.memory.owns(self._data):
            return  # A copy of the first two kinds might not fit.
        with as_host(), torch.inference_mode(False):
            if self.store is not None:
                self.store.data = self.store.data.clone()
            else:
                self.parameter.data = self.host.clone()
                self.sharing.remove(self)
                self._bind()


class Source:
    """A weight in one dtype. However many ask for it, one copy is on the device, for as long as someone holds it."""

    is_quantized = False

    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        self.weight, self.dtype = weight, dtype
        self.name: object = dtype
        self.nbytes = weight.host.numel() * dtype.itemsize
        self.is_mirror = dtype is not weight.host.dtype
        self._upload: weakref.ref[Upload] | None = None
        self._resident: Upload | None = None
        self._lodged: Upload | None = None
        """It is never claimed, so it stays as it travelled."""
        self.is_guest = False
        """See Note [Guests]."""
        self._newest: dict[bool, weakref.ref[Reading]] = {}
        """Of the weight's present value, by whether they follow writes."""
        self._readings: list[weakref.ref[Reading]] = []

    @property
    def has_readings(self) -> bool:
        return any(map(operator.call, self._readings))

    @property
    def travelling_bytes(self) -> int:
        return self.nbytes if self.weight.store is None else self.weight.store.data.numel()

    @property
    def lodging_bytes(self) -> int:
        """As a guest."""
        return self.travelling_bytes

    def travelling(self) -> Tensor:
        """A meta tensor with the layout in which it goes up."""
        if (store := self.weight.store) is not None and self.is_packed:
            return blank_like(store.data)
        return torch.empty_like(self.weight.host, dtype=self.dtype, device="meta")

    @property
    def _may_reside(self) -> bool:
        """The plan has no room for a second form, such as a validation's."""
        return self.is_quantized is self.weight.has_quantized_source

    @property
    def load(self) -> int:
        """The bytes that holding it adds to the device's."""
        return self.nbytes if self._resident is None and self._lodged is None else 0

    @property
    def is_packed(self) -> bool:
        return self.weight.store is not None and self.weight.store.codec.dtype is not self.dtype

    @property
    def is_lodged(self) -> bool:
        return self._lodged is not None

    def on_device(self) -> Upload | None:
        """Call :meth:`Weight.refresh` before a forward uses what this or :meth:`fetch` gave."""
        return still_on_device(self._upload)

    def fetch(self, batch: Batch | None) -> Upload:
        if (upload := still_on_device(self._upload, batch)) is None:
            lodged = self._lodged and still_on_device(weakref.ref(self._lodged), batch)
            upload = self._to_lodge(lodged) if lodged else self.upload(batch)
            self._upload = weakref.ref(upload)
            self._lodged = self._to_lodge(upload) if self.is_guest else None
        elif self.is_guest and self._lodged is None and not self.is_packed:
            self._lodged = self._to_lodge(upload)
        if not self.weight.weights.has_guests:
            self._resident = upload if self.weight.resident and self._may_reside else None
        return upload

    def upload(
        self, batch: Batch | None, then: Callable[[Tensor], Tensor] | None = None, own: Tensor | None = None
    ) -> Upload:
        """``then`` turns the values into what is claimed. A source may have its ``own`` bytes on the host."""
        (weight := self.weight).await_update()
        if weight.is_being_updated:
            raise RuntimeError(
                f"The backward needs {weight.name!r} again, but `gradients: fold` has updated it. A checkpointed "
                "function reads it without a gradient, or shares it with a reentrant one. Set gradients='keep'."
            )
        store, dtype, unpack = weight.store, self.dtype, then
        if own is not None:
            host = own
        elif store is None:
            host = weight._current_mirror(dtype) if self.is_mirror else weight.host
        elif store.codec.dtype is dtype:
            host = store.data.view(dtype).as_strided(weight.host.shape, weight.host.stride())
        else:
            host, unpack = store.data, functools.partial(weight._unpack, store.codec, self, weight.epoch, then)
        upload = weight.weights.link.upload(host, batch, store is None and own is None, unpack)
        if unpack is None:
            weight.weights.copies[upload.tensor.untyped_storage()] = self, weight.epoch
        weight._last_upload = upload.batch.event if upload.batch else None
        return upload

    def upload_snapshot(self, snapshot: Tensor, batch: Batch | None) -> Upload:
        return self.weight.weights.link.upload(snapshot, batch)

    def _to_lodge(self, upload: Upload) -> Upload:
        return upload.twin()

    def stop_lodging(self, may_stay: bool = False) -> None:
        """It ``may_stay`` if it is resident for training."""
        if may_stay and self._lodged is not None and self.weight.resident and self._may_reside and not self.is_packed:
            self._resident, self._upload = self._lodged, weakref.ref(self._lodged)
        self._lodged, self.is_guest = None, False

    def look_up(self, indices: Tensor) -> Tensor | None:
        """Rows of a guest, with no need to unpack the others."""
        self.fetch(None)
        if self._lodged is None:
            return None
        return self.weight.rows_from(self._lodged.arrived(), indices.reshape(-1)).view(*indices.shape, -1)

    def can_prefetch(self) -> bool:
        """Not once its weight has another layout, or while an update that can be undone is under way."""
        return not self.weight.is_being_updated and self.weight._sources.get(self.name) is self

    def leave_device(self) -> None:
        self._resident = None

    def reading(self, follows_writes: bool = False) -> "Reading":
        reference = self._newest.get(follows_writes)
        if reference is None or (reading := reference()) is None:
            self._newest[follows_writes] = reference = weakref.ref(reading := Reading(self, follows_writes))
            self._readings = [*filter(operator.call, self._readings), reference]
        return reading

    def invalidate(self, rebinding: bool) -> None:
        for reference in self._readings.copy():
            if (reading := reference()) is not None and (rebinding or not reading.follows_writes):
                reading.snapshot = self.weight.values(self.dtype)
                self._readings.remove(reference)
        self._newest, self._upload, self._resident, self._lodged = {}, None, None, None

    def forget(self) -> None:
        self._upload = self._resident = self._lodged = None


class Reading:
    """A weight's value as a forward saw it, for the backward to fetch again.

    If the weight is written first, the old value is copied aside, just as plain autograd would still hold whatever it
    had computed from it. A reading that ``follows_writes`` stands for the parameter itself, saved by autograd: that
    sees a write through ``.data``, and refuses any other.
    """

    is_weight = True

    def __init__(self, source: Source, follows_writes: bool) -> None:
        self.source, self.follows_writes = source, follows_writes
        self.snapshot: Tensor | None = None
        self._version = source.weight.version() if follows_writes else 0
        self._upload: weakref.ref[Upload] | None = None

    @property
    def nbytes(self) -> int:
        return self.source.load if self.snapshot is None else self.source.nbytes

    @property
    def key(self) -> object:
        return self.source if self.snapshot is None else self

    def fetch(self, batch: Batch | None) -> Upload:
        if self.follows_writes:
            self.source.weight.refresh()
        if self.snapshot is None:
            return self.source.fetch(batch)
        upload = still_on_device(self._upload, batch) or self.source.upload_snapshot(self.snapshot, batch)
        self._upload = weakref.ref(upload)
        return upload

    def check_unchanged(self) -> None:
        if self.follows_writes and (weight := self.source.weight).version() != self._version:
            raise modified_in_place(f"the parameter {weight.name!r}")


class Weights:
    """All the weights of one run, and how to find one from a tensor. The runtime owns it.

    It is empty where host and device are one memory, and never has a parameter that must live on the device.
    """

    def __init__(self, link: Link) -> None:
        self.link, self.workers, self.lane, self.policy = link, link.workers, link.workers.lane, GradientPolicy(link)
        self.memory, self.window, self.streams = link.memory, link.window, link.streams
        self.copies: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Source, int]] = weakref.WeakKeyDictionary()
        """Each copy on the device, with the epoch of its weight when it was made."""
        self.has_guests = False
        """No weight becomes resident for training meanwhile. See Note [Guests]."""
        self._used: set[int] = set()
        self._addresses: list[tuple[int, int, weakref.ref[Weight]]] | None = None
        """Where each weight's memory starts and ends, in order. Made when it is first needed."""
        self._by_id: dict[int, tuple[Weight, weakref.finalize]] = {}
        self._by_memory: weakref.WeakKeyDictionary[object, list[Weight]] = weakref.WeakKeyDictionary()

    def __iter__(self) -> Iterator[Weight]:
        return (weight for weight, _ in list(self._by_id.values()) if weight._parameter() is not None)

    def adopt(self, parameter: nn.Parameter, name: str, moves: bool = True) -> Weight:
        """Move a parameter's data into an arena. The ``Parameter`` object stays the same.

        Unless it ``moves``, it stays where it is for now, which may be a mapped file that would not fit the RAM.
        """
        with as_host(), torch.inference_mode(False):
            gradient, parameter.grad = parameter.grad, None
            if isinstance(parameter, Packed):
                parameter.data = parameter.data.cpu()
            if moves or not parameter.is_cpu:
                self.move(parameter)
            if gradient is not None and gradient.shape == parameter.shape:  # Resizing leaves the old one behind.
                parameter.grad = gradient.cpu()
        weight = Weight(parameter, name, self)
        self._by_id[id(parameter)] = weight, weakref.finalize(parameter, self._forget, id(parameter))
        return weight

    def move(self, parameter: Tensor) -> None:
        """Into an arena. Call as host."""
        memory = self.link.memory
        with torch.inference_mode(False):
            if isinstance(parameter, Packed):
                data = parameter.store.readable().data
                parameter.store.data = pages.copy_and_release(memory.bytes(data.numel(), Purpose.WEIGHTS), data)
            else:
                arena = memory.empty_like(parameter, parameter.dtype, Purpose.WEIGHTS)
                parameter.data = pages.copy_and_release(arena, parameter.data)

    def of(self, parameter: Tensor) -> Weight | None:
        entry = self._by_id.get(id(parameter))
        return entry[0] if entry else None

    def _forget(self, key: int) -> None:
        weight = self._by_id.pop(key)[0]
        weight.close()
        weight.sharing.remove(weight)

    def enter(self, weight: Weight) -> list[Weight]:
        """List a weight under its memory, and return all that are there."""
        self._addresses = None
        (sharing := self._by_memory.setdefault(weight.memory, [])).append(weight)
        return sharing

    def behind(self, host: Tensor) -> Weight | None:
        """The weight whose memory a host tensor views."""
        if host.layout is not torch.strided:
            return None
        return next(iter(self._by_memory.get(memory_of(host), ())), None)

    def at_address_of(self, host: Tensor) -> Weight | None:
        """As :meth:`behind`, for a tensor that was made from a pointer, and so has a storage of its own."""
        if self._addresses is None:
            plain = [weight for weight in self if weight.store is None]
            spans = [(w.host.data_ptr(), w.host.data_ptr() + w.host.nbytes, weakref.ref(w)) for w in plain]
            self._addresses = sorted(spans, key=operator.itemgetter(0))
        index = bisect.bisect(self._addresses, address := host.data_ptr(), key=operator.itemgetter(0)) - 1
        return self._addresses[index][2]() if index >= 0 and address < self._addresses[index][1] else None

    def begin_turns(self) -> None:
        self._used.clear()

    def take_turn(self, weight: Weight) -> None:
        if id(weight) not in self._used:
            weight.turn = len(self._used)
            self._used.add(id(weight))

    def await_tensor(self, tensor: Tensor) -> None:
        if weight := self.of(tensor):
            weight.await_update()
            return
        with as_host():
            if tensor.layout is torch.strided and tensor.is_cpu and has_storage(tensor):
                for memory in (memory_of(tensor), data_of(tensor).untyped_storage()):  # See Note [Rounded means].
                    self.lane.await_memory(memory)

    def source_of(self, tensor: Tensor, storage: torch.UntypedStorage) -> Source | None:
        """What a device tensor is a view of, if that is a copy which still equals its weight."""
        source, epoch = self.copies.get(storage, (None, 0))
        if source is None or source.weight.epoch != epoch or version_of(tensor):
            return None
        return source if tensor.dtype is source.dtype or source.is_quantized else None

    def bytes_on_device(self) -> int:
        """Of those that are resident, or guests."""
        weights = [weight for weight, _ in list(self._by_id.values()) if weight.resident or self.has_guests]
        staying = [source for weight in weights for source in weight._sources.values() if not source.load]
        return sum([source.lodging_bytes if source._lodged else source.nbytes for source in staying])

    def staleness(self, tensor: Tensor) -> Callable[[], bool] | None:
        """For a weight's copy: whether autograd, had it saved the weight itself, would by then see other values."""
        source = self.source_of(tensor, tensor.untyped_storage()) if has_storage(tensor) else None
        if source is None:
            return None
        weight, epoch = source.weight, source.weight.epoch
        return lambda: not source.is_mirror and weight.epoch != epoch

    def close(self) -> None:
        entries = [(weight, finalizer.detach()) for weight, finalizer in list(self._by_id.values())]
        self._by_id.clear()
        self.policy.parcels.drop()
        for weight, _ in entries:
            weight.close()
        for weight, alive in entries:
            if alive:
                weight.leave_arena()
        self._by_memory.clear()


def _unpacked(store: Store, like: Tensor, dtype: torch.dtype) -> Tensor:
    # By way of the weight's own dtype, where that rounds.
    values = store.read(dtype if like.dtype is torch.float32 else like.dtype).to(dtype)
    return values.as_strided(like.shape, like.stride()).data


def _stamp(parameter: Tensor) -> tuple[int, object, torch.dtype, torch.Size, tuple[int, ...]]:
    memory = parameter.store if isinstance(parameter, Packed) else parameter.data_ptr()
    return version_of(parameter), memory, parameter.dtype, parameter.shape, parameter.stride()
