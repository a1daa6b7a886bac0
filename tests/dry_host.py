"""The host of a dry run at full size: any amount of RAM, and kernels that count their bytes and compute nothing.

All large host tensors are mappings of the same pages, so an 8B model takes the RAM of its largest tensor.
"""

import contextlib
import mmap
import os
import resource
import weakref
from unittest import mock

import torch

from lightning_megatrain.estimates.peaks import RUNTIME
from lightning_megatrain.memory import arena, pages
from lightning_megatrain.optim.fold import Folder

_SMALL, _LARGEST, _MOST_PRIVATE = 2**21, 2**35, 9 * 2**30


class DryHost:
    """For a process that ends without the strategy's teardown, which would copy every weight."""

    def __init__(self, ram, hardware):
        self.ram, self.hardware, self.traffic, self.held, self.peak = ram, hardware, 0, RUNTIME["cuda"], 0
        self._file = os.memfd_create("dry host")
        os.ftruncate(self._file, _LARGEST)

    def fill(self, module):
        """Give memory to a module on the meta device."""
        for parameter in module.parameters():
            if parameter.nbytes > _SMALL:
                data = torch.frombuffer(mmap.mmap(self._file, parameter.nbytes), dtype=parameter.dtype)
                pages.in_ram.add(data.untyped_storage())
            else:
                data = torch.zeros(parameter.numel(), dtype=parameter.dtype)
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(data.view(parameter.shape), parameter.requires_grad))

    def _hold(self, owner, size):
        self.held += size
        self.peak = max(self.peak, self.held)
        weakref.finalize(owner, lambda: setattr(self, "held", self.held - size))
        return owner

    @contextlib.contextmanager
    def installed(self):
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_PRIVATE, _MOST_PRIVATE))  # A stray copy raises.
        allocate_pinned, take_squares = arena.allocate_pinned, Folder._take_squares  # Those are stale bytes.

        def new_arena(_, size, purpose):
            size += -size % mmap.PAGESIZE
            return self._hold(arena.Arena(self._file if size > _SMALL else -1, size), size)

        def run(_, tasks, traffic=0):
            self.traffic += traffic
            return [0.0] * len(tasks)

        patches = {
            "memory.arena.HostMemory.new_arena": new_arena,
            "memory.ring.allocate_pinned": lambda device, size: self._hold(allocate_pinned(device, size), size),
            "memory.workers.Workers.run": run,
            "memory.pages.copy_and_release": lambda target, source: target,
            "engine.gradient.available_host_bytes": lambda: self.ram - self.held,
            "engine.governor.available_host_bytes": lambda: self.ram - self.held,
            "engine.governor.probe": lambda *_: self.hardware,
            "estimates.budgets.Budgets._available_bytes": lambda _: self.ram - RUNTIME["cuda"],
            "optim.fold.Folder._take_squares": lambda *given: ([1.0] * len(take_squares(*given)[0]), False),
            "plugins.strategy._MegaTrain.teardown": lambda _: None,
        }
        with contextlib.ExitStack() as stack:
            for name, value in patches.items():
                stack.enter_context(mock.patch(f"lightning_megatrain.{name}", value))
            yield
