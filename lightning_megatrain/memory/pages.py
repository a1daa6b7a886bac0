"""Keeps memory that is mapped from a file from piling up in RAM as it is read."""

import contextlib
import ctypes
import functools
import mmap
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from .layout import extent

T = TypeVar("T")

IS_EXACT = sys.platform == "linux"
"""Whether :func:`is_mapped` knows, or guesses."""
_PAGE_OUT = 21
"""Linux's ``MADV_PAGEOUT``. Unlike ``MADV_DONTNEED``, it never drops what was written to a private mapping."""

in_ram: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
"""The storages of arenas that have no file behind them."""
on_disk: weakref.WeakKeyDictionary[torch.UntypedStorage, Callable[[], None]] = weakref.WeakKeyDictionary()
"""Those of the disk tier, each with what notes a use of it."""
shared: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()
"""Those that other ranks have mapped too, each with its mapping."""
_known: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()
_FILE_MAPPING = re.compile(rb"^(\w+)-(\w+) \S+ \S+ \S+ \d+ +/(?!dev/)", re.MULTILINE)


def is_mapped(tensor: Tensor) -> bool:
    """Whether a file has its memory. Call as host."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or not torch._C._has_storage(tensor):
        return False
    storage = tensor.untyped_storage()
    if storage.resizable() or storage in in_ram or storage in on_disk:
        return storage in on_disk
    if storage not in _known:
        _known[storage] = _lies_in_a_file(storage.data_ptr())
    return _known[storage]


def _lies_in_a_file(address: int) -> bool:
    try:
        maps = Path("/proc/self/maps").read_bytes()
    except OSError:  # Without Linux it is a guess, which at worst costs a copy.
        return True
    return any(int(start, 16) <= address < int(stop, 16) for start, stop in _FILE_MAPPING.findall(maps))


def touch(*tensors: Tensor) -> None:
    """Call just before host code goes through these plain tensors."""
    for tensor in tensors if on_disk else ():
        if note := on_disk.get(tensor.untyped_storage()):
            note()


def touching(tensors: Sequence[Tensor], task: Callable[[], T]) -> Callable[[], T]:
    """The task, with a :func:`touch` before it. It may run on any thread. Call as host."""
    if not on_disk or not (notes := [note for t in tensors if (note := on_disk.get(t.untyped_storage()))]):
        return task

    def touch_and_run() -> T:
        for note in notes:
            note()
        return task()

    return touch_and_run


def done_with(tensor: Tensor) -> None:
    """Let a plain tensor's pages go, if a file has them. Its values stay as they are."""
    if is_mapped(tensor):
        page_out(tensor.data_ptr(), extent(tensor) * tensor.itemsize)


def copy_and_release(target: Tensor, source: Tensor) -> Tensor:
    touch(target)
    target.copy_(source)
    done_with(source)
    return target


def page_out(address: int, size: int) -> None:
    if (advise := _madvise()) is not None and size:
        start = address - address % mmap.PAGESIZE
        advise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _PAGE_OUT)


@functools.cache
def _madvise() -> Callable[..., int] | None:
    with contextlib.suppress(OSError, AttributeError):
        return ctypes.CDLL(None).madvise if sys.platform == "linux" else None
    return None
