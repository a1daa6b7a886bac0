"""Fills the device's budget, and empties it again before it would run out.

Note [Measured steps]
The first step runs under the leanest placement, and records the device's peak and each block's sizes. What the budget
has beyond that peak is spent as the cost model advises. Compiled layers need less than the eager ones of that step, so
a second lean step takes their peak. Each later block compares its input with the one that was measured: a smaller one
keeps more, a larger one less, and a much larger one, or a new block, makes the step a measured one again. Before each
block the memory really in use is checked too, and resident weights and kept activations give way. They also do if an op
runs out of memory, which then runs again. The other way round, blocks' inputs stay on the device once the system has no
RAM left for them. None of this changes a result.
"""

import contextlib
import math
import operator
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..memory import cuda
from ..memory.system import available_host_bytes
from ..planning.cost import FUSED_TRAFFIC, KEEP, OFFLOAD, RECOMPUTE, Hardware, Placement, UpdateCost, Workload
from ..planning.plan import FILL, FULL, Plan
from ..planning.probe import probe
from ..planning.search import best_placement, travelling_bytes
from ..torch_internals import nodes_made, off_tape
from .bare import BareRun
from .block import Block, Prefetcher
from .eviction import left_behind
from .frame import Frame
from .guests import Guests
from .quantized_source import HostCopies, QuantizedSource
from .recorder import Recorder
from .stash import Stash
from .usage import Size, Usage
from .weight import Source, Weight, Weights

_TIGHT = 0.125
"""The share that a run must have used for a backward to be at risk."""
_OUTGROWN = 1.5
_REMEMBERED = 64
_LEVELS = 4
"""Sizes are rounded up to this many levels for each doubling, and each level is planned once."""


class _Choice(NamedTuple):
    """A placement, in the engine's terms."""

    modes: dict[Block | None, str]
    products: dict[Block | None, dict[int, str]]
    resident: list[Weight]
    ahead: int
    stashes_ahead: int


