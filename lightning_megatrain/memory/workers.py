"""Host threads for kernels that release the GIL.

Numba's own ``parallel=True`` would reset torch's thread count and kill forked DataLoader workers.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_PIECE = 2**20
"""Elements to a task: a millisecond or two of work."""


class Workers:
    def __init__(self) -> None:
        self._count = torch.get_num_threads()
        self._pool = ThreadPoolExecutor(self._count, thread_name_prefix="megatrain-update")
        self._background = ThreadPoolExecutor(1, thread_name_prefix="megatrain-staging")

    def run(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Run the tasks on all threads. Every thread has stopped when this returns or raises."""
        if len(tasks) <= 1:
            return [task() for task in tasks]
        results: list[Any] = [None] * len(tasks)
        indices = itertools.count()

        def work() -> None:
            while (index := next(indices)) < len(tasks):
                results[index] = tasks[index]()

        helpers = [self._pool.submit(work) for _ in range(min(self._count, len(tasks)) - 1)]
        try:
            work()
        finally:
            wait(helpers)
        for helper in helpers:
            helper.result()
        return results

    def later(self, job: Callable[[], object]) -> Future[object]:
        """Run a job in the background, after all that were given before it."""
        return self._background.submit(job)

    def close(self) -> None:
        self._background.shutdown()
        self._pool.shutdown()


def pieces(count: int, size: int = _PIECE) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
