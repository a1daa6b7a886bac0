"""``matmul``. The oracle is plain Lightning on layers that round their own operands, in plain torch."""

import contextlib
import functools
import math
from unittest import mock

import harness
import pytest
import torch
import torch.nn.functional as F
import transformers as T
from architectures import DECODER, ModelTask, llama, text
from engine.test_compile import graphs  # noqa: F401
from harness import AUTO, EXACT, Task, Validated, assert_same, distance, make_trainer, sgd, train
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_megatrain.engine import governor
from lightning_megatrain.kernels import quantizing
from lightning_megatrain.matmul import calls
from lightning_megatrain.matmul.quantized import Form
from lightning_megatrain.proxy import quantizer

MIXED = dict(precision="bf16-mixed")
WIDE = dict(hidden_size=128, intermediate_size=160, num_key_value_heads=4, num_hidden_layers=2)


@pytest.fixture(params=["fp8", "int8"])
def matmul(request):
    if quantizing.refusal(quantizing.BY_NAME[request.param], harness.device()) and not harness.is_dry():
        assert harness.device().type == "cuda"
        pytest.skip("The card lacks this format.")
    return request.param


one_format = pytest.mark.parametrize("matmul", [pytest.param("fp8", marks=pytest.mark.thorough), "int8"], indirect=True)
other_format = pytest.mark.parametrize(
    "matmul", ["fp8", pytest.param("int8", marks=pytest.mark.thorough)], indirect=True
)


def rounded(values, matmul):
    """One value that rounds the other way changes many more, so the oracle takes the same fp32 steps."""
    scales = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) * (1 / (127 if matmul == "int8" else 448))
    scaled = values * scales.reciprocal()
    return scaled.round() if matmul == "int8" else scaled.to(torch.float8_e4m3fn).float(), scales


def side(values, matmul):
    return math.gcd(values.shape[-1], 128) if matmul == "int8" else 1


def turned(values, matmul):
    """By Sylvester's matrix, whose square is its side."""
    hadamard = torch.ones(1, 1, device=values.device)
    while len(hadamard) < side(values, matmul):
        hadamard = torch.cat([torch.cat([hadamard, hadamard], 1), torch.cat([hadamard, -hadamard], 1)])
    return (values.reshape(-1, len(hadamard)) @ hadamard).view(values.shape)


def times(left, right, matmul):
    sums = left @ right
    return sums.bfloat16().float() if matmul == "fp8" else sums


class Rounds(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, matmul):
        (codes, scales), (given, rows) = (rounded(turned(each, matmul), matmul) for each in (weight, x))
        ctx.save_for_backward(x, codes, scales := scales / side(x, matmul))
        ctx.matmul = matmul
        return times(given, codes.T, matmul) * rows * scales.T

    @staticmethod
    def backward(ctx, gradient):
        (x, codes, scales), matmul = ctx.saved_tensors, ctx.matmul
        scaled, rows = rounded(gradient * scales.T, matmul)
        (left, outputs), (right, inputs) = rounded(gradient.T, matmul), rounded(x.T, matmul)
        return (
            turned(times(scaled, codes, matmul) * rows, matmul),
            times(left, right.T, matmul) * outputs * inputs.T,
            None,
        )


USES = {
    "linear": lambda x, w, b: F.linear(x, w, bias=b),
    "matmul": lambda x, w, b: x @ w.T + b,
    "addmm": lambda x, w, b: torch.addmm(b, x.flatten(0, 1), w.mT).view(*x.shape[:2], -1),
}


class Layer(nn.Module):
    """``down`` has a column for each output, as GPT-2's matrices do."""

    def __init__(self, use="linear", rounds=None):
        super().__init__()
        self.norm, self.up, self.thin = nn.LayerNorm(128), nn.Linear(128, 192), nn.Linear(128, 16)
        self.down, self.use, self.rounds = nn.Parameter(torch.randn(192, 128) / 14), use, rounds

    def mlp(self, x):
        if self.rounds is None:
            return USES[self.use](x, self.up.weight, self.up.bias).tanh_() @ self.down
        hidden = (Rounds.apply(x.flatten(0, 1), self.up.weight, self.rounds) + self.up.bias).tanh()
        return Rounds.apply(hidden, self.down.T, self.rounds).view(x.shape)

    def forward(self, x):
        return x + self.mlp(self.norm(x)) * self.thin(x).sigmoid().mean(-1, keepdim=True)


