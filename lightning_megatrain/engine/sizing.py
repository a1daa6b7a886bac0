"""Estimates what a module will take, before anything has run."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..planning.plan import BlockSize, HostSize
from .host_tensor import HostTensor, can_disguise


def streams(parameter: Tensor) -> bool:
    """Whether a parameter can stay on the host. Any other goes to the device, as under plain Lightning."""
    if isinstance(parameter, HostTensor):
        return True
    return can_disguise(parameter) and parameter.layout is torch.strided and not parameter.is_quantized


def _streamed(module: nn.Module, mixed: bool) -> Iterator[tuple[Tensor, bool]]:
    """Each parameter, and a guess at whether it will travel as 16 bits."""
    found: dict[int, tuple[Tensor, bool]] = {}
    for owner in module.modules():
        for parameter in filter(streams, owner.parameters(recurse=False)):
            is_matrix = parameter.dim() == 2 and not isinstance(owner, nn.Embedding | nn.EmbeddingBag)
            cast = is_matrix or isinstance(owner, nn.modules.conv._ConvNd)
            mirrored = found.get(id(parameter), (None, False))[1] or (mixed and cast)
            found[id(parameter)] = parameter, mirrored and parameter.dtype is torch.float32
    return iter(found.values())


def block_size(name: str, kind: str, module: nn.Module, *, mixed: bool, training: bool) -> BlockSize:
    sizes = [(p.nbytes // 2 if mirrored else p.nbytes, p.requires_grad) for p, mirrored in _streamed(module, mixed)]
    gradients = sum(size for size, trainable in sizes if trainable and training)
    return BlockSize(name, kind, sum(size for size, _ in sizes), gradients)


def fixed_bytes(module: nn.Module) -> int:
    """What goes to the device for good."""
    tensors = [*module.buffers(), *(parameter for parameter in module.parameters() if not streams(parameter))]
    return sum(t.nbytes for t in tensors if not nn.parameter.is_lazy(t) and t.layout is torch.strided)


def host_size(module: nn.Module, optimizers: Iterable[Optimizer], *, mirrors: bool, lands: bool) -> HostSize:
    """``lands`` says that a mirror's gradient needs no buffer. See Note [Landing in the mirror]."""
    optimizers = list(optimizers)
    parameters = list(_streamed(module, mirrors))
    trainable = [(p, mirrored) for p, mirrored in parameters if p.requires_grad and optimizers]
    return HostSize(
        weights=sum(p.nbytes for p, _ in parameters),
        mirrors=sum(p.nbytes // 2 for p, mirrored in parameters if mirrored),
        gradients=sum(p.nbytes for p, mirrored in trainable if not (mirrored and lands)),
        state=sum(
            _state_tensors(group) * p.nbytes
            for optimizer in optimizers
            for group in optimizer.param_groups
            for p in group["params"]
            if p.requires_grad and streams(p)
        ),
    )


def _state_tensors(group: dict[str, object]) -> int:
    """How many tensors of a parameter's size an optimizer keeps, as far as its settings tell."""
    if "amsgrad" in group:
        return 3 if group["amsgrad"] else 2
    return 1 if group.get("momentum") or "betas" in group else 0
