"""The strategy: where Lightning's loops meet the engine."""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import pytorch_lightning
import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.fabric.utilities.init import _EmptyInit
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from ..config import PRESETS, ConfigSource, resolve_config, strategy_name
from ..files.atomic import local_path
from ..memory import scratch
from ..memory.seeds import start_batch
from ..models.building import built_in_a_file
from ..models.from_pretrained import streamed_loading
from ..models.restoring import Releasing, prepare_module
from ..optim.fold import Accumulation
from ..optim.muon_adam import turn_into_muon
from ..optim.stock import steps_as
from ..proxy.device_draws import drawing_on
from ..runtime import Runtime
from . import checkpoints, refusals, watchers
from .checkpoint_io import StreamingCheckpointIO, read_only
from .hint import Hint
from .loops import preceded
from .parallel import become_parallel
from .precision import on_host

_Base = SingleDeviceStrategy if TYPE_CHECKING else object

_TORN = "An error interrupted an optimizer step, so some weights have been updated and others have not."
_torn_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_thawed: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
"""The names of parameters that were unfrozen or written during a run, and are never rounded as frozen ones again."""


class _MegaTrain(_Base):  # type: ignore[misc, valid-type]
    """All the behaviour. Each of Lightning's two namespaces needs it on a base class of its own."""

    strategy_name = "megatrain"
    model: Any
    _checkpoint_io: Any
    _namespace: Any
    _parallel_devices: Sequence[torch.device] = (torch.device("cpu"),)
    _layer_sync: Any = None
    cluster_environment: Any = None
    num_nodes = 1
    _runtime: Runtime | None = None
    _hint: Hint | None = None
    _source = "The checkpoint"
    _summarised: weakref.ref[nn.Module] | None = None

    # Devices and plugins

    @property
    def parallel_devices(self) -> list[torch.device] | None:
        """Always None, so that each Trainer chooses the device, and then tells us by setting this."""
        return None

    @parallel_devices.setter
    def parallel_devices(self, devices: Sequence[torch.device]) -> None:
        self._parallel_devices = [torch.device(device) for device in devices]
        self._root_device = self._parallel_devices[0]

    def _configure_launcher(self) -> None:
        """The Trainer's last call, after it has set the devices, the machines and the cluster."""
        if len(self._parallel_devices) * self.num_nodes == 1:
            self.cluster_environment = None  # The next Trainer would take it for the user's choice.
        else:
            become_parallel(self, _MegaTrain)
            self.set_world_ranks()
            self._configure_launcher()

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        if isinstance(accelerator, pytorch_lightning.accelerators.Accelerator) and self._namespace is pl:
            self.__class__ = _StandaloneStrategy

    @property
    def precision_plugin(self) -> Any:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        self._precision_plugin = None if plugin is None else on_host(plugin)

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        kinds = [type(optimizer) for optimizer in optimizers]
        if self._runtime is not None:
            refusals.check_optimizers(self.config, optimizers)
            for optimizer in optimizers:
                if self.config.optimizer == "muon" and steps_as(optimizer, Adam):
                    turn_into_muon(optimizer, self.lightning_module)
        self._namespace.strategies.Strategy.optimizers.fset(self, optimizers)
        if self._runtime is not None:
            for optimizer, kind in zip(optimizers, kinds, strict=True):
                self._runtime.take_over(optimizer, kind)

    # Setup and teardown

    def setup_environment(self) -> None:
        super().setup_environment()
        trainer = self.lightning_module.trainer
        places = self.config.disk, getattr(trainer.checkpoint_callback, "dirpath", None), trainer.default_root_dir
        scratch.preferred[:] = [path for place in places if place and (path := local_path(place))]
        # Their copy of the model follows the module's device unless they are given one.
        for callback in self._averaging_callbacks():
            if callback._device is None and self.root_device.type != "mps":
                callback._device = torch.device("cpu")

    def _averaging_callbacks(self) -> list[Any]:
        kinds = self._namespace.callbacks.WeightAveraging, self._namespace.callbacks.StochasticWeightAveraging
        return [callback for callback in self.lightning_module.trainer.callbacks if isinstance(callback, kinds)]

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with (
            _EmptyInit(enabled=bool(empty_init)),
            torch.device("cpu"),
            self.precision_plugin.tensor_init_context(),
            built_in_a_file(self.config.disk) if self._builds_in_a_file() else contextlib.nullcontext(),
            streamed_loading(may_wait=self._builds_in_a_file() or self.world_size > 1),
            drawing_on(self.root_device),
        ):
            yield

    def _builds_in_a_file(self) -> bool:
        config = self.config
        return config.disk is not None or {config.weights, config.frozen_weights} != {"native"}

    def setup(self, trainer: Any) -> None:
        self._close_run()
        precision, fitting = self.precision_plugin, trainer.state.fn == "fit"
        self.accelerator.setup(trainer)
        precision.bind(self.root_device)
        if fitting:
            refusals.check_loop(self.config, self.lightning_module, precision, self._namespace)
        self.model = precision.convert_module(self.model)
        is_new = fitting or self._summarised is None or self._summarised() is not self.lightning_module
        runtime = self._runtime = precision.runtime = Runtime(
            self.model,
            self.root_device,
            self.config,
            cast=_cast_of(precision.precision),
            training=fitting,
            thawed=_thawed.get(self.lightning_module, ()),
            team=self._new_team(),
            say=rank_zero_info if is_new else lambda _: None,
        )
        _thawed[self.lightning_module] = runtime.formats.thawed
        self._hint = Hint(self.root_device) if runtime.streams and fitting else None
        runtime.attach()
        if fitting:
            self._go_on_from_torn_step()
            self.setup_optimizers(trainer)
            if not runtime.streams:
                _optimizers_to_device(self.optimizers, self.root_device)
        self.setup_precision_plugin()
        accumulates = trainer.accumulate_grad_batches > 1
        runtime.check_host(self.optimizers, accumulates=accumulates, zeroes=self._zeroes_after_update())
        if fitting and not self._streams_checkpoints() and trainer.checkpoint_callback is not None:
            checkpoints.check_scratch(self.model, runtime.formats)
        runtime.move_in()
        for loop, name in _boundaries(trainer):
            runtime.exit.enter_context(preceded(loop, name, runtime.governor.release))
        self._summarised = weakref.ref(self.lightning_module)

    def _new_team(self) -> Any:
        return None

    def model_to_device(self) -> None:
        if self._runtime is not None:
            self._runtime.adoption.place()

    def on_exception(self, exception: BaseException) -> None:
        if self._is_torn():
            exception.add_note(f"megatrain: {_TORN} Resume from the last checkpoint, which has been left as it was.")
        if self.config.gradients == "fold" and "modified by an inplace operation" in str(exception):
            exception.add_note(
                "megatrain: `gradients: fold` updates a weight as soon as its gradient is whole. If an earlier layer "
                "reads that weight without a gradient, set gradients='keep'."
            )

    def teardown(self) -> None:
        try:
            self._close_run()
        finally:
            # Moving meta parameters to the CPU would raise, and hide why the run was refused.
            if self.lightning_module is None or not any(p.is_meta for p in self.lightning_module.parameters()):
                super().teardown()

    def _close_run(self) -> None:
        runtime, self._runtime = self._runtime, None
        if runtime is not None:
            self.precision_plugin.runtime = None
            if self._hint is not None:
                self._hint.close()
            self._hint = None
            try:
                runtime.close()
            finally:
                if runtime.updater.is_torn:
                    _torn_modules.add(self.lightning_module)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in super().__getstate__().items()
            if name not in ("_runtime", "_hint", "_summarised")
        }

    # The step

    @property
    def gradient_norm(self) -> float:
        """What ``gradient_clip_val`` found in the last step of a running ``fit``, at no cost. Otherwise NaN."""
        return float("nan") if self._runtime is None else self._runtime.updater.gradient_norm

    def _step(self, training: bool = False) -> contextlib.AbstractContextManager[None]:
        self._let_interrupt_through()
        return self._runtime.step(training) if self._runtime else contextlib.nullcontext()

    def _let_interrupt_through(self) -> None:
        if self._runtime is not None:
            self._runtime.updater.let_interrupt_through()

    def on_train_start(self) -> None:
        loop = self.lightning_module.trainer.fit_loop.epoch_loop
        if self._runtime is not None:
            self._runtime.exit.enter_context(preceded(loop, "advance", self._before_fetch))

    def _before_fetch(self) -> None:
        """Ctrl-C has ended the DataLoader's workers too, so the fetch would fail with an error of its own."""
        self._let_interrupt_through()

    def on_train_end(self) -> None:
        self._let_interrupt_through()
        if self._hint is not None:
            self._hint.give(wait=True)

    def on_validation_start(self) -> None:
        if self._hint is not None:
            self._hint.close()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._let_interrupt_through()
        trainer = self.lightning_module.trainer
        start_batch(trainer.global_step, batch_idx)
        if self._hint is not None:
            self._hint.begin_batch(trainer.global_step, batch)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step(training=True):
            return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step():
            return super().predict_step(*args, **kwargs)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        assert self._runtime is not None
        trainer = self.lightning_module.trainer
        is_last = self.lightning_module.automatic_optimization and not trainer.fit_loop._should_accumulate()
        lands = is_last and self._zeroes_after_update()
        clip, by_value = max(float(trainer.gradient_clip_val or 0), 0), trainer.gradient_clip_algorithm == "value"
        needs_norm = bool(clip and not by_value) or getattr(self.precision_plugin, "scaler", None) is not None
        unwatched = lands and watchers.is_unwatched(self, self._namespace)
        accumulation = Accumulation(trainer.accumulate_grad_batches, clip, by_value, is_last, needs_norm, unwatched)
        with self._runtime.backward(closure_loss, accumulation, update_follows=lands):
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    def _zeroes_after_update(self) -> bool:
        return watchers.zeroes_after_update(self.lightning_module, self._namespace)

    # Checkpoints

    @property
    def checkpoint_io(self) -> Any:
        """Ours takes the place of the stock one, also inside ``AsyncCheckpointIO``."""
        stock = (type(None), self._namespace.plugins.TorchCheckpointIO)
        if type(self._checkpoint_io) in stock:
            self._checkpoint_io = StreamingCheckpointIO()
        elif not getattr(self._checkpoint_io, "_base_checkpoint_io_configured", True):
            self._checkpoint_io.checkpoint_io = StreamingCheckpointIO()
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: Any) -> None:
        self._checkpoint_io = plugin

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        is_resuming = sys._getframe(1).f_code.co_name == "resume_start"
        with read_only(is_resuming and watchers.resumes_unseen(self, self._namespace)):
            checkpoint, self._source = super().load_checkpoint(checkpoint_path, *args, **kwargs), str(checkpoint_path)
        checkpoints.thawed_in(checkpoint, self._source)  # A later format is refused before any hook has seen it.
        return checkpoint

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._finish_update()
        return super().lightning_module_state_dict()

    def _finish_update(self) -> None:
        if self._runtime is not None:
            self._runtime.updater.finish()

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        thawed = checkpoints.thawed_in(checkpoint, self._source)
        prepare_module(self.lightning_module, checkpoint["state_dict"], self._source, strict)
        _thawed.setdefault(self.lightning_module, set()).update(thawed)
        with Releasing():
            super().load_model_state_dict(checkpoint, strict)
        _torn_modules.discard(self.lightning_module)
        if self._runtime is not None:
            self._runtime.updater.forget_tear()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        pairs = zip(self.optimizers, checkpoint["optimizer_states"], strict=False)
        states = [state if watchers.loads_as_torch_does(each) else checkpoints.writable(state) for each, state in pairs]
        checkpoint = {**checkpoint, "optimizer_states": states}
        if self._runtime is None or not self._runtime.streams:
            super().load_optimizer_state_dict(checkpoint)
        else:
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
                optimizer.load_state_dict(state)
        if self._runtime is not None:
            for optimizer in self.optimizers:
                self._runtime.updater.take_in_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self._finish_update()
        if self._is_torn():
            if get_filesystem(str(filepath)).exists(str(filepath)):
                refusal = (
                    f"{_TORN} They will not replace {str(filepath)!r}. Save them under a new name if you want them."
                )
                if self._runtime is None:
                    raise RuntimeError(refusal)
                rank_zero_warn(refusal)  # An error inside ``on_exception`` would stop Lightning's teardown.
                return
            rank_zero_warn(f"{_TORN} That is the state saved to {str(filepath)!r}.")
        if self._runtime is not None:
            self._runtime.formats.notice_thawing()
            self._runtime.before_saving()
        checkpoint = checkpoints.finished(checkpoint, _thawed.get(self.lightning_module, ()))
        if self.is_global_zero and not self._streams_checkpoints():
            checkpoint = checkpoints.unpacked(checkpoint)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def _streams_checkpoints(self) -> bool:
        return type(self.checkpoint_io) is StreamingCheckpointIO

    def remove_checkpoint(self, filepath: Any) -> None:
        if not self._is_torn():
            super().remove_checkpoint(filepath)

    def _is_torn(self) -> bool:
        module = self.lightning_module
        return module is not None and (module in _torn_modules or bool(self._runtime and self._runtime.updater.is_torn))

    def _go_on_from_torn_step(self) -> None:
        if self.lightning_module in _torn_modules:
            rank_zero_warn(f"{_TORN} Training goes on from there. Pass `ckpt_path=` to go on from a whole step.")
            _torn_modules.discard(self.lightning_module)


