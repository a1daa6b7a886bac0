"""Says why memory ran out, and refuses a batch whose blocks' inputs the RAM could not hold."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..memory import cuda
from ..memory.link import ring_size
from ..planning.plan import Plan
from ..tensors.nested import tensors_in
from ..units import format_size
from .block import Block

_SMALLER = "a smaller batch (with accumulate_grad_batches)"
_LARGE_SHARE = 0.4


def note_failed_op(error: BaseException, name: str, args: Any) -> None:
    """Attention is known by its fused kernels, or by its scores or its mask: a square for each head."""
    shapes = [each.shape for each in tensors_in(args) if each.dim() == 4 and not each.is_nested]
    _, heads, rows, columns = (max(sizes) for sizes in zip((0, 0, 0, 0), *shapes, strict=True))
    has_scores = rows == columns > heads and "conv" not in name
    is_attention = "attention" in name or has_scores or (name == "bmm" and _widens(*args[:2]))
    vars(error)["megatrain_op"] = name, is_attention


def _widens(left: Tensor, right: Tensor) -> bool:
    return left.shape[1] == right.shape[2] > left.shape[2]


class Shortage:
    """Remembers what a step was doing. The runtime owns it."""

    def __init__(self, plan: Plan, blocks: Sequence[Block], device: torch.device) -> None:
        self._plan, self._blocks, self._device = plan, blocks, device
        self._before_step = 0
        self._checked: dict[object, int] = {}
        self._kinds: dict[Block, object] = {}
        self.whole_logits: tuple[int, str] | None = None
        """The bytes of the last deferred logits that this step has made whole, and the function that needed them."""
        self._failed_in: tuple[Block, bool] | None = None
        """The block whose forward raised, and whether it ran in chunks."""

    def begin_step(self, ours: int) -> None:
        """``ours`` is the bytes of weights that have stayed on the device."""
        self.whole_logits = self._failed_in = None
        if self._plan.device_budget is not None:
            self._before_step = cuda.allocated_bytes(self._device) - ours

    @contextlib.contextmanager
    def running(self, block: Block, is_chunked: bool) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            self._failed_in = block, is_chunked
            raise

    def check_inputs(self, block: Block, arguments: Sequence[Any], ram: float) -> None:
        """Before a layer stashes its input. Each later one of the same shapes will stash as much."""
        first = next(iter(arguments), None)
        if not block.is_layer or type(first) is not Tensor or not first.requires_grad or first.is_nested:
            return
        if not self._kinds:
            self._kinds = {b: (b.kind, *(p.shape for p in b.module.parameters())) for b in self._blocks if b.is_layer}
        if first.nbytes <= self._checked.get(kind := self._kinds[block], 0):
            return
        count = Counter(self._kinds[each] for each in self._blocks[self._blocks.index(block) :] if each.is_layer)[kind]
        on_device = (self._plan.device_budget or 0) - self._plan.layer_bytes if self._plan.chooses_activations else 0
        ram = max(ram, 0) + ring_size(self._plan.window)  # A refusal must be sure, and the ring may never be needed.
        if count * first.nbytes > ram + max(on_device, 0):
            raise MemoryError(
                f"The inputs of {count} {block.kind} blocks take {format_size(count * first.nbytes)} for this batch of "
                f"shape {list(first.shape)}, and wait in RAM for the backward. Beside the model, the RAM has room for "
                f"{format_size(int(ram))}. Use shorter sequences or {_SMALLER}, or free some RAM."
            )
        self._checked[kind] = first.nbytes

    def cause(self, error: BaseException, place: str, staying: int) -> str:
        """``place`` is the part of the step. ``staying`` is the bytes of stashes on the device."""
        (op, is_attention), large = vars(error).get("megatrain_op", (None, False)), self._large
        where = f" in {self._failed_in[0].name} ({self._failed_in[0].kind})" if self._failed_in else ""
        if self.whole_logits is not None and not self._failed_in and self.whole_logits[0] > large / 4:
            return (
                f"the logits ran out of memory. `{self.whole_logits[1]}` needed all {format_size(self.whole_logits[0])}"
                " of them at once. They stay in chunks while each op acts on single tokens, and outside your own "
                "checkpoints, custom functions and compiled code. Reduce them over the vocabulary first, "
                f"or use {_SMALLER}."
            )
        if is_attention:
            fix = "It has a square of scores or of mask. Use fused attention on rows without padding, or"
            fix = "Use" if "attention" in op else fix
            return f"attention ran out of memory{where}, in `{op}`. {fix} shorter sequences or {_SMALLER}."
        if staying > large:
            return (
                f"{format_size(staying)} of blocks' inputs stayed on the device, because the RAM had no room for them. "
                f"Free some RAM, or use {_SMALLER}."
            )
        if self._before_step > large or (place == "forward" and not self._failed_in):
            held = f"{format_size(self._before_step)} were in use before the step. " * (self._before_step > large)
            return (
                f"your own tensors ran out of memory{f', in `{op}`' if op else ''}. {held}Only blocks are streamed and "
                f"recomputed. Move what you keep to the CPU, put the code in a module that `blocks` names, or use "
                f"{_SMALLER}."
            )
        if place == "update":
            return "the update, or a hook around it, ran out of memory. Muon needs room for its largest matrix."
        more = "" if self._failed_in and self._failed_in[1] else "chunk_blocks='always', "
        return (
            f"a block's activations ran out of memory{where or ' in the backward'}. Use {more}{_SMALLER} or smaller "
            "`blocks`. activations='recompute' with resident_blocks=0 leaves the most room."
        )

    def close(self) -> None:
        self._blocks, self._kinds, self._failed_in = (), {}, None

    @property
    def _large(self) -> float:
        return _LARGE_SHARE * (self._plan.device_budget or 0)
