"""The cost model: how long a step takes under a placement. It needs only sizes and rates, and no model or device.

A forward or a backward lasts as long as the busiest of the device, the link's two directions, the host's RAM, the
thread that launches kernels, and what joins the devices and the machines. Work is that of one device.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

KEEP, OFFLOAD, RECOMPUTE = "keep", "offload", "recompute"
EARLY, FOLDED, LATE, EXPOSED = "early", "folded", "late", "exposed"
COMPUTE, LINK, RAM, LAUNCHES, FABRIC, NETWORK = "compute", "link", "RAM", "launches", "fabric", "network"


@dataclass(frozen=True)
class Hardware:
    """Rates are per second."""

    flops: float
    link: float
    """Bytes each way."""
    ram: float
    """Bytes, shared by the link and the host's own work."""
    launch: float = 25e-6
    """The seconds that Python and the driver take to start one kernel."""
    devices: int = 1
    """In each machine. They share its RAM, and divide its update."""
    machines: int = 1
    fabric: float | None = None
    """Bytes each way between a machine's devices, as over NVLink. Without it, they go through the host."""
    network: float = math.inf
    """Bytes each way, for each machine."""
    bandwidth: float = math.inf
    """Bytes, in the device's own memory."""
    gain: float = 1
    """How many times as fast the run's 8-bit products are."""


@dataclass(frozen=True)
class Work:
    flops: float = 0
    up: float = 0
    down: float = 0
    host: float = 0
    """The bytes that host kernels read and write."""
    launches: float = 0
    fabric: float = 0
    network: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __truediv__(self, parts: int) -> "Work":
        return Work(*(each / parts for each in vars(self).values()))

    def times(self, hardware: Hardware) -> dict[str, float]:
        """How long it keeps each part of the hardware busy."""
        detour = self.fabric if hardware.fabric is None else 0
        return {
            COMPUTE: self.flops / hardware.flops,
            LINK: (max(self.up, self.down) + detour) / hardware.link,
            RAM: hardware.devices * (self.up + self.down + self.host + 2 * detour) / hardware.ram,
            LAUNCHES: self.launches * hardware.launch,
            FABRIC: self.fabric / (hardware.fabric or math.inf),
            NETWORK: hardware.devices * self.network / hardware.network,
        }

    def seconds(self, hardware: Hardware) -> float:
        return max(self.times(hardware).values())


FUSED_TRAFFIC = 0.3
"""The share of the traffic between a layer's products that ``compile: true`` leaves. From Llama, in a dry run."""


class Product(NamedTuple):
    """A matrix product, a convolution or attention, whose result a recompute needs."""

    place: int
    """Among the products of its block."""
    flops: float
    size: int


def costliest(products: Iterable[Product]) -> tuple[Product, ...]:
    """Those that are worth planning for. A loop over experts has hundreds, and each is small."""
    return tuple(sorted(products, key=lambda product: -product.flops)[:16])


@dataclass(frozen=True)
class BlockCost:
    """For one micro-batch. Sizes are bytes."""

    weights: int
    """As they travel."""
    held: int
    """The same weights, as they lie on the device."""
    flops: float
    """Of its forward."""
    backward_flops: float
    replay_flops: float
    saved: int
    inputs: int
    """What a recompute has to stash."""
    modes: tuple[str, ...] = (RECOMPUTE, OFFLOAD, KEEP)
    """What may happen to its activations, the leanest first."""
    launches: int = 0
    """Of its forward. The backward has about twice as many, and recomputing or offloading as many again."""
    products: tuple[Product, ...] = ()
    """Each can be kept or offloaded by itself, while the rest of the block is recomputed."""


@dataclass(frozen=True)
class UpdateCost:
    """For the whole model, however many devices divide it."""

    part: Work = Work()
    """What each backward does with its gradients."""
    final: Work = Work()
    timing: str = EXPOSED
    """Of ``final``: ``EARLY`` is beside the last backward and the next forward, ``FOLDED`` is beside that backward
    alone, and ``LATE`` beside that forward alone."""
    first: float = 0
    """The host bytes of updating the first weight and a window after it. Their gradients come last, so they show."""
    reduced: float = 0
    """The bytes of gradients that several ranks reduce in each backward."""
    packed: float | None = None
    """The same, if machines send them to each other compressed."""

    def exchange(self, hardware: Hardware) -> Work:
        """In a ring each device passes on every gradient but its own, and each machine twice that share."""
        devices, machines = hardware.devices, hardware.machines
        sent = 2 * self.reduced * (1 - 1 / machines) if self.packed is None else self.packed * (machines - 1)
        return Work(fabric=self.reduced * (1 - 1 / devices), network=sent / devices)


