"""Which parameters are packed, and how one changes its format while it stays the same object."""

from collections import Counter
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from ..config import MegaTrainConfig
from ..memory.codecs import BY_SETTING, PLAIN, Codec
from ..memory.layout import blank_like, is_dense
from ..memory.store import Store, combine
from ..memory.workers import Workers
from .modes import as_host
from .packed import Packed, store_of


def codec_of(parameter: Tensor) -> Codec | None:
    return parameter.store.codec if isinstance(parameter, Packed) else None


class Formats:
    """The format that each parameter of a module should have."""

    def __init__(self, module: nn.Module, config: MegaTrainConfig, training: bool, thawed: Collection[str]) -> None:
        """``thawed`` names parameters that have been trained, although they may be frozen now."""
        self._trainable, self._frozen = BY_SETTING[config.weights], BY_SETTING[config.frozen_weights]
        self._training = training
        self.thawed = set(thawed)
        self._parameters = _packable(module)
        self._wanted = {id(p): self._choose(name, p) for name, p in self._parameters.items()}

    def _choose(self, name: str, parameter: Tensor) -> Codec | None:
        trained = parameter.requires_grad or name in self.thawed
        codec = self._trainable if trained else self._frozen
        if codec is None:
            # Unpacking is for training in full precision. Otherwise it would only cost memory.
            return None if trained and self._training else codec_of(parameter)
        return None if codec.dtype and parameter.itemsize == codec.dtype.itemsize else codec

    def wanted(self, parameter: Tensor) -> Codec | None:
        return self._wanted.get(id(parameter))

    def changes(self) -> list[tuple[Tensor, Codec | None]]:
        """What has yet to be converted. That includes parameters which have been unfrozen since the last call."""
        changes = []
        with as_host():
            for name, parameter in list(self._parameters.items()):
                if parameter.requires_grad and (codec := self._choose(name, parameter)) is not self.wanted(parameter):
                    self._wanted[id(parameter)] = codec
                    self.thawed.add(name)
                if self.wanted(parameter) is not codec_of(parameter):
                    changes.append((parameter, self.wanted(parameter)))
                if parameter.requires_grad or self._frozen is self._trainable:
                    del self._parameters[name]
        return changes


def _packable(module: nn.Module) -> dict[str, Tensor]:
    """Vectors stay as they are: they are small, and sensitive. TorchScript would go on using the old tensor."""
    scripted = {id(p) for m in module.modules() if isinstance(m, torch.jit.ScriptModule) for p in m.parameters()}
    ordinary: dict[str, Tensor] = {
        name: p
        for name, p in module.named_parameters()
        if type(p) is nn.Parameter and id(p) not in scripted and p.layout is torch.strided
        if p.dim() >= 2 and p.numel() and p.dtype in PLAIN and is_dense(p)
    }
    addresses = Counter(parameter.data_ptr() for parameter in ordinary.values())
    packed = {name: parameter for name, parameter in module.named_parameters() if isinstance(parameter, Packed)}
    return {name: parameter for name, parameter in ordinary.items() if addresses[parameter.data_ptr()] == 1} | packed


def convert(parameter: Tensor, codec: Codec | None, allocate: Callable[[int], Tensor], workers: Workers) -> None:
    """Round a parameter into a codec, or unpack it. Call as host."""
    with torch.inference_mode(False), torch.no_grad():
        stored_as, count = codec or PLAIN[parameter.dtype], parameter.numel()
        store = Store(allocate(stored_as.size(count)), stored_as, count)
        whole = not isinstance(parameter, Packed) or parameter.store.count == count
        source = parameter if whole and is_dense(parameter) else parameter.clone()
        combine(store, store_of(source), workers=workers)
        if codec is None:
            new = store.data.view(parameter.dtype).as_strided(source.shape, source.stride()).data
        else:
            new = Packed.over(store, blank_like(source))
        _swap(parameter, new.requires_grad_(parameter.requires_grad))


def _swap(parameter: Tensor, new: Tensor) -> None:
    """``torch.utils.swap_tensors`` refuses a tensor that has weak references, and would drop its hooks."""
    carried = {name: getattr(parameter, name) for name in ("grad", "_backward_hooks", "_post_accumulate_grad_hooks")}
    attributes = vars(parameter)
    if isinstance(new, Packed):
        attributes.update(store=new.store, _is_param=True)
        kind: type[Tensor] = Packed
    else:
        del attributes["store"], attributes["_is_param"]
        kind = nn.Parameter
    torch._C._swap_tensor_impl(parameter, new)
    parameter.__class__ = kind
    for name, value in carried.items():
        if value is not None:
            setattr(parameter, name, value)
