"""Common losses on a language model's logits. Each takes a model, a frozen twin of it, and tokens."""

import torch
import torch.nn.functional as F


def gathered(logits, x):
    return logits[:, :-1].float().log_softmax(-1).gather(-1, x[:, 1:, None]).squeeze(-1)


def by_cross_entropy(logits, x):
    losses = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), x[:, 1:].flatten(), reduction="none")
    return -losses.view(len(x), -1)


def by_sequence(logits, x):
    pairs = zip(logits[:, :-1], x[:, 1:], strict=True)
    return torch.stack([F.log_softmax(row, -1).gather(-1, target[:, None]).squeeze(-1) for row, target in pairs])


def by_log_sum(logits, x):
    logits = logits[:, :-1].float()
    return logits.gather(-1, x[:, 1:, None]).squeeze(-1) - logits.logsumexp(-1)


def weighted(scores):
    return lambda model, _, x: -(scores(model(x).logits, x) * torch.rand_like(x[:, 1:].float())).mean()


def dpo(scores):
    def loss(model, frozen, x):
        with torch.no_grad():
            reference = scores(frozen(x).logits, x).sum(-1)
        chosen, rejected = (scores(model(x).logits, x).sum(-1) - reference).chunk(2)
        return F.softplus(-0.1 * (chosen - rejected)).mean()

    return loss


def accuracy(model, _, x):
    output = model(x, labels=x)
    return output.loss + (output.logits[:, :-1].argmax(-1) == x[:, 1:]).float().mean()


def distil(model, frozen, x):
    with torch.no_grad():
        teacher = frozen(x).logits
    return F.kl_div(F.log_softmax(model(x).logits / 2, -1), F.softmax(teacher / 2, -1), reduction="batchmean")


def distil_ce(model, frozen, x):
    with torch.no_grad():
        teacher = frozen(x).logits.flatten(0, 1).softmax(-1)
    return F.cross_entropy(model(x).logits.flatten(0, 1), teacher)


def z_loss(model, _, x):
    output = model(x, labels=x)
    return output.loss + 1e-4 * output.logits.logsumexp(-1).square().mean()


def in_splits(model, _, x):
    logits, targets = model(x).logits[:, :-1].flatten(0, 1), x[:, 1:].reshape(-1)
    pairs = zip(logits.split(128), targets.split(128), strict=True)
    return torch.cat([F.cross_entropy(*pair, reduction="none") for pair in pairs]).mean()


def nll(model, _, x):
    return F.nll_loss(model(x).logits[:, :-1].log_softmax(-1).flatten(0, 1), x[:, 1:].flatten())


LOSSES = dict(
    sft=lambda model, _, x: model(x, labels=x).loss,
    accuracy=accuracy,
    weighted_gather=weighted(gathered),
    weighted_ce=weighted(by_cross_entropy),
    dpo_gather=dpo(gathered),
    dpo_trl=dpo(by_sequence),
    dpo_lse=dpo(by_log_sum),
    dpo_ce=dpo(by_cross_entropy),
    distil=distil,
    distil_ce=distil_ce,
    z_loss=z_loss,
    litgpt=in_splits,
    nll=nll,
)
