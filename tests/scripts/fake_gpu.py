"""A device that is not the CPU, for machines with no GPU. Importing this sets it up for the whole process.

Its tensors cannot be mixed with CPU tensors or expose their memory, and it counts synchronizations.
Its NCCL pairs messages by their order alone. It runs every kernel at once, so it finds no stream races.
"""

import threading
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from everstep.checkpoint import tensor_utils, torch_internals
from everstep.trainer import validation

aten = torch.ops.aten
synchronization_counts = Counter()  # of the host with the device, by thread name
allocated_bytes = Counter()  # cumulative, by thread name
_this_thread = threading.local()


def _count_synchronization():
    synchronization_counts[threading.current_thread().name] += 1


def _list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


class Module(_DummyBackendModule):
    class Event:
        def __init__(self, blocking):
            pass

        def record(self, stream):
            self._transfer = getattr(_this_thread, "transfer", None)

        def query(self):
            return self._transfer is None or self._transfer.ended.is_set()

        def synchronize(self):
            _count_synchronization()

    def Stream(self, device):
        return object()

    def current_stream(self, device):
        return "the default stream"

    def set_device(self, device):
        assert device == DEVICE

    def set_stream(self, stream):
        assert threading.current_thread() is not threading.main_thread()


_setup_privateuseone_for_python_backend("fake", Module())
DEVICE_COUNT = 4
DEVICE = torch.device("fake", 0)  # each replica sees its own device first
_READS = (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default)
_COPIES = (aten.copy_.default, aten._foreach_copy_.default, aten._to_copy.default)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, values.shape, **layout, dtype=values.dtype, device=DEVICE)
        tensor.host_tensor = values
        return tensor

    def data_ptr(self):
        return self.host_tensor.data_ptr()

    def __deepcopy__(self, memo):
        copied = self.detach().clone()
        return torch.nn.Parameter(copied) if isinstance(self, torch.nn.Parameter) else copied

    def record_stream(self, stream):
        pass

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        inputs = _list_tensors((args, kwargs))
        on_host = [tensor for tensor in inputs if not isinstance(tensor, cls)]
        if function not in _COPIES and any(tensor.dim() for tensor in on_host):
            raise RuntimeError(f"{function} got tensors on two devices")
        target = torch.device(kwargs.get("device") or DEVICE)
        if kwargs.get("device") and target.type == "fake":
            kwargs["device"] = torch.device("cpu")
        is_read = target.type == "cpu" or (function is aten.copy_.default and not isinstance(args[0], cls))
        if (is_read and not (kwargs.pop("non_blocking", False) or args[2:])) or function in _READS:
            _count_synchronization()
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.host_tensor, (args, kwargs))
        result = function(*args, **kwargs)
        if target.type != "fake":
            return result
        input_storages = {tensor.untyped_storage()._cdata for tensor in _list_tensors((args, kwargs))}
        outputs = _list_tensors(result)
        allocated_bytes[threading.current_thread().name] += sum(
            tensor.nbytes for tensor in outputs if tensor.untyped_storage()._cdata not in input_storages
        )
        inputs_by_id = {
            id(tensor.host_tensor if isinstance(tensor, cls) else tensor): tensor for tensor in inputs
        }
        return tree_map_only(
            torch.Tensor,
            lambda tensor: inputs_by_id[id(tensor)] if id(tensor) in inputs_by_id else cls(tensor),
            result,
        )


def _allocate(function):
    def allocate(*args, **kwargs):
        tensor = OnDevice(function(*args, **{**kwargs, "device": torch.device("cpu")}))
        allocated_bytes[threading.current_thread().name] += tensor.nbytes
        return tensor

    return allocate


_library = torch.library.Library("aten", "IMPL")
_library.impl("empty.memory_format", _allocate(aten.empty.memory_format), "PrivateUse1")
_library.impl("empty_strided", _allocate(aten.empty_strided.default), "PrivateUse1")


class Transfer(threading.Thread):
    """As with an NCCL kernel, a transfer that fails never completes."""

    def __init__(self, previous, move):
        super().__init__(daemon=True)
        self._previous, self._move, self.ended = previous, move, threading.Event()
        self.start()

    def run(self):
        with suppress(RuntimeError):
            if self._previous is None or self._previous.ended.wait(60):
                self._move()
                self.ended.set()
        self._previous = self._move = None


class ProcessGroupNCCL2:
    """Binds a device as torch 2.16's does. It runs one call at a time in the background, until an abort."""

    total_call_count = 0
    _last = None

    class Options:
        def __init__(self):
            self.config, self._timeout = SimpleNamespace(blocking=True), timedelta(minutes=10)

    def __init__(self, store, rank, size, options, device_id=None):
        bound_index = rank % DEVICE_COUNT if device_id is None else device_id.index
        assert bound_index == DEVICE.index, f"the group is bound to device {bound_index}, not to {DEVICE}"
        assert not options.config.blocking and options._timeout <= timedelta(minutes=2)
        self._pg = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self._timeout, self._call_count = options._timeout, 0

    def set_timeout(self, timeout):
        self._timeout = timeout

    def alltoall(self, outputs, inputs, options):
        assert all(isinstance(tensor, OnDevice) and tensor.is_contiguous() for tensor in (*outputs, *inputs))
        assert len(outputs) == len(inputs) == self._pg.size() and not options.asyncOp
        # Only the first call, which connects, may have the short timeout of the constructor.
        assert not self._call_count or self._timeout >= timedelta(minutes=30)
        self._call_count += 1
        ProcessGroupNCCL2.total_call_count += 1
        self._last = Transfer(self._last, partial(self._run, self._pg, outputs, inputs))
        _this_thread.transfer = self._last

    def _run(self, group, outputs, inputs):
        peers = [peer for peer in range(group.size()) if peer != group.rank()]
        received = {peer: torch.zeros(len(outputs[peer]) + 1, dtype=torch.uint8) for peer in peers}
        sent = {
            peer: torch.cat([inputs[peer].host_tensor, torch.ones(1, dtype=torch.uint8)]) for peer in peers
        }
        transfers = [group.recv([received[peer]], peer, 0) for peer in peers]
        transfers += [group.send([sent[peer]], peer, 0) for peer in peers]
        for transfer in transfers:
            transfer.wait(timedelta(seconds=60))
        if not self._pg:  # aborted
            return
        for peer in peers:
            assert received[peer][-1], "a peer sent fewer bytes than the output holds"
            outputs[peer].host_tensor.copy_(received[peer][:-1])

    def abort(self):
        self._pg = None


def _unwrap_argument(function):
    return lambda tensor: function(tensor.host_tensor if isinstance(tensor, OnDevice) else tensor)


torch.Tensor.untyped_storage = _unwrap_argument(torch.Tensor.untyped_storage)
torch_internals.is_copy_on_write = _unwrap_argument(torch_internals.is_copy_on_write)
validation.DEVICE_TYPES.append("fake")
dist.ProcessGroupNCCL = ProcessGroupNCCL2
torch.cuda.nccl.version = lambda: (2, 32, 3)  # torchft asks, and a CPU build of PyTorch has no answer
_alias, _empty = tensor_utils.create_alias, torch.empty
tensor_utils.create_alias = lambda address, size, device: OnDevice(_alias(address, size, torch.device("cpu")))
torch.empty = lambda *args, pin_memory=False, **kwargs: _empty(*args, **kwargs)
