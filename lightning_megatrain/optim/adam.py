"""Steps the user's own Adam or AdamW with the host kernel, on its usual state."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ..engine.engine import Engine
from ..memory import pages
from ..memory.arena import Purpose
from ..memory.layout import is_dense, same_layout
from .adam_kernel import AdamScalars, adam_tasks
from .gradients import Collected
from .schedule import Update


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


class AdamPlanner:
    """Makes the updates that the fp32 kernel can do. The optimizer steps the rest itself. Use as host."""

    def __init__(self, engine: Engine, optimizer: Optimizer) -> None:
        self._engine, self._optimizer = engine, optimizer
        self._addresses: set[int] = set()
        self.moved_state = False

    def plan(self, gradient: Collected, group: dict[str, Any]) -> Update | None:
        parameter, weight = gradient.parameter, self._engine.weight_of(gradient.parameter)
        if group["amsgrad"] or group["differentiable"] or group["betas"][0] <= 0.5:
            return None  # Below one half, torch's lerp takes another formula.
        suits = gradient.suits_kernels and type(parameter).__torch_dispatch__ is Tensor.__torch_dispatch__
        if not (suits and is_dense(parameter) and same_layout(parameter, gradient.tensor)):
            return None
        if parameter.data_ptr() in self._addresses:  # Two threads must not write one tensor.
            return None
        self._addresses.add(parameter.data_ptr())
        state = self._optimizer.state.get(parameter) or {"step": torch.zeros((), dtype=torch.float32, device="cpu")}
        first, second = (self._moment(state, name, parameter) for name in ("exp_avg", "exp_avg_sq"))
        mirror = weight.mirror if weight else None
        if weight and mirror is gradient.tensor and weight.weights.policy.keeps_gradients:
            mirror = None
        scalars = AdamScalars.of(group, float(state["step"]) + 1, gradient.scale)
        tasks = list(adam_tasks(parameter, gradient.tensor, first, second, mirror, scalars))
        traffic = 6 * parameter.nbytes + gradient.tensor.nbytes + (0 if mirror is None else mirror.nbytes)

        def commit() -> None:
            state["step"] += 1
            self._optimizer.state[parameter] = state

        return Update(gradient, tasks, traffic, (first, second), mirror is not None, commit)

    def _moment(self, state: dict[str, Any], name: str, parameter: Tensor) -> Tensor:
        """In an arena, also after a checkpoint was loaded. See Note [Shared mappings]."""
        moment = state.get(name)
        if moment is None or not self._engine.memory.owns(moment) or not same_layout(moment, parameter):
            state[name] = self._engine.memory.empty_like(parameter, torch.float32, Purpose.STATE)
            if moment is not None:
                pages.copy_and_release(state[name], moment)
                self.moved_state = True
        return state[name]