def _cast_of(precision: str) -> torch.dtype | None:
    if not precision.endswith("mixed"):
        return None
    return torch.float16 if precision == "16-mixed" else torch.bfloat16


def _boundaries(trainer: Any) -> list[tuple[Any, str]]:
    """Where Lightning leaves its batches for the hooks of a whole epoch or loop, in which metrics are computed."""
    validation = trainer.fit_loop.epoch_loop.val_loop
    loops = [validation, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]
    return [(validation, "run"), (trainer.fit_loop, "on_advance_end"), *((loop, "on_run_end") for loop in loops)]


class MegaTrainStrategy(_MegaTrain, SingleDeviceStrategy):
    """Trains an unchanged LightningModule with its weights and optimizer state in host memory.

    Each setting is described in :class:`MegaTrainConfig`. Later sources win: the preset, then ``config`` (or else the
    file named by ``$MEGATRAIN_CONFIG``), then the keyword arguments.

    Args:
        preset: A named group of settings: ``"exact"``, ``"8bit"``, ``"muon"`` or ``"lean"``.
        config: A YAML file, a mapping or a :class:`MegaTrainConfig`.
        timeout: How long a rank waits for the others. By default DDP's 30 minutes.
    """

    _namespace = pl

    def __init__(
        self,
        preset: str = "exact",
        config: ConfigSource | None = None,
        *,
        device_memory: int | str | None = None,
        host_memory: int | str | None = None,
        blocks: str | list[str] | None = None,
        activations: str | None = None,
        resident_blocks: int | str | None = None,
        optimizer: str | None = None,
        weights: str | None = None,
        frozen_weights: str | None = None,
        state: str | None = None,
        gradients: str | None = None,
        link: str | None = None,
        compile: bool | None = None,
        disk: str | os.PathLike[str] | None = None,
        chunk_blocks: str | None = None,
        matmul: str | None = None,
        timeout: timedelta | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__()
        if timeout is not None:
            if not isinstance(timeout, timedelta) or timeout <= timedelta():
                raise ValueError(f"timeout must be a positive datetime.timedelta, but got {timeout!r}.")
            self._timeout = timeout
        settings = {
            "device_memory": device_memory,
            "host_memory": host_memory,
            "blocks": blocks,
            "activations": activations,
            "resident_blocks": resident_blocks,
            "optimizer": optimizer,
            "weights": weights,
            "frozen_weights": frozen_weights,
            "state": state,
            "gradients": gradients,
            "link": link,
            "compile": compile,
            "disk": disk,
            "chunk_blocks": chunk_blocks,
            "matmul": matmul,
        }
        given = {name: value for name, value in settings.items() if value is not None}
        self.config = resolve_config(preset, config, given | unknown)


class _StandaloneStrategy(_MegaTrain, pytorch_lightning.strategies.SingleDeviceStrategy):
    """What a :class:`MegaTrainStrategy` becomes once a ``pytorch_lightning`` Trainer has taken it."""

    _namespace = pytorch_lightning


def register_strategies() -> None:
    pytorch_lightning.strategies.Strategy.register(MegaTrainStrategy)
    for namespace in (pl, pytorch_lightning):
        for preset in PRESETS:
            description = f"Weights and optimizer state in host memory (the {preset} preset)"
            namespace.strategies.StrategyRegistry.register(
                strategy_name(preset), MegaTrainStrategy, description, override=True, preset=preset
            )
