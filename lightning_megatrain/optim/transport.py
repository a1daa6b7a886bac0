"""Carries state to the device and results back. Where host and device are one memory, everything stays in place."""

from collections.abc import Callable

from torch import Tensor

from ..engine.engine import Engine
from ..memory.link import Download, Upload
from ..memory.store import Store


class Transport:
    def __init__(self, engine: Engine) -> None:
        self._weights, self._window = engine.weights, engine.window
        self._downloads: list[Download] = []

    def fetch(self, tensor: Tensor) -> Upload:
        return Upload(tensor) if self._weights is None or not tensor.is_cpu else self._weights.link.upload(tensor)

    def put_back(self, tensor: Tensor, host: Tensor) -> None:
        """Return what :meth:`fetch` gave, after changing it."""
        if self._weights is not None:
            self._downloads.append(self._weights.link.download(tensor, host))

    def send(self, values: Tensor, consume: Callable[[Store], None], purpose: int) -> None:
        """Have ``consume`` called, maybe later and on another thread, with each part of a dense device tensor."""
        if self._weights is None:
            consume(Store.over(values))
        else:
            self._downloads.append(self._weights.link.send(self._weights.compressed(values, purpose), consume))

    def make_room(self) -> None:
        if self._weights is not None:
            self._weights.link.retire(keep=self._window)

    def finish(self) -> None:
        downloads, self._downloads = self._downloads, []
        for download in downloads:
            download.wait()
        if self._weights is not None:
            self._weights.link.retire()
