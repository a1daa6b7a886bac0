"""Trains a module under plain Lightning and under the strategy, and compares everything that a run leaves behind."""

import contextlib
import copy
import functools
import gc
import importlib.metadata
import logging
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.fabric.utilities import registry
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_megatrain import MegaTrainStrategy

ROOT = Path(__file__).parent.parent
QUIET = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
LEANEST = dict(activations="recompute", resident_blocks=0)
FORCED = dict(LEANEST)
"""What a streamed run gets by default. ``pytest --auto`` changes it."""
AUTO = dict(activations="auto", resident_blocks="auto")
WORLD = dict(devices=1, num_nodes=1)
"""Each process of a crew changes it."""
ALONE = dict(devices=1, num_nodes=1)

_device = torch.device("cpu")


def use_device(name, index=0):
    global _device
    if name == "sim":
        import simdevice.accelerator  # noqa: F401
    elif name == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError("--device cuda needs a CUDA device, and torch sees none.")
        torch.backends.cudnn.allow_tf32 = False
        if "DRYCUDA_VALUES" in os.environ:  # A dry run computes no values for the kernels that TorchScript fuses.
            torch._C._jit_set_texpr_fuser_enabled(False)
        torch.use_deterministic_algorithms(True, warn_only=True)
    _device = torch.device(name) if name == "cpu" else torch.device(name, index)
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def quieten():
    # Each Trainer would read every installed package's metadata again.
    registry.entry_points = functools.cache(importlib.metadata.entry_points)
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)


def device(where="device"):
    return _device if where == "device" else torch.device("cpu")


def is_on_ranks():
    return WORLD["devices"] * WORLD["num_nodes"] > 1


def is_dry():
    """Whether CUDA is drycuda's, which has no NCCL and computes no Triton kernel's values."""
    return _device.type == "cuda" and "DRYCUDA_VALUES" in os.environ


def synchronize():
    if _device.type != "cpu":
        torch.accelerator.synchronize()


def cuda_or_cpu(runs_triton=False):
    """A ``where`` for what the simulated device cannot compile. A dry run computes no values for Triton's kernels."""
    return "device" if _device.type == "cuda" and not (runs_triton and is_dry()) else "cpu"


def reset_device():
    if _device.type == "sim":
        import simdevice

        simdevice.configure()
        simdevice.reset_counters()


def latest_host():
    """On the simulated device, put off each job of the lane until somebody waits for it."""
    if _device.type != "sim":
        return contextlib.nullcontext()
    from simdevice.host_time import virtual_host

    return virtual_host()


def allocated():
    """Device memory in use, less the workspaces that cuBLAS keeps."""
    gc.collect()
    if _device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()
    return 0 if _device.type == "cpu" else torch.accelerator.memory_allocated()


def cap_device(size):
    """Leave ``size`` bytes of the simulated device free."""
    import simdevice

    simdevice.configure(memory_bytes=allocated() + int(size))


def short_of_ram():
    """The system has nothing to spare beyond the plan, so gradients are not kept after their update."""
    return mock.patch("lightning_megatrain.engine.gradient.available_host_bytes", lambda: 0)


def peak_of(function):
    allocated()
    probe = torch.ones(8, 8, device=_device)
    torch.nn.functional.linear(probe, probe, probe[0]) @ probe  # cuBLAS takes its workspaces again.
    base = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    function()
    return torch.accelerator.max_memory_allocated() - base


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("megatrain")]


class PlainRanks(DDPStrategy):
    def determine_ddp_device_ids(self):
        return super().determine_ddp_device_ids() if self.root_device.type == "cuda" else None


def make_trainer(streamed, where="device", settings=None, **options):
    place, options = device(where), WORLD | options
    if streamed:
        strategy = MegaTrainStrategy(**(FORCED if where == "device" else {}) | (settings or {}))
    elif options["devices"] * options["num_nodes"] > 1:
        strategy = PlainRanks(find_unused_parameters=True)
    else:
        strategy = SingleDeviceStrategy(place)
    limits = {} if {"max_steps", "max_epochs"} & options.keys() else {"max_epochs": 1}
    return L.Trainer(accelerator=place.type, strategy=strategy, **QUIET | limits | options)


class Task(L.LightningModule):
    """Trains ``net`` on a few fixed batches. Subclasses override ``loss``, and ``note`` whatever else should match."""

    width = 16

    def __init__(self, net=None, batches=None, optimizer=None):
        super().__init__()
        self.net = stack() if net is None else net
        self.batches = [torch.randn(24, self.width) for _ in range(4)] if batches is None else batches
        self.optimizer = optimizer or adamw
        self.notes = []

    @torch.compiler.disable
    def note(self, value):
        self.notes.append(value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value)

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return (self(batch).float() - 0.5).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.note(loss)
        return loss

    def train_dataloader(self):
        return DataLoader(self.batches, batch_size=None)

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


