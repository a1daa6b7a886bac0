"""What the operating system says about host memory."""

import ctypes
import functools
import sys
from collections.abc import Callable

import psutil


def available_host_bytes() -> int:
    return psutil.virtual_memory().available


def return_freed_memory() -> None:
    """Hand freed heap back to the system. glibc would keep it, and a model that moved would then count twice."""
    if trim := _malloc_trim():
        trim(0)


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
