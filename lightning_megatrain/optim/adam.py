"""Steps the user's own Adam or AdamW with the host kernel, on its usual state."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ..engine.engine import Engine
from ..memory.arena import Purpose
from ..memory.layout import is_dense, same_layout
from ..memory.system import return_freed_memory
from .adam_kernel import AdamScalars, adam_tasks
from .gradients import Collected, collect


def steps_as(optimizer: Optimizer, stock: type[Optimizer]) -> bool:
    """Whether it inherits the stock class's step. The profiler and ``torch.compile`` wrap that on each subclass."""
    return isinstance(optimizer, stock) and all(
        inspect.unwrap(getattr(type(optimizer), name)) is inspect.unwrap(getattr(stock, name))
        for name in ("step", "_init_group")
        if hasattr(stock, name)
    )


def has_step_hooks(optimizer: Optimizer) -> bool:
    # A wrapper around another optimizer may not have called ``Optimizer.__init__``.
    own = any(getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post"))
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


class AdamUpdate:
    """One step. Making it changes no value, so an error there leaves the last step whole. Use as host."""

    def __init__(self, engine: Engine, optimizer: Optimizer, offered: Iterable[tuple[Tensor, dict[str, Any]]]) -> None:
        """``offered`` is parameters, each with its group."""
        self._engine, self._optimizer = engine, optimizer
        self._tasks: list[Callable[[], None]] = []
        self._taken: list[tuple[Collected, dict[str, Any], bool]] = []
        self._moved_state = False
        addresses = set()
        for parameter, group in offered:
            if group["amsgrad"] or group["differentiable"] or group["betas"][0] <= 0.5:
                continue  # Below one half, torch's lerp takes another formula.
            for gradient in collect(engine, [parameter]):
                suits = gradient.suits_kernels and type(parameter).__torch_dispatch__ is Tensor.__torch_dispatch__
                if suits and is_dense(parameter) and same_layout(parameter, gradient.tensor):
                    if parameter.data_ptr() not in addresses:  # Two threads must not write one tensor.
                        self._plan(gradient, group)
                    addresses.add(parameter.data_ptr())
        if self._moved_state:
            return_freed_memory()

    @property
    def parameters(self) -> list[Tensor]:
        """Those that the kernel takes. The optimizer steps the others itself."""
        return [gradient.parameter for gradient, _, _ in self._taken]

    def _plan(self, gradient: Collected, group: dict[str, Any]) -> None:
        parameter, weight = gradient.parameter, self._engine.weight_of(gradient.parameter)
        state = self._optimizer.state.get(parameter) or {"step": torch.zeros((), dtype=torch.float32, device="cpu")}
        first, second = (self._moment(state, name, parameter) for name in ("exp_avg", "exp_avg_sq"))
        mirror = weight.mirror if weight else None
        if weight and mirror is gradient.tensor and weight.weights.policy.keeps_gradients:
            mirror = None
        scalars = AdamScalars.of(group, float(state["step"]) + 1, gradient.scale)
        self._tasks += adam_tasks(parameter, gradient.tensor, first, second, mirror, scalars)
        self._taken.append((gradient, state, mirror is not None))

    def _moment(self, state: dict[str, Any], name: str, parameter: Tensor) -> Tensor:
        """In an arena, also after a checkpoint was loaded. See Note [Shared mappings]."""
        moment = state.get(name)
        if moment is None or not self._engine.memory.owns(moment) or not same_layout(moment, parameter):
            state[name] = self._engine.memory.empty_like(parameter, torch.float32, Purpose.STATE)
            if moment is not None:
                state[name].copy_(moment)
                self._moved_state = True
        return state[name]

    def apply(self) -> None:
        weights = [self._engine.weight_of(parameter) for parameter in self.parameters]
        for weight in weights:
            if weight is not None:
                weight.before_write()
        self._engine.workers.run(self._tasks)
        for weight, (gradient, state, mirror_written) in zip(weights, self._taken, strict=True):
            state["step"] += 1
            self._optimizer.state[gradient.parameter] = state
            if weight is None:
                torch.autograd.graph.increment_version(gradient.parameter)
            else:
                weight.after_update(mirror_written)
