"""Fine-tunes every weight of SmolLM2-135M on Python's own reference manual.

The module is ordinary Lightning. All that megatrain needs is the import and ``strategy="megatrain"``.
"""

import argparse
from pydoc_data.topics import topics

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightning_megatrain  # noqa: F401

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = 'The "with" statement'


def manual():
    """Whole topics are held out, and a paragraph that two topics share is used once."""
    seen, parts = set(), {"train": [], "held out": []}
    for number, topic in enumerate(sorted(topics)):
        paragraphs = [paragraph for paragraph in topics[topic].split("\n\n") if paragraph not in seen]
        seen.update(paragraphs)
        parts["held out" if number % 10 == 5 else "train"] += paragraphs
    return {part: "\n\n".join(paragraphs) for part, paragraphs in parts.items()}


class FineTune(L.LightningModule):
    def __init__(self, name=MODEL, steps=20, batch_size=2, length=128, lr=1e-4):
        super().__init__()
        self.save_hyperparameters()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False).train()
        self.rows = {part: self.pack(text) for part, text in manual().items()}

    def pack(self, text):
        tokens = torch.tensor(self.tokenizer(text, verbose=False).input_ids)
        return tokens.unfold(0, self.hparams.length, self.hparams.length)

    def train_dataloader(self):
        order = torch.Generator().manual_seed(0)
        return DataLoader(self.rows["train"], self.hparams.batch_size, shuffle=True, generator=order)

    def val_dataloader(self):
        rows = self.rows["held out"]
        return DataLoader(rows[:: max(len(rows) // 12, 1)][:12], self.hparams.batch_size)

    def training_step(self, tokens, batch_idx):
        loss = self.model(tokens, labels=tokens).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens, batch_idx):
        self.log("held_out_loss", self.model(tokens, labels=tokens).loss)

    def predict_step(self, prompt, batch_idx):
        inputs = self.tokenizer(prompt, return_tensors="pt").to(self.device)
        tokens = self.model.generate(**inputs, max_new_tokens=40, pad_token_id=self.tokenizer.eos_token_id)
        return self.tokenizer.decode(tokens[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, self.hparams.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def report(when, trainer, module):
    loss = trainer.validate(module, verbose=False)[0]["held_out_loss"]
    (sample,) = trainer.predict(module, DataLoader([PROMPT], batch_size=None))
    print(f"\n{when}: held-out loss {loss:.3f}\n{sample}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or folder")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    mixed = "bf16-mixed" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    module = FineTune(arguments.model, arguments.steps)
    trainer = L.Trainer(
        strategy="megatrain",
        accelerator="cuda" if on_gpu else "cpu",
        devices=1,
        precision=mixed if on_gpu else "32-true",  # Many CPUs have no 16-bit arithmetic.
        gradient_clip_val=1.0,
        max_epochs=1,
        limit_train_batches=arguments.steps,
        check_val_every_n_epoch=2,  # The report below validates.
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    report("Before", trainer, module)
    trainer.fit(module)
    report("After", trainer, module)


if __name__ == "__main__":
    L.pytorch.disable_possible_user_warnings()
    main()
