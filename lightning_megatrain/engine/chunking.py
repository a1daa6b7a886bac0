"""Blocks that would not fit the device, and so run a few tokens at a time.

Note [Blocks in chunks]
The block's Python runs once, on deferred tensors: see Note [Deferred tensors]. Each op on its tokens that acts on rows
alone is put off, until one that does not needs real values, as attention does, or the block ends. So only the ends of
those stretches ever exist whole. They are saved like any activation, and the plan keeps, offloads or recomputes them.

Chunks change the rounding, so the choice follows from the shapes and the budget alone, and never from a measurement.
"""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..config import MegaTrainConfig
from ..planning.plan import Plan
from ..rows import attention
from ..rows.deferred import call, is_torch_op
from ..rows.leaves import Leaf, Values
from ..rows.scope import Scope
from ..rows.stand_in import StandIn, compute, make_real, stand_ins
from ..tensors.nested import tensors_in
from ..tensors.torch_functions import Role, role_of
from ..tensors.views import as_it_is_now, is_describable, is_disguised
from ..torch_internals import (
    as_host,
    asks_torch_function,
    in_custom_forward,
    off_tape,
    storage_id,
    top_saved_hooks,
    version_of,
)
from .block import Block
from .recorder import Recorder
from .weight import Weights

_MOST_EXPERTS = 8
"""That a token is taken to visit."""
_PER_EDGE = {2: 6.0, 4: 8.3}
"""The bytes that a layer's backward takes for each element that enters or leaves a product, by the size of those.

From Llama in a dry run, with the allocator's holes. Under mixed precision its norms and residuals are still in fp32.
"""
_INT8_SUMS = 1.0
"""More bytes, since those have 32 bits."""
_PER_INPUT = 8
"""A norm holds this many times its input, in fp32."""
_WITHOUT_GRADIENTS = 0.45


