"""What a backward reads apart from streamed weights: copies of device tensors, and parameters that stay in place."""

import contextlib
import functools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.layout import extent
from ..memory.link import Batch, Download, Link, Upload, still_on_device
from ..memory.system import available_host_bytes
from ..tensors.packed import Packed
from ..tensors.views import View
from ..torch_internals import as_host, holders, off_tape, version_of
from ..units import format_size

_WORTH_MOVING = 1024
_ALIGNMENT = 64
"""In elements. Kernels are chosen by alignment, so a copy keeps it."""


class Stash:
    """A private copy of a run of device memory. Being a copy, it is safe from whatever is written to the original."""

    is_weight = False

    def __init__(self, tensor: Tensor, start: int, stop: int, link: Link | None, is_lent: bool = False) -> None:
        """Without a ``link`` it stays where it is. One that ``is_lent`` is no copy yet: see :meth:`make_private`."""
        self.dtype, self.start, self.stop, self._link = tensor.dtype, start, stop, link
        with off_tape():
            run = tensor.detach().as_strided((stop - start,), (1,), start).data
        self._kept: Tensor | None = run if is_lent else run.clone()
        self.nbytes = self._kept.nbytes
        self.will_move = link is not None and link.streams and self.nbytes > _WORTH_MOVING
        self._host: tuple[Tensor, Download] | None = None
        self._leaving: weakref.ref[Tensor] | None = None
        self._upload: weakref.ref[Upload] | None = None

    @property
    def key(self) -> object:
        return self

    def make_private(self) -> None:
        """Copy what was lent, unless no other tensor has that memory any more."""
        if self._kept is not None and holders(self._kept) > 1:
            self._kept = self._kept.clone()

    def stay(self) -> None:
        """For lack of RAM."""
        assert self._link is not None and self._kept is not None
        with off_tape(), contextlib.suppress(torch.OutOfMemoryError):
            self._kept = self._link.set_apart(self._kept)

    def offload(self, make_room: Callable[[int], None]) -> None:
        """``make_room`` is told if the host needs a new buffer for it."""
        if self.will_move:
            assert self._link is not None and self._kept is not None
            with off_tape():
                host = self._link.pool.take(self.nbytes, functools.partial(_checked, make_room)).view(self.dtype)
                self._host = host, self._link.download(self._kept, host)
            self._leaving, self._kept, self.will_move = weakref.ref(self._kept), None, False

    def fetch(self, batch: Batch | None) -> Upload:
        if upload := still_on_device(self._upload, batch):
            return upload
        # Once the link has let go of the copy, compute has waited for its download, and uploads wait for compute.
        if (tensor := self._leaving() if self._leaving else self._kept) is not None:
            upload = Upload(tensor)
        else:
            assert self._link is not None and self._host is not None
            host, download = self._host
            if download.delivery is not None:
                download.wait()
            upload = self._link.upload(host, batch)
        self._upload = weakref.ref(upload)
        return upload


def _checked(make_room: Callable[[int], None], size: int) -> None:
    """The system would end the process instead."""
    make_room(size)
    if size > available_host_bytes():
        raise MemoryError(
            f"The RAM has no room for {format_size(size)} more of the activations that wait there for the backward. "
            "Use shorter sequences or a smaller batch (with accumulate_grad_batches), or free some RAM."
        )


class Stashes:
    """The stashes of one frame, so that each run of memory is copied once."""

    def __init__(self, link: Link | None) -> None:
        self._link = link
        self._of: weakref.WeakKeyDictionary[torch.UntypedStorage, list[Stash]] = weakref.WeakKeyDictionary()

    def view(self, tensor: Tensor, storage: torch.UntypedStorage) -> View:
        start = int(tensor.storage_offset()) if tensor.numel() else 0
        stop = start + extent(tensor)
        stashes = self._of.setdefault(storage, [])
        for stash in stashes:
            if stash.dtype is tensor.dtype and stash.start <= start and stop <= stash.stop:
                break
        else:
            stashes.append(stash := Stash(tensor, start - start % _ALIGNMENT, stop, self._link))
        return View(stash, tensor, stash.start)

    def has(self, storage: torch.UntypedStorage) -> bool:
        return storage in self._of

    def lend(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> Stash:
        with off_tape():
            whole = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
        self._of[storage] = [stash := Stash(whole, 0, len(whole), self._link, is_lent=True)]
        return stash

    def forget(self, storage: torch.UntypedStorage) -> None:
        """The storage is about to be written, so the next reader needs a new copy."""
        for stash in self._of.pop(storage, ()):
            with off_tape():
                stash.make_private()

    def clear(self) -> None:
        self._of.clear()

    def inherit(self, earlier: "Stashes", storage: torch.UntypedStorage) -> None:
        if storage in earlier._of:
            self._of[storage] = earlier._of[storage]


_ROW = 1021
"""Words. A prime, so that no row of a weight lines up with these."""


class Borrowed:
    """A parameter that a replay reads in place, where host and device are one memory and a copy would double it."""

    is_weight = True

    def __init__(self, parameter: Tensor) -> None:
        self._tensor, self._version, self.nbytes = parameter, version_of(parameter), parameter.nbytes
        self._checksum = _checksum(parameter)

    @property
    def key(self) -> object:
        return self

    def fetch(self, batch: Batch | None) -> Upload:
        if version_of(self._tensor) != self._version or not torch.equal(_checksum(self._tensor), self._checksum):
            raise _modified(self._tensor.shape)
        return Upload(self._tensor.detach())


class BorrowedPacked:
    """As :class:`Borrowed`, for a packed parameter, which each replay unpacks again."""

    is_weight = True

    def __init__(self, tensor: Packed) -> None:
        self._store, self._dtype, self._shape = tensor.store, tensor.dtype, tensor.shape
        self._writes, self.nbytes = self._store.writes, self._store.count * tensor.itemsize

    @property
    def key(self) -> object:
        return self

    def fetch(self, batch: Batch | None) -> Upload:
        if self._store.writes != self._writes:
            raise _modified(self._shape)
        return Upload(self._store.read(self._dtype))


def _checksum(parameter: Tensor) -> Tensor:
    """Of every byte, because a write through ``.data`` leaves the version alone.

    The bytes are summed as a table of words, by row and by column, so values that only change places show too.
    """
    with as_host(), off_tape():
        memory = torch.empty(0, dtype=torch.uint8, device=parameter.device).set_(parameter.untyped_storage())
        whole = len(memory) - len(memory) % (8 * _ROW)
        table = memory[:whole].view(torch.int64).view(-1, _ROW)
        return torch.cat([table.sum(0).view(torch.uint8), table.sum(1).view(torch.uint8), memory[whole:]])


def _modified(shape: torch.Size) -> RuntimeError:
    return RuntimeError(
        f"A parameter of shape {list(shape)} was modified by an inplace operation between a forward and its backward, "
        "so that forward cannot be recomputed. Set activations='keep'."
    )
