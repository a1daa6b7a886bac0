"""GRPO: the model samples a group of replies to each prompt, and moves toward the better ones of the group.

The reward is a toy, the share of a reply's characters that are digits. While the model generates, as many of its
weights stay on the device as fit. They leave again for the forward with gradients.
"""

import torch
from finetune_smollm2 import MODEL, FineTune
from short_run import fit

GROUP, PROMPT, REPLY = 8, 16, 16


class GRPO(FineTune):
    def __init__(self, name=MODEL, steps=20):
        super().__init__(name, steps, lr=2e-5)

    def rewards(self, replies):
        texts = self.tokenizer.batch_decode(replies)
        return torch.tensor([sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts], device=self.device)

    def training_step(self, rows, batch_idx):
        prompts = rows[:, :PROMPT].repeat_interleave(GROUP, dim=0)
        sampling = dict(do_sample=True, top_k=0, min_new_tokens=REPLY, max_new_tokens=REPLY, pad_token_id=0)
        tokens = self.model.generate(prompts, attention_mask=torch.ones_like(prompts), **sampling)
        rewards = self.rewards(tokens[:, PROMPT:]).view(-1, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        scores = self.model(tokens, use_cache=False).logits[:, PROMPT - 1 : -1].float().log_softmax(-1)
        chosen = scores.gather(-1, tokens[:, PROMPT:, None]).squeeze(-1)
        self.log("reward", rewards.mean(), prog_bar=True)
        return -(chosen * advantages.view(-1, 1)).mean()


if __name__ == "__main__":
    trainer = fit(GRPO, __doc__)