def edges_of(module: nn.Module) -> int:
    """About how many elements enter and leave its products, for each token. A thin adapter adds few."""
    shapes = Counter(
        parameter.shape
        for owner in module.modules()
        for parameter in owner.parameters(recurse=False)
        if parameter.dim() in (2, 3) and not isinstance(owner, nn.Embedding)
    )
    return sum(
        min(count * math.prod(shape[:-2]), 2 * _MOST_EXPERTS if len(shape) == 2 else _MOST_EXPERTS)
        * (sum(shape[-2:]) // (4 if max(shape[-2:]) > 32 * min(shape[-2:]) else 1))
        for shape, count in shapes.items()
    )


def whole_bytes(edges: int, tokens: int, width: int, itemsize: int, matmul: str, has_gradients: bool = True) -> int:
    """The most that a block holds when it runs whole, weights aside. ``itemsize`` is that of its products."""
    per_edge = _PER_EDGE.get(itemsize, 2.0 * itemsize) + _INT8_SUMS * (matmul == "int8")
    size = tokens * max(per_edge * edges, _PER_INPUT * width * 4)
    return int(size if has_gradients else size * _WITHOUT_GRADIENTS)


def runs_in_chunks(setting: str, block: Block, edges: int, size: int, room: float) -> bool:
    """``size`` is its :func:`whole_bytes`. A head has its own way."""
    return (setting == "always" or (setting != "never" and size > room)) and (block.is_layer or not edges)


class Chunker:
    """Decides which runs of a block are in chunks. The runtime owns it. See Note [Blocks in chunks]."""

    def __init__(self, config: MegaTrainConfig, plan: Plan, weights: Weights) -> None:
        self._setting, self._weights = config.chunk_blocks if weights.streams else "never", weights
        self._matmul = config.matmul
        self._room = math.inf if plan.device_budget is None else plan.device_budget - plan.layer_bytes
        self._edges: dict[Block, int] = {}

    def need(self, block: Block, arguments: Sequence[Any]) -> tuple[int, int]:
        """Its tokens, and :func:`whole_bytes`. Zeros if it has no tokens. Call as host."""
        device, first = self._weights.link.device, next(iter(tensors_in(arguments)), None)
        if first is None or first.dim() not in (2, 3) or first.is_nested or not first.is_floating_point():
            return 0, 0
        if block not in self._edges:
            self._edges[block] = edges_of(block.module)
        itemsize = 2 if torch.is_autocast_enabled(device.type) else first.itemsize
        tokens = math.prod(first.shape[:-1])
        return tokens, whole_bytes(
            self._edges[block], tokens, first.shape[-1], itemsize, self._matmul, torch.is_grad_enabled()
        )

    def tokens(self, block: Block, arguments: Sequence[Any]) -> int:
        """Zero unless this run is in chunks."""
        if self._setting == "never":
            return 0
        with as_host():
            tokens, size = self.need(block, arguments)
        return (
            tokens if tokens > 1 and runs_in_chunks(self._setting, block, self._edges[block], size, self._room) else 0
        )


class Chunks(Scope):
    """One run of a block in chunks. Its recorder owns it. See Note [Blocks in chunks]."""

    is_shallow = False

    def __init__(self, tokens: int, weights: Weights, recorder: Recorder) -> None:
        super().__init__(weights.link.device, weights.staleness)
        self._tokens, self._recorder = tokens, weakref.ref(recorder)
        self._is_open = True
        self._deferred: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._leaves: dict[object, tuple[weakref.ref[Tensor], weakref.ref[Leaf]]] = {}
        self._exposed: weakref.WeakSet[Values] = weakref.WeakSet()
        """Those that the block could still write to."""
        self._saved: list[Values] = []

    @contextlib.contextmanager
    def running(self, is_kept: bool = False, is_checkpointed: bool = False) -> Iterator[None]:
        """What the block has returned or left anywhere gets its values, and the leaves go to the frame.

        A frame that ``is_kept`` makes no copies, and the caller may write to what autograd would not have saved.
        """
        try:
            with _Watching(self):
                yield
            with as_host():
                compute(left := stand_ins(list(self._deferred.values())), "the block's end")
                for tensor in left:
                    make_real([tensor], "the block's end")
                if is_kept and not is_checkpointed and self._saved:
                    self.copy_leaves()
            for values in self._saved if self.hooks else ():
                values.put_away(self.hooks[0], self.hooks[1], once=is_checkpointed)
        finally:
            self._is_open, self._leaves, self._saved = False, {}, []

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is F.scaled_dot_product_attention and self.defers:
            return attention.by_heads(lambda function, *args: call(self, function, args, {}), *args, **kwargs)
        if role_of(function) is Role.FACT or not is_torch_op(function) or not self.defers:
            return function(*args, **kwargs)
        return call(self, function, args, kwargs)

    @property
    def defers(self) -> bool:
        return self._is_open and top_saved_hooks() == self.hooks and not in_custom_forward() and super().defers

    def row_dims(self, real: Tensor) -> tuple[int, ...] | None:
        """Those that count the block's tokens, or a multiple of them, as experts' inputs do."""
        if type(real) is not Tensor or not real.is_floating_point() or real.is_nested or real.device != self.device:
            return None
        for rank in range(1, real.dim()):
            count = math.prod(real.shape[:rank])
            if count == self._tokens or (real.dim() == 2 and count and count % self._tokens == 0):
                is_weight = self._staleness(real) is not None
                return None if is_weight else tuple(dim for dim in range(rank) if real.shape[dim] != 1)
        return None

    def leaf(self, real: Tensor) -> Leaf:
        if real.device != self.device:  # A scalar on the host, which NumPy could write to.
            return self._new_leaf(real, real.clone())
        place = storage_id(real.untyped_storage()), real.storage_offset(), real.shape, real.stride()
        key = (
            id(real),
            place,
            0 if real.is_inference() else version_of(real),
            torch.is_grad_enabled(),
            real.requires_grad,
        )
        if (known := self._leaves.get(key)) and known[0]() is real and (leaf := known[1]()):
            return leaf
        leaf, recorder = self._new_leaf(real, real), self._recorder()
        self._leaves[key] = weakref.ref(real), weakref.ref(leaf)
        self._exposed.add(leaf.values)
        if torch.is_grad_enabled():
            self._saved.append(leaf.values)
        if recorder is not None and recorder.tape is not None and recorder.can_move(real):
            with off_tape():
                recorder.describe(real)  # One stash, and not one for each chunk.
        return leaf

    def hands_to_hooks(self, saved: Tensor) -> bool:
        return True

    def note(self, deferred: Tensor) -> None:
        if self._is_open:
            self._deferred[id(deferred)] = deferred

    def before_write(self, written: Iterable[Tensor]) -> None:
        with as_host():
            targets = [each.memory.values if isinstance(each, StandIn) else each for each in written]
            storages = {each.untyped_storage() for each in targets if each is not None and is_describable(each)}
            if storages and self._is_open:
                self._copy([values for values in self._exposed if values.get().untyped_storage() in storages])

    def copy_leaves(self) -> None:
        """Before writes that it could not see, such as those of a custom function's kernels."""
        with as_host():
            self._copy([values for values in self._exposed if self._staleness(values.get()) is None])

    def _copy(self, endangered: Sequence[Values]) -> None:
        for values in endangered:
            values.tensor, self._leaves = as_it_is_now(values.get().clone()), {}
            self._exposed.discard(values)


class _Watching(TorchFunctionMode):
    """Sees the calls on real tensors, where deferring starts."""

    def __init__(self, chunks: Chunks) -> None:
        super().__init__()
        self._chunks = chunks

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The engine's own calls are made as host. For a weight, the router calls the chunks.
        if torch.compiler.is_compiling() or not asks_torch_function() or any(map(is_disguised, types)):
            return function(*args, **kwargs or {})
        return self._chunks.call(function, args, kwargs or {})
