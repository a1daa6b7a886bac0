"""Runs a training step's products with suited weights in 8 bits. See Note [8-bit products].

Where weights stream, the router shows it each call on one. Elsewhere a function mode does, inside each block, and a
weight is quantized at each use. Validation, test and prediction see the model as it is saved.
"""

import contextlib
import weakref
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..engine.block import Block
from ..engine.block_calls import watched
from ..engine.discovery import find_blocks
from ..engine.frames import Frames
from ..engine.governor import Governor
from ..engine.quantized_source import QuantizedSource
from ..engine.weight import Source, Weights
from ..kernels.quantizing import BY_NAME, refusal
from ..matmul.calls import PRODUCTS, Call, call_of, suited
from ..matmul.product import EAGER, IN_CHUNKS, of_tokens
from ..matmul.quantized import Form, Quantized
from ..matmul.traced import Traced
from ..memory.cuda import describe
from ..rows.deferred import real
from ..rows.stand_in import StandIn
from ..tensors.pending import restore
from ..torch_internals import (
    as_host,
    asks_torch_function,
    base_of,
    in_backward,
    in_custom_forward,
    off_tape,
    top_saved_hooks,
    transforms_are_active,
)
from .host_tensor import streams


def check_format(name: str, device: torch.device) -> None:
    if name != "native" and (why := refusal(BY_NAME[name], device)):
        others = [other for other, kind in BY_NAME.items() if not refusal(kind, device)]
        advice = (
            f"It has {others[0]}: set matmul={others[0]!r}" if others else "It has no 8-bit format: leave matmul out"
        )
        raise ValueError(f"matmul={name!r} cannot run on {describe(device)} ({why}). {advice}.")


@dataclass(frozen=True)
class Choice:
    """What a run has asked for."""

    kind: torch.dtype | None
    layers: list[weakref.ref[nn.Module]]
    is_mixed: bool

    @classmethod
    def of(cls, name: str, module: nn.Module, is_mixed: bool) -> "Choice":
        """From the model alone, so that no budget changes which products are in 8 bits."""
        blocks = [] if name == "native" else find_blocks(module, lambda _: False)
        return cls(BY_NAME.get(name), [weakref.ref(each.module) for each in blocks if each.is_layer], is_mixed)

    def parameters(self) -> list[Tensor]:
        with as_host():
            return list(filter(streams, suited(layer for each in self.layers if (layer := each()) is not None)))


class Bringer(Protocol):
    """The router."""

    def bring_quantized(self, source: Source, edge_dtype: torch.dtype) -> tuple[Tensor, Tensor | None]: ...


