"""A weight's copy in 8 bits, on the device and on the host.

Note [Quantized copies]
The device quantizes a weight at its first use after an update, and sends the bytes down. Until the next update, those
are what goes up. So the host needs no kernel for it and makes no further pass over the weights, and a step's first
forward, which waits for the update anyway, is the only one that carries 16 bits.

The host's copies take one more byte for each parameter, so they give way. Without one the device quantizes at each
upload, to the same bytes. A weight that is packed into 8 bits or fewer travels as it is.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from ..matmul.quantized import Form
from ..memory.arena import Purpose
from ..memory.link import Batch, Download, Link, Upload
from ..torch_internals import off_tape
from .weight import Source, Weight


class HostCopies:
    """The RAM that quantized copies may take, and have taken. The governor owns it."""

    def __init__(self, link: Link) -> None:
        self._link, self.room = link, 0
        self._of: weakref.WeakKeyDictionary[Source, Tensor] = weakref.WeakKeyDictionary()

    @property
    def size(self) -> int:
        return sum(buffer.nbytes for buffer in self._of.values())

    def get(self, source: Source) -> Tensor | None:
        return self._of.get(source)

    def take(self, source: Source) -> Tensor | None:
        if source not in self._of and self.room:
            self.room, memory = max(self.room - source.nbytes, 0), self._link.memory
            self._of[source] = memory.carve(memory.new_arena(source.nbytes, Purpose.TRANSFERS), 0, source.nbytes)
        return self.get(source)

    def give_up(self) -> None:
        self._of.clear()
        self.room = 0


class QuantizedSource(Source):
    """Its tensor is bytes, as :meth:`~.Form.as_bytes` makes them. See Note [Quantized copies]."""

    is_quantized = True

    def __init__(self, wide: Source, form: Form, copies: HostCopies) -> None:
        super().__init__(wide.weight, wide.dtype)
        self.wide, self.form, self._copies, self._shape = wide, form, copies, wide.weight.host.shape
        self.name, self.nbytes, self.is_mirror = form, form.size(self._shape), True
        self._download: Download | None = None
        """Set while the host's copy has the weight's present value, or is about to."""

    @classmethod
    def of(cls, weight: Weight, form: Form, copies: HostCopies) -> "QuantizedSource":
        source = weight.source_named(
            form, lambda: cls(weight.source(None if form.is_grouped else form.dtype), form, copies)
        )
        assert isinstance(source, cls)
        return source

    @property
    def _host(self) -> Tensor | None:
        return self._download and self._copies.get(self)

    @property
    def is_packed(self) -> bool:
        return self.weight.store is not None and self.weight.store.codec.dtype is None

    @property
    def travelling_bytes(self) -> int:
        is_copied = self._copies.room or self._copies.get(self) is not None
        return self.nbytes if is_copied and not self.is_packed else self.wide.travelling_bytes

    @property
    def lodging_bytes(self) -> int:
        return self.wide.travelling_bytes if self.is_packed else self.nbytes

    def travelling(self) -> Tensor:
        return self.wide.travelling() if (host := self._host) is None else torch.empty_like(host, device="meta")

    @property
    def load(self) -> int:
        size = super().load
        return size and (size if self._host is not None else max(size, self.wide.travelling_bytes))

    def upload(self, batch: Batch | None, then: Any = None, own: Tensor | None = None) -> Upload:
        if (host := self._host) is None or self._download is None:
            return self.wide.upload(batch, functools.partial(self._quantize, self.weight.epoch))
        self.weight.weights.link.upload_after(self._download)
        return super().upload(batch, own=host)

    def _quantize(self, epoch: int, values: Tensor) -> Tensor:
        weight, link = self.weight, self.weight.weights.link
        data = self._as_bytes(values)
        weight.weights.copies[data.untyped_storage()] = self, epoch
        is_wanted = epoch == weight.epoch and self._host is None and not (self.is_packed or weight.resident)
        if is_wanted and (host := self._copies.take(self)) is not None:
            with off_tape():
                link.retire(keep=2 * link.window)
                self._download = link.download(data, host)
        return data

    def _as_bytes(self, values: Tensor) -> Tensor:
        with off_tape():
            return self.form.as_bytes(values)

    def upload_snapshot(self, snapshot: Tensor, batch: Batch | None) -> Upload:
        return self.weight.weights.link.upload(snapshot, batch, unpack=self._as_bytes)

    def _to_lodge(self, upload: Upload) -> Upload:
        return upload.twin() if self.is_packed else upload

    def invalidate(self, rebinding: bool) -> None:
        super().invalidate(rebinding)
        self._download = None
