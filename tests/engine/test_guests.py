"""Weights that stay on the device while a model generates or validates."""

import itertools

import harness
import pytest
import torch
from architectures import ModelTask, llama, text
from harness import AUTO, EXACT, assert_same, both_ways, sgd, train

pytestmark = pytest.mark.streaming

VOCABULARY, NEW = 4096, 4
SIZES = dict(vocab_size=VOCABULARY, hidden_size=64, intermediate_size=256, num_hidden_layers=12, attention_dropout=0.0)


class Generates(ModelTask):
    """Notes the bytes uploaded for each token, and the device's memory at the start of the forward with gradients."""

    def __init__(self, optimizer=sgd, **sizes):
        super().__init__(llama(**SIZES | sizes, tie_word_embeddings=False), text(3, 2, 8, 128, False), optimizer)
        self.uploads, self.left = [], []
        self.net.model.layers[1].register_forward_pre_hook(self.note_memory)

    def note_memory(self, *_):
        if torch.is_grad_enabled() and harness.device().type != "cpu":
            self.left.append(torch.accelerator.memory_allocated())

    def generate(self, prompt):
        def mark(_, scores):
            if harness.device().type == "sim":
                import simdevice

                marks.append(simdevice.counters().upload_bytes)
            return scores

        marks = []
        options = dict(max_new_tokens=NEW, do_sample=True, eos_token_id=None, logits_processor=[mark])
        tokens = self.net.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        self.uploads.append([after - before for before, after in itertools.pairwise(marks)])
        self.note(tokens)
        return tokens

    def loss(self, batch):
        tokens = self.generate(batch["input_ids"])
        return self.net(tokens, labels=tokens).loss

    def predict_step(self, batch, batch_idx):
        return self.generate(batch["input_ids"])


def fit_and_predict(trainer, task):
    trainer.fit(task)
    return trainer.predict(task, task.train_dataloader())


def streamed_bytes(task, each=4):
    return each * sum(p.numel() for name, p in task.named_parameters() if "embed" not in name)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_nothing_goes_up_for_a_token_if_all_fits(precision):
    task = both_ways(lambda: Generates(num_hidden_layers=3), settings=AUTO, run=fit_and_predict, precision=precision)
    # The first generation of a run finds out that it is one.
    later = [size for index, sizes in enumerate(task.module.uploads) for size in sizes[index % 3 == 0 :]]
    assert not any(later) and (later or harness.device().type != "sim")


@pytest.mark.simulated
@pytest.mark.parametrize(
    "settings, each",
    [({}, 4), pytest.param(dict(weights="int8"), 1.04, marks=pytest.mark.thorough)],
    ids=["native", "packed"],
)
def test_only_what_does_not_fit_goes_up_and_the_room_comes_back(settings, each):
    def build():
        return Generates(harness.adamw, vocab_size=128, num_hidden_layers=int(36 / each))

    total = streamed_bytes(build(), each)
    budget = 1_600_000
    lean = train(build, True, settings=settings, limit_train_batches=2)
    ours = train(build, True, settings=AUTO | settings | dict(device_memory=budget), limit_train_batches=2)
    assert_same(ours.record, lean.record, EXACT)
    assert min(lean.module.uploads[-1]) > 0.8 * total
    assert total - budget < max(ours.module.uploads[-1]) < total - 0.3 * budget
    assert ours.module.left[0] < 1.1 * lean.module.left[0]


def test_packed_guests_change_no_bit():
    settings = dict(weights="int8")
    lean, ours = (
        train(lambda: Generates(harness.adamw, num_hidden_layers=2), True, settings=settings | more)
        for more in ({}, AUTO)
    )
    assert_same(ours.record, lean.record, EXACT)
    assert not any(ours.module.uploads[-1])


@pytest.mark.simulated
def test_guests_make_room_for_the_users_tensors_and_follow_writes():
    class Greedy(Generates):
        def generate(self, prompt):
            tokens = super().generate(prompt)
            self.note(torch.ones(600_000, device=self.device).sum())
            self.net.model.layers[0].mlp.up_proj.weight.data.mul_(3)
            self.net.model.embed_tokens.weight.data.mul_(-1)
            return super().generate(tokens[:, -8:])

    plain = train(lambda: Greedy(num_hidden_layers=4), False, limit_train_batches=2)
    harness.cap_device(4_000_000)
    ours = train(lambda: Greedy(num_hidden_layers=4), True, settings=AUTO, limit_train_batches=2)
    assert_same(ours.record, plain.record)


@pytest.mark.simulated
def test_a_validation_loop_uploads_its_weights_once_or_twice():
    import simdevice

    class Validates(harness.Validated, ModelTask):
        def val_dataloader(self):
            return self.train_dataloader()

        def on_validation_batch_end(self, *_):
            self.uploaded = [*getattr(self, "uploaded", []), simdevice.counters().upload_bytes]

    task = both_ways(lambda: Validates(llama(), text(4), sgd), settings=AUTO, num_sanity_val_steps=0).module
    assert task.uploaded[3] - task.uploaded[1] < 0.05 * streamed_bytes(task)


@pytest.mark.simulated
def test_guests_leave_one_by_one_as_a_cache_grows():
    class Caches(harness.Task):
        def loss(self, batch):
            import simdevice

            self.uploads = []
            with torch.no_grad():
                for _ in range(8):
                    before = simdevice.counters().upload_bytes
                    self.note(self(batch[:1]))
                    self.uploads.append(simdevice.counters().upload_bytes - before)
            cache.clear()
            return super().loss(batch)

    def grow(layer, inputs):
        if not torch.is_grad_enabled():
            cache.append(inputs[0].new_empty(total // 128, dtype=torch.uint8))

    def build():
        module = Caches(harness.stack(depth=16, width=64), [torch.randn(2, 64)], sgd)
        for layer in module.net:
            layer.register_forward_pre_hook(grow)
        return module

    cache = []
    total = streamed_bytes(build())
    uploads = both_ways(build, settings=AUTO | dict(device_memory=int(1.6 * total))).module.uploads[2:]
    assert uploads == sorted(uploads) and uploads[0] == 0 and len(set(uploads)) > 2 and uploads[-1] < 0.8 * total
