"""Host memory, device memory and threads over a long run, with varying batches, validation and checkpoints."""

import argparse
import gc
import logging
import random
import tempfile
import warnings

import harness
import lightning as L
import psutil
import torch
from architectures import ModelTask, llama, text
from lightning.pytorch.callbacks import ModelCheckpoint

EPOCH = 100


class Quiet(harness.Validated, ModelTask):
    def note(self, value):
        """Notes would pile up."""


class Meter(L.Callback):
    def __init__(self):
        self.rows = []

    def on_train_epoch_end(self, *_):
        process = psutil.Process()
        self.rows.append(
            {
                "RSS, MiB": process.memory_info().rss / 2**20,
                "device, KiB": harness.allocated() / 2**10,
                "threads": process.num_threads(),
                "Python objects": len(gc.get_objects()),
            }
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--preset", default="exact")
    arguments = parser.parse_args()
    harness.use_device("sim")
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    rng, meter = random.Random(0), Meter()
    batches = [text(1, 4, rng.randrange(16, 48), 1024)[0] for _ in range(EPOCH)]
    module = Quiet(llama(vocab_size=1024, hidden_size=64, num_hidden_layers=2), batches)
    harness.cap_device(2.5 * 2**20)
    with tempfile.TemporaryDirectory() as folder:
        settings = dict(preset=arguments.preset, disk=folder, host_memory="1MiB", **harness.AUTO)
        options = dict(callbacks=[meter, ModelCheckpoint(folder)], enable_checkpointing=True, max_steps=arguments.steps)
        harness.make_trainer(True, settings=settings, precision="bf16-mixed", **options).fit(module)
    early, late = meter.rows[len(meter.rows) // 4 - 1], meter.rows[-1]
    for name in early:
        print(f"{name}: {early[name]:,.1f} after a quarter of the steps, {late[name]:,.1f} at the end")
    assert all(late[name] <= 1.005 * early[name] for name in early)
