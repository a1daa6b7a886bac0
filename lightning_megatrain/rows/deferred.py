"""What becomes of a call on deferred tensors. See Note [Deferred tensors]."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from ..tensors.nested import map_tensors, tensors_in
from ..tensors.ops import OpFacts, facts_of, run_beneath
from ..tensors.torch_functions import Role, name_of, role_of
from ..tensors.views import is_disguised
from ..torch_internals import (
    CAN_SHARE_DATA,
    OpOverload,
    Unobtrusive,
    as_host,
    base_of,
    is_composite,
    modified_in_place,
    no_torch_function,
    off_tape,
    saved_hooks_are_allowed,
    top_saved_hooks,
    transforms_are_active,
    uncompiled,
    under_compile,
    version_of,
)
from . import reductions
from .nodes import Node, Picked
from .rules import Call, NotRowWise, blank_of
from .scope import Scope
from .stand_in import Memory, StandIn, make_real, on_values, stand_ins, with_twins

aten = torch.ops.aten

_FACTS = frozenset(
    """__len__ _backward_hooks= device dim dtype element_size get_device is_complex is_contiguous is_cpu is_cuda
    is_floating_point is_inference is_leaf is_meta is_mps is_nested is_quantized is_sparse itemsize layout nbytes ndim
    ndimension nelement numel requires_grad retains_grad shape size storage_offset stride""".split()  # noqa: SIM905
)
"""Autograd resets the hooks while it holds a lock on the tensor's history."""
_WATCHES = frozenset(
    """_backward_hooks _grad _grad_fn detach_ grad grad= grad_fn register_hook register_post_accumulate_grad_hook
    requires_grad= requires_grad_ retain_grad""".split()  # noqa: SIM905
)
_AUTOGRAD = frozenset({torch.autograd.grad, torch.autograd.backward, Tensor.backward})
_EXPORTS = frozenset({"__deepcopy__", "__reduce_ex__", "apply_", "map_", "map2_", "module_load"})
_HOMES = frozenset(
    {None, "torch", "torch._C._linalg", "torch._C._nn", "torch._C._special", "torch._tensor", "torch.functional"}
    | {"torch.nn.functional", "lightning_megatrain.matmul.product"}
)


class Deferred(StandIn):
    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        if any(map(is_disguised, types)):  # A host tensor, whose router will call again.
            return NotImplemented
        # An aten op comes from a dispatch mode, which runs below autograd.
        if name in _FACTS or isinstance(function, OpOverload) or transforms_are_active():
            with as_host():
                return function(*args, **kwargs)
        if function in _AUTOGRAD:
            return _autograd(function, args, kwargs)
        if name in _WATCHES and type(args[0]) is cls:
            return _watch(function, args, kwargs)
        scopes = [tensor.memory.scope for tensor in stand_ins((args, kwargs))]
        if not scopes:  # They are in a container that only torch looks into.
            with as_host():
                return function(*args, **kwargs)
        return call(
            next((scope for scope in scopes if scope.multiplies and scope.defers), scopes[0]), function, args, kwargs
        )

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_torch_function():
            return _detached(args[0]) if op is aten.detach.default else on_values(facts_of(op), args, kwargs or {})


def _detached(tensor: StandIn) -> Any:
    node = tensor.node.detached() if tensor.node else None
    tensor.memory.scope.note(result := Deferred.of(node, tensor, tensor.memory))
    return result


