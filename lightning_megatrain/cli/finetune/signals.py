"""Turns the signals that would end a run into a request, which it follows once that loses nothing."""

import signal
import threading
from collections.abc import Callable
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")


class StopRequest:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self.is_made = say, False
        numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
        is_main = threading.current_thread() is threading.main_thread()
        self._before = {number: signal.getsignal(number) for number in numbers if is_main}
        self.listen()

    def listen(self) -> None:
        """Again, after something has put its own handler in. A hang-up that ``nohup`` ignores stays ignored."""
        for number, handler in self._before.items():
            if handler is not signal.SIG_IGN or number == signal.SIGINT:
                signal.signal(number, self._receive)

    def _receive(self, number: int, frame: Any) -> None:
        if self.is_made and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.is_made = True
        self._say("Stopping once this step has been saved. Press Ctrl-C again to stop at once.")

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
