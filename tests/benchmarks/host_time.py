"""Host time per Llama block, on the simulated device, with blocks so small that their arithmetic takes none."""

import argparse
import logging
import time

import harness
import lightning as L
import torch
from architectures import ModelTask, llama, text

DEPTHS, STEPS = (4, 20), 25


class Stopwatch(L.Callback):
    def __init__(self):
        self.times = {"forward": [], "backward": [], "update": []}

    def lap(self, name=None):
        now = time.perf_counter()
        if name:
            self.times[name].append(now - self.last)
        self.last = now

    def on_train_batch_start(self, *_):
        self.lap()

    def on_before_backward(self, *_):
        self.lap("forward")

    def on_after_backward(self, *_):
        self.lap("backward")

    def on_train_batch_end(self, *_):
        self.lap("update")


def per_block(streamed, **settings):
    """Milliseconds that each added block costs, in the fastest step."""
    runs = []
    for depth in DEPTHS:
        module, watch = ModelTask(llama(num_hidden_layers=depth, attention_dropout=0.0), text(STEPS, 2)), Stopwatch()
        harness.make_trainer(streamed, settings=settings, precision="bf16-mixed", callbacks=[watch]).fit(module)
        runs.append({name: min(times) for name, times in watch.times.items()})
    return {name: 1e3 * (runs[1][name] - runs[0][name]) / (DEPTHS[1] - DEPTHS[0]) for name in runs[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="sim", choices=["sim", "cuda"])
    harness.use_device(parser.parse_args().device)
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    results = {"plain Lightning": per_block(False)}
    results |= {mode: per_block(True, activations=mode) for mode in ("recompute", "offload", "keep")}
    results["auto, with memory to spare"] = per_block(True, **harness.AUTO)
    for name, times in results.items():
        print(f"{name}: " + ", ".join(f"{phase} {time:.2f} ms" for phase, time in times.items()))
