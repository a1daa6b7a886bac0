"""Validation loss under each setting, on the simulated device in bf16-mixed with clipping.

A byte-level Llama trains from scratch on Python's reference manual. The rows named "fp32" are plain Lightning.
"""

import argparse
import json
import logging
import multiprocessing
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness
import lightning as L
import torch
from architectures import llama
from torch.utils.data import DataLoader

from examples.finetune_smollm2 import manual
from lightning_megatrain import MuonAdam

# The settings, the number of micro-batches, the row to compare with, and the most that it may lose.
ROWS = {
    "fp32 AdamW": (None, 1, None, None),
    "8bit": (dict(preset="8bit"), 1, "fp32 AdamW", 0.02),
    "8bit, fold": (dict(preset="8bit", gradients="fold"), 1, "fp32 AdamW", None),
    "8bit, fold, 4 micro-batches": (dict(preset="8bit", gradients="fold"), 4, "fp32 AdamW", None),
    "exact, link int8": (dict(link="int8"), 1, "fp32 AdamW", None),
    "exact, link int4": (dict(link="int4"), 1, "fp32 AdamW", None),
    "exact": ({}, 1, "fp32 AdamW", None),
    "exact, matmul fp8": (dict(matmul="fp8"), 1, "exact", 0.01),
    "exact, matmul int8": (dict(matmul="int8"), 1, "exact", 0.01),
    "fp32 Muon": (None, 1, None, None),
    "muon": (dict(preset="muon"), 1, "fp32 Muon", None),
    "muon, link int8": (dict(preset="muon", link="int8"), 1, "fp32 Muon", None),
    "muon, link int4": (dict(preset="muon", link="int4"), 1, "fp32 Muon", None),
    "lean": (dict(preset="lean"), 1, "fp32 Muon", 0.03),
    "lean, 4 micro-batches": (dict(preset="lean"), 4, "fp32 Muon", 0.05),
    "lean, link int4": (dict(preset="lean", link="int4"), 1, "fp32 Muon", None),
    "lean, matmul fp8": (dict(preset="lean", matmul="fp8"), 1, "lean", 0.01),
    "lean, matmul int8": (dict(preset="lean", matmul="int8"), 1, "lean", 0.01),
    "lean, weights int8": (dict(preset="lean", weights="int8"), 1, "fp32 Muon", None),
}
PLOTTED = ["fp32 AdamW", "8bit", "fp32 Muon", "lean", "lean, 4 micro-batches", "lean, weights int8"]
DEFAULTS = dict(steps=300, lr=3e-3, seeds=3)
BATCH, LENGTH = 16, 64


class Scratch(L.LightningModule):
    def __init__(self, steps, lr, seed, micro_batches, kind):
        super().__init__()
        self.steps, self.lr, self.kind = steps, lr, kind
        torch.manual_seed(seed)
        sizes = dict(vocab_size=256, hidden_size=128, intermediate_size=352, num_hidden_layers=4, num_key_value_heads=4)
        self.model = llama(
            **sizes, attention_dropout=0.0, tie_word_embeddings=False, use_cache=False, attn_implementation="eager"
        )
        train, held_out = (torch.tensor(list(text.encode())) for text in manual().values())
        rows = train.unfold(0, LENGTH, 1)
        self.batches = rows[torch.randint(len(rows), (steps * BATCH,))].split(BATCH // micro_batches)
        self.held_out = held_out.unfold(0, LENGTH, LENGTH)[::2][:256].split(32)

    def train_dataloader(self):
        return DataLoader(self.batches, batch_size=None)

    def val_dataloader(self):
        return DataLoader(self.held_out, batch_size=None)

    def training_step(self, tokens, batch_idx):
        return self.model(tokens, labels=tokens).loss

    def validation_step(self, tokens, batch_idx):
        self.log("held_out_loss", self.model(tokens, labels=tokens).loss)

    def configure_optimizers(self):
        optimizer = self.kind(self.parameters(), lr=self.lr, betas=(0.9, 0.95), weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / 20, 1 - 0.9 * i / self.steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Curve(L.Callback):
    def __init__(self):
        self.points = []

    def on_validation_end(self, trainer, module):
        self.points.append((trainer.global_step, trainer.callback_metrics["held_out_loss"].item()))


def measure(row, seed, steps, lr):
    harness.use_device("sim")
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    settings, micro_batches, _, _ = ROWS[row]
    kind = MuonAdam if row == "fp32 Muon" else torch.optim.AdamW
    module, curve = Scratch(steps, lr, seed, micro_batches, kind), Curve()
    trainer = harness.make_trainer(
        settings is not None,
        settings=settings and settings | dict(activations="keep"),  # Recompute would change no bit.
        precision="bf16-mixed",
        gradient_clip_val=1.0,
        accumulate_grad_batches=micro_batches,
        max_steps=steps,
        val_check_interval=steps * micro_batches // 6,
        num_sanity_val_steps=0,
        callbacks=[curve],
    )
    trainer.fit(module)
    return curve.points


def plot(curves, path):
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "quality"})
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for row in PLOTTED:
        steps, losses = torch.tensor(curves[row]).mean(0).T
        axes.plot(steps, losses, "--" if row.startswith("fp32") else "-", marker=".", label=row)
    axes.set(xlabel="step", ylabel="validation loss, nats per byte", title="From scratch, mean of the seeds")
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    for name, kind in (("steps", int), ("lr", float), ("seeds", int)):
        parser.add_argument(f"--{name}", type=kind)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--results", type=Path, help="a JSON file of curves. Runs that it has are not repeated.")
    parser.add_argument("--plot", help="an SVG file to write")
    arguments = parser.parse_args()
    steps, lr, seeds = (vars(arguments)[name] or default for name, default in DEFAULTS.items())
    curves = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}

    def mean(row, count=None):
        return statistics.mean(curve[-1][1] for curve in curves[row][:count])

    missed = []
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = {
            row: [pool.submit(measure, row, seed, steps, lr) for seed in range(done, seeds)]
            for row in arguments.rows
            for done in [len(curves.setdefault(row, []))]
        }
        for row in arguments.rows:
            curves[row] += [run.result() for run in runs[row]]
            if arguments.results:
                arguments.results.write_text(json.dumps(curves))
            _, _, baseline, limit = ROWS[row]
            line = f"{row}: {mean(row):.4f} ({', '.join(f'{curve[-1][1]:.4f}' for curve in curves[row])})"
            if shared := min(len(curves.get(baseline, ())), len(curves[row])):
                worse = mean(row, shared) / mean(baseline, shared) - 1
                line += f", {worse:+.1%} on {baseline}"
                missed += [row] * (limit is not None and worse > limit)
            if row.startswith("lean") and limit:
                pairs = zip(curves[row], curves.get("fp32 AdamW", ()), strict=False)
                missed += [f"{row} is behind AdamW"] * any(ours[-1][1] >= adam[-1][1] for ours, adam in pairs)
            print(line, flush=True)
    if arguments.plot:
        plot(curves, arguments.plot)
    assert not missed, missed


if __name__ == "__main__":
    main()