class Governor:
    """Chooses the placement of each step. The runtime owns it. Where nothing streams, it only repeats the plan.

    It is either measuring, or has a placement in force, or is lean for the rest of a step. See Note [Measured steps].
    """

    def __init__(self, plan: Plan, weights: Weights, prefetcher: Prefetcher, devices: int = 1) -> None:
        """``devices`` is how many share the host."""
        self._plan, self._weights, self._prefetcher = plan, weights, prefetcher
        self._device = weights.link.device
        self._may_plan = plan.device_budget is not None and (plan.chooses_activations or plan.chooses_residents)
        self.guests = Guests(plan, weights, prefetcher, self._drop_residents)
        self.copies = HostCopies(weights.link)
        self.host_room, self._devices = 0, devices
        self.stash_room: float = math.inf
        """The RAM that stashes can have at most. A placement chooses to spend only :attr:`host_room`."""
        self.update: tuple[int, UpdateCost] | None = None
        """The number of micro-batches in a step, and the cost of its update."""
        self.first_choice: tuple[Workload, Placement] | None = None
        self._hardware: Hardware | None = None
        self._usages: dict[Block | None, Usage] = {}
        self.running: Usage | None = None
        """The record of the running block, if it is being measured."""
        self._in_block = False
        self.has_room = False
        """Whether the running block could not run out of memory, however fragmented that is."""
        self._step, self._is_counted = 0, False
        self._measures_since: int | None = None
        """The number of updates when measuring began."""
        self._takes_only_peak = False
        self._peak = self._slack = 0
        self._growth = 0.0
        self._survived: dict[float | None, float] = {}
        """By level, the largest growth that a whole step has had."""
        self._trainable: list[bool] | None = None
        """As last measured."""
        self._placements: dict[float, _Choice] = {}
        self._level: float | None = None
        """Of the placement in force. None is the leanest."""
        self._is_lean = True
        """For the rest of this step."""
        self._modes: dict[Block | None, str] = {}
        self._products: dict[Block | None, dict[int, str]] = {}
        self._resident: list[Weight] = []
        self._kept: list[weakref.ref[Frame | BareRun | Stash]] = []
        self._nodes_before = 0
        self._backwards: deque[object] = deque(maxlen=_REMEMBERED)
        """What the latest backwards that fitted began with."""

    @property
    def is_measuring(self) -> bool:
        return (
            self._measures_since is not None
            and self._is_counted
            and not (self._takes_only_peak or self.guests.is_hosting)
        )

    @property
    def is_routine(self) -> bool:
        """Whether a step as large as this one has fitted before."""
        return (
            self._measures_since is None and not self._is_lean and self._growth <= self._survived.get(self._level, -1)
        )

    @contextlib.contextmanager
    def backward(self, sizes: int) -> Iterator[bool]:
        """Gives whether a backward of torch's own ops could run out of memory because of what the plan holds.

        It cannot if memory is ample, or if it repeats one that fitted: the same placement, as many nodes, the same
        ``sizes`` of saved tensors, and as many bytes in use and in the allocator's hands.
        """
        if not self._may_plan or not (self._resident or self._kept):
            yield False
            return
        assert self._plan.device_budget is not None
        memory = cuda.allocated_bytes(self._device), cuda.reserved_bytes(self._device)
        start, slack = (self._level, nodes_made() - self._nodes_before, sizes, memory), self._slack
        is_ample = max(cuda.allocated_bytes(self._device, "peak"), self._peak) <= _TIGHT * self._plan.device_budget
        yield not (is_ample or start in self._backwards)
        if self._slack == slack and not self._is_lean and start not in self._backwards:
            self._backwards.append(start)

    # Steps

    def begin_step(self, counts: bool, trains: bool) -> None:
        """``counts`` if it is of the kind that the run is planned for: a training step, if the run ``trains``."""
        if not self._weights.streams:
            return
        if counts and trains:
            self.end_hosting()
        self.guests.begin_step(counts and trains)
        self._nodes_before = nodes_made()
        if self._is_counted and not self._is_lean:
            self._survived[self._level] = max(self._survived.get(self._level, 0), self._growth)
        self._step, self._is_counted, self._growth = self._step + 1, counts, 0.0
        self._kept = [frame for frame in self._kept if frame() is not None]
        since = self._measures_since
        if since is not None and (not trains or self._weights.policy.updates > since):
            self._end_measuring()
        if counts and (self._measures_since is None or self._takes_only_peak):
            trainable = [weight.is_trainable for weight in self._weights]
            if trainable != self._trainable:
                self._trainable, self._usages = trainable, {}
                self._begin_measuring()
        self._is_lean = self._measures_since is not None or self._trainable is None

    def _begin_measuring(self, only_peak: bool = False) -> None:
        self._go_lean()
        self._measures_since, self._takes_only_peak = self._weights.policy.updates, only_peak
        if self._may_plan:
            torch.accelerator.reset_peak_memory_stats(self._device)

    def _end_measuring(self) -> None:
        self._measures_since = None
        self._forget_placements()
        if self._may_plan and self._plan.compiles and not self._takes_only_peak:
            self._peak = 0
            self._begin_measuring(only_peak=True)

    def _forget_placements(self) -> None:
        self._placements.clear()
        self._survived.clear()
        self._backwards.clear()

    def sample(self) -> None:
        """Read the peak often, since the user may reset it."""
        if self._may_plan and self._measures_since is not None and not self.guests.is_hosting:
            # A first forward has nothing to prefetch by.
            self._peak = max(self._peak, cuda.allocated_bytes(self._device, "peak") + self._plan.window)

    def release(self) -> None:
        """Drop the resident weights' copies until they are next used, because the user's code may want the room."""
        self.end_hosting()
        self._drop_residents()

    def _drop_residents(self) -> None:
        for weight in self._resident:
            weight.leave_device()
        self._prefetcher.release()

    def end_hosting(self) -> None:
        """See Note [Guests]. They are no part of a step's peak."""
        if self.guests.leave() and self._measures_since is not None:
            torch.accelerator.reset_peak_memory_stats(self._device)

    # Blocks

    def enter(self, block: Block, arguments: Sequence[Any], in_step: bool) -> str:
        """What should happen to the activations of a block that is starting. Call as host."""
        self._in_block, self.has_room = True, False
        size, usage = Size.of(arguments), self._usages.get(block)
        growth = math.inf if usage is None else size.over(usage.size)
        if growth > _OUTGROWN and (self._measures_since is None or self._takes_only_peak):
            if self._is_counted and in_step:
                self._begin_measuring()
            else:
                self._go_lean()
        if self.is_measuring and in_step:
            self.running = self._usage_of(block, size)
        elif not self._is_lean and usage is not None:
            self._growth = max(self._growth, growth)
            if self._may_plan:
                self._place(2 ** (math.ceil(math.log2(self._growth) * _LEVELS - 1e-9) / _LEVELS))
                self._check_room(math.ceil(self._peak * max(self._growth, 1)), usage.entry)
        return self._modes.get(block, self._plan.activations)

    def products(self, block: Block) -> Mapping[int, str]:
        """See Note [Spared products]."""
        return self._products.get(block, {})

    def has_ram(self, size: int) -> bool:
        """Whether a stash of that size should leave. If not, the device has a better chance than the system."""
        link, policy = self._weights.link, self._weights.policy
        if not (self._may_plan and self._plan.chooses_activations) or link.pool.has_free(size):
            return True
        policy.review_room(size)
        if link.pool.size + self.copies.size + size <= self.stash_room and size <= available_host_bytes():
            return True
        self.copies.give_up()
        return link.pool.size + size <= self.stash_room and size <= available_host_bytes()

    def allow_copies(self, size: int) -> bool:
        """Whether that many bytes fit. See Note [Quantized copies]."""
        if fits := size <= self.host_room:
            self.copies.room, self.host_room = size, self.host_room - size
        return fits

    def _usage_of(self, block: Block, size: Size) -> Usage | None:
        """Where to record. A block keeps the record of its largest micro-batch."""
        usage = self._usages.get(block)
        if usage is not None and usage.step == self._step:
            usage.size = Size(*map(max, usage.size, size))
            return usage
        if usage is not None and size.over(usage.size) <= 1:
            return None
        usage = self._usages[block] = Usage(size, self._step, cuda.allocated_bytes(self._device))
        return usage

    def note_weight(self, source: Source, flops: float = 0, recomputed: bool = False) -> None:
        """Call while measuring. Weights that are used between blocks count as one more block."""
        usage = self.running if self._in_block else self._usages.setdefault(None, Usage(Size(1, 1), self._step, 0))
        if usage is not None and usage.step == self._step:
            usage.flops[source] = usage.flops.get(source, 0) + flops
            usage.extra_flops += flops * recomputed

    @contextlib.contextmanager
    def closing(self, recorder: Recorder | None, arguments: Sequence[Any]) -> Iterator[None]:
        """Wraps the moment when a block's activations leave, and measures them if that is due."""
        if recorder is None or (usage := self.running) is None:
            yield
            return
        # Of a KV cache, the earlier layers' tensors have been evicted, and are not found here.
        usage.saved += recorder.held_bytes(group[0] for group in left_behind(arguments, self._device))
        yield
        if recorder.tape is not None:
            usage.add(recorder.tape, recorder.replay)
        usage.inputs += max(recorder.offloaded, recorder.stashed)

    def leave(self) -> None:
        self.running, self._in_block = None, False
        self.sample()

    def keep(self, frame: Frame | BareRun | Stash) -> None:
        """Its activations stay on the device, unless their room is needed."""
        if self._plan.chooses_activations:
            self._kept.append(weakref.ref(frame))

    # Placing

    def workload(self, growth: float = 1.0) -> Workload:
        plan = self._plan

        def modes(block: Block | None) -> tuple[str, ...]:
            if block is None or not plan.chooses_activations:
                return (plan.activations if block else KEEP,)
            return (RECOMPUTE, OFFLOAD, KEEP) if block.replayable else (OFFLOAD, KEEP)

        def flops_per_byte(block: Block | None) -> float:
            fused = FUSED_TRAFFIC if plan.compiles and block and block.is_layer else 1
            return self._hardware.flops / self._hardware.bandwidth * fused if self._hardware else 0

        gain = self._hardware.gain if self._hardware else 1
        blocks = [
            usage.cost(growth, modes(block), flops_per_byte(block), gain) for block, usage in self._usages.items()
        ]
        return Workload(blocks, plan.window, *self.update or ())

    def placement(self, growth: float = 1.0) -> Placement:
        assert self._plan.device_budget is not None
        if self._hardware is None:
            products = [
                (flops, source.dtype) for usage in self._usages.values() for source, flops in usage.flops.items()
            ]
            flops, dtype = max(products, key=lambda product: product[0], default=(0, torch.float32))
            for weight in self._weights:  # The update would take the RAM's bandwidth.
                weight.await_update()
            with off_tape():
                sources = (source for usage in self._usages.values() for source in usage.flops)
                kind = next((source.form.kind for source in sources if isinstance(source, QuantizedSource)), None)
                alone = probe(self._weights.link, self._plan.window, dtype if flops else torch.float32, kind)
            self._hardware = replace(alone, ram=alone.ram * self._devices, devices=self._devices)
        spare = int(FILL * self._plan.device_budget - self._peak * max(growth, 1)) - self._slack
        workload, residents = self.workload(growth), self._plan.chooses_residents
        # The room is half of the spare RAM, so half of the inputs come out of it.
        host = max(self.host_room - sum(block.inputs for block in workload.blocks) // 2, 0)
        return best_placement(workload, self._hardware, spare, host, residents=residents)

    def _place(self, level: float) -> None:
        if level == self._level and level in self._placements:
            return
        if level not in self._placements:
            placement, usages = self.placement(level), list(self._usages.values())
            resident = [source.weight for index in sorted(placement.resident) for source in usages[index].flops]
            modes = dict(zip(self._usages, placement.activations, strict=True))
            blocks, workload = list(self._usages), self.workload(level)
            products = {
                blocks[i]: {p.place: mode for p, mode in each.items()} for i, each in placement.products.items()
            }
            travelling = travelling_bytes(workload, placement)
            self._placements[level] = _Choice(modes, products, resident, placement.ahead, travelling)
            self.first_choice = self.first_choice or (workload, placement)
        self._level, prefetcher = level, self._prefetcher
        self._modes, self._products, resident, prefetcher.ahead, prefetcher.stashes_ahead = self._placements[level]
        self._set_resident(resident)

    def _set_resident(self, weights: list[Weight]) -> None:
        for weight in set(self._resident).difference(weights):
            weight.set_resident(False)
        for weight in weights:
            weight.set_resident(True)
        self._resident = weights

    def _check_room(self, peak: int, entry: int) -> None:
        assert self._plan.device_budget is not None
        if cuda.reserved_bytes(self._device) + 2 * peak <= FULL * self._plan.device_budget:
            self.has_room = self.is_routine
        elif excess := self.make_room(peak - entry):
            self._slack += excess
            self._forget_placements()

    def give_way(self) -> bool:
        """Give up all that the plan holds, and plan less from now on. Returns whether it held any. Call as host."""
        had_guests = self.guests.give_way()
        if not self._may_plan or (self._is_lean and not self._kept):
            return had_guests
        assert self._plan.device_budget is not None
        self._go_lean(beyond_ram=(step := int((1 - FILL) * self._plan.device_budget)))
        self._prefetcher.release()
        self._slack += step
        self._forget_placements()
        return True

    def make_room(self, need: int) -> int:
        """Give up what the plan holds until ``need`` more bytes fit. Returns how many were missing. Call as host."""
        if not self._may_plan or not (self._resident or self._kept) or self.guests.is_hosting:
            return 0
        assert self._plan.device_budget is not None
        limit = int(FULL * self._plan.device_budget) - need
        excess = cuda.allocated_bytes(self._device) - limit
        if excess > 0:
            self._go_lean(limit)
        return max(excess, 0)

    def _go_lean(self, enough: int = -1, beyond_ram: int = 0) -> None:
        """Kept activations leave, the oldest first, until no more than ``enough`` is in use.

        Of the stashes that the RAM has no room for, only ``beyond_ram`` bytes do.
        """
        self._is_lean, self._level, self._modes, self._products = True, None, {}, {}
        self._prefetcher.ahead, self._prefetcher.stashes_ahead = self._plan.window, 0
        self._set_resident([])
        staying = []
        while self._kept and cuda.allocated_bytes(self._device) > enough:
            kept = (reference := self._kept.pop(0))()
            if isinstance(kept, Stash) and not self.has_ram(kept.nbytes):
                if beyond_ram <= 0:
                    staying.append(reference)
                    continue
                beyond_ram -= kept.nbytes
            if kept is not None:
                with off_tape(), contextlib.suppress(torch.OutOfMemoryError):
                    if isinstance(kept, Stash):
                        kept.offload(self._weights.policy.review_room)
                    else:
                        frame = kept.hooked() if isinstance(kept, BareRun) else kept
                        Recorder(self._weights, frame=frame).offload_saved()
                self._weights.link.retire()
        self._kept[:0] = staying

    @property
    def staying_bytes(self) -> int:
        """Of the stashes that are on the device."""
        return sum(kept.nbytes for kept in map(operator.call, self._kept) if type(kept) is Stash and kept.will_move)

    def close(self) -> None:
        self.copies.give_up()
        self.guests.leave()
        self._usages, self._placements, self._modes, self._products, self._resident = {}, {}, {}, {}, []
