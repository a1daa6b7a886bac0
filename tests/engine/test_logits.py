"""Large vocabularies: logits that never exist whole, and embeddings that send only their rows."""

import harness
import pytest
import torch
import torch.nn.functional as F
from architectures import ModelTask, llama, text
from harness import EXACT, Task, assert_same, both_ways, cap_device, sgd, stack, train
from logit_losses import LOSSES
from torch import nn

from lightning_megatrain.rows import runs

VOCABULARY, WIDTH, BATCH, LENGTH = 1056, 32, 4, 40
RECOMPUTE = dict(activations="recompute")
# Each chunk's 16-bit gradient of the head is rounded before the sum, where one product rounds once, after it.
CHUNKED_16_BITS = dict(rtol=2**-7, atol=2e-4)


class Gpt(nn.Module):
    def __init__(self, tied=False, bias=False, **embedding):
        super().__init__()
        self.embed, self.layers = nn.Embedding(VOCABULARY, WIDTH, **embedding), stack(width=WIDTH, depth=2)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=bias)
        if tied:
            self.embed.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


class Predicts(Task):
    def __init__(self, use, optimizer=sgd, **options):
        super().__init__(Gpt(**options), list(torch.randint(VOCABULARY, (3, BATCH, LENGTH))), optimizer)
        self.use = use

    def loss(self, batch):
        return self.use(self, self.net(batch), batch)


def flat(task, z, y, **options):
    return F.cross_entropy(z.view(-1, z.size(-1)), y.view(-1), **options)


def weighted(task, z, y):
    scale = torch.linspace(0.5, 2, VOCABULARY, device=z.device)
    return nn.CrossEntropyLoss(scale, label_smoothing=0.1, ignore_index=int(y[0, 0]))(z.flatten(0, 1), y.flatten())


def penalised(task, z, y):
    value = flat(task, z, y)
    (gradient,) = torch.autograd.grad(value, task.net.layers[0].up.weight, create_graph=True)
    return value + gradient.square().sum()


def twice(task, z, y):
    value = flat(task, z, y)
    task.note(torch.autograd.grad(value, task.net.head.weight, retain_graph=True)[0])
    return value


def accuracy(task, z, y):
    value = flat(task, z, y)
    task.note((z.argmax(-1) == y).float().mean())
    return value


def read_without_grad(task, z, y):
    with torch.no_grad():
        task.note(z.max())
        task.note(z.isfinite().all())
    return flat(task, z, y)


def entropy(task, z, y):
    shares = z.softmax(-1)
    return flat(task, z, y) + 0.1 * (shares * z.log_softmax(-1)).sum(-1).mean()


def top(task, z, y):
    values, places = z.topk(5)
    task.note(places)
    return -(values.log_softmax(-1) * values.detach().softmax(-1)).sum(-1).mean() + flat(task, z, y)


def operand_written_later(task, z, y):
    shift = torch.linspace(0, 1, VOCABULARY, device=z.device)
    z = z + shift
    shift.data.zero_()
    return flat(task, z, y)


def cooled_in_place(task, z, y):
    z /= 0.7
    return flat(task, z.masked_fill_(torch.arange(VOCABULARY, device=z.device) == VOCABULARY - 1, -30.0), y)


def by_indices(task, z, y):
    scores = z.flatten(0, 1).log_softmax(1)
    return -scores[torch.arange(y.numel(), device=y.device), y.flatten() - VOCABULARY].mean()


def no_row_is_picked(task, z, y):
    return F.cross_entropy(z[y < 0], y[y < 0], reduction="sum")


def splits_of_one(task, z, y):
    pairs = zip(z.flatten(0, 1).split(53), y.flatten().split(53), strict=True)
    return sum(F.cross_entropy(*pair, reduction="sum") for pair in pairs) / 100


