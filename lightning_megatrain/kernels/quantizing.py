"""The arithmetic of 8-bit products: scaling into codes, torch's product of those, and scaling back.

Codes are ``int8`` or ``float8_e4m3fn``. A value is its code times its row's scale, and the largest of a row gets the
largest code. Rounding is to the nearest, so a replay makes the same codes. A row with a value that is not finite has
such a scale, and so spoils its results as it would in 16 bits.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..torch_internals import fp8_product, int8_product, no_autocast, off_tape
from .fused import fused, sample

INT8, FP8 = torch.int8, torch.float8_e4m3fn
BY_NAME = {"fp8": FP8, "int8": INT8}
TOP = {INT8: 127, FP8: 448}
SMALLEST = 1e-30
"""Stands for the largest of a row of zeros."""
ALIGNMENT = 32
"""Of each side of a product. cuBLAS refuses some others."""
_DEEPEST = 2**17
"""Terms whose sum cannot overflow 32 bits."""
_WIDEST_ROTATION = 128


def scales_for(tops: Tensor, kind: torch.dtype) -> Tensor:
    return tops.float().clamp(min=SMALLEST) * (1 / TOP[kind])


def _codes(values: Tensor, scales: Tensor, kind: torch.dtype) -> Tensor:
    # Inductor may round the largest value to 16 bits, and not the values that it makes again.
    scaled = (values * scales.reciprocal()).clamp_(-TOP[kind], TOP[kind])
    return (scaled.round_() if kind is INT8 else scaled).to(kind)


def coded(values: Tensor, dim: int, kind: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes in the layout of ``values``, with a scale for each run along ``dim``."""
    scales = scales_for(values.abs().amax(dim, keepdim=True), kind)
    return _codes(values, scales, kind), scales.squeeze(dim)


def tops_of_groups(tops: Tensor, groups: Tensor, count: int) -> Tensor:
    """From a row for each tile of ``ALIGNMENT`` rows, which is in the group of its first."""
    places = groups[::ALIGNMENT, None].expand_as(tops)
    return tops.new_zeros(count, tops.shape[1]).scatter_reduce_(0, places, tops, "amax")


def _of_each_row(factors: Tensor, groups: Tensor | None) -> Tensor:
    return factors if groups is None else factors[groups]


