"""Puts the host's work on the virtual clock.

The lane's thread is replaced by a schedule in virtual time, with the lane's own choice of the next job. A job really
runs only when somebody waits, which is also the latest that a thread could run it, so a missing wait always shows.

Host work takes the time of its bytes in RAM. Copies over the link have the first claim on that bandwidth, and the lane
and the training thread take turns at the rest.
"""

import bisect
import contextlib
import math
from unittest import mock

import torch

from lightning_megatrain.memory import lane, timeline, workers

_ops, _run = torch.ops.simdevice, workers.Workers.run


def now():
    return _ops.advance_host(0.0)


class Ram:
    def __init__(self, bandwidth, link):
        self._bandwidth, self._link = bandwidth, link
        self.is_finite = bandwidth < math.inf
        self._starts, self._ends = [], []

    def finish(self, time, size):
        """When ``size`` bytes have moved, starting at ``time``."""
        if not self.is_finite:
            return time
        log = _ops.take_copy_log(True)
        for start, end in zip(log[::2], log[1::2], strict=True):
            bisect.insort(self._starts, start)
            bisect.insort(self._ends, end)
        while True:
            started, ended = bisect.bisect(self._starts, time), bisect.bisect(self._ends, time)
            change = min([*self._starts[started : started + 1], *self._ends[ended : ended + 1], math.inf])
            free = max(self._bandwidth - (started - ended) * self._link, 0)
            if size <= free * (change - time):
                return time + (size and size / free)
            time, size = change, size - free * (change - time)


class VirtualLane(lane.Lane):
    ram = None

    def __init__(self, device):
        super().__init__(device)
        self._time, self._arrivals, self._traffic = 0.0, {}, None

    def submit(self, name, work, after, priority):
        job = super().submit(name, work, after, priority)
        self._arrivals[job] = max(now(), 0 if after is None else _ops.event_seconds(after.event_id))
        return job

    def _start(self):
        pass

    def _has_arrived(self, job):
        if self._arrivals[job] > self._time:
            return False
        del self._arrivals[job]
        try:
            if job.after is not None:
                job.after.synchronize()
        except RuntimeError as error:
            job.error = error
        return True

    def _advance(self, until):
        """Run the next job, if it starts before ``until``."""
        while self._time < until and (job := self._next()) is None:
            if not self._gated:
                return False
            self._time = self._arrivals[self._gated[0]]
        if self._time >= until:
            return False
        self._traffic = 0
        # As on a thread of its own.
        with torch.inference_mode(False), torch._C._DisableTorchDispatch(), torch._C._EnableTorchFunction():
            self._run(job)
        start, self._time, self._traffic = self._time, self.ram.finish(self._time, self._traffic), None
        timeline.worked(job.name, start, self._time)
        job.result = job.result, self._time
        return True

    def catch_up(self):
        """Until now, the lane did not know what the training thread would wait for."""
        while self.ram.is_finite and self._advance(now()):
            pass

    def wait_for(self, job):
        self.catch_up()
        self._wanted = job
        while job.work is not None:
            assert self._advance(math.inf)
        job.result, end = job.result
        job.is_done = True
        _ops.advance_host(end)

    def spend(self, traffic):
        if self._traffic is not None:
            self._traffic += traffic
        elif self.ram.is_finite:
            self.catch_up()
            start = now()
            end = _ops.advance_host(self.ram.finish(start, traffic))
            self._time += (end - start) * (self._time > start)

    def close(self):
        while self._advance(math.inf):
            pass


@contextlib.contextmanager
def virtual_host(ram_bytes_per_second=math.inf, link_bytes_per_second=0.0):
    """For the engines that are made inside. With no limit on RAM, the host's work takes no time."""
    ram = Ram(ram_bytes_per_second, link_bytes_per_second)

    def timed_run(self, tasks, traffic=0):
        self.lane.spend(traffic)
        return _run(self, tasks, traffic)

    _ops.take_copy_log(ram.is_finite)
    with (
        mock.patch.object(VirtualLane, "ram", ram),
        mock.patch.object(workers, "Lane", VirtualLane),
        mock.patch.object(workers.Workers, "run", timed_run),
        mock.patch.object(timeline, "now", now),
    ):
        try:
            yield
        finally:
            _ops.take_copy_log(False)
