"""All the weights of one engine, and how to find one from a tensor."""

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..memory.arena import Purpose
from ..memory.link import Link
from ..memory.workers import Workers
from .gradient import GradientPolicy
from .modes import as_host
from .weight import Source, Weight


class Weights:
    def __init__(self, link: Link, workers: Workers) -> None:
        self.link, self.workers = link, workers
        self.policy = GradientPolicy()
        self.copies: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Source, int]] = weakref.WeakKeyDictionary()
        """Each copy on the device, with the epoch of its weight when it was made."""
        self._by_id: dict[int, tuple[Weight, weakref.finalize]] = {}
        self._by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.WeakSet[Weight]] = (
            weakref.WeakKeyDictionary()
        )

    def __iter__(self) -> Iterator[Weight]:
        return (weight for weight, alive in list(self._by_id.values()) if alive.alive)

    def adopt(self, parameter: nn.Parameter, name: str) -> Weight:
        """Move a parameter's data into an arena. The ``Parameter`` object stays the same."""
        with as_host(), torch.inference_mode(False):
            data = parameter.data
            home = self.link.memory.empty_like(data, data.dtype, Purpose.WEIGHTS).copy_(data)
            gradient, parameter.grad = parameter.grad, None
            parameter.data = home
            if gradient is not None:
                parameter.grad = gradient.cpu()
        weight = Weight(parameter, name, self)
        self._by_id[id(parameter)] = weight, weakref.finalize(parameter, self._forget, id(parameter))
        return weight

    def _forget(self, key: int) -> None:
        self._by_id.pop(key)[0].close()

    def of(self, parameter: Tensor) -> Weight | None:
        entry = self._by_id.get(id(parameter))
        return entry[0] if entry else None

    def sharing(self, weight: Weight) -> weakref.WeakSet[Weight]:
        """Enter a weight under its storage, and return all that are there: ``a.data = b.data`` makes two."""
        group = self._by_storage.setdefault(weight.host.untyped_storage(), weakref.WeakSet())
        group.add(weight)
        return group

    def behind(self, host: Tensor) -> Weight | None:
        """The weight whose memory a host tensor views."""
        if host.layout is not torch.strided:
            return None
        return next(iter(self._by_storage.get(host.untyped_storage(), ())), None)

    def source_of(self, tensor: Tensor, storage: torch.UntypedStorage) -> Source | None:
        """What a device tensor is a view of, if that is a copy which still equals its weight."""
        source, epoch = self.copies.get(storage, (None, 0))
        if source is None or source.weight.epoch != epoch or tensor.dtype is not source.dtype or tensor._version:
            return None
        return source

    def close(self) -> None:
        entries = [(weight, finalizer.detach()) for weight, finalizer in list(self._by_id.values())]
        self._by_id.clear()
        for weight, _ in entries:
            weight.close()
        for weight, alive in entries:
            if alive:
                weight.leave_arena()
