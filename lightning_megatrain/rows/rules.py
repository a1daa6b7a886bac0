"""Turns an aten op into nodes, if it acts on each row alone. See Note [Rows]."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..matmul.product import EAGER, product
from ..tensors.nested import map_tensors, tensors_in
from ..tensors.ops import OpFacts
from ..tensors.views import is_describable
from ..torch_internals import NLL_LOSS, off_tape, schema_of
from .fused_loss import Loss
from .nodes import GroupedProduct, Node, Picked, Product, Source, Step
from .scope import Scope

_DEEPEST = 150
"""Nodes in a chain. Computing one recurses."""
_LARGEST_GROUP = 32
"""A reduction over a row dimension up to this size, as over a token's experts, makes it a feature."""
_ELEMENTWISE = frozenset("_to_copy floor_divide gelu masked_fill mse_loss softplus".split())  # noqa: SIM905
_ALONG = frozenset(
    """_log_softmax _softmax all amax amin any argmax argmin cat cumsum flip gather glu linalg_vector_norm logsumexp max
    mean min prod roll scatter scatter_add sort stack std sum topk var var_mean""".split()  # noqa: SIM905
)
_VIEWS = frozenset(
    """_unsafe_view alias expand permute select slice split split_with_sizes squeeze t transpose unbind unsqueeze
    view""".split()  # noqa: SIM905
)


class NotRowWise(Exception):
    pass


class Result(NamedTuple):
    blanks: Any
    """What the op returns, on the meta device."""
    nodes: Sequence[Node]
    """One for each tensor of that."""


