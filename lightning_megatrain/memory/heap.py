"""Keeps freed memory from piling up in the heap, where a CPU computes."""

from .system import resident_bytes, return_freed_memory

SLACK = 2**26
"""Each trim makes the next block fault its memory in again, so it waits for this much growth."""


class Heap:
    """glibc cannot fit an aligned tensor into the hole that its twin left, so the heap would grow with every layer."""

    def __init__(self) -> None:
        self._level: int | None = None

    def check(self) -> None:
        """Call once for each block."""
        if self._level is None:
            self._level = resident_bytes()
        elif resident_bytes() > self._level + SLACK:
            return_freed_memory()
            self._level = None
