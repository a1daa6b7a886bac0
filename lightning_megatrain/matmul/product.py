"""An 8-bit product, as autograd and the dispatcher see it.

The forward is one pure op, ``megatrain::quantized_product``, which the tape records and a block in chunks puts off.
The weight's gradient goes to its *edge*: a tensor with the weight's shape and place in the graph, whose values are
never read.
"""

from typing import Any

import torch
from torch import Tensor

from ..kernels.quantizing import FP8
from ..torch_internals import native_apply, no_autocast
from .passes import GroupedPasses, Passes
from .quantized import Quantized

EAGER, TRACED, IN_CHUNKS = "eager", "traced", "in chunks"


def _passes(rows: int, ends: Tensor | None, is_traced: bool = False) -> Passes:
    return Passes(rows, is_traced) if ends is None else GroupedPasses(rows, ends)


def _blank(given: Tensor, codes: Tensor, *_: Any) -> Tensor:
    return given.new_empty(given.shape[0], codes.shape[-2])


def _output(given: Tensor, codes: Tensor, scales: Tensor, rotation: Any, ends: Any, _: Any) -> Tensor:
    with no_autocast():
        passes = _passes(len(given), ends)
        return passes.output(passes.aligned(given), Quantized(codes, scales, rotation))


_library = torch.library.Library("megatrain", "FRAGMENT")
_library.define(
    "quantized_product(Tensor given, Tensor codes, Tensor scales, Tensor? rotation, Tensor? ends, Tensor? edge)"
    " -> Tensor"
)
_library.impl("quantized_product", _output, "CompositeExplicitAutograd")
_library.impl("quantized_product", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("megatrain::quantized_product", _blank, lib=_library)


def product(given: Tensor, codes: Tensor, scales: Tensor, rotation: Any, ends: Any, edge: Any, way: str) -> Tensor:
    """``given @ weight.mT``, for a matrix of tokens. With ``ends``, runs of them each take one matrix of a stack."""
    with no_autocast():
        return native_apply(_Product)(given, codes, scales, rotation, ends, edge, way, torch.is_grad_enabled())


def of_tokens(given: Tensor, dtype: torch.dtype, *rest: Any) -> Tensor:
    """The same for an input of any rank, whose tokens become the result's rows."""
    return product(given.reshape(-1, given.shape[-1]).to(dtype), *rest)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Tensor, *rest: Any) -> Tensor:
        codes, scales, rotation, ends, edge, way, has_gradients = rest
        ctx.is_traced, ctx.kind = way == TRACED, codes.dtype
        weight = (codes, scales, rotation) if ctx.needs_input_grad[0] else (None, None, None)
        ctx.save_for_backward(given if edge is not None and edge.requires_grad else None, ends, *weight)
        # Under int8 a rotation stands before the quantizing, and the sums would take twice the memory while they wait.
        if way == TRACED and codes.dtype is FP8:
            passes = Passes(given.shape[0], is_traced=True)
            return passes.output(passes.aligned(given), Quantized(codes, scales, rotation))
        # Chunks take their own way to the gradients, and so must see where those go.
        with torch.set_grad_enabled(has_gradients and way == IN_CHUNKS):
            seen = edge if way == IN_CHUNKS else None
            return torch.ops.megatrain.quantized_product.default(given, codes, scales, rotation, ends, seen)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not ctx.is_traced:
            raise RuntimeError(
                "8-bit products have no second derivative, which create_graph=True asks for. Set matmul='native'."
            )
        (given, ends, codes, *weight), of_input, of_weight = ctx.saved_tensors, None, None
        with no_autocast():
            passes = _passes(gradient.shape[0], ends, ctx.is_traced)
            gradient = passes.aligned(gradient)
            if codes is not None:
                of_input = passes.of_input(gradient, Quantized(codes, *weight))
            if given is not None:
                of_weight = passes.of_weight(gradient, passes.aligned(given.contiguous()), ctx.kind)
        return of_input, None, None, None, None, of_weight, None, None
