"""Watches each ATen operation of a probe."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fxpipe._torch import compat
from fxpipe._torch.remote_parameters import has_values, is_plain
from fxpipe.ir.fake_tensors import bind_arguments, is_random_op, written_by
from fxpipe.ir.graph import leaves_of
from fxpipe.opaque.periodic_weights import PeriodicWeights, storage_of


class DispatchLog(compat.TorchDispatchMode):
    """Notes and undoes writes to tensors that were there before."""

    def __init__(self, made: set[StorageWeakRef], stand_ins: PeriodicWeights) -> None:
        super().__init__()
        self._stand_ins = stand_ins
        self.made = made
        self.written: dict[int, Tensor] = {}
        self.rebound: list[tuple[Tensor, Tensor]] = []  # each with a view of its former memory
        self._originals: dict[Hashable, tuple[Tensor, Tensor]] = {}  # views, and their old values
        self._exposed: set[Hashable] = set()  # those of them that were kept by `may_write`
        self._paused = False
        self.random, self.draws = False, 0
        self.steps: list[Any] = []
        self._own: dict[StorageWeakRef, int] = {}  # bytes

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._paused:
            return op(*args, **(kwargs or {}))
        if op.namespace != "aten":  # it may run the user's Python
            return self._run(op, args, kwargs or {})
        hook = sys.getprofile()
        sys.setprofile(None)  # the monitor would slow our own Python down severalfold
        try:
            return self._run(op, args, kwargs or {})
        finally:
            sys.setprofile(hook)

    @contextmanager
    def _pausing(self) -> Iterator[None]:
        """For operations that are not the probed code's."""
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    @contextmanager
    def may_rebind(self, tensor: Tensor) -> Iterator[None]:
        """Surrounds what may give a tensor other memory or another shape."""
        if tensor.layout != torch.strided:
            yield
            return
        with self._pausing():
            former = tensor.data
        yield
        if storage_of(former) not in self._own and _placement(tensor) != _placement(former):
            self.rebound.append((tensor, former))

    def may_write(self, tensor: Tensor) -> None:
        """Code that torch does not see has been given the memory of this tensor."""
        if not (is_plain(tensor) and has_values(tensor) and tensor.layout == torch.strided):
            return
        if storage_of(tensor) not in self._own and tensor not in self._stand_ins:
            if _placement(tensor) not in self._originals:
                self._exposed.add(_placement(tensor))
            self._keep_original(tensor)

    def _keep_original(self, tensor: Tensor) -> None:
        if _placement(tensor) not in self._originals:
            with self._pausing():
                view = tensor.data
                self._originals[_placement(tensor)] = view, view.clone()

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        arguments = bind_arguments(op, args, kwargs)
        self.steps.append((op, *leaves_of(arguments, (int, float, str))))
        with ExitStack() as stack:
            for tensor in written_by(op, arguments):
                if storage_of(tensor) not in self._own:
                    self.written[id(tensor)] = tensor
                    self._keep_original(tensor)
                    stack.enter_context(self.may_rebind(tensor))  # as `set_` and `resize_` do
            result = self._stand_ins.call(op, args, kwargs)
        if is_random_op(op, arguments):
            self.random = True
            self.draws += sum(tensor.numel() for tensor in leaves_of(result, Tensor)[:1])

        inputs, outputs = (
            {storage_of(t): t for t in leaves_of(item, Tensor) if t.layout == torch.strided}
            for item in (arguments, result)
        )
        for storage in outputs.keys() - inputs.keys():
            self.made.add(storage)
            self._own[storage] = outputs[storage].untyped_storage().nbytes()
        return result

    def kept_bytes(self, results: Sequence[Tensor]) -> int:
        """What the run made and is still there besides its results, as for the backward pass."""
        returned = {storage_of(tensor) for tensor in results if tensor.layout == torch.strided}
        return sum(n for s, n in self._own.items() if not s.expired() and s not in returned)

    def find_hidden_writes(self) -> None:
        """Adds to `written` the tensors that were written out of torch's sight."""
        while self._exposed:
            view, original = self._originals[placement := self._exposed.pop()]
            if torch.equal(_bits(view), _bits(original)):
                del self._originals[placement]  # it may not even be writable
            else:
                self.written[id(view)] = view

    def undo(self) -> None:
        self.find_hidden_writes()
        for view, original in reversed(self._originals.values()):
            view.data.copy_(original)


def _bits(tensor: Tensor) -> Tensor:
    """In this form NaN equals itself."""
    flat = tensor.resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _placement(tensor: Tensor) -> Hashable:
    """Equal for tensors that read the same memory in the same way."""
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
