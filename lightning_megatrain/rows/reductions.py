"""Reductions over rows, as one that each row does alone and one on the narrow result of that."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .rules import by_name

_LOSSES = frozenset({F.cross_entropy, F.nll_loss, F.kl_div, F.mse_loss, F.l1_loss})
_BY_CLASS = frozenset({F.cross_entropy, F.nll_loss})
_REPEATED = {name: name for name in ("all", "any", "amax", "amin", "logsumexp")} | {"max": "amax", "min": "amin"}


def is_reduced_loss(function: Any, kwargs: dict[str, Any]) -> bool:
    if function not in _LOSSES or kwargs.get("size_average") is not None or kwargs.get("reduce") is not None:
        return False
    is_known = kwargs.get("reduction") in ("sum", "batchmean" if function is F.kl_div else "mean")
    return is_known and (function in _BY_CLASS or kwargs.get("weight") is None)


def reduced_loss(function: Callable[..., Tensor], args: Sequence[Tensor], kwargs: dict[str, Any]) -> Tensor:
    losses = function(*args, **kwargs | {"reduction": "none"})
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if kwargs["reduction"] == "batchmean":
        total = total / len(args[0])
    elif kwargs["reduction"] == "mean" and function in _BY_CLASS and not args[1].is_floating_point():
        counts, weight = args[1] != kwargs["ignore_index"], kwargs["weight"]
        total = total / (counts if weight is None else weight[(args[1] * counts).long()] * counts).sum(
            dtype=total.dtype
        )
    elif kwargs["reduction"] == "mean":
        total = total / losses.numel()
    return total.to(losses.dtype)


def in_two_stages(op: Any, args: Any, kwargs: dict[str, Any], row_dims: Sequence[int]) -> Tensor | None:
    """For an aten op whose first operand is deferred. None unless it reduces all the features of that, and more."""
    name, tensor, given = op.overloadpacket.__name__, args[0], by_name(op, args, kwargs)
    if name not in ("sum", "mean", *_REPEATED) or given.keys() - {"self", "dim", "keepdim", "dtype"}:
        return None
    if given.get("dim") == [] and name in ("all", "any"):
        return None
    dims = [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim") or range(tensor.dim())
    dims, keeps = [dim % tensor.dim() for dim in dims], bool(given.get("keepdim"))
    features = [dim for dim, size in enumerate(tensor.shape) if size > 1 and dim not in row_dims]
    if not features or not set(features) < set(dims) or (name in ("max", "min") and "dim" in given):
        return None
    if name in _REPEATED:
        if tensor.requires_grad and torch.is_grad_enabled():
            return None  # Equal elements, or a row of infinities, would get another gradient.
        reduce = getattr(torch, _REPEATED[name])
        return reduce(reduce(tensor, features, keepdim=True), dims, keepdim=keeps)
    dtype = given.get("dtype") or (tensor.dtype if tensor.is_floating_point() or name == "mean" else torch.int64)
    if name == "mean" and not dtype.is_floating_point:
        return None
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    tensor = tensor if torch.promote_types(tensor.dtype, dtype) is dtype else tensor.to(dtype)
    total = tensor.sum(features, keepdim=True, dtype=wide).sum(dims, keepdim=keeps, dtype=wide)
    return (total / math.prod(tensor.shape[dim] for dim in dims) if name == "mean" else total).to(dtype)
