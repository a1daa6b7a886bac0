"""The command line and the Trainer of the DPO, distillation and GRPO examples."""

import argparse

import lightning as L
from finetune_smollm2 import MODEL

import lightning_megatrain  # noqa: F401


def fit(kind, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--strategy", default="megatrain", help="`auto` is plain Lightning")
    arguments = parser.parse_args()
    L.seed_everything(0)
    limits = dict(max_steps=arguments.steps, limit_val_batches=0, gradient_clip_val=1.0)
    trainer = L.Trainer(strategy=arguments.strategy, devices=1, logger=False, enable_checkpointing=False, **limits)
    trainer.fit(kind(arguments.model, arguments.steps))
    return trainer
