"""Layers that run a few tokens at a time."""

import gc

import harness
import pytest
import torch
import torch.nn.functional as F
from architectures import CORE, ModelTask, llama, mixtral, text
from harness import AUTO, Layer, Task, assert_same, both_ways, sgd, stack, train
from torch.utils.checkpoint import checkpoint
from unchanged.test_bypasses import BOUND, HalvedInPlace, SoftCap, scripted

from lightning_megatrain.rows import runs

pytestmark = [pytest.mark.streaming, pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*use_cache")]

ALWAYS = dict(chunk_blocks="always")


@pytest.fixture(autouse=True)
def widths(monkeypatch):
    """Of all that is made whole. Three chunks show what sixteen do."""

    def fill(nodes, *rest):
        made.extend(node.width for node in nodes)
        return inner(nodes, *rest)

    made, inner = [], runs.fill
    monkeypatch.setattr(runs, "fill", fill)
    monkeypatch.setattr(runs, "_CHUNKS", 3)
    return made


def plain_llama(**options):
    return llama(attention_dropout=0.0, num_hidden_layers=2, intermediate_size=80, **options)


@pytest.mark.parametrize("name", CORE)
def test_a_model_matches(name, widths, caplog):
    model, batches = CORE[name]
    both_ways(lambda: ModelTask(model(), batches(2), sgd), settings=ALWAYS)
    assert (widths or name == "resnet") and "faithfully" not in caplog.text


@pytest.mark.parametrize("settings", [{}, dict(activations="offload"), dict(activations="keep"), AUTO], ids=str)
def test_nothing_wide_is_made_and_the_plan_changes_no_bit(settings, widths):
    build = lambda: ModelTask(plain_llama(), text(3, padded=False), sgd)  # noqa: E731
    ours = both_ways(build, settings=ALWAYS | settings)
    assert max(widths) == 32
    if settings:
        assert_same(ours.record, train(build, True, settings=ALWAYS).record, harness.EXACT)


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
def test_experts_go_in_chunks_too(implementation, widths):
    def build():
        model = mixtral(experts_implementation=implementation)
        return ModelTask(model, text(2), sgd)

    both_ways(build, settings=ALWAYS)
    assert not {64, 128} & set(widths)


def test_mixed_precision_differs_only_by_rounding():
    build = lambda: ModelTask(plain_llama(), text(3), sgd)  # noqa: E731
    plain, ours = (train(build, streamed, settings=ALWAYS, precision="bf16-mixed") for streamed in (False, True))
    assert_same(ours.record["notes"], plain.record["notes"], dict(rtol=2**-9, atol=0))
    assert harness.distance(ours, plain, build) < 2**-6


def test_adapters_and_validation(widths):
    import peft

    class Validates(harness.Validated, ModelTask):
        pass

    def build():
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return Validates(peft.get_peft_model(plain_llama(), config), text(2), sgd)

    both_ways(build, settings=ALWAYS)
    assert max(widths) == 32


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_the_users_checkpointing(reentrant, widths):
    def build():
        model = plain_llama()
        model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
        return ModelTask(model, text(2), sgd)

    both_ways(build, settings=ALWAYS)
    assert max(widths) == 32


def looked_at(layer, hidden):
    layer.notes.append(hidden.detach().cpu())
    return hidden


def hooked_after_its_use(layer, hidden):
    result = hidden.sin()
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: (layer.notes.append(gradient.cpu()), gradient * 2)[1])
    return result


def kept(layer, hidden):
    layer.kept = hidden
    return hidden.cos()


def operand_written(layer, hidden):
    noise = torch.rand(hidden.shape, device=hidden.device)
    hidden = hidden + noise
    noise.data.zero_()
    return hidden


def half_written(layer, hidden):
    hidden[:, :16] *= 2
    return hidden


def operand_written_by_a_function(layer, hidden):
    other = torch.rand(hidden.shape, device=hidden.device)
    return (hidden + other) * HalvedInPlace.apply(other)


@torch.library.custom_op("megatrain_tests::halve", mutates_args=["values"])
def halve(values: torch.Tensor) -> None:
    values.mul_(0.5)


def written_by(write):
    def habit(layer, hidden):
        before = hidden + (other := torch.rand(hidden.shape, device=hidden.device))
        write(other)
        return before + other

    return habit


def on_a_side_stream(layer, hidden):
    if hidden.device.type == "cpu":
        return hidden
    main, side = torch.accelerator.current_stream(), torch.Stream(hidden.device)
    side.wait_stream(main)
    with side:
        other = hidden.sin()
    beside = hidden.cos()
    main.wait_stream(side)
    layer.held = hidden, other
    return beside + other


