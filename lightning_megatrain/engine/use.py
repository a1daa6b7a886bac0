"""The autograd edge between a host parameter and its copy on the device."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .modes import as_host, off_tape
from .source import Source
from .weight import Weight


class Receiver(Protocol):
    takes_gradients: bool

    def receive(self, weight: Weight, gradient: Tensor, rows: Tensor | None) -> None:
        """Send a device gradient to the host."""

    def expose(self, weight: Weight) -> None:
        """Get ready for autograd to deliver a real gradient."""


class Use(torch.autograd.Function):
    """Gives the device copy the parameter as its input, and sends its gradient to the host.

    With ``rows``, which are on the host, the copy holds only those rows.
    """

    @staticmethod
    def forward(
        ctx: Any, parameter: Tensor, copy: list[Tensor], source: Source, engine: Receiver, rows: list[Tensor]
    ) -> Tensor:
        ctx.source, ctx.engine, ctx.rows = source, engine, rows[0] if rows else None
        ctx.set_materialize_grads(False)
        source.weight.gradient.uses.add(ctx)
        return copy[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        weight = ctx.source.weight
        weight.gradient.uses.discard(ctx)
        if gradient is None:
            return (None,) * 5
        with as_host(), off_tape():
            if ctx.engine.takes_gradients and _only_fills_grad(ctx, weight.parameter, gradient):
                if weight.parameter.requires_grad:
                    # An addition hands one gradient to both operands, and some kernels' backwards write to theirs.
                    ctx.engine.receive(weight, gradient if ctx.source.is_mirror else gradient.clone(), ctx.rows)
                return (None,) * 5
            ctx.engine.expose(weight)
            weight.detoured_in = weight.weights.policy.updates
            gradient = gradient.cpu().to(weight.host.dtype)
            if ctx.rows is not None:
                gradient = gradient.new_zeros(weight.host.shape).index_add(0, ctx.rows, gradient)
            return gradient, None, None, None, None


def _only_fills_grad(ctx: Any, parameter: Tensor, gradient: Tensor) -> bool:
    """Whether nothing but ``.grad`` would see this gradient. If something would, autograd gets a real host tensor."""
    if torch.is_grad_enabled() or gradient.layout is not torch.strided:
        return False
    if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        return False
    try:
        return torch._C._will_engine_execute_node(ctx.next_functions[0][0])
    except RuntimeError:  # How it answers for an input of ``autograd.grad``.
        return False


use: Callable[..., Tensor] = super(torch.autograd.function._SingleLevelFunction, Use).apply
"""``Use.apply`` without the Python layers, which would take the parameter for one that needs uploading."""
