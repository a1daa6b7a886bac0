"""``megatrain plan``."""

import argparse
import json
from collections.abc import Iterator

from rich import box
from rich.table import Table

from ..estimates.estimate import Estimate
from ..estimates.report import Report, plan
from ..units import format_count, format_seconds, format_size
from .terminal import console, quiet


def run(arguments: argparse.Namespace) -> int:
    options = {name: value for name, value in vars(arguments).items() if name != "json"}
    with quiet():
        report = plan(**options)
    if arguments.json:
        print(json.dumps(report.as_dict(), indent=2))
        return 0
    screen = console()
    for part in (*_heading(report), _table(report), *_verdict(report, arguments.lora is not None)):
        screen.print(part)
    return 0


def _heading(report: Report) -> Iterator[str]:
    total = report.parameters
    parts = [f"{format_count(report.active_parameters)} active"] * (report.active_parameters != total)
    parts += [f"{format_count(report.trainable_parameters)} trainable"] * (report.trainable_parameters != total)
    yield f"Model: {report.model}, {format_count(total)} parameters" + (f" ({', '.join(parts)})" if parts else "")
    count = "".join(f"{number} x " for number in (report.machines, report.gpus) if number > 1)
    memory = "" if report.device_memory is None else f" with {format_size(report.device_memory)}"
    origin = " (this machine, measured)" * report.is_measured
    yield f"Machine: {count}{report.gpu}{memory}{origin}, {format_size(report.host_memory)} of RAM"
    steps = f", {report.accumulate} micro-batches a step" * (report.accumulate > 1)
    yield f"Job: {format_count(report.tokens)} tokens in sequences of {report.length:,}{steps}, AdamW with clipping"
    yield "All figures are estimates."


def _table(report: Report) -> Table:
    estimates, streams = report.presets.values(), report.device_memory is not None
    table = Table("", *report.presets, box=box.SIMPLE_HEAD, pad_edge=False)
    rows = {
        "fits": lambda each: "yes" if each.fits else f"no: {each.lacks}",
        "RAM": lambda each: format_size(each.host_bytes),
        "device memory": lambda each: format_size(each.device_bytes),
        "batch size": lambda each: str(each.batch_size),
        "batch that hides the link": lambda each: str(-(-each.hiding_tokens // report.length)),
        "tokens/s": lambda each: f"{each.tokens_per_second:,.{int(each.tokens_per_second < 10)}f}",
        "time": lambda each: format_seconds(each.seconds),
        "bottleneck": lambda each: each.bottleneck,
    }
    for label, show in rows.items():
        if streams or not ("device" in label or "link" in label):
            table.add_row(label, *map(show, estimates))
    return table


def _verdict(report: Report, has_adapters: bool) -> Iterator[str]:
    best = report.presets[report.preset]
    if report.longest:
        yield f"Under {report.preset}, one sequence can have up to {report.longest:,} tokens."
    if not best.fits:
        yield f"No preset fits. {way_out(report.preset, best, has_adapters)} The closest is:"
    else:
        lossy = "" if report.preset == "exact" else ", which is lossy, since exact does not fit"
        imports = (
            "from lightning_megatrain import MegaTrainStrategy"
            if "Strategy" in report.trainer
            else "import lightning_megatrain"
        )
        yield f"Use {report.preset}{lossy}. With `{imports}` and batch_size={best.batch_size}:"
    yield report.trainer
    if report.finetune is not None and best.fits:
        yield "Or, for a file of yours:"
        yield report.finetune


def way_out(preset: str, estimate: Estimate, has_adapters: bool) -> str:
    if "GPU" in (estimate.lacks or ""):
        return "The GPU needs a smaller --length or --batch-size."
    tries = ["--lora"] * (not has_adapters) + ["a smaller --batch-size"] * (estimate.batch_size > 64)
    advice = f"Try {' or '.join(tries)}. " if tries else ""
    return f"{advice}{preset} needs {format_size(estimate.host_bytes)} of RAM, or the `disk` setting."