HABITS = {
    "operand written by a custom op": written_by(halve),
    "operand written by a script": written_by(lambda other: scripted("z.mul_(0.5)")(other)),
    "operand given other data": written_by(lambda other: setattr(other, "data", other * 2)),
    "on a side stream": on_a_side_stream,
    "routed": lambda layer, hidden: hidden * hidden.softmax(-1).topk(2).values.sum(-1, keepdim=True),
    "looked at": looked_at,
    "hooked after its use": hooked_after_its_use,
    "kept": kept,
    "operand written": operand_written,
    "half written": half_written,
    "operand written by a function": operand_written_by_a_function,
    "in place": lambda layer, hidden: F.relu(hidden, inplace=True),
    "mixes tokens": lambda layer, hidden: hidden - hidden.mean(0),
    "custom function": lambda layer, hidden: SoftCap.apply(hidden),
    "bound function": lambda layer, hidden: BOUND[SoftCap](hidden),
    "function in place": lambda layer, hidden: hidden.sin() + HalvedInPlace.apply(hidden * 1),
    "script": lambda layer, hidden: scripted("return z * z.sigmoid()")(hidden),
    "checkpoint": lambda layer, hidden: checkpoint(lambda z: z.sin() * z, hidden, use_reentrant=False),
    "branches on a value": lambda layer, hidden: hidden * 2 if hidden.max() > 1 else hidden,
    "partly without gradients": lambda layer, hidden: hidden * torch.no_grad()(torch.sigmoid)(hidden),
}


class Habit(Layer):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.notes, self.runs = habit, [], 0

    def forward(self, x):
        self.runs += 1
        return x + self.down(self.drop(torch.tanh(self.habit(self, self.up(self.norm(x))))))


class Watches(Task):
    def loss(self, batch):
        value = super().loss(batch)
        if (hidden := getattr(self.net[0], "kept", None)) is not None:
            self.note(torch.autograd.grad(value, hidden, retain_graph=True)[0])
            value = value + hidden.square().mean()
        return value

    def on_train_end(self):
        self.notes += [(layer.notes, layer.runs) for layer in self.net]


@pytest.mark.parametrize("name", HABITS)
def test_a_habit_inside_a_layer(name, widths):
    both_ways(lambda: Watches(stack(Habit, 2, habit=HABITS[name]), [torch.randn(24, 16)] * 2, sgd), settings=ALWAYS)
    assert widths


@pytest.mark.parametrize("activations", ["keep", "offload", "recompute"])
@pytest.mark.parametrize("chunks", ["always", "never"])
def test_an_argument_that_is_written_between_layers(activations, chunks):
    class Shifted(Layer):
        def forward(self, x, shift):
            return super().forward(x + shift)

    class Shifts(Task):
        def forward(self, x):
            shift = torch.rand_like(x)
            for layer in self.net:
                x = layer(x, shift)
                shift.data.mul_(-2)
            return x

    both_ways(
        lambda: Shifts(stack(Shifted), optimizer=sgd), settings=dict(activations=activations, chunk_blocks=chunks)
    )


def test_an_output_that_the_loss_does_not_use_gets_no_gradient():
    class Two(Layer):
        def __init__(self):
            super().__init__()
            self.aside = torch.nn.Linear(16, 16)
            self.aside.weight.register_hook(lambda gradient: gradient * 2)

        def forward(self, x):
            self.unused = self.aside(x).tanh()
            return super().forward(x)

    both_ways(lambda: Task(stack(Two), optimizer=sgd), settings=ALWAYS)


@pytest.mark.simulated
@pytest.mark.parametrize("use", ["view", "a product", "hooked after the loss"])
def test_nothing_waits_for_the_garbage_collector(use):
    from engine.test_logits import CHUNKED, WHOLE, Predicts

    task, left = Predicts((CHUNKED | WHOLE)[use]), []
    task.on_train_batch_end = lambda *_: left.append(torch.accelerator.memory_allocated())
    gc.collect()
    gc.disable()
    try:
        harness.make_trainer(True, settings=ALWAYS).fit(task)
    finally:
        gc.enable()
    assert left[2] == left[1]


def test_hooks_see_whole_tensors():
    def build():
        task = ModelTask(plain_llama(), text(2), sgd)
        mlp = task.net.model.layers[0].mlp
        mlp.up_proj.register_forward_hook(lambda _, given, output: task.note(output))
        mlp.act_fn.register_forward_hook(lambda _, given, output: output * 2)
        mlp.down_proj.register_full_backward_hook(lambda _, of_input, of_output: task.note(of_input[0]))
        return task

    both_ways(build, settings=ALWAYS)


@pytest.mark.simulated
def test_only_a_layer_that_would_not_fit_runs_in_chunks(widths, monkeypatch):
    def build(length):
        model = llama(attention_dropout=0.0, num_hidden_layers=2, intermediate_size=512, use_cache=False)
        return ModelTask(model, text(2, 16, length, padded=False), sgd)

    monkeypatch.setattr(runs, "_CHUNKS", 16)
    plain = train(lambda: build(64), False)
    harness.cap_device(4 * 2**20)
    train(lambda: build(4), True, settings=AUTO)
    assert not widths
    with pytest.raises(torch.OutOfMemoryError):
        train(lambda: build(64), True, settings=AUTO | dict(chunk_blocks="never"))
    assert_same(train(lambda: build(64), True, settings=AUTO).record, plain.record)
    assert widths
