"""Muon's arithmetic, on a stack of matrices. For one matrix it is ordered as in ``torch.optim.Muon``."""

import math
from typing import Any

import torch
from torch import Tensor

from ..memory import cuda

ADAM, MATRIX, STACK = "adam", "matrix", "stack"
"""The routes. A convolution's kernel is one matrix with a row for each channel, and stacked experts are several."""

SCALINGS = ("match_rms_adamw", "original")


def matrices(shape: torch.Size, route: str) -> tuple[int, int, int]:
    """How many there are, their rows and their columns."""
    if route == STACK:
        return math.prod(shape[:-2]), shape[-2], shape[-1]
    return 1, shape[0], math.prod(shape[1:])


def step_size(group: dict[str, Any], rows: int, columns: int) -> float:
    if group["adjust_lr_fn"] == "match_rms_adamw":
        return float(group["lr"]) * 0.2 * math.sqrt(max(rows, columns))
    return float(group["lr"]) * math.sqrt(max(1, rows / columns))


def direction(gradient: Tensor, momentum: Tensor, group: dict[str, Any]) -> Tensor:
    """The update, before its step size, from a momentum that already holds the gradient."""
    ahead = gradient.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
    return orthogonalized(ahead, group["ns_coefficients"], group["ns_steps"], group.get("ns_eps", group["eps"]))


def without_lookahead(group: dict[str, Any]) -> dict[str, Any]:
    """For a gradient that is never whole, as Nesterov needs it. The newest gradient keeps its share of the update."""
    return group | dict(momentum=group["momentum"] ** 2, nesterov=False) if group["nesterov"] else group


def orthogonalized(stack: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float) -> Tensor:
    """Newton-Schulz iteration, which takes every singular value to about 1."""
    a, b, c = coefficients
    dtype, tall = cuda.fastest_dtype(stack.device), stack.shape[1] > stack.shape[2]
    multiply_add = torch.addmm if len(stack) == 1 else torch.baddbmm
    with torch._C._DisableAutocast():
        # A gradient can lie below fp16's range until it is normalised.
        x = stack.squeeze(0).to(dtype if dtype is torch.bfloat16 else torch.float32)
        x = x.mT if tall else x
        x = (x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=eps)).to(dtype)
        for _ in range(steps):
            gram = x @ x.mT
            x = multiply_add(x, multiply_add(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).reshape(stack.shape)
