"""Decides where each use of a host tensor runs, and uploads the weights that it needs.

Note [Routing]
Parameters are never swapped out of their modules. An op that computes with one gets a device copy at that moment, in
the dtype that autocast would cast it to, and usually finds it already prefetched. So there is one path for a weight
read inside its block or anywhere else, ``weight.dtype`` never lies, and a write in the middle of a forward reaches the
truth.

- A view or a write stays on the host.
- An op that also has a device operand, other than a scalar, runs on the device. So does one on weights alone, if it is
  part of a forward.
- Anything else runs on the host, and gives another host tensor.

Only the training thread is ever part of a forward. Any other gets plain copies, and leaves the prefetcher alone.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..engine.block import Prefetcher
from ..engine.frames import Frames
from ..engine.governor import Governor
from ..engine.recorder import Recorder
from ..engine.shortage import Shortage
from ..engine.weight import Source, Weight, Weights
from ..kernels.layout import is_dense
from ..matmul.quantized import Form
from ..memory.arena import Purpose
from ..memory.cuda import retried
from ..memory.link import Upload
from ..rows.stand_in import StandIn
from ..tensors.nested import LEAVES, map_tensors, tensors_in
from ..tensors.packed import memory_of
from ..tensors.pending import restore
from ..tensors.spent_gradients import settle_stand_in, stand_ins
from ..tensors.torch_functions import AUTOCAST, Role, name_of, role_of, written_by
from ..tensors.views import is_describable
from ..torch_internals import (
    as_host,
    base_of,
    gradient_hooks,
    in_backward,
    native_apply,
    off_tape,
    top_saved_hooks,
    transforms_are_active,
    version_of,
    will_run,
)
from .collectives import on_copies
from .host_ops import OnHost
from .host_tensor import Handler, HostClasses, HostTensor, swapped
from .known_indices import KnownIndices
from .quantizer import Choice, Quantizer
from .ties import Ties


class Receiver(Protocol):
    """The runtime, as the backward of a weight sees it."""

    @property
    def takes_gradients(self) -> bool: ...

    def receive(self, weight: Weight, gradient: Tensor, rows: Tensor | None) -> None: ...


Override = Callable[["Router", Any, Any, dict[str, Any]], Any]


class Router(Handler):
    """Gets every call on a host tensor. The runtime owns it. It has no states. See Note [Routing]."""

    def __init__(
        self,
        weights: Weights,
        prefetcher: Prefetcher,
        frames: Frames,
        governor: Governor,
        shortage: Shortage,
        choice: Choice,
        receiver: Receiver,
        overrides: Mapping[str, Override],
        writing: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> None:
        """``overrides`` need more than the rules above, and go by name. ``writing`` wraps each call on the host."""
        self.weights, self.governor, self.device = weights, governor, weights.link.device
        self.receiver: Receiver | None = receiver
        self._shortage = shortage
        self._prefetcher, self._frames, self._overrides, self._writing = prefetcher, frames, overrides, writing
        self._kind, self.classes = self.device.type, HostClasses(self)
        self.ties = Ties(weights, lambda host, values: self.on_host(Tensor.copy_, (host, values), {}))
        self.indices = KnownIndices(weights.link)
        self.quantizer = Quantizer(choice, weights, frames, governor, self)
        self.in_optimizer = False
        """The ``step`` of one of the user's own is running."""
        self.has_other_threads = False
        """Whether any thread but the training one has used a host tensor."""

    @property
    def is_training_thread(self) -> bool:
        return threading.get_ident() == self.classes.thread

    @property
    def in_step(self) -> bool:
        return self._frames.between is not None and self.is_training_thread

    @contextlib.contextmanager
    def swapped_in(
        self, module: nn.Module, mirrored: Collection[int] = (), quantized: Mapping[int, Form] = {}
    ) -> Iterator[None]:
        """With device copies. Parameters go by their ids, and those that are ``mirrored`` come in autocast's dtype."""
        cast, brought = torch.get_autocast_dtype(self.device.type), []

        def bring(parameter: Tensor) -> Tensor:
            if form := quantized.get(id(parameter)):
                return self.quantizer.traced(parameter, form)
            copy = self.bring(parameter, cast if id(parameter) in mirrored else None)
            brought.append((parameter, copy, _version(copy)))
            return copy

        with swapped(module, bring):
            yield
        self._write_back(brought)

    def pointer_for_block(self, copy: Tensor) -> int:
        """The address of a device tensor, which stays valid until the block ends."""
        assert self._frames.running is not None
        self._frames.running.uses[object()] = copy
        return copy.data_ptr()

    @property
    def may_defer(self) -> bool:
        """Whether a ``linear`` here could be the model's last. A checkpoint must see the same ops each time."""
        return self.in_step and not self._frames.is_inside_layer and not self._frames.is_checkpointed

    @property
    def in_block(self) -> bool:
        return self._frames.running is not None and self.is_training_thread

    def handle(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != self.classes.thread:
            self.has_other_threads = True
        elif (
            function in self.quantizer.products
            and (result := self.quantizer.multiply(function, args, kwargs)) is not None
        ):
            return result
        elif (running := self._frames.running) is not None and running.bound and not (kwargs or running.chunks):
            result = self._on_bound(running, function, args)
            if result is not NotImplemented:
                return result
        if override := self._overrides.get(name_of(function)):
            return override(self, function, args, kwargs)
        return self.route(function, args, kwargs)

    def _on_bound(self, running: Recorder, function: Any, args: Any) -> Any:
        """What the rules come to for the commonest call: device tensors, and bound weights at their first use."""
        casts = function in AUTOCAST
        if not casts and (role_of(function) is not Role.COMPUTE or name_of(function) in self._overrides):
            return NotImplemented
        cast = torch.get_autocast_dtype(self._kind) if casts and torch.is_autocast_enabled(self._kind) else None
        uploads: dict[Source, tuple[int, Any]] = {}
        has_operand = False
        for index, each in enumerate(args):
            if type(each) is Tensor:
                has_operand = has_operand or (each.dim() > 0 and each.device == self.device)
            elif weight := self.weights.of(each):
                if not running.is_library:
                    weight.refresh()
                upload = running.bound.get(source := weight.source(cast))
                if upload is None or upload is not source.on_device() or source in uploads:
                    return NotImplemented
                uploads[source] = index, upload
            elif type(each) not in LEAVES:
                return NotImplemented
        if not has_operand or self.governor.is_measuring or transforms_are_active():
            return NotImplemented
        given, brought, needs_hooks = list(args), [], False
        with as_host(), off_tape():
            for source, (index, upload) in uploads.items():
                differentiable = args[index].requires_grad and torch.is_grad_enabled()
                copy = given[index] = self._hand_out(source, upload, differentiable)
                brought.append((args[index], copy, version_of(copy)))
                needs_hooks |= running.is_bare and (not source.is_mirror or top_saved_hooks() is not None)
        result = self._frames.call_hooked(function, given, {}) if needs_hooks else function(*given)
        if any([version_of(copy) != version for _, copy, version in brought]):
            self._write_back(brought)
        return result

    def route(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        role = role_of(function)
        if role is Role.COLLECTIVE:
            return on_copies(self.device, function, args, kwargs)
        if role is Role.FACT:
            if self._frames.running is not None and name_of(function) == "dtype":
                self._frames.running.asked_dtype.add(id(args[0]))
            with as_host():
                return function(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        restore(tensors)
        with as_host():
            hosts = [tensor for tensor in tensors if isinstance(tensor, HostTensor)]
            for tensor in hosts:
                self.prepare(tensor)
            on_device = [tensor for tensor in tensors if tensor.device.type == self.device.type]
            if role is Role.LAYOUT or (role is Role.VIEW and not _gathers(function, tensors[0], on_device)):
                result = self._disguise(function(*args, **kwargs), tensors)
                if name_of(function) in ("data", "detach") and not in_backward() and not result.is_inference():
                    self.classes.dispatch(result)  # The aliases that get kept, as in a state dict.
                return result
            written = tensors_in(written_by(function, args, kwargs))
            if any(tensor.is_cpu for tensor in written):
                return self.on_host(function, args, kwargs)
            # A factor such as an EMA's decay is no reason to put every weight's result on the device.
            only_factors = not self.in_block and all(t.dim() == 0 and not t.requires_grad for t in on_device)
            if (not on_device or (only_factors and not written)) and not self._is_part_of_forward(function, hosts):
                with contextlib.suppress(NotImplementedError):  # An op that only the device has.
                    return self.on_host(function, args, kwargs)
        return self.on_device(function, args, kwargs)

    def _is_part_of_forward(self, function: Any, hosts: list[HostTensor]) -> bool:
        if function in AUTOCAST and torch.is_autocast_enabled(self.device.type):
            return True
        if not all(self.weights.behind(tensor) for tensor in hosts):
            return False
        if self.in_block:
            return True
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in hosts)
        return (self.in_step or in_backward()) and (differentiable or function in AUTOCAST)

    def prepare(self, tensor: Tensor) -> None:
        """Wait for an update that is writing it. If it is a spent gradient's stand-in, give it the real values."""
        self.weights.await_tensor(tensor)
        if stand_ins:
            settle_stand_in(tensor)

    def on_host(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with as_host():
            if self.in_step:
                self.note_detours(tensors_in((args, kwargs)))
            if torch.is_grad_enabled():  # The mode moves operands below autograd, which must see these move.
                args, kwargs = map_tensors(lambda t: t.cpu() if t.requires_grad else t, (args, kwargs))
            with self._writing(), OnHost(self.device, self.weights) as mode:
                result = function(*args, **kwargs)
            if mode.written:
                self.note_write()
            for weight in () if self.is_training_thread else mode.written:
                weight.note_write_elsewhere()
            return self._disguise(result, tensors_in((args, kwargs)))

    def note_write(self) -> None:
        if self._frames.running is not None and self.is_training_thread:
            self._frames.running.writes_weights = True

    def note_detours(self, hosts: Iterable[Tensor]) -> None:
        """A backward may come back to these weights, or add to their gradients, without the engine's knowledge."""
        for host in hosts:
            if host.is_cpu and (weight := self.weights.behind(host)):
                weight.note_detour()

    def _disguise(self, result: Any, inputs: list[Tensor]) -> Any:
        for tensor in tensors_in(result):
            if tensor.is_cpu and not any(tensor is given for given in inputs):
                self.classes.disguise(tensor)
        return result

    def on_device(
        self, function: Any, args: Any, kwargs: dict[str, Any], also_written: Any = (), instead: Any = None
    ) -> Any:
        """``instead`` is called in place of ``function``."""
        kind = self._kind
        casts = function in AUTOCAST and "out" not in kwargs and torch.is_autocast_enabled(kind)
        cast = torch.get_autocast_dtype(kind) if casts else None
        brought: dict[int, tuple[Tensor, Tensor, int]] = {}

        def bring(host: Tensor) -> Tensor:
            if id(host) not in brought:
                self.prepare(host)
                copy = self.bring(host, cast)
                brought[id(host)] = host, copy, _version(copy)
            return brought[id(host)][1]

        with as_host():
            args, kwargs = map_tensors(bring, (args, kwargs), HostTensor)
        call, running = instead or function, self._frames.running
        if self.in_block and running is not None and running.chunks is not None and instead is None:
            call = functools.partial(_in_chunks, running.chunks, function)
        result = self._frames.call_hooked(call, args, kwargs) if self.in_block else call(*args, **kwargs)
        if self.governor.is_measuring and function in AUTOCAST and isinstance(result, Tensor) and not in_backward():
            self._note_products(function, (copy for _, copy, _ in brought.values()), result)
        self._write_back(brought.values(), also_written)
        return result

    def _write_back(self, brought: Iterable[tuple[Tensor, Tensor, int]], also_written: Any = ()) -> None:
        """For writes that a function's name did not give away, such as that of ``embedding(max_norm=)``."""
        for host, copy, version in brought:
            if (declared := _version(copy) != version) or any(host is tensor for tensor in also_written):
                with torch.no_grad(), as_host():
                    self.on_host(Tensor.copy_, (host if declared else host.data, copy), {})

    def bring(self, host: Tensor, cast: torch.dtype | None = None) -> Tensor:
        """A device tensor with the values of a host tensor, and its place in the graph. Call as host."""
        weight = self.weights.of(host)
        differentiable = host.requires_grad and torch.is_grad_enabled()
        if transforms_are_active() or not self.is_training_thread:
            self.note_detours([host])
            return host.to(self.device)
        if weight is not None:
            return self._fetch(weight, cast, differentiable)
        if differentiable:
            weight = self.weights.of(base_of(host)) if base_of(host) is not None and host.grad_fn is not None else None
        else:
            weight = self.weights.behind(host)
        if weight is None or not _lies_within(host, weight):
            self.note_detours([host])
            return host.to(self.device)
        # The gradient of a view that repeats elements is a sum, which must not be taken in 16 bits.
        whole = self._fetch(weight, cast if is_dense(host) else None, differentiable)
        return whole.as_strided(host.shape, host.stride(), host.storage_offset() - weight.host.storage_offset())

    def _fetch(self, weight: Weight, cast: torch.dtype | None, differentiable: bool) -> Tensor:
        weight.refresh()
        running, source = self._frames.running, weight.source(cast)
        uses = running.uses if running is not None and differentiable else {}
        if source in uses:
            # Autograd would sum the gradients of a shared 16-bit copy in 16 bits, so further uses share a native one.
            source = weight.source()
        if (used := uses.get(source)) is not None and self.weights.source_of(used, used.untyped_storage()):
            return used
        with off_tape():
            return self._hand_out(source, self._upload(source), differentiable)

    def _upload(self, source: Source) -> Upload:
        running = self._frames.running
        if self.governor.is_measuring and not in_backward():
            self.governor.note_weight(source)
        upload = source.on_device() if running is not None and source in running.bound else None
        return upload or retried(lambda: self._prefetcher.fetch(source), self.governor.give_way)

    def bring_quantized(self, source: Source, edge_dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """Its bytes, and its edge if it needs one. Call as host."""
        parameter, edge = source.weight.parameter, None
        differentiable = parameter.requires_grad and torch.is_grad_enabled()
        with off_tape():
            data = self._hand_out(source, self._upload(source), differentiable)
            if differentiable:
                blank = data.new_empty_strided(parameter.shape, (0,) * parameter.dim(), dtype=edge_dtype)
                edge = _use(parameter, (blank, source, self, None))
        return data, edge

    def _hand_out(self, source: Source, upload: Upload, differentiable: bool) -> Tensor:
        """Call as host, and off the tape."""
        self._note_use(source.weight, differentiable)
        if not torch.is_grad_enabled():
            self.governor.guests.note(source)
        is_ready = source.weight.store is None and not source.is_quantized
        copy = upload.claim() if is_ready else retried(upload.claim, self.governor.give_way)
        if differentiable and not source.is_quantized:
            copy = _use(source.weight.parameter, (copy, source, self, None))
        if (running := self._frames.running) is not None:
            running.fetched.append(source)
            if source in running.bound:
                running.bound[source] = None
            if differentiable:
                running.uses[source] = None if source.is_mirror else copy
        return copy

    def _note_use(self, weight: Weight, differentiable: bool) -> None:
        if self._frames.between is not None and not in_backward():
            self.weights.take_turn(weight)
            if not differentiable:
                weight.note_detour()

    def look_up_on_device(self, weight: Weight, indices: Tensor) -> Tensor | None:
        """For a table that is a guest. Call as host."""
        if torch.is_grad_enabled():
            return None
        self.governor.guests.note(source := weight.source(), only_rows=True)
        if not source.is_guest:
            return None
        self._note_use(weight, False)
        with off_tape(), contextlib.suppress(torch.OutOfMemoryError):
            return source.look_up(indices)
        return None

    def bring_rows(self, weight: Weight, rows: Tensor) -> Tensor:
        """As :meth:`bring`, for some rows of a weight. Call as host, and off the tape."""
        differentiable = weight.parameter.requires_grad and torch.is_grad_enabled()
        self._note_use(weight, differentiable)
        with torch.no_grad():
            copy = weight.upload_rows(rows)
        if not differentiable:
            return copy
        return _use(weight.parameter, (copy, weight.source(), self, rows))

    def _note_products(self, function: Any, copies: Iterable[Tensor], result: Any) -> None:
        """Tell the governor the FLOPs of a call on these copies of weights."""
        convolves = name_of(function).startswith("conv")
        for copy in filter(is_describable, copies):
            if copy.dim() >= 2 and (source := self.weights.source_of(copy, copy.untyped_storage())):
                channels = result.shape[1 if convolves else -1] if result.dim() > convolves else 1
                size = copy.numel() if convolves else copy.shape[-2] * copy.shape[-1]
                flops = 2 * size * result.numel() / max(channels, 1)
                self.governor.note_weight(source, flops, recomputed=isinstance(result, StandIn))

    def before_whole_logits(self, size: int, cause: str) -> None:
        self._shortage.whole_logits = size, cause
        with as_host():
            self.governor.make_room(2 * size)

    def is_alias(self, host: Tensor) -> bool:
        """Whether a weight has its memory, or is tied to it. Call as host."""
        return self.weights.behind(host) is not None or host.untyped_storage() in self.ties.by_storage

    def wrap_hooks(self, weight: Weight) -> None:
        """Autograd is about to show them a gradient that is on the host. Call as host."""
        hooks = gradient_hooks(weight.parameter) or {}
        for key, hook in hooks.items() if self.receiver else ():
            if not isinstance(hook, _HookOnHost):
                hooks[key] = _HookOnHost(hook, self.classes)

    def unwrap_hooks(self, weight: Weight) -> None:
        with as_host():
            hooks = gradient_hooks(weight.parameter) or {}
        hooks.update({key: hook.inner for key, hook in hooks.items() if isinstance(hook, _HookOnHost)})

    def close(self) -> None:
        """A backward that comes later fills ``.grad`` by way of autograd."""
        self.receiver = None

    def returned(self, tensor: Tensor, value: Tensor) -> None:
        with as_host():
            tensor.data = self.weights.link.memory.empty_like(value, value.dtype, Purpose.WEIGHTS).copy_(value)
        if weight := self.weights.of(tensor):
            weight.refresh()

    def copied(self, result: Tensor, original: Tensor) -> Tensor:
        if (weight := self.weights.of(original)) is not None:
            self.weights.adopt(result, f"a copy of {weight.name}")  # type: ignore[arg-type]
        return self.classes.disguise(result)


def _in_chunks(chunks: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return chunks.call(function, args, kwargs)


def _gathers(function: Any, viewed: Tensor, on_device: list[Tensor]) -> bool:
    """Whether a call that could give a view of a host tensor gives a copy, as indexing by a device tensor does."""
    indexes = name_of(function) == "__getitem__"
    return indexes and (not viewed.is_cpu or any(t.dim() or t.dtype is torch.bool for t in on_device))


def _lies_within(view: Tensor, weight: Weight) -> bool:
    weight.refresh()
    host = weight.host
    if weight.store is not None:
        return view.dtype is host.dtype and memory_of(view) is weight.store
    whole_storage = host.nbytes == host.untyped_storage().nbytes()
    return view.dtype is host.dtype and whole_storage and memory_of(view) is host.untyped_storage()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


class Use(torch.autograd.Function):
    """The edge between a parameter and its copy on the device. Its backward sends the gradient to the host."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, given: tuple[Tensor, Source, "Router", Tensor | None]) -> Tensor:
        """With rows, which are on the host, the copy holds only those rows."""
        copy, ctx.source, ctx.router, ctx.rows = given
        ctx.set_materialize_grads(False)
        ctx.source.weight.gradient.expect(ctx)
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        weight, receiver = ctx.source.weight, ctx.router.receiver
        weight.gradient.stop_expecting(ctx)
        if gradient is None:
            return None, None
        with as_host(), off_tape():
            # If anything but ``.grad`` would see this gradient, autograd gets a real host tensor.
            is_seen = torch.is_grad_enabled() or gradient.layout is not torch.strided or weight.has_hooks
            if receiver and receiver.takes_gradients and not is_seen and will_run(ctx.next_functions[0][0]):
                if weight.parameter.requires_grad:
                    # An addition hands one gradient to both operands, and some kernels' backwards write to theirs.
                    receiver.receive(weight, gradient if ctx.source.is_mirror else gradient.clone(), ctx.rows)
                return None, None
            ctx.router.wrap_hooks(weight)
            weight.note_detour()
            gradient = gradient.cpu().to(weight.host.dtype)
            if ctx.rows is not None:
                gradient = gradient.new_zeros(weight.host.shape).index_add(0, ctx.rows, gradient)
            return gradient, None


_use = native_apply(Use)
"""``Use.apply`` would take the parameter for one that needs uploading."""


class _HookOnHost:
    """Lets a hook on a parameter mix its gradient with device tensors."""

    def __init__(self, inner: Callable[[Tensor], Tensor | None], classes: HostClasses) -> None:
        self.inner, self._classes = inner, classes

    def __call__(self, gradient: Tensor) -> Tensor | None:
        result = self.inner(self._classes.disguise(gradient))
        with as_host():
            return None if result is None else result.cpu()
