"""What a measured step records of each block, and the cost that follows from that. See Note [Measured steps]."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..planning.cost import BlockCost, Product, costliest
from ..tensors.nested import tensors_in
from .tape import Replay, Tape
from .weight import Source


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
    extra_flops: float = 0
    """Of a recompute that no placement avoids."""
    traffic: int = 0
    """The bytes that the forward's other kernels move."""
    launches: int = 0
    saved: int = 0
    inputs: int = 0
    products: dict[int, tuple[float, int]] = field(default_factory=dict)
    """The FLOPs and the result's bytes of each that a replay runs, by its place."""
    quantized: set[int] = field(default_factory=set)
    """The places of those in 8 bits."""

    def add(self, tape: Tape, replay: Replay | None) -> None:
        self.attention_flops += sum(step.flops for step in tape.products if step.is_attention)
        self.traffic += sum(step.traffic for step in tape.steps if not step.facts.is_product)
        self.launches += len(tape.steps)
        replayed = {step for step, _ in replay.program.steps} if replay else ()
        for place, step in enumerate(tape.products):
            if step.facts.op.namespace == "megatrain":
                self.quantized.add(place)
                self.traffic += 2 * step.traffic  # Into codes and back.
            if step in replayed and step.size:
                flops, size = self.products.get(place, (0, 0))
                self.products[place] = flops + step.flops, size + step.size

    def cost(self, growth: float, modes: tuple[str, ...], flops_per_byte: float, gain: float) -> BlockCost:
        """The kernels between the products, and 8-bit products, count as the FLOPs of 16-bit ones in their time."""
        counts = {source: count / gain if source.is_quantized else count for source, count in self.flops.items()}
        flops, others = sum(counts.values()), self.traffic * flops_per_byte
        trainable = sum(count for source, count in counts.items() if source.weight.is_trainable)
        products = [
            Product(place, count * growth / (gain if place in self.quantized else 1), math.ceil(size * growth))
            for place, (count, size) in self.products.items()
        ]
        return BlockCost(
            weights=sum(source.travelling_bytes for source in self.flops),
            held=sum(source.nbytes for source in self.flops),
            flops=(flops + self.attention_flops + others) * growth,
            backward_flops=(flops + trainable + self.extra_flops + 2.5 * self.attention_flops + 2 * others) * growth,
            replay_flops=sum(product.flops for product in products) + others * growth,
            saved=math.ceil(self.saved * growth),
            inputs=math.ceil(self.inputs * growth),
            modes=modes,
            launches=self.launches,
            products=costliest(products),
        )
