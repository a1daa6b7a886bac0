"""How the strategy writes a Lightning checkpoint. docs/memory.md describes the format."""

import os
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from ..engine.modes import as_host
from ..engine.packed import Packed, exported

_KEY = "megatrain"
_FORMAT = 1


def finished(checkpoint: dict[str, Any], thawed: Collection[str]) -> dict[str, Any]:
    """Packed weights become ordinary bf16 tensors, from which the same bits are packed again."""
    checkpoint = checkpoint | {_KEY: {"format": _FORMAT, "thawed": sorted(thawed)}}
    for key, states in checkpoint.items():
        if key == "state_dict" and any(isinstance(value, Packed) for value in states.values()):
            checkpoint[key] = plain = type(states)(states)
            if hasattr(states, "_metadata"):
                plain._metadata = states._metadata
            with as_host():
                for name, value in states.items():
                    if isinstance(value, Packed):
                        plain[name] = exported(value, value.store.codec.dtype or torch.bfloat16)
    return checkpoint


def save_if_local(checkpoint: dict[str, Any], location: Any) -> bool:
    """Lightning would build the whole file in memory first, which doubles what a model that fills the RAM takes."""
    system, name = url_to_fs(str(location))
    if not isinstance(system, LocalFileSystem):
        return False
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return True


def thawed_in(checkpoint: Mapping[str, Any]) -> list[str]:
    """The parameters that were unfrozen or written during the run. Refuses a checkpoint from a later release."""
    ours = checkpoint.get(_KEY, {"format": _FORMAT, "thawed": []})
    if ours["format"] > _FORMAT:
        raise ValueError(
            f"This checkpoint has megatrain's format {ours['format']}, and this release reads up to {_FORMAT}. Upgrade "
            "lightning-megatrain, or load only the weights, with `load_from_checkpoint`."
        )
    return ours["thawed"]
