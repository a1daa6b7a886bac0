"""Real cards and real model shapes, shrunk so that the simulator's virtual seconds are those of the full size.

Dividing the widths, the vocabulary, the sequence length and the tokens by ``scale`` divides every size in bytes by its
square, and every count of FLOPs by its cube. The card's memory and rates are divided alike, and so are the package's
few absolute sizes. Depth stays as it is.
"""

import contextlib
import dataclasses
import math
from dataclasses import dataclass
from unittest import mock

import harness
import lightning as L
import torch
from architectures import ModelTask

from lightning_megatrain.memory import timeline
from lightning_megatrain.planning.cost import Hardware, step_seconds

GIB = 2**30


@dataclass(frozen=True)
class Card:
    memory: float
    flops: float
    memory_bandwidth: float
    link: float = 25e9
    ram: float = 50e9
    launch_seconds: float = 25e-6
    """Python's and the driver's time for each kernel or copy."""


CARDS = {
    "3080": Card(10 * GIB, 59.5e12, 760e9),
    "3090": Card(24 * GIB, 71e12, 936e9),
    "4090": Card(24 * GIB, 165e12, 1008e9),
    "H100": Card(24 * GIB, 795e12, 3350e9, link=55e9, ram=200e9),  # Capped, in a server.
}


def products_only(card):
    """As the ceiling assumes: only matrix products and attention take time on the device."""
    return dataclasses.replace(card, memory_bandwidth=1e20)


def without_host(card):
    return dataclasses.replace(card, ram=math.inf, launch_seconds=0.0)


@dataclass(frozen=True)
class Shape:
    width: int
    inner: int
    depth: int
    vocabulary: int
    queries_per_key: int

    @property
    def parameters(self):
        layer = self.width**2 * (2 + 2 / self.queries_per_key) + 3 * self.width * self.inner
        return self.depth * layer + 2 * self.vocabulary * self.width


SHAPES = {
    "7B": Shape(4096, 11008, 32, 32000, 1),
    "8B": Shape(4096, 14336, 32, 128256, 4),
    "14B": Shape(5120, 13824, 48, 152064, 5),
}
LENGTH = 2048
SPARE_RAM = 16 * GIB

_SIZES = {  # With the power of the scale that divides each.
    "rows.logits._FEWEST_CLASSES": 1,
    "rows.logits._FEWEST_ROWS": 1,
    "rows.fused_loss._LARGEST_CHUNK": 2,
    "rows.runs.CHUNK_BYTES": 2,
    "memory.link._LARGEST_RING": 2,
    "memory.store._DEVICE_PIECE": 2,
    "kernels.newton_schulz._NARROWEST_PANEL": 1,
}


class _Quiet(ModelTask):
    def note(self, value):
        """Reading the loss would make the host wait for the device."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss, batch_size=1)
        return loss


def _task(shape, scale, tokens, batches):
    import transformers

    heads = shape.queries_per_key if shape.queries_per_key > 1 else 4
    config = transformers.LlamaConfig(
        hidden_size=shape.width // scale,
        intermediate_size=shape.inner // scale,
        num_hidden_layers=shape.depth,
        vocab_size=shape.vocabulary // scale,
        num_attention_heads=heads,
        num_key_value_heads=heads // shape.queries_per_key,
        tie_word_embeddings=False,
    )
    length = min(LENGTH, tokens)
    ids = torch.randint(
        config.vocab_size, (batches, round(tokens / length), round(tokens / round(tokens / length) / scale))
    )
    return _Quiet(transformers.LlamaForCausalLM(config), [dict(input_ids=each, labels=each) for each in ids])


@dataclass
class Result:
    tokens: int
    seconds: float
    predicted_seconds: float
    ceiling_seconds: float
    counters: object
    workload: object
    placement: object
    trace: dict | None

    @property
    def tokens_per_second(self):
        return self.tokens / self.seconds

    @property
    def share_of_ceiling(self):
        return self.ceiling_seconds / self.seconds


class _LastStep(L.Callback):
    """From the end of one step's compute to the end of the next. It makes nothing wait."""

    def __init__(self, hardware, traces):
        self.hardware, self.traces, self.marks, self.trace = hardware, traces, [], None

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        import simdevice

        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        event = torch.accelerator.current_stream().record_event()
        self.marks.append((torch.ops.simdevice.event_seconds(event.event_id), simdevice.counters()))
        if self.traces and trainer.global_step == trainer.max_steps - 2:
            self.timeline = timeline.Timeline(harness.device())
        if trainer.global_step == trainer.max_steps:
            run = trainer.strategy._runtime
            self.workload, self.placement = run.governor.workload(), run.governor.placement()
            self.predicted = step_seconds(self.workload, self.placement, self.hardware)
            if self.traces:
                run.updater.finish()
                self.trace = self.timeline.close()


def simulate(card, shape, tokens, *, micro_batches=1, scale=32, steps=4, traces=False, settings=None, **options):
    """Train ``shape`` in bf16-mixed, and time its last step."""
    import simdevice
    from simdevice.host_time import virtual_host

    torch.manual_seed(0)
    module = _task(shape, scale, tokens // micro_batches, steps * micro_batches)
    hardware = Hardware(card.flops / scale**3, card.link / scale**2, card.ram / scale**2, card.launch_seconds)
    simdevice.configure(
        memory_bytes=harness.allocated() + int(card.memory / scale**2),
        link_bytes_per_second=hardware.link,
        memory_bytes_per_second=card.memory_bandwidth / scale**2,
        flops_per_second=hardware.flops,
        launch_seconds=card.launch_seconds,
    )
    last, settings = _LastStep(hardware, traces), harness.AUTO | (settings or {})
    # RAM for the state, and for some activations. This machine's own would hold them all.
    state = {"lean": 3.5}.get(settings.get("preset"), 14.5 + 4 * (micro_batches > 1)) * shape.parameters
    settings.setdefault("host_memory", int((state + SPARE_RAM) / scale**2))
    options |= dict(precision="bf16-mixed", accumulate_grad_batches=micro_batches, max_steps=steps, callbacks=[last])
    with contextlib.ExitStack() as stack:
        for name, power in _SIZES.items():
            patch = mock.patch(f"lightning_megatrain.{name}")
            size = getattr(patch.getter(), patch.attribute) // scale**power
            stack.enter_context(mock.patch(f"lightning_megatrain.{name}", size))
        stack.enter_context(virtual_host(hardware.ram, hardware.link))
        harness.make_trainer(True, settings=settings, **options).fit(module)
    (start, before), (end, after) = last.marks[-2:]
    counters = simdevice.Counters(*(b - a for a, b in zip(*map(dataclasses.astuple, (before, after)), strict=True)))
    tokens = module.batches[0]["input_ids"].numel() * scale * micro_batches
    ceiling = 8 * shape.parameters * tokens / card.flops
    return Result(tokens, end - start, last.predicted, ceiling, counters, last.workload, last.placement, last.trace)