class Validated:
    """Adds the other three loops to a task."""

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.note(loss)
        self.log("val_loss", loss, batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.loss(batch)

    def val_dataloader(self):
        return DataLoader(self.batches[:2], batch_size=None)

    test_dataloader = predict_dataloader = val_dataloader


class Layer(nn.Module):
    def __init__(self, width=16, dropout=0.1):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.drop(torch.tanh(self.up(self.norm(x)))))


def stack(layer=Layer, depth=3, **options):
    return nn.Sequential(*(layer(**options) for _ in range(depth)))


def adamw(parameters):
    # With the default eps, Adam turns the rounding noise in a gradient that should be zero into whole steps.
    return torch.optim.AdamW(parameters, lr=1e-3, eps=1e-4, weight_decay=0.1)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.02, momentum=0.9, weight_decay=0.01)


@dataclass
class Outcome:
    module: L.LightningModule
    trainer: L.Trainer
    record: dict


def fit(trainer, module):
    trainer.fit(module)


def train(build, streamed, where="device", settings=None, run=fit, **options):
    torch.manual_seed(0)
    module = build()
    trainer = make_trainer(streamed, where, settings, **copy.deepcopy(options))
    returned = run(trainer, module)
    record = {
        "notes": module.notes,
        "returned": returned,
        "state": module.state_dict(),
        "buffers": dict(module.named_buffers()),
        "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "next draws": [torch.rand(3), torch.rand(3, device=device(where)).cpu()],
    }
    return Outcome(module, trainer, record)


TO_ROUNDING = dict(rtol=1e-4, atol=2e-6)
EXACT = dict(rtol=0, atol=0)
# For several Adam steps in 16 bits. The kernel's weights differ from torch's in the last bit, which now and then rounds
# a weight to the other 16-bit neighbour, and later gradients then differ by 16-bit rounding. So: a tenth of one step
# for weights, and two roundings of their largest element for the moments. Tests of one step, and with SGD, hold the
# rest.
TO_16_BIT_ROUNDING = dict(rtol=1e-3, atol=1e-4, moments=2**-6)


def both_ways(build, where="device", settings=None, run=fit, tolerance=TO_ROUNDING, oracle=None, **options):
    """Assert that the strategy gives what plain Lightning does, and leaves a plain module. Returns its outcome.

    ``oracle`` has options for plain Lightning's Trainer alone.
    """
    plain = train(build, False, where, settings, run, **options | (oracle or {}))
    ours = train(build, True, where, settings, run, **options)
    assert ours.record["notes"] or ours.record["returned"] is not None, "the run recorded nothing"
    assert_same(ours.record, plain.record, tolerance)
    assert_plain(ours.module, plain.module)
    return ours


def assert_same(actual, expected, tolerance=TO_ROUNDING, path=""):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], tolerance, f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, tolerance, f"{path}/{index}")
    elif isinstance(expected, torch.Tensor | float):
        if is_identical(actual, expected):
            return
        tolerance = dict(tolerance)
        if (moments := tolerance.pop("moments", None)) and "/exp_avg" in path:
            tolerance = dict(rtol=0, atol=moments * expected.abs().max().item())
        torch.testing.assert_close(
            actual, expected, check_device=False, equal_nan=True, msg=lambda text: f"{path}: {text}", **tolerance
        )
    else:
        assert actual == expected, path


def is_identical(actual, expected):
    """A tenth of the time of ``assert_close``."""
    are_plain = type(actual) is type(expected) is torch.Tensor and actual.layout is expected.layout is torch.strided
    is_alike = are_plain and (actual.dtype, actual.device) == (expected.dtype, expected.device)
    return is_alike and actual.is_cpu and torch.equal(actual, expected)


def distance(ours, plain, build):
    """How far apart two runs' weights ended, over how far the plain one moved them."""
    torch.manual_seed(0)
    weights = (
        torch.cat([p.detach().float().flatten() for p in m.parameters()]) for m in (ours.module, plain.module, build())
    )
    a, b, start = weights
    return ((a - b).norm() / (b - start).norm()).item()


def assert_plain(module, twin):
    for parameter, other in zip(module.parameters(), twin.parameters(), strict=True):
        assert type(parameter) is type(other) and parameter.is_cpu
    for ours, theirs in zip(module.modules(), twin.modules(), strict=True):
        left_by_ddp = {"forward", "training_step", "validation_step"} if theirs is twin and is_on_ranks() else set()
        assert vars(ours).keys() - left_by_ddp == vars(theirs).keys() - left_by_ddp
    assert all(buffer.is_cpu for buffer in module.buffers())
    assert not our_threads()


has_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
CAPTURE = dict(capture_output=True, text=True, timeout=600)


def child_environment():
    startup = [ROOT / "tests" / "drycuda" / "startup"] if "DRYCUDA_VALUES" in os.environ else []
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*startup, ROOT, ROOT / "tests"]))}
