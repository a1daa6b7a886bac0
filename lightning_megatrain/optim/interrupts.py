"""Makes Ctrl-C wait, so that the weights are always those of a whole step."""

import signal
import threading
from typing import Any


class DeferredInterrupt:
    def __init__(self) -> None:
        self._handler: Any = None
        self._received: tuple[Any, ...] | None = None

    def defer(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if self._handler is None and is_main and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, self._receive)

    def _receive(self, *arguments: Any) -> None:
        self._received = arguments

    def close(self) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if self._received is not None:
                self._handler(*self._received)
