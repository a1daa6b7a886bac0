"""The plain cross-entropy of a product, by fused kernels, on a device where those have passed their trials."""

from collections.abc import Container, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.layout import pieces
from ..kernels.loss import add_product, log_sums, to_loss_gradient
from .leaves import Leaf
from .nodes import Chunk, Node, Picked, Product, Rows, Source, Step

_CHUNKS = 16
_LARGEST_CHUNK = 2**27
"""Elements."""
_ALIGNMENT = 128


def chunk_rows(rows: int, weight: Tensor) -> int:
    classes, width = weight.shape
    return max(min(max(-(-rows // _CHUNKS), width // 4), _LARGEST_CHUNK // classes), 1)


class Loss(Step):
    """``nll_loss`` with no weights for classes and no reduction. Its parents are the scores and the targets."""

    ignored = -100
    _sums: Tensor | None = None
    """Each row's :func:`log_sums`, once the fused forward has run."""

    @property
    def has_run(self) -> bool:
        return self._sums is not None

    def head(self) -> tuple[Product, list[Picked]] | None:
        """If the scores are an fp32 log-softmax of some rows of a real tensor's product. With the picks of those."""
        node, picks, names = self.parents[0], list[Picked](), list[str]()
        while node.width == self.parents[0].width and not isinstance(node, Product):
            if isinstance(node, Picked) and node.part is None and node.group == 1 and node.parents[0].dims:
                picks.append(node)
            elif isinstance(node, Step) and node.dtype is torch.float32 and len(node.parents) == 1:
                names.append(node.name)
            else:
                return None
            node = node.parents[0]
        is_plain = names in (["log_softmax of rows"], ["log_softmax of rows", "_to_copy"])
        return (node, picks) if is_plain and isinstance(node, Product) and type(node.parents[0]) is Source else None

    def _operands(self) -> tuple[Product, Rows, list[Any], Tensor]:
        found = self.head()
        assert found is not None
        product, rows = found[0], slice(0, self.count)
        target, places = Chunk().of(self.parents[1], rows).reshape(-1), rows
        for pick in found[1]:
            places = pick.parent_rows(places)  # type: ignore[assignment]
        matrix, *bias = (leaf.values.get() for leaf in product.leaves)
        return product, places, [Chunk().of(product.parents[0], places), matrix.T, next(iter(bias), None)], target

    def losses(self) -> Tensor:
        _, _, (hidden, weight, bias), target = self._operands()
        losses, self._sums = _forward(hidden, weight, bias, target, target == self.ignored)
        return losses

    def backward(self, upstream: Tensor, wanted: Container[Leaf]) -> None:
        product, places, operands, target = self._operands()
        source: Any = product.parents[0]
        leaves: Any = [source.leaves[0], *product.leaves, None][:3]
        assert self._sums is not None
        given = self._sums, target, upstream.masked_fill(target == self.ignored, 0.0)
        of_hidden, of_weight, of_bias = _backward(operands, [leaf in wanted for leaf in leaves], *given)
        if of_hidden is not None:
            source.add_gradient(places, of_hidden)
        if of_weight is not None:
            leaves[1].sum.add(of_weight.T, is_own=True)
        if of_bias is not None:
            leaves[2].sum.add(of_bias, is_own=True)


def behind(node: Node) -> Loss | None:
    """The loss that a node is, in some shape, if the fused kernels can take it."""
    while isinstance(node, Picked) and node.keeps_rows and node.part is None:
        node = node.parents[0]
    if not isinstance(node, Loss) or not node.count or (head := node.head()) is None:
        return None
    weight = head[0].leaves[0].values.get()
    wide, indices = (weight.new_empty(0, dtype=dtype) for dtype in (torch.float32, torch.int64))
    has_passes = log_sums.is_fused(weight) and to_loss_gradient.is_fused(weight, wide, indices, wide)
    return node if has_passes and add_product.is_fused(wide, weight, weight) else None


def _forward(hidden: Tensor, weight: Tensor, bias: Any, target: Tensor, ignored: Tensor) -> tuple[Tensor, Tensor]:
    """The losses, and each row's :func:`log_sums`. ``gather`` checks the targets, as ``cross_entropy`` would."""
    places, sums, picked = target.masked_fill(ignored, 0)[:, None], [], []
    for rows in pieces(len(hidden), chunk_rows(len(hidden), weight)):
        logits = F.linear(hidden[rows], weight, bias)
        sums.append(log_sums(logits))
        picked.append(logits.gather(1, places[rows]))
        del logits
    whole = torch.cat(sums)
    return (whole - torch.cat(picked)[:, 0]).masked_fill_(ignored, 0.0), whole


def _backward(
    operands: Sequence[Any], needed: Sequence[bool], sums: Tensor, target: Tensor, upstream: Tensor
) -> list[Tensor | None]:
    """In chunks of classes, which the sums allow. Each gives its part of the weight's gradient whole."""
    hidden, weight, bias = operands
    of_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32) if needed[0] else None
    of_weight, of_bias = (
        each.new_empty(each.shape) if need else None for each, need in zip(operands[1:], needed[1:], strict=True)
    )
    count = max(chunk_rows(len(hidden), weight) * len(weight) // len(hidden) // _ALIGNMENT, 1) * _ALIGNMENT
    for classes in pieces(len(weight), count):
        logits = F.linear(hidden, weight[classes], None if bias is None else bias[classes])
        gradient = to_loss_gradient(logits, sums, target - classes.start, upstream)
        if of_hidden is not None:
            add_product(of_hidden, gradient, weight[classes])
        if of_weight is not None:
            torch.mm(gradient.T, hidden, out=of_weight[classes])
        if of_bias is not None:
            torch.sum(gradient, 0, out=of_bias[classes])
        del logits, gradient
    return [of_hidden, of_weight, of_bias]
