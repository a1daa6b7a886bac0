"""How many tokens a step fit one cap, where activations are the problem: a 50M Llama on the simulated device."""

import argparse
import logging

import harness
import torch
from architectures import ModelTask, llama, text

LENGTH, VOCABULARY = 1024, 32_000
SIZES = dict(
    hidden_size=448, intermediate_size=1216, num_hidden_layers=16, num_attention_heads=7, num_key_value_heads=7
)


def peak(streamed, sequences, cap):
    """In bytes, over two steps. None if they do not fit."""
    torch.manual_seed(0)
    model = llama(**SIZES, vocab_size=VOCABULARY, attention_dropout=0.0, max_position_embeddings=LENGTH)
    module = ModelTask(model, text(2, sequences, LENGTH, VOCABULARY, padded=False))
    trainer = harness.make_trainer(streamed, settings=harness.AUTO, precision="bf16-mixed")
    harness.cap_device(cap)
    try:
        used = harness.peak_of(lambda: trainer.fit(module))
    except torch.OutOfMemoryError:
        used = None
    size = f"{sum(p.numel() for p in module.parameters()) / 1e6:.0f}M parameters, {sequences * LENGTH:,} tokens"
    outcome = "out of memory" if used is None else f"{used / 2**20:,.0f} MiB, losses {[*map(float, module.notes)]}"
    print(f"{'megatrain' if streamed else 'plain'}, {size}: {outcome}", flush=True)
    return used


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=float, default=2, help="GiB")
    parser.add_argument("--times", type=int, default=5, help="megatrain gets this many times what plain cannot fit")
    arguments = parser.parse_args()
    harness.use_device("sim")
    logging.disable(logging.INFO)
    cap, sequences = arguments.cap * 2**30, 1
    while peak(False, sequences, cap):
        sequences += 1
    assert sequences > 1, "plain Lightning fits nothing under this cap"
    assert peak(True, arguments.times * sequences, cap)
