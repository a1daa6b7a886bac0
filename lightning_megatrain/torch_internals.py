"""Every private name of torch that the package uses. `proxy/probes.py` tries the risky ones when a run starts."""

import contextlib
import functools
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _device, _python_dispatch, _pytree

_C: Any = torch._C
F = TypeVar("F", bound=Callable[..., Any])

# Switches. Each is a context manager, and holds for the calling thread.

as_host = _C.DisableTorchFunctionSubclass
"""Within this context, host tensors are the plain CPU tensors that they really are."""
as_user = _C._EnableTorchFunction
"""Undoes :data:`as_host`."""
no_torch_function = _C.DisableTorchFunction
"""As :data:`as_host`, and no function mode sees the calls either."""
off_tape = _C._DisableTorchDispatch
"""Within this context, no tape or other dispatch mode sees the ops."""
no_autocast = _C._DisableAutocast
no_transforms = _C._DisableFuncTorch
no_modes = _python_dispatch._disable_current_modes
labelled = _C._profiler._RecordFunctionFast
"""Names a range in a profile. Unlike ``record_function``, it costs next to nothing while no profiler runs."""

_Key = _C.DispatchKey
_VMAP = _C.DispatchKeySet(_C._dispatch_key_parse("VmapMode")).add(_Key.FuncTorchVmapMode)
no_vmap = functools.partial(_C._ExcludeDispatchKeyGuard, _VMAP)

asks_torch_function = _C._is_torch_function_enabled
transforms_are_active = _C._are_functorch_transforms_active
set_autograd_threads = _C._set_multithreading_enabled


def under_compile() -> bool:
    """Whether the caller runs, uncompiled, somewhere below a ``torch.compile`` call."""
    return _C._dynamo.eval_frame.get_eval_frame_callback() is not None


def uncompiled(function: F) -> F:
    """As ``torch.compiler.disable``, whose wrapper would cost each op three calls. This marks the code instead."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return function


def current_stream() -> torch.Stream:
    return _C._accelerator_getStream(_C._accelerator_getDeviceIndex())


# The dispatcher

OpOverload, OpPacket = torch._ops.OpOverload, torch._ops.OpOverloadPacket
HigherOrderOp = torch._ops.HigherOrderOperator
schema_of = operator.attrgetter("_schema")
current_mode = _python_dispatch._get_current_dispatch_mode
pop_mode, push_mode, count_modes = _python_dispatch._pop_mode, _python_dispatch._push_mode, _C._len_torch_dispatch_stack
DispatchMode = _python_dispatch.TorchDispatchMode
LAZY_KEYS = (_Key.Conjugate, _Key.Negative, _Key.ZeroTensor)
set_key_excluded = _C._dispatch_tls_set_dispatch_key_excluded
device_constructors = _device._device_constructors
tree_leaves = _pytree.tree_leaves
copy_each, add_to_each = torch._foreach_copy_, torch._foreach_add_
int8_product, fp8_product, grouped_product = torch._int_mm, torch._scaled_mm, torch._grouped_mm
TO_COPY, ZERO_EACH = torch.ops.aten._to_copy.default, torch.ops.aten._foreach_zero_.default
NLL_LOSS = torch.ops.aten.nll_loss_forward.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
CAN_SHARE_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default


class Unobtrusive(DispatchMode):
    """A mode that changes nothing about what runs. A subclass's ``__torch_dispatch__`` must be :func:`uncompiled`."""

    # Without these two, flex_attention raises and a compiled function first called here stays eager for good.
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def direct_call(op: Any) -> Callable[..., Any]:
    """The op without its layer of Python."""
    return op._op if type(op) is OpOverload else op


def is_composite(op: Any) -> bool:
    return op.has_kernel_for_dispatch_key(_Key.CompositeImplicitAutograd)


def asks_its_class(tensor: Tensor) -> bool:
    """Whether the dispatcher calls its ``__torch_dispatch__``."""
    return _C._dispatch_keys(tensor).has(_Key.Python)


# Tensors