def task(kind=Task, layer=Layer, steps=3, optimizer=sgd, tokens=21, **options):
    batches = [torch.randn(2, tokens, 128) for _ in range(steps)]
    return kind(nn.Sequential(*(layer(**options) for _ in range(3)), nn.Linear(128, 128)), batches, optimizer)


def model(**options):
    return ModelTask(llama(**WIDE | options), text(3, length=16), sgd)


def used(outcome):
    """The names of the matrices that went through 8 bits."""
    return {name for name, each in outcome.module.named_parameters() if id(each) in outcome.used}


def run(build, matmul, where="device", settings=None, **options):
    found, begin = [], quantizer.Quantizer.begin_step
    with mock.patch.object(
        quantizer.Quantizer, "begin_step", lambda *given: (found.append(given[0].used), begin(*given))
    ):
        outcome = train(build, True, where, dict(matmul=matmul) | (settings or {}), **options)
    outcome.used = found[-1]
    return outcome


@pytest.mark.parametrize("use", USES)
def test_it_trains_as_plain_lightning_does_with_layers_that_round(matmul, use, where):
    build = functools.partial(task, steps=2, use=use)
    ours, plain = run(build, matmul, where), train(build, False, where)
    oracle = train(lambda: build(rounds=matmul), False, where)
    assert used(ours) == {f"net.{index}.{name}" for index in range(3) for name in ("up.weight", "down")}
    assert_same(ours.record, oracle.record)
    assert 1e-3 < distance(ours, plain, build) < 0.1
    harness.assert_plain(ours.module, plain.module)


def without_copies():
    return mock.patch.object(governor.Governor, "allow_copies", lambda _, size: False)


@pytest.mark.streaming
@pytest.mark.parametrize(
    "preset", ["exact", *(pytest.param(p, marks=pytest.mark.thorough) for p in ("8bit", "muon")), "lean"]
)
@one_format
def test_no_plan_changes_a_bit(matmul, preset):
    build = functools.partial(task, steps=4, optimizer=harness.adamw)
    options = MIXED | dict(accumulate_grad_batches=2, gradient_clip_val=0.1)
    expected = run(build, matmul, settings=dict(preset=preset), **options)
    assert distance(expected, train(build, True, settings=dict(preset=preset), **options), build) < 0.5
    for plan in (AUTO, dict(activations="offload"), dict(activations="keep", resident_blocks=2)):
        assert_same(run(build, matmul, settings=dict(preset=preset) | plan, **options).record, expected.record, EXACT)
    with without_copies():
        assert_same(run(build, matmul, settings=dict(preset=preset), **options).record, expected.record, EXACT)


def test_the_cpu_recomputes_the_same_values_from_packed_weights(matmul):
    kept, again = (run(task, matmul, "cpu", dict(weights="bf16", activations=each)) for each in ("keep", "recompute"))
    assert len(used(kept)) == 6
    assert_same(again.record, kept.record, EXACT)


@pytest.mark.simulated
@pytest.mark.parametrize("is_frozen", [False, True])
def test_weights_are_quantized_once_for_each_update_and_then_go_up_in_8_bits(is_frozen):
    import simdevice

    def build():
        module = Task(nn.Sequential(*(harness.Layer(256) for _ in range(8))), [torch.randn(2, 256)] * 12, sgd)
        for parameter in module.parameters():
            parameter.requires_grad_(parameter.dim() == 1 or not is_frozen)
        return module

    def uploaded(matmul):
        simdevice.reset_counters()
        train(build, True, settings=dict(matmul=matmul), accumulate_grad_batches=4, **MIXED)
        return simdevice.counters().upload_bytes

    with mock.patch.object(Form, "as_bytes", autospec=True, side_effect=Form.as_bytes) as quantizings:
        share = uploaded("fp8") / uploaded("native")
    assert quantizings.call_count == 16 * (1 if is_frozen else 3)
    assert share < (0.55 if is_frozen else 0.6)


