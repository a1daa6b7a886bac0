"""The thread-local switches of torch that the engine reads and sets."""

import torch

as_host = torch._C.DisableTorchFunctionSubclass
"""Within this context, host tensors are the plain CPU tensors that they really are."""

as_user = torch._C._EnableTorchFunction
"""Undoes :data:`as_host`."""

off_tape = torch._C._DisableTorchDispatch
"""Within this context, no tape sees the ops."""


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def graph_is_retained() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def hooks_made() -> int:
    """Grows with each hook that is put on a tensor or an autograd node, as a module's backward hook does each step."""
    return torch.utils.hooks.RemovableHandle.next_id


def under_compile() -> bool:
    """Whether the caller runs, uncompiled, somewhere below a ``torch.compile`` call."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def drop_abandoned_backward() -> None:
    """Free the gradients that a failed backward left in this thread's queue, by running one that goes last in it."""
    with torch.inference_mode(False), torch.enable_grad():
        first = torch.zeros((), device="cpu", requires_grad=True).clone()
        assert first.grad_fn is not None
        first.grad_fn._set_sequence_nr(0)  # type: ignore[attr-defined]
        first.backward()
