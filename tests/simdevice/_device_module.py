"""Becomes ``torch.sim``: the functions PyTorch looks up on a device's module, as it does on ``torch.cuda``."""

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace

import torch
from torch.types import Device

# torch.utils.checkpoint replays the device's random numbers only if this is set.
_initialized = True

default_generator: torch.Generator = torch.ops.simdevice.default_generator()


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def device(device: Device) -> AbstractContextManager[None]:
    return nullcontext()


def synchronize(device: Device = None) -> None:
    torch.accelerator.synchronize(device)


def cudart() -> SimpleNamespace:
    """The calls of CUDA's runtime that pin existing memory. They return an error code and never raise."""
    return SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: torch.ops.simdevice.register_host(address, size),
        cudaHostUnregister=torch.ops.simdevice.unregister_host,
    )


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    torch.ops.simdevice.set_memory_fraction(fraction)


def get_per_process_memory_fraction(device: Device = None) -> float:
    return torch.ops.simdevice.memory_fraction()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def manual_seed(seed: int) -> None:
    default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: Device = None) -> torch.Tensor:
    return default_generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    default_generator.set_state(new_state)
