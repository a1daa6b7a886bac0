"""`megatrain finetune` with its defaults: SmolLM2-135M takes 150 steps on Python's reference manual, on the CPU.

Each row's last figure is the held-out loss of the folder that the command wrote, by plain Transformers in fp32.
"""

import argparse
import contextlib
import csv
import tempfile
from datetime import datetime
from pathlib import Path

import torch
import transformers

from examples.finetune_smollm2 import manual
from lightning_megatrain.cli.finetune.corpus import Layout, Rows, Tokens
from lightning_megatrain.cli.finetune.encoding import Encoder, Rules
from lightning_megatrain.cli.finetune.records import Data
from lightning_megatrain.cli.main import main as megatrain

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROWS = {"exact": [], "8bit": ["--preset", "8bit"], "lean": ["--preset", "lean"], "lora": ["--lora"]}
ROWS |= {f"matmul-{name}": ["--matmul", name] for name in ("fp8", "int8")}
LEAST_SHARE = {"8bit": 0.9, "lean": 0.9, "matmul-fp8": 0.95, "matmul-int8": 0.95}


def train(row, folder):
    if not (folder / row / "config.json").exists():
        flags = ["--model", MODEL, "--data", folder / "manual.txt", "--output", folder / row, "--steps", 150]
        flags += ["--accelerator", "cpu", "--validate-every", 25, *ROWS[row]]
        assert megatrain(["finetune", *map(str, flags)]) == 0
    with (folder / row / "metrics.csv").open() as file:
        return [(int(r["step"]), float(r["validation_loss"])) for r in csv.DictReader(file) if r["validation_loss"]]


def held_out_loss(name, folder):
    encoder = Encoder(transformers.AutoTokenizer.from_pretrained(MODEL), Rules(datetime.now()))
    tokens = Tokens((each for record in Data([str(folder / "manual.txt")]) for each in encoder.encode(record)), folder)
    rows = Rows(tokens, 0.05, Layout(256, True), encoder.end, 0, folder)
    inputs, labels, _ = torch.from_numpy(rows.read(rows.held_out))
    with torch.no_grad():
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(inputs, labels=labels).loss


def plot(curves, path):
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "recipe"})
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for row, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), "--" if row == "exact" else "-", marker=".", label=row)
    axes.set(xlabel="step", ylabel="held-out loss, nats per token", title="SmolLM2-135M with finetune's defaults")
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--folder", type=Path, help="to keep the runs in. Those that it has are not repeated.")
    parser.add_argument("--plot", help="an SVG file to write")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = arguments.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=True)
        if not (folder / "manual.txt").exists():
            (folder / "manual.txt").write_text("\n\n".join(manual().values()), "utf-8")
        curves = {row: train(row, folder) for row in arguments.rows}
        written = {row: held_out_loss(folder / row, folder).item() for row in arguments.rows}
    missed = []
    for row, curve in curves.items():
        start, line = curve[0][1], f"{row}: {' '.join(f'{loss:.4f}' for _, loss in curve)}, written {written[row]:.4f}"
        if "exact" in curves:
            share = (start - written[row]) / (start - curves["exact"][-1][1])
            line += f", {share:.0%} of exact's gain"
            missed += [row] * (share < LEAST_SHARE.get(row, 0))
        print(line)
    if arguments.plot:
        plot(curves, arguments.plot)
    assert not missed, missed


if __name__ == "__main__":
    main()
