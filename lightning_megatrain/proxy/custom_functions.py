"""Hands device tensors to the user's own autograd functions.

Note [Custom functions]
``Function.apply`` does not go through ``__torch_function__``, and the kernels behind it need real device memory. So
during a run, ``apply`` is ours, and uploads the weights among its arguments first.

Up to torch 2.13, every call ends in the base class's ``apply``, which is the one that we replace. Later, ``apply`` is
native, and ``fn = MyFunction.apply`` that was bound at import passes no Python of torch's. Such a call still makes a
context object. That gives it away, in time to wrap the class's own methods for the rest of the run.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..patches import Patch, Wrap, replaced
from ..rows.deferred import with_real_tensors
from ..rows.stand_in import stand_ins
from ..tensors.nested import map_tensors, tensors_in
from ..tensors.pending import restore
from ..torch_internals import is_compiled_function, native_apply, uncompiled
from .host_tensor import HostTensor

_observers: list[Callable[[type], None]] = []
_patches = contextlib.ExitStack()
_wrapped: set[type] = set()
_thread = threading.local()


@contextlib.contextmanager
def intercepted(observe: Callable[[type], None]) -> Iterator[None]:
    """``observe`` is told the class of each function that runs."""
    if not _observers:
        apply: Any = classmethod(torch.compiler.disable(_apply, recursive=False))
        _patches.enter_context(Patch.BASE_APPLY.applied(lambda _: apply))
        if not isinstance(vars(Function).get("apply"), classmethod):
            _patches.enter_context(Patch.APPLY.applied(lambda _: apply))
            _patches.enter_context(Patch.NEW_CONTEXT.applied(lambda _: _on_new_context))
    _observers.append(observe)
    try:
        yield
    finally:
        _observers.remove(observe)
        if not _observers:
            _patches.close()
            _wrapped.clear()


def is_ours(function: type) -> bool:
    return function.__module__.startswith("lightning_megatrain.")


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return _prepare(cls, args, kwargs)(*args, **kwargs)


@torch.compiler.disable
def _prepare(cls: Any, args: Any, kwargs: Any) -> Callable[..., Any]:
    for observe in _observers:
        observe(cls)
    apply = native_apply(cls)
    host = _first_host((args, kwargs))

    def announced(*args: Any, **kwargs: Any) -> Any:
        _thread.announced = cls
        if host is None:
            return apply(*args, **kwargs)
        return host.__torch_function__(run_custom_function, (), (apply, *args), kwargs)

    if stand_ins((args, kwargs)):
        return functools.partial(torch.compiler.disable(with_real_tensors), announced)
    _thread.announced = cls
    return apply if host is None else announced


def _first_host(arguments: Any) -> HostTensor | None:
    """Also gives the pending tensors among them their values."""
    subclassed = [tensor for tensor in tensors_in(arguments) if type(tensor) is not Tensor]
    restore(subclassed)
    return next((tensor for tensor in subclassed if isinstance(tensor, HostTensor)), None)


def run_custom_function(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return apply(*args, **kwargs)


# Calls that were bound before the run began


@uncompiled
def _on_new_context(ctx: Any) -> None:
    cls = getattr(ctx, "_forward_cls", None)
    if cls is None or is_ours(cls) or vars(_thread).pop("announced", None) is cls:
        return
    for observe in _observers:
        observe(cls)
    if cls not in _wrapped and not is_compiled_function(cls):
        _wrapped.add(cls)
        wrappers = {"forward": _on_copies, "setup_context": _on_copies, "backward": _to_hosts, "vjp": _to_hosts}
        for name, wrap in wrappers.items():
            if getattr(cls, name) is not getattr(Function, name):
                _patches.enter_context(replaced(cls, name, functools.partial(_static, wrap)))
    _thread.context = ctx


def _static(wrap: Wrap, method: Callable[..., Any]) -> Any:
    return staticmethod(wrap(method))


def _on_copies(method: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd has taken the host tensors as the inputs already, so their copies are made inside the forward."""

    def without_grad(*args: Any, **kwargs: Any) -> Any:
        copies = [t for t in tensors_in((args, kwargs)) if type(t.grad_fn).__name__ == "UseBackward"]
        with torch.no_grad():
            result = method(*args, **kwargs)
        # Autograd would give an output a new history, and other ops of the block may share that copy.
        return map_tensors(lambda t: t.detach() if any(t is copy for copy in copies) else t, result)

    @torch.compiler.disable
    def eagerly(args: Any, kwargs: Any) -> Any:
        if stand_ins((args, kwargs)):
            return with_real_tensors(lambda *args, **kwargs: eagerly(args, kwargs), *args, **kwargs)
        ctx, host = vars(_thread).pop("context", None), _first_host((args, kwargs))
        if host is None:
            return method(*args, **kwargs)
        if ctx is not None:
            given = inspect.signature(method).bind(*args, **kwargs).args
            ctx._hosts = [isinstance(each, HostTensor) for each in given if each is not ctx]
        with torch.enable_grad():  # A saved copy needs its place in the graph for a second derivative.
            return host.__torch_function__(run_custom_function, (), (without_grad, *args), kwargs)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs) if torch.compiler.is_compiling() else eagerly(args, kwargs)

    return wrapper


def _to_hosts(backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward)
    def wrapper(ctx: Any, *args: Any) -> Any:
        result = backward(ctx, *args)
        if torch.compiler.is_compiling() or not hasattr(ctx, "_hosts"):
            return result
        gradients = list(result) if isinstance(result, tuple) else [result]
        for index, is_host in enumerate(ctx._hosts[: len(gradients)]):
            if is_host and gradients[index] is not None:
                gradients[index] = gradients[index].cpu()
        return tuple(gradients)

    return wrapper
