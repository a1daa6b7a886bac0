"""A weight in 8 bits.

Note [8-bit products]
Each of a layer's three products has a scale for each row of its result and one for each column. A weight has a scale
for each output. The gradient of its input sums over the outputs, so there those scales go into the incoming gradient
before that is quantized. One copy then serves both ways, and the backward sees the very weights that the forward did.

Pretrained models have features that are far larger than the rest, and would leave those few of int8's levels. So under
int8, input and weight are both rotated in runs of up to 128 features, which leaves their product as it is. FP8 has the
range, and loses by a rotation: it mixes large features with the large weights of small ones.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.layout import pieces
from ..kernels.quantizing import INT8, by_rows, rotated, rotation_for, rotation_side
from ..tensors.views import strided_over
from ..torch_internals import no_autocast

_PIECE = 2**26
"""Elements of a stack that are quantized at once."""


class Quantized(NamedTuple):
    """One matrix or a stack, each with a row for each output."""

    codes: Tensor
    scales: Tensor
    rotation: Tensor | None

    def matrix(self, index: int) -> "Quantized":
        return Quantized(self.codes[index], self.scales[index], self.rotation)


class Form(NamedTuple):
    """How a weight is quantized for one kind of use."""

    kind: torch.dtype
    """Of the codes."""
    dtype: torch.dtype
    """Of the product, had it not been quantized."""
    is_transposed: bool
    """Whether the weight's columns are the outputs."""
    is_grouped: bool = False
    """For a product with all matrices of a stack. Autocast would not cast that, so the weight has no mirror."""

    def quantized(self, weight: Tensor) -> Quantized:
        with no_autocast(), torch.no_grad():
            values, rotation, factor = weight.to(self.dtype), None, 1.0
            values = values.mT if self.is_transposed else values
            if self.kind is INT8:
                rotation, factor = rotation_for(values.shape[-1], self.dtype, values.device)
            codes, scales = by_rows(rotated(values.flatten(0, -2), rotation), self.kind, None, None)
            return Quantized(codes.view(values.shape), (scales * factor).view(values.shape[:-1]), rotation)

    def _parts(self, shape: torch.Size) -> list[tuple[torch.dtype, tuple[int, ...]]]:
        rows, depth = shape[:-3:-1] if self.is_transposed else shape[-2:]
        parts = [(self.kind, (*shape[:-2], rows, depth)), (torch.float32, (*shape[:-2], rows))]
        return parts + [(self.dtype, (rotation_side(depth),) * 2)] * (self.kind is INT8)

    def size(self, shape: torch.Size) -> int:
        """Of :meth:`as_bytes`, for a weight of that shape."""
        return sum(dtype.itemsize * math.prod(sizes) for dtype, sizes in self._parts(shape))

    def as_bytes(self, weight: Tensor) -> Tensor:
        """All parts in one run, whose version is zero."""
        data = weight.new_empty(self.size(weight.shape), dtype=torch.uint8)
        whole = self.over(data, weight.shape)
        spans = pieces(len(weight), max(_PIECE // weight[0].numel(), 1)) if weight.dim() == 3 else [slice(None)]
        for span in spans:
            part = self.quantized(weight[span])
            whole.codes[span].copy_(part.codes)
            whole.scales[span].copy_(part.scales)
        if whole.rotation is not None and part.rotation is not None:
            whole.rotation.copy_(part.rotation)
        return data.data

    def over(self, data: Tensor, shape: torch.Size) -> Quantized:
        """From :meth:`as_bytes`."""
        parts, start = list[Tensor](), 0
        for dtype, sizes in self._parts(shape):
            strides = tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))
            parts.append(strided_over(data, dtype, torch.Size(sizes), strides, start // dtype.itemsize).data)
            start += parts[-1].nbytes
        return Quantized(parts[0], parts[1], parts[2] if self.kind is INT8 else None)
