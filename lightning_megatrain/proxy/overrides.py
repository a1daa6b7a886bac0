"""The uses of a host tensor that Note [Routing]'s rules do not cover: asking where it is, moving it, and autograd."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..rows.deferred import real
from ..rows.logits import defer, is_head
from ..rows.stand_in import StandIn
from ..tensors.nested import map_tensors
from ..tensors.views import is_describable
from ..torch_internals import as_host, off_tape, transforms_are_active
from .host_tensor import HostTensor
from .routing import Override, Router

_HANDLERS: dict[str, Override] = {}
_DTYPES = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}


def overrides_for(device: torch.device) -> dict[str, Override]:
    facts = {"device": device, "get_device": device.index, "is_cpu": False, f"is_{device.type}": True}
    answers: dict[str, Override] = {name: functools.partial(_answer, fact) for name, fact in facts.items()}
    # cuDNN would re-point an RNN's weights into a buffer of its own. Without that, it packs them on each call.
    return answers | dict.fromkeys(("_cudnn_rnn_flatten_weight", "record_stream"), lambda *call: None) | _HANDLERS


def _answer(fact: object, router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> object:
    if id(args[0]) not in router.classes.honest:
        return fact
    with as_host():
        return function(*args, **kwargs)


def _handles(*names: str) -> Callable[[Override], Override]:
    def register(handler: Override) -> Override:
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def _probe(router: Router, host: Tensor) -> Tensor:
    """An empty device tensor, for a function that takes only its dtype and device from a tensor."""
    with as_host():
        return torch.empty(0, dtype=host.dtype, device=router.device)


@_handles("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")
def _new(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = _probe(router, args[0]) if isinstance(args[0], HostTensor) else args[0]
    return router.on_device(function, (first, *args[1:]), kwargs)


@_handles("to", "type_as", "type", "cpu", "cuda", *_DTYPES)
def _convert(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    rest, kwargs = map_tensors(functools.partial(_probe, router), (tuple(args[1:]), dict(kwargs)), HostTensor)
    if not isinstance(tensor, HostTensor):
        return function(tensor, *rest, **kwargs)
    # An empty tensor shows what the call would do, in whichever of its many forms it came.
    probe, memory_format = _probe(router, tensor), kwargs.pop("memory_format", None)
    with off_tape():
        result = function(probe, *rest, **kwargs)
    if isinstance(result, str):
        return result
    device, dtype, copy = result.device, result.dtype, result is not probe
    options: dict[str, Any] = {
        "dtype": dtype,
        "memory_format": memory_format or torch.preserve_format,
        "copy": True,
    }
    if device != router.device:
        router.prepare(tensor)
        with as_host():  # Always a copy, as it would be from the device.
            router.note_detours([tensor] if router.in_step else [])
            return tensor.to(device, **options)
    if not copy and memory_format in (None, torch.preserve_format):
        return tensor
    return router.route(_converted, (tensor,), options)


def _converted(tensor: Tensor, **options: Any) -> Tensor:
    return tensor.to(**options)


@_handles("pin_memory", "share_memory_")
def _export(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return args[0] if function.__name__ == "share_memory_" else function(args[0].cpu(), *args[1:], **kwargs)


@_handles("numpy", "__array__")
def _to_numpy(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A read-only copy, since no write through it could be seen. An optimizer is taken to write to every weight."""
    if router.in_optimizer and not kwargs.get("force"):
        router.prepare(args[0])
        with as_host():
            return function(args[0].detach(), *args[1:], **kwargs)
    array = function(args[0].cpu(), *args[1:], **kwargs)
    if not kwargs.get("force"):
        array.flags.writeable = False
    return array


