"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from ..memory.sizes import format_count, format_size, parse_count, parse_size
from ..memory.system import available_host_bytes
from .bench import CHOICES, bench
from .llama import NAMED_SHAPES, Shape

_CONTENDERS = "reflow is ZeRO-3 with DeepSpeed's asynchronous optimizer, and host_kernel times AdamW alone"


def _count(text: str) -> int:
    try:
        count = parse_count(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if count < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return count


def _model(text: str) -> Shape:
    named = NAMED_SHAPES.get(text.lower())
    count, available = named.parameters() if named else _count(text), available_host_bytes()
    if 4 * count > available:
        raise argparse.ArgumentTypeError(
            f"{format_count(count)} parameters need over {format_size(4 * count)} of RAM, and "
            f"{format_size(available)} is free"
        )
    return named or Shape.of(count)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error} such as 24GB") from None


def _contenders(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    if unknown := [name for name in names if name not in CHOICES]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(CHOICES)}")
    return names


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="megatrain", description="Train a model that does not fit the GPU.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "Train a random Llama-shaped model with megatrain, plain Lightning, FSDP2 and DeepSpeed, and compare them."
    command = commands.add_parser("bench", help=about, description=about)
    command.set_defaults(run=bench)
    add = command.add_argument
    add("--params", type=_model, default="100M", help="the model's size, such as 7B, or llama3-8b (default: 100M)")
    add("--batch-size", type=_count, default=2, help="sequences in a micro-batch, on each device (default: 2)")
    add("--accumulate", type=_count, default=1, metavar="N", help="micro-batches in a step (default: 1)")
    add("--length", type=_count, default=256, help="tokens in a sequence (default: 256)")
    add("--steps", type=_count, default=5, help="timed steps, after two to warm up (default: 5)")
    add("--accelerator", default="auto", help="a Lightning accelerator's name or class path (default: auto)")
    add("--devices", type=int, default=1, metavar="N", help="train data-parallel on N devices, on Linux (default: 1)")
    add("--precision", help="as for the Trainer (default: the fastest that the device has)")
    add("--config", metavar="FILE", help="a YAML file of megatrain settings")
    add("--device-memory", type=_size, metavar="SIZE", help="cap every contender's device memory, such as 24GB")
    names = ",".join(CHOICES)
    add(
        "--contenders",
        type=_contenders,
        default=names,
        metavar="NAMES",
        help=f"what to run (default: {names}). {_CONTENDERS}",
    )
    add("--save", metavar="FILE", help="write the JSON here after each contender")
    add("--trace", metavar="FILE", help="write a timeline of megatrain's last two steps, as JSON for Perfetto")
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
