"""Runs a function as one Triton kernel where that works, and as its torch ops everywhere else.

Note [Fused kernels]
The torch ops are the reference. Before a kernel is first used with some dtypes on some device, both run on a small
trial. A kernel that differs, or fails to compile then or later, is named once in the log and not used again.
"""

import functools
import importlib
import importlib.util
import logging
import os
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from ..torch_internals import no_autocast, off_tape, tree_leaves

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")
_ROUNDINGS = 4


class Unsuited(Exception):
    """The kernel would work on this card or with these sizes, but slowly."""


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def are_fused(device_type: str) -> bool:
    """Whether kernels are tried on such a device."""
    return device_type == "cuda" and os.environ.get("MEGATRAIN_TRITON") != "0" and _has_triton()


class Fused(Generic[P, R]):
    """A function whose first argument is a tensor. Its kernel has the same name, in ``on_triton.py``."""

    def __init__(self, reference: Callable[P, R], trial: Callable[..., tuple[Any, ...]]) -> None:
        """From a call's arguments, ``trial`` makes small ones of the same kinds, and the same each time.

        Its sizes are multiples of 16, as real ones are, since Triton makes other code for those.
        """
        self.reference, self.trial, self.name = reference, trial, reference.__name__
        self.verdicts: dict[object, bool] = {}

    def kernel(self, *args: Any) -> R:
        with torch.accelerator.device_index(args[0].device.index):
            return getattr(importlib.import_module(".on_triton", __package__), self.name)(*args)

    def is_fused(self, *args: Any) -> bool:
        if not are_fused(args[0].device.type):
            return False
        if (verdict := self.verdicts.get(variant := _variant(args))) is None:
            verdict = self.verdicts[variant] = self._passes(args)
        return verdict

    def __call__(self, *args: P.args, **_: P.kwargs) -> R:
        if self.is_fused(*args):
            try:
                return self.kernel(*args)
            except torch.OutOfMemoryError:
                raise
            except Unsuited:
                pass
            except Exception as error:  # Triton compiles again for other alignments, before it writes anything.
                self.verdicts[_variant(args)] = self._refuse(error)
        return self.reference(*args, **_)

    def _passes(self, args: Any) -> bool:
        with off_tape(), torch.no_grad(), no_autocast():
            ours, theirs = self.trial(*args), self.trial(*args)
            try:
                reference: Any = self.reference
                pairs: Any = zip(
                    *map(tree_leaves, ([self.kernel(*ours), ours], [reference(*theirs), theirs])), strict=True
                )
                if not all(agree(*pair) for pair in pairs if isinstance(pair[1], Tensor)):
                    raise ArithmeticError("its results differ from torch's")
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                return self._refuse(error)
        return True

    def _refuse(self, error: Exception) -> bool:
        if not isinstance(error, Unsuited):
            cause = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2][:200]}"
            log.warning(
                f"megatrain: torch's ops take the place of the fused kernel {self.name}, and are slower ({cause})."
            )
        return False


def fused(trial: Callable[..., tuple[Any, ...]]) -> Callable[[Callable[P, R]], Fused[P, R]]:
    return lambda reference: Fused(reference, trial)


def _variant(args: Any) -> object:
    kinds = [
        each.dtype if isinstance(each, Tensor) else type(each) if type(each) in (int, float) else each for each in args
    ]
    return args[0].device, *kinds


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Bytes must be equal, and floats equal to a few roundings. A sum of fp32 terms may take another order."""
    if actual.dtype is not expected.dtype or actual.shape != expected.shape:
        return False
    if expected.itemsize == 1:
        return torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))
    if (is_equal := torch.equal(actual, expected)) or not expected.is_floating_point():
        return is_equal
    tolerance = max(_ROUNDINGS * torch.finfo(expected.dtype).eps, 1e-5)
    typical = expected.float().nan_to_num(0, 0, 0).abs().median().item()
    return torch.allclose(actual.float(), expected.float(), tolerance, tolerance * typical, equal_nan=True)


def sample(like: Tensor, *shape: int, seed: int = 0, dtype: torch.dtype | None = None) -> Tensor:
    """Normal values for a trial, which draws on no generator of the user's."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
    return values.to(like.device, dtype or like.dtype)
