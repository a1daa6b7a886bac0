"""Catches an op that runs out of memory while the plan holds some, and runs it again once that has been given up."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .modes import as_host
from .ops import facts_of
from .replay import RandomState
from .tape import Unobtrusive

T = TypeVar("T")


def retried(work: Callable[[], T], give_way: Callable[[], bool]) -> T:
    try:
        return work()
    except torch.OutOfMemoryError:
        with as_host():
            if not give_way():
                raise
    return work()  # Out here, the traceback no longer holds the first try's tensors.


class Net(Unobtrusive):
    def __init__(self, device: torch.device, give_way: Callable[[], bool]) -> None:
        super().__init__()
        self._device, self._give_way = device, give_way

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, facts = kwargs or {}, facts_of(op)
        if facts.is_view or facts.writes or not facts.is_replayable:  # A write may have been half done.
            return op(*args, **kwargs)
        state = RandomState.before(self._device, args, kwargs) if facts.is_random else None

        def give_way() -> bool:
            if state is not None:
                state.rewind()
            return self._give_way()

        return retried(lambda: op(*args, **kwargs), give_way)
