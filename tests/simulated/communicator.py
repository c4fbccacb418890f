"""A queue of transfers among fixed ranks, with a stream and a thread of its own."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.simulated.build import native
from tests.simulated.links import Links
from tests.simulated.report import note, source_line

_PARTNERS = {"send": "recv", "recv": "send"}


@dataclass
class Operation:
    """Every member gets all members' inputs, from which `combine` computes its own outputs."""

    name: str
    signature: str  # what must be the same on all members
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    combine: Callable[[list[bytes]], list[torch.Tensor]]
    fault: str | None = None
    line: str = ""


class Communicator:
    def __init__(self, rank, device):
        self.device, self.links, self.failed = device, Links(rank), False
        self.stream = native().acquire_stream(device.index)
        self._rank, self._queue, self._aborted = rank, queue.SimpleQueue(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="simccl", daemon=True)
        self._thread.start()

    def post(self, operation):
        operation.line = source_line()
        operation.inputs, operation.outputs = native().post(
            operation.name, self.stream, operation.inputs, operation.outputs
        )
        self._queue.put(operation)

    def abort(self):
        """Operations now end as soon as their stream reaches them, and leave garbage."""
        self._aborted.set()
        self.links.cut()

    def close(self):
        self._queue.put(None)

    def join(self):
        self._thread.join()

    def _serve(self):
        with torch.inference_mode():  # which may write to any tensor
            while operation := self._queue.get():
                native().begin_transfer(self.stream)
                self._transfer(operation)
                del operation
                native().end_transfer(self.stream)
        self.links.close()
        native().release_stream(self.stream)

    def _transfer(self, operation):
        payloads = self._exchange(operation)
        if payloads is None:
            self._aborted.wait()
        if payloads is None or self.failed:
            for output in operation.outputs:
                output.view(-1).view(torch.uint8).fill_(0xFF)  # NaN, in every floating-point type
            return
        if operation.outputs:
            for output, result in zip(operation.outputs, operation.combine(payloads), strict=True):
                output.copy_(result.view(output.shape))

    def _exchange(self, operation):
        """Every member's bytes, or None if the operation is stuck."""
        if operation.fault == "stuck" or self._aborted.is_set():
            return None
        broken = self.failed or operation.fault == "broken"
        payload = b"".join(as_bytes(tensor) for tensor in operation.inputs)
        try:
            messages = self.links.exchange([operation.name, operation.signature, broken], payload)
        except OSError:  # over NVLink nothing says that a peer has gone
            return None
        for peer, ((name, signature, peer_broken), _) in messages.items():
            expected = _PARTNERS.get(operation.name, operation.name), operation.signature
            if peer != self._rank and (name, signature) != expected:
                ours = f"{operation.name} of {operation.signature}"
                note("mismatch", f"{ours} met rank {peer}'s {name} of {signature}", operation.line)
                return None
            broken |= peer_broken and bool(operation.outputs)
        self.failed = broken
        return [payload for _, payload in messages.values()]


def as_bytes(tensor):
    return tensor.view(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def from_bytes(data, dtype):
    if not data:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype)
