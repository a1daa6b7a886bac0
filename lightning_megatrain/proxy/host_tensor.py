"""Host tensors that pass for device tensors.

Between setup and teardown a parameter has one of these classes, and so has whatever is computed from it on the host:
its ``.data``, its ``.grad``, a clone. They report the compute device, as they would under plain Lightning, and every
use of them goes through :class:`~.routing.Router`.

Those that an update writes also ask their class at the dispatcher. That is for the user's other threads, where there is
no :class:`~.guard.Guard` to make ``torch.tensor(w)`` wait.
"""

import contextlib
import copy
import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from ..tensors.nested import tensors_in
from ..tensors.ops import facts_of, run_beneath
from ..tensors.packed import Packed
from ..tensors.packing import exchange
from ..tensors.spent_gradients import stand_ins
from ..tensors.torch_functions import name_of
from ..torch_internals import as_host, asks_its_class, in_backward, make_subclass, off_tape, own_parameters, uncompiled
from .pickling import as_copy, as_little

_CPU = torch.device("cpu")


class Handler:
    """What the classes of a run ask. This one lets host tensors be what they are, as it is after a run."""

    def handle(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with as_host():
            return function(*args, **kwargs)

    def prepare(self, tensor: Tensor) -> None:
        """Is called before a tensor's values are read directly."""

    def copied(self, result: Tensor, original: Tensor) -> Tensor:
        """Is called with each deep copy."""
        return result

    def returned(self, tensor: Tensor, value: Tensor) -> None:
        """Is called when a tensor that was moved to the CPU is moved back to the device."""


class _Disguised(Tensor):
    _classes: ClassVar["HostClasses"]
    _plain: ClassVar[type[Tensor]]

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if threading.get_ident() != cls._classes.thread or not facts_of(op).never_reads or in_backward() or stand_ins:
            for tensor in tensors_in((args, kwargs)):
                if isinstance(tensor, _Disguised):
                    tensor._classes.handler.prepare(tensor)
        if any(issubclass(kind, Packed) for kind in types):
            return Packed.__torch_dispatch__(op, types, args, kwargs)
        if not all(issubclass(kind, _Disguised) for kind in types):
            return NotImplemented
        with as_host(), off_tape():
            return run_beneath(facts_of(op), args, kwargs, _CPU)


class HostTensor(_Disguised):
    """A CPU tensor that reports the compute device, and hands each call to its run's router."""

    @classmethod
    @uncompiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls._classes.handler.handle(function, args, kwargs or {})

    def detach(self) -> Tensor:
        result = Tensor.detach(self)
        if sys._getframe(1).f_code is nn.Parameter.__new__.__code__:  # ``nn.Parameter(w)`` insists on the same class.
            result.__class__ = type(self)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain_twin(self).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(_plain_twin(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = _plain_twin(self)
        with as_host():
            result = memo[id(self)] = copy.deepcopy(twin, memo)
        return self._classes.handler.copied(result, self)


class Parked(_Disguised):
    """A host tensor that user code has moved to the CPU. It is a CPU tensor until it is moved back."""

    @classmethod
    @uncompiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        if name == "data=" and not args[1].is_cpu:
            cls._classes.handler.returned(*args)
            args[0].__class__ = cls._classes.subclass(HostTensor, cls._plain)
            return None
        if any(issubclass(kind, HostTensor) for kind in types):
            return NotImplemented
        result = Handler().handle(function, args, kwargs or {})
        return cls._classes.park(result) if name == "grad" and isinstance(result, Tensor) else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain_twin(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_plain_twin(self), memo)


def _plain_twin(tensor: HostTensor | Parked) -> Tensor:
    """A plain tensor over the same memory."""
    tensor._classes.handler.prepare(tensor)
    with as_host():
        if isinstance(tensor, Packed):
            return copy.copy(tensor)
        twin = make_subclass(tensor._plain, tensor.detach(), tensor.requires_grad)
    vars(twin).update(vars(tensor))
    return twin


class HostClasses:
    """One run's subclasses, and the tensors that have them."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self.thread = threading.get_ident()
        """The one that trains. Any other takes no shortcut."""
        self._dispatching: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._classes: dict[tuple[type, type], Any] = {}
        self._tensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.state: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """The memory of optimizers' state."""
        self.honest: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """Those that can meet device tensors, but say that they are on the CPU: the optimizer's state."""

    def subclass(self, ours: type, plain: type) -> Any:
        if (ours, plain) not in self._classes:
            bases, metaclass = (ours,) if plain is Tensor else (ours, plain), cast(Any, type(plain))
            self._classes[ours, plain] = metaclass(plain.__name__, bases, {"_classes": self, "_plain": plain})
            ForkingPickler.register(self._classes[ours, plain], as_little if ours is HostTensor else as_copy)
        return self._classes[ours, plain]

    def disguise(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, HostTensor) and can_disguise(tensor):
            tensor.__class__ = self.subclass(HostTensor, type(tensor))
            self._tensors[id(tensor)] = tensor
        return tensor

    def dispatch(self, tensor: Tensor) -> Tensor:
        """Disguise a leaf, and have the dispatcher ask its class too. Only a new tensor can be made to do that."""
        if isinstance(self.disguise(tensor), HostTensor) and not asks_its_class(tensor):
            with as_host(), off_tape(), torch.inference_mode(False):
                exchange(tensor, make_subclass(type(tensor), tensor, tensor.requires_grad))
            self._dispatching[id(tensor)] = tensor
        return tensor

    def over(self, tensor: Tensor) -> Tensor:
        """A new tensor over the same memory, as :meth:`dispatch` would make it."""
        with as_host(), off_tape():
            new = make_subclass(self.subclass(HostTensor, Tensor), tensor)
        self._tensors[id(new)] = self._dispatching[id(new)] = new
        return new

    def park(self, tensor: Tensor) -> Tensor:
        tensor.__class__ = self.subclass(Parked, getattr(tensor, "_plain", type(tensor)))
        self._tensors[id(tensor)] = tensor
        return tensor

    @property
    def tensors(self) -> list[Tensor]:
        return list(self._tensors.values())

    def close(self) -> list[Tensor]:
        """Make every tensor plain. Returns those that plain Lightning would have left on the device."""
        tensors = self.tensors
        passing: list[Tensor] = [t for t in tensors if isinstance(t, HostTensor) and id(t) not in self.honest]
        with as_host(), off_tape(), torch.inference_mode(False):
            for tensor in list(self._dispatching.values()):
                if not isinstance(tensor, Packed):
                    exchange(tensor, make_subclass(Tensor, tensor, tensor.requires_grad))
        for tensor in tensors:
            # ``nn.Parameter(host_tensor)`` only sets a flag on a tensor subclass.
            is_parameter = not isinstance(tensor, Packed) and vars(tensor).pop("_is_param", False)
            tensor.__class__ = nn.Parameter if is_parameter else getattr(tensor, "_plain", type(tensor))
        self._tensors.clear()
        for kind in self._classes.values():
            ForkingPickler._extra_reducers.pop(kind, None)  # type: ignore[attr-defined]
        self.handler = Handler()
        return passing


@contextlib.contextmanager
def swapped(module: nn.Module, plain: Callable[[Tensor], Tensor], also: Container[int] = ()) -> Iterator[None]:
    """Put plain tensors in place of a compiled or scripted module's parameters, whose class it would not ask.

    Those that are not host tensors stay, unless ``also`` has their ids.
    """
    slots: list[tuple[dict[str, Any], str, Any]] = [
        (own_parameters(owner), name, parameter)
        for owner in module.modules()
        for name, parameter in own_parameters(owner).items()
        if isinstance(parameter, HostTensor) or id(parameter) in also
    ]
    try:
        with as_host():
            for parameters, name, parameter in slots:
                parameters[name] = plain(parameter)
        yield
    finally:
        for parameters, name, parameter in slots:
            parameters[name] = parameter


def can_disguise(tensor: Tensor) -> bool:
    """Whether its class adds no behaviour that ours would hide. Quantized and lazy parameters do."""
    kind = type(tensor)
    if kind is Tensor or kind is nn.Parameter or kind is Packed:
        return True
    hooks = ("__torch_function__", "__torch_dispatch__", "to")
    return issubclass(kind, nn.Parameter) and all(getattr(kind, h) == getattr(nn.Parameter, h) for h in hooks)


def streams(parameter: Tensor) -> bool:
    """Whether a parameter can stay on the host. Any other goes to the device, as under plain Lightning."""
    if isinstance(parameter, HostTensor):
        return True
    return can_disguise(parameter) and parameter.layout is torch.strided and not parameter.is_quantized
