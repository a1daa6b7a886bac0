"""Running out of memory names its cause."""

import harness
import pytest
import torch
import torch.nn.functional as F
from architectures import ModelTask, llama, text
from harness import AUTO, Task, make_trainer, stack

from lightning_megatrain.estimates.budgets import Budgets

pytestmark = pytest.mark.simulated


class Samples(ModelTask):
    def loss(self, batch):
        logits = self.net(batch["input_ids"]).logits.flatten(0, 1)
        return F.cross_entropy(logits, torch.multinomial(logits.softmax(-1), 1)[:, 0])


class Hoards(Task):
    def on_train_batch_start(self, *_):
        self.notes.append(torch.empty(2**18, device=self.device))


class Spreads(Task):
    def loss(self, batch):
        return self(batch).repeat(1, 2**12).sin().mean()


CAUSES = {
    "the logits .* `multinomial` needed all 8.0 MiB": lambda: Samples(llama(vocab_size=8192), text(1, 4, 64)),
    "attention .* in net.model.layers.0 .* square of scores": lambda: ModelTask(
        llama(attn_implementation="eager"), text(1, 1, 512)
    ),
    r"a block's activations .* in net.0 \(Layer\)": lambda: Task(stack(), [torch.randn(2**14, 16)]),
    "your own tensors .* were in use before the step": lambda: Hoards(batches=[torch.randn(2048, 16)] * 4),
    "your own tensors ran out of memory, in `repeat`": Spreads,
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_note_names_the_cause(cause):
    harness.cap_device(4 * 2**20)
    with pytest.raises(torch.OutOfMemoryError, match=f"megatrain: {cause}") as caught:
        make_trainer(True, settings=AUTO | dict(chunk_blocks="never")).fit(CAUSES[cause]())
    assert len(caught.value.__notes__) == 1


@pytest.mark.parametrize("settings", [{}, AUTO], ids=["recompute", "auto"])
def test_a_batch_whose_inputs_the_ram_cannot_hold_is_refused_before_they_are_stashed(settings, monkeypatch):
    monkeypatch.setattr(Budgets, "_available_bytes", lambda _: 2**21)
    harness.cap_device(2**22)
    task = Task(stack(depth=40), [torch.randn(16, 16), torch.randn(4096, 16)])
    with pytest.raises(MemoryError, match=r"inputs of 39 Layer blocks take 9.8 MiB .* \[4096, 16\]"):
        make_trainer(True, settings=settings).fit(task)
    assert len(task.notes) == 1


def test_offloading_stops_before_the_system_would(monkeypatch):
    monkeypatch.setattr("lightning_megatrain.engine.stash.available_host_bytes", lambda: 1000)
    with pytest.raises(MemoryError, match="The RAM has no room"):
        make_trainer(True, settings=dict(activations="offload")).fit(Task())
