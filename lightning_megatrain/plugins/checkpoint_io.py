"""The strategy's ``CheckpointIO``: ordinary Lightning files, never held whole in memory."""

from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor

from ..engine.modes import as_host
from ..engine.nested import map_tensors, tensors_in
from ..engine.packed import Packed
from ..files import checkpoint as files
from ..memory import pages

_WORTH_MAPPING = 2**20
_LARGE = ("state_dict", "optimizer_states")


class StreamingCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)  # Which refuses them.
        with as_host():
            tensors = [tensor for tensor in tensors_in(checkpoint) if not isinstance(tensor, Packed)]
            mapped = {tensor.untyped_storage().data_ptr() for tensor in tensors if pages.is_mapped(tensor)}
        files.save(checkpoint, path, mapped)

    def load_checkpoint(
        self, path: Any, map_location: Any = lambda storage, _: storage, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if str(path).startswith(("http://", "https://")) or not files.exists(path):
            return super().load_checkpoint(path, map_location, weights_only)
        checkpoint = files.load(path, map_location=map_location, weights_only=weights_only)
        if not isinstance(checkpoint, dict):
            raise RuntimeError(f"{str(path)!r} holds a {type(checkpoint).__name__}, so it is no checkpoint.")
        for key in checkpoint.keys() - _LARGE:
            checkpoint[key] = map_tensors(_unmapped, checkpoint[key])
        return checkpoint


def _unmapped(tensor: Tensor) -> Tensor:
    """A callback that keeps one score would otherwise keep the whole file open."""
    is_small = type(tensor) is Tensor and pages.is_mapped(tensor) and tensor.nbytes < _WORTH_MAPPING
    with torch.no_grad():
        return tensor.clone().requires_grad_(tensor.requires_grad) if is_small else tensor
