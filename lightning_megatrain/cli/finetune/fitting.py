"""Whether a fine-tune fits this machine, before any weight is loaded."""

import argparse

import torch

from ...config import AUTO, MegaTrainConfig, resolve_config
from ...estimates.estimate import Estimate, estimate
from ...estimates.model import Model
from ...estimates.report import PREFERRED, on_this_machine, settings_of
from ...estimates.work import Batch
from ...kernels.fused import are_fused
from ...torch_internals import has_triton
from ...units import format_size
from ..plan import way_out


def settings_for(flags: argparse.Namespace, preset: str, model: Model, device: torch.device) -> MegaTrainConfig:
    """Under a preset that rounds nothing, a settings file decides how frozen weights are held."""
    ours, filed = settings_of(preset, model), resolve_config(preset, flags.config, {})
    if ours.get("frozen_weights") == "bf16" and filed.frozen_weights != "native":
        ours = {}
    compiles = are_fused(device.type) and has_triton()
    return resolve_config(
        preset, flags.config, ours | {"host_memory": flags.host_memory, "matmul": flags.matmul}, compile=compiles
    )


def fitting(flags: argparse.Namespace, model: Model, device: torch.device, batch: Batch) -> Estimate:
    """Refuses a preset that does not fit, and names one that would."""
    settings = settings_for(flags, flags.preset, model, device)
    machine = on_this_machine(
        device, flags.devices, None if settings.host_memory == AUTO else int(settings.host_memory), settings.matmul
    )
    own = estimate(settings, model, machine, batch)
    if own.fits or (own.lacks == "RAM" and settings.disk is not None):
        return own
    others = {
        preset: estimate(settings_for(flags, preset, model, device), model, machine, batch) for preset in PREFERRED
    }
    advice = f"No preset fits. {way_out(PREFERRED[-1], others[PREFERRED[-1]], flags.lora is not None)}"
    if preset := next((preset for preset, other in others.items() if other.fits), None):
        size = format_size(others[preset].host_bytes)
        advice = f"Pass --preset {preset}, which needs {size} and is lossy."
    need, room, where = own.host_bytes, machine.host_memory, "RAM"
    if own.lacks == "GPU":
        need, room, where = own.device_bytes, machine.card.memory or 0, "GPU memory"
    raise MemoryError(
        f"The {flags.preset} preset needs about {format_size(need)} of {where}, and there is {format_size(room)}. "
        f"{advice}"
    )
