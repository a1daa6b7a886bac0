"""Runs a test's body on several ranks, over loopback. The processes serve one test after another, until one fails."""

import atexit
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import shutil
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import harness
import pytest
import torch
import torch.distributed as dist

LOOPBACK = dict(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", MASTER_ADDR="127.0.0.1")
_PATIENCE = 180
_crews = {}


def _serve(pipe, rank, machines, devices, kind, folder):
    os.environ.update(LOOPBACK, LOCAL_RANK=str(rank % devices), NODE_RANK=str(rank // devices))
    torch.set_num_threads(1)
    harness.use_device(kind, rank * (kind == "cuda"))
    harness.quieten()
    harness.WORLD.update(devices=devices, num_nodes=machines)
    backend = {"cpu": "gloo", "sim": "simccl", "cuda": "nccl"}[kind]
    store, timeout = dist.FileStore(os.path.join(folder, "store"), machines * devices), timedelta(seconds=_PATIENCE)
    dist.init_process_group(backend, store=store, rank=rank, world_size=machines * devices, timeout=timeout)
    while True:
        module, name, arguments = pipe.recv()
        try:
            harness.reset_device()
            result = inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
            harness.synchronize()
            pipe.send((None, result))
        except BaseException as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames[1:-1] if "site-packages" not in frame.filename] + frames[-1:]
            lines = [f"{Path(frame.filename).name}:{frame.lineno}: {frame.line}\n" for frame in ours]
            pipe.send(("".join(["\n", *lines, *traceback.format_exception_only(error)]), None))


class Crew:
    def __init__(self, machines, devices, kind):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["crew_preload"])
        os.environ.update(harness.child_environment(), CREW_DEVICE=harness.device().type)
        self._folder, self.pipes, self.processes = tempfile.mkdtemp(prefix="crew-"), [], []
        for rank in range(machines * devices):
            ours, theirs = context.Pipe()
            self.processes.append(
                context.Process(target=_serve, args=(theirs, rank, machines, devices, kind, self._folder))
            )
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)
        atexit.register(self.close)

    def outcomes(self, function, arguments, grace=3, patience=_PATIENCE):
        """Each rank's traceback or result. After a failure, the others get ``grace`` seconds."""
        module = ".".join(Path(inspect.getfile(function)).relative_to(harness.ROOT / "tests").with_suffix("").parts)
        for pipe in self.pipes:
            pipe.send((module, function.__name__, arguments))
        found, deadline = {}, time.monotonic() + patience
        while waiting := [pipe for pipe in self.pipes if pipe not in found]:
            if not (ready := multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))):
                break
            for pipe in ready:
                try:
                    found[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    found[pipe] = "died", None
                if found[pipe][0] is not None:
                    deadline = min(deadline, time.monotonic() + grace)
        return [found.get(pipe, ("hung", None)) for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        shutil.rmtree(self._folder, ignore_errors=True)


def kind_of(where, ranks):
    kind = harness.device(where).type
    if kind == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"it needs {ranks} GPUs")
    return kind


def run(function, world=(1, 2), /, **arguments):
    """``world`` is the number of machines, and that of the ranks on each. Returns each rank's result."""
    key = *world, kind_of(arguments.get("where", "cpu"), world[0] * world[1])
    if key[2] == "cuda" and world[0] > 1:
        pytest.skip("machines that are pretended would use the same GPUs")
    crew = _crews.pop(key, None) or Crew(*key)
    outcomes = crew.outcomes(function, arguments)
    if failures := {failure: rank for rank, (failure, _) in enumerate(outcomes) if failure}:
        crew.close()
        pytest.fail("\n".join(f"Rank {rank}: {failure}" for failure, rank in failures.items()), pytrace=False)
    _crews[key] = crew
    return [result for _, result in outcomes]


def on_ranks(test):
    """The test runs on each rank. Its arguments are pickled, and ``world`` is (1, 2) unless it takes that too."""

    @functools.wraps(test)
    def everywhere(**arguments):
        bound = inspect.signature(test).bind(**arguments)
        bound.apply_defaults()
        run(test, bound.arguments.get("world", (1, 2)), **bound.arguments)

    return everywhere
