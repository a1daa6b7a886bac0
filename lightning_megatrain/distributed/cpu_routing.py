"""Watches shared tensors on CPU. Nothing streams there, so no other part of the engine sees what is done to them."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..proxy.collectives import on_copies
from ..proxy.custom_functions import run_custom_function
from ..proxy.host_tensor import Handler, HostClasses, HostTensor
from ..rows.stand_in import stand_ins, with_twins
from ..tensors.nested import map_tensors, tensors_in
from ..tensors.packed import is_shared
from ..tensors.pending import restore
from ..tensors.torch_functions import Role, name_of, role_of, written_by
from ..torch_internals import as_host
from .team import Team
from .write_once import WriteOnce

_EXPORTS = ("numpy", "__array__", "__dlpack__")
_MAY_WRITE = ("batch_norm", "instance_norm", "embedding", "embedding_bag")
_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class Watcher(Handler):
    """Takes the router's place. It moves nothing, and makes each write take effect once."""

    def __init__(self, team: Team) -> None:
        self._team, self.classes = team, HostClasses(self)

    def handle(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, role = name_of(function), role_of(function)
        if role is Role.FACT and name not in ("grad", "_grad"):
            with as_host():
                return function(*args, **kwargs)
        if waiting := stand_ins((args, kwargs)) if function not in _AUTOGRAD else ():
            return with_twins(waiting, name, function, args, kwargs)
        restore((args, kwargs))
        if function is run_custom_function:
            return function(*args, **kwargs)
        if function in _AUTOGRAD:
            return _autograd(function, args, kwargs)
        if role is Role.COLLECTIVE:
            return on_copies(torch.device("cpu"), function, args, kwargs)
        if name == "share_memory_":
            return args[0]
        with as_host():
            if name == "__format__":
                args = args[0].detach(), *args[1:]
            if name in _EXPORTS:  # A write through what these return could not be seen.
                args = args[0].clone(), *args[1:]
            may_write = name in _MAY_WRITE or written_by(function, args, kwargs) is not None
            with WriteOnce(self._team) if may_write else contextlib.nullcontext():
                result = function(*args, **kwargs)
            if isinstance(result, np.ndarray):
                result.flags.writeable = False
            for tensor in [args[0]] if name == "data=" else tensors_in(result):
                if is_shared(tensor):
                    self.classes.disguise(tensor)
        return result


def _autograd(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Autograd must not be entered as host, because the state would carry into the user's hooks."""
    materialize = function is torch.autograd.grad and kwargs.get("materialize_grads", False)
    inputs: Any = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
    with as_host():
        edges = map_tensors(get_gradient_edge, (inputs,) if isinstance(inputs, Tensor) else inputs, HostTensor)
        outputs, kwargs = map_tensors(lambda t: t.as_subclass(Tensor), (args[0], dict(kwargs)), HostTensor)
    if function is not torch.autograd.grad:
        return function(outputs, **kwargs | {"inputs": edges})
    found = function(outputs, edges, **kwargs | {"materialize_grads": False})
    return tuple(
        torch.zeros_like(given, requires_grad=kwargs["create_graph"]) if gradient is None and materialize else gradient
        for given, gradient in zip(inputs, found, strict=True)
    )
