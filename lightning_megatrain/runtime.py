"""One ``fit``, ``validate``, ``test`` or ``predict``, without Lightning. Its methods are the step, in order.

`docs/how-it-works.md` follows one weight through them.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .config import MegaTrainConfig
from .distributed.shared_host import SharedHost, check_module
from .distributed.team import Team
from .distributed.write_once import WriteOnce
from .engine.bare import BareRun, has_aliases, is_library_layer
from .engine.block import Block, Prefetcher
from .engine.block_calls import Call, Forward, watched
from .engine.chunking import Chunker, Chunks
from .engine.compiled import AS_THEY_ARE, Compiler, Operands, check_toolchain
from .engine.frames import Frames, under_transform
from .engine.governor import Governor
from .engine.recorder import Recorder
from .engine.shortage import Shortage
from .engine.weight import Weight, Weights
from .estimates.budgets import Budgets
from .estimates.sizing import copied_bytes
from .estimates.summary import kept_gradients, on_ranks, placed, products, quantized_copies, routing, savings, summary
from .kernels.codecs import BY_SETTING
from .memory import cuda, pages
from .memory.link import Link, SameMemory
from .memory.system import available_host_bytes
from .memory.workers import Workers
from .models.filling import check_files
from .optim.fold import Accumulation
from .optim.interrupts import DeferredInterrupt
from .optim.ranks import Ranks
from .optim.updater import Updater
from .proxy.adoption import Adoption
from .proxy.custom_functions import intercepted, is_ours
from .proxy.guard import Guard
from .proxy.host_tensor import HostTensor, swapped
from .proxy.overrides import overrides_for
from .proxy.probes import check_torch, transforms_can_be_allowed
from .proxy.quantizer import Choice, check_format
from .proxy.routing import Router
from .proxy.unguarded_calls import patched, transform_input, transforms_allowed
from .rows.logits import DeferringHead
from .tensors.packed import Packed, data_of, is_waiting
from .tensors.packing import Formats
from .torch_internals import (
    after_backward,
    as_host,
    drop_abandoned_backward,
    hooks_made,
    in_backward,
    labelled,
    nodes_made,
    off_tape,
)


class Phase(Enum):
    """Where a run is. It goes from OPEN to BACKWARD and back, and ends CLOSED."""

    OPEN = auto()
    BACKWARD = auto()
    """From autograd's first call of the engine to that backward's end, or after an error to the next step."""
    CLOSED = auto()


class Runtime:
    """Takes a module over for one run, and leaves it a plain module again. The strategy owns it.

    It owns every other part of the engine, and its state is a :class:`Phase`.
    """

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        config: MegaTrainConfig,
        *,
        cast: torch.dtype | None = None,
        training: bool = True,
        thawed: Collection[str] = (),
        team: Team | None = None,
        say: Callable[[str], object] = lambda _: None,
    ) -> None:
        """``cast`` is the dtype of mixed precision. ``say`` is given the lines of the start-up summary."""
        if team is not None:
            check_module(module)
        _check_parameters(module)
        check_files(module)
        check_torch()
        if config.compile:
            check_toolchain(device)
        check_format(config.matmul, device)
        self._module, self._device, self._config, self._team = module, device, config, team
        self._cast, self._training, self._say = cast, training, say
        self._budgets = Budgets(module, device, config, team, mixed=cast is not None, training=training)
        self._plan, self.streams = self._budgets.plan, self._budgets.streams
        self.formats = Formats(module, config, training, thawed)
        self.phase, self.exit, self._thread = Phase.OPEN, contextlib.ExitStack(), threading.get_ident()
        self._custom_functions = 0
        """How often an autograd function of the user's has run."""
        self._before_step, self._passing = (0, 0), 0
        self._has_announced = self._has_aliases = False

        workers, codec = (
            Workers(device if self.streams else None, team.cores if team else None),
            BY_SETTING[config.link],
        )
        self._link = (Link if self.streams else SameMemory)(device, self._plan.window, workers, codec)
        self.weights, self._prefetcher = Weights(self._link), Prefetcher(self._plan.window)
        self.governor = Governor(self._plan, self.weights, self._prefetcher, self._budgets.neighbours)
        self._frames = Frames(self.weights, self._prefetcher, self.governor.give_way, self._notice_backward)
        writing = contextlib.nullcontext if team is None else functools.partial(WriteOnce, team)
        self._shortage = Shortage(self._plan, self._budgets.blocks, device)
        parts = self.weights, self._prefetcher, self._frames, self.governor, self._shortage
        self._choice = Choice.of(config.matmul if training else "native", module, is_mixed=cast is not None)
        self.router = Router(*parts, self._choice, self, overrides_for(device), writing)
        self._quantizer, self._has_listed_products = self.router.quantizer, self._choice.kind is None
        self._guard = Guard(
            self.weights,
            self.router.ties,
            self.router.indices,
            self._frames.before_write,
            self.router.prepare,
            self.governor.give_way,
        )
        self._compiler = Compiler(device, self._budgets.blocks if config.compile else (), self.streams)
        self._chunker = Chunker(config, self._plan, self.weights)
        self.adoption = Adoption(module, self.router)
        parts_of_ranks = self.adoption, self.formats
        self.ranks = Ranks(*parts_of_ranks) if team is None else SharedHost(*parts_of_ranks, team, module, codec)
        self.updater = Updater(self.adoption, config, self.ranks)
        self.exit.callback(self.ranks.release_memory)
        for part in (workers, self._link, self.governor, self._shortage, self.adoption):
            self.exit.callback(part.close)

    # Setup

    def attach(self) -> None:
        """Take the parameters in, and watch the blocks."""
        enter, is_alone = self.exit.enter_context, self.ranks.is_alone
        if self.streams:
            enter(cuda.capped(self._device, self._plan.device_budget))
            if transforms_can_be_allowed():
                enter(transforms_allowed(functools.partial(transform_input, self._device), self._frames.is_our_hook))
        self.adoption.place(self._waits if is_alone else lambda _: True)
        if self.streams:
            enter(self._guard)
        has_work = self._plan.compiles or self._plan.activations == "recompute" or self._choice.layers
        if self.streams or has_work or not is_alone:
            # Backward runs on the calling thread, so the engine needs no locks and an error or Ctrl-C ends it at once.
            enter(torch.autograd.set_multithreading_enabled(False))
            enter(patched(self.router))
            enter(intercepted(self._notice_function))
            for block in self._budgets.blocks:
                enter(watched(block, self.run_block))
                for weight in filter(None, map(self.weights.of, block.module.parameters())):
                    weight.join(block, resident=block.name in self._plan.resident)
        if self._choice.layers and not (self.streams or self._plan.compiles):
            enter(self._quantizer.watching_owners(self._module, [block.module for block in self._budgets.blocks]))
        self.ranks.enrol(self._waits)

    def _waits(self, parameter: Tensor) -> bool:
        """Whether it stays where it is until the host's budget has been checked."""
        is_in_file = is_waiting(parameter) or pages.is_mapped(data_of(parameter))
        return is_in_file or self.formats.is_due(parameter) or self._config.disk is not None

    def take_over(self, optimizer: Optimizer, former: type[Optimizer] | None = None) -> None:
        """From now on its ``step`` is :meth:`update`. ``former`` is the class that it had, if it was changed."""
        self.updater.take_over(optimizer, self.update, former)

    def check_host(self, optimizers: Sequence[Optimizer], *, accumulates: bool, zeroes: bool) -> None:
        """Refuse a model that does not fit the host."""
        self.formats.choose()  # ``configure_optimizers`` may have frozen some.
        optimizers, budgets = optimizers if self._training else [], self._budgets
        states = {optimizer: self.updater.state_bytes(optimizer, accumulates) for optimizer in optimizers}
        host, room, self.governor.host_room = budgets.check_host(
            self.weights.memory, self.formats, states, has_one_backward=zeroes and not accumulates
        )
        self.weights.policy.room, self.governor.stash_room, self._passing = room, budgets.stash_room, host.size.passing
        lines = [summary(self._module, budgets.blocks, self._plan, self._device, host), *kept_gradients(room)]
        copies = copied_bytes(self._choice.parameters(), self.formats) * self.streams
        lines += quantized_copies(copies, self.governor.allow_copies(copies))
        lines += [*savings(self._module, self._config, self.formats), *routing(self._module, optimizers)]
        lines += on_ranks(self._team, filter(self.ranks.runs_as_user, optimizers)) if self._team else []
        self._summary = "\n".join(lines)

    def move_in(self) -> None:
        """Packing loses bits, so it comes after everything that could refuse the run."""
        mirrors = self._cast if self._budgets.has_mirrors else None
        self.ranks.move_in(training=self._training, mirrors=mirrors, under_gradients=self._budgets.lands)
        self.formats.allow_rounding(self._training)
        self._say(self._summary)

    # Forward

    @contextlib.contextmanager
    def step(self, training: bool) -> Iterator[None]:
        """Wraps one training, validation, test or prediction step."""
        if training:
            self.ranks.convert()
            self.formats.has_stepped, self._before_step = True, (self._custom_functions, hooks_made())
            self.updater.begin_step()
            self.ranks.begin_step()
        if self.phase is Phase.BACKWARD:  # The last one raised.
            self._end_backward()
        self._quantizer.begin_step(training)
        self._compiler.begin_step(bool(self._quantizer.products))
        self.weights.begin_turns()
        with as_host():
            self.governor.begin_step(counts=training or not self._training, trains=self._training)
            self._shortage.begin_step(self.weights.bytes_on_device())
            self._has_aliases = self._guard.has_met_alias or has_aliases(self.weights)
        with labelled("megatrain: forward"), self._explaining("forward"), self._frames.step():
            try:
                yield
            finally:
                self._prefetcher.end_forward()
                self.governor.sample()
        with as_host():
            self.router.indices.check()
        if training and not self._has_listed_products:
            self._has_listed_products = True
            self._say(products(self._module, self._config.matmul, self._quantizer.used))
            if not self._quantizer.used:
                warnings.warn(
                    f"megatrain: matmul={self._config.matmul!r} has changed no product of the first step. It needs "
                    "repeated layers that you have not compiled yourself, with matrices whose sides are multiples of "
                    "32, and at least 128.",
                    stacklevel=2,
                )
        if self.governor.first_choice is not None and not self._has_announced:
            self._has_announced = True
            self._say(placed(*self.governor.first_choice))

    @contextlib.contextmanager
    def _explaining(self, place: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            if not any(note.startswith("megatrain") for note in getattr(error, "__notes__", ())):
                place = "backward" if self.phase is Phase.BACKWARD else place
                more = " 8-bit products take some room too: try matmul='native'." * bool(self._quantizer.used)
                error.add_note(f"megatrain: {self._shortage.cause(error, place, self.governor.staying_bytes)}{more}")
            raise

    @contextlib.contextmanager
    def run_block(self, block: Block, forward: Forward, arguments: Sequence[Any], opaque: bool) -> Iterator[Call]:
        """Wraps one run of a block: plan, bind, record, close. It is ``opaque`` if the user compiled or scripted it."""
        frames, governor, outputs = self._frames, self.governor, list[Any]()
        if self.phase is Phase.CLOSED or frames.is_inside_block or self._is_other_thread(opaque):
            yield forward, outputs
            return
        tokens = 0 if opaque or under_transform() else self._chunker.tokens(block, arguments)
        is_outermost, is_checkpointed = frames.running is None, bool(tokens) and frames.is_checkpointed
        may_compile = not (opaque or tokens) and (frames.between is not None or in_backward())
        with self._shortage.running(block, bool(tokens)), self._planned(block, arguments) as wanted:
            operands = AS_THEY_ARE
            mode, first_node = frames.mode_for(block, wanted, opaque), nodes_made()
            if may_compile and self._compiler.takes(block, governor.is_measuring):
                forward, opaque = self._compiler.function(block, forward, is_library_layer(block)), True
                operands = self._compiler.operands(block)
            with frames.recording(block, arguments, mode) as recorder:
                recorder.products = governor.products(block)
                with (
                    self._bound(block, recorder, is_outermost and not (opaque or tokens) and mode == wanted == "keep"),
                    frames.watching(block, recorder, mode, arguments, self._guard.aside()),
                    self._in_chunks(tokens, recorder, mode, is_checkpointed)
                    if tokens
                    else self._around(block, opaque, operands),
                ):
                    yield forward, outputs
                if may_compile and not opaque:
                    self._compiler.learn(block, recorder)
                with as_host(), governor.closing(recorder if is_outermost and mode != "keep" else None, arguments):
                    frames.close(block, recorder, mode, arguments, outputs, governor)
                if recorder.is_bare:
                    with as_host():
                        governor.keep(BareRun(frames, recorder.frame, outputs, first_node))
                elif mode == wanted == "keep" and not recorder.frame.is_empty:
                    governor.keep(recorder.frame)

    @contextlib.contextmanager
    def _planned(self, block: Block, arguments: Sequence[Any]) -> Iterator[str]:
        """Gives what the plan wants for the block's activations."""
        frames, governor = self._frames, self.governor
        frames.lent_input.end()
        if not self.streams or frames.running is not None or in_backward() or under_transform():
            yield self._plan.activations
            return
        if torch.is_grad_enabled() and governor.guests.visits:
            governor.end_hosting()
        elif not torch.is_grad_enabled() and self._has_guests(block, arguments):
            yield "keep"
            return
        try:
            with as_host():
                wanted = governor.enter(block, arguments, frames.between is not None)
                if wanted != "keep" and torch.is_grad_enabled():
                    self._shortage.check_inputs(block, arguments, governor.stash_room)
                if frames.between is not None and not frames.between.frame.is_empty:
                    if governor.running is not None:
                        governor.running.saved += frames.between.held_bytes()
                    frame = frames.close_between(keeps=wanted == "keep")
                    if wanted == "keep":
                        governor.keep(frame)
            yield wanted
        finally:
            governor.leave()

    def _has_guests(self, block: Block, arguments: Sequence[Any]) -> bool:
        """See Note [Guests]."""
        self.governor.has_room = False
        with as_host(), off_tape():
            return self.governor.guests.enter(block, lambda: self._chunker.need(block, arguments))

    @contextlib.contextmanager
    def _bound(self, block: Block, recorder: Recorder, is_kept: bool) -> Iterator[None]:
        """See Note [Binding] and Note [Bare layers]."""
        binds = self.streams and block.is_layer and not self.governor.guests.streams_singly
        if not binds or not self.router.is_training_thread or under_transform():
            yield
            return
        binding = block.binding(self._device, bool(self._quantizer.products))
        with labelled("megatrain: upload"), as_host(), off_tape():
            recorder.bound = dict(self._prefetcher.bind(binding))
        recorder.is_library = is_library_layer(block)
        if (
            is_kept
            and recorder.is_library
            and self.governor.has_room
            and not self._has_aliases
            and recorder.bound
            and self.router.in_step
        ):
            is_watched = (
                in_backward()
                or self._frames.has_met_checkpoint
                or self._frames.is_checkpointed
                or self.router.ties.by_storage
            )
            recorder.is_bare = not is_watched and all([source.weight.resident for source in recorder.bound])
        yield
        self._prefetcher.learn(binding, recorder.fetched)

    @contextlib.contextmanager
    def _in_chunks(self, tokens: int, recorder: Recorder, mode: str, is_checkpointed: bool) -> Iterator[None]:
        recorder.chunks, recorder.frame.is_tight = Chunks(tokens, self.weights, recorder), True
        self._link.retire()
        with recorder.chunks.running(mode == "keep", is_checkpointed):
            yield

    def _around(self, block: Block, opaque: bool, operands: Operands) -> contextlib.AbstractContextManager[Any]:
        """For a block whose ops the router would not see."""

        def plain(parameter: Tensor) -> Tensor:
            if form := operands.quantized.get(id(parameter)):
                return self._quantizer.traced(parameter, form)
            # A packed weight would break the graph.
            return (
                parameter.clone()
                if self._plan.compiles and isinstance(parameter, Packed)
                else parameter.view_as(parameter)
            )

        if self.streams:
            return self.router.swapped_in(block.module, *operands) if opaque else contextlib.nullcontext()
        if opaque:
            return swapped(block.module, plain, also=operands.quantized)
        if self._quantizer.has_work_in(block.module):
            return self._quantizer.watching()
        is_alone = not self._frames.is_checkpointed and self._plan.activations == "recompute"
        defers = is_alone and self._frames.between is not None and type(block.module) is nn.Linear
        return DeferringHead() if defers else contextlib.nullcontext()

    def _is_other_thread(self, opaque: bool) -> bool:
        """Its blocks run with no recompute and no prefetch."""
        if threading.get_ident() == self._thread or in_backward():
            return False
        if opaque and self.streams:
            raise RuntimeError(
                "A compiled or scripted block was called from a thread other than the training one. megatrain must "
                "swap its weights for that, which the training thread would see. Call it from a hook, or on a copy."
            )
        return True

    def _notice_function(self, function: type) -> None:
        self._custom_functions += not is_ours(function)
        if self.router.is_training_thread:
            self._frames.lent_input.end()
        if self._frames.running is not None:
            self._frames.running.functions.add(function)
            if self._frames.running.chunks is not None and self.router.is_training_thread:
                self._frames.running.chunks.copy_leaves()

    # Backward

    @contextlib.contextmanager
    def backward(self, loss: Tensor, accumulation: Accumulation, update_follows: bool) -> Iterator[None]:
        """Wraps a backward that is known in advance. A bare ``loss.backward()`` works too, with less overlap.

        If an ``update_follows``, the gradients are zeroed after that.
        """
        policy, governor = self.weights.policy, self.governor
        governor.end_hosting()
        self._quantizer.begin_backward()
        self._prefetcher.end_forward()
        self._frames.begin_backward()
        if update_follows and self.ranks.is_alone:
            policy.review_room()
        # See Note [Hidden update]. On several ranks, no update starts before all have ended their backward.
        is_unwatched = accumulation.is_unwatched and self.ranks.is_alone and not self.router.has_other_threads
        early = is_unwatched and not (accumulation.clip or accumulation.needs_norm or self._graph_has_user_code())
        if governor.is_measuring:
            governor.update = accumulation.micro_batches, self.updater.cost(accumulation, early)
        custom = self._custom_functions != self._before_step[0]
        try:
            policy.update_follows = update_follows
            with (
                labelled("megatrain: backward"),
                self._explaining("backward"),
                self.updater.backward(loss, accumulation, early and governor.is_routine, custom),
            ):
                yield
        finally:
            policy.update_follows = False

    @contextlib.contextmanager
    def autograd(self) -> Iterator[None]:
        """Wraps a stock ``loss.backward()``. The guard steps aside if it would have nothing to do: see Note [Guard]."""
        has_user_code = self._graph_has_user_code() or self._frames.has_met_checkpoint or self.router.ties.by_storage
        with (
            self.governor.backward(self._frames.sizes) as may_run_out,
            contextlib.nullcontext() if has_user_code or may_run_out else self._guard.aside(),
        ):
            yield

    def _graph_has_user_code(self) -> bool:
        with as_host():
            is_hooked = any([weight.has_hooks for weight in self.weights])
        return is_hooked or (self._custom_functions, hooks_made()) != self._before_step

    def _notice_backward(self) -> None:
        if self.phase is Phase.OPEN and in_backward():
            self.phase, self.weights.policy.may_wait = Phase.BACKWARD, self.governor.has_room
            self.governor.end_hosting()
            self._prefetcher.end_forward()
            after_backward(self._end_backward)

    @property
    def takes_gradients(self) -> bool:
        return self.ranks.takes_gradients

    def receive(self, weight: Weight, gradient: Tensor, rows: Tensor | None) -> None:
        """Send a device gradient to the other ranks, into the optimizer's state, or to the host. Call as host."""
        self._notice_backward()
        weight.gradient.check_kept()
        self.weights.policy.read_after_update |= self._frames.between is not None and self.router.in_step
        self._link.retire(keep=self._plan.window)
        if rows is not None and (not self.ranks.is_alone or self.updater.is_folding or self._link.compresses(gradient)):
            is_whole = self.ranks.is_alone and not (weight.gradient.is_hidden or weight.gradient.is_expected)
            if is_whole and weight.store is not None and self._cast is torch.bfloat16:  # As other packed weights' are.
                gradient = gradient.bfloat16()
            whole = gradient.new_zeros(weight.host.shape)
            gradient, rows = whole.index_copy_(0, self._link.upload_copy(rows), gradient), None
        if self.ranks.take(weight, gradient) or self.updater.take(weight, gradient):
            return
        if rows is None:
            weight.gradient.push(gradient, weight.lend_mirror)
        else:
            weight.gradient.push_rows(gradient, rows)

    def _end_backward(self) -> None:
        self.phase = Phase.OPEN
        self.governor.sample()
        self._frames.end_backward()
        self._prefetcher.end_forward()
        self._prefetcher.release()
        self.weights.policy.end_backward()

    # Update

    def update(self, optimizer: Optimizer, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What ``optimizer.step`` calls. Lightning's closure, with the forward and the backward, runs inside this."""
        with as_host():
            self.router.indices.check()  # Under manual optimization, the step has not ended.
        self.governor.end_hosting()
        with self._explaining("update"):
            result = self.updater.step(optimizer, step, *args, **kwargs)
        self.governor.sample()
        return result

    def before_saving(self) -> None:
        """Blocks' inputs may have taken the RAM that saving needs. Between steps, their buffers are idle."""
        if available_host_bytes() < 2 * self._passing:
            self._link.pool.clear()

    # Teardown

    def close(self) -> None:
        with contextlib.closing(DeferredInterrupt()) as interrupt, self.exit:
            interrupt.defer()  # The last update may still be running.
            self.exit.callback(self._stop)
            self.formats.allow_rounding(False)
            self.formats.notice_thawing()
            self._budgets.close()
            self.updater.close()

    def _stop(self) -> None:
        was, self.phase = self.phase, Phase.CLOSED
        if was is Phase.BACKWARD:
            drop_abandoned_backward()
        self.router.close()  # A graph that the module keeps would keep the module for ever.
        self._frames.end_run()
        self._prefetcher.release()


def _check_parameters(module: Any) -> None:
    for name, parameter in module.named_parameters():
        if isinstance(parameter, HostTensor):
            raise RuntimeError(
                f"The parameter {name!r} belongs to a megatrain run that has not ended. Call the module directly from "
                "a hook instead of starting another Trainer on it."
            )
        if parameter.is_meta:
            raise ValueError(
                f"The parameter {name!r} is on the meta device, so it has no values to train. Give the module real "
                "weights first, with `load_weights` or in `configure_model`."
            )
