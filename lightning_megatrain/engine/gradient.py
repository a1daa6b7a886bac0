"""A weight's gradient, from the moment it leaves the device until it is zeroed.

It stays out of ``.grad`` until someone asks, so that the update can read it in the format in which it arrived, and
clipping and unscaling can wait as one factor for the update's single pass.

Note [Landing in the mirror]
After a weight's last use before an update its mirror is dead, so its 16-bit gradient lands there, and the update turns
it back into the mirror in place. No gradient buffer exists then. The price is that ``.grad`` cannot be read *after*
that update. The first update therefore leaves the gradient where it is, and if anyone reads it, gradients get buffers
of their own for the rest of the run. A packed weight needs no mirror, and has one only for its gradient to land in.
"""

import warnings
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..memory import pages
from ..memory.arena import Purpose
from ..memory.formats import accumulate
from ..memory.lane import DELIVERY, Job
from ..memory.layout import holders, laid_out_as, same_layout
from ..memory.link import Download
from ..memory.noise import fresh_seed
from ..memory.store import Store, combine
from .modes import as_host

if TYPE_CHECKING:
    from .weight import Weight


@dataclass
class GradientPolicy:
    """What all the gradients of one engine share."""

    update_follows: bool = False
    """The running backward is followed by an update, and that by ``zero_grad``."""
    read_after_update: bool = False
    updates: int = 0
    watched: list["Gradient"] = field(default_factory=list)
    """Gradients that user code may hold, so they must be complete when the backward ends."""

    @property
    def keeps_gradients(self) -> bool:
        """Whether an update must leave a gradient that landed in a mirror where it is."""
        return self.updates == 0 or self.read_after_update


