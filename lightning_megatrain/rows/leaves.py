"""The real tensors that an expression reads, and the way from their chunks' gradients back into autograd."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..kernels.loss import add_product
from ..tensors.views import as_it_is_now
from ..torch_internals import after_backward, backward_number, in_backward, native_apply, off_tape, will_run


class Values:
    """A tensor's values, which can be handed to saved-tensor hooks until the backward needs them."""

    def __init__(self, tensor: Tensor, is_stale: Callable[[], bool] | None = None) -> None:
        """``is_stale`` says whether autograd, which would have saved a weight itself, would by now see other values."""
        self.tensor: Tensor | None = as_it_is_now(tensor)
        self._is_stale, self._is_unpacked_once = is_stale, False
        self._packed: tuple[Callable[[Any], Tensor], Any] | None = None

    def is_stale(self) -> bool:
        return self._is_stale is not None and self._is_stale()

    def get(self) -> Tensor:
        if self.tensor is not None:
            return self.tensor
        assert self._packed is not None
        tensor = self._packed[0](self._packed[1])
        if self._is_unpacked_once and in_backward():
            self.tensor, reference = tensor, weakref.ref(self)
            after_backward(lambda: _forget(reference()))
        return tensor

    @contextlib.contextmanager
    def at_hand(self) -> Iterator[None]:
        """For a loop over chunks."""
        tensor = self.get()
        was_away, self.tensor = self.tensor is None, tensor
        try:
            yield
        finally:
            self.tensor = None if was_away else self.tensor

    def put_away(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor], once: bool) -> None:
        """A checkpoint's hooks hand each tensor out only ``once`` in a backward."""
        self._packed, self.tensor, self._is_unpacked_once = (unpack, pack(self.get())), None, once


def _forget(values: Values | None) -> None:
    if values is not None:
        values.tensor = None


class Sum:
    """One tensor's gradient, while chunks add to it."""

    def __init__(self, tensor: Tensor) -> None:
        with off_tape():
            self._blank = torch.empty_like(tensor, device="meta")
        self._device, self._wide = tensor.device, torch.promote_types(tensor.dtype, torch.float32)
        self._total: Tensor | None = None
        self._backward = -1

    def begin(self) -> None:
        """A backward that raised may have left a part."""
        if self._backward != backward_number():
            self._total, self._backward = None, backward_number()

    def total(self, is_wide: bool = True) -> Tensor:
        """To add to. It need not be wide if each element has one term."""
        dtype = self._wide if is_wide else self._blank.dtype
        if self._total is None:
            self._total = torch.zeros_like(self._blank, dtype=dtype, device=self._device)
        elif is_wide:
            self._total = self._total.to(dtype)
        return self._total

    def add(self, gradient: Tensor, is_own: bool = False) -> None:
        """One that ``is_own`` may be kept and written to."""
        if self._total is None and is_own:
            self._total = gradient
        else:
            self.total().add_(gradient)

    def add_product(self, left: Tensor, right: Tensor) -> None:
        total = self.total()
        if not total.is_contiguous():
            total, left, right = total.T, right.T, left.T
        # Rounding each chunk's part costs accuracy, and only on a card is a product in fp32 much slower.
        if left.dtype is total.dtype or not total.is_cuda or add_product.is_fused(total, left, right):
            add_product(total, left, right)
        else:
            total.add_(left @ right)

    def take(self) -> Tensor | None:
        self.begin()
        total, self._total = self._total, None
        return None if total is None else total.to(self._blank.dtype)


class Leaf:
    """If it needs a gradient, it has a token: an empty tensor whose node gives autograd the :class:`Sum`."""

    def __init__(self, values: Values, differentiable: Tensor | None = None) -> None:
        self.values = values
        self.sum: Sum | None = None
        self.token: Tensor | None = None
        if differentiable is not None:
            self.sum = Sum(differentiable)
            with off_tape():
                self.token = native_apply(_Token)(differentiable, self.sum)

    def is_wanted(self) -> bool:
        """By the running backward."""
        return self.token is not None and will_run(self.token.grad_fn)


class _Token(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, total: Sum) -> Tensor:
        ctx.total = total
        ctx.set_materialize_grads(False)
        return tensor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, None]:
        return ctx.total.take(), None
