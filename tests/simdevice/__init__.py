"""A simulated accelerator, ``torch.device("sim")``, for testing multi-stream code without a GPU.

Importing this package registers the device for the rest of the process and makes it the one that
``torch.accelerator`` and ``pin_memory`` refer to. Import it before the first ``backward()``.

Ops give the CPU's results (16-bit matrix products to rounding).
Unordered use of memory raises a ``RuntimeError`` that starts with
"sim race"; fresh memory holds random bytes, and a download that the host has not waited for reads as NaN.

The first import compiles one C++ file, which needs a C++20 compiler and ``ninja``.
"""

import importlib
from dataclasses import dataclass

import torch

from ._build import load_extension

__all__ = ["DEVICE", "Counters", "configure", "counters", "registered_bytes", "reset_counters"]


@dataclass(frozen=True)
class Counters:
    """What the device did since :func:`reset_counters`. Times are virtual. See ``host_time.py`` for the host's."""

    upload_bytes: int
    download_bytes: int
    flops: int
    """Of matrix products, convolutions and attention."""
    kernels: int
    host_syncs: int
    """Calls that block the host: ``synchronize``, ``item``, ``nonzero``, blocking copies and the like."""
    pageable_copies: int
    """Copies whose host side was not dense pinned memory."""
    compute_seconds: float
    upload_seconds: float
    download_seconds: float
    elapsed_seconds: float
    """Until the last stream finishes; less than the sum of the three above when they overlap."""


def configure(
    *,
    memory_bytes: int = 80 * 2**30,
    link_bytes_per_second: float = 25e9,
    memory_bytes_per_second: float = 2e12,
    flops_per_second: float = 300e12,
    registrable_bytes: int = 2**62,
    launch_seconds: float = 0.0,
) -> None:
    """Describe the hardware. Arguments left out go back to their defaults.

    A kernel takes the longer of its arithmetic and its memory traffic, and costs the host ``launch_seconds``.
    Registering host memory fails once it would pass ``registrable_bytes``, as it does under WSL2.
    """
    if min(memory_bytes, link_bytes_per_second, memory_bytes_per_second, flops_per_second) <= 0:
        raise ValueError("the memory size and all rates must be positive")
    torch.ops.simdevice.configure(
        memory_bytes,
        link_bytes_per_second,
        memory_bytes_per_second,
        flops_per_second,
        registrable_bytes,
        launch_seconds,
    )


def registered_bytes() -> int:
    """How much host memory is registered now."""
    return torch.ops.simdevice.registered_bytes()


def reset_counters() -> None:
    """Wait for all streams, raising any race not yet reported, and start counting from zero."""
    torch.ops.simdevice.reset_counters()


def counters() -> Counters:
    """Read the counters. This does not synchronise, so it hides no race."""
    *counts, compute, upload, download, elapsed = torch.ops.simdevice.read_counters()
    return Counters(*map(int, counts), compute, upload, download, elapsed)


torch.utils.rename_privateuse1_backend("sim")
load_extension()
torch._register_device_module("sim", importlib.import_module("._device_module", __name__))
configure()

DEVICE = torch.device("sim", 0)
