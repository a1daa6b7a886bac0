"""Host tensors that pass for device tensors.

Between setup and teardown a parameter has one of these classes, and so has whatever is computed from it on the host:
its ``.data``, its ``.grad``, a clone. They report the compute device, as they would under plain Lightning, and every
use of them goes through :class:`~.contact.Contact`.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .modes import as_host

Handler = Callable[[Any, Any, Any], Any]


class HostTensor(Tensor):
    _classes: ClassVar["HostClasses"]
    _plain: ClassVar[type[Tensor]]

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls._classes.handle(function, args, kwargs or {})

    def _as_plain(self) -> Tensor:
        """A plain twin over the same memory."""
        self._classes.prepare(self)
        with as_host():
            twin = torch.Tensor._make_subclass(self._plain, self.detach(), self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(self._as_plain())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self._as_plain()
        with as_host():
            result = memo[id(self)] = copy.deepcopy(twin, memo)
        return self._classes.copied(result, self)


class HostClasses:
    """One engine's subclasses, and the tensors that have them."""

    def __init__(
        self, handle: Handler, prepare: Callable[[Tensor], None], copied: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        """``prepare`` is called before a tensor's values are read directly, and ``copied`` with each deep copy."""
        self.handle, self.prepare, self.copied = handle, prepare, copied
        self._classes: dict[type, type[HostTensor]] = {}
        self._tensors: weakref.WeakValueDictionary[int, HostTensor] = weakref.WeakValueDictionary()

    def disguise(self, tensor: Tensor) -> Tensor:
        plain = type(tensor)
        if not isinstance(tensor, HostTensor) and can_disguise(tensor):
            if plain not in self._classes:
                bases = (HostTensor,) if plain is Tensor else (HostTensor, plain)
                metaclass: Any = type(plain)
                self._classes[plain] = metaclass(plain.__name__, bases, {"_classes": self, "_plain": plain})
            tensor.__class__ = self._classes[plain]
            self._tensors[id(tensor)] = tensor  # type: ignore[assignment]
        return tensor

    def close(self) -> None:
        for tensor in list(self._tensors.values()):
            # ``nn.Parameter(host_tensor)`` only sets a flag on a tensor subclass.
            tensor.__class__ = nn.Parameter if vars(tensor).pop("_is_param", False) else tensor._plain  # type: ignore[assignment]
        self._tensors.clear()
        self.handle, self.prepare, self.copied = _as_plain_tensors, lambda _: None, lambda result, _: result


def can_disguise(tensor: Tensor) -> bool:
    """Whether its class adds no behaviour that ours would hide. Quantized and lazy parameters do."""
    kind = type(tensor)
    if kind is Tensor or kind is nn.Parameter:
        return True
    hooks = ("__torch_function__", "__torch_dispatch__", "to")
    return issubclass(kind, nn.Parameter) and all(getattr(kind, h) == getattr(nn.Parameter, h) for h in hooks)


def _as_plain_tensors(function: Any, args: Any, kwargs: Any) -> Any:
    with as_host():
        return function(*args, **kwargs)
