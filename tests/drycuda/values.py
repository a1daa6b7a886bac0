"""Gives CUDA ops their values.

Each op's real CUDA code runs first, with no kernels. That checks the arguments, allocates the outputs and workspaces
and moves the generator, exactly as on a card. The CPU then computes the values, through an alias of that memory.
"""

import contextlib
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import _number, runtime
from .kernels import KERNELS, SEEDED

_MOVES_NO_VALUES = {
    "empty", "empty_strided", "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
    "resize_", "set_", "is_set_to", "record_stream", "_local_scalar_dense", "_fused_sdp_choice", "_efficientzerotensor",
}  # fmt: skip
_ALSO = ["aten::convolution", "aten::convolution_backward"]
_IN_FLOAT32 = {
    "mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward", "native_layer_norm",
    "native_layer_norm_backward", "native_batch_norm", "native_batch_norm_backward", "native_group_norm",
    "native_group_norm_backward",
}  # fmt: skip
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_OF_LIBRARIES = ("linalg_", "_linalg_", "_fft_", "cholesky", "geqrf", "ormqr", "triangular_solve", "_ctc_loss")
"""Their real code needs cuSOLVER or cuFFT, or reads what a kernel wrote."""
_FACTORISATIONS = {"linalg_cholesky_ex", "linalg_solve_triangular"}
_DATA_DEPENDENT_NAMES = {"_unique", "_unique2", "unique_dim", "unique_consecutive", "masked_select", "nonzero"}

_OFFSET, _CPU = _number("drycuda_offset"), torch.device("cpu")

_library = torch.library.Library("aten", "IMPL")
_thread = threading.local()
_generator_lock = threading.RLock()


_largest = 2**62


def install(largest: int) -> None:
    """An op on a tensor of more than ``largest`` elements gets no values, unless that holds indices."""
    global _largest
    _largest, wrap = largest, _timed if largest < 2**62 else lambda kernel: kernel
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_ALSO]:
            base, _, overload = name.removeprefix("aten::").partition(".")
            if name.startswith("aten::") and base not in _MOVES_NO_VALUES:
                op = getattr(getattr(torch.ops.aten, base), overload or "default")
                _library.impl(op, wrap(_kernel(op, base)), "CUDA", with_keyset=True, allow_override=True)
        _library.impl("copy_", wrap(_copy()), "CUDA", with_keyset=True, allow_override=True)


def install_libraries() -> None:
    """For a run with no values: only the ops whose real code cannot run without a card go to the host."""
    global _largest
    _largest = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _library.impl(
            "equal", _kernel(torch.ops.aten.equal.default, "equal"), "CUDA", with_keyset=True, allow_override=True
        )
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            base, _, overload = name.removeprefix("aten::").partition(".")
            if name.startswith("aten::") and base.startswith(_OF_LIBRARIES) and base != "linalg_vector_norm":
                op = getattr(getattr(torch.ops.aten, base), overload or "default")
                _library.impl(op, _kernel(op, base), "CUDA", with_keyset=True, allow_override=True)


def tree_map(function: Any, value: Any) -> Any:
    """Torch's own is ten times slower."""
    if type(value) is Tensor:
        return function(value)
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)([tree_map(function, each) for each in value])
    if isinstance(value, dict):
        return {name: tree_map(function, each) for name, each in value.items()}
    return function(value)


def tree_leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    tree_map(leaves.append, value)
    return leaves


def on_host(value: Any) -> Any:
    """A CPU tensor over the same memory."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, Tensor) or not value.is_cuda:
        return value
    storage = value.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr() + _OFFSET, _CPU, storage.nbytes())
    result = torch.empty(0, dtype=value.dtype, device=_CPU).set_(
        alias, value.storage_offset(), value.shape, value.stride()
    )
    result = result.conj() if value.is_conj() else result
    return torch._neg_view(result) if value.is_neg() else result


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
    ):
        yield


@contextlib.contextmanager
def _dry() -> Iterator[None]:
    """Ops that the real code calls in turn get no values, and it changes no memory."""
    _thread.is_dry = True
    runtime.drycuda_mute(True)
    try:
        yield
    finally:
        _thread.is_dry = False
        runtime.drycuda_mute(False)


@contextlib.contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    if seed is None:
        yield
        return
    with _generator_lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _seed(arguments: list[Any]) -> int:
    generator = next(
        (each for each in arguments if isinstance(each, torch.Generator)), torch.cuda.default_generators[0]
    )
    return hash((generator.initial_seed(), generator.get_offset())) % 2**31


def _is_large(*values: Any) -> bool:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    # A long sequence has a flag for each token, by which Transformers decides whether it needs a mask.
    limits = {torch.int64: 2**62, torch.bool: 16 * _largest}
    return any(each.numel() > limits.get(each.dtype, _largest) for each in tensors)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value


def _numbers_as_tensors(op: Any, call: Any, skip: int = 0) -> Any:
    """A Python kernel gets a number where C++ had wrapped one as a tensor."""
    takes_tensor = [False] * skip + [isinstance(each.type, torch.TensorType) for each in op._schema.arguments]

    def wrapping(*args: Any, **kwargs: Any) -> Any:
        given = list(args)
        for index, value in enumerate(args):
            if type(value) is not Tensor and takes_tensor[index] and isinstance(value, int | float | complex):
                like = next(each for each in args if isinstance(each, Tensor))
                exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
                given[index] = exact.to(torch.result_type(like, value))
        return call(*given, **kwargs)

    return wrapping


def _real(op: Any) -> Any:
    """The op's own CUDA code, which takes the dispatch keys first."""
    return _numbers_as_tensors(op, torch.library.get_kernel(op, "CUDA").call_boxed, skip=1)


