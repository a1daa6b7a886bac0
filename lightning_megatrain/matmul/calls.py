"""Which calls are products with a weight, and which weights are worth 8 bits."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.quantizing import ALIGNMENT
from ..torch_internals import grouped_product

_SMALLEST_SIDE, _LARGE_SIDE, _MOST_STRETCHED = 128, 1024, 8
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_MATMULS, _MMS = (torch.matmul, Tensor.matmul, Tensor.__matmul__), (torch.mm, Tensor.mm)
PRODUCTS = frozenset({F.linear, torch.addmm, grouped_product, *_MATMULS, *_MMS})


def suited(layers: Iterable[nn.Module]) -> list[Tensor]:
    """Not a thin matrix, such as an adapter's, nor one with a row for each expert, which may be a router's."""
    found = list[Tensor]()
    for layer in layers:
        stacks = (each for each in layer.parameters() if not nn.parameter.is_lazy(each) and each.dim() == 3)
        experts = {len(each) for each in stacks if min(each.shape[1:]) >= ALIGNMENT}  # No convolution's kernel.
        for owner in layer.modules():
            experts |= {len(owner)} if isinstance(owner, nn.ModuleList | nn.ModuleDict) else set()
        matrices = filter(_has_the_shape, layer.parameters())
        found += [each for each in matrices if each.dim() == 3 or experts.isdisjoint(each.shape)]
    return list({id(each): each for each in found}.values())


def _has_the_shape(parameter: Tensor) -> bool:
    if nn.parameter.is_lazy(parameter) or parameter.dim() not in (2, 3) or parameter.dtype not in _FLOATS:
        return False
    short, long = sorted(parameter.shape[-2:])
    is_large = short >= _LARGE_SIDE or (short >= _SMALLEST_SIDE and long <= _MOST_STRETCHED * short)
    return is_large and not (short % ALIGNMENT or long % ALIGNMENT)


class Call(NamedTuple):
    """``given @ matrix + bias``, or with the matrix's transpose."""

    given: Any
    matrix: Any
    bias: Any = None
    is_linear: bool = False
    """The matrix has a row for each output."""
    ends: Any = None

    def dtype(self, weight: Tensor) -> torch.dtype | None:
        """To compute in. None where torch would refuse the call, or where it is not an ordinary one."""
        given, bias, kind = self.given, self.bias, weight.device.type
        outputs, depth = weight.shape[-2:] if self.is_linear else (weight.shape[-1], weight.shape[-2])
        if given.layout is not torch.strided or given.is_nested or given.device != weight.device:
            return None
        if given.dtype not in _FLOATS or not given.dim() or given.shape[-1] != depth:
            return None
        if bias is not None and (bias.shape != (outputs,) or bias.dtype not in _FLOATS or bias.device != given.device):
            return None
        is_alike = given.dtype is weight.dtype and (bias is None or bias.dtype is weight.dtype)
        if torch.is_autocast_enabled(kind) and (is_alike or self.ends is None):
            return torch.get_autocast_dtype(kind)
        return weight.dtype if is_alike else None

    def finished(self, result: Tensor) -> Tensor:
        """From the product of all tokens as one matrix."""
        if self.ends is not None:  # Autocast leaves it alone.
            return result.to(self.given.dtype)
        result = result if self.given.dim() == 2 else result.view(*self.given.shape[:-1], result.shape[1])
        return result if self.bias is None else result + self.bias.to(result.dtype)


def call_of(function: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
    """Dynamo traces this."""
    if function is F.linear and len(args) >= 2:
        return Call(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias"), True)
    if function is grouped_product and len(args) == 2 and kwargs.get("bias") is kwargs.get("out_dtype") is None:
        ends = kwargs.get("offs")
        is_usual = ends is not None and args[0].dim() == 2 and ends.shape == args[1].shape[:-2]
        return Call(args[0], args[1], ends=ends) if is_usual else None
    if kwargs or len(args) < 2 or not isinstance(args[-2], Tensor):
        return None
    if function is torch.addmm and len(args) == 3 and args[1].dim() == 2:
        return Call(args[1], args[2], args[0])
    is_product = function in _MATMULS or (function in _MMS and args[0].dim() == 2)
    return Call(args[0], args[1]) if is_product and len(args) == 2 else None