CHUNKED = {
    "view": flat,
    "sum": lambda task, z, y: flat(task, z, y, reduction="sum") / 100,
    "shifted": lambda task, z, y: flat(task, z.float()[..., :-1, :].contiguous(), y[:, 1:].contiguous()),
    "transposed": lambda task, z, y: F.cross_entropy(z.transpose(1, 2), y),
    "permuted": lambda task, z, y: F.cross_entropy(z[:, 2:].permute(0, 2, 1).to(torch.float32), y[:, 2:]),
    "masked": lambda task, z, y: F.cross_entropy(z[y % 3 > 0], y[y % 3 > 0]),
    "per token": lambda task, z, y: (F.cross_entropy(z.mT, y, reduction="none") * (y % 4)).mean(),
    "soft cap": lambda task, z, y: flat(task, torch.tanh(z / 3.0) * 3.0, y),
    "padded vocabulary": lambda task, z, y: F.cross_entropy(z[..., :1000].reshape(-1, 1000), y.view(-1) % 1000),
    "weighted": weighted,
    "two backwards": twice,
    "accuracy": accuracy,
    "read without grad": read_without_grad,
    "entropy": entropy,
    "topk": top,
    "z loss": lambda task, z, y: flat(task, z, y) + z.logsumexp(-1).square().mean() * 1e-2,
    "soft targets": lambda task, z, y: F.cross_entropy(z.flatten(0, 1), F.one_hot(y.flatten(), VOCABULARY).float()),
    "a weight added": lambda task, z, y: flat(task, z + task.net.head.weight[:, 0], y),
    "an operand written later": operand_written_later,
    "cooled in place": cooled_in_place,
    "by indices": by_indices,
    "no row is picked": no_row_is_picked,
    "splits of one": splits_of_one,
    "mean square": lambda task, z, y: z.square().mean() + F.mse_loss(z, z.detach().roll(1, -1)),
    "against itself shifted": lambda task, z, y: F.kl_div(
        z[:, 1:].log_softmax(-1), z[:, :-1].log_softmax(-1), reduction="sum", log_target=True
    ),
    "a factor for each sequence": lambda task, z, y: flat(task, z * (y[:, :1, None] % 3 + 1), y),
}


def written(task, z, y):
    view, copy = z[:, 1:], z.double()
    z[..., 0] = -5.0
    return F.cross_entropy(view.mT, y[:, 1:]) + F.cross_entropy(copy.mT, y).float()


def weight_written_first(task, z, y):
    task.note(z.shape)
    with torch.no_grad():
        z = z.detach()
        task.net.head.weight.mul_(0.5)
    task.note(z[0, 0].clone())
    return flat(task, task.net(y), y)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def hooked(task, z, y):
    z.register_hook(lambda gradient: task.note(gradient.sum(0)))
    return flat(task, z, y)


def hooked_after_the_loss(task, z, y):
    value = CHUNKED["shifted"](task, z, y)
    z.argmax(-1)
    z.register_hook(lambda gradient: (task.note(gradient.sum(0)), gradient * 3)[1])
    return value


def retained_after_the_loss(task, z, y):
    z = z.mT
    value = F.cross_entropy(z, y)
    z.retain_grad()
    task.on_after_backward = lambda: task.note(z.grad)
    return value


def differentiated_after_two_whole_uses(task, z, y):
    table = task.net.embed.weight
    value = (z.softmax(-1) @ table).square().mean() + (z @ table).square().mean() / 100
    task.note(torch.autograd.grad(value, z, retain_graph=True)[0])
    return value


def with_a_row_of_infinities(task, z, y):
    return (z + torch.arange(LENGTH, device=z.device).log()[:, None]).logsumexp((1, 2)).mean()


def reshaped_in_place(task, z, y):
    value = flat(task, z, y)
    z.unsqueeze_(0)
    return value + flat(task, z[0, :, 1:].contiguous(), y[:, 1:].contiguous())


