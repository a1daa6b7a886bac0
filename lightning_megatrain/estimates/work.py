"""What a step asks of a machine, in the cost model's terms, for a model that has only shapes.

The engine measures each block's activations in its first step. Here they follow from the shapes of its matrices, by
factors that are fitted to Transformers' Llama. So does the time of the kernels between the products. A CUDA card is
taken to have Triton.
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor, nn

from ..config import MegaTrainConfig
from ..engine.block import Block
from ..engine.chunking import edges_of, runs_in_chunks, whole_bytes
from ..kernels.codecs import BY_SETTING, INT4, INT8, Codec
from ..kernels.muon import ADAM
from ..matmul.calls import suited
from ..optim.costs import Loop, Trainable, update_cost
from ..optim.members import Member, state_bytes, state_codec
from ..optim.muon_routes import routes_of
from ..planning.cost import EXPOSED, FUSED_TRAFFIC, KEEP, BlockCost, Hardware, Product, UpdateCost, Work, costliest
from ..planning.plan import budget_for, plan_streaming, plan_unified
from ..rows.logits import has_head_shape, repays_chunks
from ..tensors.packing import Formats
from .cards import Card
from .model import Matrix, Model
from .sizing import block_size, copied_bytes, streamed

_SAVED = {True: 2.95, False: 4.1}
"""The bytes that a layer saves for each element that enters or leaves a product, in mixed precision and in fp32."""
_SCORE_BYTES = 10
"""For each head and each pair of tokens, where attention is not fused."""
_TRAFFIC = 3.5
"""A forward's other kernels move this many times what it saves. A backward's twice that."""
_LOGIT_TRAFFIC = {False: 20, True: 2}
"""The same in bytes for each logit, without fused kernels and with them."""
_CODEC_TRAFFIC: dict[tuple[Codec | None, bool], int] = {
    (INT8, False): 130,
    (INT4, False): 500,
    (INT8, True): 30,
    (INT4, True): 70,
}
"""Bytes of device memory, to unpack, advance and pack one element of Muon's momentum, likewise."""
_QUANTIZING = {("fp8", False): 3.9, ("fp8", True): 2.0, ("int8", False): 6.0, ("int8", True): 5.6}
"""A forward's bytes for each element that enters or leaves an 8-bit product, eager and compiled."""
_AROUND_ATTENTION, _BEFORE_ATTENTION = 1.25, 0.16
"""For a layer in chunks: what attention saves, over the layer's input, and the share of a replay that makes it."""
_LAUNCHES = 8
"""Of a forward, for each matrix."""


@dataclass(frozen=True)
class Machine:
    card: Card
    hardware: Hardware
    host_memory: int


@dataclass(frozen=True)
class Batch:
    """On each device."""

    size: int
    length: int
    accumulate: int = 1

    @property
    def tokens(self) -> int:
        return self.size * self.length


def head_of(block: Block) -> Tensor | None:
    is_head = isinstance(block.module, nn.Linear) and has_head_shape(block.module.weight)
    return block.module.get_parameter("weight") if is_head else None