TensorBase = _C.TensorBase
has_storage, is_alias_of, swap_contents = _C._has_storage, _C._is_alias_of, _C._swap_tensor_impl
make_subclass, make_wrapper = Tensor._make_subclass, Tensor._make_wrapper_subclass
no_override = _C._disabled_torch_function_impl
version_of, base_of, storage_id = map(operator.attrgetter, ("_version", "_base", "_cdata"))
gradient_hooks, accumulation_hooks = map(operator.attrgetter, ("_backward_hooks", "_post_accumulate_grad_hooks"))
forbid_access = getattr(_C, "_set_storage_access_error_msg", lambda *_: None)
"""Only CUDA's builds have it. It stops code that neither ``__torch_function__`` nor a dispatch mode sees."""
forbid_pointer = _C._set_throw_on_mutable_data_ptr
"""For a tensor that has no memory."""


def holders(tensor: Tensor) -> int:
    """How many tensors share this one's storage, itself included."""
    # The Python storage object counts as one more.
    return _C._storage_Use_Count(storage_id(tensor.untyped_storage())) - 1


def allocator_statistics(device: torch.device) -> dict[str, Any]:
    """The public functions flatten and sort all of them first, which is slow."""
    return _C._accelerator_getDeviceStats(device.index or 0)


# Autograd

SingleLevelFunction: Any = _SingleLevelFunction
SingleLevelContext = _C._FunctionBase
node_number = operator.methodcaller("_sequence_nr")
graph_is_retained = _C._autograd._get_current_graph_task_keep_graph
nodes_made = _C._autograd._get_sequence_nr
saved_hooks_are_allowed = _C._autograd._saved_tensors_hooks_is_enabled
top_saved_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, False)
push_saved_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_hooks = _C._autograd._pop_saved_tensors_default_hooks
after_backward = torch.autograd.Variable._execution_engine.queue_callback


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


backward_number = _C._current_graph_task_id


def in_custom_forward() -> bool:
    """Autograd turns forward-mode gradients off there, and otherwise only inference mode does."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def modified_in_place(what: str) -> RuntimeError:
    """Autograd's own error, which it leaves to whoever installs hooks on saved tensors."""
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}. "
        "Run the backward before the write, or write to a clone."
    )


def will_run(node: Any) -> bool:
    """Whether the running backward will run the node. It only captures the gradient of ``autograd.grad``'s inputs."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # How it answers for such an input.
        return False


def saved_by_nodes(roots: Iterable[Any], numbers: range) -> Iterator[Any]:
    """What the nodes with those sequence numbers have saved on a device, and could still use. Each takes hooks."""
    nodes, seen = list(roots), set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen or node._sequence_nr() not in numbers:
            continue
        seen.add(node)
        nodes += (following for following, _ in node.next_functions)
        for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
            with contextlib.suppress(RuntimeError):  # It has been freed or modified.
                raws = found if isinstance(found := getattr(node, name), tuple) else (found,)
                if not any(raw.unpack_hook for raw in raws):
                    values = getattr(node, "saved_tensors" if isinstance(node, SingleLevelContext) else name[4:])
                    for raw, value in zip(raws, values if raws is found else (values,), strict=True):
                        if type(value) is Tensor and not value.is_cpu:
                            yield raw


def native_apply(function: type) -> Callable[..., Any]:
    """A custom function's ``apply``, without torch's layers of Python or our patch."""
    return super(SingleLevelFunction, function).apply


def is_compiled_function(function: type) -> bool:
    """Whether an autograd function is one that AOTAutograd has made."""
    return function.__module__.startswith("torch._functorch.")


def hooks_made() -> int:
    """Grows with each hook that is put on a tensor or an autograd node, as a module's backward hook does each step."""
    return torch.utils.hooks.RemovableHandle.next_id


def set_gradient_hooks(tensor: Any, hooks: dict[int, Any]) -> None:
    """On a tensor that has a history. :func:`hooks_made` does not count them."""
    tensor._backward_hooks = hooks
    tensor.grad_fn._register_hook_dict(tensor)


def drop_abandoned_backward() -> None:
    """Free the gradients that a failed backward left in this thread's queue, by running one that goes last in it."""
    with torch.inference_mode(False), torch.enable_grad():
        first: Any = torch.zeros((), device="cpu", requires_grad=True).clone()
        first.grad_fn._set_sequence_nr(0)
        first.backward()


# Modules, optimizers and files

Convolution = nn.modules.conv._ConvNd
own_parameters, own_buffers, own_modules = map(operator.attrgetter, ("_parameters", "_buffers", "_modules"))
COMPILED_CALL = "_compiled_call_impl"
scaler_device, scaler_states = map(operator.attrgetter, ("_device", "_per_optimizer_states"))
hook_optimizer_step = operator.methodcaller("_patch_step_function")
hooks_before_loading = operator.attrgetter("_load_state_dict_pre_hooks")


