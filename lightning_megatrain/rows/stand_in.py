"""A tensor whose values are an expression, until something needs them.

Note [Deferred tensors]
A deferred tensor has a shape, strides and a place in autograd's graph, and no memory. A call on it runs as usual down
to the dispatcher, so autocast, type promotion and autograd all do what they always do. There, an op that acts on each
row alone gives another deferred tensor. What autograd saves for it is an expression too. So the graph is complete and
right, and a backward through it would compute whole tensors.

The shortcut lies beside that graph. When values are needed they are computed in chunks, and get a node with edges both
to the stand-in and to the expression's leaves. Its backward sends the gradient straight to the leaves, in chunks.
If anything could tell, because of a hook, a second derivative or a weight that was written meanwhile, it sends the
gradient to the stand-in instead.

A stand-in that nothing else refers to becomes its real tensor, in place. Any other stays a proxy: reads get a twin, and
views and writes go through the dispatcher to the values. So does all code that does not ask ``__torch_function__``.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..kernels.layout import blank_like
from ..tensors.nested import map_tensors, tensors_in
from ..tensors.ops import OpFacts, run_beneath
from ..tensors.views import strided_over
from ..torch_internals import (
    CAN_SHARE_DATA,
    base_of,
    forbid_pointer,
    make_wrapper,
    no_torch_function,
    off_tape,
    swap_contents,
)
from . import runs
from .nodes import Node
from .scope import Scope


class Memory:
    """What a deferred tensor and its views share."""

    def __init__(self, node: Node, blank: Tensor, scope: Scope) -> None:
        self.node: Node | None = node
        self.blank, self.scope, self.is_chunked = blank, scope, scope.is_chunked(node)
        self.is_inference = torch.is_inference_mode_enabled()
        self.values: Tensor | None = None
        self.members: weakref.WeakValueDictionary[int, StandIn] = weakref.WeakValueDictionary()
        self.is_bypassed = False
        """The dispatcher has handed out its values, so autograd may have edges to its members."""


class StandIn(Tensor):
    """Use its methods with torch functions off."""

    memory: Memory
    node: Node | None
    """None once it has a twin."""
    _watched: weakref.ref[Node] | None
    _history: tuple[Any, bool] = None, False
    """Its ``grad_fn`` and ``requires_grad``, as the calls that were put off left them."""
    _twin: tuple[Tensor, Any, Any] | None = None
    """With the ``grad_fn`` of both when it was made."""

    @classmethod
    def of(cls, node: Node | None, blank: Tensor, memory: Memory) -> Any:
        options: Any = dict(storage_offset=blank.storage_offset(), dtype=blank.dtype, device=memory.scope.device)
        with off_tape(), torch.inference_mode(memory.is_inference):
            tensor = make_wrapper(cls, blank.shape, blank.stride(), **options)
        forbid_pointer(tensor)
        tensor.memory, memory.members[id(tensor)] = memory, tensor
        tensor.become(node)
        return tensor

    def become(self, node: Node | None) -> None:
        self.node, self._watched = node, weakref.ref(node) if node else None

    def note_history(self) -> None:
        self._history = self.grad_fn, self.requires_grad

    @property
    def has_new_history(self) -> bool:
        return self.grad_fn is not self._history[0] or self.requires_grad is not self._history[1]

    @property
    def can_become_real(self) -> bool:
        """Whether all that will ever refer to it can refer to its twin instead."""
        node, members = self.node, self.memory.members.values()
        if node is None or self.memory.is_bypassed or self.has_new_history or base_of(self) is not None:
            return False
        is_used = self.requires_grad and (node.is_watched or node.is_used)
        return not is_used and not any(base_of(member) is self for member in members)

    def watch(self) -> None:
        if self._watched is not None and (node := self._watched()) is not None:
            node.is_watched = True

    def real_values(self) -> Tensor:
        """With no history. :func:`compute` comes first."""
        assert self.memory.values is not None
        return strided_over(self.memory.values, self.dtype, self.shape, self.stride(), int(self.storage_offset()))

    def frozen(self) -> Any:
        """For autograd to save. Later writes do not reach it."""
        assert self.node is not None
        with off_tape():
            blank = torch.empty_like(blank_like(self))
        node = self.node.detached()
        return self.of(node, blank, Memory(node, blank, self.memory.scope))

    def settle(self) -> None:
        """Tell its history of a write to its twin, and drop a twin that is out of date."""
        if self._twin is not None:
            twin, twins, own = self._twin
            if twin.grad_fn is not twins:
                with torch.enable_grad():
                    self.copy_(twin)
            if self.grad_fn is not own or self.requires_grad is not twin.requires_grad:
                self._twin = None

    def reshape_like(self, values: Tensor) -> None:
        """For an op such as ``unsqueeze_``."""
        with off_tape():
            self.as_strided_(values.shape, values.stride(), values.storage_offset())
        self.node = self._twin = None

    def _become_real(self, twin: Any) -> None:
        kind, ours = type(self), {name: vars(self).pop(name) for name in _STATE if name in vars(self)}
        del ours["memory"].members[id(self)]
        swap_contents(self, twin)
        self.__class__, twin.__class__ = Tensor, kind  # type: ignore[assignment]
        vars(twin).update(ours, _twin=None)


_STATE = "memory", "node", "_watched", "_history", "_twin"


def stand_ins(value: Any) -> list[StandIn]:
    return list({id(tensor): tensor for tensor in tensors_in(value) if isinstance(tensor, StandIn)}.values())


def compute(tensors: Iterable[StandIn], cause: str) -> None:
    """Give their memories values. ``cause`` names what needs them."""
    memories = [memory for memory in dict.fromkeys(tensor.memory for tensor in tensors) if memory.values is None]
    if memories:
        with memories[0].scope.on_its_stream() as made:
            made += _compute(memories, cause)


def _compute(memories: Sequence[Memory], cause: str) -> list[Tensor]:
    made: dict[Memory, Tensor] = {}
    for memory in memories:
        assert memory.node is not None
        with torch.inference_mode(memory.is_inference):
            if memory.is_chunked:
                blank = memory.blank
                made[memory] = torch.empty_strided(
                    blank.shape, blank.stride(), dtype=blank.dtype, device=memory.scope.device
                )
            else:
                memory.scope.before_whole(memory.blank.nbytes, cause)
                made[memory] = runs.at_once(memory.node, memory.blank)
    if chunked := [memory for memory in memories if memory.is_chunked]:
        nodes: Any = [memory.node for memory in chunked]
        with torch.inference_mode(any(memory.is_inference for memory in chunked)):
            runs.fill(nodes, [made[memory] for memory in chunked])
    for memory, values in made.items():
        memory.values, memory.node = values, None
    return list(made.values())


def make_real(tensors: Sequence[StandIn], cause: str) -> dict[int, Tensor]:
    """Each becomes a real tensor, or gets a twin. Gives the twins by the ids of their stand-ins.

    They share one backward, so they should all go into one op.
    """
    with no_torch_function():
        compute(tensors, cause)
        for tensor in tensors:
            tensor.settle()
        new = [tensor for tensor in tensors if tensor._twin is None]
        swapped = [tensor for tensor in new if tensor.can_become_real]
        _give_twins(new)
        twins = {id(tensor): tensor._twin[0] for tensor in tensors if tensor._twin}
        for tensor in swapped:
            tensor._become_real(twins.pop(id(tensor)))
        return twins


def _give_twins(tensors: Sequence[StandIn]) -> None:
    chunked, whole, twins = list[StandIn](), list[StandIn](), dict[int, Tensor]()
    for tensor in tensors:
        if not tensor.requires_grad:
            with torch.inference_mode(tensor.is_inference()):
                twins[id(tensor)] = tensor.real_values().data
        else:
            has_shortcut = tensor.memory.is_chunked and tensor.node is not None and not tensor.has_new_history
            (chunked if has_shortcut else whole).append(tensor)
    for group, nodes in ((chunked, [tensor.node for tensor in chunked]), *(([tensor], None) for tensor in whole)):
        if group:
            with torch.inference_mode(False), torch.enable_grad(), group[0].memory.scope.on_its_stream():
                values = [tensor.real_values() for tensor in group]
                twins |= dict(zip(map(id, group), runs.with_history(values, group, nodes), strict=True))
    for tensor in tensors:
        tensor._twin, tensor.node = (twins[id(tensor)], twins[id(tensor)].grad_fn, tensor.grad_fn), None


def with_twins(tensors: Sequence[StandIn], cause: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function with real tensors in place of those."""
    if not (twins := make_real(tensors, cause)):
        return function(*args, **kwargs)
    args, kwargs = map_tensors(lambda tensor: twins.get(id(tensor), tensor), (args, kwargs), StandIn)
    result, proxies = function(*args, **kwargs), {id(twins[id(each)]): each for each in tensors if id(each) in twins}
    with no_torch_function():
        for proxy in proxies.values():
            proxy.settle()
    return map_tensors(lambda tensor: proxies.get(id(tensor), tensor), result)


