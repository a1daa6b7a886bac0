"""Records the aten ops of a block's forward, so that what it saves for backward can be dropped and made again.

Note [Tape]
Tensors are named by their storage, so views need no entry and in-place ops on them replay correctly. Each storage has
a numbered slot. What the block reads from outside is copied as it was at that moment, and never written by a replay.
No Python of the user's runs again, so a recompute has no side effects.

Most runs of one kind of block are the same ops on the same slots. So the recorded steps form a tree, which all runs of
that kind share. A run compares each op with those that followed there before, by every shape, stride and scalar, and
adds a step only where none is equal. The program that is worked out at the end of a path then serves each run that
takes that path, which brings only its own inputs and generator states.

Note [Spared products]
Products are most of a replay's time, and their results a small part of what a block saves. So the plan can have some of
those results kept or offloaded. The tape holds each until the block ends, and forgets one that is written meanwhile.
Then it cuts that op out of the program, and the result is one more input.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..memory.link import Fetchable, claimed
from ..tensors.nested import tensors_in
from ..tensors.ops import OpFacts, RandomState, callers_autocast, facts_of, run_beneath
from ..tensors.packed import Packed
from ..tensors.views import View, is_describable, strided_over
from ..torch_internals import (
    Unobtrusive,
    is_alias_of,
    labelled,
    no_autocast,
    no_vmap,
    off_tape,
    schema_of,
    uncompiled,
)
from .stash import BorrowedPacked, Stash, Stashes

_BRANCHES = 4
"""For each step."""
_MOST_STEPS = 2**14
"""For each kind of block. Shapes that depend on the data would otherwise add steps for ever."""
_COMPARABLE = frozenset({int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})

_Place = tuple[int, torch.dtype, torch.Size, tuple[int, ...], int]
"""A tensor's slot, dtype, shape, strides and offset. The dispatcher passes lists, so any tuple in a step is one."""
_Output = tuple[_Place, int] | None
"""A new storage's first tensor, and its bytes."""


class Outside(Protocol):
    """Keeps what a block reads but did not make."""

    def view(self, tensor: Tensor, storage: torch.UntypedStorage) -> View: ...

    def forget(self, storage: torch.UntypedStorage) -> None: ...


class _Branching:
    def __init__(self) -> None:
        self.following: list[Step] = []
        """The newest first."""
        self.programs: dict[tuple[frozenset[int], frozenset[Step]], Program] = {}
        """For the runs that end here, by their targets and the steps that are cut out."""


class Recordings(_Branching):
    """The root of the steps that one kind of block has recorded. See Note [Tape]."""

    count = 0


