"""The three products of a matrix, or of a stack of experts' matrices. See Note [8-bit products]."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..kernels.fused import Fused
from ..kernels.quantizing import (
    ALIGNMENT,
    by_columns,
    by_rows,
    coded,
    multiplied,
    padded,
    rescaled,
    rotated,
    sums_like,
    transposed,
)
from .quantized import Quantized

# Inductor would fuse a transposition into a reduction over rows, whose threads then each write a lone byte.
_library = torch.library.Library("megatrain", "FRAGMENT")
_library.define("transposed(Tensor codes) -> Tensor")
_library.impl("transposed", lambda codes: transposed(codes), "CompositeExplicitAutograd")
torch.library.register_fake("megatrain::transposed", lambda codes: codes.new_empty(codes.mT.shape), lib=_library)


class Passes:
    """For one matrix. Inputs and gradients have a row for each token."""

    groups: Tensor | None = None

    def __init__(self, rows: int, is_traced: bool = False) -> None:
        """What ``is_traced`` is made of torch's ops, which Inductor fuses with their neighbours."""
        self._rows, self._is_traced = rows, is_traced

    def _kernel(self, function: Fused[Any, Any]) -> Callable[..., Any]:
        return function.reference if self._is_traced else function

    def aligned(self, values: Tensor) -> Tensor:
        """As the three passes take their operands."""
        return padded(values)

    def _as_given(self, values: Tensor) -> Tensor:
        return values if values.shape[0] == self._rows else values[: self._rows].clone()

    def _multiplied(self, codes: Tensor, weights: Tensor) -> Tensor:
        return multiplied(codes, weights)

    def _by_columns(self, values: Tensor, kind: torch.dtype) -> tuple[Tensor, Tensor]:
        if not self._is_traced:
            return by_columns(values, kind, None, 1)
        codes, scales = coded(values, 0, kind)
        return torch.ops.megatrain.transposed(codes), scales

    def output(self, given: Tensor, weight: Quantized) -> Tensor:
        codes, scales = self._kernel(by_rows)(rotated(given, weight.rotation), weight.codes.dtype, None, None)
        sums = self._multiplied(codes, weight.codes)
        return self._as_given(self._kernel(rescaled)(sums, scales, weight.scales, self.groups, given.dtype))

    def of_input(self, gradient: Tensor, weight: Quantized) -> Tensor:
        codes, scales = self._kernel(by_rows)(gradient, weight.codes.dtype, weight.scales, self.groups)
        values = self._multiplied(codes, torch.ops.megatrain.transposed(weight.codes))
        values = self._kernel(rescaled)(values, scales, None, None, gradient.dtype)
        return self._as_given(rotated(values, weight.rotation))

    def of_weight(self, gradient: Tensor, given: Tensor, kind: torch.dtype) -> Tensor:
        (left, rows), (right, columns) = (self._by_columns(each, kind) for each in (gradient, given))
        return self._kernel(rescaled)(multiplied(left, right), rows, columns, None, gradient.dtype)


class GroupedPasses(Passes):
    """For runs of rows, each with its own matrix. All rows are quantized at once, and only the products are a loop.

    The host must wait for the runs' lengths, as it does for torch's own product before Hopper.
    """

    def __init__(self, rows: int, ends: Tensor) -> None:
        super().__init__(rows)
        stops = [0, *ends.tolist()]
        lengths = [stop - start for start, stop in itertools.pairwise(stops)]
        if min(lengths) < 0 or stops[-1] > rows:
            raise ValueError(f"The groups of a product must end in rising order within its {rows} rows: {stops[1:]}.")
        self._stops = [0, *itertools.accumulate(length + -length % ALIGNMENT for length in lengths)]
        self._used, self._length = stops[-1], max(self._stops[-1], ALIGNMENT)
        padding, numbers = (
            -ends.diff(prepend=ends.new_zeros(1)) % ALIGNMENT,
            torch.arange(self._used, device=ends.device),
        )
        groups = torch.searchsorted(ends.long(), numbers, right=True)
        self._places = numbers + (padding.cumsum(0) - padding)[groups]
        self.groups = groups.new_zeros(self._length).index_copy_(0, self._places, groups)
        self._one = ends.new_ones((), dtype=torch.float32)

    def _runs(self) -> Iterator[tuple[int, slice]]:
        pairs = enumerate(itertools.pairwise(self._stops))
        return ((index, slice(start, stop)) for index, (start, stop) in pairs if stop > start)

    def aligned(self, values: Tensor) -> Tensor:
        return values.new_zeros(self._length, values.shape[1]).index_copy_(0, self._places, values[: self._used])

    def _as_given(self, values: Tensor) -> Tensor:
        result = values.new_empty(self._rows, values.shape[1])
        torch.index_select(values, 0, self._places, out=result[: self._used])
        result[self._used :].zero_()
        return result

    def _multiplied(self, codes: Tensor, weights: Tensor) -> Tensor:
        sums = sums_like(codes, len(codes), weights.shape[1])
        for index, run in self._runs():
            multiplied(codes[run], weights[index], self._one, out=sums[run])
        return sums

    def of_weight(self, gradient: Tensor, given: Tensor, kind: torch.dtype) -> Tensor:
        count = len(self._stops) - 1
        (left, rows), (right, columns) = (by_columns(each, kind, self.groups, count) for each in (gradient, given))
        result = gradient.new_zeros(count, len(left), len(right))
        for index, run in self._runs():
            sums = multiplied(left[:, run], right[:, run], self._one)
            result[index] = rescaled(sums, rows[index], columns[index], None, gradient.dtype)
        return result
