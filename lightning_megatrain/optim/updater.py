"""Takes over ``step`` on the user's optimizer objects for one run, so that they work on host tensors."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import _disable_current_modes

from ..engine.engine import Engine
from ..engine.host_ops import OnHost
from ..engine.modes import as_host, as_user
from ..engine.nested import tensors_in
from ..engine.weight import Weight
from . import gradients
from .adam import AdamUpdate, has_step_hooks, is_stock_adam
from .interrupts import DeferredInterrupt

_DEVICE_ONLY = ("apex.", "bitsandbytes.", "deepspeed.ops.adam.fused_adam", "transformer_engine.")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Updater:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._exit = contextlib.ExitStack()
        self._taken: list[Optimizer] = []
        self.is_torn = False
        """An update has started to change weights and has not finished."""

    def take_over(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer) or any(optimizer is taken for taken in self._taken):
            return
        self._taken.append(optimizer)
        self._exit.enter_context(self._wrapped(optimizer, "step", self._step))
        if self._engine.weights is not None:
            _refuse_device_only(optimizer)
            self._exit.enter_context(self._wrapped(optimizer, "load_state_dict", self._load_state))
            self._bring_state_home(optimizer)

    @contextlib.contextmanager
    def _wrapped(self, optimizer: Optimizer, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
        """On the instance and as a bound method, which is what a scheduler expects when it wraps ``step`` too."""
        original, had_own = getattr(optimizer, name), name in vars(optimizer)
        active = [replacement]

        @functools.wraps(getattr(original, "__func__", original))
        def method(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return active[0](optimizer, original, *args, **kwargs) if active else original(*args, **kwargs)

        bound = vars(optimizer)[name] = types.MethodType(method, optimizer)
        try:
            yield
        finally:
            active.clear()
            if vars(optimizer).get(name) is bound:
                del vars(optimizer)[name]
                if had_own:
                    vars(optimizer)[name] = original

    def _load_state(self, optimizer: Optimizer, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with as_host():  # It moves the state to each parameter's device.
            load(*args, **kwargs)
        self._bring_state_home(optimizer)

    def _bring_state_home(self, optimizer: Optimizer) -> None:
        with as_host():
            for parameter, state in optimizer.state.items():
                if isinstance(parameter, Tensor) and parameter.is_cpu and isinstance(state, dict):
                    state.update({name: value.cpu() for name, value in state.items() if isinstance(value, Tensor)})

    def _step(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Call the optimizer's own ``step`` as host, with a closure that ends by getting the update ready.

        For Adam that closure runs the kernel as well, and the optimizer then finds no gradient for what is done.
        """
        uses_kernel = is_stock_adam(optimizer)
        set_aside: list[tuple[Tensor, Tensor | None]] = []
        interrupt = DeferredInterrupt()
        # The user's own code may bring in device tensors, such as the loss, and may draw random numbers.
        weights = self._engine.weights
        mixes = OnHost(weights) if weights is not None and not uses_kernel and _runs_user_code(optimizer) else None

        def evaluate() -> Any:
            loss = None
            if closure is not None:
                self._announce_writes(self._weights(optimizer) if self.is_torn else [])
                with as_user(), _disable_current_modes() if mixes else contextlib.nullcontext():
                    loss = closure()
            interrupt.defer()
            update = AdamUpdate(self._engine, optimizer) if uses_kernel else None
            done = {id(parameter) for parameter in update.parameters} if update else set()
            self._hand_over([weight for weight in self._weights(optimizer) if id(weight.parameter) not in done])
            self.is_torn = True
            if update:
                update.apply()
                for parameter in update.parameters:
                    set_aside.append((parameter, parameter.grad))
                    parameter.grad = None
            return loss

        was_torn, self.is_torn = self.is_torn, False
        with as_host(), contextlib.closing(interrupt):
            try:
                if uses_kernel:
                    result = step(*args, closure=evaluate, **kwargs)
                elif closure is None:
                    evaluate()
                    with mixes or contextlib.nullcontext():
                        result = step(*args, **kwargs)
                else:
                    self._hand_over(self._weights(optimizer))
                    with mixes or contextlib.nullcontext():
                        result = step(evaluate, *args, **kwargs) if args else step(closure=evaluate, **kwargs)
                self.is_torn = False
            finally:
                self.is_torn |= was_torn
                for parameter, gradient in set_aside:
                    parameter.grad = gradient
                if not uses_kernel:  # It may have written through ``.data``, or with a fused kernel.
                    self._announce_writes(self._weights(optimizer))
            self._mark_spent(optimizer)
            if weights is not None:
                weights.policy.updates += 1
                for tensor in tensors_in(list(optimizer.state.values())):
                    self._engine.share_state(tensor)
        return result

    def _weights(self, optimizer: Optimizer) -> list[Weight]:
        return list(filter(None, map(self._engine.weight_of, parameters_of(optimizer))))

    def _hand_over(self, weights: list[Weight]) -> None:
        """Get weights ready for the optimizer's own code."""
        self._announce_writes([weight for weight in weights if weight.gradient.settle() is not None])

    def _announce_writes(self, weights: list[Weight]) -> None:
        for weight in weights:
            if weight.parameter.requires_grad or weight.parameter.grad is not None:
                weight.before_write()

    def _mark_spent(self, optimizer: Optimizer) -> None:
        for weight in self._weights(optimizer):
            weight.gradient.spent = weight.gradient.is_hidden

    def skip(self, optimizer: Optimizer) -> None:
        """The step overflowed, and its gradients will be zeroed unused."""
        self._mark_spent(optimizer)

    def clip_by_norm(self, optimizer: Optimizer, limit: float) -> None:
        with as_host(), torch.no_grad():
            gradients.clip_by_norm(self._engine, parameters_of(optimizer), limit)

    def clip_by_value(self, optimizer: Optimizer, limit: float) -> None:
        with as_host():
            gradients.clip_by_value(self._engine, parameters_of(optimizer), limit)

    def unscale(self, optimizer: Optimizer, scale: float) -> bool:
        with as_host():
            return gradients.unscale(self._engine, parameters_of(optimizer), scale)

    def close(self) -> None:
        self._exit.close()
        self._taken.clear()


def _runs_user_code(optimizer: Optimizer) -> bool:
    return has_step_hooks(optimizer) or not type(optimizer).__module__.startswith("torch.optim.")


def _refuse_device_only(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    if any(group.get("capturable") for group in optimizer.param_groups):
        raise ValueError(
            f"{name}(capturable=True) needs its parameters on the device, and megatrain steps them on the host. "
            "Pass capturable=False."
        )
    if any(kind.__module__.startswith(_DEVICE_ONLY) for kind in type(optimizer).__mro__):
        raise ValueError(
            f"{type(optimizer).__module__}.{name} runs CUDA kernels, and megatrain steps parameters on the host. "
            "Return torch.optim.AdamW, or another optimizer that works on CPU tensors."
        )
