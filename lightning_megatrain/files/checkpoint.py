"""``torch.save`` and ``torch.load`` for files that are as large as the RAM."""

import atexit
import contextlib
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from fsspec.core import url_to_fs

from ..memory import pages
from .atomic import local_path, replacing

_PIECE = 2**20
_LARGEST_WRITE = 2**26
"""A remote file buffers each write whole."""


class _Writer:
    """Lets go of each mapped tensor once it is written, and keeps a failure that torch would replace by its own."""

    def __init__(self, file: IO[bytes], mapped: Collection[int]) -> None:
        self._file, self._mapped, self.flush = file, mapped, file.flush
        self.failure: BaseException | None = None

    def write(self, data: Any) -> int:
        try:
            for start in range(0, len(data), _LARGEST_WRITE):
                self._file.write(data[start : start + _LARGEST_WRITE])
        except BaseException as error:
            self.failure = self.failure or error
            raise
        if len(data) and (address := np.frombuffer(data, np.uint8).ctypes.data) in self._mapped:
            pages.page_out(address, len(data))
        return len(data)


def save(checkpoint: Any, location: Any, mapped: Collection[int]) -> None:
    """``mapped`` has the addresses of the storages that lie in files."""
    with replacing(location) as file:
        writer = _Writer(file, mapped)
        try:
            torch.save(checkpoint, writer)  # type: ignore[arg-type]
        except RuntimeError:
            if writer.failure is None:
                raise
        if writer.failure is not None:
            raise writer.failure


def exists(location: Any) -> bool:
    system, name = url_to_fs(str(location))
    return system.exists(name)


def load(location: Any, **options: Any) -> Any:
    """Its tensors are mapped from the file, and take no RAM until they are read. ``options`` are ``torch.load``'s."""
    if str(location).lower().endswith(".safetensors"):
        raise RuntimeError(f"{str(location)!r} holds weights alone, and is no checkpoint. Give it to `load_weights`.")
    with _on_this_machine(location) as path:
        with path.open("rb") as file:
            is_old_format = file.read(2) == b"\x80\x02"
        if not is_old_format:
            _verify(path, location)
        return torch.load(path, mmap=not is_old_format, **options)


@contextlib.contextmanager
def _on_this_machine(location: Any) -> Iterator[Path]:
    if (path := local_path(location)) is not None:
        yield path
        return
    system, name = url_to_fs(str(location))
    descriptor, copy = tempfile.mkstemp(prefix="megatrain-")
    try:
        with open(descriptor, "wb") as target, system.open(name, "rb") as source:
            shutil.copyfileobj(source, target, _PIECE)
        yield Path(copy)
    finally:
        if not _removed(copy):  # The mapping outlives the name, but Windows keeps a file that is mapped.
            atexit.register(_removed, copy)


def _removed(path: str) -> bool:
    with contextlib.suppress(OSError):
        os.remove(path)
    return not os.path.exists(path)


def _verify(path: Path, location: Any) -> None:
    """Torch writes checksums, but reads none."""
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise zipfile.BadZipFile("it has been compressed, which torch.save never does")
                with archive.open(entry) as file:
                    while entry.CRC and file.read(_PIECE):  # Torch can be told to leave them out.
                        pass
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError) as error:
        raise RuntimeError(
            f"{str(location)!r} is cut short, corrupt or no checkpoint ({error or 'it ends early'}). Nothing has been "
            "loaded. Copy it again, or use an earlier one."
        ) from None
