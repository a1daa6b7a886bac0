"""The plan: what stays where. What cannot fit is refused here, before training starts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..config import AUTO, MegaTrainConfig, saves_memory
from ..units import format_size

FILL = 0.9
"""The share of the device's budget that a placement may use. The rest is for fragmentation."""
FULL = 0.95
"""The share at which a plan gives way."""
RAM_MARGIN = 0.01
"""The share of the available RAM that blocks' inputs leave free."""
_MARGIN = 0.03
"""Left free by an automatic budget, for libraries' own workspaces and for the rest of the machine."""

_SMALLEST_WINDOW = 4096


@dataclass(frozen=True)
class BlockSize:
    name: str
    kind: str
    weights: int
    """Bytes, as they travel."""
    gradients: int

    @property
    def need(self) -> int:
        return self.weights + self.gradients


@dataclass(frozen=True)
class Plan:
    activations: str
    window: int
    """The bytes of weights to upload ahead, and of gradients to have on their way down."""
    resident: frozenset[str] = frozenset()
    device_budget: int | None = None
    device_bytes: int = 0
    """What weights, gradients and buffers take on the device. Activations come on top."""
    layer_bytes: int = 0
    """The same while a layer runs."""
    compiles: bool = False
    chooses_activations: bool = False
    chooses_residents: bool = False
    """These two are ``auto``, so the rest of the plan is only how the first step runs. See Note [Measured steps]."""


def budget_for(setting: int | str, free: int | None) -> int | None:
    """A budget that was set counts only as far as the memory exists."""
    if free is None:
        return None if setting == AUTO else int(setting)
    return int(free * (1 - _MARGIN)) if setting == AUTO else min(int(setting), free)


def plan_unified(config: MegaTrainConfig) -> Plan:
    """With one memory there is nothing to stream, and recompute only costs time unless memory is short."""
    recomputes = config.activations == "recompute" or (config.activations == AUTO and saves_memory(config))
    return Plan(activations="recompute" if recomputes else "keep", window=0, compiles=config.compile)


def plan_streaming(config: MegaTrainConfig, blocks: Sequence[BlockSize], fixed: int, budget: int | None) -> Plan:
    """``fixed`` is the bytes that never leave the device."""
    count = 0 if config.resident_blocks == AUTO else min(int(config.resident_blocks), len(blocks))
    resident = blocks[len(blocks) - count :]  # The last ones, because the backward needs them first.
    held = fixed + sum(block.weights for block in resident)
    largest = max(blocks, key=lambda block: block.need, default=BlockSize("", "", 0, 0))
    need = max((block.gradients if block in resident else block.need for block in blocks), default=0)

    # One layer. A large embedding would set a window that the layers have no use for.
    kinds = Counter((block.kind, block.weights) for block in blocks)
    window = max((size for (_, size), number in kinds.items() if number > 1), default=largest.weights)
    if budget is not None:
        if held + need > budget:
            raise MemoryError(_device_refusal(config, largest, fixed, held - fixed, budget))
        # Two windows of weights and one of gradients should leave half of the room to activations.
        window = min(window, (budget - held) // 6, budget - held - need)
    window = max(window, _SMALLEST_WINDOW)
    return Plan(
        activations="recompute" if config.activations == AUTO else config.activations,
        window=window,
        resident=frozenset(block.name for block in resident),
        device_budget=budget,
        device_bytes=held + max(need, 2 * window) + window,
        layer_bytes=held + 3 * window,
        compiles=config.compile,
        chooses_activations=config.activations == AUTO,
        chooses_residents=config.resident_blocks == AUTO,
    )


def _device_refusal(config: MegaTrainConfig, block: BlockSize, fixed: int, resident: int, budget: int) -> str:
    limit = f"the device's budget of {format_size(budget)}"
    more = "raise device_memory" if config.device_memory == budget else "free some device memory or use a larger device"
    if fixed + block.need <= budget:
        return (
            f"resident_blocks={config.resident_blocks} keeps {format_size(resident)} of weights on the device, and "
            f"with the running block that does not fit {limit}. Lower resident_blocks, or {more}."
        )
    if fixed > block.need:
        return (
            f"The model's buffers take {format_size(fixed)} and stay on the device, and with the running block that "
            f"does not fit {limit}. Make the large ones frozen parameters, or {more}."
        )
    smaller = "Name smaller modules in `blocks`" if config.blocks != AUTO else "Use 16-bit precision, freeze it"
    return (
        f"The block {block.name!r} ({block.kind}) needs {format_size(block.need + fixed)} on the device "
        f"({format_size(block.weights)} of weights, {format_size(block.gradients)} of gradients, {format_size(fixed)} "
        f"of buffers), which does not fit {limit}. {smaller}, or {more}."
    )
