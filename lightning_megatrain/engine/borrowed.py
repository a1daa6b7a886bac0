"""A parameter that a replay reads in place, where host and device are one memory and a copy would double the model."""

import torch
from torch import Tensor

from ..memory.link import Upload
from .packed import Packed

_SAMPLES = 64


class Borrowed:
    is_weight = True

    def __init__(self, parameter: Tensor) -> None:
        self._tensor, self._version, self.nbytes = parameter, parameter._version, parameter.nbytes
        self._sample = self._take_sample()

    def _take_sample(self) -> Tensor:
        """A few elements, because a write through ``.data`` leaves the version alone."""
        count = self._tensor.untyped_storage().nbytes() // self._tensor.itemsize
        taken = min(count, _SAMPLES)
        return self._tensor.detach().as_strided((taken,), (count // max(taken, 1),), 0).clone().view(torch.uint8)

    @property
    def key(self) -> object:
        return self

    def fetch(self) -> Upload:
        if self._tensor._version != self._version or not torch.equal(self._take_sample(), self._sample):
            raise _modified(self._tensor.shape)
        return Upload(self._tensor.detach())


class BorrowedPacked:
    is_weight = True

    def __init__(self, tensor: Packed) -> None:
        self._store, self._dtype, self._shape = tensor.store, tensor.dtype, tensor.shape
        self._writes, self.nbytes = self._store.writes, self._store.count * tensor.itemsize

    @property
    def key(self) -> object:
        return self

    def fetch(self) -> Upload:
        if self._store.writes != self._writes:
            raise _modified(self._shape)
        return Upload(self._store.read(self._dtype))


def _modified(shape: torch.Size) -> RuntimeError:
    return RuntimeError(
        f"A parameter of shape {list(shape)} was modified by an inplace operation between a forward and its backward, "
        "so that forward cannot be recomputed. Set activations='keep'."
    )
