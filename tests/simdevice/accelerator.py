"""Lightning support: ``Trainer(accelerator="sim", strategy=SingleDeviceStrategy("sim:0"))``."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.plugins import MixedPrecision

from . import DEVICE, batch_norm, collectives  # noqa: F401


class SimAccelerator(Accelerator):
    """The simulated device. Importing this module registers it under the name ``"sim"``."""

    def setup(self, trainer: Trainer) -> None:
        # Lightning points precision="bf16-mixed" at CUDA for any accelerator it does not know,
        # which would silently train in float32.
        plugin = trainer.precision_plugin
        if isinstance(plugin, MixedPrecision):
            plugin.device = DEVICE.type
            if plugin.scaler is not None and not plugin.scaler.is_enabled():
                plugin.scaler = torch.amp.GradScaler(DEVICE.type)

    def setup_device(self, device: torch.device) -> None:
        # Likewise, strategy="auto" picks the CPU for an unknown accelerator.
        if device.type != DEVICE.type:
            raise ValueError(f"the strategy's device is {device}; pass strategy=SingleDeviceStrategy('{DEVICE}')")

    def teardown(self) -> None:
        pass

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        return dict(torch.accelerator.memory_stats())

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> int:
        """Each process has a simulated device of its own, and calls it ``sim:0``."""
        return 1 if devices in (-1, "auto") else len(devices) if isinstance(devices, list) else int(devices)

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [DEVICE] * devices

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return DEVICE.type


AcceleratorRegistry.register(SimAccelerator.name(), SimAccelerator, description="Simulated accelerator")