WHOLE = {
    "reshaped in place": reshaped_in_place,
    "differentiated after two whole uses": differentiated_after_two_whole_uses,
    "a row of infinities": with_a_row_of_infinities,
    "gradient penalty": penalised,
    "another axis": lambda task, z, y: F.cross_entropy(z, y[:, :1].expand(-1, VOCABULARY) % LENGTH),
    "split classes": lambda task, z, y: F.cross_entropy(z.view(-1, VOCABULARY // 2), y.repeat(1, 2).view(-1) % 500),
    "over the tokens": lambda task, z, y: z.softmax(1)[..., :9].square().sum(),
    "a product": lambda task, z, y: (z.softmax(-1) @ task.net.embed.weight).square().mean(),
    "sampled": lambda task, z, y: flat(task, z, torch.multinomial(z.flatten(0, 1).softmax(-1), 1)),
    "custom function": lambda task, z, y: flat(task, Doubled.apply(z), y),
    "checkpointed": lambda task, z, y: torch.utils.checkpoint.checkpoint(flat, task, z, y, use_reentrant=False),
    "vmap": lambda task, z, y: torch.func.vmap(lambda row: row.square().mean())(z).sum(),
    "to the host": lambda task, z, y: flat(task, z.cpu(), y.cpu()),
    "written": written,
    "weight written first": weight_written_first,
    "hooked": hooked,
    "hooked after the loss": hooked_after_the_loss,
    "retained after the loss": retained_after_the_loss,
}


@pytest.fixture
def counts(monkeypatch):
    counts = dict(chunked=0, whole=0)

    def count(owner, name, key):
        inner = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (counts.update({key: counts[key] + 1}), inner(*a, **k))[1])

    count(runs, "fill", "chunked")
    count(runs, "at_once", "whole")
    return counts


@pytest.mark.parametrize("name", CHUNKED)
def test_the_loss_is_taken_in_chunks(name, counts, where):
    both_ways(lambda: Predicts(CHUNKED[name], bias=True), where, RECOMPUTE)
    assert counts["chunked"] and not counts["whole"]


class Recipe(Task):
    def __init__(self, loss):
        sizes = dict(vocab_size=VOCABULARY, num_hidden_layers=2, attention_dropout=0.0)
        super().__init__(llama(**sizes), list(torch.randint(VOCABULARY, (2, BATCH, LENGTH))), sgd)
        self.recipe, self.frozen = loss, llama(**sizes).requires_grad_(False).eval()

    def loss(self, batch):
        return self.recipe(self.net, self.frozen, batch)


@pytest.mark.streaming
@pytest.mark.parametrize("name", LOSSES)
def test_a_common_loss_never_has_whole_logits(name, counts):
    both_ways(lambda: Recipe(LOSSES[name]))
    assert counts["chunked"] and not counts["whole"]


@pytest.mark.streaming
@pytest.mark.thorough
@pytest.mark.parametrize("name", LOSSES)
def test_a_common_loss_in_16_bits_is_as_near_to_fp32_as_plain_lightning_is(name, counts):
    """DPO's gradient is a difference of large sums, so single elements show each rounding of a chunk."""
    build = lambda: Recipe(LOSSES[name])  # noqa: E731
    wide, plain, ours = train(build, False), *(train(build, each, precision="bf16-mixed") for each in (False, True))
    assert harness.distance(ours, wide, build) < 1.1 * harness.distance(plain, wide, build)
    assert harness.distance(ours, plain, build) < 2**-6
    if not name.startswith("dpo"):
        assert_same(ours.record, plain.record, CHUNKED_16_BITS)
    assert counts["chunked"] and not counts["whole"]


@pytest.mark.streaming
@pytest.mark.parametrize("name", ["entropy", "shifted", "weighted", "accuracy"])
def test_validation_under_inference_mode_is_in_chunks_too(name, counts):
    class Validates(harness.Validated, Predicts):
        pass

    both_ways(lambda: Validates(CHUNKED[name]), run=lambda trainer, task: trainer.validate(task, verbose=False))
    assert counts["chunked"] and not counts["whole"]


@pytest.mark.streaming
@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_gets_the_right_tensor(name, counts):
    both_ways(lambda: Predicts(WHOLE[name]))
    assert counts["whole"]


@pytest.mark.streaming
@pytest.mark.parametrize("use", ["view", "z loss"])
def test_a_chunked_loss_can_be_differentiated_by_its_logits(use):
    def saliency(task, z, y):
        value = CHUNKED[use](task, z, y)
        task.note(torch.autograd.grad(value, z, retain_graph=True, allow_unused=True)[0])
        return value

    both_ways(lambda: Predicts(saliency))
    both_ways(lambda: Predicts(lambda task, z, y: saliency(task, z.requires_grad_(), y)))


@pytest.mark.streaming
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("tied", [False, True])
def test_mixed_precision(precision, tied, counts):
    options = dict(precision=precision, accumulate_grad_batches=2, gradient_clip_val=0.5)
    both_ways(lambda: Predicts(CHUNKED["shifted"], tied=tied), tolerance=CHUNKED_16_BITS, **options)
    assert counts == dict(chunked=3, whole=0)


@pytest.mark.streaming
def test_logits_that_outlive_the_run_are_those_of_their_step():
    def keeps(task, z, y):
        task.kept = [*getattr(task, "kept", []), z.detach()]
        return flat(task, z, y)

    both_ways(lambda: Predicts(keeps), run=lambda trainer, task: (trainer.fit(task), [z.cpu() for z in task.kept])[1])


@pytest.mark.simulated
def test_a_32k_vocabulary_trains_on_less_than_half_of_its_logits():
    def build():
        model = llama(vocab_size=32_000, hidden_size=16, num_hidden_layers=2, tie_word_embeddings=False)
        return ModelTask(model, text(2, 4, 128, 32_000), sgd)

    plain = train(build, False)
    cap_device(0.45 * 4 * 128 * 32_000 * 4)
    ours = train(build, True, settings=harness.AUTO)
    assert_same(ours.record, plain.record)


def squares(task, z, y):
    return task.net.layers(task.net.embed(y.flip(0) // 2)).square().mean() + z.float().square().mean()


@pytest.mark.streaming
@pytest.mark.parametrize(
    "embedding", [{}, {"padding_idx": 5}, {"padding_idx": -1}, {"scale_grad_by_freq": True}, {"max_norm": 1.0}], ids=str
)
def test_looking_up_rows_is_exact(embedding):
    def build():
        task = Predicts(lambda task, z, y: z.mean((0, 1)).square().mean(), **embedding)
        task.batches[0][0, :3] = torch.tensor([5, 5, VOCABULARY - 1])
        return task

    both_ways(build, tolerance=EXACT, precision="bf16-mixed", accumulate_grad_batches=2)


@pytest.mark.streaming
def test_two_lookups_and_a_hook_on_the_table():
    def build():
        task = Predicts(squares, optimizer=harness.adamw)
        task.on_train_batch_end = lambda *_: (
            task.net.embed.weight.register_hook(task.note) if task.global_step == 2 else 0
        )
        return task

    both_ways(build)


@pytest.mark.simulated
@pytest.mark.parametrize("settings", [{}, dict(weights="int8")], ids=str)
def test_only_the_used_rows_cross_the_link(settings):
    from engine.test_traffic import LastStep

    class Looks(Task):
        def loss(self, batch):
            return self.net(batch).square().mean()

    net, last = nn.Sequential(nn.Embedding(20_000, 32), stack(width=32)), LastStep()
    task = Looks(net, list(torch.randint(20_000, (3, 64))))
    harness.make_trainer(True, settings=settings, callbacks=[last]).fit(task)
    assert max(last.counters.upload_bytes, last.counters.download_bytes) < 20_000 * 32 / 3
