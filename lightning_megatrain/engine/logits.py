"""The output of a large final ``Linear``, which is computed only if something other than its loss wants it.

Note [Deferred logits]
Casts, scalings, slices and reshapes of deferred logits give deferred logits, and ``cross_entropy`` takes them in
chunks. Any other use first turns them, and all that were made from them, into the tensors that they stand for, by
running the calls that were put off. Those are the same objects, so views and later writes behave as they always do.
"""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from . import loss
from .functions import name_of
from .modes import as_host, in_backward, off_tape, under_compile
from .nested import map_tensors, tensors_in
from .pending import Pending, restore

_FEWEST_CLASSES, _FEWEST_ROWS = 1024, 128
_FACTS = frozenset(
    """__len__ device dim dtype element_size get_device is_complex is_cpu is_cuda is_floating_point is_meta is_nested
    is_sparse layout ndim ndimension nelement numel requires_grad shape size""".split()  # noqa: SIM905
)
_ON_EACH = frozenset(
    "__mul__ __rmul__ __truediv__ bfloat16 div double float half mul tanh to type type_as".split()  # noqa: SIM905
)
_RESHAPES = frozenset({"contiguous", "flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view"})
_PERMUTES = frozenset({"mT", "movedim", "permute", "swapaxes", "transpose"})


@dataclass
class _Family:
    make_room: Callable[[int], object]
    hooks: Any
    """The saved-tensor hooks under which the layer ran."""
    members: list[weakref.ref["Logits"]] = field(default_factory=list)


@dataclass(frozen=True)
class _Value:
    """``steps`` applied to ``linear(hidden, weight, bias)``, where features and classes lie along ``dim``."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dim: int
    steps: tuple[loss.Step, ...] = ()

    def blank(self) -> Tensor:
        """A meta tensor of its shape and dtype."""
        row = torch.empty(len(self.weight), dtype=self.weight.dtype, device="meta")
        for step in self.steps:
            row = step(row)
        shape = list(self.hidden.shape)
        shape[self.dim] = len(row)
        return row.new_empty(shape)

    def compute(self) -> Tensor:
        return loss.logits_of(self.hidden.movedim(self.dim, -1), self.weight, self.bias, self.steps).movedim(
            -1, self.dim
        )

    def detached(self) -> "_Value":
        bias = None if self.bias is None else self.bias.detach()
        return replace(self, hidden=self.hidden.detach(), weight=self.weight.detach(), bias=bias)


class Logits(Pending):
    _value: _Value
    _family: _Family
    _make: Callable[[], Tensor]

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if name_of(function) in _FACTS:
            with as_host():
                return function(*args, **kwargs)
        if args and type(args[0]) is Logits and all(type(t) is Tensor for t in tensors_in((args[1:], kwargs))):
            result = _put_off(function, args[0], args[1:], kwargs)
            if result is not None:
                return result
        restore((args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached by code that bypasses ``__torch_function__``, whose gradient :class:`_StandIn` then passes on."""
        args, kwargs = map_tensors(lambda logits: logits._value.detached().compute(), (args, kwargs or {}), Logits)
        return op(*args, **kwargs)

    def restore(self) -> None:
        family = self._family
        members = [member for reference in family.members if (member := reference()) is not None]
        with as_host():
            family.make_room(2 * sum(member.nbytes for member in members))
        with saved_tensors_hooks(*family.hooks) if family.hooks else contextlib.nullcontext():
            for member in members:
                if type(member) is Logits:
                    real = member._make()
                    torch._C._swap_tensor_impl(member, real)
                    for name in ("_value", "_family", "_make"):
                        del vars(member)[name]
                    member.__class__, real.__class__ = Tensor, Logits  # type: ignore[assignment]


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: _Value, *_: Tensor | None) -> Tensor:
        ctx.value, blank = value, value.blank()
        return Tensor._make_wrapper_subclass(Logits, blank.shape, dtype=blank.dtype, device=value.hidden.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        value, needed = ctx.value.detached(), ctx.needs_input_grad[1:]
        inputs = [t.requires_grad_() for t, need in zip((value.hidden, value.weight, value.bias), needed) if need]  # noqa: B905
        with torch.enable_grad():
            found = list(torch.autograd.grad(value.compute(), inputs, gradient))
        return None, *(found.pop(0) if need else None for need in needed)


def _deferred(value: _Value, family: _Family, call: Callable[[], Tensor]) -> Logits:
    has_grad, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def make() -> Tensor:
        with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad), torch._C._DisableAutocast():
            return call()

    value = value if has_grad else value.detached()
    with off_tape(), as_host():
        apply: Any = super(torch.autograd.function._SingleLevelFunction, _StandIn).apply
        logits = apply(value, value.hidden, value.weight, value.bias)
    logits._value, logits._family, logits._make = value, family, make
    family.members.append(weakref.ref(logits))
    return logits


def is_head(hidden: Any, weight: Tensor) -> bool:
    """Whether ``linear(hidden, weight)`` could be a vocabulary's logits, and larger than what chunking them adds."""
    if type(hidden) is not Tensor or weight.dim() != 2 or weight.shape[0] < _FEWEST_CLASSES or hidden.is_nested:
        return False
    classes, width = weight.shape
    if hidden.layout is not torch.strided or hidden.dim() < 2 or hidden.shape[-1] != width or not 0 < width < classes:
        return False
    elsewhere = in_backward() or under_compile() or torch._C._are_functorch_transforms_active()
    return hidden.numel() // width >= max(width, _FEWEST_ROWS) and not elsewhere


