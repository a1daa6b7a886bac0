"""A timeline of uploads, compute, downloads and the host's work, in the trace format that Perfetto opens.

Compute is drawn wherever the compute stream is not stalled by the engine, so it includes the time in which the device
waits for Python. Nothing is recorded, and no event is made, unless a :class:`Timeline` is open.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import cuda

UPLOAD, COMPUTE, DOWNLOAD, HOST = TRACKS = ("upload", "compute", "download", "host")
_NOTHING = contextlib.nullcontext()

now: Callable[[], float] = time.perf_counter
_open: "Timeline | None" = None


class Timeline:
    """Records from its making until :meth:`close`."""

    def __init__(self, device: torch.device) -> None:
        global _open
        self._device = None if cuda.shares_host_memory(device) else device
        self._marked: list[tuple[str, str, Any, Any]] = []
        self.on_host: list[tuple[str, float, float]] = []
        self._origin = self._mark()
        self._synchronize()
        self._start, _open = now(), self

    def _mark(self) -> Any:
        if self._device is None:
            return now()
        return torch.accelerator.current_stream().record_event(torch.Event(self._device, enable_timing=True))

    def _synchronize(self) -> None:
        if self._device is not None:
            torch.accelerator.synchronize(self._device)

    def _seconds(self, mark: Any) -> float:
        return mark - self._origin if self._device is None else self._origin.elapsed_time(mark) / 1e3

    @contextlib.contextmanager
    def marking(self, track: str, name: str) -> Iterator[None]:
        start = self._mark()
        yield
        self._marked.append((track, name, start, self._mark()))

    def close(self) -> dict[str, Any]:
        """Stop, and return what to write as JSON."""
        global _open
        _open, end = None, self._mark()
        self._synchronize()
        spans = [(track, name, self._seconds(a), self._seconds(b)) for track, name, a, b in self._marked]
        stalls = sorted((a, b) for track, _, a, b in spans if track == COMPUTE and b > a)
        edges = [0.0, *(edge for stall in stalls for edge in stall), self._seconds(end)]
        spans = [span for span in spans if span[0] != COMPUTE]
        spans += [(COMPUTE, COMPUTE, a, b) for a, b in zip(edges[::2], edges[1::2], strict=True)]
        spans += [(HOST, name, max(a - self._start, 0), b - self._start) for name, a, b in self.on_host]
        names = [dict(ph="M", name="thread_name", pid=0, tid=i, args={"name": t}) for i, t in enumerate(TRACKS)]
        events = [
            dict(ph="X", name=name, cat=track, pid=0, tid=TRACKS.index(track), ts=1e6 * a, dur=1e6 * (b - a))
            for track, name, a, b in spans
            if b > a
        ]
        return {"traceEvents": names + events}


def copying(track: str) -> contextlib.AbstractContextManager[None]:
    """Wraps a copy, on its stream."""
    return _NOTHING if _open is None else _open.marking(track, track)


def stalling() -> contextlib.AbstractContextManager[None]:
    """Wraps a wait of the compute stream, or of the thread that feeds it."""
    return _NOTHING if _open is None else _open.marking(COMPUTE, "stall")


def worked(name: str, start: float, end: float) -> None:
    if _open is not None:
        _open.on_host.append((name, start, end))
