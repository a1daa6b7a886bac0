"""Attention by groups of heads. Its kernels' workspaces, in the backward above all, are then a fraction as large."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .stand_in import make_real, stand_ins

_GROUPS, _ALIGNMENT = 4, 16


def by_heads(
    run: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """``run`` is given a function and its arguments, and puts the call off if it can."""
    kind, operands = query.device.type, [query, key, value]
    if torch.is_autocast_enabled(kind) and torch.float64 not in (each.dtype for each in operands):
        dtype = torch.get_autocast_dtype(kind)  # Now, so that they never exist in fp32.
        operands = [each.to(dtype) for each in operands]
    twins = make_real(stand_ins(operands), "attention")
    query, key, value = operands = [twins.get(id(each), each) for each in operands]
    has_heads = all(each.dim() == 4 and not each.is_nested for each in operands)
    is_shared = attn_mask is None or (type(attn_mask) is Tensor and math.prod(attn_mask.shape[-3:-2]) == 1)
    groups = math.gcd(_GROUPS, *(each.shape[1] for each in operands)) if has_heads and is_shared else 1
    options |= dict(attn_mask=attn_mask, dropout_p=dropout_p, is_causal=is_causal)
    if groups == 1 or dropout_p:  # Each call would draw for itself.
        return F.scaled_dot_product_attention(query, key, value, **options)
    if attn_mask is not None and not attn_mask.requires_grad:
        options["attn_mask"] = _additive(attn_mask, query.dtype)
    parts = [
        F.scaled_dot_product_attention(queries, keys, values, **options)
        for queries, keys, values in zip(*(each.chunk(groups, 1) for each in operands), strict=True)
    ]
    if parts[0].is_contiguous() and query.is_contiguous():
        return torch.cat(parts, 1)
    return run(torch.cat, [part.transpose(1, 2) for part in parts], 2).transpose(1, 2)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """In the form that the kernels save, which each call would otherwise make for itself."""
    length = mask.shape[-1]
    if mask.dtype is not torch.bool and not (mask.is_floating_point() and torch.is_autocast_enabled(mask.device.type)):
        return mask
    additive = mask.new_zeros(*mask.shape[:-1], length + -length % _ALIGNMENT, dtype=dtype)[..., :length]
    return additive.masked_fill_(~mask, -math.inf) if mask.dtype is torch.bool else additive.copy_(mask)
