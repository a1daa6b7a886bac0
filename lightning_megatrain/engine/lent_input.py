"""Spares a recomputed layer the copy of its input.

Note [Lent inputs]
A stash is a copy, so that no later write can change it. But the caller usually drops a layer's input as soon as the
layer returns. So where only a library's code runs in the layer, and autograd has saved the input itself, the stash is
the input's own memory until the next block starts. It is copied then only if somebody still has it. A write to it, or a
custom function, ends the loan sooner.
"""

from collections.abc import Callable, Iterable

from torch import Tensor

from ..tensors.views import is_describable
from ..torch_internals import as_host, modified_in_place, off_tape, version_of
from .stash import Stash


class LentInput:
    """The one loan that can be open between two blocks. The frames own it. See Note [Lent inputs]."""

    def __init__(self) -> None:
        self._loan: tuple[Stash, Tensor, int, Callable[[Stash], None]] | None = None

    def begin(self, stash: Stash, tensor: Tensor, send_off: Callable[[Stash], None]) -> None:
        self.end()
        with off_tape():
            self._loan = stash, tensor.detach(), version_of(tensor), send_off

    def before_write(self, written: Iterable[Tensor]) -> None:
        """Call as host."""
        if self._loan is not None:
            storage = self._loan[1].untyped_storage()
            if any([is_describable(each) and each.untyped_storage() is storage for each in written]):
                self._end(was_announced=True)

    def end(self) -> None:
        if self._loan is not None:
            self._end(was_announced=False)

    def _end(self, was_announced: bool) -> None:
        assert self._loan is not None
        (stash, tensor, version, send_off), self._loan = self._loan, None
        if not was_announced and version_of(tensor) != version:  # By compiled code, whose kernels make no op.
            raise modified_in_place(f"a layer's input of shape {list(tensor.shape)}")
        del tensor
        with as_host(), off_tape():
            stash.make_private()
            send_off(stash)

    def drop(self) -> None:
        self._loan = None
