"""``megatrain doctor``."""

import argparse
import json
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from rich import box
from rich.table import Table

from ..estimates.machine import gain, measure
from ..kernels.quantizing import BY_NAME
from ..memory import cuda
from ..memory.cores import threads_alone
from ..memory.system import available_host_bytes
from ..units import format_count, format_size
from .bench.agreement import compare_losses
from .devices import resolve
from .self_check import losses_both_ways
from .terminal import console, quiet

_SLOW_LINK, _SLOW_RAM, _LITTLE_RAM = 15e9, 25e9, 16 * 2**30
_EXACT_BYTES, _LEAN_BYTES = 14.1, 2.8
"""For each parameter."""


def run(arguments: argparse.Namespace) -> int:
    with quiet(), console(stderr=True).status("Measuring this machine, and training a tiny model"):
        device, precision = resolve(arguments.accelerator, cuda.fastest_precision(arguments.accelerator))
        facts = _facts(device)
        facts["self_check"] = _self_check(arguments.accelerator, precision, device)
    facts["findings"] = list(findings(facts))
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        screen = console()
        screen.print(_table(facts))
        for line in facts["findings"] or ["Nothing here would hold a run back."]:
            screen.print(f"- {line}")
    return int(not facts["self_check"]["passed"])


def _facts(device: torch.device) -> dict[str, Any]:
    measured = measure(device)
    card = measured.card
    return {
        "torch": torch.__version__,
        "accelerator": device.type,
        "device": card.name,
        "has_cuda_build": torch.version.cuda is not None,
        "precision": card.precision,
        "flops_per_second": card.flops,
        "matmul_gains": {name: gain(device, name) for name in BY_NAME},
        "free_device_bytes": card.memory,
        "upload_bytes_per_second": measured.upload,
        "download_bytes_per_second": measured.download,
        "pins": measured.pins,
        "pcie_width": pcie_width(cuda.bus_address(device)),
        "ram_bytes_per_second": card.ram,
        "threads": threads_alone(),
        "free_host_bytes": available_host_bytes(),
        "host_bytes": psutil.virtual_memory().total,
    }


def pcie_width(bus_address: str | None, root: Path = Path("/")) -> list[int] | None:
    """The PCIe lanes that a card has, and the most that it could use."""
    folder = root / "sys/bus/pci/devices" / str(bus_address)
    try:
        return [int((folder / f"{which}_link_width").read_text()) for which in ("current", "max")]
    except (OSError, ValueError):
        return None


def _self_check(accelerator: str, precision: str, device: torch.device) -> dict[str, Any]:
    try:
        losses = losses_both_ways(accelerator, precision, device)
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        return {"passed": False, "summary": summary, "traceback": traceback.format_exc()}
    agreement, ours = compare_losses(losses, precision, lossy=False), losses["megatrain"]
    difference = agreement["differences"]["megatrain"]
    summary = f"loss {ours[0]:.3f} to {ours[-1]:.3f}, " + (
        f"within {difference:.0e} of plain Lightning's" if difference else "as plain Lightning's"
    )
    return {"passed": not agreement["disagree"] and ours[-1] < ours[0], "summary": summary}


def findings(facts: dict[str, Any]) -> Iterator[str]:
    if not facts["self_check"]["passed"]:
        yield "The self-check FAILED, so do not train here. Please report the output of `megatrain doctor --json`."
    if facts["accelerator"] == "cpu":
        cause = "torch sees none" if facts["has_cuda_build"] else "this build of torch has no CUDA"
        yield f"No GPU is in use ({cause}). On a CPU, only models of a few hundred million parameters are practical."
    if facts["upload_bytes_per_second"] is not None:
        yield from _link_findings(facts)
    if facts["precision"] == "16-mixed":
        yield "The card has no bf16. Use precision='16-mixed', or '32-true' with the lean preset."
    if (free := facts["free_host_bytes"]) < max(_LITTLE_RAM, facts["host_bytes"] / 2):
        sizes = (format_count(int(free / each)) for each in (_EXACT_BYTES, _LEAN_BYTES))
        yield "Little RAM is free: at most {} parameters fit under exact, and {} under lean.".format(*sizes)
    if facts["ram_bytes_per_second"] < _SLOW_RAM:
        yield (
            f"The RAM moves only {_rate(facts['ram_bytes_per_second'])} (threads: {facts['threads']}), so updates are "
            "slow. Raise accumulate_grad_batches, unset OMP_NUM_THREADS, or fill more memory channels."
        )


def _link_findings(facts: dict[str, Any]) -> Iterator[str]:
    link = min(facts["upload_bytes_per_second"], facts["download_bytes_per_second"])
    if facts["pcie_width"] and facts["pcie_width"][0] < facts["pcie_width"][1]:
        yield "The PCIe link is narrow: {} of the card's {} lanes. Try the slot nearest the CPU.".format(
            *facts["pcie_width"]
        )
    if link < _SLOW_LINK:
        yield (
            f"The link is slow: {_rate(link)}, where PCIe 4 with 16 lanes gives 25 GB/s. A micro-batch needs "
            f"{facts['flops_per_second'] / link:,.0f} tokens to hide it."
        )
    if not facts["pins"]:
        yield "The driver refuses to pin memory, as it does under WSL2. Transfers take an extra copy on the host."


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:.1f} GB/s"


def _table(facts: dict[str, Any]) -> Table:
    table, check = (
        Table("Measured", f"torch {facts['torch']}", box=box.SIMPLE_HEAD, pad_edge=False),
        facts["self_check"],
    )
    free = "" if facts["free_device_bytes"] is None else f", {format_size(facts['free_device_bytes'])} free"
    table.add_row("device", f"{facts['device']}{free}")
    table.add_row("matmul", f"{facts['flops_per_second'] / 1e12:.3g} TFLOPS in {facts['precision']}")
    gains = (
        f"no {name}" if times is None else f"{times:.1f} times that in {name}"
        for name, times in facts["matmul_gains"].items()
    )
    table.add_row("8-bit matmul", ", ".join(gains))
    if facts["upload_bytes_per_second"] is None:
        table.add_row("link, pinning", "not needed, since the device shares the host's memory")
    else:
        rates = (_rate(facts[f"{way}_bytes_per_second"]) for way in ("upload", "download"))
        table.add_row("link", "{} up, {} down".format(*rates))
        table.add_row("pinning", "works" if facts["pins"] else "refused")
    table.add_row("RAM", f"{format_size(facts['free_host_bytes'])} free of {format_size(facts['host_bytes'])}")
    table.add_row("RAM bandwidth", f"{_rate(facts['ram_bytes_per_second'])} (threads: {facts['threads']})")
    table.add_row("self-check", f"{'passed' if check['passed'] else 'FAILED'}: {check['summary']}")
    return table
