"""``megatrain bench``: this strategy beside plain Lightning, each in a process of its own."""

import argparse
import dataclasses
import functools
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..config import resolve_config
from ..memory.cuda import fastest_precision
from ..memory.sizes import format_count, format_size
from ..plugins.trial import Setup, run_trial
from .kernel_bench import time_kernels
from .llama import Llama, Shape

_LARGEST_KERNEL_TEST = 2**26
_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "peak_device_bytes": ("peak device memory", format_size),
    "host_bytes_per_parameter": ("host bytes per parameter", "{:.1f}".format),
    "last_loss": ("last loss", "{:.4f}".format),
}


def bench(arguments: argparse.Namespace) -> int:
    resolve_config("exact", arguments.config, {})  # A bad file is refused before anything is started.
    shape = Shape.of(arguments.params)
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in Llama(shape).parameters())
    precision = arguments.precision or fastest_precision(arguments.accelerator)
    setup = Setup(
        arguments.accelerator, precision, arguments.batch_size, arguments.length, arguments.steps, arguments.config
    )
    models = functools.partial(Llama, shape), functools.partial(Llama, Shape(64, 2, 2))
    report: dict[str, Any] = {"parameters": parameters, **dataclasses.asdict(shape), **dataclasses.asdict(setup)}
    for name in ("megatrain", "plain"):
        report[name] = _apart(f"Training with {name}", run_trial, *models, shape.vocabulary, setup, name == "megatrain")
    ours, plain = report["megatrain"], report["plain"]
    report["ratios"] = {key: ours[key] / plain[key] if ours.get(key) and plain.get(key) else None for key in _ROWS}
    report["host_kernel"] = _apart("Timing the host kernel", time_kernels, min(parameters, _LARGEST_KERNEL_TEST))
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    return int("error" in ours)


def _apart(doing: str, function: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    with Console(stderr=True).status(doing), ProcessPoolExecutor(1, mp_context=context) as process:
        try:
            return process.submit(function, *arguments).result()
        except BrokenProcessPool:
            return {"error": "the process died, most likely for lack of RAM"}


def _print(report: dict[str, Any]) -> None:
    console, runs = Console(highlight=False, markup=False), (report["megatrain"], report["plain"])
    console.print(
        f"{format_count(report['parameters'])} parameters ({report['depth']} layers of width {report['width']}), "
        f"{report['batch_size']} x {report['length']} tokens a step, {report['precision']}, "
        f"measured on {runs[0].get('device', report['accelerator'])}"
    )
    table = Table("", "megatrain", "plain Lightning", "ratio")
    for key, (label, show) in _ROWS.items():
        ratio = report["ratios"][key]
        cells = ["-" if run.get(key) is None else show(run[key]) for run in runs]
        table.add_row(label, *cells, "-" if ratio is None else f"{ratio:.2f}")
    console.print(table)
    for name in ("megatrain", "plain", "host_kernel"):
        if "error" in report[name]:
            console.print(Text(f"{name}: {report[name]['error']}"))
    if "error" not in (kernel := report["host_kernel"]):
        console.print(
            f"Host AdamW on {kernel['threads']} threads: {kernel['megatrain_parameters_per_second'] / 1e6:,.0f}M "
            f"parameters/s, {kernel['ratio']:.2f} times torch's fused AdamW with its casts "
            f"({kernel['torch_fused_parameters_per_second'] / 1e6:,.0f}M/s)"
        )
