"""Calls that make no op, so that neither the guard nor a tensor's class hears of them. Each is patched for a run."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..memory.cuda import retried
from ..patches import Patch, calling
from ..rows.deferred import real
from ..tensors.pending import restore
from ..torch_internals import (
    TensorBase,
    as_host,
    asks_torch_function,
    builtin_functions,
    count_modes,
    no_torch_function,
    no_transforms,
    off_tape,
    pop_saved_hooks,
    push_saved_hooks,
    top_saved_hooks,
)
from .host_tensor import HostTensor, Parked
from .routing import Router


@contextlib.contextmanager
def patched(router: Router) -> Iterator[None]:
    """Where nothing streams there are no host tensors, but still tapes and deferred logits."""

    def assigning(set_attribute: Callable[..., None]) -> Callable[..., None]:
        def assign(tensor: Tensor, name: str, value: Any) -> None:
            is_watched = name in ("data", "grad") and isinstance(value, Tensor) and type(value) is not Tensor
            if not is_watched or (value := _assign(router, tensor, name, value)) is not None:
                set_attribute(tensor, name, value)

        return assign

    with contextlib.ExitStack() as stack:
        stack.enter_context(Patch.SET_ATTRIBUTE.applied(assigning))
        stack.enter_context(Patch.NEW_TENSOR.applied(lambda _: staticmethod(_new)))
        if router.weights.streams:
            builtins = builtin_functions()
            stack.enter_context(Patch.MOVE_STORAGE.applied(functools.partial(_retrying, router)))
            stack.enter_context(Patch.AS_TENSOR.applied(_converting))
            stack.enter_context(Patch.ASARRAY.applied(_converting))
            builtins[id(torch.as_tensor)] = "aten::as_tensor"
            stack.callback(builtins.pop, id(torch.as_tensor))
        yield


def _new(kind: type[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """``MyTensor([1.0, 2.0])`` fails under any dispatch mode, which has already made the result a plain tensor."""
    if kind is Tensor or not count_modes():
        return TensorBase.__new__(kind, *args, **kwargs)
    plain: Any = TensorBase.__new__(Tensor, *args, **kwargs)
    with off_tape(), no_torch_function():
        return plain.as_subclass(kind)


def _assign(router: Router, tensor: Tensor, name: str, value: Tensor) -> Tensor | None:
    """A device tensor that is given a host tensor's memory becomes one, and a device gradient is tied to its source."""
    if isinstance(tensor, HostTensor | Parked) or not asks_torch_function():
        return value
    restore([value := real(value)])
    if not router.weights.streams or not isinstance(value, HostTensor) or tensor.device.type != router.device.type:
        return value
    router.prepare(value)
    with as_host():
        if name == "grad":
            router.ties.tie(copy := value.to(router.device), value)
            return copy
        gradient, tensor.grad = tensor.grad, None
        tensor.data = value
        tensor.grad = gradient if gradient is None or gradient.shape != tensor.shape else gradient.cpu()
    router.classes.disguise(tensor)
    return None


def _retrying(router: Router, to: Callable[..., Any]) -> Callable[..., Any]:
    """``torch.load(map_location="cuda")`` takes device memory with no op."""
    return lambda *args, **kwargs: retried(lambda: to(*args, **kwargs), router.governor.give_way)


def _converting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Asked for the CPU, these two see that a host tensor is there already, and would give it back."""

    @functools.wraps(function)
    def convert(*args: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling() and args and isinstance(args[0], HostTensor):
            device = kwargs.get("device", args[2] if len(args) > 2 else None)
            if device is not None and torch.device(device).type == "cpu":
                args = (args[0].cpu(), *args[1:])
        return function(*args, **kwargs)

    return convert


def transform_input(device: torch.device, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, HostTensor):
        return tensor
    tensor._classes.handler.prepare(tensor)
    with as_host(), no_transforms():
        return tensor.to(device)


@contextlib.contextmanager
def transforms_allowed(place: Callable[[Tensor], Tensor], is_our_hook: Callable[[Any], bool]) -> Iterator[None]:
    """Let ``torch.func`` run during a step. ``place`` is given each input of a transform.

    A transform refuses to start under saved-tensor hooks, and wraps its inputs without asking ``__torch_function__``.
    So while one runs, our hooks step aside and host tensors go to the device. What it saves stays there.
    """

    @contextlib.contextmanager
    def disable_after_ours(disable: Any, message: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            while (hooks := top_saved_hooks()) and is_our_hook(hooks[0]):
                pop_saved_hooks()
                stack.callback(push_saved_hooks, *hooks)
            with disable(message):
                yield

    with (
        Patch.DISABLE_SAVED_HOOKS.applied(calling(disable_after_ours)),
        Patch.WRAP_FOR_GRAD.applied(calling(lambda wrap, tensor, level: wrap(place(tensor), level))),
    ):
        yield
