"""Users' habits, combined at random: readers, writers, wrappers, hooks and errors, at random points of random steps.

``RANDOM_HABITS=2000`` runs more seeds.
"""

import contextlib
import copy
import os
import random

import harness
import pytest
import torch
import torch.nn.functional as F
from harness import Layer, Task, Validated, adamw, assert_same, sgd, train
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from unchanged import test_aliases, test_bypasses, test_wrappers

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS, WIDTH, CLASSES = 6, 16, 1024
SHORT_OF_RAM = 620_000
POINTS = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end", "on_validation_epoch_end"),
    *("in the forward", "in a tensor hook", "unannounced in the backward"),
)
BETWEEN_STEPS = ("on_train_batch_start", "on_train_batch_end", "on_validation_epoch_end")
AFTER_THE_BACKWARD = ("on_after_backward", "on_before_optimizer_step")
IN_THE_BACKWARD = ("in a tensor hook", "unannounced in the backward")


class Boom(Exception):
    pass


# Each act is given the task, a weight and a source of choices, and lists the points at which plain Lightning allows it.

ACTS = {}


def act(*points):
    def register(function):
        ACTS[function] = points or POINTS
        return function

    return register


def read(task, tensor, rng):
    function = rng.choice(list(test_aliases.READS.values()))
    is_shared = rng.random() < 0.25 and not torch._C._current_graph_task_id() >= 0
    task.note(test_aliases.in_a_thread(function, tensor.detach()) if is_shared else function(tensor.detach()))


@act()
def reads_a_weight(task, weight, rng):
    read(task, weight, rng)


@act()
def holds_an_alias(task, weight, rng):
    task.held.append(rng.choice(list(test_aliases.ALIASES.values()))(weight))


@act()
def holds_a_copy(task, weight, rng):
    task.held.append(
        rng.choice([torch.Tensor.clone, lambda tensor: tensor.to("cpu", copy=task.device.type == "cpu")])(
            weight.detach()
        )
    )


@act()
def reads_what_it_holds(task, weight, rng):
    for tensor in task.held:
        task.note(tensor * 1)


@act(*(point for point in POINTS if point not in IN_THE_BACKWARD))
def reads_a_gradient(task, weight, rng):
    if weight.grad is not None:
        read(task, weight.grad, rng)


@act(*BETWEEN_STEPS, *AFTER_THE_BACKWARD)
def holds_a_gradient(task, weight, rng):
    task.held += [weight.grad] * (weight.grad is not None)


@act()
def reads_state(task, weight, rng):
    for _, value in sorted(task.trainer.optimizers[0].state.get(weight, {}).items()):
        read(task, value, rng)


@act(*BETWEEN_STEPS, *AFTER_THE_BACKWARD)
def writes_through_an_alias(task, weight, rng):
    rng.choice(list(test_aliases.ALIASES.values()))(weight).mul_(0.95)


@act(*BETWEEN_STEPS)
def rebinds_a_weight(task, weight, rng):
    task.held.append(new := weight.detach() * torch.full(weight.shape, 0.95, device=task.device, dtype=weight.dtype))
    weight.data = new


@act(*BETWEEN_STEPS, *AFTER_THE_BACKWARD)
def writes_to_what_it_holds(task, weight, rng):
    for tensor in task.held[-1:]:
        tensor.mul_(0.9)


@act(*BETWEEN_STEPS, *AFTER_THE_BACKWARD)
def edits_a_gradient(task, weight, rng):
    if weight.grad is not None:
        weight.grad = rng.choice([lambda _: None, lambda grad: grad.mul_(0.5), lambda grad: grad * 2])(weight.grad)


@act(*BETWEEN_STEPS)
def zeroes_gradients(task, weight, rng):
    task.zero_grad(set_to_none=rng.random() < 0.5)


@act()
def scales_state(task, weight, rng):
    state = task.trainer.optimizers[0].state.get(weight, {})
    for name in state.keys() & {"exp_avg", "momentum_buffer"}:
        state[name].mul_(0.5)


