"""Watches every op of the training thread for the whole run, at the dispatcher, which no code can bypass.

Note [Guard]
Shortcuts are safe only if nothing can see past them, and ``__torch_function__`` is not always asked. TorchScript does
not ask it, and ``x.data = w`` makes a plain tensor over a weight's memory. The guard knows host memory by its storage
instead. It makes each op wait for an update that is writing its operands, and announces each write to a weight.

It also catches an op that runs out of memory while the plan holds some, and runs it again once that has been given up.

Each mode costs every op some microseconds. So a tape does the guard's work for it. The guard also steps aside where
none of the user's code runs and memory cannot run out: in most backwards, and as Note [Bare layers] says.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..engine.eviction import Evicted
from ..engine.shortage import note_failed_op
from ..engine.weight import Weights
from ..memory import pages
from ..tensors.nested import are_on_device, tensors_in
from ..tensors.ops import OpFacts, RandomState, facts_of, run_beneath
from ..tensors.packed import Packed
from ..tensors.spent_gradients import stand_ins
from ..tensors.views import is_describable
from ..torch_internals import (
    TO_COPY,
    Unobtrusive,
    as_host,
    current_mode,
    pop_mode,
    push_mode,
    set_autograd_threads,
    uncompiled,
)
from .known_indices import KnownIndices
from .ties import Ties


class Guard(Unobtrusive):
    """The dispatch mode that the runtime keeps on for a whole run. See Note [Guard]."""

    def __init__(
        self,
        weights: Weights,
        ties: Ties,
        indices: KnownIndices,
        before_write: Callable[[list[Tensor]], None],
        prepare: Callable[[Tensor], None],
        give_way: Callable[[], bool],
    ) -> None:
        """``prepare`` gets a host tensor ready to be read."""
        super().__init__()
        self._weights, self._ties, self._prepare, self._give_way = weights, ties, prepare, give_way
        self._device, self._indices, self._before_write = weights.link.device, indices, before_write
        self.has_met_alias = False
        """Whether a weight has been written through a plain tensor, which only the guard can see."""

    @uncompiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(facts_of(op), args, kwargs or {})

    def run(self, facts: OpFacts, args: Any, kwargs: dict[str, Any]) -> Any:
        if facts.never_reads and (not args or type(args[0]) is not Evicted):
            return facts.call(*args, **kwargs)
        set_autograd_threads(False)  # ``torch.inference_mode(False)`` turns them back on.
        if facts.is_collective:  # They do not declare their writes.
            self._indices.forget(tensors_in(args))
        has_ties = self._ties.was_used and self._ties.by_storage
        if (
            facts.writes
            or facts.is_collective
            or has_ties
            or not are_on_device(args)
            or (kwargs and tensors_in(kwargs))
        ):
            return self._with_care(facts, args, kwargs, tensors_in((args, kwargs)))
        if facts.is_elementwise:
            try:
                return facts.call(*args, **kwargs)
            except torch.OutOfMemoryError:
                pass  # The next try gives way if it has to.
        return self._retrying(facts, args, kwargs)

    @contextlib.contextmanager
    def aside(self) -> Iterator[Callable[..., Any] | None]:
        """Leave the stack of modes, if it is on top. Yields what to run ops through instead, which is much cheaper."""
        if current_mode() is not self:
            yield None
            return
        pop_mode()
        try:
            yield self.run
        finally:
            push_mode(self)

    def _with_care(self, facts: OpFacts, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        written = [] if facts.only_points else list(facts.written(args, kwargs, surely=True))
        with as_host():
            for tensor in tensors:
                if type(tensor) is Evicted:
                    tensor.restore()
                elif tensor.is_cpu:
                    self._meet(tensor, any(tensor is each for each in written))
            self._ties.before_op(tensors)
            if written or facts.is_collective:
                self._before_write(written or tensors)
        result = self._retrying(facts, args, kwargs)
        if facts.op is TO_COPY:
            self._indices.note_copy(args[0], result)
        elif facts.writes:
            with as_host():
                self._indices.forget(facts.written(args, kwargs))
        if written:
            with as_host():
                self._ties.after_write(written)
        return result

    def _meet(self, host: Tensor, is_written: bool) -> None:
        if not (is_describable(host) or isinstance(host, Packed)):
            return
        self._prepare(host)
        weight = self._weights.behind(host)
        is_unknown = weight is None and not isinstance(host, Packed) and _is_borrowed(host.untyped_storage())
        if is_unknown and (weight := self._weights.at_address_of(host)):
            weight.await_update()
        if is_unknown and any(storage.data_ptr() == host.data_ptr() for storage in stand_ins):
            raise RuntimeError("This tensor was made from the address of a `.grad` after its update. Clone that first.")
        if weight is not None and is_written:
            self.has_met_alias |= type(host) is Tensor
            weight.before_write()

    def _retrying(self, facts: OpFacts, args: Any, kwargs: dict[str, Any], may_retry: bool = True) -> Any:
        state = RandomState.before(self._device, args, kwargs) if facts.is_random and facts.can_retry else None
        try:
            return run_beneath(facts, args, kwargs, self._device)
        except torch.OutOfMemoryError as error:
            with as_host():
                if not (facts.can_retry and may_retry) or not self._give_way():
                    note_failed_op(error, facts.op.name().removeprefix("aten::").partition(".")[0], args)
                    raise
        if state is not None:
            state.rewind()
        return self._retrying(facts, args, kwargs, may_retry=False)


def _is_borrowed(storage: torch.UntypedStorage) -> bool:
    """Whether it was made over memory that something else owns, as by DLPack or NumPy."""
    return not storage.resizable() and storage not in pages.in_ram


def _leave_in_child() -> None:
    """A DataLoader's worker has no use for it."""
    while isinstance(current_mode(), Guard):
        pop_mode()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
