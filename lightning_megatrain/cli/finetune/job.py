"""What one command asks for: its flags, and its data once that has been checked."""

import argparse
import dataclasses
import time
from pathlib import Path
from typing import Any

from ...config import LOSSY, resolve_config
from . import files, records

_DECIDING = (
    *("model", "lora", "lora_alpha", "lora_dropout", "lora_targets", "preset", "lr", "warmup", "weight_decay"),
    *("length", "batch_size", "accumulate", "seed", "devices", "special_tokens", "raw_prompts"),
)
"""The flags that a resumed run must repeat. Those that say how to read the data count through its digest."""
_PARTS = ("text", "messages", "prompt", "completion", "system")
_HELD_OUT = ("validation", "valid", "dev", "test")


@dataclasses.dataclass(frozen=True)
class Job:
    flags: argparse.Namespace
    data: records.Data
    validation: records.Data | float
    template: str | None
    given: dict[str, Any]
    began: float

    @property
    def length(self) -> dict[str, Any]:
        return {"steps": self.flags.steps, "epochs": self.flags.epochs}


def job_of(flags: argparse.Namespace, output: Path) -> Job:
    named = {part: getattr(flags, f"{part}_column") for part in _PARTS}
    columns = {part: [name.strip().lower() for name in names] for part, names in named.items() if names}
    options = dict(form=flags.format, subset=flags.subset, output=output, columns=columns, skips=flags.skip_bad_records)
    data, began = records.Data(flags.data, splits=[flags.split], **options), time.monotonic()
    template = None if flags.chat_template is None else files.text_of(Path(flags.chat_template).expanduser())
    given = {name: None if (value := getattr(flags, name)) is False else value for name in _DECIDING}
    given |= {"data": records.check(data), "data_context": data.context_digest, "chat_template": template}
    given |= {"settings": _changed_settings(flags), "validation": flags.validation, "validation_data": None}
    if not (is_own := isinstance(flags.validation, str)) and not flags.validation_split:
        return Job(flags, data, flags.validation, template, given, began)
    splits = [flags.validation_split] if flags.validation_split else [*_HELD_OUT, "train"]
    validation = records.Data([flags.validation] if is_own else flags.data, splits=splits, **options)
    given |= {"validation": None, "validation_data": records.check(validation)}
    if given["validation_data"] == given["data"] or validation.read_files & data.read_files:
        if not is_own:
            raise ValueError(f"The data has no split {flags.validation_split!r} apart from what is trained on.")
        validation.notices["seen"] = "The validation data is trained on too, so its loss will be too low."
    return Job(flags, data, validation, template, given, began)


def _changed_settings(flags: argparse.Namespace) -> dict[str, str] | None:
    """What a settings file or ``--matmul`` changes of those that decide the results."""
    plain = vars(resolve_config(flags.preset, {}, {}))
    filed = vars(resolve_config(flags.preset, flags.config, {"matmul": flags.matmul}))
    return {name: filed[name] for name in LOSSY if filed[name] != plain[name]} or None