def with_real_tensors(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return with_twins(stand_ins((args, kwargs)), "a custom function", function, args, kwargs)


def real(tensor: Tensor) -> Tensor:
    return make_real([tensor], "its values").get(id(tensor), tensor) if isinstance(tensor, StandIn) else tensor


def _watch(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with no_torch_function():
        can_become_real = args[0].can_become_real
        args[0].settle()
    if can_become_real:
        return with_twins(args[:1], name_of(function), function, args, kwargs)
    args[0].watch()
    with as_host():
        return function(*args, **kwargs)


def _autograd(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """It must be entered with torch functions on, and so without stand-ins."""

    def edge(tensor: StandIn) -> Any:
        tensor.watch()
        with no_torch_function():
            if function is not torch.autograd.grad:
                tensor.retain_grad()
            return get_gradient_edge(tensor)

    if function is not torch.autograd.grad:
        inputs = kwargs.get("inputs")
        kwargs = kwargs | {"inputs": map_tensors(edge, [inputs] if isinstance(inputs, Tensor) else inputs, StandIn)}
        return with_real_tensors(function, *args, **kwargs)
    fills, kwargs = kwargs.get("materialize_grads"), kwargs | {"materialize_grads": False}
    found = with_real_tensors(function, args[0], map_tensors(edge, args[1], StandIn), **kwargs)
    pairs = zip(found, args[1], strict=True)
    return tuple(torch.zeros_like(given) if each is None and fills else each for each, given in pairs)


def is_torch_op(function: Any) -> bool:
    """Whether none of the user's code runs in it, and it meets its operands' values only at the dispatcher."""
    is_special = function in _AUTOGRAD or name_of(function) in _EXPORTS or role_of(function) is Role.LAYOUT
    return getattr(function, "__module__", None) in _HOMES and not is_special


def call(scope: Scope, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Put it off if each of its ops can be. Otherwise it runs again, with as few operands made real as will do."""
    waiting, name, defers = stand_ins((args, kwargs)), name_of(function), scope.defers
    if not waiting and not defers:
        return function(*args, **kwargs)
    is_foreign = any(type(each) not in (Tensor, torch.nn.Parameter, Deferred) for each in tensors_in((args, kwargs)))
    if is_foreign or not is_torch_op(function) or under_compile() or not saved_hooks_are_allowed():
        return with_twins(waiting, name, function, args, kwargs)
    if waiting and defers and reductions.is_reduced_loss(function, kwargs):
        return reductions.reduced_loss(function, args, kwargs)
    capture = _Capture(scope, defers, may_refuse=True)
    result = capture.run(function, args, kwargs)
    if (refusal := capture.take_refusal()) is None:
        return capture.finish(result)
    if defers and (result := refusal.in_two_stages(name)) is not None:
        return result
    shared, refusal = refusal.shared, None  # It holds what the call had made so far.
    if read := [tensor for tensor in waiting if tensor.memory not in shared]:
        with no_torch_function():
            spent = [tensor for tensor in read if not _is_expression(tensor)]
        return with_twins(spent or read, name, lambda *a, **k: _again(scope, function, a, k), args, kwargs)
    with no_torch_function():
        alone = [tensor for tensor in waiting if tensor.can_become_real]
    make_real(alone, name)
    if len(alone) == len(waiting) and not scope.multiplies:
        return function(*args, **kwargs)
    return _Capture(scope, defers=False, may_refuse=False).run(function, args, kwargs)


def _again(scope: Scope, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    goes_on = scope.multiplies or stand_ins((args, kwargs))
    return call(scope, function, args, kwargs) if goes_on else function(*args, **kwargs)


def _is_expression(tensor: StandIn) -> bool:
    return tensor.memory.values is None and not tensor.has_new_history


@dataclasses.dataclass
class _Refusal:
    op: Any = None
    args: Any = ()
    kwargs: Any = None
    shared: Sequence[Memory] = ()
    """What the op would write to, or give a view of."""

    def in_two_stages(self, name: str) -> Tensor | None:
        is_that_op = isinstance(self.op, OpOverload) and self.op.overloadpacket.__name__ == name
        if not is_that_op or not isinstance(first := self.args[0], StandIn) or first.memory.values is not None:
            return None
        assert first.node is not None
        return reductions.in_two_stages(self.op, self.args, self.kwargs, first.node.dims)


class _Refused(Exception):
    pass


class _Capture(Unobtrusive):
    """The dispatch mode of one call."""

    def __init__(self, scope: Scope, defers: bool, may_refuse: bool) -> None:
        super().__init__()
        self._scope, self._defers, self._hooks = scope, defers, top_saved_hooks()
        self._may_refuse = may_refuse
        """Until the call has had a side effect, it can be run again."""
        self._refusal: _Refusal | None = None
        self._has_written = False
        self._operands: list[Node] = []
        self._made: weakref.WeakValueDictionary[int, StandIn] = weakref.WeakValueDictionary()

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        has_stand_ins = bool(stand_ins((args, kwargs)))
        hooks = saved_tensors_hooks(self._pack, _unpack) if torch.is_grad_enabled() else contextlib.nullcontext()
        try:
            with no_torch_function(), hooks, self:
                result = function(*args, **kwargs)
        except _Refused:
            return None
        except (RuntimeError, TypeError) as error:  # As from ``numpy()``. With real tensors, a true error comes again.
            if isinstance(error, torch.OutOfMemoryError) or not (self._may_refuse and has_stand_ins):
                raise
            result = None
        finally:
            with no_torch_function():
                for tensor in self._made.values():
                    tensor.note_history()
        parts = result if isinstance(result, tuple | list) else [result]
        if self._may_refuse and has_stand_ins and not all(isinstance(part, Tensor) for part in parts):
            self._refusal = _Refusal()
        else:
            for node in self._operands:
                node.is_used = True
        return result

    def take_refusal(self) -> _Refusal | None:
        refusal, self._refusal = self._refusal, None
        return refusal

    def finish(self, result: Any) -> Any:
        with no_torch_function():
            is_view = type(result) is Deferred and id(base_of(result)) in self._made
        if is_view and result.memory.values is None and self._defers and not self._has_written:
            return call(self._scope, Tensor.clone, (result,), {})  # It costs nothing, and can be written to.
        new = [tensor for tensor in stand_ins(result) if id(tensor) in self._made and tensor.node is tensor.memory.node]
        if final := [tensor for tensor in new if tensor.node and self._scope.is_final(tensor.node)]:
            twins = make_real(final, "its result")
            return map_tensors(lambda tensor: twins.get(id(tensor), tensor), result, StandIn)
        return result

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        if isinstance(tensor, StandIn):
            is_waiting = tensor.memory.values is None
            return (
                functools.partial(_unpack_frozen, tensor.frozen()) if is_waiting else self._pack(tensor.real_values())
            )
        if self._hooks is not None and self._hooks == self._scope.hooks and self._scope.hands_to_hooks(tensor):
            return functools.partial(self._hooks[1], self._hooks[0](tensor))
        return functools.partial(_unchanged, tensor.detach(), version_of(tensor))

    @uncompiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts, kwargs, scope = facts_of(op), kwargs or {}, self._scope
        waiting = stand_ins((args, kwargs))
        if op is aten.detach.default and waiting:
            return _detached(args[0])
        may_start = self._defers and not waiting and not facts.never_reads
        if isinstance(op, OpOverload) and (waiting or (may_start and any(map(scope.row_dims, tensors_in(args))))):
            if torch.is_inference_mode_enabled() and is_composite(op):  # Only there does it arrive whole.
                with self:
                    return run_beneath(dataclasses.replace(facts, call=op.decompose), args, kwargs, scope.device)
            if waiting and (result := _without_values(facts, args, kwargs)) is not None:
                return result
            with contextlib.suppress(NotRowWise):
                return self._put_off(facts, args, kwargs, waiting)
        written = list(facts.written(args, kwargs))
        if waiting and self._may_refuse:
            shared = stand_ins(args[:1] if facts.is_view or op is CAN_SHARE_DATA else written)
            self._refusal = _Refusal(op, args, kwargs, [tensor.memory for tensor in shared])
            raise _Refused
        self._may_refuse &= not (written or facts.is_random)
        scope.before_write(written)
        return on_values(facts, args, kwargs) if waiting else run_beneath(facts, args, kwargs, scope.device)

    def _put_off(self, facts: OpFacts, args: Any, kwargs: dict[str, Any], waiting: Sequence[StandIn]) -> Any:
        nodes: dict[int, Node] = {}
        for tensor in waiting:
            is_fresh = id(tensor) in self._made and tensor.memory.values is None
            if not self._defers or tensor.node is None or not (is_fresh or _is_expression(tensor)):
                raise NotRowWise
            nodes[id(tensor)] = tensor.node if torch.is_grad_enabled() else tensor.node.detached()
        self._operands += nodes.values()
        if facts.writes:
            return self._put_off_write(facts, args, kwargs, nodes)
        blanks, results = Call(self._scope, facts, args, kwargs, nodes).result()
        each = iter(results)

        def stand_in(blank: Tensor) -> Tensor:
            node = next(each)
            memory = args[0].memory if facts.is_view else Memory(node, blank, self._scope)
            self._scope.note(tensor := Deferred.of(node, blank, memory))
            self._made[id(tensor)] = tensor
            return tensor

        return map_tensors(stand_in, blanks)

    def _put_off_write(self, facts: OpFacts, args: Any, kwargs: dict[str, Any], nodes: dict[int, Node]) -> Any:
        """``z.div_(2)`` gives ``z`` another expression, if it has no views."""
        target, name = args[0], facts.op.overloadpacket.__name__
        pure = getattr(
            getattr(aten, name.removesuffix("_"), None), facts.op.name().partition(".")[2] or "default", None
        )
        if not name.endswith("_") or facts.is_view or pure is None or id(target) not in nodes:
            raise NotRowWise
        is_unseen_by_autograd = target.requires_grad and not torch.is_grad_enabled()
        if len(target.memory.members) > 1 or target.node is not target.memory.node or is_unseen_by_autograd:
            raise NotRowWise
        blank, (node, *_) = Call(self._scope, facts_of(pure), args, kwargs, nodes).result()
        if not isinstance(blank, Tensor) or blank.shape != target.shape or blank.dtype is not target.dtype:
            raise NotRowWise
        target.become(node := Picked(blank, node.dims, node))
        is_own = id(target) in self._made
        target.memory.node, self._made[id(target)] = node, target
        self._may_refuse, self._has_written = self._may_refuse and is_own, self._has_written or not is_own
        return target


def _without_values(facts: OpFacts, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """For the ops that take only a layout from their operand."""
    name, first = facts.op.overloadpacket.__name__, args[0]
    if name.startswith("new_"):
        return facts.op(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
    if name == "empty_like":
        with off_tape():
            blank = facts.op(blank_of(first), **kwargs | {"device": torch.device("meta"), "pin_memory": False})
        device = kwargs.get("device") or first.device
        return torch.empty_strided(blank.shape, blank.stride(), dtype=blank.dtype, device=device)
    return None


def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()


def _unpack_frozen(frozen: Tensor) -> Tensor:
    return frozen


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    if version_of(tensor) != version:
        raise modified_in_place(f"a tensor of shape {list(tensor.shape)}")
    return tensor
