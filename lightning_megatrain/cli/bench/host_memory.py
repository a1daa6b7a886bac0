"""How much host memory a contender takes."""

import gc
from collections.abc import Callable

from ...memory.system import peak_resident_bytes, proportional_bytes, resident_bytes, return_freed_memory


class PeakMemory:
    """The most host memory that the process has held, less what it held when this was made."""

    def __init__(self) -> None:
        gc.collect()
        return_freed_memory()
        self._baseline = resident_bytes()

    def sample(self) -> None:
        """The system keeps the peak."""

    def bytes(self) -> int:
        return peak_resident_bytes() - self._baseline


class ProportionalMemory:
    """This rank's part of what all hold. The system keeps no peak of that, so the ranks stop together to read it."""

    def __init__(self, meet: Callable[[], object]) -> None:
        self._meet = meet
        gc.collect()
        self._baseline = self._held = self._read()

    def sample(self) -> None:
        self._held = self._read()

    def bytes(self) -> int:
        return self._held - self._baseline

    def _read(self) -> int:
        return_freed_memory()
        self._meet()
        held = proportional_bytes()
        self._meet()  # A rank that went on would change the others' parts.
        return held
