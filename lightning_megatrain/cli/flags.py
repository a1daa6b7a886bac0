"""The commands and their flags. It imports nothing slow, so that ``--help`` answers at once."""

import argparse
import math
from collections.abc import Callable
from typing import Any, NoReturn

from ..units import format_count, format_size, parse_count, parse_size

BENCHED = ("megatrain", "plain", "fsdp2", "deepspeed", "reflow", "host_kernel")
_PRESETS = ("exact", "8bit", "muon", "lean")
_MODEL = "a Hugging Face name, or a folder"
_ACCELERATOR = "a Lightning accelerator's name or class path (default: auto)"
_MATMUL: dict[str, Any] = {
    "type": str.lower,
    "choices": ("native", "fp8", "int8"),
    "help": "the format of the layers' large products. 8 bits are faster, and lossy (default: native)",
}
_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}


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
    return _number(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)


def _below_one(text: str) -> float | None:
    """None for 0, which is the same as leaving the flag out."""
    if not 0 <= (share := _share(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to below 1, such as 0.1")
    return share or None


def _validation(text: str) -> float | str:
    if math.isnan(share := _share(text)) and not text.replace(",", "").rstrip("%").isdecimal():
        return text
    if not 0 <= share <= 0.5:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to 0.5, such as 0.05 or 5%")
    return share


def _warmup(text: str) -> float:
    if not (0 <= (value := _share(text)) < 1 or text.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of steps, and no share such as 0.03 or 3%")
    return value


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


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
        help="such as T4, 3060, '4060 Ti 16GB', '7900 XTX', H200 or Mac (default: measure this one)",
    )
    add("--tflops", type=_positive, metavar="N", help="its dense 16-bit rate. With --device-memory, for any other card")
    add("--efficiency", type=_share, metavar="SHARE", help="of that rate, what products reach (default: 0.87 for most)")
    add("--gpu-bandwidth", type=_size, metavar="SIZE", help="bytes a second in its memory (default: by the card)")
    add("--link", type=_size, metavar="SIZE", help="bytes a second to it (default: by the card, or 25GB)")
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
    add("--length", type=_count, metavar="N", help="tokens in a sequence (default: 2048, or 256 on CPU)")
    add("--accumulate", type=_count, default=1, metavar="N", help="micro-batches in a step (default: 1)")
    add("--compile", action="store_true", help="for a run with `compile: true`, as finetune's is on a GPU")
    add("--matmul", default="native", **_MATMUL)
    add("--json", action="store_true", help="print JSON instead of a table")


def _finetune(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--model", required=True, metavar="NAME", help=f"a causal language model: {_MODEL}")
    add(
        "--data",
        required=True,
        metavar="SOURCE",
        help="files of text, JSON, CSV or Parquet; folders; patterns; saved data sets; or names on the Hub",
        **_SEVERAL,
    )
    add("--output", required=True, metavar="DIR", help="for the tuned model. The same command resumes a stopped run")
    _finetune_data(command.add_argument_group("reading the data").add_argument)
    _finetune_recipe(command.add_argument_group("the recipe"))
    _finetune_run(command.add_argument_group("the machine and the output").add_argument)


def _finetune_data(add: Callable[..., object]) -> None:
    formats = ("text", "json", "csv", "parquet", "arrow")
    add("--format", type=str.lower, choices=formats, help="of the files (default: by their names)")
    add("--text-column", nargs=1, metavar="NAME", help="has a text, all of which is learned")
    add("--messages-column", nargs=1, metavar="NAME", help="has a conversation")
    add("--prompt-column", metavar="NAME", help="has a prompt. Several are joined", **_SEVERAL)
    add("--completion-column", metavar="NAME", help="has the reply to it", **_SEVERAL)
    add("--system-column", nargs=1, metavar="NAME", help="has a system prompt")
    add("--subset", metavar="NAME", help="of a data set on the Hub")
    add("--split", default="train", metavar="NAME", help="of a data set that has several (default: train)")
    add(
        "--validation",
        type=_validation,
        default=0.05,
        metavar="SHARE|SOURCE",
        help="a share to hold out, up to 256k tokens, or data of its own (default: 0.05)",
    )
    add("--validation-split", metavar="NAME", help="the split to validate on, of --validation or else of --data")
    add("--skip-bad-records", action="store_true", help="leave them out and count them, instead of stopping")
    add(
        "--special-tokens",
        type=str.lower,
        choices=("parse", "text"),
        help="whether text that spells one of the model's special tokens becomes that token, or stays text",
    )
    add("--chat-template", metavar="FILE", help="a Jinja template to use and save, in place of the model's")
    add("--raw-prompts", action="store_true", help="join `prompt` and `completion` directly, with no chat template")


def _finetune_recipe(group: Any) -> None:
    length, add = group.add_mutually_exclusive_group(), group.add_argument
    length.add_argument("--epochs", type=_positive, default=1.0, metavar="N", help="passes over the data (default: 1)")
    length.add_argument("--steps", type=_count, metavar="N", help="or optimizer steps. A stopped run can get more")
    add("--lora", type=_count, nargs="?", const=16, metavar="RANK", help="train only adapters (default rank: 16)")
    add("--lora-alpha", type=_positive, metavar="N", help="(default: twice the rank)")
    add("--lora-dropout", type=_below_one, metavar="P", help="(default: 0)")
    add(
        "--lora-targets",
        type=_names,
        nargs="+",
        metavar="NAMES",
        help="such as q_proj,v_proj (default: the language model's linear layers and experts)",
    )
    add("--preset", type=str.lower, choices=_PRESETS, default="exact", help="how to save RAM (default: exact)")
    add("--matmul", **_MATMUL)
    add("--lr", type=_positive, help="the highest rate (default: 2e-5; 5e-5 under muon and lean; 2e-4 with --lora)")
    add("--warmup", type=_warmup, metavar="STEPS|SHARE", help="over which the rate rises (default: 0.03)")
    add("--weight-decay", type=_below_one, metavar="N", help="of matrices (default: 0)")
    add("--length", type=_count, metavar="N", help="tokens in a sequence (default: 2048, 256 on CPU, or by the data)")
    add(
        "--batch-size",
        type=_count,
        metavar="N",
        help="sequences in a micro-batch (default: by the data and the device)",
    )
    add("--accumulate", type=_count, default=1, metavar="N", help="micro-batches in a step (default: 1)")
    add("--seed", type=int, default=0, help="(default: 0)")


def _finetune_run(add: Callable[..., object]) -> None:
    add("--accelerator", default="auto", help=_ACCELERATOR)
    add("--devices", type=_count, default=1, metavar="N", help="train data-parallel on N devices (default: 1)")
    add("--host-memory", type=_size, metavar="SIZE", help="the RAM that the run may take (default: what is free)")
    add("--config", metavar="FILE", help="a YAML file of further megatrain settings")
    add("--save-every", type=_positive, default=30, metavar="MINUTES", help="between checkpoints (default: 30)")
    add("--validate-every", type=_count, metavar="STEPS", help="(default: a tenth of the run, and at least 50)")
    charts = ("tensorboard", "wandb")
    add("--report-to", type=str.lower, choices=charts, default=[], help="beside metrics.csv", **_SEVERAL)
    dtypes = ("float32", "bfloat16", "float16")
    add("--dtype", type=str.lower, choices=dtypes, help="of the output's weights (default: the input's)")
    add("--no-merge", action="store_true", help="with --lora, write only the adapter")
    add(
        "--export",
        nargs="?",
        const="",
        metavar="DIR",
        help="write the model of a stopped run, and leave the run as it is (default: step-N in the output)",
    )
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
    add("--matmul", **_MATMUL)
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
    "finetune": (_finetune, "finetune.command", "Fine-tune a causal language model on your data."),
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