def has_forward_hooks(module: nn.Module) -> bool:
    everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(everywhere or module._forward_hooks or module._forward_pre_hooks)


def loads_its_own_way(module: nn.Module) -> bool:
    hooks = hooks_before_loading(module) or module._load_state_dict_post_hooks
    return bool(hooks) or type(module)._load_from_state_dict is not nn.Module._load_from_state_dict


def save_through(checkpoint: Any, file: Any, wrap: Callable[[Any], Any]) -> None:
    """``torch.save``, with what ``wrap`` returns standing between torch and its archive."""
    serialization = torch.serialization
    with serialization._open_zipfile_writer(file) as archive:
        serialization._save(checkpoint, wrap(archive), pickle, serialization.DEFAULT_PROTOCOL, False)


# The compilers. Their modules are slow to import.


def compile_ahead(graph: Any, inputs: Any, *, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    """Trace one of Dynamo's graphs and its backward down to pure aten ops, and hand each to its compiler."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config
    from torch._functorch.aot_autograd import make_boxed_compiler as boxed
    from torch._functorch.partitioners import min_cut_rematerialization_partition as partition
    from torch._guards import TracingContext

    def without_donations(graph: Any, examples: Any) -> Any:
        """They would rule out ``retain_graph``, and a backward that :func:`inductor` compiles takes none."""
        if (context := TracingContext.try_get()) and context.fw_metadata:
            context.fw_metadata.bw_donated_idxs = []
        return forward(graph, examples)

    compilers = dict(fw_compiler=boxed(without_donations), bw_compiler=boxed(backward))
    # So that the backward fuses in the cheap ops whose results it needs, which a replay would run by themselves.
    fuses = dict(ban_recompute_materialized_backward=False, ban_recompute_used_far_apart=False)
    # A checkpoint's draws would otherwise come from generators of their own, which nothing seeds or saves.
    with config.patch({**fuses, "graphsafe_rng_functionalization": False}):
        return aot_autograd(**compilers, partition_fn=partition)(graph, [*inputs])


def inductor(graph: Any, examples: Any) -> Callable[..., Any]:
    """Compile a graph of aten ops, from within :func:`compile_ahead`. The graph itself stays as it is."""
    from torch._functorch import config
    from torch._guards import TracingContext, detect_fake_mode, tracing
    from torch._inductor.compile_fx import compile_fx

    values = [node.meta.get("val") for node in graph.graph.nodes]
    context = TracingContext(detect_fake_mode([each for each in values if isinstance(each, Tensor)]))
    as_it_is = config.patch(remat_using_tags_for_fwd_loss_bwd_graph=False)  # A checkpoint's recompute is already in it.
    with no_modes(), tracing(context), torch.no_grad(), no_autocast(), as_it_is:
        copy = torch.fx.GraphModule(graph, deepcopy(graph.graph))
        return compile_fx(copy, [*examples])  # type: ignore[return-value]


def dynamo_config() -> Any:
    return torch._dynamo.config


@contextlib.contextmanager
def oldest_graph_first() -> Iterator[None]:
    """Of those that suit a call, so that a checkpoint's recompute gets the forward's, whatever was compiled since."""
    before = _C._dynamo.eval_frame._set_lru_cache(False)
    try:
        yield
    finally:
        _C._dynamo.eval_frame._set_lru_cache(before is not False)  # Older torches give None.


def has_triton() -> bool:
    from torch.utils._triton import has_triton

    return has_triton()


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        return bool(cpp_builder.get_cpp_compiler())
    except (exc.InvalidCxxCompiler, RuntimeError):
        return False


def builtin_functions() -> dict[int, str]:
    """TorchScript's, by id. It and Dynamo look torch's functions up once, which this makes them do now."""
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    return torch.jit._builtins._get_builtin_table()


# torch.distributed, which some builds lack


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def abort_group(group: Any) -> None:
    dist.distributed_c10d._abort_process_group(group)


def collectives_started() -> Iterator[tuple[Any, int]]:
    """Each process group whose backend counts them, with its count."""
    group: Any
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(RuntimeError):
            yield group, group._get_sequence_number_for_group()
