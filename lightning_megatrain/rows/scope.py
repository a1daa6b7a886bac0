"""What deferred logits and a block in chunks do differently."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ..memory.cuda import shares_host_memory
from ..torch_internals import current_stream, top_saved_hooks
from .leaves import Leaf, Values
from .nodes import Node

Staleness = Callable[[Tensor], Callable[[], bool] | None]
"""For a weight's copy, gives what :class:`~.leaves.Values` asks. None for any other tensor."""


class Scope:
    """Decides where deferring starts and ends, and keeps the leaves safe from writes."""

    multiplies = True
    """Whether products are put off."""
    is_shallow = True
    """Whether an expression has only one product, and is computed for one result at a time.

    If not, picking rows would compute much again, and a choice such as a router's could differ between two results.
    """

    def __init__(self, device: torch.device, staleness: Staleness) -> None:
        self.device, self._staleness, self.hooks = device, staleness, top_saved_hooks()
        """The saved-tensor hooks under which it began. A checkpoint must see the same ops when it runs again."""
        self._stream = None if shares_host_memory(device) else current_stream()

    @property
    def defers(self) -> bool:
        return self._stream is None or current_stream() == self._stream

    @contextlib.contextmanager
    def on_its_stream(self) -> Iterator[list[Tensor]]:
        """Where plain torch would have computed. The caller's stream is told of the tensors that are added."""
        made: list[Tensor] = []
        if self._stream is None or (current := current_stream()) == self._stream:
            yield made
            return
        with self._stream:
            yield made
        current.wait_stream(self._stream)
        for tensor in made:
            tensor.record_stream(current)

    def row_dims(self, real: Tensor) -> tuple[int, ...] | None:
        """Unless None, an op on this tensor is put off too."""
        raise NotImplementedError

    def leaf(self, real: Tensor) -> Leaf:
        raise NotImplementedError

    def _new_leaf(self, real: Tensor, values: Tensor) -> Leaf:
        is_differentiable = real.requires_grad and torch.is_grad_enabled()
        return Leaf(Values(values, self._staleness(real)), real if is_differentiable else None)

    def hands_to_hooks(self, saved: Tensor) -> bool:
        """Whether a real tensor that autograd saves goes to the hooks that are on."""
        raise NotImplementedError

    def is_final(self, node: Node) -> bool:
        """Whether a result is computed at once."""
        return False

    def is_chunked(self, node: Node) -> bool:
        """Otherwise its values and its gradient are computed whole."""
        return True

    def note(self, deferred: Tensor) -> None:
        """Is told of each deferred tensor."""

    def before_write(self, written: Iterable[Tensor]) -> None:
        """Is told of the writes that the calls which it sees make."""

    def before_whole(self, size: int, cause: str) -> None:
        """That many bytes are about to be made, for the function of that name."""
