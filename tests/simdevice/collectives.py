"""A process group for the simulated device that orders work as NCCL does. Importing this registers it as ``"simccl"``.

An asynchronous collective runs on the group's own stream, after what the current stream has been given so far. Waiting
for it holds up the current stream, never the host. So reading its result or reusing its memory too early is a race.
The values travel by gloo, straight from the device's memory, which leaves the simulator's picture of the host alone.
"""

import ctypes

import torch
import torch.distributed as dist

from . import DEVICE

NAME = "simccl"


def _behind_its_back(tensor):
    if tensor.is_cpu or not tensor.numel():
        return tensor.cpu()
    assert tensor.is_contiguous(), "NCCL takes only contiguous tensors"
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


class _Work(dist.Work):
    def __init__(self, event, outputs):
        super().__init__()
        self._event, self._outputs = event, outputs

    def wait(self, timeout=None):
        if self._event is not None:
            torch.accelerator.current_stream().wait_event(self._event)
        return True

    def get_future(self):
        self.wait()
        future = torch.futures.Future()
        future.set_result(self._outputs)
        return future


class StreamOrderedGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo, self._stream = dist.ProcessGroupGloo(store, rank, size, timeout), torch.Stream(DEVICE)
        self._name, self._works = "", []

    def getBackendName(self):
        return NAME

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name

    def _get_sequence_number_for_group(self):
        return self._gloo._get_sequence_number_for_group()

    def _run(self, start, inputs, outputs, opts, keeps=False):
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            start([*map(_behind_its_back, inputs)], [*map(_behind_its_back, outputs)]).wait()
            event, stream = None, torch.accelerator.current_stream()
            if on_device := [tensor for tensor in (*inputs, *outputs) if not tensor.is_cpu]:
                if getattr(opts, "asyncOp", False):
                    self._stream.wait_stream(stream)
                    stream = self._stream
                with stream:
                    for tensor in on_device:  # Kernels that change nothing, for the simulator to see the accesses.
                        raw = tensor.data.view(-1).view(torch.uint8)
                        raw.add_(0) if any(tensor is output for output in outputs) else raw.sum()
                event = stream.record_event()
        self._works = [
            *self._works[-64:],
            _Work(event, outputs if keeps else []),
        ]  # C++ holds them without their Python part.
        return self._works[-1]

    def allreduce(self, tensors, opts=None):
        opts = opts or dist.AllreduceOptions()

        def start(_, both):
            if opts.reduceOp != dist.ReduceOp.AVG or both[0].is_floating_point():
                return self._gloo.allreduce(both, opts)
            (work := self._gloo.allreduce(both)).wait()  # Gloo has no mean of integers.
            both[0].floor_divide_(self.size())
            return work

        return self._run(start, [], tensors, opts, keeps=True)  # DDP reads its result from the future.

    def reduce(self, tensors, opts):
        return self._run(lambda _, both: self._gloo.reduce(both, opts), [], tensors, opts)

    def broadcast(self, tensors, opts):
        return self._run(lambda _, both: self._gloo.broadcast(both, opts), [], tensors, opts)

    def allgather(self, outputs, inputs, opts=None):
        return self._run(lambda given, made: self._gloo.allgather([made], given), inputs, outputs[0], opts)

    def _allgather_base(self, output, tensor, opts=None):
        return self.allgather([list(output.view(self.size(), *tensor.shape))], [tensor], opts)

    all_gather_single = _allgather_base

    def barrier(self, opts=None):
        torch.accelerator.synchronize()
        return self._run(lambda *_: self._gloo.barrier(), [], [], opts)


dist.Backend.register_backend(NAME, StreamOrderedGroup, devices=["sim", "cpu"])
dist.Backend.default_device_backend_map["sim"] = NAME