class Quantizer:
    """The router owns it. It is on from the start of a training step to that of another kind."""

    def __init__(self, choice: Choice, weights: Weights, frames: Frames, governor: Governor, router: Bringer) -> None:
        self._choice, self._kind, self._is_mixed = choice, choice.kind, choice.is_mixed
        self._suited: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._recomputes = False
        """Whether a forward that a checkpoint repeats in a backward was a training step's, and not a hook's."""
        self._weights, self._frames, self._governor, self._router = weights, frames, governor, router
        self.products: frozenset[Any] = frozenset()
        """The functions that it should be shown. None while it is off."""
        self.used: set[int] = set()
        """The ids of the parameters that have been multiplied in 8 bits."""

    def begin_step(self, training: bool) -> None:
        if training and self._kind is not None:  # Parameters may have been replaced.
            self._suited = weakref.WeakValueDictionary({id(each): each for each in self._choice.parameters()})
        self.products, self._recomputes = PRODUCTS if training and self._suited else frozenset(), training

    def begin_backward(self) -> None:
        """Of a training step."""
        self._recomputes = True

    def has_work_in(self, module: nn.Module) -> bool:
        return bool(self.products) and any(id(each) in self._suited for each in module.parameters())

    def watching(self) -> TorchFunctionMode:
        """For a block, where nothing streams."""
        return _Watching(self)

    @contextlib.contextmanager
    def watching_owners(self, module: nn.Module, blocks: Container[nn.Module]) -> Iterator[None]:
        """Where nothing streams, a checkpoint inside a block comes back to these, and not to the block."""

        @contextlib.contextmanager
        def run(_: Block, forward: Any, arguments: Any, is_compiled: bool) -> Iterator[tuple[Any, list[Any]]]:
            with self.watching() if self.products and not is_compiled else contextlib.nullcontext():
                yield forward, []

        owned = set(map(id, self._choice.parameters()))
        with contextlib.ExitStack() as stack:
            for name, owner in module.named_modules():
                if owner not in blocks and not owned.isdisjoint(map(id, owner.parameters(recurse=False))):
                    stack.enter_context(watched(Block(name, owner), run))
            yield

    def multiply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """None if the call should run as it is."""
        if self._frames.between is None and not in_backward():
            self._recomputes &= not (torch.is_grad_enabled() or in_custom_forward())
            return None
        if not self._recomputes or transforms_are_active():
            return None
        if (call := call_of(function, args, kwargs)) is None or not isinstance(call.matrix, Tensor):
            return None
        with as_host():
            parameter = self._suited.get(id(call.matrix if id(call.matrix) in self._suited else base_of(call.matrix)))
            if parameter is None or (place := _place_of(call, parameter)) is None:
                return None
        (index, is_transposed), kind = place, self._weights.link.device.type
        restore([call.given])
        is_ordinary = type(call.given) is Tensor or isinstance(call.given, StandIn)
        # Under mixed precision, code that turns autocast off wants more bits.
        if not is_ordinary or (self._is_mixed and not torch.is_autocast_enabled(kind)):
            return None
        if (dtype := call.dtype(call.matrix)) is None or self._kind is None:
            return None
        form = Form(self._kind, dtype, is_transposed, call.ends is not None)
        with as_host():
            weight, edge = self._operands(parameter, form, is_shared=index is not None)
            if index is not None:
                weight, edge = weight.matrix(index), None if edge is None else edge[index]
            self._note(parameter, form, call, is_plain=call.matrix is parameter and call.ends is None)
        return call.finished(self._product(call, dtype, weight, edge))

    def _product(self, call: Call, dtype: torch.dtype, weight: Quantized, edge: Tensor | None) -> Tensor:
        chunks = None if (running := self._frames.running) is None else running.chunks
        if chunks is not None:
            return chunks.call(of_tokens, (call.given, dtype, *weight, call.ends, edge, IN_CHUNKS), {})
        return of_tokens(real(call.given), dtype, *weight, call.ends, edge, EAGER)

    def _operands(self, parameter: Tensor, form: Form, is_shared: bool = False) -> tuple[Quantized, Tensor | None]:
        """The uses of a stack's single matrices are ``is_shared``, so that one gradient leaves the device."""
        uses = self._frames.running.uses if is_shared and self._frames.running is not None else {}
        if (key := (id(parameter), form, torch.is_grad_enabled())) not in uses:
            if (weight := self._weights.of(parameter)) is None:
                values = parameter.view_as(parameter).to(self._weights.link.device)  # It may have been made mid-run.
                found = form.quantized(values.detach())
                edge: Tensor | None = values
            else:
                weight.refresh()
                source = QuantizedSource.of(weight, form, self._governor.copies)
                data, edge = self._router.bring_quantized(
                    source, parameter.dtype if is_shared or form.is_grouped else form.dtype
                )
                with off_tape():
                    found = form.over(data, parameter.shape)
            uses[key] = found, edge.mT if edge is not None and form.is_transposed else edge
        return uses[key]

    def _note(self, parameter: Tensor, form: Form, call: Call, is_plain: bool) -> None:
        self.used.add(id(parameter))
        if self._frames.running is not None:
            self._frames.running.quantized.append((id(parameter), form if is_plain else None))
        if self._governor.is_measuring and not in_backward() and (weight := self._weights.of(parameter)):
            flops = 2 * call.given.numel() * call.matrix.shape[-2 if call.is_linear else -1]
            source = QuantizedSource.of(weight, form, self._governor.copies)
            self._governor.note_weight(source, flops, recomputed=isinstance(call.given, StandIn))

    def traced(self, parameter: Tensor, form: Form) -> Tensor:
        """For a compiled layer. Call as host."""
        return Traced.of(parameter, form, *self._operands(parameter, form))


def _place_of(call: Call, parameter: Tensor) -> tuple[int | None, bool] | None:
    """Which matrix of a stack the call takes, if only one, and whether the parameter's columns are the outputs."""
    matrix, shape = call.matrix, parameter.shape
    has_lost_history = matrix is not parameter and parameter.requires_grad and matrix.grad_fn is None
    if (has_lost_history and torch.is_grad_enabled()) or matrix.dtype is not parameter.dtype:
        return None
    if matrix.dim() != (2 if call.ends is None else 3) or not parameter.is_contiguous():
        return None
    is_flipped = matrix.stride(-1) != 1
    upright = matrix.mT if is_flipped else matrix
    index, rest = divmod(int(matrix.storage_offset() - parameter.storage_offset()), shape[-2] * shape[-1])
    if rest or upright.shape != shape[-matrix.dim() :] or not upright.is_contiguous():
        return None
    return None if matrix.dim() == len(shape) else index, is_flipped == call.is_linear


class _Watching(TorchFunctionMode):
    """A checkpoint or a custom function that begins after it runs again without it, and so is left alone."""

    def __init__(self, quantizer: Quantizer) -> None:
        super().__init__()
        self._quantizer, self._began = quantizer, (top_saved_hooks(), in_custom_forward())

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and function in PRODUCTS and asks_torch_function():
            is_direct = self._began == (top_saved_hooks(), in_custom_forward())
            if is_direct and (result := self._quantizer.multiply(function, args, kwargs)) is not None:
                return result
        return function(*args, **kwargs)
