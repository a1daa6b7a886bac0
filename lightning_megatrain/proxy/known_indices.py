"""Remembers the integers that went to the device, so that an embedding finds its rows without waiting for it.

Note [Known indices]
Reading a batch's tokens back would drain the device at the start of each step. The guard sees them go up, and any op
that writes to them. A kernel that bypasses the dispatcher could still change them, so the device compares what was used
with the real ones. The answer is read when the step's forward has been launched, and before any update.
"""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..kernels.layout import is_dense
from ..memory.link import Link
from ..tensors.views import is_describable
from ..torch_internals import off_tape, version_of

_MOST = 2**22
"""Elements. More are no batch of tokens."""


class KnownIndices:
    """The router owns it. Use as host. See Note [Known indices]."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._copies: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()
        self._checks: list[Callable[[], Tensor]] = []

    def note_copy(self, source: Tensor, result: Tensor) -> None:
        """``result`` is new."""
        is_upload = type(source) is Tensor and source.is_cpu and result.device == self._link.device
        is_tokens = is_upload and result.dtype is source.dtype and result.dtype in (torch.int32, torch.int64)
        if is_tokens and is_describable(result) and result.numel() <= _MOST and is_dense(result):
            with off_tape():
                copy = source.new_empty_strided(result.shape, result.stride()).copy_(source)
            self._copies[result.untyped_storage()] = copy

    def forget(self, written: Iterable[Tensor]) -> None:
        for tensor in filter(is_describable, written) if self._copies else ():
            self._copies.pop(tensor.untyped_storage(), None)

    def on_host(self, indices: Tensor) -> Tensor | None:
        """The values of a device tensor, if they are known. :meth:`check` must follow. Call off the tape."""
        copy = self._copies.get(indices.untyped_storage()) if is_describable(indices) else None
        if copy is None or copy.dtype is not indices.dtype or (not indices.is_inference() and version_of(indices)):
            return None
        known = copy.as_strided(indices.shape, indices.stride(), indices.storage_offset())
        self._checks.append(self._link.read((self._link.upload_copy(known) != indices).any()))
        return known

    def check(self) -> None:
        checks, self._checks = self._checks, []
        with off_tape():
            if any([bool(differs()) for differs in checks]):
                raise RuntimeError(
                    "The indices of an embedding were changed by a kernel that PyTorch's dispatcher does not see, or "
                    "on the host while they were being copied, so megatrain looked up the wrong rows. No weight has "
                    "moved. Pass the embedding a `.clone()` of them."
                )
