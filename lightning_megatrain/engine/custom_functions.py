"""Hands device tensors to the user's own autograd functions.

``Function.apply`` does not go through ``__torch_function__``, and the kernels behind it need real device memory. It
ends in a call to its base class, so while an engine is open that class has an ``apply`` of ours. Patching ``Function``
itself would miss every ``fn = MyFunction.apply`` that was bound at import.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .host_tensor import HostTensor
from .nested import tensors_in
from .pending import restore

_BASE: Any = torch.autograd.function._SingleLevelFunction
_observers: list[Callable[[type], None]] = []


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return _prepare(cls, args, kwargs)(*args, **kwargs)


@torch.compiler.disable
def _prepare(cls: Any, args: Any, kwargs: Any) -> Callable[..., Any]:
    for observe in _observers:
        observe(cls)
    apply: Callable[..., Any] = super(_BASE, cls).apply
    subclassed = [tensor for tensor in tensors_in((args, kwargs)) if type(tensor) is not Tensor]
    restore(subclassed)
    for tensor in subclassed:
        if isinstance(tensor, HostTensor):
            return lambda *args, **kwargs: tensor.__torch_function__(run_custom_function, (), (apply, *args), kwargs)
    return apply


def run_custom_function(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return apply(*args, **kwargs)


@contextlib.contextmanager
def intercepted(observe: Callable[[type], None]) -> Iterator[None]:
    """``observe`` is told the class of each function that runs."""
    if not _observers:
        _BASE.apply = classmethod(torch.compiler.disable(_apply, recursive=False))
    _observers.append(observe)
    try:
        yield
    finally:
        _observers.remove(observe)
        if not _observers:
            del _BASE.apply
