"""Opens a text file as people save them, and reads it a bounded piece at a time."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

PIECE = 2**16
"""Characters."""
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_UNDECODED = "megatrain-undecoded"
codecs.register_error(_UNDECODED, lambda error: ("\udc00", error.end))


class BadLine(ValueError):
    def __init__(self, path: Path, line: int, cause: str) -> None:
        super().__init__(f"{str(path)!r}, line {line}: {cause}")


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
    for mark, name in _MARKS:
        if start.startswith(mark):
            return name
    # Without a mark, UTF-16 shows by the zero halves of its spaces, line ends and Latin letters.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(8 * min(even, odd), len(start) // 64):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def pieces_of(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number, ending in ``\\n`` whatever the file has. A long one comes in several pieces."""
    number, starts_line = 1, True
    with path.open(encoding=_encoding(path), errors=_UNDECODED) as file:
        while piece := file.readline(PIECE):
            if "\0" in piece or not is_text(piece):
                raise BadLine(path, number, "this is not UTF-8 or UTF-16 text. Unpack the file, or save it as UTF-8.")
            yield number, piece.removeprefix("\ufeff") if starts_line else piece  # Joined files keep their marks.
            starts_line = piece.endswith("\n")
            number += starts_line


def is_text(value: object) -> bool:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return isinstance(value, str) and (value.isascii() or not _SURROGATE.search(value))