@_handles("__dlpack__")
def _to_dlpack(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Of a device copy, as its consumer expects. Some are refused, since no write to it could be seen."""
    with as_host():
        name = _name_if_lasting(router, args[0])
    if name is not None and not kwargs.get("copy"):
        raise BufferError(
            f"megatrain keeps {name} on the host, so DLPack cannot share its memory. Pass a copy, such as "
            "`weight.detach().clone()`, and write results back with `copy_`."
        )
    return router.on_device(function, args, kwargs)


@_handles("_to_copy")
def _copy_below_python(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """``torch.as_tensor(w, device=w.device)`` is the weight and ``torch.asarray`` may be, but both arrive as copies."""
    result = router.route(function, args, kwargs)
    with as_host():
        is_on_device = not result.is_cpu and result.dtype is args[0].dtype
        if is_on_device and not vars(args[0]).get("_is_copied") and (name := _name_if_lasting(router, args[0])):
            router.ties.forbid_writes(result, name)
    return result


def _name_if_lasting(router: Router, host: Tensor) -> str | None:
    """For a tensor over memory that the run goes on to read. Call as host."""
    if weight := router.weights.behind(host):
        return repr(weight.name)
    if not is_describable(host):
        return None
    for weight in router.weights:
        gradient = weight.parameter.grad
        if gradient is not None and is_describable(gradient) and gradient.untyped_storage() is host.untyped_storage():
            return f"the gradient of {weight.name!r}"
    return "this optimizer state" if host.untyped_storage() in router.classes.state else None


@_handles("detach")
def _detach(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = router.route(function, args, kwargs)
    if function is torch.ops.aten.detach.default:  # How ``torch.tensor(w)`` begins, which always copies.
        vars(result)["_is_copied"] = True
    return result


@_handles("set_")
def _set(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """``t.set_(source)`` is ``t.data = source``."""
    if len(args) != 2 or kwargs or not isinstance(args[1], Tensor):
        return router.route(function, args, kwargs)
    args[0].data = args[1]
    router.classes.disguise(args[0])
    return args[0]


@_handles("item", "tolist", "__bool__", "__float__", "__format__", "__index__", "__int__")
def _read(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    router.prepare(args[0])
    with as_host():
        return function(args[0].detach(), *args[1:], **kwargs)


@_handles("data_ptr")
def _pointer(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Inside a block it is for a kernel. Elsewhere it is for telling which weights are tied."""
    if not router.in_block:
        return router.route(function, args, kwargs)
    return router.on_device(router.pointer_for_block, args, kwargs)


@_handles("data=")
def _set_data(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    tensor, value = args
    if value is tensor:
        return
    router.prepare(value)
    weight, leaves = router.weights.of(tensor), not isinstance(value, HostTensor) and value.is_cpu
    if leaves:  # What ``module.cpu()`` does.
        router.prepare(tensor)
        if weight is not None and not weight.gradient.spent:
            weight.gradient.settle()
    with as_host():
        if weight is not None and (value.dtype, value.stride()) != (tensor.dtype, tensor.stride()):
            weight.gradient.leave_in_grad()  # ``module.half()`` converts it next.
        router.ties.untie(tensor)
        tensor.data = value.cpu() if isinstance(tensor, HostTensor) else value.to(router.device)
        if not value.is_cpu:
            router.ties.tie(value, tensor)
    if weight is not None:
        weight.refresh()
        router.note_write()
    if leaves:
        router.classes.park(tensor)


@_handles("grad", "_grad")
def _grad(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function is torch.autograd.grad:
        return _autograd_grad(router, args, kwargs)
    weight = router.weights.of(args[0])
    # Lightning zeroes gradients after ``training_step``, so what is there during it has been through an update.
    router.weights.policy.read_after_update |= router.in_step
    with as_host():
        gradient = args[0].grad if weight is None else weight.gradient.shown(router.classes.over)
    return None if gradient is None else router.classes.disguise(gradient)


@_handles("grad=", "_grad=")
def _set_grad(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    tensor, value = args[0], args[1] if len(args) > 1 else None
    if value is not None:
        router.prepare(value)
    if weight := router.weights.of(tensor):
        weight.gradient.discard()
    with as_host():
        if router.ties.by_storage and tensor.grad is not None and tensor.grad is not value:
            router.ties.untie(tensor.grad)
        tensor.grad = None if value is None else value.cpu()
        if value is not None and not value.is_cpu:
            router.ties.tie(value, tensor.grad)


def _plain_outputs(outputs: Any) -> Any:
    """Autograd must not be entered as host, because the state would carry into the user's hooks."""
    with as_host():
        return map_tensors(lambda tensor: tensor.as_subclass(Tensor), outputs, HostTensor)


def _edges(inputs: Any) -> Any:
    with as_host():
        return map_tensors(get_gradient_edge, inputs, HostTensor)


def _beside(router: Router, outputs: Any, gradients: Any) -> Any:
    """Put the gradient given for each output where that output really is."""
    if gradients is None:
        return None
    outputs, gradients = ([x] if isinstance(x, Tensor) else list(x) for x in (outputs, gradients))
    with as_host():
        return [
            _plain_outputs(gradient.to(output.device)) if isinstance(gradient, Tensor) else gradient
            for output, gradient in zip(outputs, gradients, strict=True)
        ]


def _autograd_grad(router: Router, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor | None, ...]:
    outputs, inputs = args
    materialize = kwargs.get("materialize_grads", False)
    kwargs = kwargs | {
        "materialize_grads": False,
        "grad_outputs": _beside(router, outputs, kwargs.get("grad_outputs")),
    }
    found = torch.autograd.grad(_plain_outputs(outputs), _edges(inputs), **kwargs)
    results = []
    for given, gradient in zip(inputs, found, strict=True):
        if gradient is None and materialize:
            gradient = torch.zeros_like(given, requires_grad=kwargs.get("create_graph", False))
        elif gradient is not None and isinstance(given, HostTensor):
            gradient = router.classes.disguise(gradient)
        results.append(gradient)
    return tuple(results)


@_handles("backward")
def _backward(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    kwargs = dict(kwargs)
    given = kwargs.pop("gradient", kwargs.pop("grad_tensors", None))
    if kwargs.get("inputs") is not None:
        inputs = kwargs["inputs"]
        kwargs["inputs"] = _edges((inputs,) if isinstance(inputs, Tensor) else tuple(inputs))
    torch.autograd.backward(_plain_outputs(args[0]), _beside(router, args[0], given), **kwargs)


@_handles("embedding", "embedding_bag")
def _lookup(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A table that is large, or has sparse gradients, stays where it is, and only the rows travel."""
    if not kwargs.get("sparse"):
        looked_up = _look_up_rows(router, *args, **kwargs) if function is F.embedding else None
        return router.route(function, args, kwargs) if looked_up is None else looked_up
    with as_host():
        args, kwargs = map_tensors(Tensor.cpu, (args, kwargs))
        return router.on_host(function, args, kwargs).to(router.device)


def _look_up_rows(router: Router, indices: Tensor, table: Tensor, **options: Any) -> Tensor | None:
    """None if the whole table should go up. A small table does not repay the host's work. See Note [Known indices]."""
    weight, padding = router.weights.of(table), options.get("padding_idx")
    if weight is None or type(indices) is not Tensor or indices.is_nested or options.get("max_norm") is not None:
        return None
    if not router.is_training_thread:
        return None
    weight.refresh()
    ordinary = indices.dtype in (torch.int32, torch.int64) and indices.device == router.device and weight.has_rows
    if not ordinary or transforms_are_active():
        return None
    count = len(weight.host)
    if 2 * weight.host.nbytes < router.weights.window or not 0 < indices.numel() < 4 * count:
        return None
    if padding is not None and not -count <= padding < count:
        return None
    with as_host(), off_tape():
        if (looked_up := router.look_up_on_device(weight, indices)) is not None:
            return looked_up
        known = router.indices.on_host(indices) if router.in_step else None
        used, places = (indices if known is None else known).unique(return_inverse=True)
        rows, places = used.cpu().long(), places if known is None else router.weights.link.upload_copy(places)
        copy = router.bring_rows(weight, rows)
        found = [] if padding is None else (rows == padding % count).nonzero()[:, 0].tolist()
    options["padding_idx"] = found[0] if found else None
    return F.embedding(places, copy, **options)


@_handles("linear")
def _linear(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """See Note [Deferred logits]."""
    if router.may_defer and not kwargs and all(isinstance(each, HostTensor | None) for each in args[1:]):
        if isinstance(args[0], StandIn) and args[0].memory.values is not None:
            args = real(args[0]), *args[1:]
        with as_host():
            defers = is_head(*args[:2])
        if defers:
            instead = functools.partial(
                defer, staleness=router.weights.staleness, before_whole=router.before_whole_logits
            )
            return router.on_device(function, (*args, None)[:3], {}, instead=instead)
    return router.route(function, args, kwargs)


@_handles("svd_lowrank", "pca_lowrank", "lobpcg")
def _draw_inside(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """These draw random numbers where their operand is."""
    return router.on_device(function, args, kwargs)


@_handles("batch_norm", "instance_norm")
def _normalise(router: Router, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """These update their statistics without saying so, and some models keep those in frozen parameters."""
    updates = kwargs.get("training") or kwargs.get("use_input_stats")
    statistics = [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")] if updates else []
    return router.on_device(function, args, kwargs, also_written=statistics)
