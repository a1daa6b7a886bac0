"""Compiles a layer's graph so that the tape can record its forward.

Note [Pieces]
The tape cannot see Inductor's kernels. So the forward is cut at each product, and at each op that draws random numbers
or is not torch's own. Those run as they do eagerly. What lies between them is compiled piece by piece, and each piece
runs as one pure op, ``megatrain::piece``. A replay then runs only the pieces and products that it needs, and the
kernels are the same under every plan. The backward is compiled whole. Whatever fails to compile or to run, runs
eagerly.
"""

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..tensors.nested import tensors_in
from ..tensors.ops import facts_of
from ..torch_internals import UNSAFE_VIEW, HigherOrderOp, OpOverload, compile_ahead, inductor

log = logging.getLogger(__name__)

_PURE_KERNELS = {"flex_attention", "triton_kernel_wrapper_functional"}
"""Higher-order ops that need the compiler. Any other might draw random numbers."""
_INDUCTOR_DEVICES = {"cpu", "cuda", "mps", "xpu"}


class _Compiled:
    """A pure graph of aten ops."""

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any]) -> None:
        self._graph, self._run = graph, graph.forward
        devices = {each.device.type for node in graph.graph.nodes for each in tensors_in(node.meta.get("val"))}
        if devices <= _INDUCTOR_DEVICES:
            try:
                self._run = inductor(graph, examples)
            except Exception as error:
                self._fall_back(error)

    def _fall_back(self, error: Exception) -> None:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        log.warning(f"megatrain: a part of a layer runs eagerly, because compiling it failed ({cause}).")
        self._run = self._graph.forward

    def __call__(self, *inputs: Any) -> Any:
        try:
            return self._run(*inputs)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or self._run == self._graph.forward:
                raise
            self._fall_back(error)
        return self._run(*inputs)


_pieces: list[_Compiled] = []
_library = torch.library.Library("megatrain", "FRAGMENT")
_library.define("piece(int index, Scalar[] numbers, Tensor[] tensors) -> Tensor[]")
_library.impl(
    "piece", lambda index, numbers, tensors: [*_pieces[index](*numbers, *tensors)], "CompositeExplicitAutograd"
)


def compiled_in_pieces(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """From one of Dynamo's graphs."""
    return compile_ahead(graph, inputs, forward=_cut, backward=_Compiled)


def _stages(graph: fx.Graph) -> list[list[fx.Node]]:
    """Each node as early as it can run. The stages at odd positions are pieces, and the others run eagerly."""
    stages: list[list[fx.Node]] = [[]]
    position, last_eager = dict[fx.Node, int](), 0
    for node in graph.nodes:
        at = max((position[each] for each in node.all_input_nodes), default=0)
        # A draw inside a checkpoint is a higher-order op, which has no example of its result.
        if node.op != "call_function" or not (
            tensors_in(node.meta.get("val")) or isinstance(node.target, HigherOrderOp)
        ):
            at += at % 2
        elif node.target is operator.getitem or _is_view(node):
            pass
        elif _runs_eagerly(node.target):
            at = last_eager = max(at + at % 2, last_eager)  # In their own order, which decides the random draws.
        else:
            at |= 1
        position[node] = at
        stages += [[] for _ in range(at + 1 - len(stages))]
        if node.op != "output":
            stages[at].append(node)
    return stages


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and (node.target.is_view or node.target is UNSAFE_VIEW)


def _runs_eagerly(op: Any) -> bool:
    if not isinstance(op, OpOverload):
        return op.__name__ not in _PURE_KERNELS
    facts = facts_of(op)
    is_special = facts.is_product or facts.is_random or facts.shape_depends_on_data or not facts.is_replayable
    return is_special or op.namespace not in ("aten", "prims")


def _cut(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    outer, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    # Inductor must be given each size that is not constant, also where a piece only sees a multiple of it.
    sizes = [node for node in graph.graph.find_nodes(op="placeholder") if isinstance(node.meta["val"], torch.SymInt)]
    for position, nodes in enumerate(_stages(graph.graph)):
        if position % 2 == 0:
            for node in nodes:
                copies[node] = outer.node_copy(node, copies.__getitem__)
            continue
        inside, whole = set(nodes), _with_their_views(graph.graph, nodes)
        needed = dict.fromkeys([*sizes, *(each for n in whole for each in n.all_input_nodes if each not in whole)])
        tensors = [node for node in needed if node.op != "get_attr" and isinstance(node.meta["val"], Tensor)]
        numbers = [node for node in needed if node.op != "get_attr" and node not in tensors]
        # An op's results may not share memory, so views are made from them outside.
        leaving = set[fx.Node]()
        for node in reversed(nodes):
            if any(user not in inside or (user in leaving and _is_view(user)) for user in node.users):
                leaving.add(node)
        results = [node for node in nodes if node in leaving and not _is_view(node)]
        if results:
            _pieces.append(_piece(graph, [*numbers, *tensors], whole, results))
            given = len(_pieces) - 1, [copies[each] for each in numbers], [copies[each] for each in tensors]
            call = outer.call_function(torch.ops.megatrain.piece.default, given)
            copies |= {node: outer.call_function(operator.getitem, (call, at)) for at, node in enumerate(results)}
        for node in (node for node in nodes if node in leaving and _is_view(node)):
            copies[node] = outer.node_copy(node, copies.__getitem__)
    outer.node_copy(graph.graph.output_node(), copies.__getitem__)
    outer.eliminate_dead_code(lambda node: not _is_view(node))
    return fx.GraphModule(graph, outer).forward


def _with_their_views(graph: fx.Graph, nodes: list[fx.Node]) -> list[fx.Node]:
    """A piece makes its own views of what it is given, which costs it nothing."""
    found = set(nodes)
    for node in reversed(graph.nodes):
        if _is_view(node) and not found.isdisjoint(node.users):
            found.add(node)
    return [node for node in graph.nodes if node in found]


def _piece(whole: fx.GraphModule, inputs: list[fx.Node], nodes: list[fx.Node], results: list[fx.Node]) -> _Compiled:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"given_{index}") for index, node in enumerate(inputs)}
    for node in inputs:
        copies[node].meta["val"] = node.meta["val"]
    for node in nodes:
        copies |= {each: graph.node_copy(each) for each in node.all_input_nodes if each not in copies}  # Constants.
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results))
    graph.eliminate_dead_code(lambda node: not _is_view(node))
    return _Compiled(fx.GraphModule(whole, graph), [node.meta["val"] for node in inputs])
