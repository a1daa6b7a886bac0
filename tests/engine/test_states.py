"""The states of a block, a weight and a frame, driven through the runtime with no Trainer."""

import contextlib

import harness
import pytest
import torch
from harness import Layer, short_of_ram, stack
from torch import nn

from lightning_megatrain import MegaTrainConfig
from lightning_megatrain.engine.block import BindingState
from lightning_megatrain.engine.frame import FrameState
from lightning_megatrain.engine.frames import Frames
from lightning_megatrain.engine.gradient import Place
from lightning_megatrain.engine.weight import Mirror
from lightning_megatrain.optim.fold import Accumulation
from lightning_megatrain.runtime import Phase, Runtime

pytestmark = pytest.mark.streaming


class Run:
    def __init__(self, net, **settings):
        self.net, self.optimizer = net, torch.optim.AdamW(net.parameters())
        config = MegaTrainConfig(**harness.LEANEST | settings)
        self.runtime = runtime = Runtime(net, harness.device(), config, cast=torch.bfloat16)
        runtime.attach()
        runtime.take_over(self.optimizer)
        runtime.check_host([self.optimizer], accumulates=False, zeroes=True)
        runtime.move_in()

    def forward(self):
        with self.runtime.step(training=True), torch.autocast(harness.device().type, torch.bfloat16):
            return self.net(torch.randn(32, 16, device=harness.device())).float().square().mean()

    def backward(self, loss, update_follows=True, **options):
        with self.runtime.backward(loss, Accumulation(is_last=update_follows), update_follows):
            loss.backward(**options)

    def step(self):
        self.optimizer.zero_grad()
        self.backward(self.forward())
        self.optimizer.step()

    def binding(self, index):
        (binding,) = self.runtime._budgets.blocks[index].bindings.values()
        return binding


@pytest.fixture
def start():
    with contextlib.ExitStack() as runs:

        def start(net=None, **settings):
            run = Run(stack() if net is None else net, **settings)
            runs.callback(run.runtime.close)
            return run

        yield start


@pytest.fixture
def frames(monkeypatch):
    """Each block's, with its state just before the block closed."""
    found, close = [], Frames.close

    def note(self, block, recorder, *arguments):
        found.append((recorder.frame, recorder.frame.state))
        close(self, block, recorder, *arguments)

    monkeypatch.setattr(Frames, "close", note)
    return found


def test_a_run_is_in_its_backward_from_the_first_gradient_to_the_last(start):
    run, phases = start(), []
    run.net[0].up.weight.register_hook(lambda _: phases.append(run.runtime.phase))
    run.step()
    assert (phases, run.runtime.phase) == ([Phase.BACKWARD], Phase.OPEN)
    run.runtime.close()
    assert run.runtime.phase is Phase.CLOSED and all(type(p) is nn.Parameter for p in run.net.parameters())


def test_a_layer_is_observed_and_then_binds_each_weight_in_the_dtype_of_its_use(start):
    run, states = start(), []
    run.net[1].down.register_forward_hook(lambda *_: states.append(run.binding(1).state))
    run.step()
    run.step()
    assert states == [BindingState.OBSERVING, BindingState.BOUND]
    dtypes = {source.weight.name: source.dtype for source in run.binding(1).sources}
    assert dtypes == {n: torch.float32 if "norm" in n else torch.bfloat16 for n, _ in run.net[1].named_parameters("1")}


def test_a_weight_that_one_run_leaves_out_is_never_bound_again(start):
    class Skips(Layer):
        skips = False

        def forward(self, x):
            return x + self.down(self.up(x if self.skips else self.norm(x)))

    run, bound = start(stack(Skips)), []
    for skips in (False, True, False):
        run.net[0].skips = skips
        run.step()
        bound.append(len(run.binding(0).sources))
    assert bound == [6, 4, 4]


def test_a_layer_that_is_larger_than_the_window_streams_weight_by_weight(start):
    run = start()
    run.runtime._prefetcher._shrink()
    run.runtime._prefetcher._shrink()
    run.step()
    assert (run.binding(0).state, run.binding(0).sources) == (BindingState.TOO_LARGE, ())


def test_a_mirror_is_made_by_an_upload_outdated_by_a_write_and_renewed_by_the_update(start):
    run = start()
    weight = run.runtime.weights.of(run.net[0].up.weight)
    assert weight.mirror_state is Mirror.NONE
    run.forward()
    assert weight.mirror_state is Mirror.CURRENT
    run.net[0].up.weight.data.mul_(2)
    assert weight.mirror_state is Mirror.STALE
    run.step()
    run.runtime.updater.finish()
    assert weight.mirror_state is Mirror.CURRENT and torch.equal(weight.mirror, weight.host.bfloat16())
    assert run.runtime.weights.of(run.net[0].norm.weight).mirror_state is Mirror.NONE


def test_a_whole_gradient_stays_in_16_bits_until_it_is_read_or_added_to(start):
    run = start()
    gradient = run.runtime.weights.of(parameter := run.net[0].up.weight).gradient
    run.backward(run.forward())
    assert (gradient.place, gradient.hidden.dtype) == (Place.SPARE, torch.bfloat16)
    run.backward(run.forward(), update_follows=False)
    assert (gradient.place, gradient.hidden.dtype) == (Place.SUM, torch.float32)
    assert parameter.grad.abs().sum() > 0 and gradient.place is Place.NOWHERE


def test_without_room_a_gradient_lands_in_the_mirror_and_the_update_takes_it(start):
    with short_of_ram():
        run = start()
        weight = run.runtime.weights.of(parameter := run.net[0].up.weight)
        run.step()
        run.optimizer.zero_grad()
        assert weight.gradient.place is Place.NOWHERE
        run.backward(run.forward())
        assert (weight.gradient.place, weight.mirror_state) == (Place.MIRROR, Mirror.STALE)
        run.optimizer.step()
    assert (weight.gradient.place, weight.mirror_state) == (Place.LOST, Mirror.CURRENT)
    with pytest.raises(RuntimeError, match="no room to keep it"):
        parameter.grad.sum()


@pytest.mark.parametrize(
    ("activations", "state"),
    [("keep", FrameState.KEPT), ("offload", FrameState.OFFLOADED), ("recompute", FrameState.DROPPED)],
)
def test_a_frame_records_and_then_takes_the_state_that_the_plan_asks_for(start, frames, activations, state):
    loss = start(activations=activations).forward()
    assert [(before, frame.state) for frame, before in frames] == [(FrameState.RECORDING, state)] * 3
    is_on_device = [saved.tensor is not None for frame, _ in frames for saved in frame.saved()]
    assert loss.requires_grad and any(is_on_device) == (state is FrameState.KEPT)


def test_a_dropped_frame_is_restored_for_each_backward(start, frames):
    run, states = start(), []
    run.net[1].up.weight.register_hook(lambda _: states.append([frame.state for frame, _ in frames[:2]]))
    loss = run.forward()
    for _ in range(2):
        run.backward(loss, update_follows=False, retain_graph=True)
        assert all(frame.state is FrameState.DROPPED for frame, _ in frames)
    assert states == [[FrameState.DROPPED, FrameState.RESTORED]] * 2
