"""The output of a large final ``Linear``, which never exists whole while it is only used row by row.

Note [Deferred logits]
The product is put off, and so is each op after it that keeps the rows wide. A narrow result, such as a loss for each
token, is computed in chunks at once, so that nothing which a user keeps holds the head's weight. Any other use makes
the whole tensor, by the ops that plain torch would have run. No mode watches the code after the head, so each real
operand is copied.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..tensors.nested import tensors_in
from ..torch_internals import in_backward, no_torch_function, top_saved_hooks, transforms_are_active, under_compile
from .deferred import call
from .leaves import Leaf
from .nodes import Node
from .scope import Scope, Staleness

_FEWEST_CLASSES, _FEWEST_ROWS = 1024, 128


class _Logits(Scope):
    def __init__(self, hidden: Tensor, staleness: Staleness, before_whole: Callable[[int, str], object]) -> None:
        super().__init__(hidden.device, staleness)
        self._width, self._before_whole = hidden.shape[-1], before_whole
        self.multiplies = True
        """Only during the head's own product, whose operands are private."""

    @property
    def defers(self) -> bool:
        return top_saved_hooks() in (None, self.hooks) and super().defers

    def row_dims(self, real: Tensor) -> tuple[int, ...] | None:
        return tuple(range(real.dim() - 1)) if self.multiplies else None

    def leaf(self, real: Tensor) -> Leaf:
        if self.multiplies:
            return self._new_leaf(real, real)
        once = real.detach()[tuple(slice(1) if stride == 0 else slice(None) for stride in real.stride())]
        return self._new_leaf(real, once.clone().expand(real.shape))

    def hands_to_hooks(self, saved: Tensor) -> bool:
        return self._staleness(saved) is not None

    def is_final(self, node: Node) -> bool:
        return node.width <= self._width or not node.count

    is_chunked = is_final

    def before_whole(self, size: int, cause: str) -> None:
        self._before_whole(size, cause)


def has_head_shape(weight: Tensor) -> bool:
    return weight.dim() == 2 and weight.shape[0] >= _FEWEST_CLASSES and 0 < weight.shape[1] < weight.shape[0]


def repays_chunks(rows: int, weight: Tensor) -> bool:
    """Whether the logits are larger than what chunking them adds."""
    return rows >= max(weight.shape[1], _FEWEST_ROWS)


def is_head(hidden: Any, weight: Tensor) -> bool:
    """Whether ``linear(hidden, weight)`` could be a vocabulary's logits, which are best used in chunks."""
    if type(hidden) is not Tensor or not has_head_shape(weight) or hidden.is_nested:
        return False
    width = weight.shape[1]
    if hidden.layout is not torch.strided or hidden.dim() < 2 or hidden.shape[-1] != width:
        return False
    elsewhere = in_backward() or under_compile() or transforms_are_active()
    return repays_chunks(hidden.numel() // width, weight) and not elsewhere


def defer(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    staleness: Staleness = lambda _: None,
    before_whole: Callable[[int, str], object] = lambda *_: None,
) -> Tensor:
    """``linear`` of device tensors. Nothing may write to ``weight`` or ``bias`` afterwards."""
    kind = hidden.device.type

    def cast(tensor: Tensor, **options: Any) -> Tensor:
        casts = torch.is_autocast_enabled(kind) and tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
        return tensor.to(torch.get_autocast_dtype(kind) if casts else tensor.dtype, **options)

    hidden = cast(hidden, copy=True, memory_format=torch.contiguous_format)
    weight, bias = cast(weight), None if bias is None else cast(bias)
    if hidden.device != weight.device or any(t.dtype is not weight.dtype for t in tensors_in([hidden, bias])):
        return F.linear(hidden, weight, bias)
    scope = _Logits(hidden, staleness, before_whole)
    with no_torch_function():
        logits = call(scope, F.linear, (hidden, weight, bias), {})
    scope.multiplies = False
    return logits


class DeferringHead(TorchFunctionMode):
    """Where host and device are one memory, no parameter reports its uses. This wraps a ``Linear`` block instead."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.linear or kwargs or not is_head(*args[:2]):
            return function(*args, **kwargs or {})
        weight, bias = (None if tensor is None else tensor.clone() for tensor in (*args[1:], None)[:2])
        assert weight is not None
        return defer(args[0], weight, bias)
