"""8-bit products in a compiled layer, whose weights Dynamo sees as tensors of this class."""

from typing import Any

import torch
from torch import Tensor

from ..tensors.nested import map_tensors
from ..torch_internals import as_host, make_subclass
from .calls import call_of
from .product import EAGER, TRACED, of_tokens
from .quantized import Form, Quantized

_PROPERTIES = "device", "dtype", "is_cuda", "is_nested", "layout", "ndim", "requires_grad", "shape"
_FACTS = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    Tensor.dim,
    Tensor.numel,
    Tensor.size,
    Tensor.stride,
)


_traced = torch.compiler.allow_in_graph(of_tokens)


class Traced(Tensor):
    """It has no values. Any use but the expected product leaves the graph, and gets the parameter itself."""

    parameter: Tensor
    codes: Tensor
    scales: Tensor
    rotation: Tensor | None
    edge: Tensor | None
    product_dtype: torch.dtype
    is_linear: bool

    @classmethod
    def of(cls, parameter: Tensor, form: Form, weight: Quantized, edge: Tensor | None) -> "Traced":
        """Call as host."""
        blank = weight.codes.new_empty_strided(parameter.shape, (0, 0), dtype=parameter.dtype)
        self = make_subclass(cls, blank, parameter.requires_grad)
        self.codes, self.scales, self.rotation = weight
        self.parameter, self.edge, self.product_dtype = parameter, edge, form.dtype
        self.is_linear = not form.is_transposed
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _FACTS:
            with as_host():
                return function(*args, **kwargs)
        call = call_of(function, args, kwargs)
        is_ours = call is not None and isinstance(call.matrix, Traced) and call.is_linear == call.matrix.is_linear
        if call is not None and is_ours and (dtype := call.dtype(weight := call.matrix)) is weight.product_dtype:
            way, parts = (
                TRACED if torch.compiler.is_compiling() else EAGER,
                (weight.codes, weight.scales, weight.rotation),
            )
            return call.finished(_traced(call.given, dtype, *parts, None, weight.edge, way))
        return _with_parameters(function, args, kwargs)


@torch.compiler.disable
def _with_parameters(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_tensors(lambda traced: traced.parameter, (args, kwargs), Traced)
    return function(*args, **kwargs)