@pytest.mark.streaming
@other_format
def test_the_copies_give_way_when_the_ram_is_short(matmul):
    class Crowds(Task):
        def on_train_batch_start(self, *_):
            runtime = self.trainer.strategy._runtime
            sizes.append(runtime.governor.copies.size)
            if self.global_step == 1:
                runtime.governor.stash_room = 0
                runtime.governor.has_ram(2**24)

    sizes, expected = [], run(task, matmul)
    assert_same(run(lambda: task(Crowds), matmul, settings=dict(activations="auto")).record, expected.record, EXACT)
    assert sizes[1] > 6 * 128 * 192 and sizes[2] == 0


class Writes(Task):
    """Before a forward, and between that and its backward."""

    def loss(self, batch):
        with torch.no_grad():
            self(batch)
            self.net[1].down.data.mul_(0.5)
        loss = super().loss(batch)
        self.net[0].up.weight.data.mul_(1.5)
        return loss


@pytest.mark.streaming
@other_format
def test_a_write_reaches_the_next_forward_and_not_the_last_ones_backward(matmul):
    ours, oracle = run(lambda: task(Writes), matmul), train(lambda: task(Writes, rounds=matmul), False)
    assert_same(ours.record["notes"], oracle.record["notes"], dict(rtol=1e-3, atol=0))
    assert_same(ours.record["state"], oracle.record["state"], dict(rtol=0, atol=1e-4))


class Checkpoints(Layer):
    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=self.is_reentrant)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("around", ["the layer", "a part"])
def test_a_checkpoint_recomputes_the_same_products(around, is_reentrant, where):
    class Outside(Task):
        def forward(self, x):
            for layer in self.net:
                x = checkpoint(layer, x.requires_grad_(), use_reentrant=is_reentrant)
            return x

    Checkpoints.is_reentrant = is_reentrant
    ours = run(lambda: task(Outside) if around == "the layer" else task(layer=Checkpoints), "int8", where)
    if around == "the layer" or where == "device":
        assert_same(ours.record, run(task, "int8", where).record)
    else:  # Only a module that owns its matrix is seen again there.
        assert_same(ours.record, run(task, "native", where).record)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_transformers_checkpointing_in_a_step_and_in_a_hook(is_reentrant, where):
    class Probes(ModelTask):
        def on_train_batch_end(self, _, batch, __):
            self.zero_grad()
            self.loss(batch).backward()
            self.note(self.net.model.layers[0].mlp.up_proj.weight.grad)
            self.zero_grad()

    def build(checkpoints):
        net = llama(**WIDE, use_cache=False).train()
        if checkpoints:
            net.gradient_checkpointing_enable(dict(use_reentrant=is_reentrant))
        return Probes(net, text(2, length=16), sgd)

    ours, expected = (run(functools.partial(build, each), "int8", where) for each in (True, False))
    assert len(used(ours)) == 14
    assert_same(ours.record, expected.record)


def test_replaced_parameters_stay_in_8_bits_and_a_run_without_any_is_warned(where):
    class Replaces(Task):
        def on_train_batch_start(self, *_):
            if self.global_step == 1:
                self.load_state_dict({name: each.clone() for name, each in self.state_dict().items()}, assign=True)

    assert len(used(run(lambda: task(Replaces), "int8", where))) == 6
    with pytest.warns(UserWarning, match="matmul='int8' has changed no product"):
        run(Task, "int8", where)


@pytest.mark.parametrize("settings", [{}, AUTO])
def test_only_training_steps_are_in_8_bits(where, settings):
    class Both(Validated, Task):
        pass

    ours = run(lambda: task(Both), "int8", where, settings, max_epochs=2, num_sanity_val_steps=0)
    with torch.no_grad():
        assert_same(ours.record["notes"][-1], ours.module.loss(ours.module.batches[1]), dict(rtol=1e-6, atol=0))
    assert_same(ours.record["state"], run(task, "int8", where, max_epochs=2).record["state"], EXACT)