def _kernel(op: Any, base: str) -> Any:
    real = _real(op)
    compute = KERNELS.get(op, op if torch._C._should_allow_numbers_as_tensors(base) else _numbers_as_tensors(op, op))
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    widens = base in _IN_FLOAT32 and not op._schema.is_mutable
    waits = base in _DATA_DEPENDENT_NAMES or (not _DATA_DEPENDENT.isdisjoint(op.tags) and base != "index")
    is_library = base.startswith(_OF_LIBRARIES) and base != "linalg_vector_norm"
    is_library |= op is torch.ops.aten.pow.Scalar  # Its real code wraps the number as a tensor that Python cannot take.

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_dry", False) and not waits:
            return real(keys, *args, **kwargs)
        with _plainly():
            if waits:  # The real code would read a count that no kernel wrote.
                runtime.cudaStreamSynchronize(None)
            if base == "equal" and _largest < 2**62:  # Without all values, any tensor may hold stale bytes.
                return args[0].shape == args[1].shape
            if base in _FACTORISATIONS and 0 < _largest < 2**62 and _is_large(args):
                return _without_values(op, base, args, kwargs)
            if waits or is_library:
                return _without_real_code(op, args, kwargs)
            seed = _seed(tree_leaves((args, kwargs))) if is_random else None
            if base == "_int_mm" and (args[0].stride(1), args[1].stride(0)) != (1, 1):
                raise RuntimeError("cuBLAS has fast int8 kernels only for a row-major matrix times a column-major one.")
            with _dry():
                results = real(keys, *args, **kwargs)
            if "drycuda.work" in sys.modules:
                sys.modules["drycuda.work"].note_op(op, base, args, kwargs, results)
            if _largest < 2**62 and _is_large(args, results):
                if base == "topk":  # A router would send its tokens to experts that do not exist.
                    indices = on_host(results[1])
                    indices.copy_(torch.arange(indices.numel()).view_as(indices) % args[0].shape[-1])
                return results
            args, kwargs = tree_map(on_host, (args, kwargs))
            if widens:
                args = tree_map(_widened, args)
            with _seeded(seed):
                values = compute(*args, **kwargs, **({"seed": seed} if op in SEEDED else {}))
            for result, value in zip(tree_leaves(results), tree_leaves(values), strict=False):
                fits = isinstance(result, Tensor) and isinstance(value, Tensor) and result.numel() == value.numel()
                if fits and (target := on_host(result)).data_ptr() != value.data_ptr():
                    target.copy_(value.reshape(result.shape))
            return results

    return kernel


def _without_values(op: Any, base: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a library's op on large tensors. It counts as one launch."""
    blank = tree_map(lambda each: each.to("meta") if isinstance(each, Tensor) else each, (args, kwargs))
    results = tree_map(lambda each: torch.empty_like(each, device="cuda"), op(*blank[0], **blank[1]))
    runtime.cuLaunchKernel()
    if "drycuda.work" in sys.modules:
        sys.modules["drycuda.work"].note_op(op, base, args, kwargs, results)
    return results


def _timed(kernel: Any) -> Any:
    def timed(*args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_dry", False):
            return kernel(*args, **kwargs)
        before, start = own_seconds(), time.thread_time()
        try:
            return kernel(*args, **kwargs)
        finally:
            _thread.seconds = before + time.thread_time() - start

    return timed


def own_seconds() -> float:
    """This thread's CPU time in ops under ``--values small``, with the real code that launches them."""
    return getattr(_thread, "seconds", 0.0)


def _without_real_code(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    outs = [kwargs.pop(each.name) for each in op._schema.arguments if each.is_out]
    args, kwargs = tree_map(on_host, (args, kwargs))
    values, targets = (op.overloadpacket if outs else op)(*args, **kwargs), iter(outs)

    def to_device(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        result = next(targets).resize_(value.shape) if outs else torch.empty_like(value, device="cuda")
        on_host(result).copy_(value)
        return result

    return tree_map(to_device, values)


def _copy() -> Any:
    real = _real(torch.ops.aten.copy_.default)

    def kernel(keys: Any, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
        """Copies over the link are the real code's. It comes back here for any conversion on the device."""
        if getattr(_thread, "is_dry", False) or not (target.is_cuda and isinstance(source, Tensor) and source.is_cuda):
            return real(keys, target, source, non_blocking)
        with _plainly():
            with _dry():
                real(keys, target, source, non_blocking)
            if "drycuda.work" in sys.modules:
                sys.modules["drycuda.work"].note_op(torch.ops.aten.copy_.default, "copy_", (target, source), {}, target)
            if target.numel() and not target.is_set_to(source) and not _is_large(target):
                on_host(target).copy_(on_host(source))
        return target

    return kernel
