"""Shows a run's progress: as a bar on a terminal, and otherwise as a line now and then."""

import time
from collections import deque

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from ...memory.sizes import format_seconds

_REMEMBERED = 20
"""Steps, over which the speed is taken."""
_LINE_EVERY = 10.0
"""Seconds."""


class Display:
    def __init__(self, screen: Console, steps: int, tokens_per_step: int) -> None:
        self._screen, self._steps, self._tokens = screen, steps, tokens_per_step
        self._durations: deque[float] = deque(maxlen=_REMEMBERED)
        self._printed, self._has_warmed_up = -_LINE_EVERY, False
        columns = BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=screen, disable=not screen.is_terminal)
        self._task = self._bar.add_task("starting", total=steps)

    def say(self, line: str) -> None:
        self._screen.print(line)

    def stepped(self, step: int, loss: float, seconds: float) -> None:
        if len(self._durations) == 1 and not self._has_warmed_up:  # The first step compiles and measures.
            self._durations.clear()
            self._has_warmed_up = True
        self._durations.append(seconds)
        each = sum(self._durations) / len(self._durations)
        line = (
            f"loss {loss:.3f}, {self._tokens / each:,.0f} tokens/s, {format_seconds(each * (self._steps - step))} left"
        )
        if self._screen.is_terminal:
            self._bar.start()
            self._bar.update(self._task, completed=step, description=line)
        elif step == self._steps or time.monotonic() - self._printed >= _LINE_EVERY:
            self._printed = time.monotonic()
            self.say(f"step {step}/{self._steps}: {line}")

    def close(self) -> None:
        if self._screen.is_terminal:
            self._bar.stop()
