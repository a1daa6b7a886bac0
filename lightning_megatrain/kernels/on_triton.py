"""The fused kernels, each under the name of its reference. Only ``fused.py`` imports this. See Note [Fused kernels].

bf16 is read and written as bits, which also serves cards that do not have it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import codecs, noise, quantizing
from .codecs import Codec
from .fused import Unsuited
from .newton_schulz import TILE

GROUP, INFINITY, HALF = tl.constexpr(codecs.GROUP), tl.constexpr(codecs.INFINITY), tl.constexpr(codecs.HALF)
INT8, INT4, LOG8 = (tl.constexpr(codec.kind) for codec in (codecs.INT8, codecs.INT4, codecs.LOG8))
CURVE = tl.constexpr(codecs.CURVE)
SMALLEST = tl.constexpr(quantizing.SMALLEST)
STRIDE, FIRST, SECOND = map(tl.constexpr, noise.FACTORS)

_GROUPS, _ELEMENTS, _ROW = 64, 2048, 4096
"""For each program, and for each turn of a loop over a row."""
_DEPTH, _SQUARE = 32, 64


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _load(base: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if base.dtype.element_ty == tl.bfloat16:
        return _float(tl.load(base.to(tl.pointer_type(tl.int16)) + at, mask, 0).to(tl.int32) << 16)
    else:
        return tl.load(base + at, mask, 0).to(tl.float32)


@triton.jit
def _store(base: tl.tensor, at: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if base.dtype.element_ty == tl.bfloat16:
        bits = _bits(values)
        rounded = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        tl.store(base.to(tl.pointer_type(tl.int16)) + at, rounded.to(tl.int16), mask)
    else:
        tl.store(base + at, values.to(base.dtype.element_ty), mask)


@triton.jit
def _noise(seed: tl.tensor, at: tl.tensor) -> tl.tensor:
    """20 bits."""
    bits = at.to(tl.uint32) * tl.full((), STRIDE, tl.uint32) + tl.full((), seed, tl.int32).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * tl.full((), FIRST, tl.uint32)
    bits = (bits ^ (bits >> 15)) * tl.full((), SECOND, tl.uint32)
    return (bits >> 12).to(tl.int32)


def _blocks(count: int, size: int) -> tuple[int]:
    return (max(triton.cdiv(count, size), 1),)


# Codecs


@triton.jit
def _level(position: tl.tensor) -> tl.tensor:
    return position + CURVE * position * (position - 1)


@triton.jit
def _byte(base: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(base + at, mask, 0).to(tl.int32)


@triton.jit
def _decode(source: tl.tensor, KIND: tl.constexpr, group: tl.tensor, column: tl.tensor, count: tl.tensor) -> tl.tensor:
    exists = group * GROUP < count
    if KIND == INT8:
        row = group * (GROUP + 1)
        values = ((_byte(source, row + column, exists) << 24) >> 24).to(tl.float32)
        values *= _float(_byte(source, row + GROUP, exists) << 23)
    elif KIND == INT4:
        row = group * (GROUP // 2 + 2)
        code = (_byte(source, row + column % (GROUP // 2), exists) >> (column // (GROUP // 2) * 4)) & 15
        top = _byte(source, row + GROUP // 2, exists) | (_byte(source, row + GROUP // 2 + 1, exists) << 8)
        steps = tl.where(code <= 8, 8.0, 7.0)
        level = _level(tl.div_rn(tl.where(code <= 8, code, 16 - code).to(tl.float32), steps))
        values = tl.where(code <= 8, level, -level) * _float(top << 16)
    elif KIND == LOG8:
        row = group * (GROUP + 2)
        code = _byte(source, row + column, exists)
        top = _byte(source, row + GROUP, exists) | (_byte(source, row + GROUP + 1, exists) << 8)
        values = _float(tl.where(top < INFINITY >> 20, tl.where(code == 0, 0, (code + top - 255) << 20), 0x7FC00000))
    else:
        values = _load(source, group * GROUP + column, group * GROUP + column < count)
    return tl.where(group * GROUP + column < count, values, 0.0)


@triton.jit
def _encode_int8(
    target: tl.tensor,
    values: tl.tensor,
    top: tl.tensor,
    fraction: tl.tensor,
    group: tl.tensor,
    column: tl.tensor,
    exists: tl.tensor,
) -> None:
    exponent = tl.maximum(((top + 0x1FFFF) >> 23) - 6, 1)
    levels = tl.floor(tl.where(top < INFINITY, fraction + values * _float((254 - exponent) << 23), 0.0))
    row = target + group * (GROUP + 1)
    tl.store(row + column, levels.to(tl.int32).to(tl.uint8), exists)
    tl.store(row + GROUP, tl.where(top < INFINITY, exponent, 255).to(tl.uint8), exists)


@triton.jit
def _encode_int4(
    target: tl.tensor, values: tl.tensor, top: tl.tensor, fraction: tl.tensor, group: tl.tensor, exists: tl.tensor
) -> None:
    top = (top + 0xFFFF) >> 16
    share = tl.div_rn(tl.abs(values), tl.broadcast_to(_float(top << 16), values.shape))
    share = tl.where(share == share, share, 0.0)
    steps = tl.where(values < 0, 7.0, 8.0)
    position = (tl.sqrt_rn(share * (4 * CURVE) + (1 - CURVE) * (1 - CURVE)) - (1 - CURVE)) * (0.5 / CURVE)
    below = tl.minimum((position * steps).to(tl.int32).to(tl.float32), steps - 1)
    low, high = _level(tl.div_rn(below, steps)), _level(tl.div_rn(below + 1, steps))
    magnitude = below.to(tl.int32) + (share - low > fraction * (high - low)).to(tl.int32)
    codes = tl.reshape(tl.where(values < 0, -magnitude, magnitude) & 15, (values.shape[0], 2, GROUP // 2))
    pairs = tl.sum(codes << (tl.arange(0, 2) * 4)[None, :, None], 1)
    top = tl.where(top < INFINITY >> 16, top, 0x7FC0)
    row = target + group * (GROUP // 2 + 2)
    tl.store(row + tl.arange(0, GROUP // 2)[None, :], pairs.to(tl.uint8), exists)
    tl.store(row + GROUP // 2, top.to(tl.uint8), exists)
    tl.store(row + GROUP // 2 + 1, (top >> 8).to(tl.uint8), exists)


@triton.jit
def _encode_log8(
    target: tl.tensor, magnitudes: tl.tensor, bits: tl.tensor, group: tl.tensor, column: tl.tensor, exists: tl.tensor
) -> None:
    levels = (magnitudes + bits) >> 20
    top = tl.max(levels, 1, keep_dims=True)
    row = target + group * (GROUP + 2)
    tl.store(row + column, tl.where(magnitudes == 0, 0, tl.maximum(levels - top + 255, 1)).to(tl.uint8), exists)
    tl.store(row + GROUP, top.to(tl.uint8), exists)
    tl.store(row + GROUP + 1, (top >> 8).to(tl.uint8), exists)


@triton.jit(do_not_specialize=["seed"])
def _recode(
    target: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    seed: tl.tensor,
    TO: tl.constexpr,
    OF: tl.constexpr,
    SEEDED: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    group = (tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS))[:, None]
    column = tl.arange(0, GROUP)[None, :]
    at, exists, values = group * GROUP + column, group * GROUP < count, _decode(source, OF, group, column, count)
    bits = _noise(seed, at) if SEEDED else tl.full(values.shape, HALF, tl.int32)
    fraction = ((bits >> 4).to(tl.float32) + 0.5) * 2.0**-16
    magnitudes = tl.minimum(_bits(values) & 0x7FFFFFFF, INFINITY)
    if TO == INT8:
        _encode_int8(target, values, tl.max(magnitudes, 1, keep_dims=True), fraction, group, column, exists)
    elif TO == INT4:
        _encode_int4(target, values, tl.max(magnitudes, 1, keep_dims=True), fraction, group, exists)
    elif TO == LOG8:
        _encode_log8(target, magnitudes, bits, group, column, exists)
    else:
        if SEEDED and target.dtype.element_ty == tl.bfloat16:
            values = tl.where(values == values, _float((_bits(values) + (bits >> 4)) & -0x10000), values)
        _store(target, at, values, at < count)


def recode(target: Tensor, to: Codec, source: Tensor, of: Codec, count: int, seed: int | None) -> None:
    given = target, source, count, noise.signed(seed or 0), to.kind, of.kind, seed is not None, _GROUPS
    _recode[_blocks(count, _GROUPS * codecs.GROUP)](*given, enable_fp_fusion=False)  # Each op rounds, as torch's do.


# Folding


@triton.jit
def _weighed(
    result: tl.tensor,
    norms: tl.tensor,
    count: tl.tensor,
    before: tl.tensor,
    root: tl.tensor,
    limit: tl.tensor,
    ROW: tl.constexpr,
) -> None:
    sums, start = tl.zeros((ROW,), tl.float32), 0
    while start < count:
        at = start + tl.arange(0, ROW)
        part = _load(norms, at, at < count)
        sums, start = sums + part * part, start + ROW
    square = tl.sum(sums)
    is_finite = square < float("inf")
    arrived = tl.load(before) + tl.where(is_finite, square, 0.0)
    factor = tl.minimum(limit / (tl.sqrt_rn(arrived) / root + 1e-6), 1.0)
    tl.store(result, square)
    tl.store(result + 1, arrived)
    tl.store(result + 2, tl.where(is_finite, tl.where(limit > 0, factor, 1.0), 0.0))


def weighed(norms: Tensor, before: Tensor, root: float, limit: float) -> Tensor:
    _weighed[(1,)](result := norms.new_empty(3), norms.contiguous(), norms.numel(), before, root, limit, _ROW)
    return result


# Muon


@triton.jit
def _advanced(
    ahead: tl.tensor,
    in_out: tl.tensor,
    gradient: tl.tensor,
    factor: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    keep: tl.tensor,
    rate: tl.tensor,
    HAS_FACTOR: tl.constexpr,
    LOOKS_AHEAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    part = _load(gradient, at, at < count) * scale
    if HAS_FACTOR:
        part = tl.where(tl.load(factor) == 0, 0.0, part * tl.load(factor))
    values = _load(in_out, at, at < count) * keep + part * rate
    _store(in_out, at, values, at < count)
    if LOOKS_AHEAD:
        _store(ahead, at, values + (part - values) * rate, at < count)


def advanced(
    momentum: Tensor, gradient: Tensor, factor: Tensor | None, scale: float, rate: float, opens: bool, looks_ahead: bool
) -> Tensor:
    ahead, count = torch.empty_like(momentum) if looks_ahead else momentum, momentum.numel()
    tensors = ahead if looks_ahead else None, momentum, gradient.contiguous(), factor
    numbers = count, scale, 1 - rate if opens else 1.0, rate, factor is not None, looks_ahead
    _advanced[_blocks(count, _ELEMENTS)](*tensors, *numbers, _ELEMENTS)
    return ahead


@triton.jit(do_not_specialize=["seed"])
def _unit_rows(
    result: tl.tensor,
    rows: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    seed: tl.tensor,
    jitter: tl.tensor,
    ROW: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = rows + index // height * matrix_stride + index % height * row_stride
    sums, start = tl.zeros((ROW,), tl.float32), 0
    while start < width:
        at = start + tl.arange(0, ROW)
        part = tl.load(row + at, at < width, 0.0)
        sums, start = sums + part * part, start + ROW
    norm, start = tl.maximum(tl.sqrt_rn(tl.sum(sums)), 1e-30), 0
    while start < width:
        at = start + tl.arange(0, ROW)
        shift = (_noise(seed, index * width + at).to(tl.float32) * 2.0**-19 - 1) * jitter
        tl.store(result + index * width + at, tl.load(row + at, at < width, 0.0) / norm + shift, at < width)
        start += ROW


def unit_rows(rows: Tensor, seed: int, jitter: float) -> Tensor:
    rows, result = rows if rows.stride(2) == 1 else rows.contiguous(), rows.new_empty(rows.shape)
    given = result, rows, *rows.shape[1:], *rows.stride()[:2], noise.signed(seed), jitter
    _unit_rows[(rows.shape[0] * rows.shape[1],)](*given, _ROW // 4)
    return result


def _symmetric_work(grid: Any, kernel: Any, given: dict[str, Any]) -> dict[str, float]:
    """For profilers, and for a dry run."""
    return {"flops": 2.0 * grid[0] * given["TILE"] ** 2 * given["depth"]}


@triton.jit(launch_metadata=_symmetric_work)
def _symmetric(
    result: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    added: tl.tensor,
    other: tl.tensor,
    size: tl.tensor,
    depth: tl.tensor,
    left_stack: tl.tensor,
    left_row: tl.tensor,
    left_column: tl.tensor,
    right_stack: tl.tensor,
    right_row: tl.tensor,
    right_column: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    gamma: tl.tensor,
    TERMS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # The programs count the tiles on and above the diagonal. Each row of tiles is paired with one from the other end.
    tiles = tl.cdiv(size, TILE)
    matrix, tile = tl.program_id(0) // (tiles * (tiles + 1) // 2), tl.program_id(0) % (tiles * (tiles + 1) // 2)
    down, across = tile // (tiles + 1), tile % (tiles + 1)
    is_first = across < tiles - down
    down, across = tl.where(is_first, down, tiles - 1 - down), tl.where(is_first, down + across, across - 1)
    rows, columns, inner = down * TILE + tl.arange(0, TILE), across * TILE + tl.arange(0, TILE), tl.arange(0, DEPTH)
    matrix, rows, columns = matrix.to(tl.int64), rows[:, None].to(tl.int64), columns[None, :].to(tl.int64)
    left += matrix * left_stack + rows * left_row + inner[None, :] * left_column
    right += matrix * right_stack + columns * right_column + inner[:, None] * right_row
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, DEPTH):
        first = tl.load(left, (rows < size) & (inner[None, :] < depth - start), 0.0)
        second = tl.load(right, (columns < size) & (inner[:, None] < depth - start), 0.0)
        total = tl.dot(first, second, total)
        left, right = left + DEPTH * left_column, right + DEPTH * right_row
    base, mask, total = matrix * size * size, (rows < size) & (columns < size), total * alpha
    if TERMS > 0:
        total += _load(added, base + rows * size + columns, mask) * beta
    if TERMS > 1:
        total += _load(other, base + rows * size + columns, mask) * gamma
    _store(result, base + rows * size + columns, total, mask)
    if down != across:
        _store(result, base + columns * size + rows, total, mask)


def symmetric(
    left: Tensor, right: Tensor, alpha: float, added: Tensor | None, beta: float, other: Tensor | None, gamma: float
) -> Tensor:
    target = triton.runtime.driver.active.get_current_target()
    if target.backend != "cuda" or target.arch < 80 or left.dtype is not torch.float16:
        raise Unsuited  # Triton uses no tensor cores there.
    if any(size % 16 for size in (*left.shape[1:], *(s for s in left.stride() + right.stride() if s != 1))):
        raise Unsuited  # It would run out of registers, and load without a pipeline.
    (count, size, depth), terms = left.shape, [each.contiguous() for each in (added, other) if each is not None]
    result, tiles = left.new_empty(count, size, size), triton.cdiv(size, TILE)
    given = result, left, right, *[*terms, None, None][:2], size, depth, *left.stride(), *right.stride()
    grid = (count * tiles * (tiles + 1) // 2,)
    _symmetric[grid](*given, alpha, beta, gamma, len(terms), TILE, _DEPTH, num_warps=8, num_stages=4)
    return result


# The loss


@triton.jit
def _log_sums(result: tl.tensor, logits: tl.tensor, width: tl.tensor, ROW: tl.constexpr) -> None:
    row, top, total, start = tl.program_id(0).to(tl.int64), -3e38, 0.0, 0
    while start < width:
        at = start + tl.arange(0, ROW)
        part = tl.where(at < width, _load(logits, row * width + at, at < width), -float("inf"))
        higher = tl.maximum(top, tl.max(part))
        top, total, start = higher, total * tl.exp(top - higher) + tl.sum(tl.exp(part - higher)), start + ROW
    tl.store(result + row, top + tl.log(total))


def log_sums(logits: Tensor) -> Tensor:
    result = logits.new_empty(len(logits), dtype=torch.float32)
    _log_sums[(len(logits),)](result, logits.contiguous(), logits.shape[1], _ROW, num_warps=8)
    return result


@triton.jit
def _to_loss_gradient(
    in_out: tl.tensor, sums: tl.tensor, target: tl.tensor, upstream: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    blocks = tl.cdiv(width, BLOCK)
    row, at = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    shares = tl.exp(_load(in_out, row * width + at, at < width) - tl.load(sums + row))
    gradient = (shares - (at == tl.load(target + row)).to(tl.float32)) * tl.load(upstream + row)
    _store(in_out, row * width + at, gradient, at < width)


def to_loss_gradient(logits: Tensor, sums: Tensor, target: Tensor, upstream: Tensor) -> Tensor:
    grid, columns = (len(logits) * triton.cdiv(logits.shape[1], _ELEMENTS),), (sums, target, upstream)
    _to_loss_gradient[grid](logits, *(each.contiguous() for each in columns), logits.shape[1], _ELEMENTS)
    return logits


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """cuBLAS has this one."""
    if left.dtype is total.dtype:
        return total.addmm_(left, right)
    return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


# 8-bit products


@triton.jit
def _magnitudes(values: tl.tensor) -> tl.tensor:
    """As bits, whose maximum keeps a NaN."""
    return _bits(values) & 0x7FFFFFFF


@triton.jit
def _scale(top: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    return tl.where(_float(top) < SMALLEST, SMALLEST, _float(top)) * (1 / TOP)


@triton.jit
def _nearest(values: tl.tensor) -> tl.tensor:
    """A tie goes to the even one."""
    return _bits(values + 12582912.0) - 0x4B400000


@triton.jit
def _codes(values: tl.tensor, scale: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """FP8 is made from bits, so this compiles for any card."""
    scaled = values * tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale)
    if TOP == 127:
        return _nearest(scaled).to(tl.int8)
    else:
        bits = _magnitudes(scaled)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        codes = tl.where(bits < 121 << 23, _nearest(_float(bits) * 512), tl.minimum(normal, 127))
        return (codes | ((_bits(scaled) >> 24) & 128)).to(tl.int8)


@triton.jit
def _times(
    values: tl.tensor, factors: tl.tensor, groups: tl.tensor, row: tl.tensor, at: tl.tensor, width: tl.tensor
) -> tl.tensor:
    if factors is None:
        return values
    elif groups is None:
        return values * tl.load(factors + at, at < width, 0.0)
    else:
        return values * tl.load(factors + tl.load(groups + row) * width + at, at < width, 0.0)


@triton.jit
def _by_rows(
    codes: tl.tensor,
    scales: tl.tensor,
    values: tl.tensor,
    factors: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    TOP: tl.constexpr,
    ROW: tl.constexpr,
) -> None:
    row, tops, start = tl.program_id(0).to(tl.int64), tl.zeros((ROW,), tl.int32), 0
    while start < width:
        at = start + tl.arange(0, ROW)
        part = _times(_load(values, row * width + at, at < width), factors, groups, row, at, width)
        tops, start = tl.maximum(tops, _magnitudes(part)), start + ROW
    scale, start = _scale(tl.max(tops, 0, keep_dims=True), TOP), 0
    tl.store(scales + row + tl.arange(0, 1), scale)
    while start < width:  # From the cache.
        at = start + tl.arange(0, ROW)
        part = _times(_load(values, row * width + at, at < width), factors, groups, row, at, width)
        tl.store(codes + row * width + at, _codes(part, scale, TOP), at < width)
        start += ROW


def by_rows(values: Tensor, kind: torch.dtype, factors: Tensor | None, groups: Tensor | None) -> tuple[Tensor, Tensor]:
    codes, scales = values.new_empty(values.shape, dtype=kind), values.new_empty(len(values), dtype=torch.float32)
    given = codes.view(torch.int8), scales, values.contiguous(), factors, groups, values.shape[1]
    _by_rows[(len(values),)](*given, quantizing.TOP[kind], _ELEMENTS, enable_fp_fusion=False)
    return codes, scales


@triton.jit
def _by_columns(
    codes: tl.tensor,
    table: tl.tensor,
    values: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TOP: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Without ``codes`` it writes the largest of each tile's columns to the ``table``. With them, that has scales."""
    across, tile = tl.cdiv(width, WIDTH), tl.program_id(0).to(tl.int64)
    rows, columns = tile // across * HEIGHT + tl.arange(0, HEIGHT), tile % across * WIDTH + tl.arange(0, WIDTH)
    mask = (rows[:, None] < height) & (columns[None, :] < width)
    part = _load(values, rows[:, None] * width + columns[None, :], mask)
    if codes is None:
        tl.store(table + tile // across * width + columns, _float(tl.max(_magnitudes(part), 0)), columns < width)
    else:
        if groups is not None:
            table += tl.load(groups + tile // across * HEIGHT) * width
        scale = tl.load(table + columns, columns < width, 1.0)
        tl.store(codes + columns[None, :] * height + rows[:, None], _codes(part, scale[None, :], TOP), mask)


def by_columns(values: Tensor, kind: torch.dtype, groups: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    (height, width), tile = (
        values.shape,
        (2 * _SQUARE, _SQUARE) if groups is None else (quantizing.ALIGNMENT, 2 * _SQUARE),
    )
    tops = values.new_empty((triton.cdiv(height, tile[0]), width), dtype=torch.float32)
    grid, given = (
        (len(tops) * triton.cdiv(width, tile[1]),),
        (values.contiguous(), groups, height, width, quantizing.TOP[kind], *tile),
    )
    _by_columns[grid](None, tops, *given, num_warps=8)
    tops = tops.amax(0) if groups is None else quantizing.tops_of_groups(tops, groups, count)
    codes, scales = values.new_empty((width, height), dtype=kind), quantizing.scales_for(tops, kind)
    _by_columns[grid](codes.view(torch.int8), scales, *given, num_warps=8, enable_fp_fusion=False)
    return codes, scales


@triton.jit
def _rescaled(
    result: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, BLOCK)
    row, at = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    values = _times(_load(sums, row * width + at, at < width) * tl.load(rows + row), columns, groups, row, at, width)
    _store(result, row * width + at, values, at < width)


def rescaled(sums: Tensor, rows: Tensor, columns: Tensor | None, groups: Tensor | None, dtype: torch.dtype) -> Tensor:
    (height, width), result = sums.shape, sums.new_empty(sums.shape, dtype=dtype)
    _rescaled[(height * triton.cdiv(width, _ELEMENTS),)](
        result, sums.contiguous(), rows, columns, groups, width, _ELEMENTS
    )
    return result


@triton.jit
def _transposed(result: tl.tensor, codes: tl.tensor, height: tl.tensor, width: tl.tensor, SIDE: tl.constexpr) -> None:
    down, across, tile = tl.cdiv(height, SIDE), tl.cdiv(width, SIDE), tl.program_id(0).to(tl.int64)
    start, rows = tile // (down * across) * height * width, (tile // across % down * SIDE + tl.arange(0, SIDE))[:, None]
    columns = (tile % across * SIDE + tl.arange(0, SIDE))[None, :]
    mask = (rows < height) & (columns < width)
    tl.store(result + start + columns * height + rows, tl.load(codes + start + rows * width + columns, mask), mask)


def transposed(codes: Tensor) -> Tensor:
    (height, width), result, side = codes.shape[-2:], codes.new_empty(codes.mT.shape), 2 * _SQUARE
    grid = (codes.shape[:-2].numel() * triton.cdiv(height, side) * triton.cdiv(width, side),)
    _transposed[grid](result.view(torch.int8), codes.contiguous().view(torch.int8), height, width, side, num_warps=8)
    return result