def defer(hidden: Tensor, weight: Tensor, bias: Tensor | None, make_room: Callable[[int], object]) -> Tensor:
    """``linear`` of device tensors. Nothing may write to ``weight`` or ``bias`` afterwards."""
    kind = hidden.device.type

    def cast(tensor: Tensor, copy: bool = False) -> Tensor:
        casts = torch.is_autocast_enabled(kind) and tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
        return tensor.to(torch.get_autocast_dtype(kind) if casts else tensor.dtype, copy=copy)

    hidden, weight, bias = cast(hidden, copy=True), cast(weight), None if bias is None else cast(bias)
    if hidden.device != weight.device or any(t.dtype is not weight.dtype for t in tensors_in([hidden, bias])):
        return F.linear(hidden, weight, bias)
    family = _Family(make_room, _saved_tensor_hooks())
    return _deferred(_Value(hidden, weight, bias, hidden.dim() - 1), family, lambda: F.linear(hidden, weight, bias))


def _saved_tensor_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def _put_off(function: Any, logits: Logits, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of a call on deferred logits, or None if it needs their values."""
    name, value = name_of(function), logits._value
    if _saved_tensor_hooks() not in (None, logits._family.hooks):
        return None  # A checkpoint must see the same ops when it runs again.
    if function is F.cross_entropy:
        return _loss(logits, *args, **kwargs)
    if "out" in kwargs or kwargs.get("inplace") or kwargs.get("copy"):
        return None
    args, kwargs = map_tensors(Tensor.clone, (args, kwargs)) if name == "__getitem__" else (args, kwargs)
    if name == "detach":
        after: _Value | None = value.detached()
    elif name in _ON_EACH:
        after = _on_each(function, logits, args, kwargs)
        if after is value:
            return logits
    elif name in _PERMUTES:
        marked = torch.empty([1 + (dim == value.dim) for dim in range(logits.dim())], device="meta")
        dim = function(marked, *args, **kwargs).shape.index(2)
        after = replace(value, hidden=function(value.hidden, *args, **kwargs), dim=dim)
    elif name in _RESHAPES:
        after = _reshaped(value, function(value.blank(), *args, **kwargs))
    else:
        after = _indexed(value, *args) if name == "__getitem__" else None
    if after is None:
        return None

    def call() -> Tensor:
        result = function(logits, *args, **kwargs)
        return result.view_as(result) if result is logits else result

    return _deferred(after, logits._family, call)


def _on_each(function: Any, logits: Logits, args: Any, kwargs: dict[str, Any]) -> _Value | None:
    value, probe = logits._value, torch.empty(0, dtype=logits.dtype, device=logits.device)
    converts = name_of(function) in ("to", "type", "type_as")
    if (not converts and tensors_in((args, kwargs))) or kwargs.get("rounding_mode"):
        return None
    with off_tape():
        result = function(probe, *args, **kwargs)
    if not isinstance(result, Tensor) or result.device != probe.device or not result.is_floating_point():
        return None
    if result is probe:
        return value
    dtype = result.dtype
    step = (lambda rows: rows.to(dtype)) if converts else (lambda rows: function(rows, *args, **kwargs))
    return replace(value, steps=(*value.steps, step))


def _reshaped(value: _Value, after: Tensor) -> _Value | None:
    before = value.blank()
    if after.shape == before.shape and after.dtype is before.dtype:
        return replace(value)
    if value.dim != before.dim() - 1 or after.shape[-1:] != before.shape[-1:] or after.dtype is not before.dtype:
        return None
    return replace(value, hidden=value.hidden.reshape(*after.shape[:-1], value.hidden.shape[-1]), dim=after.dim() - 1)


def _indexed(value: _Value, index: Any) -> _Value | None:
    items, dims = list(index) if type(index) is tuple else [index], value.hidden.dim()
    known = all(item is None or item is ... or type(item) in (int, slice, Tensor) for item in items)
    if not known or value.dim != dims - 1 or any(type(i) is Tensor and i.dtype is torch.uint8 for i in items):
        return None
    masks = [item for item in items if type(item) is Tensor and item.dtype is torch.bool]
    taken = sum(item is not None and item is not ... for item in items) + sum(mask.dim() - 1 for mask in masks)
    at = next((position for position, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * (dims - taken)
    if taken > dims or type(classes := items.pop()) is not slice:
        return None
    hidden = value.hidden[(*items, slice(None))]
    steps = value.steps if classes == slice(None) else (*value.steps, lambda rows: rows[..., classes])
    return replace(value, hidden=hidden, dim=hidden.dim() - 1, steps=steps)


def _loss(logits: Logits, target: Tensor, *, size_average: Any = None, reduce: Any = None, **options: Any) -> Any:
    value, shape = logits._value, logits.shape
    ordinary = size_average is None and reduce is None and options.get("reduction") in ("none", "mean", "sum")
    if not ordinary or value.dim != 1 or target.dtype is not torch.int64 or not target.numel():
        return None
    if target.shape != shape[:1] + shape[2:] or any(tensor.requires_grad for tensor in tensors_in(options)):
        return None
    return loss.cross_entropy(value.hidden.movedim(1, -1), (value.weight, value.bias), value.steps, target, **options)


class DeferringHead(TorchFunctionMode):
    """Where host and device are one memory, no parameter reports its uses. This wraps a ``Linear`` block instead."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.linear or kwargs or not is_head(*args[:2]):
            return function(*args, **kwargs or {})
        weight, bias = (None if tensor is None else tensor.clone() for tensor in (*args[1:], None)[:2])
        assert weight is not None
        return defer(args[0], weight, bias, lambda _: None)
