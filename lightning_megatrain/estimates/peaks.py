"""The most memory that a step takes, on the host and on each device."""

from torch import nn

from ..config import AUTO
from ..memory.heap import SLACK
from ..memory.link import ring_size
from ..memory.store import device_pieces
from ..optim.costs import Trainable
from ..planning import search
from ..planning.cost import KEEP, Placement, Workload
from ..planning.plan import FULL, RAM_MARGIN
from ..rows.fused_loss import chunk_rows
from ..rows.runs import CHUNK_BYTES
from .sizing import fixed_bytes, host_size
from .work import Batch, Training, head_of

_WORKING = {False: 1.4, True: 1.75}
"""A layer holds this many times what it saves while it runs, without adapters and with them."""
_INT8_WORKING = 0.25
"""More, since those have 32 bits."""
_LOGIT_BYTES, _MUON_SCRATCH = 12.5, 17
"""For each logit, and for each element of Muon's largest matrix."""
_PACKING_SCRATCH = 33
"""More, for each element of the piece of momentum that is being packed."""
_HOLES = {False: 0.35, True: 1.0}
"""What a CPU's heap keeps for each byte of activations, where nothing trims it. Adapters make more temporaries."""
RUNTIME = {"cpu": 560 * 2**20, "cuda": 2 * 2**30}
"""What a process takes for Python, torch, Lightning, Transformers and the kernels. The figure for CUDA is a guess."""


def least_bytes(training: Training, workload: Workload, batch: Batch) -> tuple[int, int]:
    """Of a machine's RAM and of each device, under the leanest placement."""
    gradients, machine = training.config.gradients, training.machine
    if gradients == "keep" and batch.accumulate == 1:
        gradients = "cover" if training.is_on_ranks else "land"
    mirrors, state = training.mixed and training.streams, sum(weight.state for weight in training.trainables(batch))
    size = host_size(training.model.module, training.formats, mirrors=mirrors, gradients=gradients, state=state)
    peak = device_bytes(training, workload, search.leanest(workload), batch)
    each = RUNTIME.get(machine.card.accelerator, RUNTIME["cpu"])
    if training.streams:
        each += ring_size(training.window) + sum(block.inputs for block in workload.blocks)
    elif training.activations == KEEP:
        each += int(peak * (1 + _HOLES[training.has_adapters] * (machine.card.accelerator == "cpu")))
    else:
        each += peak + 2 * SLACK + 4 * batch.tokens * training.model.width * len(workload.blocks)
    host, devices, staying = size.total - size.passing + machine.hardware.devices * each, machine.hardware.devices, 0
    if training.budget is not None and training.config.activations == AUTO:
        # Inputs that the RAM has no room for stay on the device. See Note [Measured steps].
        short = -(-(host - int((1 - RAM_MARGIN) * machine.host_memory)) // devices)
        room = int(FULL * training.budget) - peak
        staying = max(min(short, room, sum(block.inputs for block in workload.blocks)), 0)
    return host - devices * staying, (peak + staying) * training.streams


def device_bytes(training: Training, workload: Workload, placement: Placement, batch: Batch) -> int:
    """At some block's backward, when those before it still have what they kept."""
    blocks, folds = workload.blocks, training.config.gradients == "fold"
    resident = sum(blocks[index].held for index in placement.resident)
    streaming = min(2 * placement.ahead, sum(block.held for block in blocks) - resident)
    scratch = max((_muon_bytes(training, weight) for weight in training.trainables(batch)), default=0)
    kept, peak = 0, scratch
    for index, block in enumerate(blocks):
        beside = scratch * (folds and training.blocks[index].is_layer and not training.is_in_chunks(index, batch))
        peak = max(peak, kept + _backward_bytes(training, index, block.saved, batch) + beside)
        kept += block.saved * (placement.activations[index] == KEEP)
    hidden = 2 * 4 * batch.tokens * training.model.width
    others = fixed_bytes(training.model.module) + search.travelling_bytes(workload, placement)
    return peak + resident + streaming + hidden + others


def _muon_bytes(training: Training, weight: Trainable) -> int:
    if weight.matrices is None:
        return 0
    count, rows, columns = weight.matrices
    elements = max(rows * columns, min(count * rows * columns, 2**24))
    packs = weight.state_codec is not None and training.machine.card.accelerator != "cpu"
    piece = min(device_pieces(elements)[0].stop, elements) * packs
    return _MUON_SCRATCH * elements + _PACKING_SCRATCH * piece


def _backward_bytes(training: Training, index: int, saved: int, batch: Batch) -> int:
    """What a block's backward holds at once, beside weights that are prefetched or resident."""
    block, size = training.blocks[index], training.sizes[index]
    if (head := head_of(block)) is not None and not training.chunks_loss(head, batch):
        return int(_LOGIT_BYTES * batch.tokens * len(head)) + size.gradients * (not training.streams)
    if head is not None and training.is_fused:  # One chunk of 16-bit logits, and no sum in fp32.
        return 2 * chunk_rows(batch.tokens, head) * len(head) + size.need + 2 * saved
    if head is not None:
        chunk = max(int(_LOGIT_BYTES * chunk_rows(batch.tokens, head) * len(head)), size.gradients)
        return chunk + size.weights + head.nbytes * head.requires_grad + 2 * saved
    if isinstance(block.module, nn.Embedding):  # Only the batch's rows travel, unless something needs the whole.
        is_dense = training.config.gradients == "fold" or training.is_on_ranks or not training.streams
        return size.gradients * is_dense * (1 + training.is_on_ranks)
    if training.is_in_chunks(index, batch):  # With fp32 sums of the gradients, and room to audit its replay.
        return saved + 5 * batch.tokens * training.model.width + 2 * size.gradients + CHUNK_BYTES
    working = _WORKING[training.has_adapters] + _INT8_WORKING * (training.config.matmul == "int8")
    return int(working * saved + size.gradients * (5 if training.is_on_ranks else 0.5))
