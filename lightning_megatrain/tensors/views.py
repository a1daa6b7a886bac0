"""Tensors described by where they lie in a storage."""

from typing import Any

import torch
from torch import Tensor

from ..torch_internals import has_storage


class View:
    """A tensor described by where it lies in ``base``: something to fetch, or the slot that a replay will fill."""

    __slots__ = ("base", "dtype", "offset", "shape", "strides")

    def __init__(self, base: Any, tensor: Tensor, start: int = 0) -> None:
        self.base, self.dtype, self.shape, self.strides = base, tensor.dtype, tensor.shape, tensor.stride()
        self.offset: int = tensor.storage_offset() - start  # type: ignore[assignment]

    def is_of(self, tensor: Tensor) -> bool:
        is_alike = tensor.shape == self.shape and tensor.stride() == self.strides
        return is_alike and tensor.dtype is self.dtype and tensor.storage_offset() == self.offset

    def over(self, memory: Tensor) -> Tensor:
        return strided_over(memory, self.dtype, self.shape, self.strides, self.offset)


def strided_over(
    memory: Tensor, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], offset: int
) -> Tensor:
    """A tensor over the storage of ``memory``."""
    if memory.dtype is dtype:
        return memory.as_strided(shape, strides, offset)
    return memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), offset, shape, strides)


def is_disguised(kind: type) -> bool:
    """Whether it is the class of a host tensor."""
    return hasattr(kind, "_plain")


def has_own_memory(tensor: Tensor) -> bool:
    """Whether its class, or the one that it is disguised from, leaves ops to torch's kernels."""
    return getattr(type(tensor), "_plain", type(tensor)).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_describable(tensor: Tensor) -> bool:
    """Whether a :class:`View` says all there is to say about a tensor."""
    if type(tensor) is not Tensor and not has_own_memory(tensor):
        return False
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and not special and has_storage(tensor)


def as_it_is_now(tensor: Tensor) -> Tensor:
    """An alias for a backward to save. If it is a weight's copy, its reading will not follow writes."""
    alias = tensor.detach()
    vars(alias)["ignores_writes"] = True
    return alias
