"""What ``.grad`` holds for a gradient that was folded, so that code which reads it fails instead of seeing nothing."""

from typing import Any

import torch
from torch import Tensor

from ..engine.functions import is_metadata, name_of
from ..engine.modes import as_host
from ..engine.nested import tensors_in

KEEP = "Set gradients='keep'"


class Folded(Tensor):
    is_spent = False
    """The update has used the gradient, so it may be zeroed."""

    @staticmethod
    def of(parameter: Tensor) -> "Folded":
        blank = torch.full((), torch.nan, dtype=parameter.dtype, device=parameter.device)
        return Tensor._make_subclass(Folded, blank.expand(parameter.shape))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        if is_metadata(function) or name == "detach_":
            with as_host():
                return function(*args, **(kwargs or {}))
        if name == "__repr__":
            return "<folded gradient>"
        if name in ("zero_", "_foreach_zero_") and all(getattr(t, "is_spent", True) for t in tensors_in(args)):
            for tensor in tensors_in(args):
                if not isinstance(tensor, Folded):
                    tensor.zero_()
            return args[0]
        raise RuntimeError(
            "`.grad` cannot be read or changed under `gradients: fold`, which adds each gradient into the optimizer's "
            f"state as it arrives. {KEEP}, or leave out the code that uses it. `gradient_clip_val` works."
        )