def blank_of(tensor: Tensor) -> Tensor:
    with off_tape():
        memory = torch.empty(2**56, dtype=tensor.dtype, device="meta")
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _blank(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    with off_tape():
        return torch.empty(tuple(shape), dtype=dtype, device="meta")


def by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """With the defaults."""
    arguments = schema_of(op).arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    return {each.name: given.get(each.name, each.default_value) for each in arguments}


def _require(condition: object) -> None:
    if not condition:
        raise NotRowWise


@dataclass
class _Place:
    index: int


class Call:
    """One op that may be put off. Make it at the dispatcher."""

    def __init__(self, scope: Scope, facts: OpFacts, args: Any, kwargs: dict[str, Any], nodes: dict[int, Node]) -> None:
        """``nodes`` has those of its deferred operands, by their ids."""
        self._scope, self._facts, self._args, self._kwargs, self._nodes = scope, facts, args, kwargs, nodes
        self._name: str = facts.op.overloadpacket.__name__
        self._tensors = tensors_in((args, kwargs))

    def result(self) -> Result:
        """Raises :class:`NotRowWise`."""
        facts, name = self._facts, self._name
        _require(
            (facts.op.namespace == "aten" or name == "quantized_product") and not (facts.writes or facts.is_random)
        )
        for tensor in self._tensors:
            if (node := self._nodes.get(id(tensor))) is not None:
                _require(node.depth < _DEEPEST and node.count * node.width)
            else:
                is_near = tensor.device == self._scope.device or (tensor.is_cpu and not tensor.dim())
                _require(type(tensor) in (Tensor, torch.nn.Parameter) and is_describable(tensor) and is_near)
        if name in _VIEWS or name == "clone":
            return self._copy() if name == "clone" else self._view()
        if name in _ALONG and self._given.keys() & {"dim", "dims"}:
            return self._along()
        if torch.Tag.pointwise in facts.op.tags or name in _ELEMENTWISE:
            return self._elementwise()
        _require(name in _RULES)
        return _RULES[name](self)

    @functools.cached_property
    def _given(self) -> dict[str, Any]:
        return by_name(self._facts.op, self._args, self._kwargs)

    def _on_blanks(self, blank: Callable[[Tensor], Tensor] = blank_of) -> Any:
        args, kwargs = map_tensors(blank, (self._args, self._kwargs))
        kwargs = {name: value for name, value in kwargs.items() if name != "device"}
        try:
            with off_tape():
                return self._facts.op(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:  # The real op will say what is wrong.
            raise NotRowWise from error

    # Operands

    def _dims_of(self, tensor: Tensor) -> tuple[int, ...] | None:
        node = self._nodes.get(id(tensor))
        return self._scope.row_dims(tensor) if node is None else node.dims

    def _node(self, tensor: Tensor, dims: Iterable[int] = ()) -> Node:
        """``dims`` are for a real tensor."""
        return self._nodes.get(id(tensor)) or Source(tensor, dims, self._scope.leaf(tensor))

    def _first(self, tensor: Tensor) -> Node:
        _require((dims := self._dims_of(tensor)) is not None)
        return self._node(tensor, dims or ())

    def _whole(self, tensor: Tensor) -> Node:
        _require(id(tensor) not in self._nodes)
        return self._node(tensor)

    def _shared_dims(self, rank: int) -> list[int]:
        """The row dimensions of all operands, which are aligned at their ends."""
        leading = [tensor for tensor in self._tensors if id(tensor) in self._nodes] or self._tensors
        found = [(tensor, dims) for tensor in leading if (dims := self._dims_of(tensor)) is not None]
        _require(found)
        return sorted({dim + rank - tensor.dim() for tensor, dims in found for dim in dims})

    def _spread(self, tensor: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Node:
        """An operand with the rows that ``shape`` has, or with none."""
        shift = len(shape) - tensor.dim()
        own = [dim - shift for dim in dims if dim >= shift and tensor.shape[dim - shift] != 1]
        _require(all(tensor.shape[dim] == shape[dim + shift] for dim in own))
        node = self._node(tensor, own)
        _require(list(node.dims) == own)
        if len(own) in (0, len(dims)):
            return node
        sizes = [1] * shift + list(tensor.shape)
        numbers = torch.arange(node.count, device=self._scope.device).view([sizes[dim] for dim in dims])
        places = numbers.expand([shape[dim] for dim in dims]).reshape(-1)
        spread = _blank([shape[dim] if dim in dims else size for dim, size in enumerate(sizes)], node.dtype)
        return Picked(spread, dims, node, places)

    def _steps(self, blanks: Any, dims: Sequence[int], parents: Sequence[Node], name: str = "") -> Result:
        """``parents`` stand for the op's tensors, in order."""
        places = iter(range(len(parents)))
        template, op = map_tensors(lambda _: _Place(next(places)), (list(self._args), self._kwargs)), self._facts.op

        def call(output: int, *chunks: Tensor) -> Tensor:
            args, kwargs = map_tensors(lambda place: chunks[place.index], template, _Place)
            return tensors_in(op(*args, **kwargs))[output]

        outputs = enumerate(tensors_in(blanks))
        name = name or self._name
        return Result(blanks, [Step(each, dims, parents, name, functools.partial(call, at)) for at, each in outputs])

    # Rules

    def _copy(self) -> Result:
        node, blank = self._first(self._args[0]), self._on_blanks()
        return Result(blank, [Picked(blank, node.dims, node)])

    def _view(self) -> Result:
        """The same op on a tensor that has the rows outermost shows, by its strides, where each element comes from."""
        _require(id(self._args[0]) in self._nodes and self._facts.op.name() != "aten::view.dtype")
        node, blanks = self._nodes[id(self._args[0])], self._on_blanks()
        order = [*node.dims, *(dim for dim in range(len(node.shape)) if dim not in node.dims)]
        with off_tape():
            ordered = torch.empty_permuted(node.shape, order, dtype=node.dtype, device="meta")
        return Result(blanks, [self._viewed(node, view) for view in tensors_in(self._on_blanks(lambda _: ordered))])

    def _viewed(self, parent: Node, view: Tensor) -> Node:
        width, strides = parent.width, view.stride()
        dims = [dim for dim, size in enumerate(view.shape) if size != 1 and strides[dim] >= width]
        features = [(size, strides[dim]) for dim, size in enumerate(view.shape) if size != 1 and dim not in dims]
        start, offset = divmod(int(view.storage_offset()), width)
        _require(all(strides[dim] % width == 0 for dim in dims))
        _require(offset + sum((size - 1) * stride for size, stride in features) < width)
        rows = [(view.shape[dim], strides[dim] // width) for dim in dims]
        places: Tensor | int = start
        if not _is_run(rows):
            numbers = torch.arange(parent.count, device=self._scope.device)
            places = numbers.as_strided([size for size, _ in rows], [stride for _, stride in rows], start).reshape(-1)
        is_whole = _is_run(features) and math.prod(size for size, _ in features) == width
        part = None if is_whole else ([size for size, _ in features], [stride for _, stride in features], offset)
        return Picked(view, dims, parent, places, part)

    def _elementwise(self) -> Result:
        given = self._given
        _require(given.get("device") in (None, self._scope.device) and not given.get("pin_memory"))
        _require(not given.get("reduction") and given.get("layout") in (None, torch.strided))
        _require(any(self._dims_of(tensor) is not None for tensor in self._tensors))
        blanks = self._on_blanks()
        _require(isinstance(blanks, Tensor) and not blanks.is_complex())
        dims = self._shared_dims(blanks.dim())
        return self._steps(blanks, dims, [self._spread(tensor, blanks.shape, dims) for tensor in self._tensors])

    def _along(self) -> Result:
        """Ops along some dimensions, which may remove those, or add one."""
        along: Any = self._given.get("dim", self._given.get("dims"))
        first = self._tensors[0]
        rank, adds = first.dim(), self._name == "stack"
        _require(rank and along not in (None, []) and all(tensor.dim() in (0, rank) for tensor in self._tensors))
        dims, blanks = self._shared_dims(rank), self._on_blanks()
        _require(self._scope.is_shallow or all(each.dtype is not torch.int64 for each in tensors_in(blanks)))
        along = [dim % (rank + adds) for dim in ([along] if isinstance(along, int) else along)]
        _require(all(t.shape[dim] == first.shape[dim] for t in self._tensors if t.dim() for dim in dims))
        if adds or set(along).isdisjoint(dims):
            parents = [self._spread(tensor, first.shape, dims) for tensor in self._tensors]
        else:
            _require(len(self._tensors) == 1 and along == dims[-1:] and len(dims) > 1)
            parents, dims = [self._grouped(self._first(first))], dims[:-1]
        if adds:
            dims = [dim + (dim >= along[0]) for dim in dims]
        elif tensors_in(blanks)[0].dim() < rank:
            dims = [dim - sum(gone < dim for gone in along) for dim in dims]
        is_of_rows = self._name == "_log_softmax" and first.shape[along[0]] == parents[0].width
        return self._steps(blanks, dims, parents, "log_softmax of rows" * is_of_rows)

    def _grouped(self, node: Node) -> Node:
        """With its last row dimension as its first feature."""
        last = node.dims[-1]
        _require(node.shape[last] <= _LARGEST_GROUP and math.prod(node.shape[: last + 1]) == node.count)
        places = torch.arange(node.count, device=self._scope.device).view(-1, node.shape[last])
        return Picked(_blank(node.shape, node.dtype), node.dims[:-1], node, places)

    def _norm(self) -> Result:
        node = self._first(self._args[0])
        _require(all(dim < len(node.shape) - len(self._given["normalized_shape"]) for dim in node.dims))
        return self._steps(self._on_blanks(), node.dims, [node, *map(self._whole, self._tensors[1:])])

    def _product(self) -> Result:
        *bias, given, matrix = self._tensors
        _require(self._scope.multiplies and self._dims_of(given) in ((), (0,)) and len(self._args) == len(bias) + 2)
        _require(all(each.shape == matrix.shape[1:] for each in bias) and not self._kwargs)
        _require(all(id(each) not in self._nodes and each.dtype is given.dtype for each in (matrix, *bias)))
        blank, leaves = self._on_blanks(), [self._scope.leaf(each) for each in (matrix, *bias)]
        return Result(blank, [Product(blank, (0,), [self._first(given)], leaves)])

    def _linear(self) -> Result:
        """MPS has a kernel for it."""
        node = self._first(self._args[0])
        _require(self._scope.multiplies and len(node.shape) - 1 not in node.dims and self._args[1].dim() == 2)
        return self._steps(self._on_blanks(), node.dims, [node, *map(self._whole, self._tensors[1:])])

    def _grouped_product(self) -> Result:
        _require(self._scope.multiplies and [tensor.dim() for tensor in self._tensors] == [2, 3, 1])
        (given, matrices, ends), dtype = self._tensors, self._given["out_dtype"]
        _require(self._given["offs"] is ends and self._dims_of(given) == (0,))
        blank, op = _blank((len(given), matrices.shape[2]), dtype or given.dtype), self._facts.op
        parents = [self._first(given), self._whole(matrices), self._whole(ends)]
        call = functools.partial(op, out_dtype=dtype)
        return Result(blank, [GroupedProduct(blank, (0,), parents, self._name, call)])

    def _quantized_product(self) -> Result:
        given, codes, scales, rotation, ends, edge = self._args
        _require(self._scope.multiplies and self._dims_of(given) in ((), (0,)))
        blank, has_rotation = _blank((len(given), codes.shape[-2]), given.dtype), rotation is not None
        # The codes stand in for the edge of a frozen weight, and for ends that there are not.
        operands = [codes if each is None else each for each in (edge, ends, codes, scales, rotation)]

        def call(given: Tensor, edge: Tensor, ends: Tensor, codes: Tensor, scales: Tensor, rotation: Tensor) -> Tensor:
            return product(
                given, codes, scales, rotation if has_rotation else None, ends if is_grouped else None, edge, EAGER
            )

        kind = GroupedProduct if (is_grouped := ends is not None) else Step
        return Result(blank, [kind(blank, (0,), [self._first(given), *map(self._whole, operands)], self._name, call)])

    def _picks_losses(self) -> Result:
        scores, target, weight, reduction, ignored = self._args
        _require(not reduction and id(scores) in self._nodes and scores.dim() > 1 and target.dtype is torch.int64)
        node, blanks = self._nodes[id(scores)], self._on_blanks()
        _require(1 not in node.dims and node.width == scores.shape[1])
        dims = [dim - (dim > 1) for dim in node.dims]
        parents = [node, self._spread(target, target.shape, dims), *map(self._whole, tensors_in(weight))]

        def call(scores: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
            by_row = scores.movedim(1, -1).reshape(target.numel(), -1)
            return NLL_LOSS(by_row, target.reshape(-1), weight, 0, ignored)[0].view(target.shape)

        loss = (Loss if weight is None else Step)(blanks[0], dims, parents, self._name, call)
        vars(loss)["ignored"] = ignored
        total = torch.zeros((), dtype=blanks[1].dtype, device=self._scope.device)
        return Result(blanks, [loss, self._node(total)])

    def _index(self) -> Result:
        """Picks rows, and with one more index a feature of each."""
        tensor, indices = self._args[0], self._args[1]
        rest = self._args[1:]
        if self._name == "index_select":
            _require(rest[1].dim() == 1)
            rest = rest[0] % tensor.dim(), rest[1]
            indices = [*[None] * rest[0], rest[1]]
        _require(all(each is None or (id(each) not in self._nodes) for each in indices))
        dims, taken = self._dims_of(tensor), sum(e.dim() if _is_mask(e) else 1 for e in indices)
        _require(dims and math.prod(tensor.shape[: dims[-1] + 1]) == math.prod(tensor.shape[dim] for dim in dims))
        assert dims is not None
        has_feature = taken == tensor.dim() and dims[-1] < taken - 1
        rank = tensor.dim() - 1 if has_feature else max(dims[-1] + 1, taken)
        _require(math.prod(tensor.shape[dims[-1] + 1 : rank]) == 1 and rank < tensor.dim())
        numbers = torch.arange(math.prod(tensor.shape[:rank]), device=self._scope.device).view(tensor.shape[:rank])
        if has_feature:
            return self._index_features(self._first(tensor), numbers, indices)
        places = self._facts.op(numbers, *rest)
        # Each use of a row would compute it again.
        _require(places.numel() == numbers.numel() or self._scope.is_shallow or id(tensor) not in self._nodes)
        blank = _blank((*places.shape, *tensor.shape[rank:]), tensor.dtype)
        return Result(blank, [Picked(blank, range(places.dim()), self._first(tensor), places.reshape(-1))])

    def _index_features(self, parent: Node, numbers: Tensor, indices: list[Tensor | None]) -> Result:
        _require(not any(each is None or _is_mask(each) for each in indices))
        *of_rows, features = torch.broadcast_tensors(*indices)
        places, size = numbers[tuple(of_rows)].reshape(-1), parent.width
        wide, dims = _blank((*features.shape, size), parent.dtype), range(features.dim())
        chosen = torch.where(features < 0, features + size, features).long()[..., None]
        parents = [Picked(wide, dims, parent, places), self._node(chosen, dims)]
        blank = _blank(features.shape, parent.dtype)
        return Result(blank, [Step(blank, dims, parents, "gather", lambda rows, at: rows.gather(-1, at)[..., 0])])


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _is_run(dims: Sequence[tuple[int, int]]) -> bool:
    """Whether those sizes and strides step through consecutive elements."""
    return all(stride == math.prod(size for size, _ in dims[at + 1 :]) for at, (_, stride) in enumerate(dims))


_RULES: dict[str, Callable[[Call], Result]] = {
    "native_layer_norm": Call._norm,
    "_fused_rms_norm": Call._norm,
    "mm": Call._product,
    "addmm": Call._product,
    "linear": Call._linear,
    "_grouped_mm": Call._grouped_product,
    "quantized_product": Call._quantized_product,
    "nll_loss_forward": Call._picks_losses,
    "nll_loss2d_forward": Call._picks_losses,
    "index": Call._index,
    "index_select": Call._index,
}
