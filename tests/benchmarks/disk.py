"""A model whose state is three times ``host_memory``: its RSS, and its speed beside a run in RAM. Needs Linux."""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import torch
from architectures import ModelTask, text
from benchmarks.checkpoints import build, write_weights

from lightning_megatrain import load_weights
from lightning_megatrain.memory.system import peak_resident_bytes, resident_bytes, return_freed_memory

SIZE, STEPS, BYTES_PER_PARAMETER = "100M", 5, 14
CONSTANT = 2**28


def train(size, folder, tokens, budget):
    module, ends = ModelTask(build(size), text(STEPS, 1, tokens)), []
    load_weights(module, folder / "weights")
    module.on_train_batch_end = lambda *_: ends.append(time.perf_counter())
    # The simulated device's memory is in the RSS too.
    module.on_train_end = lambda: ends.append(peak_resident_bytes() - torch.accelerator.max_memory_allocated())
    settings = dict(host_memory=budget, disk=folder) if budget else {}
    torch.manual_seed(0)
    harness.make_trainer(True, settings=settings, precision="bf16-mixed").fit(module)
    peak = ends.pop()
    return statistics.median(b - a for a, b in itertools.pairwise(ends[1:])), peak, [*map(float, module.notes)]


def job(folder, tokens, budget):
    harness.use_device("sim")
    with tempfile.TemporaryDirectory() as small:  # Loads the libraries and the kernels.
        write_weights("1M", Path(small))
        train("1M", Path(small), 4, None)
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    baseline = resident_bytes()
    torch.manual_seed(0)
    seconds, peak, losses = train(SIZE, Path(folder), tokens, budget)
    return seconds, peak - baseline, losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(json.dumps(job(*json.loads(arguments.job))))
        sys.exit()
    state, runs = BYTES_PER_PARAMETER * sum(p.numel() for p in build(SIZE).parameters()), []
    environment = harness.child_environment() | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    with tempfile.TemporaryDirectory() as folder:
        write_weights(SIZE, Path(folder))
        for budget in (None, state // 3):
            command = [sys.executable, __file__, "--job", json.dumps([folder, arguments.tokens, budget])]
            output = subprocess.run(command, env=environment, **harness.CAPTURE)
            assert output.returncode == 0, output.stderr
            runs.append(json.loads(output.stdout.splitlines()[-1]))
            seconds, peak, _ = runs[-1]
            print(f"budget {(budget or 0) / 2**20:,.0f} MiB: RSS {peak / 2**20:,.0f} MiB, {seconds:.2f} s a step")
    assert runs[0][2] == runs[1][2] and runs[1][1] <= state // 3 + CONSTANT
