"""One preset's run on one machine, through the engine's own sizing, plan and cost model.

The engine measures each block's activations in its first step. Here they follow from the shapes of its matrices, by
factors that are fitted to Transformers' Llama. So does the time of the kernels between the products, which the engine's
own plan has no use for.
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor, nn

from ..config import MegaTrainConfig
from ..engine.blocks import Block
from ..engine.logits import has_head_shape
from ..engine.loss import chunk_rows
from ..engine.packing import Formats
from ..engine.sizing import block_size, fixed_bytes, host_size, streamed
from ..memory.codecs import BY_SETTING, INT4, INT8, Codec
from ..memory.link import LARGEST_RING
from ..optim.costs import Loop, Trainable, update_cost
from ..optim.muon import ADAM
from ..optim.routing import routes_of
from ..optim.stepper import Member, state_bytes, state_codec
from ..planning import cost, search
from ..planning.cost import KEEP, BlockCost, Hardware, Placement, UpdateCost, Work, Workload
from ..planning.plan import FILL, BlockSize, budget_for, plan_streaming, plan_unified
from .cards import Card
from .model import Model

_SAVED = {True: 2.95, False: 4.1}
"""The bytes that a layer saves for each element that enters or leaves a product, in mixed precision and in fp32."""
_WORKING = 1.25
"""A layer's backward holds this many times what its forward saved."""
_TRAFFIC = 3.5
"""A forward's other kernels move this many times what it saves, and a backward's twice that."""
_LOGIT_BYTES, _LOGIT_TRAFFIC = 14, 60
_CODEC_TRAFFIC: dict[Codec | None, int] = {INT8: 130, INT4: 500}
"""Bytes of device memory, to unpack and pack one element of Muon's momentum."""
_MUON_SCRATCH = 17
_LAUNCHES = 8
"""Of a forward, for each matrix."""
RUNTIME = {"cpu": 620 * 2**20, "cuda": 2 * 2**30}
"""What a process takes for Python, torch, Lightning, Transformers and the kernels. The figure for CUDA is a guess."""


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


@dataclass(frozen=True)
class Outcome:
    host_bytes: int
    device_bytes: int
    lacks: str | None
    """The memories that are too small, if any is."""
    step_seconds: float
    bottleneck: str


