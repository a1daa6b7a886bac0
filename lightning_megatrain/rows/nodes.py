"""Expressions whose every row follows from single rows of their operands.

Note [Rows]
Some of a node's dimensions count its rows, and the others are its features. Rows are numbered in the order of those
dimensions. A chunk of a node has the node's rank: its rows lie along the first row dimension, and the other row
dimensions have size one. So an op on features takes the same arguments for a chunk as for the whole. A dimension of
size one is always a feature.
"""

import copy
import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import native_apply
from .leaves import Leaf

Rows = slice | Tensor
"""A run of rows, or their numbers."""


def length(rows: Rows) -> int:
    return rows.stop - rows.start if isinstance(rows, slice) else len(rows)


def _numbers(rows: Rows, device: torch.device) -> Tensor:
    return torch.arange(rows.start, rows.stop, device=device) if isinstance(rows, slice) else rows


def _key(rows: Rows) -> object:
    return (rows.start, rows.stop) if isinstance(rows, slice) else id(rows)


class Node:
    """It never changes, except that it can come to be watched or used."""

    def __init__(self, blank: Tensor, dims: Iterable[int], parents: Sequence["Node"], leaves: Sequence[Leaf] = ()):
        self.shape, self.dtype, self.parents, self.leaves = blank.shape, blank.dtype, parents, leaves
        self.dims = tuple(dim for dim in sorted(dims) if self.shape[dim] != 1)
        self.count = math.prod(self.shape[dim] for dim in self.dims)
        self.width = math.prod(size for dim, size in enumerate(self.shape) if dim not in self.dims)
        self.depth: int = 1 + max((parent.depth for parent in parents), default=0)
        self.has_gradient: bool = any(p.has_gradient for p in parents) or any(leaf.sum for leaf in leaves)
        self.is_watched = False
        """Whether somebody may look at its gradient, so that no shortcut can go around it."""
        self.is_used = False
        """Whether autograd may have an edge to a stand-in of it."""
        self._detached: Node | None = None

    def detached(self) -> "Node":
        """The same values, with no hold on any graph."""
        if not self.has_gradient:
            return self
        if self._detached is None:
            twin = self._detached = copy.copy(self)
            twin.parents = [parent.detached() for parent in self.parents]
            twin.leaves = [Leaf(leaf.values) for leaf in self.leaves]
            twin.has_gradient, twin._detached = False, None
        return self._detached

    def compute(self, chunk: "Chunk", rows: Rows) -> Tensor:
        raise NotImplementedError

    def read_by_backward(self) -> Sequence["Node"]:
        """The parents whose values its backward needs."""
        return self.parents

    def by_row(self, chunk: Tensor) -> Tensor:
        return chunk.movedim(self.dims[0], 0) if self.dims else chunk[None]

    def shaped(self, by_row: Tensor, count: int) -> Tensor:
        """A chunk, from a tensor with its elements in the order of rows."""
        if not self.dims:
            return by_row.reshape(self.shape)
        rest = [1 if dim in self.dims else size for dim, size in enumerate(self.shape) if dim != self.dims[0]]
        return by_row.reshape(count, *rest).movedim(0, self.dims[0])

    def locate(self, whole: Tensor, rows: Rows) -> tuple[Tensor, Any]:
        """A view of a tensor of its shape, and the index that gives those rows of that."""
        if not (rank := len(self.dims)):
            return whole[None], rows
        front = whole.movedim(self.dims, tuple(range(rank)))
        sizes, strides = front.shape[:rank], front.stride()[:rank]
        if all(strides[dim - 1] == strides[dim] * sizes[dim] for dim in range(1, rank)):
            return front.flatten(0, rank - 1), rows
        numbers = _numbers(rows, whole.device)
        return front, tuple(numbers // math.prod(sizes[dim + 1 :]) % sizes[dim] for dim in range(rank))

    def read(self, whole: Tensor, rows: Rows) -> Tensor:
        view, index = self.locate(whole, rows)
        return self.shaped(view[index], length(rows))

    def write(self, whole: Tensor, rows: Rows, chunk: Tensor, add: bool = False) -> None:
        view, index = self.locate(whole, rows)
        values = self.by_row(chunk).reshape(length(rows), *view.shape[len(index) if type(index) is tuple else 1 :])
        if isinstance(index, slice):
            (view[index].add_ if add else view[index].copy_)(values)
        else:
            view.index_put_(index if type(index) is tuple else (index,), values.to(view.dtype), accumulate=add)


class Source(Node):
    """A real tensor, by rows. With no row dimension each chunk reads all of it, as of a norm's weight."""

    def __init__(self, blank: Tensor, dims: Iterable[int], leaf: Leaf) -> None:
        super().__init__(blank, dims, (), (leaf,))

    def compute(self, chunk: "Chunk", rows: Rows) -> Tensor:
        whole = self.leaves[0].values.get()
        values = self.read(whole, rows) if self.dims else whole
        if self.leaves[0] not in chunk.wanted:
            return values
        chunk.inputs.append((values := values.detach().requires_grad_(), functools.partial(self.add_gradient, rows)))
        return values

    def add_gradient(self, rows: Rows, gradient: Tensor) -> None:
        total = self.leaves[0].sum
        assert total is not None
        if self.dims:
            self.write(total.total(is_wide=not isinstance(rows, slice)), rows, gradient, add=True)
        else:
            total.add(gradient)


class Picked(Node):
    """Rows of its parent, in any shape. It can also take a strided part of each."""

    def __init__(self, blank: Tensor, dims: Iterable[int], parent: Node, places: Tensor | int = 0, part: Any = None):
        """``places`` has the parent's row for each of its own, or is where their run starts.

        With two dimensions, it has several for each, which lie side by side. ``part`` is sizes, strides and an offset.
        """
        super().__init__(blank, dims, (parent,))
        self.places, self.part = places, part
        self.group = places.shape[1] if isinstance(places, Tensor) and places.dim() == 2 else 1

    @property
    def keeps_rows(self) -> bool:
        return not isinstance(self.places, Tensor) and self.count == self.parents[0].count

    def parent_rows(self, rows: Rows) -> Rows:
        if isinstance(self.places, Tensor):
            return self.places[rows].reshape(-1)
        if isinstance(rows, slice):
            return slice(rows.start + self.places, rows.stop + self.places)
        return rows + self.places if self.places else rows

    def compute(self, chunk: "Chunk", rows: Rows) -> Tensor:
        (parent,), count = self.parents, length(rows)
        if parent.dims:
            values = parent.by_row(chunk.of(parent, chunk.mapped(self, rows)))
        else:
            values = chunk.of(parent, slice(0, 1)).expand(count * self.group, *parent.shape)
        if self.part is not None:
            (sizes, strides, offset), values = self.part, values.contiguous()
            values = values.as_strided((count, *sizes), (parent.width, *strides), values.storage_offset() + offset)
        return self.shaped(values, count)

    def read_by_backward(self) -> Sequence[Node]:
        return ()


class Step(Node):
    """An op on the features of its parents, which all have its rows or none."""

    _LINEAR = frozenset({"_to_copy", "add", "cat", "clone", "mean", "neg", "stack", "sub", "sum"})

    def __init__(self, blank: Tensor, dims: Iterable[int], parents: Sequence[Node], name: str, call: Any) -> None:
        super().__init__(blank, dims, parents)
        self.name, self.call = name, call

    def compute(self, chunk: "Chunk", rows: Rows) -> Tensor:
        return self.call(*(chunk.of(parent, rows if parent.dims else slice(0, 1)) for parent in self.parents))

    def read_by_backward(self) -> Sequence[Node]:
        if self.name == "mul":
            return [
                factor for factor, other in zip(self.parents, self.parents[::-1], strict=True) if other.has_gradient
            ]
        return () if self.name in self._LINEAR else self.parents


class Product(Node):
    """Its parent times a matrix, plus a bias if it has a second leaf. Their gradients go straight into their sums."""

    def compute(self, chunk: "Chunk", rows: Rows) -> Tensor:
        given = chunk.of(self.parents[0], rows)
        if not (chunk.wanted and self.has_gradient):
            return self.multiply(given)
        return native_apply(_Multiplied)(given, chunk.anchor(given), self, chunk.wanted, self not in chunk.unread)

    def multiply(self, given: Tensor) -> Tensor:
        matrix, *bias = (leaf.values.get() for leaf in self.leaves)
        return torch.addmm(bias[0], given, matrix) if bias else torch.mm(given, matrix)

    def read_by_backward(self) -> Sequence[Node]:
        return self.parents if self.leaves[0].sum else ()


class _Multiplied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Tensor, _: Tensor, node: Product, wanted: Container[Leaf], is_read: bool) -> Tensor:
        ctx.node, ctx.wanted = node, wanted
        ctx.save_for_backward(given if node.leaves[0] in wanted else None)
        return node.multiply(given) if is_read else given.new_zeros(()).expand(len(given), node.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (given,), (matrix, *bias) = ctx.saved_tensors, ctx.node.leaves
        if matrix in ctx.wanted:
            matrix.sum.add_product(given.T, gradient)
        if bias and bias[0] in ctx.wanted:
            bias[0].sum.add(gradient.sum(0, dtype=bias[0].sum.total().dtype))
        return gradient @ matrix.values.get().T if ctx.needs_input_grad[0] else None, None, None, None, None


class GroupedProduct(Step):
    """Runs of rows, each times one of a stack of matrices. Its third parent has the rows at which those runs end."""

    def compute(self, chunk: "Chunk", rows: Rows) -> Tensor:
        given = chunk.of(self.parents[0], rows)
        matrices, ends, *rest = (chunk.of(parent, slice(0, 1)) for parent in self.parents[1:])
        if isinstance(rows, slice):
            return self._multiply(given.contiguous(), matrices, (ends - rows.start).clamp(0, length(rows)), *rest)
        numbers, order = rows.sort()
        ends = torch.searchsorted(numbers, ends.long()).to(ends.dtype)
        return self._multiply(given[order], matrices, ends, *rest)[order.argsort()]

    def _multiply(self, given: Tensor, matrices: Tensor, ends: Tensor, *rest: Tensor) -> Tensor:
        if matrices.requires_grad:
            matrices = native_apply(_ZeroIfUnused)(matrices, ends.diff(prepend=ends.new_zeros(1)) == 0)
        return self.call(given, matrices, ends, *rest)


class _ZeroIfUnused(torch.autograd.Function):
    """Most matrices have no row in a chunk, and some cards' kernels leave the gradient of those unwritten."""

    @staticmethod
    def forward(ctx: Any, matrices: Tensor, is_unused: Tensor) -> Tensor:
        ctx.is_unused = is_unused
        return matrices.view_as(matrices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.masked_fill_(ctx.is_unused[:, None, None], 0), None


class Chunk:
    """Computes some rows of some nodes, and each node once."""

    def __init__(self, wanted: Container[Leaf] = (), unread: Container[Node] = ()) -> None:
        """For a backward, it is told which leaves get gradients, and which nodes' values nothing would read."""
        self.wanted, self.unread = wanted, unread
        self.inputs: list[tuple[Tensor, Callable[[Tensor], None] | None]] = []
        """The start of its graph, each with what takes its gradient."""
        self._values: dict[object, Tensor] = {}
        self._rows: dict[object, Rows] = {}

    def of(self, node: Node, rows: Rows) -> Tensor:
        if (key := (node, _key(rows))) not in self._values:
            self._values[key] = node.compute(self, rows)
        return self._values[key]

    def mapped(self, node: Picked, rows: Rows) -> Rows:
        if (key := (_key(node.places) if isinstance(node.places, Tensor) else node, _key(rows))) not in self._rows:
            self._rows[key] = node.parent_rows(rows)
        return self._rows[key]

    def anchor(self, like: Tensor) -> Tensor:
        """Makes autograd run a node that has only side effects."""
        self.inputs.append((anchor := like.new_empty(0).requires_grad_(), None))
        return anchor

    def forget_values(self) -> None:
        self._values = {}


def graph(outputs: Iterable[Node]) -> dict[Node, int]:
    """Each node before its parents, with how many of its rows one row of an output takes."""
    found, waiting = dict.fromkeys(outputs, 1), list(outputs)
    while waiting:
        node = waiting.pop()
        factor = found[node] * (node.group if isinstance(node, Picked) else 1)
        for parent in node.parents:
            if found.get(parent, 0) < factor:
                found[parent] = factor
                waiting.append(parent)
    return dict(sorted(found.items(), key=lambda pair: -pair[0].depth))
