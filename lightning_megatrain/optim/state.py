"""Optimizer state as stores. It stays in ``optimizer.state``, under keys that name its format."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..engine.engine import Engine
from ..memory.arena import Purpose
from ..memory.codecs import INT4, INT8, LOG8, PLAIN, Codec
from ..memory.store import Store
from .momentum import Momentum, factor_count
from .muon_adam import MuonAdam
from .packed_adam_kernel import TINY

_PACKED_KEYS = {
    "exp_avg_ratio_int8": INT8,
    "exp_avg_sq_log8": LOG8,
    "momentum_buffer_int8": INT8,
    "momentum_rest_int4": INT4,
    "momentum_factors_int8": INT8,
}
_ADAM, _PACKED_ADAM = ("exp_avg", "exp_avg_sq"), ("exp_avg_ratio_int8", "exp_avg_sq_log8")
_MUON: dict[Codec | None, tuple[str, ...]] = {
    None: ("momentum_buffer",),
    INT8: ("momentum_buffer_int8",),
    INT4: ("momentum_rest_int4", "momentum_factors_int8"),
}


def is_packed(state: dict[str, Any]) -> bool:
    return not _PACKED_KEYS.keys().isdisjoint(state)


class States:
    """Makes a parameter's state, or converts what is there to the format that is asked for. Use as host."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def moments(self, parameter: Tensor, state: dict[str, Any], packed: bool) -> tuple[Store, Store]:
        keys, others = (_PACKED_ADAM, _ADAM) if packed else (_ADAM, _PACKED_ADAM)
        state.setdefault("step", torch.zeros((), dtype=torch.float32, device="cpu"))
        first, second = (self._store(parameter, state, key, parameter.numel(), Purpose.STATE) for key in keys)
        if others[0] in state:
            m, v = (_as_store(state.pop(key), key, parameter.numel()).read() for key in others)
            second.write(v)
            first.write(m / (second.read().sqrt() + TINY) if packed else m * (v.sqrt() + TINY))
        return first, second

    def momentum(
        self, parameter: Tensor, state: dict[str, Any], shape: tuple[int, int, int], codec: Codec | None
    ) -> Momentum:
        counts = parameter.numel(), factor_count(shape)
        keys = _MUON[codec]
        stores = [self._store(parameter, state, k, n, Purpose.TRANSFERS) for k, n in zip(keys, counts, strict=False)]
        momentum = Momentum(shape, *stores)
        for others in _MUON.values():
            if others != keys and others[0] in state:
                old = [_as_store(state.pop(key), key, n) for key, n in zip(others, counts, strict=False)]
                momentum.save(Momentum(shape, *old).load(), seed=0)
        return momentum

    def _store(self, parameter: Tensor, state: dict[str, Any], key: str, count: int, purpose: Purpose) -> Store:
        codec, old = _PACKED_KEYS.get(key) or PLAIN[parameter.dtype], state.get(key)
        dtype, shape = (codec.dtype, parameter.shape) if codec.dtype else (torch.uint8, (codec.size(count),))
        if old is not None and old.shape != shape:
            raise ValueError(
                f"The optimizer's {key!r} does not belong to a parameter of shape {list(parameter.shape)}."
            )
        memory = self._engine.memory
        if old is None or old.dtype is not dtype or not old.is_contiguous() or (old.is_cpu and not memory.owns(old)):
            with torch.inference_mode(False):
                if not parameter.is_cpu:
                    new = torch.zeros(shape, dtype=dtype, device=parameter.device)
                else:
                    new = memory.empty_like(torch.empty(shape, device="meta"), dtype, purpose)
            if old is not None:
                new.copy_(old)
            elif purpose is not Purpose.STATE:
                new.zero_()
            state[key] = new
        return _as_store(state[key], key, count)


def _as_store(tensor: Tensor, key: str, count: int) -> Store:
    return Store(tensor.data, _PACKED_KEYS[key], count) if key in _PACKED_KEYS else Store.over(tensor.contiguous())


def load_keeping_packed(optimizer: Optimizer, load: Callable[[Any], None], state_dict: dict[str, Any]) -> None:
    """``load_state_dict`` would cast the bytes to each parameter's dtype."""
    saved = state_dict
    if any("routes" in group for group in saved["param_groups"]) and not isinstance(optimizer, MuonAdam):
        raise ValueError(
            "This optimizer state was saved under `optimizer: muon`. Resume with that setting, or load only the "
            "weights, with `load_from_checkpoint`."
        )
    packed = {index: state for index, state in saved["state"].items() if isinstance(state, dict) and is_packed(state)}
    ordinary = {index: {k: v for k, v in state.items() if k not in _PACKED_KEYS} for index, state in packed.items()}
    load(saved | {"state": saved["state"] | ordinary} if packed else saved)
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            for key in _PACKED_KEYS.keys() & packed.get(index, {}).keys():
                optimizer.state[parameter][key] = packed[index][key].to(parameter.device)
