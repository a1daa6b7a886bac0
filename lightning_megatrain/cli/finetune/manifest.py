"""What an unfinished run has been given and has chosen for itself. docs/finetune.md describes the format."""

import json
import math
from pathlib import Path
from typing import Any

from ...files.atomic import replacing

_FORMAT = 2
_IN_WORDS = {
    "data": "other data",
    "validation_data": "other validation data",
    "settings": "other settings or another --matmul",
}
_IN_WORDS |= {"data_context": "other data", "chat_template": "another --chat-template"}


def read(path: Path) -> dict[str, Any]:
    """In today's format."""
    try:
        saved = json.loads(path.read_bytes())
        version, given, chosen = int(saved["format"]), dict(saved["given"]), dict(saved["chosen"])
        if version == 1:
            warmup = math.ceil(0.03 * given.pop("steps"))
            chosen |= {"is_format_1": True, "isolation": "masked", "warmup": warmup}
            saved = {"given": given, "chosen": chosen}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(f"{str(path)!r} is damaged. Pass --overwrite to start afresh.") from None
    if version > _FORMAT:
        raise ValueError(f"{str(path)!r} is from a later release. Upgrade lightning-megatrain.")
    return saved


def write(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(contents | {"format": _FORMAT}, indent=2).encode())


def difference(saved: dict[str, Any], given: dict[str, Any]) -> str | None:
    """The first, as what the saved run has."""
    for name, value in given.items():
        is_unread = name == "data_context" and saved["chosen"].get("is_format_1")
        if (before := saved["given"].get(name)) != value and not is_unread:
            flag = f"--{name.replace('_', '-')}"
            shown = ",".join(before) if isinstance(before, list) else "" if before is True else before
            return _IN_WORDS.get(name) or (f"no {flag}" if before is None else f"{flag} {shown}".strip())
    return None
