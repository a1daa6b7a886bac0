"""Bound weights, reused programs and bare layers save the host's time, and change no bit."""

import contextlib
import gc
import sys
import weakref
from unittest import mock

import harness
import pytest
import torch
from architectures import ModelTask, gpt2, llama, mixtral, text
from harness import AUTO, EXACT, LEANEST, Layer, Task, assert_same, both_ways, cap_device, peak_of, sgd, stack, train
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lightning_megatrain.engine import block, tape
from lightning_megatrain.engine.bare import BareRun, is_library_code
from lightning_megatrain.proxy.routing import Router

pytestmark = pytest.mark.streaming

MIXED = dict(precision="bf16-mixed")


@contextlib.contextmanager
def results_of(owner, name):
    results, method = [], getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args: (results.append(method(*args)), results[-1])[1]):
        yield results


def decoder(task=ModelTask, optimizer=None, **options):
    return task(llama(**options), text(6), optimizer)


MODELS = {
    "llama": decoder,
    "mixtral": lambda: ModelTask(mixtral(), text(5)),
    "gpt2": lambda: ModelTask(gpt2(), text(5)),
}


@pytest.mark.parametrize(
    ("model", "settings"),
    [("llama", AUTO), ("llama", LEANEST), ("llama", dict(preset="lean")), ("mixtral", AUTO), ("gpt2", LEANEST)],
)
def test_bound_and_unbound_give_the_same_bits(model, settings):
    with results_of(Router, "_on_bound") as calls:
        bound = train(MODELS[model], True, settings=settings, **MIXED)
    assert sum(each is not NotImplemented for each in calls) > 20
    with results_of(Router, "_on_bound") as calls, mock.patch.object(block, "_LARGEST_BINDING", 0):
        assert_same(bound.record, train(MODELS[model], True, settings=settings, **MIXED).record, EXACT)
    assert not calls


# Programs


def test_layers_of_one_kind_share_one_program_for_each_shape():
    def build():
        return Task(stack(depth=6), [torch.randn(rows, 16) for rows in (24, 24, 8, 24, 8, 24)], sgd)

    with results_of(tape.Program, "__init__") as programs:
        both_ways(build, tolerance=EXACT)
    assert len(programs) <= 2 * 2  # The first layer's input needs no gradient, so it saves less.


@pytest.mark.parametrize("values", [(0.5, 0.25), (0.0, -0.0), (2, 2.0), (1, True)])
def test_a_program_is_not_reused_for_another_scalar(values):
    class Scales(Layer):
        def forward(self, x):
            odd = torch.full_like(x, self.value).copysign(x.new_ones(()) * self.value) + (x > 0) * self.value
            return super().forward(x * torch.full((), self.value, device=x.device).mul(odd).signbit().add(odd))

    class Alternates(Task):
        def on_train_batch_start(self, batch, index):
            for position, layer in enumerate(self.net):
                layer.value = values[(index + position) % 2]

    both_ways(lambda: Alternates(stack(Scales), optimizer=sgd), tolerance=EXACT)


@pytest.mark.parametrize("kind", ["returns its input", "grows its output"])
def test_an_op_whose_output_is_no_new_tensor_is_replayed(kind, caplog):
    class Odd(Layer):
        def forward(self, x):
            if kind == "returns its input":
                return super().forward(x * torch.ops.shortcuts.same(self.factor))
            return super().forward(x + torch.sigmoid(x.detach(), out=x.new_empty(0)))

    def build():
        for layer in (net := stack(Odd)):
            layer.register_buffer("factor", torch.rand(16))
        return Task(net, optimizer=sgd)

    with torch.library._scoped_library("shortcuts", "FRAGMENT") as library:
        library.define("same(Tensor x) -> Tensor")
        library.impl("same", lambda x: x, "CompositeExplicitAutograd")
        both_ways(build, tolerance=EXACT)
    assert "cannot be recomputed" not in caplog.text


@pytest.mark.parametrize("settings", [LEANEST, AUTO])
def test_a_layer_that_keeps_a_part_of_its_graph_is_freed_after_the_run(settings):
    class Balances(Layer):
        def forward(self, x):
            self.extra = (y := super().forward(x)).square().mean()
            return y

    parameters = list(
        map(weakref.ref, train(lambda: Task(stack(Balances)), True, settings=settings).module.parameters())
    )
    gc.collect()
    assert not any(reference() is not None for reference in parameters)


# Bare layers


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_with_room_to_spare_library_layers_run_bare(precision):
    with results_of(BareRun, "__init__") as runs:
        both_ways(lambda: decoder(optimizer=sgd), settings=AUTO, precision=precision)
    assert len(runs) >= 3 * 3


def test_any_code_of_the_users_keeps_a_layer_watched():
    def changed(change):
        layer = llama().model.layers[0]
        assert is_library_code(layer)
        change(layer)
        return is_library_code(layer)

    assert not changed(lambda layer: layer.mlp.up_proj.register_forward_hook(print))
    assert not changed(lambda layer: layer.mlp.register_forward_pre_hook(print))
    assert not changed(lambda layer: setattr(layer.mlp, "forward", lambda x: x))
    assert not changed(lambda layer: setattr(layer, "mlp", Layer()))
    assert is_library_code(nn.TransformerEncoderLayer(8, 2, activation="gelu"))
    assert not is_library_code(nn.TransformerEncoderLayer(8, 2, activation=lambda x: x))


