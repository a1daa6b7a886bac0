"""Direct preference optimization. A frozen copy of the model is the reference, and streams like the model itself.

The preferred text is a passage of Python's manual. The rejected one is the same passage with its second half shuffled.
"""

import copy

import torch
import torch.nn.functional as F
from finetune_smollm2 import MODEL, FineTune
from short_run import fit


def log_likelihoods(model, tokens):
    """The logits are only used token by token, so they never exist whole."""
    scores = model(tokens, use_cache=False).logits[:, :-1].float().log_softmax(-1)
    return scores.gather(-1, tokens[:, 1:, None]).sum((1, 2))


class DPO(FineTune):
    def __init__(self, name=MODEL, steps=20):
        super().__init__(name, steps, lr=1e-5)
        self.reference = copy.deepcopy(self.model).requires_grad_(False).eval()

    def training_step(self, preferred, batch_idx):
        prompt, reply = preferred.chunk(2, dim=1)
        rejected = torch.cat([prompt, reply[:, torch.randperm(reply.shape[1])]], dim=1)
        tokens = torch.cat([preferred, rejected])
        with torch.no_grad():
            reference = log_likelihoods(self.reference, tokens)
        better, worse = (log_likelihoods(self.model, tokens) - reference).chunk(2)
        loss = -F.logsigmoid(0.1 * (better - worse)).mean()
        self.log("loss", loss, prog_bar=True)
        return loss


if __name__ == "__main__":
    trainer = fit(DPO, __doc__)