@act()
def sets_the_rate(task, weight, rng):
    task.trainer.optimizers[0].param_groups[0]["lr"] *= rng.choice([0.5, 1.5])


@act(*BETWEEN_STEPS)
def reloads(task, weight, rng):
    optimizer = task.trainer.optimizers[0]
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    task.load_state_dict(test_aliases.saved(task.state_dict()))


@act(*BETWEEN_STEPS)
def freezes_or_thaws(task, weight, rng):
    weight.requires_grad_(not weight.requires_grad)


@act(*BETWEEN_STEPS, *AFTER_THE_BACKWARD)
def runs_the_model(task, weight, rng):
    with rng.choice([torch.no_grad, torch.inference_mode])(), task.trainer.precision_plugin.forward_context():
        task.note(task.net(task.embed(task.batches[0].to(task.device))).float().mean())


@act("on_train_batch_start")
def wraps_the_optimizer(task, weight, rng):
    rng.choice(list(test_wrappers.HABITS.values()))(task, task.trainer.optimizers[0], task.stack)


@act("on_train_batch_start")
def hooks_a_weight(task, weight, rng):
    if weight.requires_grad:
        task.stack.enter_context(weight.register_hook(lambda gradient: gradient * 0.5))


def raises(task, weight, rng):
    raise Boom


class Unannounced(TorchDispatchMode):
    def __init__(self, task):
        super().__init__()
        self.task = task

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.embedding_dense_backward.default:
            self.task.at("unannounced in the backward")
        return op(*args, **kwargs or {})


class Habitual(Validated, Task):
    def __init__(self, script, optimizer, on_logits, of_logits):
        layers = nn.Sequential(*(Layer(WIDTH) for _ in range(3)))
        super().__init__(layers, list(torch.randint(CLASSES, (STEPS, 4, 32))), optimizer)
        self.embed, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES, bias=False)
        self.script, self.on_logits, self.held, self.stack = script, on_logits, [], contextlib.ExitStack()
        self.of_logits = of_logits
        for point in {point for _, point, *_ in script if point.startswith("on_")}:
            setattr(self, point, lambda *_, point=point: self.at(point))

    def at(self, point):
        for step, where, function, seed in self.script:
            if (step, where) == (self.trainer.fit_loop.epoch_loop.batch_idx, point):
                rng = random.Random(seed)
                matrices = [self.head.weight, *(p for p in self.net.parameters() if p.dim() == 2)]
                function(self, rng.choice(matrices), rng)

    def loss(self, tokens):
        x = self.net[0](self.embed(tokens))
        if self.training:
            self.at("in the forward")
            if any(
                entry[:2] == (self.trainer.fit_loop.epoch_loop.batch_idx, "in a tensor hook") for entry in self.script
            ):
                x.register_hook(lambda _: self.at("in a tensor hook"))
        logits = self.on_logits(self.head(self.net[1:](x)))
        return self.of_logits(self, logits, tokens)


def fit(trainer, task):
    if any(point == "unannounced in the backward" for _, point, *_ in task.script):
        task.on_train_start = lambda: task.stack.enter_context(Unannounced(task))
    with task.stack, contextlib.suppress(Boom):
        task.on_train_end = lambda: reads_what_it_holds(task, None, None)
        trainer.fit(task)
        return [p.grad for p in task.parameters()]
    return "raised"