class Gradient:
    def __init__(self, weight: "Weight") -> None:
        self._weight = weight
        self.uses: weakref.WeakSet[object] = weakref.WeakSet()
        """Uses of the weight whose backward has yet to run."""
        self.scale = 1.0
        """A factor that the hidden part has yet to be multiplied by."""
        self.in_mirror = False
        self.spent = False
        """An update has used it."""
        self.stand_in: weakref.ref[Tensor] | None = None
        """What ``.grad`` gave out for a spent gradient, so that ``zero_grad`` can see that there is one for free."""
        self.square: Job | None = None
        """Gives the squared norm of the hidden part, before :attr:`scale`."""
        self._lost = False
        self._sum: Tensor | None = None
        self._buffer: Tensor | None = None
        self._downloads: list[Download] = []

    @property
    def is_hidden(self) -> bool:
        return self.in_mirror or self._lost or self._sum is not None

    @property
    def landing_place(self) -> Tensor | None:
        """Where the hidden part is, or will be once its downloads have ended."""
        return self._weight.mirror if self.in_mirror else self._sum

    def _reopen(self) -> bool:
        """Get ready for another term. False if the sum is unknown: it is zeroed next, or the update refuses it."""
        self._before_change()
        if self._lost:
            return False
        if self.spent or self.scale != 1:
            self.settle()
        self.spent = False
        self._take_back()
        return True

    def _before_change(self) -> None:
        self._weight.await_update()
        self.square = None

    def push(self, gradient: Tensor) -> None:
        """Start adding a device tensor to the gradient."""
        weight, policy = self._weight, self._weight.weights.policy
        if not self._reopen():
            return
        gradient = laid_out_as(gradient, weight.host)
        last = policy.update_follows and not policy.read_after_update and not self.uses
        if last and not self.is_hidden and weight.can_land(gradient.dtype, may_allocate=self._buffer is None):
            self.download(gradient, weight.lend_mirror(), add=False)
            self.in_mirror = True
        else:
            self._widen()  # Sums are taken in autograd's order.
            add = self._sum is not None
            self.download(gradient, self._open_sum(), add=add)

    def push_rows(self, gradient: Tensor, rows: Tensor) -> None:
        """Like :meth:`push`, for a gradient that is zero outside some rows."""
        if not self._reopen():
            return
        self._widen()
        weights, is_fresh, total = self._weight.weights, self._sum is None, self._open_sum()
        staged = weights.link.pool.take(gradient.nbytes).view(gradient.dtype).view(gradient.shape)
        download = weights.link.download(gradient.contiguous(), staged)

        def deliver() -> None:
            pages.touch(total)
            if is_fresh:
                weights.workers.run([total.zero_], total.nbytes)
            weights.workers.run([lambda: total.index_add_(0, rows, staged)], 3 * staged.nbytes)

        delivery = weights.workers.lane.submit("delivery", deliver, download.event, DELIVERY)
        self._downloads.append(Download(download.event, delivery))

    def download(self, gradient: Tensor, host: Tensor, add: bool) -> None:
        weights, name = self._weight.weights, self._weight.name
        if not weights.compresses(gradient):
            if weights.parcels.is_small(self._weight.host.nbytes):
                weights.parcels.download(gradient, host, add, self._downloads.append)
            else:
                self._downloads.append(weights.link.download(gradient, host, add=add))
            return
        target, seed = Store.over(host), fresh_seed("landing", name)

        def consume(part: Store) -> None:
            combine(target.part(part.span), part, keep=add, seed=seed, workers=weights.workers)

        self._downloads.append(weights.link.send(weights.compressed(gradient, name), consume))

    def _take_back(self) -> None:
        """Hide ``.grad`` while downloads add to it, so that autograd cannot do so at the same time."""
        parameter = self._weight.parameter
        with as_host():
            if (shown := parameter.grad) is None:
                return
            self._weight.weights.policy.watched.append(self)
            ordinary = shown.layout is torch.strided and not shown.requires_grad
            if not self.is_hidden and ordinary and same_layout(shown, self._weight.host):
                self._sum, parameter.grad = shown, None

    def _open_sum(self) -> Tensor:
        if self._sum is None:
            # User code may still hold last step's gradient, which must then stay as it is.
            if self._buffer is None or holders(self._buffer) > 1:
                host = self._weight.host
                self._buffer = self._weight.weights.link.memory.empty_like(host, host.dtype, Purpose.TRANSFERS)
            self._sum = self._buffer.data
        return self._sum

    def last_download(self) -> torch.Event | None:
        """A job on the lane that comes after this event finds the gradient complete."""
        self._weight.weights.parcels.flush()
        return self._downloads[-1].event if self._downloads else None

    def hand_over(self) -> list[Job]:
        """Leave the downloads to the update's job, which everything else then waits for. Returns their deliveries."""
        deliveries = [download.delivery for download in self._downloads if download.delivery is not None]
        self._downloads.clear()
        return deliveries

    def await_downloads(self) -> None:
        self._weight.weights.parcels.flush()
        while self._downloads:
            self._downloads[0].wait()
            del self._downloads[0]

    def leave_mirror(self) -> None:
        """Make room, because the mirror is about to be rebuilt."""
        if self.in_mirror and self.spent and not self._weight.weights.policy.read_after_update:
            self.overwritten()
        else:
            self._widen()

    def overwritten(self) -> None:
        if self.in_mirror:
            self.await_downloads()
            self.in_mirror, self._lost, self.square = False, True, None

    def _widen(self) -> None:
        if self.in_mirror:
            assert self._weight.mirror is not None
            self._before_change()
            self.await_downloads()
            accumulate(self._weight.weights.workers, self._open_sum(), self._weight.mirror, add=False)
            self.in_mirror = False

    def collect(self) -> Tensor | None:
        """The whole gradient but for :attr:`scale`, in whatever format needs no further pass. Call as host."""
        if self._lost:
            raise RuntimeError(
                f"The gradient of {self._weight.name!r} was not zeroed after the last update, which has consumed it. "
                "To carry gradients over from one update to the next, override `optimizer_zero_grad` in your module."
            )
        if self.spent:
            self._weight.await_update()
        if self._weight.parameter.grad is not None or not self.is_hidden:
            return self.settle()
        self.await_downloads()
        return self.landing_place

    def settle(self) -> Tensor | None:
        """Make ``.grad`` complete and real, and return it."""
        parameter = self._weight.parameter
        with as_host(), torch.inference_mode(False):
            if self.is_hidden:
                total = self._finished_sum()
                shown = parameter.grad
                if shown is None:
                    parameter.grad = total
                elif shown.is_sparse or shown.requires_grad:
                    parameter.grad = total + shown
                else:
                    shown.add_(total)
                self._sum, self.scale, self._lost = None, 1.0, False
                if self.stand_in and (stand_in := self.stand_in()) is not None:
                    stand_in.data = parameter.grad  # type: ignore[assignment]
                self.stand_in = None
            return parameter.grad

    def _finished_sum(self) -> Tensor:
        policy = self._weight.weights.policy
        if self._lost and not policy.read_after_update:
            warnings.warn(
                "megatrain: `.grad` was read after the update had consumed it, so this once it reads as NaN. Later "
                "steps keep it. Read gradients in `on_before_optimizer_step` to save 4 bytes per parameter.",
                stacklevel=2,
            )
        policy.read_after_update |= self.spent
        self._before_change()
        self.await_downloads()
        self._widen()
        total = self._open_sum()
        if self._lost:
            return total.fill_(torch.nan)
        return total if self.scale == 1 else total.mul_(self.scale)

    def discard(self) -> None:
        """Drop the hidden part, because ``.grad`` is being set."""
        if self.stand_in and self.stand_in() is not None:
            self.settle()
        self.await_downloads()
        self._sum, self.stand_in, self.square, self.scale = None, None, None, 1.0
        self.in_mirror = self.spent = self._lost = False

    def change_layout(self) -> None:
        """The parameter got another shape or dtype, which the hidden part no longer fits."""
        self.stand_in = None
        self.discard()
        self._buffer = None

    def close(self) -> None:
        """Leave in ``.grad`` what costs no more memory to show."""
        if self._sum is not None and not self._lost:
            self.settle()
        self.change_layout()
