"""Prints what the machine has as JSON. It has a process to itself, so that the check holds no device memory."""

import contextlib
import json
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

PACKAGES = ("torch", "lightning", "numba", "triton", "transformers", "deepspeed", "pytest", "pytest-xdist")


def version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def free_ram():
    """A container sees the whole machine's RAM, but may use only its own limit."""
    import psutil

    limits = [psutil.virtual_memory().available]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def cores():
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return max(1, min(count, quota // period))
    return count


def processor():
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.processor() or platform.machine()


def describe(device):
    import torch

    from lightning_megatrain.kernels.quantizing import BY_NAME, refusal

    if device == "sim":
        import simdevice  # noqa: F401
    elif not torch.cuda.is_available():
        sys.exit(f'torch {torch.__version__} sees no CUDA GPU. ARGS="--device sim" rehearses on the simulated device.')
    free, total = torch.accelerator.get_memory_info(0)
    return {
        "device": "simulated" if device == "sim" else torch.cuda.get_device_name(0),
        "device_free": free,
        "device_total": total,
        "formats": [name for name, kind in BY_NAME.items() if not refusal(kind, torch.device(device, 0))],
        "processor": processor(),
        "cores": cores(),
        "threads": min(cores(), torch.get_num_threads()),
        "ram_free": free_ram(),
        "system": platform.platform(),
        "versions": {"python": platform.python_version(), "CUDA": torch.version.cuda}
        | {package: version(package) for package in PACKAGES},
    }


if __name__ == "__main__":
    print(json.dumps(describe(sys.argv[1])))
