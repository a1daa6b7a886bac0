"""Ordinary copies of packed tensors, for code that saves or changes them.

``torch.save`` and safetensors gather every tensor before they write one, and a model that was packed to fit the RAM
would not fit it unpacked. So a large copy lives in a temporary file, whose pages the system can drop.
"""

import contextlib
import os
import tempfile
import weakref

import torch
from torch import Tensor

from .codecs import PLAIN
from .store import Store
from .workers import pieces

_WORTH_A_FILE = 2**20

_latest: weakref.WeakKeyDictionary[Store, tuple[object, weakref.ref[torch.UntypedStorage]]] = (
    weakref.WeakKeyDictionary()
)


def exported(store: Store, dtype: torch.dtype) -> torch.UntypedStorage:
    """The store's values on the CPU, not to be written. Tied weights get one copy, for as long as someone holds it."""
    if store.codec.dtype is dtype and store.data.is_cpu:
        return store.data.untyped_storage()
    stamp, reference = _latest.get(store, (None, None))
    if stamp == (store.writes, dtype) and reference and (storage := reference()) is not None:
        return storage
    small = store.count * dtype.itemsize < _WORTH_A_FILE
    storage = (store.read(dtype).cpu() if small else _in_file(store, dtype)).untyped_storage()
    _latest[store] = (store.writes, dtype), weakref.ref(storage)
    return storage


def widen(store: Store, dtype: torch.dtype) -> None:
    """Unpack a store for good."""
    with torch.inference_mode(False):
        large = store.data.is_cpu and store.count * dtype.itemsize >= _WORTH_A_FILE
        values = _in_file(store, dtype) if large else store.read(dtype)
        store.data, store.codec = values.view(torch.uint8), PLAIN[dtype]


def _in_file(store: Store, dtype: torch.dtype) -> Tensor:
    descriptor, path = tempfile.mkstemp(prefix="megatrain-")
    values = None
    try:
        with open(descriptor, "wb") as file:
            for piece in pieces(store.count):
                file.write(store.part(piece).read(dtype).cpu().view(torch.uint8).numpy().data)
        values = torch.from_file(path, shared=True, size=store.count, dtype=dtype, device="cpu")
        return values
    except OSError as error:
        raise OSError(
            f"megatrain unpacks weights into {tempfile.gettempdir()!r}, and that failed: {error}. Set TMPDIR "
            "to a folder on a disk with room for the unpacked model."
        ) from error
    finally:
        _remove(path)
        if values is not None and os.path.exists(path):  # Windows keeps a file that is mapped.
            weakref.finalize(values.untyped_storage(), _remove, path)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)
