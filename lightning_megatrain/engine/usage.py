"""What a block did in a measured step, and how that scales with the size of its input."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..planning.cost import BlockCost
from .nested import tensors_in
from .source import Source


class Size(NamedTuple):
    """Of a block's arguments."""

    elements: int
    pairs: int
    """Elements times the length of their sequence, as attention's memory may be."""

    @classmethod
    def of(cls, arguments: Any) -> "Size":
        tensors = [tensor for tensor in tensors_in(arguments) if not tensor.is_nested]
        largest = max(tensors, key=Tensor.numel, default=None)
        if largest is None:
            return cls(1, 1)
        shape = largest.shape
        length = math.prod(shape[1:-1] if largest.is_floating_point() else shape[1:])
        return cls(max(sum(map(Tensor.numel, tensors)), 1), max(largest.numel() * length, 1))

    def over(self, other: "Size") -> float:
        """At most how many times the memory it needs."""
        return max(self.elements / other.elements, self.pairs / other.pairs)


@dataclass
class Usage:
    """Summed over the block's runs in one micro-batch."""

    size: Size
    step: int
    entry: int
    """The device memory in use when it started."""
    flops: dict[Source, float] = field(default_factory=dict)
    """Of the products with each weight that it used."""
    attention_flops: float = 0
    replay_flops: float = 0
    extra_flops: float = 0
    """Of a recompute that no placement avoids."""
    launches: int = 0
    saved: int = 0
    inputs: int = 0

    def note_replay(self, sources: Iterable[object]) -> None:
        self.replay_flops += sum(self.flops.get(source, 0) for source in sources)  # type: ignore[call-overload]

    def cost(self, growth: float, modes: tuple[str, ...]) -> BlockCost:
        flops = sum(self.flops.values())
        trainable = sum(count for source, count in self.flops.items() if source.weight.is_trainable)
        return BlockCost(
            weights=sum(source.travelling_bytes for source in self.flops),
            held=sum(source.nbytes for source in self.flops),
            flops=(flops + self.attention_flops) * growth,
            backward_flops=(flops + trainable + self.extra_flops + 2.5 * self.attention_flops) * growth,
            replay_flops=(min(self.replay_flops, flops) + self.attention_flops) * growth,
            saved=math.ceil(self.saved * growth),
            inputs=math.ceil(self.inputs * growth),
            modes=modes,
            launches=self.launches,
        )
