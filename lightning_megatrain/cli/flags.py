"""The commands and their flags. It imports nothing slow, so that ``--help`` answers at once."""

import argparse
import math
from typing import Any, NoReturn

from ..memory.sizes import format_count, format_size, parse_count, parse_size

BENCHED = ("megatrain", "plain", "fsdp2", "deepspeed", "reflow", "host_kernel")
_PRESETS = ("exact", "8bit", "muon", "lean")
_MODEL = "a Hugging Face name, or a folder"
_ACCELERATOR = "a Lightning accelerator's name or class path (default: auto)"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.split())}. See `{self.prog} --help`.\n")


def _count(text: str) -> int:
    try:
        count = parse_count(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if count < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return count


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error} such as 24GB") from None


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _positive(text: str) -> float:
    if not 0 < (number := _number(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return number


def _share(text: str) -> float:
    share = _number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= share <= 0.5:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to 0.5, such as 0.05 or 5%")
    return share


def _shape(text: str) -> Any:
    from ..estimates.llama import NAMED_SHAPES, Shape
    from ..memory.system import available_host_bytes

    named = NAMED_SHAPES.get(text.lower())
    count, available = named.parameters() if named else _count(text), available_host_bytes()
    if 4 * count > available:
        raise argparse.ArgumentTypeError(
            f"{format_count(count)} parameters need over {format_size(4 * count)} of RAM, and "
            f"{format_size(available)} is free"
        )
    return named or Shape.of(count)


def _contenders(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    if unknown := [name for name in names if name not in BENCHED]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(BENCHED)}")
    return names


def _plan(command: argparse.ArgumentParser) -> None:
    model, add = command.add_mutually_exclusive_group(required=True), command.add_argument
    model.add_argument("--model", metavar="NAME", help=f"{_MODEL} or config.json. No weights are loaded")
    model.add_argument(
        "--params", type=_count, metavar="N", help="or only a size, such as 120B, in Llama's proportions"
    )
    add(
        "--active-params",
        type=_count,
        metavar="N",
        help="with --params, those of a mixture of experts that a token uses",
    )
    add("--lora", type=_count, nargs="?", const=16, metavar="RANK", help="train only adapters (default rank: 16)")
    add(
        "--gpu",
        metavar="NAME",
        help="3080, 3090, 4090, 5090, A100, H100, H200, GH200 or Mac (default: measure this one)",
    )
    add("--gpus", type=_count, default=1, metavar="N", help="in each machine (default: 1)")
    add("--machines", type=_count, default=1, metavar="N", help="(default: 1)")
    add("--host-memory", type=_size, metavar="SIZE", help="the RAM that a run may take (default: what is free here)")
    add("--device-memory", type=_size, metavar="SIZE", help="the same for each GPU (default: all of it)")
    add("--ram-bandwidth", type=_size, metavar="SIZE", help="bytes a second (default: that of the card's usual host)")
    add(
        "--network",
        type=_size,
        default="12.5GB",
        metavar="SIZE",
        help="bytes a second between machines (default: 12.5GB)",
    )
    add("--tokens", type=_count, default="100M", metavar="N", help="how many to train on (default: 100M)")
    add(
        "--batch-size",
        type=_count,
        metavar="N",
        help="sequences in a micro-batch (default: 16k tokens or more, if they fit)",
    )
    add("--length", type=_count, metavar="N", help="tokens in a sequence (default: 2048)")
    add("--accumulate", type=_count, default=1, metavar="N", help="micro-batches in a step (default: 1)")
    add("--json", action="store_true", help="print JSON instead of a table")


def _finetune(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--model", required=True, metavar="NAME", help=f"a causal language model: {_MODEL}")
    add("--data", required=True, metavar="FILE", help="plain text, or JSON records with `text` or chat `messages`")
    add("--steps", required=True, type=_count, metavar="N", help="optimizer steps")
    add("--output", required=True, metavar="DIR", help="for the tuned model. The same command resumes a stopped run")
    add("--lora", type=_count, nargs="?", const=16, metavar="RANK", help="train only adapters (default rank: 16)")
    add("--preset", type=str.lower, choices=_PRESETS, default="exact", help="how to save RAM (default: exact)")
    add("--lr", type=_positive, help="the highest learning rate (default: 2e-5, or 2e-4 with --lora)")
    add("--length", type=_count, metavar="N", help="tokens in a sequence (default: 2048, or 256 on CPU)")
    add(
        "--batch-size",
        type=_count,
        metavar="N",
        help="sequences in a micro-batch (default: by the data and the device)",
    )
    add("--accumulate", type=_count, default=1, metavar="N", help="micro-batches in a step (default: 1)")
    add(
        "--validation",
        type=_share,
        default=0.05,
        metavar="SHARE",
        help="to hold out, up to 256k tokens (default: 0.05)",
    )
    add("--save-every", type=_positive, default=30, metavar="MINUTES", help="between checkpoints (default: 30)")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--accelerator", default="auto", help=_ACCELERATOR)
    add("--devices", type=_count, default=1, metavar="N", help="train data-parallel on N devices (default: 1)")
    add("--host-memory", type=_size, metavar="SIZE", help="the RAM that the run may take (default: what is free)")
    add("--config", metavar="FILE", help="a YAML file of further megatrain settings")
    add("--overwrite", action="store_true", help="start afresh in an output that exists, and replace its model")


def _bench(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--params", type=_shape, default="100M", help="the model's size, such as 7B, or llama3-8b (default: 100M)")
    add("--batch-size", type=_count, default=2, help="sequences in a micro-batch, on each device (default: 2)")
    add("--accumulate", type=_count, default=1, metavar="N", help="micro-batches in a step (default: 1)")
    add("--length", type=_count, default=256, help="tokens in a sequence (default: 256)")
    add("--steps", type=_count, default=5, help="timed steps, after two to warm up (default: 5)")
    add("--accelerator", default="auto", help=_ACCELERATOR)
    add("--devices", type=int, default=1, metavar="N", help="train data-parallel on N devices, on Linux (default: 1)")
    add("--precision", help="as for the Trainer (default: the fastest that the device has)")
    add("--config", metavar="FILE", help="a YAML file of megatrain settings")
    add("--device-memory", type=_size, metavar="SIZE", help="cap every contender's device memory, such as 24GB")
    names = ",".join(BENCHED)
    about = "reflow is ZeRO-3 with DeepSpeed's asynchronous optimizer, and host_kernel times AdamW alone"
    add(
        "--contenders",
        type=_contenders,
        default=names,
        metavar="NAMES",
        help=f"what to run (default: {names}). {about}",
    )
    add("--save", metavar="FILE", help="write the JSON here after each contender")
    add("--trace", metavar="FILE", help="write a timeline of megatrain's last two steps, as JSON for Perfetto")
    add("--json", action="store_true", help="print JSON instead of a table")


def _doctor(command: argparse.ArgumentParser) -> None:
    command.add_argument("--accelerator", default="auto", help=_ACCELERATOR)
    command.add_argument("--json", action="store_true", help="print JSON instead of a table")


_COMMANDS = {  # With the module that has each one's ``run``.
    "plan": (_plan, "plan", "Estimate whether a model fits, and how long it takes to train."),
    "finetune": (_finetune, "finetune.command", "Fine-tune a causal language model on a file."),
    "doctor": (_doctor, "doctor", "Measure this machine, check that training works, and say what would slow it."),
    "bench": (
        _bench,
        "bench.command",
        "Compare megatrain with plain Lightning, FSDP2 and DeepSpeed on a random Llama.",
    ),
}


def parser() -> argparse.ArgumentParser:
    root = _Parser(prog="megatrain", description="Train a model that does not fit the GPU.")
    commands = root.add_subparsers(required=True, metavar="COMMAND")
    for name, (add_flags, module, about) in _COMMANDS.items():
        command = commands.add_parser(name, help=about, description=about)
        command.set_defaults(module=module)
        add_flags(command)
    return root
