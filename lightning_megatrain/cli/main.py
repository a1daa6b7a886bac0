"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from ..memory.sizes import format_count, format_size, parse_count
from ..memory.system import available_host_bytes
from .bench import bench


def _count(text: str) -> int:
    try:
        count = parse_count(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if count < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return count


def _model_size(text: str) -> int:
    count, available = _count(text), available_host_bytes()
    if 4 * count > available:
        raise argparse.ArgumentTypeError(
            f"{format_count(count)} parameters need over {format_size(4 * count)} of RAM, and "
            f"{format_size(available)} is free"
        )
    return count


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="megatrain", description="Train a model that does not fit the GPU.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "Train a random Llama-shaped model with megatrain and with plain Lightning, and compare them."
    command = commands.add_parser("bench", help=about, description=about)
    command.set_defaults(run=bench)
    add = command.add_argument
    add("--params", type=_model_size, default="100M", help="the model's size, such as 7B (default: 100M)")
    add("--batch-size", type=_count, default=2, help="sequences in a step (default: 2)")
    add("--length", type=_count, default=256, help="tokens in a sequence (default: 256)")
    add("--steps", type=_count, default=5, help="timed steps, after two to warm up (default: 5)")
    add("--accelerator", default="auto", help="a Lightning accelerator's name or class path (default: auto)")
    add("--precision", help="as for the Trainer (default: the fastest that the device has)")
    add("--config", metavar="FILE", help="a YAML file of megatrain settings")
    add("--json", action="store_true", help="print JSON instead of a table")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, ImportError) as error:
        print(f"megatrain: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
