"""What the commands print, and what they keep their libraries from printing."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

from rich.console import Console


class _Console(Console):
    """A run goes on when nobody reads any more, as when Ctrl-C has ended ``tee``, or a terminal has closed."""

    def print(self, *objects: Any, **options: Any) -> None:
        try:
            super().print(*objects, **options)
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.quiet = True
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def console(**options: Any) -> Console:
    """Names and paths are the user's text, so nothing in them is markup."""
    return _Console(highlight=False, markup=False, emoji=False, soft_wrap=True, **options)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Only megatrain's own warnings show, each as one line."""

    def show(message: Any, *_: Any, **__: Any) -> None:
        console(stderr=True).print(str(message))

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        warnings.filterwarnings("once", message="megatrain:")
        warnings.showwarning = show
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        yield
