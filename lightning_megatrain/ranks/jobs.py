"""Lets every rank wait for a job on its owner's lane, as Note [Hidden update] has the owner do."""

import functools
from collections.abc import Callable, Iterable

from torch import Tensor

from .board import Board
from .roster import Entry
from .team import Team


class _Remote:
    def __init__(self, board: Board, entry: Entry) -> None:
        self.wait = functools.partial(board.await_mark, entry.index, entry.jobs, entry.owner)


class Jobs:
    def __init__(self, team: Team) -> None:
        self._board = team.board
        self._remote: dict[Entry, _Remote] = {}

    def announce(self, entry: Entry) -> Callable[[], None]:
        """On the owner. Returns what its lane must call after the job."""
        entry.jobs += 1
        return functools.partial(self._board.mark, entry.index, entry.jobs)

    def follow(self, entry: Entry, written: Iterable[Tensor]) -> None:
        """On the others. Call as host."""
        assert entry.weight is not None
        entry.jobs += 1
        self._remote[entry] = _Remote(self._board, entry)
        entry.weight.weights.occupy(self._remote[entry], [entry.parameter, *written])

    def finish(self) -> None:
        for remote in self._remote.values():
            remote.wait()
        self._remote.clear()
