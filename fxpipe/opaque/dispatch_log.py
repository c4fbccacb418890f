"""Logs each ATen operation of a probe, and undoes its writes to tensors that existed before."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fxpipe._torch import compat
from fxpipe._torch.compat import storage_of
from fxpipe._torch.remote_parameters import has_values, is_plain
from fxpipe.ir.fake_tensors import bind_arguments, is_random_op, written_by
from fxpipe.ir.graph import Untraceable, leaves_of
from fxpipe.opaque.periodic_weights import PeriodicWeights
from fxpipe.opaque.work.tally import WorkTally
from fxpipe.state.call_monitor import ProfileHookPaused


class DispatchLog(compat.TorchDispatchMode):
    """Notes the operations, random draws, allocations and writes of one probe."""

    supports_higher_order_operators = True  # or torch's error would pass for the user's

    def __init__(
        self,
        made: set[StorageWeakRef],
        periodic_weights: PeriodicWeights,
        tally: WorkTally | None = None,
    ) -> None:
        """The storages that the probe allocates are added to `made`, and its work to `tally`."""
        super().__init__()
        self.calls: list[Any] = []  # each operator, with its scalar arguments
        self.random = False
        self.random_numbers = 0
        self.written: dict[int, Tensor] = {}  # the tensors that existed before, by their ids
        self.rebound: list[tuple[Tensor, Tensor]] = []  # each with a view of its former memory
        self._made = made
        self._tally = tally
        self._periodic_weights = periodic_weights
        self._allocated: dict[StorageWeakRef, int] = {}  # with their sizes in bytes
        self._originals: dict[Hashable, tuple[Tensor, Tensor]] = {}  # views, and their old values
        self._exposed: set[Hashable] = set()  # those of them that were saved by `may_write`
        self._paused = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return op(*args, **kwargs)
        if not isinstance(op, compat.OpOverload):
            raise Untraceable(f"calls {op}, which a probe cannot look into")
        if op.namespace != "aten":  # it may run the user's Python, which has to be monitored
            return self._run(op, args, kwargs)
        with ProfileHookPaused():
            return self._run(op, args, kwargs)

    @contextmanager
    def may_rebind(self, tensor: Tensor) -> Iterator[None]:
        """Surrounds code that may give a tensor other memory or another shape."""
        if tensor.layout != torch.strided:
            yield
            return
        with self._pausing():
            former = tensor.data
        yield
        if storage_of(former) not in self._allocated and _view_key(tensor) != _view_key(former):
            self.rebound.append((tensor, former))

    def may_write(self, tensor: Tensor) -> None:
        """Saves a tensor whose memory is given to code that torch does not see."""
        if not (is_plain(tensor) and has_values(tensor) and tensor.layout == torch.strided):
            return
        if storage_of(tensor) not in self._allocated and tensor not in self._periodic_weights:
            if _view_key(tensor) not in self._originals:
                self._exposed.add(_view_key(tensor))
            self._save_original(tensor)

    def find_hidden_writes(self) -> None:
        """Adds to `written` those of the tensors given to `may_write` that have changed."""
        while self._exposed:
            key = self._exposed.pop()
            view, original = self._originals[key]
            if torch.equal(_as_bytes(view), _as_bytes(original)):
                del self._originals[key]  # it may not even be writable
            else:
                self.written[id(view)] = view

    def undo(self) -> None:
        """Restores the values of the written tensors. Those in `rebound` are left to the caller."""
        self.find_hidden_writes()
        for view, original in reversed(self._originals.values()):
            view.data.copy_(original)

    def kept_bytes(self, results: Sequence[Tensor]) -> int:
        """The memory that is still allocated besides the results, as for the backward pass."""
        returned = {storage_of(tensor) for tensor in results if tensor.layout == torch.strided}
        return sum(n for s, n in self._allocated.items() if not s.expired() and s not in returned)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        arguments = bind_arguments(op, args, kwargs)
        self.calls.append((op, *leaves_of(arguments, (int, float, str))))
        with ExitStack() as stack:
            for tensor in written_by(op, arguments):
                if storage_of(tensor) not in self._allocated:
                    self.written[id(tensor)] = tensor
                    self._save_original(tensor)
                    stack.enter_context(self.may_rebind(tensor))  # as `set_` and `resize_` do
            result = self._periodic_weights.call(op, args, kwargs)
        if self._tally:
            self._tally.count(op, arguments, result)
        if is_random_op(op, arguments):
            self.random = True
            if drawn := leaves_of(result, Tensor):
                self.random_numbers += drawn[0].numel()
        outputs = _by_storage(result)
        for storage in outputs.keys() - _by_storage(arguments).keys():
            self._made.add(storage)
            self._allocated[storage] = outputs[storage].untyped_storage().nbytes()
        return result

    def _save_original(self, tensor: Tensor) -> None:
        if _view_key(tensor) not in self._originals:
            with self._pausing():
                view = tensor.data
                self._originals[_view_key(tensor)] = view, view.clone()

    @contextmanager
    def _pausing(self) -> Iterator[None]:
        """Surrounds operations that are not the probed code's."""
        was_paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was_paused


def _by_storage(item: Any) -> dict[StorageWeakRef, Tensor]:
    return {storage_of(t): t for t in leaves_of(item, Tensor) if t.layout == torch.strided}


def _as_bytes(tensor: Tensor) -> Tensor:
    """In this form NaN equals itself."""
    flat = tensor.resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _view_key(tensor: Tensor) -> Hashable:
    """Equal for tensors that read the same memory in the same way."""
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
