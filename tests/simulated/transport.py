"""The devices' torch.distributed backend, which keeps NCCL's rules."""

import threading
import time
import weakref
from dataclasses import dataclass
from functools import reduce

import torch
import torch.distributed as dist

from tests.simulated.build import native
from tests.simulated.communicator import Communicator, Operation, from_bytes

BACKEND = "simccl"
_REDUCTIONS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}
_groups = weakref.WeakSet()
_faults = []


def register():
    def create(store, rank, size, timeout):
        return native().Backend(Group(store, rank, size, timeout), rank, size)

    dist.Backend.register_backend(BACKEND, create, devices=["sim"])


def communicators():
    """How many this process holds: by group, one for each peer used and one for collectives."""
    return sum(len(group.communicators) for group in list(_groups))


def break_link(after=0, only=None):
    """Lets `after` operations pass. The next completes with garbage, and `get_error` says so.

    `only` names the operations that count, such as "recv" or "all_reduce".
    """
    _faults.append(_Fault("broken", after, only))


def stall_link(after=0, only=None):
    """The same, but the operation does not complete until its group is aborted."""
    _faults.append(_Fault("stuck", after, only))


@dataclass(eq=False)
class _Fault:
    kind: str
    after: int
    only: str | None


def _due_fault(name):
    for fault in _faults:
        if fault.only in (None, name):
            fault.after -= 1
            if fault.after < 0:
                _faults.remove(fault)
                return fault.kind
    return None


