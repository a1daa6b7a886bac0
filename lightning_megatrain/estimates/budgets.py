"""Fits a run that is about to start into the device's and the host's budgets, or refuses it."""

import mmap
import warnings
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn
from torch.optim import Optimizer

from ..config import AUTO, MegaTrainConfig
from ..distributed.team import Team
from ..engine.discovery import find_blocks, match_blocks
from ..engine.gradient import GradientRoom
from ..memory import cuda, scratch
from ..memory.arena import HostMemory, Purpose
from ..memory.disk import Disk
from ..memory.link import ring_size
from ..memory.system import available_host_bytes, resident_bytes
from ..optim.members import is_known
from ..planning.host import HostPlan, HostSize, plan_host
from ..planning.plan import RAM_MARGIN, BlockSize, budget_for, plan_streaming, plan_unified
from ..tensors.packing import Formats
from .sizing import block_size, fixed_bytes, held_bytes, host_size


class Budgets:
    """The runtime owns it. Making it finds the blocks and checks the device. :meth:`check_host` comes later."""

    def __init__(
        self, module: nn.Module, device: torch.device, config: MegaTrainConfig, team: Team | None, **mode: bool
    ) -> None:
        """``mode`` says whether precision is ``mixed``, and whether the run is ``training``."""
        self._module, self._device, self._config, self._team, self._mode = module, device, config, team, mode
        self.streams, self.neighbours = not cuda.shares_host_memory(device), len(team.neighbours) if team else 1
        self.has_mirrors, self.lands = mode["mixed"] and self.streams, False
        """``lands``: each gradient is followed by an update, and then zeroed. See Note [Landing in the mirror]."""
        self._disk: Disk | None = None
        self.stash_room = 0
        """What the system has for this rank's stashes, once the state has taken its part. The budget may be less."""
        free = cuda.free_device_bytes(device, whole=config.device_memory != AUTO) if self.streams else None
        budget = budget_for(config.device_memory, free) if self.streams else None
        if config.blocks == AUTO:
            # A block's weights and gradients should leave half of the device to its activations.
            self.blocks = find_blocks(module, lambda m: budget is not None and self._size("", "", m).need > budget // 2)
        else:
            self.blocks = match_blocks(module, config.blocks)
        self.plan = plan_unified(config)
        if self.streams:
            sizes = [self._size(block.name, block.kind, block.module) for block in self.blocks]
            self.plan = plan_streaming(config, sizes, fixed_bytes(module), budget)

    def _size(self, name: str, kind: str, module: nn.Module) -> BlockSize:
        size = block_size(name, kind, module, **self._mode)
        if self._team is None:
            return size
        widened = block_size(name, kind, module, **self._mode | {"mixed": False}).gradients  # To be reduced.
        return replace(size, gradients=size.gradients + widened)

    def check_host(
        self, memory: HostMemory, formats: Formats, states: Mapping[Optimizer, int], has_one_backward: bool
    ) -> tuple[HostPlan, GradientRoom, int]:
        """``states`` has each optimizer's bytes. Also returns the RAM that this rank may give to activations."""
        config, is_ours = self._config, {optimizer: is_known(optimizer) for optimizer in states}
        gradients = config.gradients if states else None
        self.lands = gradients == "keep" and has_one_backward and all(is_ours.values())
        gradients = ("cover" if self._team else "land") if self.lands else gradients
        size = host_size(
            self._module, formats, mirrors=self.has_mirrors, gradients=gradients, state=sum(states.values())
        )
        state = sum(size for optimizer, size in states.items() if is_ours[optimizer])
        # With one memory, the forward reads the weights where they are. On MPS, the state is the device's too.
        movable = replace(size, state=state) if self.streams else HostSize(state=state * (self._device.type == "cpu"))
        available = self._available_bytes()
        if self._team is not None:
            available, movable = self._team.gather("plans its memory", available)[0], replace(movable, mirrors=0)
        host = plan_host(config, size, available, movable)
        if config.disk is not None:
            self._spill(memory, config.disk, host.on_disk)
        spare, ring = host.budget - host.in_ram, ring_size(self.plan.window)
        self.stash_room = (int((1 - RAM_MARGIN) * available) - host.in_ram + size.passing) // self.neighbours - ring
        room = GradientRoom(size.kept_gradients, spare, host.budget, untouched=size.state + size.gradients)
        return host, room, (spare - room.size * room.is_in_budget) // (2 * self.neighbours)

    def _available_bytes(self) -> int:
        claimed = self.neighbours * cuda.claim_on_host(self._device, self.plan.device_budget)
        resident = resident_bytes() + cuda.hidden_host_bytes(self._device)
        return max(available_host_bytes() - claimed, 0) + min(held_bytes(self._module), resident)

    def _spill(self, memory: HostMemory, folder: str, size: HostSize) -> None:
        state = -(-size.state // self.neighbours)  # Each owner makes its own state, and the leader all else.
        size = replace(size, state=state) if self._team is None or self._team.is_leader else HostSize(state=state)
        disk = self._disk = Disk(folder)
        if size.total:
            if scratch.is_in_ram(disk.folder):
                warnings.warn(f"megatrain: `disk` is {folder!r}, which lies in RAM and so saves none.", stacklevel=2)
            # Each tensor takes whole pages, and each purpose may go over its share by one tensor.
            sizes = [parameter.nbytes for parameter in self._module.parameters() if not nn.parameter.is_lazy(parameter)]
            disk.reserve(size.total + 3 * max(sizes) + 5 * mmap.PAGESIZE * len(sizes))
        shares = {Purpose.STATE: size.state, Purpose.WEIGHTS: size.weights}
        memory.spill(disk, shares | {Purpose.TRANSFERS: size.gradients + size.mirrors})

    def close(self) -> None:
        if self._disk is not None:
            self._disk.close()