def on_values(facts: OpFacts, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an op at the dispatcher. Autograd has its edges to the stand-ins."""
    if facts.op is CAN_SHARE_DATA:
        raise RuntimeError(
            "megatrain computes this tensor in chunks, so its `.data` cannot be set. `.clone()` it first."
        )
    tensors = stand_ins((args, kwargs))
    written = [tensor for tensor in facts.written(args, kwargs) if isinstance(tensor, StandIn)]
    compute(tensors, facts.op.name().removeprefix("aten::"))
    values = {id(tensor): tensor.real_values() for tensor in tensors}
    for tensor in tensors:
        tensor.memory.is_bypassed = True
    args, kwargs = map_tensors(lambda tensor: values[id(tensor)], (args, kwargs), StandIn)
    result = run_beneath(facts, args, kwargs, tensors[0].device)
    for tensor in written:
        if (now := values[id(tensor)]).shape != tensor.shape or now.stride() != tensor.stride():
            if now.numel() != tensor.numel():
                raise RuntimeError(
                    "megatrain computes this tensor in chunks, so its size is fixed. `.clone()` it first."
                )
            tensor.reshape_like(now)
        if not tensor.memory.is_inference:
            increment_version(tensor.memory.values)  # type: ignore[arg-type]
    return map_tensors(lambda each: next((tensor for tensor in written if values[id(tensor)] is each), each), result)
