"""Writes a module's weights as safetensors, a piece at a time."""

import copy
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..files import safetensors
from ..files.atomic import replacing
from ..memory import pages
from ..memory.sizes import parse_size
from ..memory.workers import pieces
from .host_tensor import HostTensor
from .loading import named_tensors, place_of
from .modes import as_host
from .packed import Packed, data_of

_PIECE = 2**20


def save_weights(
    module: nn.Module,
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    shard_size: int | str = "5GB",
) -> None:
    """Write a module's weights as safetensors, with no copy of them in memory. Tied weights are written once.

    For a Transformers model, or a module that holds one and nothing else, the folder loads with ``from_pretrained``.

    Args:
        module: The model, during a run or after it.
        path: A folder, or one ``.safetensors`` file. Weights that are there already are replaced once all is written.
        dtype: For the floating-point parameters. By default each keeps its own, also if it is packed.
        shard_size: The most bytes in one file of a folder, unless one tensor has more.
    """
    path, limit = safetensors.as_path(path), parse_size(str(shard_size))
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype must be a floating-point torch.dtype, such as torch.bfloat16, but got {dtype!r}.")
    model = _described_model(module)
    entries: dict[object, tuple[str, safetensors.Entry]] = {}
    for name, tensor in named_tensors(model or module).items():
        if tensor.is_meta or nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided:
            raise ValueError(f"{name!r} is on the meta device, lazy or sparse, so it has no values to write.")
        if isinstance(tensor, HostTensor):
            tensor._classes.prepare(tensor)
        narrows = dtype is not None and isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        entry = safetensors.Entry(
            dtype if dtype and narrows else tensor.dtype, tensor.shape, functools.partial(_of, tensor)
        )
        entries.setdefault(place_of(tensor), (name, entry))
    with as_host():
        safetensors.write(dict(entries.values()), path, limit)
    if model is not None and not safetensors.is_file_name(path):
        _write_configs(model, path, dtype)


def _of(tensor: Tensor) -> Iterator[Tensor]:
    spans = pieces(tensor.numel(), _PIECE)
    if isinstance(tensor, Packed) and tensor.is_contiguous() and tensor.store.count == tensor.numel():
        yield from (tensor.store.part(span).read(tensor.dtype).cpu() for span in spans)
    else:
        whole = (tensor.detach().clone() if isinstance(tensor, Packed) else tensor.detach()).reshape(-1)
        yield from (whole[span].cpu() for span in spans)
    pages.done_with(data_of(tensor))


def _described_model(module: nn.Module) -> Any:
    """The outermost module that is a Transformers model and has all of the parameters."""
    count = len(list(module.parameters()))
    for each in module.modules():
        is_described = hasattr(type(each), "base_model_prefix") and hasattr(vars(each).get("config"), "to_json_string")
        if is_described and len(list(each.parameters())) == count:
            if vars(each).get("peft_config") and any("base_layer" in layer._modules for layer in each.modules()):
                raise ValueError(
                    "The model has PEFT adapters, whose layers `from_pretrained` would not find. Save them with its "
                    "`save_pretrained`, or pass the result of `merge_and_unload()`."
                )
            return each
    return None


def _write_configs(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype or model.dtype
    generation = getattr(model, "generation_config", None)
    # Settings that only repeat the config must not replace the model's real ones.
    is_derived = getattr(generation, "_from_model_config", False) and (folder / "generation_config.json").exists()
    for name, settings in (("config", config), ("generation_config", None if is_derived else generation)):
        if settings is not None:
            with replacing(folder / f"{name}.json") as file:
                file.write(settings.to_json_string().encode())
