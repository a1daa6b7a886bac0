"""Refuses what it can before anything slow is imported, and then hands over."""

import argparse
import contextlib
import os
from pathlib import Path

from ...config import LOSSY, resolve_config
from ..terminal import console, quiet
from . import records
from .output import Output

_DECIDING = (
    "model",
    "steps",
    "lora",
    "preset",
    "lr",
    "length",
    "batch_size",
    "accumulate",
    "validation",
    "seed",
    "devices",
)
"""The flags that a resumed run must repeat."""


def run(arguments: argparse.Namespace) -> int:
    # Lightning starts the other ranks by running this command again.
    is_first = arguments.devices == 1 or os.environ.get("LOCAL_RANK", "0") == "0"
    output, screen = Output(arguments.output, arguments.overwrite and is_first), console(quiet=not is_first)
    data, model = Path(arguments.data).expanduser(), os.path.expanduser(arguments.model)
    if os.path.exists(model):
        arguments.model = os.path.abspath(model)
        if not os.path.isdir(model) or (output.folder.exists() and output.folder.samefile(model)):
            raise ValueError("--model must be a Hugging Face name, or a folder that is not also the --output.")
    with console(stderr=True, quiet=not is_first).status("Checking the data"):
        given = {name: getattr(arguments, name) for name in _DECIDING} | {"data": records.check(data)}
    given["settings"] = _changed_settings(arguments)
    output.resumed(given)
    with output.claimed() if is_first else contextlib.nullcontext(), quiet():
        from .tuning import Tuning

        return Tuning(arguments, data, output, screen, is_first).run(given)


def _changed_settings(arguments: argparse.Namespace) -> dict[str, str] | None:
    """What a settings file changes of those that decide the results."""
    plain = vars(resolve_config(arguments.preset, {}, {}))
    filed = vars(resolve_config(arguments.preset, arguments.config, {}))
    return {name: filed[name] for name in LOSSY if filed[name] != plain[name]} or None
