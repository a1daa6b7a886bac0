"""The behaviour contract, for what research code does to weights, gradients and optimizers around the step."""

import copy

import harness
import pytest
import torch
import torch.nn.functional as F
from harness import Layer, Task, Validated, both_ways, sgd, stack
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

CASES = {}


class Habit(Validated, Task):
    def __init__(self):
        super().__init__(optimizer=sgd)

    @property
    def weight(self):
        return self.net[0].up.weight


def case(task):
    CASES[task.__name__] = task
    return task


def after_each_step(habit):
    CASES[habit.__name__] = type("Task", (Habit,), {"on_train_batch_end": lambda self, *_: habit(self)})


def as_loss(habit):
    CASES[habit.__name__] = type("Task", (Habit,), {"loss": habit})


def as_optimizer(kind):
    CASES[kind.__name__] = lambda: Task(optimizer=lambda parameters: kind(parameters, lr=0.02))


# Writes through views that device tensors select


@after_each_step
def initialises_again(self):
    self.net[0].up.reset_parameters()
    nn.init.orthogonal_(self.net[1].up.weight)
    nn.init.trunc_normal_(self.net[2].up.weight, std=0.1)


@after_each_step
def writes_rows_chosen_on_the_device(self):
    for row in torch.tensor([1, 2], device=self.device):
        self.weight.data[row][:4] = 0
        self.weight.data[:row].mul_(0.5)


@after_each_step
def writes_through_view_as(self):
    self.weight.data.view_as(torch.ones(512, device=self.device)).mul_(0.5)


@after_each_step
def goes_through_a_flat_vector(self):
    vector_to_parameters(parameters_to_vector(self.parameters()) * 0.99, self.parameters())


@after_each_step
@torch.no_grad()
def clips_singular_values(self):
    left, values, right = torch.linalg.svd(self.weight, full_matrices=False)
    self.weight.copy_(left @ torch.diag(values.clamp(max=0.5)) @ right)


# Parts that are moved to the CPU


@after_each_step
def visits_the_cpu(self):
    device = self.device
    self.note(self.net.cpu()(torch.ones(2, 16)))
    self.net.to(device)


@case
class AverageOnCpu(Habit):
    def on_train_start(self):
        self.average = [copy.deepcopy(self.net).cpu().eval()]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for average, parameter in zip(self.average[0].parameters(), self.parameters(), strict=True):
            average.data.cpu().lerp_(parameter.data.cpu(), 0.1)
        self.note(self.average[0](batch.cpu()))
        self.note(next(self.average[0].parameters()).device.type)


@case
class EmbeddingOnCpu(Habit):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(24, 16)

    def on_train_start(self):
        self.table.cpu()

    def forward(self, x):
        return self.net(x + self.table(torch.arange(24, device=self.table.weight.device)).to(self.device))


# Optimizers of the user's own


@as_optimizer
class Langevin(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.01)
        return loss


@as_optimizer
class ScalesByTheLoss(torch.optim.SGD):
    def step(self, closure=None):
        loss = closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad * loss.detach() * 0.01)
        return loss


@as_optimizer
class SharpnessAware(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure):
        closure, parameters = torch.enable_grad()(closure), self.param_groups[0]["params"]
        loss = closure()
        ascent = [parameter.grad * 0.05 for parameter in parameters]
        torch._foreach_add_([parameter.data for parameter in parameters], ascent)
        closure()
        torch._foreach_sub_([parameter.data for parameter in parameters], ascent)
        super().step()
        return loss


class Lookahead(torch.optim.Optimizer):
    """A wrapper that never calls ``Optimizer.__init__``, so it has none of the usual attributes."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state, self.defaults = inner, inner.param_groups, inner.state, {}
        self.slow = [parameter.detach().clone() for parameter in inner.param_groups[0]["params"]]

    def state_dict(self):
        return self.inner.state_dict()

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad()

    def step(self, closure=None):
        loss = self.inner.step(closure)
        for slow, parameter in zip(self.slow, self.param_groups[0]["params"], strict=True):
            parameter.data.copy_(slow.lerp_(parameter.data, 0.5))
        return loss


CASES["Lookahead"] = lambda: Task(optimizer=lambda parameters: Lookahead(sgd(parameters)))


@case
class StateMeetsDeviceTensors(Task):
    def on_train_batch_end(self, *_):
        moment = self.trainer.optimizers[0].state[self.net[0].up.weight]["exp_avg"]
        self.note(moment.mul_(torch.full((32, 16), 0.5, device=self.device)))


# torch.func and batched autograd


@as_loss
def adapts_with_a_functional_call(self, batch):
    parameters = dict(self.net.named_parameters())
    gradients = torch.autograd.grad(self(batch).square().mean(), parameters.values(), create_graph=True)
    adapted = {name: p - 0.1 * g for (name, p), g in zip(parameters.items(), gradients, strict=True)}
    return torch.func.functional_call(self.net, adapted, (batch,)).square().mean()


@as_loss
def notes_per_sample_gradients(self, batch):
    def output(parameters, sample):
        return torch.func.functional_call(self.net.eval(), parameters, (sample,)).sum()

    parameters = {name: parameter.detach() for name, parameter in self.net.named_parameters()}
    self.note(torch.func.vmap(torch.func.grad(output), (None, 0))(parameters, batch[:3])["0.up.bias"])
    return self(batch).square().mean()


@as_loss
def penalises_jacrev(self, batch):
    return torch.func.vmap(torch.func.jacrev(self.net.eval()))(batch[:2]).square().mean()


@as_loss
def penalises_a_vectorised_jacobian(self, batch):
    return torch.autograd.functional.jacobian(self.net, batch[0], create_graph=True, vectorize=True).square().mean()


@case
def CompiledForwardMethods():
    net = stack(Layer, dropout=0.0)
    for layer in net:
        layer.forward = torch.compile(layer.forward, backend="aot_eager", fullgraph=True)
    return Task(net)


@pytest.mark.parametrize("name", CASES)
def test_matches_plain_lightning(name, where):
    both_ways(CASES[name], where, limit_val_batches=0)


class KeepsAnAnchor(Habit):
    def on_train_start(self):
        if not hasattr(self, "anchor"):
            self.anchor = [parameter.detach().clone() for parameter in self.parameters()]
            self.reference = [copy.deepcopy(self.net).eval().requires_grad_(False)]

    def loss(self, batch):
        drift = sum((p - anchor).square().sum() for p, anchor in zip(self.parameters(), self.anchor, strict=True))
        return super().loss(batch) + drift + F.mse_loss(self(batch), self.reference[0](batch))


@pytest.mark.streaming
def test_snapshots_of_the_weights_serve_later_runs():
    def run(trainer, module):
        trainer.fit(module)
        trainer.test(module, verbose=False)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module)

    both_ways(KeepsAnAnchor, run=run, num_sanity_val_steps=0)


@pytest.mark.streaming
def test_one_graph_for_several_blocks_is_refused_with_the_fix():
    torch.compiler.reset()
    with pytest.raises(Exception, match="Compile the blocks one by one"):
        harness.train(lambda: Task(torch.compile(stack(), backend="eager", fullgraph=True)), True)


@pytest.mark.streaming
@pytest.mark.parametrize("package", ["apex.optimizers", "bitsandbytes.optim"])
def test_an_optimizer_with_cuda_kernels_is_refused(package):
    kind = type("FusedAdam", (torch.optim.Adam,), {"__module__": package})
    with pytest.raises(ValueError, match="runs CUDA kernels"):
        harness.train(lambda: Task(optimizer=kind), True)