def squares():
    net = nn.Sequential(*(checkpoint_wrapper(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))) for _ in range(3)))
    return Task(net, [torch.randn(16, 16) for _ in range(6)], sgd)


def checkpointed_mlps():
    task = decoder(optimizer=sgd)
    for layer in task.net.model.layers:
        layer.mlp = checkpoint_wrapper(layer.mlp)
    return task


def checkpointed_layers():
    (task := decoder(optimizer=sgd)).net.gradient_checkpointing_enable()
    return task


@pytest.mark.parametrize("build", [squares, checkpointed_mlps, checkpointed_layers])
def test_a_checkpoint_inside_a_bare_layer_sees_all_that_is_saved_and_ends_such_runs(build):
    with results_of(BareRun, "__init__") as runs:
        both_ways(build, settings=AUTO)
    assert len(runs) == 1 or (build is checkpointed_layers and not runs)  # Older Transformers checkpoint outside.


@pytest.mark.parametrize("way", ["hook", "forward"])
def test_code_that_comes_later_sees_its_write_through_an_alias_arrive(way):
    class Changes(ModelTask):
        def on_train_batch_start(self, batch, index):
            mlp = self.net.model.layers[1].mlp
            if index == 4:
                alias = torch.from_dlpack(torch.utils.dlpack.to_dlpack(mlp.up_proj.weight.detach()))
                if way == "hook":
                    mlp.register_forward_pre_hook(lambda *_: (alias.mul_(0.5), None)[1])
                else:
                    mlp.forward = lambda x: (alias.mul_(0.5), type(mlp).forward(mlp, x))[1]

    both_ways(lambda: decoder(Changes, sgd), settings=AUTO, **MIXED)


def test_a_registered_attention_function_sees_its_write_through_an_alias_arrive():
    def attend(module, *args, **kwargs):
        torch.from_dlpack(torch.utils.dlpack.to_dlpack(module.o_proj.weight.detach())).mul_(0.5)
        return sdpa_attention_forward(module, *args, **kwargs)

    AttentionInterface.register("writes", attend)
    both_ways(lambda: decoder(optimizer=sgd, attn_implementation="writes"), settings=AUTO, **MIXED)


@pytest.mark.parametrize("name", ["input_layernorm.weight", "mlp.down_proj.weight"])
def test_a_write_between_a_bare_forward_and_its_backward_acts_as_under_plain_lightning(name):
    class Writes(ModelTask):
        def on_before_backward(self, loss):
            self.net.model.layers[1].get_parameter(name).data.mul_(0.9)

    with results_of(BareRun, "__init__") as runs:
        both_ways(lambda: decoder(Writes, sgd), settings=AUTO, **MIXED)
    assert runs


@pytest.mark.simulated
@pytest.mark.parametrize("when", [pytest.param("forward", marks=pytest.mark.thorough), "backward"])
def test_what_bare_layers_hold_gives_way(when):
    class Spikes(ModelTask):
        def loss(self, batch):
            if self.global_step == 4 and when == "backward":
                self.net.model.layers[-2].mlp.up_proj.weight.register_hook(spike)
            loss = super().loss(batch)
            if self.global_step == 4 and when == "forward":
                spike(None)
            return loss

    def spike(_):
        torch.empty(size, dtype=torch.uint8, device=harness.device())

    def build():
        return Spikes(llama(num_hidden_layers=8), text(6, 4, 64))

    size = 0
    lean = peak_of(lambda: train(build, True, **MIXED))
    expected, size = train(build, True, **MIXED), 13 * lean
    cap_device(15 * lean)
    with results_of(BareRun, "hooked") as frames:
        assert_same(train(build, True, settings=AUTO, **MIXED).record, expected.record, EXACT)
    assert len(frames) >= 4


# What it costs


def calls_in_a_step(depth, settings):
    """Of the package's own functions, on the training thread."""
    calls, package = [], str(harness.ROOT / "lightning_megatrain")

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            calls.append(None)

    def switch(trainer, *_):
        sys.setprofile(count if trainer.global_step == 4 else None)

    def run(trainer, task):
        trainer.callbacks.append(LambdaCallback(on_train_batch_start=switch))
        trainer.fit(task)

    train(lambda: decoder(num_hidden_layers=depth, attention_dropout=0.0), True, settings=settings, run=run, **MIXED)
    return len(calls)


@pytest.mark.threads
@pytest.mark.simulated
@pytest.mark.parametrize(("settings", "most"), [(AUTO, 1700), (LEANEST, 4100)])
def test_one_more_layer_takes_few_python_calls(settings, most):
    assert (calls_in_a_step(8, settings) - calls_in_a_step(4, settings)) / 4 <= most


def test_a_profile_names_each_phase():
    def build():
        return Task(stack(width=64), [torch.randn(24, 64)] * 4)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(build, True)
        train(build, True, settings=dict(activations="offload"), gradient_clip_val=1.0)
    phases = {event.name.removeprefix("megatrain: ") for event in profile.events() if "megatrain: " in event.name}
    assert phases == {"forward", "upload", "offload", "backward", "replay", "early update", "clip", "update"}