class Group:
    """native/module.cpp calls these methods. Each operation returns the stream that it is on."""

    def __init__(self, store, rank, size, timeout):
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self.communicators = {}  # by peer, or by None for collectives
        self._closed, self._failed, self._lock = False, False, threading.Lock()
        _groups.add(self)
        weakref.finalize(self, _abandon, self.communicators).atexit = False

    @property
    def failed(self):
        return self._failed or any(each.failed for each in list(self.communicators.values()))

    def abort(self):
        """Waits for the queues, whose operations first wait for what they were queued behind."""
        with self._lock:
            self._closed = True
            _abandon(self.communicators)
        self.shutdown()

    def shutdown(self):
        """Waits for every operation to complete."""
        with self._lock:
            self._closed, ending = True, list(self.communicators.values())
        for communicator in ending:
            communicator.close()
        for communicator in ending:
            communicator.join()
        self._failed = self.failed
        self.communicators.clear()

    def send(self, tensor, peer):
        return self._post(Operation("send", _sizes([tensor]), [tensor], [], None), peer)

    def recv(self, tensor, peer):
        def combine(payloads):
            return [from_bytes(payloads[peer > self._rank], dtype)]

        dtype = tensor.dtype
        return self._post(Operation("recv", _sizes([tensor]), [], [tensor], combine), peer)

    def barrier(self):
        return self._post(Operation("barrier", "nothing", [], [], None))

    def broadcast(self, tensors, root):
        sent, received = (tensors, []) if self._rank == root else ([], tensors)
        return self._collective("broadcast", tensors, sent, received, lambda all_: all_[root], root)

    def all_reduce(self, tensors, op):
        return self._collective("all_reduce", tensors, tensors, tensors, _reducer(op), op.name)

    def reduce(self, tensors, op, root):
        outputs = tensors if self._rank == root else []
        return self._collective("reduce", tensors, tensors, outputs, _reducer(op), op.name, root)

    def all_gather(self, outputs, tensor):
        return self._collective("all_gather", outputs, [tensor], outputs, torch.cat)

    def gather(self, outputs, tensor):
        return self._collective("gather", [tensor], [tensor], outputs, torch.cat)

    def all_gather_into_tensor(self, outputs, inputs):
        def combine(flats):
            pieces = zip(*(flat.split(counts) for flat in flats), strict=True)
            return torch.cat([torch.cat(each) for each in pieces])

        counts = self._shard_sizes(outputs, inputs)
        return self._collective("all_gather", inputs, inputs, outputs, combine)

    def reduce_scatter(self, output, inputs, op):
        def combine(flats):
            return _reducer(op)(flats).split(counts)[rank]

        rank, counts = self._rank, [tensor.numel() for tensor in inputs]
        return self._collective("reduce_scatter", inputs, inputs, [output], combine, op.name)

    def reduce_scatter_tensor(self, outputs, inputs, op):
        def combine(flats):
            wholes = _reducer(op)(flats).split([count * size for count in counts])
            return torch.cat([whole.tensor_split(size)[rank] for whole in wholes])

        rank, size, counts = self._rank, self._size, self._shard_sizes(inputs, outputs)
        return self._collective("reduce_scatter", inputs, inputs, outputs, combine, op.name)

    def scatter(self, output, inputs, root):
        def combine(flats):
            return flats[root].tensor_split(size)[rank]

        rank, size = self._rank, self._size
        return self._collective("scatter", [output], inputs, [output], combine, root)

    def all_to_all_single(self, output, tensor, splits):
        def combine(flats):
            return torch.cat([flat.tensor_split(size)[rank] for flat in flats])

        if len(set(splits)) > 1:
            raise NotImplementedError(f"{BACKEND} has all_to_all_single only for equal splits")
        rank, size = self._rank, self._size
        return self._collective("all_to_all", [tensor], [tensor], [output], combine)

    def _shard_sizes(self, wholes, shards):
        for whole, shard in zip(wholes, shards, strict=True):
            if (whole.numel(), whole.dtype) != (shard.numel() * self._size, shard.dtype):
                raise ValueError(f"{_sizes([whole])} is not {self._size} times {_sizes([shard])}")
        return [shard.numel() for shard in shards]

    def _collective(self, name, agreed, inputs, outputs, combine, *settings):
        """`combine` turns each rank's flattened inputs into this rank's flattened outputs."""

        def combine_bytes(payloads):
            return combine([from_bytes(payload, dtype) for payload in payloads]).split(counts)

        dtype, counts = agreed[0].dtype, [output.numel() for output in outputs]
        if any(tensor.dtype != dtype for tensor in inputs + outputs):
            raise TypeError(f"The tensors of {name} must have one dtype")
        signature = ", ".join(map(str, [_sizes(agreed), dtype, *settings]))
        return self._post(Operation(name, signature, inputs, outputs, combine_bytes))

    def _post(self, operation, peer=None):
        tensors = operation.inputs + operation.outputs
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError("Tensors must be contiguous")
        device = tensors[0].device if tensors else torch.device("sim", torch.sim.current_device())
        communicator = self.communicators.get(peer) or self._connect(peer, device)
        if any(tensor.device != communicator.device for tensor in tensors):
            raise ValueError(f"Tensors must all be on the communicator's {communicator.device}")
        with self._lock:
            self._check_open()
            operation.fault = _due_fault(operation.name)
            communicator.post(operation)
        return communicator.stream

    def _connect(self, peer, device):
        """As in NCCL, the first operation blocks the host until every member has begun its own."""

        def check():
            self._check_open()
            if time.monotonic() > deadline:
                raise dist.DistBackendError(f"Ranks {members} did not all connect in time")

        members = list(range(self._size)) if peer is None else sorted([self._rank, peer])
        store = dist.PrefixStore("collectives" if peer is None else "pairs", self._store)
        deadline = time.monotonic() + self._timeout.total_seconds()
        with self._lock:
            self._check_open()
            communicator = self.communicators[peer] = Communicator(self._rank, device)
        communicator.links.connect(store, members, check)
        return communicator

    def _check_open(self):
        if self._closed:
            raise dist.DistBackendError(f"The communicator was aborted on rank {self._rank}.")


def _abandon(communicators):
    for communicator in list(communicators.values()):
        communicator.abort()
        communicator.close()


def _sizes(tensors):
    return " + ".join(str(tensor.nbytes) for tensor in tensors) + " bytes"


def _reducer(op):
    if op.name not in _REDUCTIONS:
        raise ValueError(f"Cannot use ReduceOp.{op.name} with {BACKEND}")

    def combine(flats):
        total = reduce(_REDUCTIONS[op.name], flats)
        return total / len(flats) if op.name == "AVG" else total

    return combine
