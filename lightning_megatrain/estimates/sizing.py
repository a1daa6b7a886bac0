"""Estimates what a module will take, before anything has run."""

from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from ..kernels.quantizing import INT8
from ..matmul.quantized import Form
from ..memory import pages
from ..planning.host import HostSize
from ..planning.plan import BlockSize
from ..proxy.host_tensor import streams
from ..tensors.packed import data_of
from ..tensors.packing import Formats
from ..torch_internals import Convolution, as_host


def streamed(module: nn.Module, mixed: bool) -> Iterator[tuple[Tensor, bool]]:
    """Each parameter, and a guess at whether it will travel as 16 bits."""
    found: dict[int, tuple[Tensor, bool]] = {}
    for owner in module.modules():
        for parameter in filter(streams, owner.parameters(recurse=False)):
            is_matrix = parameter.dim() == 2 and not isinstance(owner, nn.Embedding | nn.EmbeddingBag)
            cast = is_matrix or isinstance(owner, Convolution)
            mirrored = found.get(id(parameter), (None, False))[1] or (mixed and cast)
            found[id(parameter)] = parameter, mirrored and parameter.dtype is torch.float32
    return iter(found.values())


def block_size(name: str, kind: str, module: nn.Module, *, mixed: bool, training: bool) -> BlockSize:
    sizes = [(p.nbytes // 2 if mirrored else p.nbytes, p.requires_grad) for p, mirrored in streamed(module, mixed)]
    gradients = sum(size for size, trainable in sizes if trainable and training)
    return BlockSize(name, kind, sum(size for size, _ in sizes), gradients)


def fixed_bytes(module: nn.Module) -> int:
    """What goes to the device for good."""
    tensors = [*module.buffers(), *(parameter for parameter in module.parameters() if not streams(parameter))]
    return sum(t.nbytes for t in tensors if not nn.parameter.is_lazy(t) and t.layout is torch.strided)


def host_size(module: nn.Module, formats: Formats, *, mirrors: bool, gradients: str | None, state: int = 0) -> HostSize:
    """``gradients`` is None outside training, "keep", "fold", "land" or "cover".

    For the last two, see Note [Landing in the mirror], Note [Mirrors under gradients] and Note [Rounded means].
    """
    owners = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
    weights = copies = buffers = kept = 0
    for parameter, mirrored in streamed(module, mirrors):
        codec, size = formats.wanted(parameter), parameter.nbytes
        weights += codec.size(parameter.numel()) if codec else size
        copies += size // 2 if mirrored and not codec else 0
        is_whole = parameter.dim() >= 2 and owners[id(parameter)] == 1
        if parameter.requires_grad and gradients and not (gradients == "fold" and is_whole):
            lands = gradients == "land" and mirrored and is_whole
            covers = gradients == "cover" and mirrored and not codec
            rounds = gradients == "cover" and mirrors and is_whole and parameter.dtype is torch.float32
            buffers += size // 2 if covers or (codec and (lands or rounds)) else 0 if lands else size
            kept += size // 2 * (lands or covers)
    # A packed weight is saved in 16 bits. It may be loaded in more, but then the state has yet to take its room.
    largest = max(
        (2 * p.numel() if formats.wanted(p) and state else p.nbytes for p, _ in streamed(module, False)), default=0
    )
    return HostSize(weights, copies, buffers, state, passing=largest, kept_gradients=kept)


def held_bytes(module: nn.Module) -> int:
    """What the parameters take now. Those that are known to be mapped from a file take nothing."""
    with as_host():
        return sum(
            data_of(p).nbytes
            for p, _ in streamed(module, False)
            if not (pages.IS_EXACT and pages.is_mapped(data_of(p)))
        )


def copied_bytes(quantized: Iterable[Tensor], formats: Formats) -> int:
    """Of the host's copies of these weights, at most. See Note [Quantized copies]."""
    copied = (each for each in quantized if (codec := formats.wanted(each)) is None or codec.dtype is not None)
    return sum(
        max(Form(INT8, torch.float32, each_way).size(each.shape) for each_way in (False, True)) for each in copied
    )
