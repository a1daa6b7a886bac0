"""The process group that several ranks need, and FSDP2 and DeepSpeed even on one. It listens on loopback only."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

import torch
import torch.distributed as dist

PARAMETER_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
"""What both compute in for each precision. Their master weights are always fp32."""


def obstacle(device: torch.device, precision: str) -> str | None:
    """Why a peer that needs a process group cannot run, if it cannot."""
    if device.type not in ("cpu", "cuda"):
        return f"needs CUDA or CPU, not {device.type}"
    if sys.platform == "win32" or not dist.is_available():
        return "needs torch.distributed on Linux or macOS"
    if precision not in PARAMETER_DTYPES:
        return f"needs one of {', '.join(PARAMETER_DTYPES)}, not {precision}"
    return None


@contextlib.contextmanager
def one_rank(device: torch.device) -> Iterator[None]:
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK=str(device.index or 0))
    with tempfile.TemporaryDirectory() as folder:
        join(device, folder, rank=0, size=1, with_host=True)
        try:
            yield
        finally:
            dist.destroy_process_group()


def join(device: torch.device, folder: str, rank: int, size: int, with_host: bool) -> None:
    """The ranks find each other through ``folder``. Peers that offload exchange host tensors too."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_IB_DISABLE="1")
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    if with_host and device.type != "cpu":
        backend = f"cpu:gloo,{device.type}:{backend}"
    store = dist.FileStore(os.path.join(folder, "store"), size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
