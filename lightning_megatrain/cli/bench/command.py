"""``megatrain bench``: this strategy beside its peers, each in a process of its own."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from ...config import resolve_config
from ...estimates.llama import Shape
from ...memory.cuda import fastest_precision, shares_host_memory
from ...proxy.quantizer import check_format
from ..devices import resolve
from ..flags import BENCHED
from . import zero3
from .agreement import compare_losses, is_lossy
from .contenders import CONTENDERS
from .kernels import time_kernels
from .measure import adamw_settings, combine, measure, measure_rank
from .processes import OUT_OF_DEVICE_MEMORY, cores, run_alone, run_ranks
from .table import ROWS, print_report
from .training import Setup

_LARGEST_KERNEL_TEST = 2**26


def run(arguments: argparse.Namespace) -> int:
    # Bad settings are refused before anything is started.
    config = resolve_config(
        "exact", arguments.config, {"device_memory": arguments.device_memory, "matmul": arguments.matmul}
    )
    device, precision = resolve(arguments.accelerator, arguments.precision or fastest_precision(arguments.accelerator))
    check_format(config.matmul, device)
    _check_devices(arguments.devices, arguments.accelerator, precision, device)
    if arguments.device_memory is not None and shares_host_memory(device):
        raise ValueError(f"--device-memory needs a device with its own memory, and {device.type} has none.")
    flags = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Setup)}
    shape, setup = arguments.params, dataclasses.replace(Setup(**flags), precision=precision)
    report = {"parameters": shape.parameters(), **dataclasses.asdict(shape), **dataclasses.asdict(setup)}
    chosen = [name for name in BENCHED if name in arguments.contenders]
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
        report |= _comparisons(report, is_lossy(config))
        _save(report, arguments.save)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    return int("error" in report.get("megatrain", {}) or bool(report["agreement"]["disagree"]))


def _check_devices(count: int, accelerator: str, precision: str, device: torch.device) -> None:
    if count < 1:
        raise ValueError("--devices must be at least 1.")
    if count == 1:
        return
    if sys.platform != "linux":
        raise ValueError("--devices above 1 needs Linux, which includes WSL2.")
    if device.type in ("cpu", "cuda"):
        present, kind = (cores(), "CPU core") if device.type == "cpu" else (torch.accelerator.device_count(), "GPU")
        if count > present:
            raise ValueError(f"Cannot use --devices {count}: this machine has {present} {kind}{'s' * (present > 1)}.")
    resolve(accelerator, precision, count)  # Any other accelerator refuses for itself.


def _run(name: str, shape: Shape, setup: Setup, device: torch.device) -> dict[str, Any]:
    """Checkpointing costs a peer time, so it gets it only if it does not fit without. Megatrain plans its own."""
    if reason := CONTENDERS[name].obstacle(device, setup.precision):
        return {"skipped": reason}

    def attempt(checkpointing: bool) -> dict[str, Any]:
        doing = f"Training with {CONTENDERS[name].label}" + " and activation checkpointing" * checkpointing
        if setup.devices > 1:
            return _on_ranks(doing, name, shape, setup, checkpointing)
        return _apart(doing, measure, name, shape, setup, checkpointing)

    result = attempt(False)
    if result.get("error") == OUT_OF_DEVICE_MEMORY and name != "megatrain":
        return attempt(True)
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
    with Console(stderr=True).status(doing):
        return run_alone(function, *arguments)


def _on_ranks(doing: str, name: str, shape: Shape, setup: Setup, checkpointing: bool) -> dict[str, Any]:
    with Console(stderr=True).status(doing):
        results = run_ranks(setup.devices, measure_rank, name, shape, setup, checkpointing)
    return results[0] if "error" in results[0] else combine(results)