class Estimator:
    """For AdamW under the Trainer's automatic optimization, with clipping by norm."""

    def __init__(self, model: Model, machine: Machine, config: MegaTrainConfig, precision: str) -> None:
        self._model, self._machine, self._config = model, machine, config
        self._mixed, self._streams = precision.endswith("mixed"), machine.card.memory is not None
        self._formats, self._blocks = Formats(model.module, config, True, ()), model.blocks()
        self._budget = budget_for(config.device_memory, machine.card.memory)
        self._sizes = [block_size(b.name, b.kind, b.module, mixed=self._mixed, training=True) for b in self._blocks]
        self._mirrored = {
            id(p): is_mirrored for p, is_mirrored in streamed(model.module, self._mixed and self._streams)
        }
        self._matrices = [model.matrices(block.module) for block in self._blocks]
        trainable = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
        routes = routes_of(trainable, model.module) if config.optimizer == "muon" else [ADAM] * len(trainable)
        self._members = [Member(p, {}, route, i) for i, (p, route) in enumerate(zip(trainable, routes, strict=True))]
        # A budget that the largest block does not fit is reported, and not refused.
        plan = plan_streaming(config, self._sizes, 0, None) if self._streams else plan_unified(config)
        self._window, self._activations = min(plan.window, (self._budget or 0) // 6), plan.activations
        self._flops_per_byte = machine.card.flops / machine.card.bandwidth

    def hiding_tokens(self, length: int) -> int | None:
        """The smallest micro-batch whose products take as long as its uploads. None if nothing streams."""
        if not self._streams:
            return None
        hardware, costs = self._machine.hardware, self._costs(Batch(1, length), traffic=False)
        seconds = Work(up=sum(block.weights for block in costs)).seconds(hardware)
        return math.ceil(seconds * hardware.flops * length / sum(block.flops for block in costs))

    def shortages(self, batch: Batch) -> set[str]:
        """The memories that are too small."""
        host, device = self._least_bytes(Workload(self._costs(batch), self._window), batch)
        needs = {"RAM": (host, self._machine.host_memory), "GPU": (device, self._budget or 0)}
        return {name for name, (need, size) in needs.items() if need > size}

    def outcome(self, batch: Batch) -> Outcome:
        machine, hardware = self._machine, self._machine.hardware
        workload = Workload(self._costs(batch), self._window, batch.accumulate, self._update(batch))
        (host, device), placement = self._least_bytes(workload, batch), search.leanest(workload)
        if self._budget is not None:
            room = max(machine.host_memory - host, 0) // (2 * hardware.devices)
            placement = search.best_placement(workload, hardware, int(FILL * self._budget) - device, room)
            host += hardware.devices * search.extra_host_bytes(workload, placement)
            device = max(device, self._peak(workload, placement, batch))
        times, lacks = cost.step_times(workload, placement, hardware), " and ".join(sorted(self.shortages(batch)))
        return Outcome(host, device, lacks or None, sum(times.values()), max(times, key=times.__getitem__))

    # Time

    def _travels(self, parameter: Tensor) -> int:
        return parameter.nbytes // (2 if self._mirrored[id(parameter)] else 1)

    def _stored(self, parameter: Tensor) -> int | None:
        codec = self._formats.wanted(parameter)
        return codec.size(parameter.numel()) if codec else None

    def _head(self, block: Block) -> Tensor | None:
        is_head = isinstance(block.module, nn.Linear) and has_head_shape(block.module.weight)
        return block.module.get_parameter("weight") if is_head else None

    def _costs(self, batch: Batch, traffic: bool = True) -> list[BlockCost]:
        return [self._cost(index, batch, traffic) for index in range(len(self._blocks))]

    def _cost(self, index: int, batch: Batch, traffic: bool) -> BlockCost:
        block, matrices, tokens = self._blocks[index], self._matrices[index], batch.tokens
        is_table, head = isinstance(block.module, nn.Embedding), self._head(block)
        products = 2 * tokens * sum(matrix.active for matrix in matrices)
        trained = 2 * tokens * sum(matrix.active for matrix in matrices if matrix.parameter.requires_grad)
        attention = 2 * tokens * batch.length * self._model.width * block.is_layer
        hidden = 4 * tokens * self._model.width * (not is_table)
        edges = tokens * sum(matrix.edges for matrix in matrices)
        saved = int(_SAVED[self._mixed] * edges) if block.is_layer else hidden * (1 if head is not None else 2)
        others = _TRAFFIC * saved + (0 if head is None else _LOGIT_TRAFFIC * tokens * len(head) / 3)
        others *= self._flops_per_byte * traffic
        parameters = [] if is_table or not self._streams else list(block.module.parameters())
        is_chunked = head is not None and self._activations != KEEP
        return BlockCost(
            weights=sum(self._stored(parameter) or self._travels(parameter) for parameter in parameters),
            held=sum(map(self._travels, parameters)),
            flops=products + attention + others,
            backward_flops=products * (1 + is_chunked) + trained + 2.5 * attention + 2 * others,
            # A layer's last product is not needed again.
            replay_flops=(products - 2 * tokens * matrices[-1].active + attention + others)
            if block.is_layer and matrices
            else 0,
            saved=saved,
            inputs=hidden * self._streams,
            modes=BlockCost.modes if self._streams else (self._activations,),
            launches=_LAUNCHES * len(matrices),
        )

    def _trainables(self, batch: Batch) -> list[Trainable]:
        found = []
        for member in self._members:
            parameter, codec = member.parameter, state_codec(member, self._config, batch.accumulate > 1)
            sizes = parameter.numel(), parameter.nbytes, self._travels(parameter), self._stored(parameter)
            matrices = None if member.route == ADAM else member.matrices
            found.append(Trainable(*sizes, state_bytes(member, codec), matrices, state_codec=codec))
        return found

    @property
    def _is_on_ranks(self) -> bool:
        return self._machine.hardware.devices * self._machine.hardware.machines > 1

    def _update(self, batch: Batch) -> UpdateCost:
        weights = self._trainables(batch)
        folds, link = self._config.gradients == "fold", BY_SETTING[self._config.link]
        loop = Loop(folds, batch.accumulate > 1, needs_norm=True, on_ranks=self._is_on_ranks, link=link)
        update = update_cost(weights, loop, self._window)
        traffic = sum(_CODEC_TRAFFIC.get(each.state_codec, 0) * each.count for each in weights if each.matrices)
        packing = Work(traffic * self._flops_per_byte * (self._machine.card.accelerator != "cpu"))
        update = replace(update, part=update.part + packing) if folds else replace(update, final=update.final + packing)
        if self._streams:
            return update
        part, final = (replace(work, up=0, down=0) for work in (update.part, update.final))
        return replace(update, part=part, final=final, timing=cost.EXPOSED)

    # Memory

    def _least_bytes(self, workload: Workload, batch: Batch) -> tuple[int, int]:
        """Of a machine's RAM and of each device, under the leanest placement."""
        gradients = self._config.gradients
        if gradients == "keep" and batch.accumulate == 1:
            gradients = "cover" if self._is_on_ranks else "land"
        mirrors, state = self._mixed and self._streams, sum(weight.state for weight in self._trainables(batch))
        size = host_size(self._model.module, self._formats, mirrors=mirrors, gradients=gradients, state=state)
        peak = self._peak(workload, search.leanest(workload), batch)
        ring, stashes = min(2 * self._window, LARGEST_RING), sum(block.inputs for block in workload.blocks)
        each = RUNTIME.get(self._machine.card.accelerator, RUNTIME["cpu"]) + (ring + stashes if self._streams else peak)
        return size.total - size.passing + self._machine.hardware.devices * each, peak * self._streams

    def _transients(self, workload: Workload, batch: Batch) -> list[int]:
        """What each block's backward holds at once, beside weights that are prefetched or resident."""
        found = []
        for block, size, each in zip(self._blocks, self._sizes, workload.blocks, strict=True):
            if (head := self._head(block)) is None:
                found.append(int(_WORKING * each.saved) + self._gradients_held(block, size))
            elif self._activations == KEEP:
                found.append(_LOGIT_BYTES * batch.tokens * len(head) + size.gradients)
            else:
                rows = min(chunk_rows(batch.tokens, head), batch.tokens)
                sums = (head.nbytes + size.gradients) * head.requires_grad
                found.append(_LOGIT_BYTES * rows * len(head) + size.weights + sums + 2 * each.saved)
        return found

    def _gradients_held(self, block: Block, size: BlockSize) -> int:
        if isinstance(block.module, nn.Embedding):  # Only the batch's rows travel, unless something needs the whole.
            is_dense = self._config.gradients == "fold" or self._is_on_ranks or not self._streams
            return size.gradients * is_dense * (1 + self._is_on_ranks)
        return size.gradients * (5 if self._is_on_ranks else 1) // (1 if self._is_on_ranks else 2)

    def _scratch(self) -> int:
        matrices = [member.matrices for member in self._members if member.route != ADAM]
        return _MUON_SCRATCH * max((max(r * c, min(count * r * c, 2**24)) for count, r, c in matrices), default=0)

    def _peak(self, workload: Workload, placement: Placement, batch: Batch) -> int:
        """At some block's backward, when those before it still have what they kept."""
        blocks, folds = workload.blocks, self._config.gradients == "fold"
        resident = sum(blocks[index].held for index in placement.resident)
        streaming = min(2 * placement.ahead, sum(block.held for block in blocks) - resident)
        kept, peak = 0, (scratch := self._scratch())
        for index, transient in enumerate(self._transients(workload, batch)):
            peak = max(peak, kept + transient + scratch // 2 * (folds and self._blocks[index].is_layer))
            kept += blocks[index].saved * (placement.activations[index] == KEEP)
        hidden = 2 * 4 * batch.tokens * self._model.width
        others = fixed_bytes(self._model.module) + search.travelling_bytes(workload, placement)
        return peak + resident + streaming + hidden + others
