"""Reads a data file as a stream of records. It needs neither torch nor a tokenizer, so a bad line is found at once."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .lines import PIECE, BadLine, is_text, pieces_of

_LARGEST_RECORD = 2**24
"""Characters."""
_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".docx", ".pdf")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_BLANK = re.compile(r"\s*")
_TOO_LARGE = f"a record has more than {_LARGEST_RECORD:,} characters. Split it."


@dataclass(frozen=True)
class Text:
    line: int
    text: str
    starts: bool = True
    ends: bool = True
    """A plain file is one document, which comes in pieces."""


@dataclass(frozen=True)
class Chat:
    line: int
    messages: list[dict[str, Any]]
    tools: Any = None


def check(path: Path) -> str:
    """Read all of it. Returns a digest of its records, so saving the file another way changes nothing."""
    digest, count = hashlib.blake2s(), 0
    for record in read(path):
        content = record.text if isinstance(record, Text) else [record.messages, record.tools]
        digest.update(json.dumps(content).encode())
        count += not isinstance(content, str) or bool(content.strip())
    if not count:
        raise ValueError(f"{str(path)!r} holds no text.")
    return digest.hexdigest()


def read(path: Path) -> Iterator[Text | Chat]:
    if not path.is_file():
        raise ValueError(f"--data {str(path)!r} {'is no ordinary file' if path.exists() else 'does not exist'}.")
    if path.suffix.lower() in _TABLES:
        raise ValueError(f"{str(path)!r} is no plain text. Export it as text, or as JSON Lines with a `text` field.")
    visible = (piece.strip() for _, piece in pieces_of(path) if piece.strip())
    first, *more = [*itertools.islice(visible, 2)] or [""]
    is_json = path.suffix.lower() in _JSON
    is_json |= bool(more) and all(line.startswith('{"') and line.endswith("}") for line in (first, *more))
    if not is_json and not re.match(r'\[?\s*\{.*"(text|messages)"\s*:', " ".join([first, *more])):
        return _plain(path)
    # One record on each line, unless the file is an array or has been laid out for reading.
    is_laid_out = (
        first.startswith("[") or first == "{" or (path.suffix.lower() == ".json" and first.endswith((",", "[")))
    )
    values = _laid_out(path) if is_laid_out else _line_by_line(path)
    return filter(None, (_record(path, line, value) for line, value in values))


def _plain(path: Path) -> Iterator[Text]:
    held, line, starts = "", 1, True
    for number, piece in pieces_of(path):
        if len(held) > PIECE:
            cut = max(held.rfind(" "), held.rfind("\n"))  # A space belongs to the word after it.
            cut = cut if cut > PIECE // 2 else len(held)
            yield Text(line, held[:cut], starts, ends=False)
            held, line, starts = held[cut:], number, False
        held += piece
    yield Text(line, held, starts)


def _line_by_line(path: Path) -> Iterator[tuple[int, Any]]:
    for number, pieces in itertools.groupby(pieces_of(path), key=lambda piece: piece[0]):
        line = "".join(piece for _, piece in itertools.islice(pieces, _LARGEST_RECORD // PIECE + 1))
        if len(line) > _LARGEST_RECORD:
            raise BadLine(path, number, _TOO_LARGE)
        if line.strip():
            try:
                yield number, json.loads(line.strip(), strict=False)
            except (ValueError, RecursionError) as error:
                raise BadLine(path, number, _invalid(error)) from None


def _invalid(error: Exception) -> str:
    where = f", at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
    return f"this is not valid JSON ({str(getattr(error, 'msg', error)).removesuffix(' at')}{where})."


class _Buffer:
    """The part of a file that has been read and not yet parsed."""

    def __init__(self, path: Path) -> None:
        self._pieces, self.text, self.at, self.line = pieces_of(path), "", 0, 1

    def grow(self) -> bool:
        """To twice its size, so that a long record is parsed a few times and not once for each piece."""
        parts, size = [self.text[self.at :]], 0
        for _, piece in self._pieces:
            parts.append(piece)
            if (size := size + len(piece)) > max(len(parts[0]), PIECE):
                break
        self.text, self.at = "".join(parts), 0
        return size > 0

    def skip_to(self, position: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, position), position

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            self.skip_to(_BLANK.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.grow():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self.at += 1
        return is_next


def _laid_out(path: Path) -> Iterator[tuple[int, Any]]:
    """Arrays of records, and records that follow each other."""
    buffer = _Buffer(path)
    while buffer.peek():
        if not buffer.take("["):
            yield _value(path, buffer)
            continue
        while not buffer.take("]"):
            yield _value(path, buffer)
            if not buffer.take(",") and buffer.peek() != "]":
                raise BadLine(path, buffer.line, "this is not valid JSON (Expecting ',' or ']').")


def _value(path: Path, buffer: _Buffer) -> tuple[int, Any]:
    buffer.peek()
    while True:
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(buffer.text, buffer.at)
        except (ValueError, RecursionError) as error:
            position = getattr(error, "pos", buffer.at)
            line = buffer.line + buffer.text.count("\n", buffer.at, position)
            may_be_cut = "Unterminated" in str(error) or position > len(buffer.text) - 16
            if may_be_cut and len(buffer.text) - buffer.at > _LARGEST_RECORD:
                raise BadLine(path, buffer.line, _TOO_LARGE) from None
            if not (may_be_cut and buffer.grow()):
                raise BadLine(path, line, _invalid(error)) from None
        else:
            line = buffer.line
            buffer.skip_to(end)
            return line, value


def _record(path: Path, line: int, value: Any) -> Text | Chat | None:
    """None for an empty text."""
    fields = _lowered({"text": value} if isinstance(value, str) else value)
    if fields.get("messages") is not None:
        try:
            return Chat(line, _messages(fields["messages"]), fields.get("tools"))
        except ValueError as error:
            raise BadLine(path, line, str(error)) from None
    if "text" not in fields:
        found = f"It has {', '.join(map(repr, list(fields)[:6]))}." if fields else "It has none."
        raise BadLine(path, line, f"a record needs a `text` or a `messages` field. {found}")
    if not is_text(fields["text"]):
        raise BadLine(path, line, "`text` must be a string of whole characters.")
    return Text(line, fields["text"]) if fields["text"].strip() else None


def _lowered(value: Any) -> dict[str, Any]:
    return {key.strip().lower(): each for key, each in value.items()} if isinstance(value, dict) else {}


def _messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list):
        raise ValueError("`messages` must be a list.")
    found: list[dict[str, Any]] = []
    for number, message in enumerate(map(_lowered, messages), 1):
        role, content = str(message.get("role")).strip().lower(), message.get("content")
        if isinstance(content, list) and all(is_text(_lowered(part).get("text")) for part in content):
            content = "".join(_lowered(part)["text"] for part in content)
        content = "" if content is None and message.get("tool_calls") else content
        if role not in _ROLES:
            raise ValueError(f"message {number} needs a `role`, one of {', '.join(_ROLES)}.")
        if not is_text(content):
            raise ValueError(f"message {number} needs a `content` that is text.")
        found.append(message | {"role": role, "content": content})
    if not any(each["role"] == "assistant" and (each["content"].strip() or each.get("tool_calls")) for each in found):
        raise ValueError("the conversation has no reply from the assistant, so there is nothing to learn.")
    return found