def _factors_trial(factors: Tensor | None, groups: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if factors is None or groups is None:
        return None if factors is None else sample(factors, 4128, seed=1), None
    return sample(factors, 3, 4128, seed=1), torch.arange(16, device=groups.device) % 3


@fused(lambda values, kind, *rest: (sample(values, 16, 4128), kind, *_factors_trial(*rest)))
def by_rows(values: Tensor, kind: torch.dtype, factors: Tensor | None, groups: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and the scales of a matrix, after its columns are multiplied by ``factors``.

    With ``groups``, those are a table, and each row says which row of that it takes.
    """
    codes, scales = coded(values if factors is None else values * _of_each_row(factors, groups), 1, kind)
    return codes.contiguous(), scales


def _columns_trial(values: Tensor, kind: torch.dtype, groups: Tensor | None, _: int) -> tuple[Any, ...]:
    return sample(values, 160, 96), kind, None if groups is None else torch.arange(160, device=values.device) // 64, 3


@fused(_columns_trial)
def by_columns(values: Tensor, kind: torch.dtype, groups: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """The codes and the scales of its transpose. Each of ``count`` groups of rows gets scales of its own."""
    if groups is None:
        codes, scales = coded(values, 0, kind)
        return codes.T.contiguous(), scales
    tiles = values.reshape(-1, ALIGNMENT, values.shape[1])
    scales = scales_for(tops_of_groups(tiles.abs().amax(1).float(), groups, count), kind)
    return _codes(tiles, scales[groups[::ALIGNMENT], None], kind).flatten(0, 1).T.contiguous(), scales


@fused(lambda codes: ((sample(codes, 2, 160, 96, dtype=torch.float32) * 20).to(codes.dtype),))
def transposed(codes: Tensor) -> Tensor:
    """A copy, of a matrix or of each in a stack. Torch's own would move single bytes."""
    return codes.mT.clone(memory_format=torch.contiguous_format)


def _rescaled_trial(sums: Tensor, rows: Tensor, *rest: Any) -> tuple[Any, ...]:
    values = (sample(rows, 16, 4128) * 100).to(sums.dtype)
    return values, sample(rows, 16, seed=2), *_factors_trial(*rest[:2]), rest[2]


@fused(_rescaled_trial)
def rescaled(sums: Tensor, rows: Tensor, columns: Tensor | None, groups: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Times a scale for each row, and one for each column, which are as the factors of :func:`by_rows`."""
    values = sums * rows[:, None]
    return (values if columns is None else values.mul_(_of_each_row(columns, groups))).to(dtype)


def padded(matrix: Tensor) -> Tensor:
    """With rows of zeros, up to the alignment."""
    rows = matrix.shape[0]
    return F.pad(matrix, (0, 0, 0, ALIGNMENT - rows % ALIGNMENT)) if rows % ALIGNMENT or not rows else matrix


def sums_like(codes: Tensor, *shape: int) -> Tensor:
    return codes.new_empty(shape, dtype=torch.int32 if codes.dtype is INT8 else torch.bfloat16)


def multiplied(left: Tensor, right: Tensor, one: Tensor | None = None, **out: Any) -> Tensor:
    """``left @ right.T``, of codes whose rows are contiguous. ``one`` saves making that scalar again.

    FP8 gets a scale of one, since that is cuBLAS's own kernel, which each card with the format has.
    """
    if left.dtype is FP8:
        one = left.new_ones((), dtype=torch.float32) if one is None else one
        return fp8_product(left, right.T, one, one, out_dtype=torch.bfloat16, **out)
    # Inductor would be free to choose another layout, which cuBLAS refuses or is slow with.
    left, right = (each.as_strided(each.shape, (each.stride(0), 1)) for each in (left, right))
    if left.shape[1] <= _DEEPEST:
        return int8_product(left, right.T, **out)
    pairs = zip(left.split(_DEEPEST, 1), right.split(_DEEPEST, 1), strict=True)
    assert not out, "only a weight's gradient is so deep"
    return functools.reduce(torch.add, (int8_product(first, second.T).float() for first, second in pairs))


def rotation_side(depth: int) -> int:
    return min(depth & -depth, _WIDEST_ROTATION)


def rotation_for(depth: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, float]:
    """A Hadamard matrix whose entries are powers of two, and what its square must be multiplied by to be one."""
    side = rotation_side(depth)
    numbers = torch.arange(side, device=device)
    bits = numbers[:, None] & numbers
    for shift in (4, 2, 1):
        bits = bits ^ (bits >> shift)
    entry = 2.0 ** -(side.bit_length() // 2)
    return (entry - (bits & 1) * (2 * entry)).to(dtype), 1 / (side * entry**2)


def rotated(values: Tensor, rotation: Tensor | None) -> Tensor:
    """Each run of a row's elements, which spreads an outlier over its neighbours."""
    return values if rotation is None else (values.reshape(-1, len(rotation)) @ rotation).view(values.shape)


def refusal(kind: torch.dtype, device: torch.device) -> str | None:
    """Why the device cannot multiply such codes, by a trial whose sums are exact."""
    with off_tape(), torch.no_grad(), no_autocast():
        values = sample(torch.empty(0, device="cpu"), 2, 64, 64, dtype=torch.float32).sign()
        try:
            sums = multiplied(*values.to(kind).to(device)).float()
        except (RuntimeError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return str(error).strip().partition("\n")[0][:200]
        return None if torch.equal(sums, (values[0] @ values[1].T).to(device)) else "its product is wrong"