@pytest.mark.streaming
@pytest.mark.parametrize("frozen", ["native", "int4"])
@other_format
def test_lora_and_generation_inside_a_step(matmul, frozen):
    import peft

    class Generates(ModelTask):
        def loss(self, batch):
            self.note(self.net.generate(batch["input_ids"][:1, :4], max_new_tokens=3, do_sample=False).shape[0])
            return super().loss(batch)

    def build():
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return Generates(peft.get_peft_model(llama(**WIDE), config), text(2, length=16), sgd)

    settings = dict(frozen_weights=frozen)
    ours = run(build, matmul, settings=settings, **MIXED)
    assert len(used(ours)) == 14 and all("base_layer" in name for name in used(ours))
    assert_same(run(build, matmul, settings=settings | AUTO, **MIXED).record, ours.record, EXACT)
    assert_same(
        ours.record["notes"], train(build, True, settings=settings, **MIXED).record["notes"], dict(rtol=5e-3, atol=0)
    )


def experts(implementation):
    options = dict(num_local_experts=5, experts_implementation=implementation, attention_dropout=0.0)
    return ModelTask(T.MixtralForCausalLM(T.MixtralConfig(**DECODER | WIDE | options)), text(1, length=16), sgd)


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
def test_experts(matmul, implementation, where):
    build = functools.partial(experts, implementation)
    ours, plain = run(build, matmul, where), train(build, False, where)
    assert {name.split(".")[-1] for name in used(ours) if "mlp" in name} == {"gate_up_proj", "down_proj"}
    assert 1e-4 < distance(ours, plain, build) < 0.15
    torch.manual_seed(0)
    for (name, start), actual, expected in zip(
        build().named_parameters(), *(o.module.parameters() for o in (ours, plain)), strict=True
    ):
        assert "experts" not in name or (actual - expected).norm() < 0.25 * (expected - start).norm(), name


@pytest.mark.streaming
@pytest.mark.parametrize("preset", ["exact", "lean"])
def test_experts_in_mixed_precision(preset):
    build, settings = functools.partial(experts, "grouped_mm"), dict(preset=preset)
    if preset == "lean":
        build = lambda: (module := experts("grouped_mm"), setattr(module, "optimizer", harness.adamw))[0]  # noqa: E731
    ours, native = run(build, "int8", settings=settings, **MIXED), train(build, True, settings=settings, **MIXED)
    assert any("experts" in name for name in used(ours)) and distance(ours, native, build) < (
        0.1 if preset == "exact" else 0.5
    )


@pytest.mark.parametrize("seed", range(4))
def test_grouped_products_are_those_of_each_group_alone(matmul, seed):
    from lightning_megatrain.matmul.product import EAGER, product

    torch.manual_seed(seed)
    lengths, device = torch.tensor([0, 1, 32, 45, 7])[torch.randperm(5)], harness.device()
    x, stack, gradient = (
        torch.randn(shape).to(device) for shape in ((85 + seed, 160), (5, 128, 160), (85 + seed, 128))
    )
    x, stack = x.requires_grad_(), stack.requires_grad_()
    weight = Form(quantizing.BY_NAME[matmul], torch.float32, False).quantized(stack)
    ours = product(x, *weight, lengths.cumsum(0).int().to(device), stack, EAGER)
    parts = [
        product(part, *weight.matrix(i), None, stack[i], EAGER) for i, part in enumerate(x[:85].split(lengths.tolist()))
    ]
    alone = F.pad(torch.cat(parts), (0, 0, 0, seed))
    actual, expected = (torch.autograd.grad(each, (x, stack), gradient) for each in (ours, alone))
    assert_same([ours, *actual], [alone, *expected], dict(rtol=1e-5, atol=1e-5))


