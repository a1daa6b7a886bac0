"""``megatrain bench``: this strategy beside its peers, each in a process of its own."""

import argparse
import dataclasses
import json
import logging
import multiprocessing
import os
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from ..config import resolve_config
from ..memory.cuda import fastest_precision, shares_host_memory
from ..plugins.trial import Setup, resolve
from . import zero3
from .agreement import compare_losses, is_lossy
from .bench_table import ROWS, print_report
from .contenders import CONTENDERS
from .kernel_bench import time_kernels
from .llama import Shape
from .measure import OUT_OF_DEVICE_MEMORY, adamw_settings, measure

CHOICES = (*CONTENDERS, "host_kernel")
_LARGEST_KERNEL_TEST = 2**26


def bench(arguments: argparse.Namespace) -> int:
    # Bad settings are refused before anything is started.
    lossy = is_lossy(resolve_config("exact", arguments.config, {"device_memory": arguments.device_memory}))
    device, precision = resolve(arguments.accelerator, arguments.precision or fastest_precision(arguments.accelerator))
    if arguments.device_memory is not None and shares_host_memory(device):
        raise ValueError(f"--device-memory needs a device with its own memory, and {device.type} has none.")
    flags = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Setup)}
    shape, setup = arguments.params, dataclasses.replace(Setup(**flags), precision=precision)
    report = {"parameters": shape.parameters(), **dataclasses.asdict(shape), **dataclasses.asdict(setup)}
    chosen = [name for name in CHOICES if name in arguments.contenders]
    report |= {"adamw": adamw_settings(shape), "contenders": chosen}
    if setup.trace is not None and "megatrain" not in chosen:
        raise ValueError("--trace records megatrain, so --contenders must include it.")
    _save({"traceEvents": []}, setup.trace)
    _save(report, arguments.save)
    for name in chosen:
        if name in CONTENDERS:
            report[name] = _run(name, shape, setup, device)
        else:
            count = min(report["parameters"], _LARGEST_KERNEL_TEST)
            with_deepspeed = "deepspeed" in chosen and zero3.is_installed()
            report[name] = _apart("Timing the host kernel", time_kernels, count, device.type, with_deepspeed)
        report |= _comparisons(report, lossy)
        _save(report, arguments.save)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    return int("error" in report.get("megatrain", {}) or bool(report["agreement"]["disagree"]))


def _run(name: str, shape: Shape, setup: Setup, device: torch.device) -> dict[str, Any]:
    """Checkpointing costs a peer time, so it gets it only if it does not fit without. Megatrain plans its own."""
    if reason := CONTENDERS[name].obstacle(device, setup.precision):
        return {"skipped": reason}
    doing = f"Training with {CONTENDERS[name].label}"
    result = _apart(doing, measure, name, shape, setup, False)
    if result.get("error") == OUT_OF_DEVICE_MEMORY and name != "megatrain":
        return _apart(f"{doing} and activation checkpointing", measure, name, shape, setup, True)
    return result


def _comparisons(report: dict[str, Any], lossy: bool) -> dict[str, Any]:
    def ratios(peer: str) -> dict[str, float | None]:
        ours, theirs = report.get("megatrain", {}), report.get(peer, {})
        return {key: ours[key] / theirs[key] if ours.get(key) and theirs.get(key) else None for key in ROWS}

    losses = {name: report[name]["losses"] for name in CONTENDERS if "losses" in report.get(name, {})}
    return {
        "ratios": ratios("plain"),
        "peer_ratios": {name: ratios(name) for name in losses if name != "megatrain"},
        "agreement": compare_losses(losses, report["precision"], lossy),
    }


def _save(report: dict[str, Any], path: str | None) -> None:
    if path is not None:
        try:
            Path(path).write_text(json.dumps(report, indent=2))
        except OSError as error:
            raise ValueError(f"Cannot write {path!r}: {error.strerror}.") from None


def _apart(doing: str, function: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    with Console(stderr=True).status(doing), ProcessPoolExecutor(1, mp_context=context) as process:
        try:
            return process.submit(_in_child, function, *arguments).result()
        except BrokenProcessPool:
            return {"error": "the process died, most likely for lack of RAM"}


def _in_child(function: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    os.dup2(2, 1)  # DeepSpeed and its compiler print, and standard output is for the report.
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    try:
        return function(*arguments)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}".splitlines()[0], "traceback": traceback.format_exc()}
