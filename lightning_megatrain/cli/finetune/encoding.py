"""Turns records into tokens. One that carries no loss is written as its complement, ``~token``."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from ...estimates.pretrained import first_line
from .lines import BadLine
from .records import Chat, Text

_PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n"
    "{{ message.content }}{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_BREAK = "\U0010fffd"
"""A private character. Inside what spells a special token in the user's text, it keeps that text."""


class Encoder:
    def __init__(self, tokenizer: Any, path: Path) -> None:
        if tokenizer.eos_token_id is None:
            raise ValueError("The model's tokenizer has no end-of-text token, so documents cannot be packed.")
        self._tokenizer, self._path = tokenizer, path
        self.added_template = False
        special = {
            *tokenizer.all_special_tokens,
            *(t.content for t in tokenizer.added_tokens_decoder.values() if t.special),
        }
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
        self._start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]

    def encode(self, record: Text | Chat) -> np.ndarray:
        return self._text(record) if isinstance(record, Text) else self._chat(record)

    def _text(self, record: Text) -> np.ndarray:
        tokens = self._tokenizer(
            record.text, add_special_tokens=False, split_special_tokens=True, verbose=False
        ).input_ids
        start = [~token for token in self._start] * record.starts
        return np.array(start + tokens + [self._tokenizer.eos_token_id] * record.ends, np.int32)

    def _chat(self, record: Chat) -> np.ndarray:
        if self._tokenizer.chat_template is None:
            self._tokenizer.chat_template, self.added_template = _PLAIN_TEMPLATE, True
        messages = [each | {"content": self._special.sub(_broken, each["content"])} for each in record.messages]

        def render(count: int, prompt: bool = False) -> str:
            options = dict(tools=record.tools, tokenize=False, add_generation_prompt=prompt)
            return self._tokenizer.apply_chat_template(messages[:count], **options) if count else ""

        try:
            text = render(len(messages))
            replies = [
                self._reply(text, render(index, prompt=True), message["content"])
                or _shared(text, render(index, True), render(index + 1))
                for index, message in enumerate(messages)
                if message["role"] == "assistant"
            ]
        except Exception as error:  # A template raises whatever its author liked.
            raise BadLine(
                self._path, record.line, f"the model's chat template refuses it: {first_line(error)}"
            ) from None
        return self._tokens(text, replies)

    def _reply(self, text: str, prompt: str, content: str) -> tuple[int, int] | None:
        """From the end of its prompt through the token that ends its turn. None if the template has changed it."""
        start = _alike(text, prompt)
        if not content.strip() or (found := text.find(content.strip(), start)) < 0:
            return None
        stop = found + len(content.strip())
        closing = self._special.search(text, stop)
        is_closed = closing is not None and not text[stop : closing.start()].strip()
        return (start if text.startswith(prompt) else found, closing.end()) if closing and is_closed else None

    def _tokens(self, text: str, replies: list[tuple[int, int]]) -> np.ndarray:
        tokens, position = [], 0
        for part in text.split(_BREAK):
            encoded = self._tokenizer(part, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            for token, (_, stop) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
                tokens.append(token if any(first < position + stop <= last for first, last in replies) else ~token)
            position += len(part) + 1
        return np.array(tokens, np.int32)


def _broken(match: re.Match[str]) -> str:
    return match[0][0] + _BREAK + match[0][1:]


def _shared(text: str, before: str, through: str) -> tuple[int, int]:
    """What a message adds to the conversation."""
    return _alike(text, before), _alike(text, through)


def _alike(text: str, start: str) -> int:
    """How many characters both begin with."""
    return len(start) if text.startswith(start) else len(os.path.commonprefix([text, start]))  # noqa: RUF071
