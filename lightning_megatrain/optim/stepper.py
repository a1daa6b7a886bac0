"""Steps what the fp32 Adam kernel cannot: Muon, packed weights and state, and gradients that arrive in parts.

Adam is bound by memory, so its gradient goes to the host. Muon needs matrix products, so its momentum goes to the
device and comes back with the update, which the host adds to the weight.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Adam, Muon, Optimizer

from ..config import MegaTrainConfig
from ..engine.engine import Engine
from ..engine.packed import Packed, store_of
from ..memory.codecs import BY_SETTING, INT4, INT8, LOG8, PLAIN, Codec
from ..memory.layout import is_dense, laid_out_as
from ..memory.link import Upload
from ..memory.noise import fresh_seed
from ..memory.store import Store, combine, run
from . import muon
from .adam import has_step_hooks, steps_as
from .adam_kernel import AdamScalars
from .gradients import Collected, collect
from .momentum import Momentum, factor_count
from .muon import ADAM, MATRIX
from .muon_adam import MuonAdam
from .packed_adam_kernel import PartScalars, packed_adam, packed_adam_twin
from .state import States, is_packed
from .transport import Transport


def is_known(optimizer: Optimizer) -> bool:
    """Whether we would do just what ``optimizer.step`` does, with no hook to watch it."""
    return any(steps_as(optimizer, kind) for kind in (Adam, Muon, MuonAdam)) and not has_step_hooks(optimizer)


@dataclass(eq=False)
class Member:
    """One parameter of the optimizer."""

    parameter: Tensor
    group: dict[str, Any]
    route: str
    index: int

    @property
    def matrices(self) -> tuple[int, int, int]:
        return muon.matrices(self.parameter.shape, self.route)


@dataclass
class Job:
    """One gradient, or one part of it, on its way into the state."""

    member: Member
    gradient: Tensor | Upload | None
    """None to finish a step whose parts are all in."""
    scale: float
    last: bool
    momentum: list[Upload]


class Stepper:
    """Use as host, without grad."""

    def __init__(self, engine: Engine, optimizer: Optimizer, config: MegaTrainConfig) -> None:
        self._engine, self.optimizer, self._config = engine, optimizer, config
        self._states, self._transport = States(engine), Transport(engine)
        self._parts: dict[int, int] = {}
        """How many parts of this step's gradient each parameter's state holds."""
        self._updated: list[Callable[[], None]] = []
        self.accumulates = False

    def members(self) -> list[Member]:
        default = MATRIX if isinstance(self.optimizer, Muon) else ADAM
        entries = [
            (parameter, group, route)
            for group in self.optimizer.param_groups
            for parameter, route in zip(group["params"], group.get("routes") or _repeat(default, group), strict=True)
        ]
        return [Member(*entry, index) for index, entry in enumerate(entries)]

    def can_step(self, member: Member) -> bool:
        parameter, group = member.parameter, member.group
        ordinary = isinstance(parameter, Packed) or type(parameter).__torch_dispatch__ is Tensor.__torch_dispatch__
        if not ordinary or torch.nn.parameter.is_lazy(parameter) or parameter.layout is not torch.strided:
            return False
        if self._engine.weights is not None and self._engine.weight_of(parameter) is None:
            return False
        if parameter.dtype not in PLAIN or not parameter.numel() or group.get("amsgrad") or group.get("differentiable"):
            return False
        return is_dense(parameter)

    def takes(self, member: Member) -> bool:
        """Whether it is ours to step. If not, it goes to the fp32 kernel or to the optimizer's own code."""
        if not self.can_step(member):
            return False
        if member.route != ADAM and self._engine.weights is not None:
            return True
        return bool(self.codec(member)) or self._rounds_at_random(member) or id(member.parameter) in self._parts

    def _rounds_at_random(self, member: Member) -> bool:
        in_16_bits = self._config.weights != "native" and member.parameter.dtype is torch.bfloat16
        return in_16_bits or isinstance(member.parameter, Packed)

    def codec(self, member: Member) -> Codec | None:
        """Of its state. Rounding to 4 bits once for each micro-batch would lose more than Muon gains."""
        codec = BY_SETTING[self._config.state] if member.parameter.dim() >= 2 else None
        too_often = self.accumulates and self._config.gradients == "fold"
        if codec is INT4 and (member.route == ADAM or too_often or not factor_count(member.matrices)):
            return INT8
        return codec

    def state_bytes(self, member: Member) -> int:
        count, codec = member.parameter.numel(), self.codec(member) if self.can_step(member) else None
        if codec is None:
            return member.parameter.nbytes * (1 if member.route != ADAM else 3 if member.group["amsgrad"] else 2)
        if member.route == ADAM:
            return INT8.size(count) + LOG8.size(count)
        return codec.size(count) + (INT8.size(factor_count(member.matrices)) if codec is INT4 else 0)

    def unpack_what_is_not_ours(self) -> None:
        """State that was packed under other settings."""
        for member in self.members():
            state = self.optimizer.state.get(member.parameter, {})
            if is_packed(state) and not (self.can_step(member) and self.codec(member)):
                if member.route == ADAM:
                    self._states.moments(member.parameter, state, packed=False)
                else:
                    self._states.momentum(member.parameter, state, member.matrices, None)

    def _momentum(self, member: Member) -> Momentum:
        state = self.optimizer.state[member.parameter]
        return self._states.momentum(member.parameter, state, member.matrices, self.codec(member))

    # A whole step, from gradients that were kept

    def remaining(self) -> list[tuple[Member, Collected | None]]:
        """What the update has yet to step."""
        found = []
        for member in filter(self.takes, self.members()):
            gradient = next(iter(collect(self._engine, [member.parameter])), None)
            if id(member.parameter) in self._parts if gradient is None else gradient.tensor.layout is torch.strided:
                found.append((member, gradient))
        return found

    def step(self, remaining: list[tuple[Member, Collected | None]]) -> None:
        try:
            waiting = None
            for member, gradient in remaining:
                tensor: Any = gradient and gradient.tensor.detach()
                if tensor is not None and member.route != ADAM:
                    tensor = self._transport.fetch(tensor if is_dense(tensor) else tensor.contiguous())
                job = self.prepare(member, tensor, gradient.scale if gradient else 1.0, last=True)
                if waiting is not None:  # This one's uploads now overlap the work of the one before.
                    self.run(waiting)
                waiting = job
            if waiting is not None:
                self.run(waiting)
        finally:
            self.finish()

    # One job

    def prepare(self, member: Member, gradient: Tensor | Upload | None, scale: float, *, last: bool) -> Job:
        """Start the uploads that a job needs."""
        stores = [] if member.route == ADAM else self._momentum(member).stores
        return Job(member, gradient, scale, last, [self._transport.fetch(store.data) for store in stores])

    def run(self, job: Job) -> None:
        """At most once for each parameter, until :meth:`finish`."""
        key = id(job.member.parameter)
        opens, parts = key not in self._parts, self._parts.pop(key, 0) + (job.gradient is not None)
        if not job.last:
            self._parts[key] = parts
        self._transport.make_room()
        with torch._C._DisableAutocast():
            if job.member.route == ADAM:
                self._adam(job, opens, parts)
            else:
                self._muon(job, opens)

    def finish(self) -> None:
        """Wait until the results of all jobs are in place."""
        try:
            self._transport.finish()
        finally:
            while self._updated:
                self._updated.pop()()

    def _open_weight(self, member: Member) -> tuple[Store, int | None, Store | None]:
        """Get it ready to be written. Returns its store, the seed of its rounding, and the mirror to write as well."""
        parameter, weight = member.parameter, self._engine.weight_of(member.parameter)
        mirror = None
        if weight is None:
            torch.autograd.graph.increment_version(parameter)
        else:
            weight.refresh()
            weight.before_write()
            is_wanted = weight.gradient.in_mirror and weight.weights.policy.keeps_gradients
            mirror = None if is_wanted or weight.store is not None else weight.mirror
            weight.is_being_updated = True
            self._updated.append(functools.partial(weight.after_update, mirror is not None))
        seed = fresh_seed("weight", member.index) if self._rounds_at_random(member) else None
        return store_of(parameter), seed, None if mirror is None else Store.over(mirror)

    def _adam(self, job: Job, opens: bool, parts: int) -> None:
        member, state = job.member, self.optimizer.state[job.member.parameter]
        first, second = self._states.moments(member.parameter, state, packed=self.codec(member) is not None)
        step = float(state["step"]) + 1
        scalars = AdamScalars.of(member.group, step, job.scale)
        both = scalars, PartScalars.of(scalars, step, opens=opens, parts=parts, last=job.last)
        numbers = [tuple(map(np.float32, each)) for each in both]
        weight, seed, mirror = self._open_weight(member) if job.last else (None, None, None)
        seeds = seed, fresh_seed("first", member.index), fresh_seed("second", member.index), None, None
        state["step"] += job.last

        def consume(gradient: Store | None) -> None:
            span = gradient.span if gradient else slice(0, first.count)
            w, m, v, copy = (store and store.part(span) for store in (weight, first, second, mirror))
            stores = list(zip((w, m, v, gradient, copy), seeds, strict=True))
            run(packed_adam, packed_adam_twin, stores, numbers, self._engine.workers)

        assert not isinstance(job.gradient, Upload)
        gradient = None if job.gradient is None else laid_out_as(job.gradient, member.parameter)
        if gradient is None or gradient.device == first.data.device:
            consume(None if gradient is None else Store.over(gradient))
        else:
            self._transport.send(gradient, consume, member.index)

    def _muon(self, job: Job, opens: bool) -> None:
        member, group, shape = job.member, job.member.group, job.member.matrices
        at_home = self._momentum(member).stores
        stores = [store.with_data(upload.claim()) for store, upload in zip(at_home, job.momentum, strict=True)]
        given = job.gradient.claim() if isinstance(job.gradient, Upload) else job.gradient
        gradients = None if given is None else given.reshape(shape)
        scale, seed = -job.scale if group.get("maximize") else job.scale, fresh_seed("momentum", member.index)
        if not (opens and job.last):
            group = muon.without_lookahead(group)
        updates = []
        for span, momentum in Momentum(shape, *stores).chunks():
            values = gradient = momentum.load()
            if gradients is not None:
                gradient = gradients[span].float() if scale == 1 else gradients[span].float() * scale
                rate = 1 - group["momentum"]
                values = values.lerp_(gradient, rate) if opens else values.add_(gradient, alpha=rate)
                momentum.save(values, seed)
            if job.last:
                updates.append(muon.direction(gradient, values, group))
            del values, gradient
        for store, home in zip(stores, at_home, strict=True):
            self._transport.put_back(store.data, home.data)
        if job.last:
            self._apply(member, updates[0] if len(updates) == 1 else torch.cat(updates))

    def _apply(self, member: Member, update: Tensor) -> None:
        parameter, group = member.parameter, member.group
        update = laid_out_as(update.reshape(parameter.shape), parameter)
        weight, seed, mirror = self._open_weight(member)
        keep, rate = 1 - float(group["lr"]) * group["weight_decay"], -muon.step_size(group, *member.matrices[1:])

        def consume(part: Store) -> None:
            copy, workers = mirror and mirror.part(part.span), self._engine.workers
            combine(weight.part(part.span), part, keep, rate, seed=seed, mirror=copy, workers=workers)

        self._transport.send(update, consume, member.index)


def _repeat(route: str, group: dict[str, Any]) -> list[str]:
    return [route] * len(group["params"])