class Step(_Branching):
    """One op, with places in place of its tensors."""

    def __init__(self, key: tuple[Any, ...], args: Any, kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.key = key
        self.facts: OpFacts = key[0]
        self.outputs: list[_Output] = key[1]
        self.writes: list[int] = key[2]
        self.autocast: dict[str, torch.dtype] | None = key[3]
        """What the ops inside it ran under."""
        self.trusted: bool = key[4]
        # The arguments of one that is never replayed may be functions, which could hold tensors.
        self.args, self.kwargs = list[Any](), dict[str, Any]()
        if self.facts.is_replayable:
            self.args = _with_places(args, key[5])
            self.kwargs = dict(zip(kwargs, _with_places(kwargs.values(), key[7]), strict=True))
        self.reads = [place[0] for place in _places_in([key[5], key[7]])]
        self.operands = [(index, each) for index, each in enumerate(self.args) if type(each) is tuple]
        special = self.writes or self.autocast or self.facts.is_random
        self.is_plain = not special and len(self.operands) == len(self.reads)
        """Its only tensors are :attr:`operands`, and it needs no state."""

    @property
    def size(self) -> int:
        """Of its results."""
        return sum(output[1] for output in self.outputs if output)

    @property
    def traffic(self) -> int:
        """The bytes that it reads and writes."""
        return self.size + sum(place[1].itemsize * place[2].numel() for place in _places_in([self.key[5], self.key[7]]))

    @property
    def is_attention(self) -> bool:
        return self.facts.is_product and "scaled_dot_product" in self.facts.op.name()

    @property
    def flops(self) -> float:
        """Of a product."""
        names = (each.name for each in schema_of(self.facts.op).arguments)
        given, result = dict(zip(names, self.args, strict=False)) | self.kwargs, self.outputs[0]
        first, second = given.get("mat1", given.get("batch1", self.args[0])), self.args[1]
        if result is None or first is None or second is None:
            return 0
        if self.is_attention:
            return (2 if given.get("is_causal") else 4) * first[2].numel() * second[2][-2]
        depth = second[2][1:].numel() if "weight" in given else first[2][-1]
        return 2 * result[0][2].numel() * depth


def _with_places(values: Iterable[Any], described: list[Any]) -> list[Any]:
    return [
        _with_places(value, each) if type(each) is list else each if isinstance(value, Tensor) else value
        for value, each in zip(values, described, strict=True)
    ]


def _places_in(described: list[Any]) -> Iterator[_Place]:
    for each in described:
        if type(each) is tuple:
            yield each
        elif type(each) is list:
            yield from _places_in(each)


class Program:
    """The part of a recording that makes certain slots."""

    def __init__(self, steps: Sequence[Step], targets: frozenset[int]) -> None:
        self.targets, self._parts = targets, dict[frozenset[int], Program]()
        self.made = {output[0][0]: output[0] for step in steps for output in step.outputs if output}
        self.steps: list[tuple[Step, list[int]]] = []
        """Each with the slots that no later step touches."""
        needed, touched = set(targets), set[int]()
        for step in reversed(steps):
            outputs = [output[0][0] for output in step.outputs if output]
            if not needed.isdisjoint(outputs) or any(slot in self.made and slot in needed for slot in step.writes):
                slots = dict.fromkeys([*step.reads, *outputs])
                self.steps.append((step, [slot for slot in slots if slot not in touched]))
                touched.update(slots)
                needed.update(step.reads)
        self.steps.reverse()
        self.inputs = list(
            dict.fromkeys(slot for step, _ in self.steps for slot in step.reads if slot not in self.made)
        )
        self.trusted = all(step.trusted for step, _ in self.steps)

    def only(self, targets: frozenset[int]) -> "Program":
        if targets != self.targets and targets not in self._parts:
            self._parts[targets] = Program([step for step, _ in self.steps], targets)
        return self._parts.get(targets, self)

    def results(self) -> set[int]:
        """The slots but for ops' further outputs: statistics and workspaces, which may hold uninitialised padding."""
        firsts = {step.outputs[0][0][0] for step, _ in self.steps if step.outputs and step.outputs[0]}
        pieces = (step for step, _ in self.steps if getattr(step.facts.op, "namespace", None) == "megatrain")
        firsts.update(output[0][0] for step in pieces for output in step.outputs if output)  # See Note [Pieces].
        return firsts.union(*(step.writes for step, _ in self.steps))


class Replay:
    """A program, with the inputs and generator states of one run. What that run saved holds it."""

    def __init__(self, program: Program, inputs: list[Fetchable], states: dict[Step, RandomState], dtype: Any) -> None:
        self.program, self.inputs, self._states, self._default_dtype = program, inputs, states, dtype
        self.taken_in = -1
        """The last backward that needed it."""

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """The state to :meth:`run` in. The tape holds autocast's casts, and relies on the default dtype."""
        default = torch.get_default_dtype()
        torch.set_default_dtype(self._default_dtype)
        try:
            # A batched backward runs under vmap, which would refuse the random ops.
            with labelled("megatrain: replay"), torch.no_grad(), no_autocast(), no_vmap():
                yield
        finally:
            torch.set_default_dtype(default)

    def run(self, targets: frozenset[int] | None = None, poison: bool = False) -> Iterator[tuple[int, Tensor]]:
        """Yield each target as soon as it is final. ``poison`` fills fresh memory, which might happen to be right."""
        program = self.program if targets is None else self.program.only(targets)
        inputs, made = dict(zip(self.program.inputs, self.inputs, strict=True)), program.made
        memory: dict[int, Tensor] = {}

        def tensor_at(place: _Place, is_written: bool) -> Tensor:
            if (tensor := memory.get(slot := place[0])) is None:
                tensor = memory[slot] = claimed(inputs[slot])
            elif made.get(slot) == place and not is_written:  # An ``out=`` argument may get another shape.
                return tensor
            return strided_over(tensor, *place[1:])

        for step, finished in program.steps:
            if step.is_plain:
                args = step.args.copy()
                for index, place in step.operands:
                    args[index] = tensor_at(place, False)
                result, args = step.facts.call(*args, **step.kwargs), []
            else:
                # What came from outside the block has been written once already, so now a copy takes the write.
                spared = {slot for slot in step.writes if slot not in made}
                for slot in spared:
                    memory[slot] = (memory[slot] if slot in memory else claimed(inputs[slot])).clone()
                result = self._call(step, tensor_at)
                for slot in spared:
                    del memory[slot]
            for output, tensor in zip(
                step.outputs, (result,) if type(result) is Tensor else tensors_in(result), strict=True
            ):
                if output is not None:
                    if poison and step.facts.is_uninitialised:
                        tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
                    is_alike = tensor.stride() == output[0][3] and tensor.storage_offset() == output[0][4]
                    memory[output[0][0]] = tensor if is_alike else _laid_out(tensor, *output)
            result = tensor = None  # type: ignore[assignment]
            for slot in finished:
                if slot in program.targets:
                    yield slot, memory.pop(slot)
                else:
                    memory.pop(slot, None)

    def _call(self, step: Step, tensor_at: Callable[[_Place, bool], Tensor]) -> Any:
        args, values = [_with_tensors(each, tensor_at, bool(step.writes)) for each in (step.args, step.kwargs.values())]
        kwargs = dict(zip(step.kwargs, values, strict=True))
        if not step.facts.is_random and not step.autocast:
            return step.facts.call(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            if step.facts.is_random:
                stack.enter_context(self._states[step].restored())
            for kind, dtype in (step.autocast or {}).items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            return step.facts.call(*args, **kwargs)


def _with_tensors(values: Iterable[Any], tensor_at: Callable[[_Place, bool], Tensor], writes: bool) -> list[Any]:
    filled = list(values)
    for index, value in enumerate(filled):
        if type(value) is tuple:
            filled[index] = tensor_at(value, writes)
        elif type(value) is list:
            filled[index] = _with_tensors(value, tensor_at, writes)
    return filled


def _laid_out(output: Tensor, place: _Place, nbytes: int) -> Tensor:
    """A replayed output in the recorded layout. A backend flag that has changed since can give it another."""
    return output.new_empty(nbytes // output.itemsize).as_strided(output.shape, *place[3:]).copy_(output)


class Tape(Unobtrusive):
    """The dispatch mode that records one run of a block. That run's recorder owns it. See Note [Tape]."""

    def __init__(
        self, device: torch.device, outside: Outside, known: Recordings, run: Any = None, spared: Container[int] = ()
    ) -> None:
        """``run`` is given each op's facts and arguments, in place of a mode below this one.

        ``spared`` has places among the products. See Note [Spared products].
        """
        super().__init__()
        if known.count > _MOST_STEPS:
            known.following, known.count = [], 0
        self._run = run or functools.partial(run_beneath, device=device)
        self._device, self._outside, self._known = device, outside, known
        self._default_dtype = torch.get_default_dtype()
        self.steps: list[Step] = []
        self._last: _Branching = known
        self._slots: list[Any] = []
        """For an input, what to fetch. For a storage that a step made, its bytes."""
        self._made: dict[weakref.ref[torch.UntypedStorage], int] = {}
        self._inputs: dict[Fetchable, int] = {}
        self._unwritten: set[int] = set()
        self._states: dict[Step, RandomState] = {}
        self._is_trusted = True
        """For the op that is being recorded."""
        self.has_collective = False
        self.products: list[Step] = []
        self._spared, self._cut = spared, frozenset[Step]()
        self._held: dict[int, dict[int, torch.UntypedStorage]] = {}
        """By a product's place, its results by their slots."""

    def slot_of(self, storage: torch.UntypedStorage) -> int | None:
        """None unless the tape can make it again."""
        return self._made.get(weakref.ref(storage))

    def _program(self, targets: frozenset[int]) -> Program:
        if (program := self._last.programs.get(key := (targets, self._cut))) is None:
            program = self._last.programs[key] = Program([s for s in self.steps if s not in self._cut], targets)
        return program

    def replay(self, targets: frozenset[int]) -> Replay:
        program = self._program(targets)
        return Replay(program, [self._slots[slot] for slot in program.inputs], self._states, self._default_dtype)

    def cut(self, needed: Iterable[Tensor], stashes: Stashes) -> dict[int, list[Stash]]:
        """Make inputs of the held results that those tensors come from. Gives them by their products' places."""
        held, self._held, cut = self._held, {}, dict[int, list[Stash]]()
        if not held:
            return cut
        slots = (self.slot_of(tensor.untyped_storage()) for tensor in needed)
        program = self._program(frozenset(slot for slot in slots if slot is not None))
        steps = {step for step, _ in program.steps}
        for place, results in held.items():
            if self.products[place] in steps and all(self._slots[s] == each.nbytes() for s, each in results.items()):
                for slot, storage in results.items():
                    del self._made[weakref.ref(storage)]
                    self._slots[slot] = stashes.lend(storage, program.made[slot][1])
                cut[place] = [self._slots[slot] for slot in results]
        self._cut = frozenset(self.products[place] for place in cut)
        return cut

    def trusts(self, program: Program) -> bool:
        return program.trusted and self._unwritten.isdisjoint(program.targets) and not self.has_collective

    @uncompiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts, kwargs = facts_of(op), kwargs or {}
        if facts.is_view:
            return self._run(facts, args, kwargs)
        self.has_collective |= facts.is_collective
        state = RandomState.before(self._device, args, kwargs) if facts.is_random else None
        if facts.writes and (written := [tensor for tensor in facts.written(args, kwargs) if self._follows(tensor)]):
            return self._run_write(facts, args, kwargs, state, written)
        result = self._run(facts, args, kwargs)
        if any(outputs := self._new_slots(result, facts, args)):
            self._is_trusted = facts.is_replayable
            described = self._describe(args, facts), self._describe(kwargs.values(), facts) if kwargs else []
            self._record(facts, args, kwargs, described, state, outputs, [])
            if facts.is_product:
                if len(self.products) in self._spared and self._is_trusted:
                    pairs = zip(outputs, tensors_in(result), strict=True)
                    self._held[len(self.products)] = {new[0][0]: each.untyped_storage() for new, each in pairs if new}
                self.products.append(self.steps[-1])
        return result

    def _run_write(self, facts: OpFacts, args: Any, kwargs: dict[str, Any], state: Any, written: list[Tensor]) -> Any:
        if facts.only_writes and all(self.slot_of(tensor.untyped_storage()) is None for tensor in written):
            for tensor in written:  # No replay will need this op, so its arguments need no copy.
                self._outside.forget(tensor.untyped_storage())
            return self._run(facts, args, kwargs)
        self._is_trusted = facts.is_replayable
        # The arguments must be described before they change.
        described = self._describe(args, facts, written), self._describe(kwargs.values(), facts, written)
        slots = [place[0] for place in self._describe(written, facts, written)]
        self._held = {place: results for place, results in self._held.items() if results.keys().isdisjoint(slots)}
        storages = [(storage := tensor.untyped_storage(), self.slot_of(storage)) for tensor in written]
        for storage in (storage for storage, slot in storages if slot is None):
            self._outside.forget(storage)
        result = self._run(facts, args, kwargs)
        for storage, slot in storages:
            if slot is None or self.slot_of(storage) is None:
                continue
            if storage.nbytes() != self._slots[slot]:  # An ``out=`` argument grew. From here on it counts as outside.
                self._is_trusted = False
                del self._made[weakref.ref(storage)]
            else:
                self._unwritten.discard(slot)
        self._record(facts, args, kwargs, described, state, self._new_slots(result, facts, [args, written]), slots)
        return result

    def _follows(self, tensor: Tensor) -> bool:
        return tensor.device == self._device and is_describable(tensor)

    def _new_slots(self, result: Any, facts: OpFacts, inputs: Any) -> list[_Output]:
        """An entry for each output, which is None unless the tape should learn to make its storage."""
        outputs: list[_Output] = []
        for output in (result,) if type(result) is Tensor else tensors_in(result):
            outputs.append(None)
            if output.device != self._device or not is_describable(output):
                continue
            # Indices whose count depends on the data are kept instead, so that a replay never makes the host wait.
            if facts.shape_depends_on_data and not output.is_floating_point():
                continue
            # Some ops return an alias without saying so, as ``_unsafe_view`` does.
            key = weakref.ref(storage := output.untyped_storage())
            if key in self._made or any([is_alias_of(output, tensor) for tensor in tensors_in(inputs)]):
                continue
            self._made[key], size = (slot := len(self._slots)), storage.nbytes()
            self._slots.append(size)
            if facts.is_uninitialised and size:
                self._unwritten.add(slot)
            outputs[-1] = (slot, output.dtype, output.shape, output.stride(), int(output.storage_offset())), size
        return outputs

    def _describe(self, values: Iterable[Any], facts: OpFacts, written: Sequence[Tensor] = ()) -> list[Any]:
        """So that two calls' descriptions are equal only if one can be replayed for the other."""
        described: list[Any] = []
        for value in values:
            if (kind := type(value)) in _COMPARABLE:
                described.append(value)
            elif kind is Tensor or isinstance(value, Tensor):
                described.append(place := self._place(value))
                # No op has written this memory, so a kernel that the dispatcher does not see must have.
                if self._unwritten and place and place[0] in self._unwritten and not facts.is_uninitialised:
                    self._is_trusted &= any(value is tensor for tensor in written)
            elif kind is list or kind is tuple:
                described.append(self._describe(value, facts, written))
            else:  # Python takes 1, 1.0 and True for equal, and 0.0 and -0.0 too. A step keeps any other object alive.
                described.append(repr(value) if kind in (float, bool, complex) else f"object {id(value)}")
        return described

    def _place(self, tensor: Tensor) -> _Place | None:
        if is_describable(tensor):
            if (slot := self._made.get(weakref.ref(storage := tensor.untyped_storage()))) is not None:
                return slot, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()  # type: ignore[return-value]
            with off_tape():  # The copy of a tensor on another device stays there.
                view = (self._outside if tensor.device == self._device else Stashes(None)).view(tensor, storage)
        elif isinstance(tensor, Packed) and tensor.device == self._device:
            view = View(BorrowedPacked(tensor), tensor)
        else:
            self._is_trusted = False
            return None
        if (slot := self._inputs.setdefault(view.base, len(self._slots))) == len(self._slots):
            self._slots.append(view.base)
        return slot, view.dtype, view.shape, view.strides, view.offset

    def _record(
        self, facts: OpFacts, args: Any, kwargs: Any, described: Any, state: Any, outputs: Any, writes: list[int]
    ) -> None:
        autocast = callers_autocast(self._device) if facts.calls_ops else None
        key = facts, outputs, writes, autocast, self._is_trusted, described[0], tuple(kwargs), described[1]
        for step in self._last.following:
            if step.key == key:
                break
        else:
            step = Step(key, args, kwargs)
            self._last.following = [step, *self._last.following[: _BRANCHES - 1]]
            self._known.count += 1
        self._last = step
        self.steps.append(step)
        if state is not None:
            self._states[step] = state
