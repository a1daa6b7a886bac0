"""Layers that run as they would under plain Lightning, with no guard and no saved-tensor hooks.

Note [Bare layers]
A layer whose weights are resident and whose activations are kept has nothing to move. It runs bare if the guard would
find nothing to do: all its code is a library's, nobody holds an alias of a weight, and the device has so much room that
no op could run out. Only an op on a weight in its own dtype keeps the hooks, because autograd must notice a write to
that weight. No layer runs bare once a checkpoint has been met, since that keeps its inputs outside the graph.

Should the room be needed later, the hooks are put on what the layer has saved then, and it leaves like any kept frame.
"""

import functools
from typing import Any

from torch import nn

from ..tensors.nested import tensors_in
from ..torch_internals import has_forward_hooks, holders, hooks_made, node_number, nodes_made, saved_by_nodes
from .block import Block
from .frame import Frame
from .frames import Frames
from .weight import Weights

_LIBRARIES = ("torch.", "transformers.", "peft.", "kernels.", "lightning_megatrain.")


def is_library_layer(block: Block) -> bool:
    if block.is_library[0] != (hooks := hooks_made()):
        block.is_library = hooks, is_library_code(block.module)
    return block.is_library[1]


def is_library_code(layer: nn.Module) -> bool:
    """Its modules' classes, their ``forward``, and the functions that they hold, such as an activation."""
    for module in layer.modules():
        functions = [module.forward, *filter(callable, vars(module).values())]
        if has_forward_hooks(module) or not all(map(_is_from_a_library, [type(module), *functions])):
            return False
    return True


def _is_from_a_library(function: Any) -> bool:
    """A function's name can be copied, so its globals count."""
    if isinstance(function, functools.partial):
        held = [each for each in (*function.args, *function.keywords.values()) if not isinstance(each, nn.Module)]
        return all(map(_is_from_a_library, [function.func, *filter(callable, held)]))
    home = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None) or ""
    wrapped = getattr(function, "__wrapped__", None)
    return f"{home}.".startswith(_LIBRARIES) and (wrapped is None or _is_from_a_library(wrapped))


def has_aliases(weights: Weights) -> bool:
    """Whether any tensor but its parameter and its own has a weight's memory. Only the guard sees all uses of those."""
    return any([holders(weight.host) > 2 for weight in weights if weight.store is None])


class BareRun:
    """The part of the graph that one bare run made. The node of its output owns it. See Note [Bare layers]."""

    def __init__(self, frames: Frames, frame: Frame, output: Any, first_node: int) -> None:
        self._frames, self._frame, self._numbers = frames, frame, range(first_node, nodes_made())
        self._roots: list[Any] = []
        for tensor in tensors_in(output):
            node: Any = tensor.grad_fn
            if node is not None and node_number(node) in self._numbers:
                # It must not hold the node that holds it, since the garbage collector cannot see into the graph.
                self._roots, node.metadata[BareRun] = [following for following, _ in node.next_functions], self
                break

    def hooked(self) -> Frame:
        self._frames.hook(self._frame, saved_by_nodes(self._roots, self._numbers))
        return self._frame
