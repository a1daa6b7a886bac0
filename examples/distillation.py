"""Distillation: a student with half of the layers learns the whole model's distribution over the next token."""

import copy

import torch
import torch.nn.functional as F
from finetune_smollm2 import MODEL, FineTune
from short_run import fit

TEMPERATURE = 2.0


class Distillation(FineTune):
    def __init__(self, name=MODEL, steps=20):
        super().__init__(name, steps, batch_size=8)
        self.teacher = copy.deepcopy(self.model).requires_grad_(False).eval()
        self.model.model.layers = self.model.model.layers[::2]

    def training_step(self, tokens, batch_idx):
        with torch.no_grad():
            wanted = (self.teacher(tokens, use_cache=False).logits / TEMPERATURE).softmax(-1)
        given = (self.model(tokens, use_cache=False).logits / TEMPERATURE).log_softmax(-1)
        loss = F.kl_div(given, wanted, reduction="sum") / tokens.numel()  # In chunks, through both models' heads.
        self.log("loss", loss, prog_bar=True)
        return loss


if __name__ == "__main__":
    trainer = fit(Distillation, __doc__)