def cross_entropy(task, logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


def against_a_reference(task, logits, tokens):
    with torch.no_grad():
        reference = task.head(task.net[1:](task.embed(tokens.flip(0)))).float().softmax(-1)
    return F.kl_div(logits.float().log_softmax(-1), reference, reduction="sum") / tokens.numel()


def with_a_bonus(task, logits, tokens):
    scores = logits.float().log_softmax(-1)
    return 0.1 * (scores.exp() * scores).sum(-1).mean() - scores.gather(-1, tokens[..., None]).mean()


def after_generating(task, logits, tokens):
    with torch.no_grad():
        for token in tokens[0, :3]:
            task.note(task.head(task.net(task.embed(token[None]))).float().logsumexp(-1))
    return cross_entropy(task, logits, tokens)


ON_LOGITS = [lambda z: z, lambda z: z, test_bypasses.SoftCap.apply, test_bypasses.scripted("return z * 0.5")]
OF_LOGITS = [cross_entropy, cross_entropy, against_a_reference, with_a_bonus, after_generating]
OPTIMIZERS = [adamw, adamw, adamw, sgd, lambda parameters: test_aliases.Lookahead(parameters, lr=1e-3, eps=1e-4)]
PRECISIONS = {"32-true": 2e-4, "64-true": 2e-4, "bf16-mixed": 2**-5, "16-mixed": 2**-7, "bf16-true": 2**-3}
"""How far a tensor may be from plain Lightning's, as a share of its largest element."""


def draw(seed, where):
    rng = random.Random(seed)
    script = []
    for function in rng.choices(list(ACTS), k=rng.randint(1, 7)):
        script.append((rng.randrange(STEPS), rng.choice(ACTS[function]), function, rng.random()))
    if rng.random() < 0.3:
        script.append((rng.randrange(2, STEPS), rng.choice([*POINTS, *IN_THE_BACKWARD * 2]), raises, 0))
    precision = rng.choice([name for name in PRECISIONS if where == "device" or name != "16-mixed"])
    options = dict(precision=precision, num_sanity_val_steps=0, limit_val_batches=rng.choice([0, 1]))
    options |= dict(val_check_interval=4, accumulate_grad_batches=rng.choice([1, 1, 1, 2]))
    options |= dict(gradient_clip_val=rng.choice([None, None, 0.05]))
    settings = rng.choice([{}, harness.AUTO, dict(activations="offload")]) if where == "device" else {}
    if where == "device" and rng.random() < 0.2:  # No room to keep gradients after their update.
        settings = settings | dict(host_memory=SHORT_OF_RAM)
        options |= dict(precision=rng.choice(["bf16-mixed", "16-mixed"]), accumulate_grad_batches=1)
    arguments = script, rng.choice(OPTIMIZERS), rng.choice(ON_LOGITS)
    of_logits = rng.choice(OF_LOGITS)
    settings = settings | (dict(chunk_blocks="always") if rng.random() < 0.3 else {})
    return lambda: Habitual(*arguments, of_logits), settings, options


def assert_near(ours, plain, share, path=""):
    if isinstance(plain, torch.Tensor) and plain.is_floating_point() and plain.numel():
        largest = plain.nan_to_num(0, 0, 0).abs().max().item()
        assert_same(ours, plain, dict(rtol=0, atol=share * largest + 1e-9), path)
    elif isinstance(plain, dict | list | tuple):
        assert len(ours) == len(plain), path
        for key in plain if isinstance(plain, dict) else range(len(plain)):
            assert_near(ours[key], plain[key], share, f"{path}/{key}")
    else:
        assert_same(ours, plain, harness.TO_ROUNDING, path)


COUNT = int(os.environ.get("RANDOM_HABITS", 0))


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=[pytest.mark.thorough] * (s >= 20 > COUNT)) for s in range(COUNT or 60)]
)
def test_any_mix_of_habits_matches_plain_lightning(seed):
    where = "cpu" if seed % 5 == 4 or harness.device().type == "cpu" else "device"
    build, settings, options = draw(seed, where)
    plain = train(build, False, where, settings, fit, **options)
    try:
        ours = train(build, True, where, settings, fit, **options)
    except (RuntimeError, MemoryError) as error:
        assert "host_memory" in settings, error
        if "host_memory" in str(error):
            return
        # TorchScript drops the message of an error from Python. With room, the same habits must work.
        assert "TorchScript" in str(error), error
        settings = {name: value for name, value in settings.items() if name != "host_memory"}
        ours = train(build, True, where, settings, fit, **options)
    if "host_memory" in settings:
        ours.record["returned"] = plain.record["returned"]
    share = PRECISIONS[options["precision"]]
    assert_near(ours.record, plain.record, share)
    # Weights are large beside a step, so they are also held to how far they moved.
    assert harness.distance(ours, plain, build) < 2 * share or not plain.record["optimizers"][0]["state"]