@pytest.mark.streaming
@pytest.mark.parametrize("build", [model, functools.partial(experts, "grouped_mm")], ids=["dense", "experts"])
@one_format
def test_blocks_in_chunks(matmul, build, monkeypatch):
    from lightning_megatrain.rows import rules

    monkeypatch.setattr("lightning_megatrain.rows.runs._CHUNKS", 2)
    whole, plain = run(build, matmul, max_steps=1), train(build, False, max_steps=1)
    with mock.patch.dict(rules._RULES, quantized_product=mock.Mock(side_effect=rules.Call._quantized_product)) as table:
        ours = run(build, matmul, settings=dict(chunk_blocks="always"), max_steps=1)
        assert table["quantized_product"].call_count >= 12
    assert_same(ours.record["notes"], whole.record["notes"], dict(rtol=1e-4, atol=0))
    # Each chunk has scales of its own for a weight's gradient.
    assert distance(ours, plain, build) < 1.2 * distance(whole, plain, build)


def assert_compiles_alike(build, matmul, where, counts, **options):
    eager, plain = run(build, matmul, where, **options), train(build, False, where, **options)
    ours = run(build, matmul, where, dict(compile=True), **options)
    assert counts["runs"] and distance(ours, eager, build) < (0.9 if counts.get("inductor") else 0.2) * distance(
        eager, plain, build
    )
    return ours


def test_compiled_layers(matmul, where, graphs):  # noqa: F811
    ours = assert_compiles_alike(lambda: task(steps=4), matmul, where, graphs)
    assert graphs["compiled"] <= 2 and graphs["runs"] >= 6
    if where == "device":
        assert_same(run(lambda: task(steps=4), matmul, where, dict(compile=True) | AUTO).record, ours.record, EXACT)


@pytest.mark.streaming
@one_format
def test_a_compiled_llama_that_checkpoints_itself(matmul, graphs):  # noqa: F811
    def build():
        module = model(use_cache=False)
        module.net.gradient_checkpointing_enable()
        return module

    eager, plain = run(build, matmul), train(build, False)
    ours = run(build, matmul, "device", dict(compile=True))
    assert distance(ours, eager, build) < 0.2 * distance(eager, plain, build)
    assert bool(graphs["runs"]) == (harness.device().type == "cuda")


@pytest.mark.thorough
def test_inductor_on_a_llama(matmul, graphs):  # noqa: F811
    graphs["inductor"] = True
    where = harness.cuda_or_cpu(runs_triton=True)
    assert_compiles_alike(lambda: model(attention_dropout=0.0, use_cache=False), matmul, where, graphs)


@pytest.mark.thorough
def test_a_compiled_layer_that_later_reads_its_weight_gets_the_values(where, graphs):  # noqa: F811
    class Penalised(Layer):
        is_late = False

        def forward(self, x):
            return super().forward(x) + (self.down.square().mean() if Penalised.is_late else 0)

    class Switches(Task):
        def on_train_batch_start(self, *_):
            Penalised.is_late = self.global_step >= 3

    assert_compiles_alike(lambda: task(Switches, Penalised, steps=4, tokens=16), "int8", where, graphs)


@pytest.mark.streaming
@other_format
def test_resuming_changes_no_bit(matmul, tmp_path):
    def resumed(trainer, module):
        first = make_trainer(True, settings=dict(matmul=matmul), max_epochs=1, **MIXED)
        first.fit(task())
        first.save_checkpoint(tmp_path / "last.ckpt")
        trainer.fit(module, ckpt_path=tmp_path / "last.ckpt")

    build = lambda: (torch.manual_seed(0), task(), torch.manual_seed(0))[1]  # noqa: E731
    ours, expected = (run(build, matmul, max_epochs=2, **MIXED | more) for more in (dict(run=resumed), {}))
    assert_same(
        [ours.record[key] for key in ("state", "optimizers")],
        [expected.record[key] for key in ("state", "optimizers")],
        EXACT,
    )


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_what_is_not_finite_reaches_the_results_as_a_loss_scaler_needs(matmul, value):
    from lightning_megatrain.matmul.product import EAGER, product

    x, matrix, gradient = (torch.randn(shape).to(harness.device()) for shape in ((40, 128), (128, 128), (40, 128)))
    weight, gradient[3, 5] = Form(quantizing.BY_NAME[matmul], torch.float32, False).quantized(matrix), value
    given = x.requires_grad_(), matrix.requires_grad_()
    of_x, of_matrix = torch.autograd.grad(product(x, *weight, None, matrix, EAGER), given, gradient)
    assert [(~each.isfinite()).any(1).nonzero().tolist() for each in (of_x.cpu(), of_matrix.cpu())] == [[[3]], [[5]]]


