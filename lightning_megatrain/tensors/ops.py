"""What the schema and the tags of an aten op say about it, and how to run one from inside a dispatch mode."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import LAZY_KEYS, OpOverload, direct_call, is_composite, schema_of, set_key_excluded
from .nested import tensors_in

_UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_STATISTICS = ("running_mean", "running_var")
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "_int_mm", "_scaled_mm", "convolution"}
_KEEPS_HIDDEN_STATE = {"_cudnn_rnn", "miopen_rnn", "mkldnn_rnn_layer", "_lstm_mps"}


@dataclass(frozen=True, eq=False)
class OpFacts:
    op: Any
    call: Callable[..., Any]
    is_view: bool = False
    """It changes no data: it returns an alias, or changes a tensor's shape in place."""
    calls_ops: bool = False
    """It is a custom op, or one that is made of others and arrives whole only where autograd is off."""
    only_points: bool = False
    """It is declared to write to a tensor, but leaves every value alone."""
    is_random: bool = False
    is_uninitialised: bool = False
    is_replayable: bool = False
    is_collective: bool = False
    is_product: bool = False
    """A matrix product, a convolution or attention, whose FLOPs far outnumber its bytes."""
    shape_depends_on_data: bool = False
    can_retry: bool = False
    """It may run again after it has failed, since it writes to no argument, or overwrites all that it writes."""
    only_writes: bool = False
    """It returns no new tensor."""
    writes: tuple[tuple[int, str], ...] = ()
    """The position and name of each argument that it writes to."""

    @functools.cached_property
    def never_reads(self) -> bool:
        """``reshape`` and ``to`` count as views, and may copy."""
        return self.is_view and not self.calls_ops

    @functools.cached_property
    def is_pure(self) -> bool:
        """Its result follows from its arguments alone, and has a shape that is known beforehand."""
        special = self.writes or self.is_random or self.is_uninitialised or self.shape_depends_on_data
        return self.is_replayable and not special

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Its kernel calls no op that :func:`run_beneath` would have to see to."""
        return self.is_pure and not self.calls_ops and torch.Tag.pointwise in self.op.tags

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any], surely: bool = False) -> Iterator[Tensor]:
        """``surely`` leaves out a batch norm's statistics, which only training writes."""
        for position, name in self.writes:
            if not (surely and name in _STATISTICS):
                yield from tensors_in(args[position] if position < len(args) else kwargs.get(name))


_known: dict[int, OpFacts] = {}
"""By the op's id, since hashing an op runs Python."""


def facts_of(op: Any) -> OpFacts:
    return _known.get(id(op)) or _known.setdefault(id(op), _read_facts(op))


def _read_facts(op: Any) -> OpFacts:
    if not isinstance(op, OpOverload):  # A higher-order op, such as flex_attention.
        return OpFacts(op, op)
    name = op.overloadpacket.__name__
    # The batch norms do not declare that they write to their statistics.
    writes = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema_of(op).arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in _STATISTICS
    )
    resizes = "resize" in name or name == "set_"
    is_replayable = not resizes and name not in _KEEPS_HIDDEN_STATE and "c10d" not in op.namespace
    return OpFacts(
        op,
        direct_call(op),
        is_view=op.is_view or (torch.Tag.inplace_view in op.tags and not resizes),
        calls_ops=op.namespace not in ("aten", "prim") or is_composite(op),
        only_points=name in ("set_", "record_stream"),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_uninitialised=name in _UNINITIALISED,
        is_replayable=is_replayable,
        can_retry=name in ("copy_", "resize_", "resize_as_") or (is_replayable and not writes),
        is_collective="c10d" in op.namespace,
        is_product=op.name() == "megatrain::quantized_product"
        or (op.namespace == "aten" and not writes and (name in _PRODUCTS or "scaled_dot_product" in name)),
        shape_depends_on_data=torch.Tag.dynamic_output_shape in op.tags,
        only_writes=all(result.alias_info for result in schema_of(op).returns),
        writes=writes,
    )


def run_beneath(facts: OpFacts, args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
    """Run an op from inside a dispatch mode as it would have run without one.

    Torch calls a mode with every key above it switched off, and a kernel that calls other ops would inherit that. It
    would ignore its own ``conj()``, and autocast would not reach the ops inside a custom op, or under inference mode
    those inside ``cross_entropy``.
    """
    for key in LAZY_KEYS:  # Torch puts them back when the mode returns.
        set_key_excluded(key, False)
    if not facts.calls_ops or not (kinds := callers_autocast(device)):
        return facts.call(*args, **kwargs)
    for kind in kinds:
        torch.set_autocast_enabled(kind, True)
    try:
        return facts.call(*args, **kwargs)
    finally:
        for kind in kinds:
            torch.set_autocast_enabled(kind, False)


def callers_autocast(device: torch.device) -> dict[str, torch.dtype]:
    """What was on where the op was called, by the kind of device."""
    with torch.overrides.enable_reentrant_dispatch():
        kinds = [kind for kind in {device.type, "cpu"} if torch.is_autocast_enabled(kind)]
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


class RandomState:
    """A generator's state just before a random op."""

    def __init__(self, device: torch.device, generator: torch.Generator | None) -> None:
        self._device, self._generator = device, generator or (torch.default_generator if device.type == "cpu" else None)
        self._state = self._get()

    @classmethod
    def before(cls, device: torch.device, args: Any, kwargs: dict[str, Any]) -> "RandomState":
        return cls(device, next((a for a in (*args, *kwargs.values()) if isinstance(a, torch.Generator)), None))

    def rewind(self) -> None:
        self._set(self._state)

    def _get(self) -> Tensor:
        if self._generator is not None:
            return self._generator.get_state()
        return torch.get_device_module(self._device).get_rng_state(self._device)

    def _set(self, state: Tensor) -> None:
        if self._generator is not None:
            self._generator.set_state(state)
        else:
            torch.get_device_module(self._device).set_rng_state(state, self._device)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        now = self._get()
        self.rewind()
        try:
            yield
        finally:
            self._set(now)