class Training:
    """With AdamW under the Trainer's automatic optimization, and clipping by norm."""

    def __init__(self, model: Model, machine: Machine, config: MegaTrainConfig, precision: str) -> None:
        self.model, self.machine, self.config = model, machine, config
        self.mixed, self.streams = precision.endswith("mixed"), machine.card.memory is not None
        self.is_on_ranks = machine.hardware.devices * machine.hardware.machines > 1
        self.formats, self.blocks = Formats(model.module, config, True, ()), model.blocks()
        self.budget = budget_for(config.device_memory, machine.card.memory) if self.streams else None
        self.sizes = [block_size(b.name, b.kind, b.module, mixed=self.mixed, training=True) for b in self.blocks]
        self._mirrored = {id(p): is_mirrored for p, is_mirrored in streamed(model.module, self.mixed and self.streams)}
        self._matrices = [model.matrices(block.module) for block in self.blocks]
        self.has_adapters = any(matrix.is_adapter for matrices in self._matrices for matrix in matrices)
        trainable = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
        routes = routes_of(trainable, model.module) if config.optimizer == "muon" else [ADAM] * len(trainable)
        self._members = [Member(p, {}, route, i) for i, (p, route) in enumerate(zip(trainable, routes, strict=True))]
        # A budget that the largest block does not fit is reported, and not refused.
        plan = plan_streaming(config, self.sizes, 0, None) if self.streams else plan_unified(config)
        self.window, self.activations = min(plan.window, (self.budget or 0) // 6), plan.activations
        self._room = math.inf if self.budget is None else self.budget - 3 * self.window
        self._edges = [edges_of(block.module) for block in self.blocks]
        self._flops_per_byte = machine.card.flops * machine.card.efficiency / machine.card.bandwidth
        self.is_fused = machine.card.accelerator == "cuda"
        quantized = [] if config.matmul == "native" else suited(block.module for block in self.blocks if block.is_layer)
        self._gain, self._quantized = machine.card.gain(config.matmul), set(map(id, quantized))
        self.copies = copied_bytes(quantized, self.formats) * self.streams
        """The bytes of each rank's 8-bit copies. Set it to zero if they do not fit. See Note [Quantized copies]."""

    def _flops(self, matrix: Matrix, tokens: int) -> float:
        """In 16 bits, for the time that it takes."""
        return 2 * tokens * matrix.active / (self._gain if id(matrix.parameter) in self._quantized else 1)

    def _held(self, parameter: Tensor) -> int:
        return parameter.numel() if id(parameter) in self._quantized else self._travels(parameter)

    def _uploaded(self, parameter: Tensor) -> int:
        size = self._stored(parameter) or self._travels(parameter)
        return min(size, self._held(parameter)) if self.copies else size

    def _travels(self, parameter: Tensor) -> int:
        return parameter.nbytes // (2 if self._mirrored[id(parameter)] else 1)

    def _stored(self, parameter: Tensor) -> int | None:
        codec = self.formats.wanted(parameter)
        return codec.size(parameter.numel()) if codec else None

    def chunks_loss(self, head: Tensor, batch: Batch) -> bool:
        return self.activations != KEEP and repays_chunks(batch.tokens, head)

    def is_in_chunks(self, index: int, batch: Batch) -> bool:
        """As the engine decides it. See Note [Blocks in chunks]."""
        block, edges = self.blocks[index], self._edges[index]
        size = whole_bytes(edges, batch.tokens, self.model.width, 2 if self.mixed else 4, self.config.matmul)
        has_tokens = self.streams and not isinstance(block.module, nn.Embedding)
        return has_tokens and runs_in_chunks(self.config.chunk_blocks, block, edges, size, self._room)

    def costs(self, batch: Batch, only_products: bool = False) -> list[BlockCost]:
        return [self._cost(index, batch, only_products) for index in range(len(self.blocks))]

    def _cost(self, index: int, batch: Batch, only_products: bool) -> BlockCost:
        block, matrices, tokens = self.blocks[index], self._matrices[index], batch.tokens
        is_table, head = isinstance(block.module, nn.Embedding), head_of(block)
        products = sum(self._flops(matrix, tokens) for matrix in matrices)
        trained = sum(self._flops(matrix, tokens) for matrix in matrices if matrix.parameter.requires_grad)
        attention = 2 * tokens * batch.length * self.model.width * block.is_layer
        hidden = 4 * tokens * self.model.width * (not is_table)
        saved = hidden * (2 if head is None else 1)
        if block.is_layer:
            scores = _SCORE_BYTES * self.model.unfused_heads * batch.length
            saved = int(tokens * (_SAVED[self.mixed] * sum(m.edges for m in matrices if not m.is_adapter) + scores))
            saved -= hidden * self.has_adapters  # Frozen norms save less.
        is_chunked = head is not None and self.chunks_loss(head, batch)
        share = FUSED_TRAFFIC if self.config.compile and block.is_layer and not self.is_in_chunks(index, batch) else 1
        traffic = _TRAFFIC * saved * share
        traffic += 0 if head is None else _LOGIT_TRAFFIC[self.is_fused and is_chunked] * tokens * len(head)
        quantized = tokens * sum(matrix.edges for matrix in matrices if id(matrix.parameter) in self._quantized)
        traffic += _QUANTIZING.get((self.config.matmul, share < 1), 0) * quantized
        others = 0 if only_products else traffic * self._flops_per_byte
        if in_chunks := self.is_in_chunks(index, batch):  # The input, and what enters and leaves attention.
            scores = _SCORE_BYTES * self.model.unfused_heads * batch.length * tokens
            saved = hidden + int(_AROUND_ATTENTION * hidden * (1 if self.mixed else 2) + scores) * block.is_layer
        parameters = [] if is_table or not self.streams else list(block.module.parameters())
        # The last product's result is not needed again.
        last = next((self._flops(m, tokens) for m in reversed(matrices) if not m.is_adapter), 0)
        again = (products - last + others) * (in_chunks and block.is_layer)  # Each chunk's backward recomputes it.
        return BlockCost(
            weights=sum(map(self._uploaded, parameters)),
            held=sum(map(self._held, parameters)),
            flops=products + attention + others,
            backward_flops=products * (1 + is_chunked) + trained + 2.5 * attention + 2 * others + again,
            replay_flops=(attention + (products - last + others) * (_BEFORE_ATTENTION if in_chunks else 1))
            * block.is_layer,
            saved=saved,
            inputs=hidden * self.streams,
            modes=BlockCost.modes if self.streams else (self.activations,),
            launches=round(_LAUNCHES * len(matrices) * share**0.5),
            products=self._products([] if in_chunks else matrices, tokens, attention)
            if block.is_layer and self.streams
            else (),
        )

    def _products(self, matrices: list[Matrix], tokens: int, attention: float) -> tuple[Product, ...]:
        size = tokens * (2 if self.mixed else 4)
        found = [(self._flops(m, tokens), int(size * m.outputs)) for m in matrices if not m.is_adapter][:-1]
        found += [(attention, size * self.model.width)] * (not self.model.unfused_heads)
        return costliest(Product(place, *each) for place, each in enumerate(found) if each[1])

    def trainables(self, batch: Batch) -> list[Trainable]:
        found = []
        for member in self._members:
            parameter, codec = member.parameter, state_codec(member, self.config, batch.accumulate > 1)
            sizes = parameter.numel(), parameter.nbytes, self._travels(parameter), self._stored(parameter)
            matrices = None if member.route == ADAM else member.matrices
            found.append(Trainable(*sizes, state_bytes(member, codec), matrices, state_codec=codec))
        return found

    def update(self, batch: Batch) -> UpdateCost:
        weights, folds, link = self.trainables(batch), self.config.gradients == "fold", BY_SETTING[self.config.link]
        loop = Loop(
            folds, batch.accumulate > 1, needs_norm=True, on_ranks=self.is_on_ranks, link=link, is_fused=self.is_fused
        )
        update = update_cost(weights, loop, self.window)
        traffic = sum(
            _CODEC_TRAFFIC.get((each.state_codec, self.is_fused), 0) * each.count for each in weights if each.matrices
        )
        packing = Work(traffic * self._flops_per_byte * (self.machine.card.accelerator != "cpu"))
        update = replace(update, part=update.part + packing) if folds else replace(update, final=update.final + packing)
        if self.streams:  # A new weight goes up in 16 bits, and its copy comes down.
            made = self.machine.hardware.devices * min(self.copies, sum(each.count for each in weights))
            return replace(update, final=update.final + Work(up=made, down=made))
        part, final = (replace(work, up=0, down=0) for work in (update.part, update.final))
        return replace(update, part=part, final=final, timing=EXPOSED)