def test_a_sum_over_many_tokens_does_not_overflow():
    codes = torch.full((32, 2**17 + 2**12), 127, dtype=torch.int8).to(harness.device())
    assert quantizing.multiplied(codes, codes)[0, 0].item() == pytest.approx(127**2 * codes.shape[1])


def test_a_rotation_saves_int8_from_outliers():
    torch.manual_seed(0)
    x, matrix = torch.randn(64, 256), torch.randn(128, 256)
    x[:, 7], matrix[:, 7] = 300, 0
    weight = Form(torch.int8, torch.float32, False).quantized(matrix)
    ours = torch.ops.megatrain.quantized_product(x, *weight, None, None)
    assert (ours - x @ matrix.T).norm() < 0.3 * (math.prod(rounded(x, "int8")) @ matrix.T - x @ matrix.T).norm()


@pytest.mark.parametrize(
    "shape, is_suited",
    [
        *((shape, True) for shape in [(128, 128), (1024, 8192), (2048, 32768), (192, 576), (4, 768, 2048)]),
        *((shape, False) for shape in [(96, 128), (130, 256), (128, 2048), (256, 7168), (512, 2048), (128, 128, 3, 3)]),
    ],
)
def test_which_matrices_are_suited(shape, is_suited):
    layer = nn.ParameterList(
        nn.Parameter(torch.empty(each, device="meta")) for each in (shape, (512, 64, 64), (128, 1, 4))
    )
    assert [each.shape for each in calls.suited([layer])] == [shape] * is_suited


def test_code_that_turns_autocast_off_keeps_its_bits(where):
    class Careful(Layer):
        def mlp(self, x):
            with torch.autocast(x.device.type, enabled=False):
                hidden = self.up(x.float())
            return hidden @ self.down

    assert used(run(lambda: task(layer=Careful), "int8", where, **MIXED)) == {f"net.{i}.down" for i in range(3)}


def test_the_summary_says_which_went_where(where):
    with mock.patch("lightning_megatrain.plugins.strategy.rank_zero_info") as say:
        run(lambda: model(num_key_value_heads=2), "int8", where)
    said = "\n".join(call.args[0] for call in say.call_args_list)
    ours, _, others = said.partition("products in int8 take ")[2].partition("the other matrices are")
    assert "matmul: int8" in said and "layers.*.mlp.down_proj.weight" in ours and "k_proj" not in ours
    assert "embed_tokens" in others and "k_proj" in others


def test_a_second_derivative_is_refused(where):
    class Penalty(Task):
        def loss(self, batch):
            return torch.autograd.grad(super().loss(batch.requires_grad_()), batch, create_graph=True)[0].norm()

    with pytest.raises(RuntimeError, match=r"no second derivative.*matmul='native'"):
        run(lambda: task(Penalty), "int8", where)


@pytest.mark.parametrize(
    "lacking, advice", [(["fp8"], "It has int8: set matmul='int8'"), (["fp8", "int8"], "no 8-bit")]
)
def test_a_device_that_lacks_the_format_is_refused_with_the_one_that_it_has(lacking, advice):
    with (
        contextlib.ExitStack() as stack,
        pytest.raises(ValueError, match=f"matmul='fp8' cannot run.*too old.*{advice}"),
    ):
        for name in lacking:
            stack.enter_context(mock.patch.object(quantizing, f"{name}_product", side_effect=RuntimeError("too old")))
        make_trainer(True, settings=dict(matmul="fp8")).fit(task())
