"""LoRA with PEFT. The frozen base stays on the host, and gets no gradient and no optimizer state."""

import argparse

import lightning as L
from finetune_smollm2 import MODEL, FineTune
from peft import LoraConfig, get_peft_model

import lightning_megatrain  # noqa: F401


class LoRA(FineTune):
    def __init__(self, name=MODEL, steps=20):
        super().__init__(name, steps, lr=1e-3)
        self.model = get_peft_model(self.model, LoraConfig(r=8, target_modules="all-linear"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="adapter", help="the folder to save the adapter in")
    arguments = parser.parse_args()

    module = LoRA(arguments.model, arguments.steps)
    trainer = L.Trainer(
        strategy="megatrain", devices=1, max_steps=arguments.steps, logger=False, enable_checkpointing=False
    )
    trainer.fit(module)
    module.model.save_pretrained(arguments.output)
