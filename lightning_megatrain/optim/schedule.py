"""When each weight's update runs.

Note [Hidden update]
A weight's update is a job on the lane, and whatever touches the weight, its gradient or its state waits for that job
alone. Jobs are ordered by the weight's turn in the forward, so the next forward follows just behind them.

If nothing can tell the difference, a weight's job starts during the backward, once that has left the weight's block.
Nothing can if the Trainer does not clip, no hook runs between the backward and the update, and the step has used the
weight only in ways that autograd reports to the engine. Otherwise only its norm is taken meanwhile.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine.engine import Engine
from ..engine.host_tensor import HostTensor
from ..engine.modes import graph_is_retained, hooks_made
from ..engine.weight import Weight
from ..memory import timeline
from ..memory.lane import Job
from .gradients import Collected, measure_ahead


@dataclass(eq=False)
class Update:
    """One parameter's step on the host, ready to run. Making it changes no value."""

    gradient: Collected
    tasks: Sequence[Callable[[], None]]
    traffic: int
    state: Sequence[Tensor]
    """What it writes, beside the weight."""
    writes_mirror: bool
    commit: Callable[[], None]
    """Counts the step in the optimizer's state."""


Planner = Callable[[Collected], Update | None]


class Schedule:
    """Use as host."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._jobs: deque[Job] = deque()
        self._whole: deque[Weight] = deque()
        """Weights whose gradient is on its way, while the backward is still in their block."""
        self.early: list[Weight] = []
        """Those whose update has started in this backward."""
        self.has_failed = False
        self.announce: Callable[[Weight], Callable[[], None]] = lambda _: lambda: None
        """Is told of each job that is submitted, and gives what the lane should call after it."""

    def start(self, updates: Sequence[Update]) -> None:
        weights = {update: self._engine.weight_of(update.gradient.parameter) for update in updates}
        streamed = [(weight, update) for update, weight in weights.items() if weight is not None]
        for weight, update in sorted(streamed, key=lambda pair: pair[0].turn):
            self._submit(weight, update)
        if in_place := [update for update, weight in weights.items() if weight is None]:
            start = timeline.now()
            with timeline.stalling(timeline.UPDATE):
                self._engine.workers.run([task for update in in_place for task in update.tasks])
            timeline.worked("update", start, timeline.now())
            for update in in_place:
                update.commit()
                torch.autograd.graph.increment_version(update.gradient.parameter)

    def _submit(self, weight: Weight, update: Update) -> None:
        def work() -> None:
            try:
                for delivery in deliveries:
                    delivery.outcome()
                workers.run(update.tasks, update.traffic)
                done()
            except BaseException:
                self.has_failed = True
                raise

        workers, done = self._engine.workers, self.announce(weight)
        weight.before_write()
        after, deliveries = weight.gradient.last_download(), weight.gradient.hand_over()
        job = workers.lane.submit("update", work, after, weight.turn)
        self._jobs.append(job)
        weight.weights.occupy(job, [weight.parameter, update.gradient.tensor, *update.state])
        update.commit()
        weight.after_update(update.writes_mirror)
        # A weight that was moved to the CPU is read without the engine's knowledge.
        if not isinstance(weight.parameter, HostTensor):
            job.wait()
        while self._jobs and self._jobs[0].is_done:
            self._jobs.popleft().outcome()

    def finish(self) -> None:
        """Wait for every update that has started, also if one has failed."""
        failure = None
        while self._jobs:
            try:
                self._jobs[0].wait()
            except Exception as error:
                failure = failure or error
            self._jobs.popleft()
        if failure is not None:
            raise failure

    # During the backward

    @contextlib.contextmanager
    def backward(self, whole: Callable[[Weight], None]) -> Iterator[None]:
        """Call ``whole`` for each weight whose gradient is complete, and that the backward is done with."""

        def arrived(weight: Weight) -> None:
            while self._whole and self._whole[0].block is not weight.block:
                done = self._whole.popleft()
                if done.gradient.is_hidden and not done.gradient.uses and done.parameter.grad is None:
                    whole(done)
            if not graph_is_retained():
                self._whole.append(weight)

        self._engine.on_gradient = arrived
        try:
            yield
        finally:
            self._engine.on_gradient = None
            self._whole.clear()

    def measuring(self) -> contextlib.AbstractContextManager[None]:
        return self.backward(functools.partial(measure_ahead, self._engine))

    def updating(self, plan: Planner, before_update: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """See Note [Hidden update]."""
        hooks = hooks_made()

        def whole(weight: Weight) -> None:
            if weight.is_needed or weight.is_being_updated or len(weight.sharing) > 1 or weight.has_detour:
                return
            if hooks_made() != hooks:
                return
            tensor = weight.gradient.landing_place
            if tensor is not None and (update := plan(Collected(weight.parameter, tensor, weight.gradient))):
                before_update()
                self._submit(weight, update)
                weight.is_being_updated = weight.moved_early = True
                self.early.append(weight)

        return self.backward(whole)

    def take_early(self) -> list[Tensor]:
        """The parameters that have had this step's update already."""
        early, self.early = self.early, []
        for weight in early:
            weight.is_being_updated = weight.moved_early = False
        return [weight.parameter for weight in early]
