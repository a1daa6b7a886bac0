"""The autograd edge between a host parameter and its copy on the device."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .modes import as_host, off_tape
from .source import Source
from .weight import Weight


class Receiver(Protocol):
    is_open: bool

    def receive(self, weight: Weight, gradient: Tensor) -> None:
        """Send a device gradient to the host."""

    def expose(self, weight: Weight) -> None:
        """Get ready for autograd to deliver a real gradient."""


class Use(torch.autograd.Function):
    """Gives the device copy the parameter as its input, and sends its gradient to the host."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, copy: list[Tensor], source: Source, engine: Receiver) -> Tensor:
        ctx.source, ctx.engine = source, engine
        ctx.set_materialize_grads(False)
        source.weight.gradient.uses.add(ctx)
        return copy[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        weight = ctx.source.weight
        weight.gradient.uses.discard(ctx)
        if gradient is None:
            return None, None, None, None
        with as_host(), off_tape():
            if ctx.engine.is_open and _only_fills_grad(ctx, weight.parameter, gradient):
                if weight.parameter.requires_grad:
                    # An addition hands one gradient to both operands, and some kernels' backwards write to theirs.
                    ctx.engine.receive(weight, gradient if ctx.source.is_mirror else gradient.clone())
                return None, None, None, None
            ctx.engine.expose(weight)
            weight.detoured_in = weight.weights.policy.updates
            return gradient.cpu().to(weight.host.dtype), None, None, None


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
