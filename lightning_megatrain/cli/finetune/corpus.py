"""The tokens of a run, in files: first as they come, and then packed into rows of one length."""

import array
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from .encoding import Encoder
from .records import Chat, Text

_OPEN_ROWS = 32
"""Conversations go into the first of these that has room."""
_FEWEST_ROWS, _SHORTEST = 8, 16
_MOST_HELD_OUT = 2**18
"""Tokens."""


class Tokens:
    """In a file that has no name."""

    def __init__(self, records: Iterable[Text | Chat], encoder: Encoder, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.count = self.longest_chat = self.highest = 0
        for record in records:
            tokens, is_chat = encoder.encode(record), isinstance(record, Chat)
            self._file.write(array.array("i", [len(tokens), is_chat]).tobytes() + tokens.tobytes())
            self.count, self.longest_chat = self.count + len(tokens), max(self.longest_chat, len(tokens) * is_chat)
            self.highest = max(self.highest, int(np.maximum(tokens, ~tokens).max(initial=0)))

    def __iter__(self) -> Iterator[tuple[np.ndarray, bool]]:
        self._file.seek(0)
        while header := self._file.read(8):
            count, is_chat = array.array("i", header)
            yield np.frombuffer(self._file.read(4 * count), np.int32), bool(is_chat)

    def fitting_length(self, usual: int, longest: int | None) -> int:
        """Shorter than usual for very little data, and longer if that keeps conversations whole."""
        length = max(min(usual, self.count // _FEWEST_ROWS), min(self.longest_chat, max(usual, 2048)), _SHORTEST)
        return min(length, longest or length)

    def close(self) -> None:
        self._file.close()


def _packed(tokens: Tokens, length: int) -> Iterator[np.ndarray]:
    """Text runs on from one row into the next. A conversation is cut only if it is longer than a row."""
    running = np.empty(0, np.int32)
    rows: list[np.ndarray] = []
    for each, is_chat in tokens:
        if not is_chat:
            running = np.concatenate([running, each])
            whole = len(running) - len(running) % length
            yield from running[:whole].reshape(-1, length)
            running = running[whole:]
            continue
        for start in range(0, len(each), length):
            part = each[start : start + length]
            if (at := next((i for i, row in enumerate(rows) if len(row) + len(part) <= length), None)) is not None:
                rows[at] = np.concatenate([rows[at], part])
            else:
                rows.append(part)
                if len(rows) > _OPEN_ROWS:
                    yield rows.pop(max(range(len(rows)), key=lambda i: len(rows[i])))
    yield from (running, *rows)


class Rows:
    """Each rank reads the same rows in the same order, whatever has happened before."""

    def __init__(self, tokens: Tokens, length: int, padding: int, held_out: float, seed: int, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.length, self._seed, count, targets = length, seed % 2**32, 0, 0
        for row in _packed(tokens, length):
            if found := int((row[1:] >= 0).sum()):
                self._file.write(np.pad(row, (0, length - len(row)), constant_values=~padding).tobytes())
                count, targets = count + 1, targets + found
        if not count:
            raise ValueError("The data has nothing to predict in sequences of this --length. Give more, or raise that.")
        self.targets_per_row = targets / count
        kept = min(max(min(round(count * held_out), _MOST_HELD_OUT // length), 1), count - 1) if held_out else 0
        order = np.random.RandomState(self._seed).permutation(count)  # Its stream is the same in every NumPy.
        self.held_out, self._training = order[:kept], order[kept:]
        self._epoch, self._order = 0, self._training

    def __len__(self) -> int:
        return len(self._training)

    def training_rows(self, first: int, count: int) -> np.ndarray:
        """Positions go on past the end, into epochs that each have an order of their own."""
        indices = []
        for position in range(first, first + count):
            epoch, place = divmod(position, len(self))
            if epoch != self._epoch:
                shuffled = np.random.RandomState([self._seed, epoch % 2**32]).permutation(self._training)
                self._epoch, self._order = epoch, shuffled if epoch else self._training
            indices.append(self._order[place])
        return self.read(indices)

    def read(self, indices: Iterable[int]) -> np.ndarray:
        rows = []
        for index in indices:
            self._file.seek(4 * self.length * int(index))
            rows.append(np.frombuffer(self._file.read(4 * self.length), np.int32))
        return np.array(rows, np.int64).reshape(-1, self.length)

    def close(self) -> None:
        self._file.close()
