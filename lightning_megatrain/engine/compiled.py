"""``compile: true``: layers run through ``torch.compile``, and stream as they otherwise do.

Note [Compiled layers]
A layer's first step in each mode is eager, and shows which of its weights only autocast's cast reads. The compiled
layer then gets mirrors for those. Dynamo traces it once for each kind, or once for each layer if their Python differs,
as it does around a KV cache. Equal graphs share one compilation either way. The tape records a compiled forward like
any other: see Note [Pieces].

The eager step also shows which products are in 8 bits. A layer that takes a view of such a weight, as experts do, or
uses one twice, stays eager.

Dynamo gives up on a checkpoint whose Python has a side effect, since it cannot repeat that in the backward. A library's
layer does not rely on the repeat, so there it is told to go on. Transformers' layers all have one.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ..matmul.quantized import Form
from ..torch_internals import dynamo_config, has_cpp_compiler, has_triton, in_backward, oldest_graph_first
from .block import Block
from .pieces import compiled_in_pieces
from .recorder import Recorder

log = logging.getLogger(__name__)

_TRACES_PER_LAYER = 8


class Operands(NamedTuple):
    """How a compiled layer gets its parameters, by their ids."""

    mirrored: frozenset[int] = frozenset()
    """These travel as 16 bits."""
    quantized: Mapping[int, Form] = {}


AS_THEY_ARE = Operands()


class Compiler:
    """Decides which runs of a layer are compiled. The runtime owns it. See Note [Compiled layers]."""

    def __init__(self, device: torch.device, blocks: Sequence[Block], streams: bool) -> None:
        self._device, self._streams, self._quantizes = device, streams, False
        self._layers = {block for block in blocks if block.is_layer}
        self._limit = _TRACES_PER_LAYER * max(len(self._layers), 1)
        self._operands: dict[object, Operands] = {}
        self._functions: dict[Block, Callable[..., Any]] = {}
        self._decided: dict[object, bool] = {}
        self._tried, self._settled = set[type](), set[type]()
        """The kinds of layer that Dynamo was given, and those that have run a graph or been reported."""

    def begin_step(self, quantizes: bool) -> None:
        for kind in self._tried - self._settled:
            log.warning(
                f"megatrain: {kind.__name__} runs eagerly, because torch.compile could not trace it. "
                "TORCH_LOGS=graph_breaks shows why. If it checkpoints itself, turn that off: megatrain recomputes."
            )
        self._settled |= self._tried
        self._decided.clear()
        self._quantizes = quantizes

    def _mode(self, block: Block) -> object:
        cast = torch.is_autocast_enabled(kind := self._device.type) and torch.get_autocast_dtype(kind)
        return block, block.module.training, cast, self._quantizes

    def takes(self, block: Block, is_measuring: bool) -> bool:
        """The answer holds for a whole step, since the user's checkpoint must see the same ops twice."""
        if block not in self._layers:
            return False
        if (mode := self._mode(block)) not in self._decided:
            self._decided[mode] = not (self._streams or self._quantizes) or (
                mode in self._operands and not is_measuring
            )
        return self._decided[mode]

    def operands(self, block: Block) -> Operands:
        return self._operands.get(self._mode(block), AS_THEY_ARE)

    def learn(self, block: Block, recorder: Recorder) -> None:
        """From an eager run."""
        if block not in self._layers or in_backward():
            return
        quantized = {key: form for key, form in recorder.quantized if form is not None}
        if recorder.writes_weights or len(quantized) < len(recorder.quantized):
            self._layers.discard(block)  # The first would write to its copy.
        uses = Counter(source.weight for source in recorder.fetched)
        once = [source.weight for source in recorder.fetched if source.is_mirror and uses[source.weight] == 1]
        mirrored = frozenset(id(weight.parameter) for weight in once) - recorder.asked_dtype
        self._operands[self._mode(block)] = Operands(mirrored, quantized)

    def function(self, block: Block, forward: Callable[..., Any], is_library: bool) -> Callable[..., Any]:
        if block not in self._functions:
            self._functions[block] = torch.compile(forward, backend=_backend)

        def call(*args: Any, **kwargs: Any) -> Any:
            runs = _Counted.runs
            with self._settings(is_library), oldest_graph_first():
                output = self._functions[block](*args, **kwargs)
            (self._tried if runs == _Counted.runs else self._settled).add(type(block.module))
            return output

        return call

    def _settings(self, is_library: bool) -> contextlib.AbstractContextManager[None]:
        config, names = dynamo_config(), ("recompile_limit", "accumulated_recompile_limit")
        settings = {name: max(getattr(config, name), self._limit) for name in names}
        if is_library and self._device.type in ("cpu", "cuda"):  # Elsewhere torch cannot repeat attention.
            settings["skip_fwd_side_effects_in_bwd_under_checkpoint"] = True
        # Without guards on hooks, a layer that has one would get the graph of a layer that has none. With errors
        # suppressed, Dynamo logs them and runs that code eagerly.
        return config.patch(settings | {"skip_nnmodule_hook_guards": False, "suppress_errors": True})


class _Counted:
    """A compiled graph. Dynamo does not say when it has run none."""

    runs = 0

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._run = compiled_in_pieces(graph, inputs)

    def __call__(self, *inputs: Any) -> Any:
        _Counted.runs += 1
        return self._run(*inputs)


_graphs: dict[object, Callable[..., Any]] = {}


def _backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """A graph with symbolic sizes adds guards as it compiles, so only Inductor's own cache may share it."""
    nodes = graph.graph.nodes
    if not all(type(each) in (Tensor, nn.Parameter) for each in inputs) or any(n.op == "get_attr" for n in nodes):
        return _Counted(graph, inputs)
    likes = tuple((t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.storage_offset()) for t in inputs)
    autocast = tuple(
        torch.is_autocast_enabled(t.device.type) and torch.get_autocast_dtype(t.device.type) for t in inputs
    )
    # The code names each function, and two may share a name.
    targets = tuple(node.target for node in nodes if node.op == "call_function")
    storages = [each.untyped_storage() for each in inputs]
    aliases = tuple(map(storages.index, storages))
    settings = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_float32_matmul_precision()
    key = graph.code, targets, likes, autocast, aliases, settings, torch.are_deterministic_algorithms_enabled()
    if key not in _graphs:
        _graphs[key] = _Counted(graph, inputs)
    return _graphs[key]


def check_toolchain(device: torch.device) -> None:
    """Inductor would find out in the second step."""
    if device.type == "cuda" and not has_triton():
        raise ValueError(
            "`compile: true` needs Triton, and a card that it supports. Install `triton` (on Windows, "
            "`triton-windows`), or set compile=False."
        )
    if device.type == "cpu" and not has_cpp_compiler():
        raise ValueError("On CPU, `compile: true` needs a C++ compiler. Install one, or set compile=False.")
