"""Computes nodes and their gradients, a chunk at a time. The backward makes each chunk's values again.

That costs one more product than taking the gradient in the forward would. In return each chunk meets the real upstream
gradient, so loss scaling, weights for each token and several backwards all work as they do on whole tensors.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..kernels.layout import pieces, same_layout
from ..memory.heap import Heap
from ..tensors.views import is_describable
from ..torch_internals import (
    graph_is_retained,
    native_apply,
    no_autocast,
    no_torch_function,
    top_saved_hooks,
    transforms_are_active,
)
from . import fused_loss
from .leaves import Leaf
from .nodes import Chunk, Node, Picked, Product, Source, graph

_CHUNKS = 16
CHUNK_BYTES = 2**29
"""About the most that the values of one chunk take together."""


def chunk_rows(rows: int, row_bytes: int, depth: int) -> int:
    """By the shapes alone, since the chunks decide the rounding.

    Beside the ``depth`` of a product, short ones spend their time summing its matrix's gradient.
    """
    return max(min(max(-(-rows // _CHUNKS), depth // 4), CHUNK_BYTES // max(row_bytes, 1)), 1)


def _chunks(outputs: Sequence[Node], device: torch.device) -> Iterator[slice]:
    nodes, count, heap = graph(outputs), outputs[0].count, Heap(device)
    # Without indices, so that a backward has the chunks of its forward, and ``topk`` chooses alike in both.
    computed = (n for n in nodes if n.dims and n.dtype.is_floating_point and not isinstance(n, Picked | Source))
    row_bytes = sum(nodes[node] * node.width * node.dtype.itemsize for node in computed)
    depth = max((min(node.width, node.parents[0].width) for node in nodes if isinstance(node, Product)), default=0)
    for rows in pieces(count, chunk_rows(count, row_bytes, depth)) if count else [slice(0, 0)]:
        yield rows
        heap.check()


def _by_count(nodes: Sequence[Node]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, node in enumerate(nodes):
        groups[node.count].append(index)
    return list(groups.values())


@contextlib.contextmanager
def _plainly(outputs: Sequence[Node]) -> Iterator[None]:
    """The nodes hold autocast's casts. The leaves are fetched here, and not in the backward of a chunk."""
    with no_torch_function(), no_autocast(), torch.no_grad(), contextlib.ExitStack() as stack:
        for leaf in _leaves(outputs):
            stack.enter_context(leaf.values.at_hand())
        yield


def fill(nodes: Sequence[Node], targets: Sequence[Tensor]) -> None:
    """Write each node's values to a tensor of its shape. What the nodes share is computed once."""
    with _plainly(nodes):
        for group in _by_count(nodes):
            if len(group) == 1 and (loss := fused_loss.behind(nodes[group[0]])):
                targets[group[0]].copy_(loss.losses().view(targets[group[0]].shape))
                continue
            for rows in _chunks([nodes[index] for index in group], targets[0].device):
                chunk = Chunk()
                for index in group:
                    nodes[index].write(targets[index], rows, chunk.of(nodes[index], rows))


def at_once(node: Node, blank: Tensor) -> Tensor:
    """In the layout of ``blank``, by the very ops that were put off. The node must not be a view of a leaf."""
    with _plainly([node]):
        chunk = Chunk().of(node, rows := slice(0, node.count))
        if node.dims == tuple(range(len(node.dims))) or len(node.dims) == 1:
            whole = chunk.reshape(node.shape)
            if same_layout(whole, blank) and whole.untyped_storage().nbytes() == whole.nbytes:
                return whole.detach()
        node.write(whole := torch.empty_like(blank, device=chunk.device), rows, chunk)
        return whole


def with_history(values: Sequence[Tensor], stand_ins: Sequence[Tensor], nodes: Any) -> list[Tensor]:
    """Real tensors for stand-ins. With ``nodes`` their gradients go to the leaves in chunks, if nobody can tell."""
    tokens = [leaf.token for leaf in _leaves(nodes or ()) if leaf.token is not None]
    return list(native_apply(_Chunked)((values, nodes), *stand_ins, *tokens))


def _leaves(outputs: Sequence[Node]) -> list[Leaf]:
    return list(dict.fromkeys(leaf for node in graph(outputs) for leaf in node.leaves))


class _Chunked(torch.autograd.Function):
    """See Note [Deferred tensors]."""

    @staticmethod
    def forward(ctx: Any, given: Any, *_: Tensor) -> tuple[Tensor, ...]:
        values, ctx.nodes = given
        ctx.set_materialize_grads(False)
        return tuple(tensor.data for tensor in values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        nodes, nothing = ctx.nodes, [None] * (len(ctx.needs_input_grad) - 1 - len(gradients))
        ctx.nodes = nodes if graph_is_retained() else None
        pairs = [(node, each) for node, each in zip(nodes or (), gradients, strict=False) if each is not None]
        if not pairs or not _is_unseen(*zip(*pairs, strict=True)):
            return None, *gradients, *nothing
        for group in _by_count([node for node, _ in pairs]):
            _backward([pairs[index] for index in group])
        return None, *(None for _ in gradients), *nothing


def _is_unseen(outputs: Sequence[Node], gradients: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled() or transforms_are_active() or not all(map(is_describable, gradients)):
        return False
    return not any(node.is_watched or any(leaf.values.is_stale() for leaf in node.leaves) for node in graph(outputs))


def _unread(outputs: Sequence[Node]) -> set[Node]:
    """The last product of a stretch is the usual one."""
    nodes, read = graph(outputs), set[Node]()
    for node in nodes:
        read.update(node.parents if node in read else node.read_by_backward())
    return nodes.keys() - read


def _backward(pairs: Sequence[tuple[Node, Tensor]]) -> None:
    outputs, wanted = [node for node, _ in pairs], set[Leaf]()
    for leaf in _leaves(outputs):
        if leaf.sum is not None and leaf.is_wanted():
            leaf.sum.begin()
            wanted.add(leaf)
    hooks = saved_tensors_hooks(Tensor.detach, lambda tensor: tensor) if top_saved_hooks() else contextlib.nullcontext()
    with _plainly(outputs), hooks:
        if len(pairs) == 1 and (loss := fused_loss.behind(outputs[0])) and loss.has_run:
            loss.backward(pairs[0][1].reshape(-1), wanted)
            return
        unread = _unread(outputs)
        for rows in _chunks(outputs, pairs[0][1].device):
            _backward_of(Chunk(wanted, unread), pairs, rows)


def _backward_of(chunk: Chunk, pairs: Sequence[tuple[Node, Tensor]], rows: slice) -> None:
    with torch.enable_grad():
        ends = [(chunk.of(node, rows), node.read(gradient, rows)) for node, gradient in pairs]
    chunk.forget_values()
    if ends := [end for end in ends if end[0].requires_grad]:
        values, gradients = zip(*ends, strict=True)
        found = torch.autograd.grad(values, [tensor for tensor, _ in chunk.inputs], gradients, allow_unused=True)
        for (_, take), gradient in zip(chunk.inputs, found, strict=True):
            if take is not None and gradient is not None:
                take(gradient)