@dataclass(frozen=True)
class Workload:
    blocks: Sequence[BlockCost]
    """In the order of the forward."""
    window: int
    micro_batches: int = 1
    update: UpdateCost | None = None
    """None outside training."""


@dataclass(frozen=True)
class Placement:
    activations: tuple[str, ...]
    resident: frozenset[int]
    """Blocks, by their index."""
    ahead: int
    """The bytes of weights to prefetch."""
    products: Mapping[int, Mapping[Product, str]] = field(default_factory=dict)
    """By the index of a recomputed block, those of its products that are kept or offloaded instead."""

    def product_bytes(self, index: int, mode: str) -> int:
        return sum(product.size for product, chosen in self.products.get(index, {}).items() if chosen == mode)


def step_seconds(workload: Workload, placement: Placement, hardware: Hardware) -> float:
    return sum(step_times(workload, placement, hardware).values())


def step_times(workload: Workload, placement: Placement, hardware: Hardware) -> dict[str, float]:
    """A step's seconds, by the part of the hardware that sets the pace during them."""
    times: dict[str, float] = defaultdict(float)
    for count, work, idle in _phases(workload, placement, hardware):
        busiest, seconds = max(work.times(hardware).items(), key=lambda pair: pair[1])
        times[busiest] += count * (seconds + idle)
    return times


def _phases(workload: Workload, placement: Placement, hardware: Hardware) -> list[tuple[int, Work, float]]:
    """Each with how often it runs, and the seconds in it in which its busiest part has nothing to do."""
    blocks, update = workload.blocks, workload.update
    stashed = [
        {KEEP: 0, OFFLOAD: block.saved, RECOMPUTE: block.inputs + placement.product_bytes(index, OFFLOAD)}[mode]
        for index, (block, mode) in enumerate(zip(blocks, placement.activations, strict=True))
    ]
    streamed = [0 if index in placement.resident else block.weights for index, block in enumerate(blocks)]

    launches = sum(block.launches for block in blocks)

    def forward(uploads: list[int]) -> Work:
        stalls = _stalls(blocks, uploads, stashed, placement.ahead, hardware.flops / hardware.link)
        return Work(sum(block.flops for block in blocks) + stalls, sum(uploads), sum(stashed), 0, launches)

    later = forward(streamed)
    if update is None:
        return [(1, later, 0)]
    replays = (b.replay_flops for b, mode in zip(blocks, placement.activations, strict=True) if mode == RECOMPUTE)
    spared = sum(product.flops for chosen in placement.products.values() for product in chosen)
    # The last weights of the forward are still on the device.
    again = max(sum(streamed) - 2 * placement.ahead, 0)
    backward = Work(sum(block.backward_flops for block in blocks) + sum(replays) - spared, again + sum(stashed))
    backward += update.part / hardware.devices + update.exchange(hardware)
    moved = (b.launches for b, mode in zip(blocks, placement.activations, strict=True) if mode != KEEP)
    backward += Work(launches=2 * launches + sum(moved))
    first, final = forward([block.weights for block in blocks]), update.final
    rest = replace(final, host=max(final.host - update.first, 0)) / hardware.devices
    phases = {FOLDED: (first, backward + rest), LATE: (first + rest, backward), EXPOSED: (first, backward, rest)}
    ends = [(1, phase, 0.0) for phase in phases.get(update.timing, (first, backward))]
    if update.timing == EARLY:
        # Between the last block's update and its next gradient, the host has nothing to do.
        idle = (blocks[-1].flops + blocks[-1].backward_flops) / hardware.flops if blocks else 0
        copying = replace(first + backward + rest, flops=0, launches=0)
        if copying.seconds(hardware) + idle > first.seconds(hardware) + backward.seconds(hardware):
            ends = [(1, copying, idle)]
    middle = [(workload.micro_batches - 1, phase, 0.0) for phase in (later, backward)]
    return [*ends, *middle, (1, Work(host=update.first / hardware.devices), 0.0)]


def _stalls(
    blocks: Sequence[BlockCost], uploads: Sequence[int], stashed: Sequence[int], ahead: int, flops_per_byte: float
) -> float:
    """In FLOPs: what a forward loses to copies that are too large for the compute that lies just beside them."""
    total, start, queued, cover = 0.0, 0, 0, 0.0
    for index, block in enumerate(blocks):
        # A block's upload starts once less than ``ahead`` lies before it, and has the compute since then to hide in.
        while start < index - 1 and queued > ahead:
            queued, cover, start = queued - uploads[start], cover - blocks[start].flops, start + 1
        if uploads[index] > ahead:
            total += max(uploads[index] * flops_per_byte - cover, 0)
        total += max(stashed[index] * flops_per_byte - block.flops, 0)
        queued, cover = queued + uploads[index], cover + block.flops
    return total
