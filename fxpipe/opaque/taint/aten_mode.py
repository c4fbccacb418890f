"""The dispatch mode that propagates taints through each ATen operation as it runs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.ir.fake_tensors import bind_arguments, written_by
from fxpipe.ir.graph import AtenCall, leaves_of, map_leaves
from fxpipe.opaque.taint.bits import (
    MIXED,
    PACKED,
    POSITION,
    ROWS,
    UNKNOWN,
    Taint,
    bits_of,
    union,
    varies_along,
)
from fxpipe.opaque.taint.counts import BatchCount, plain
from fxpipe.opaque.taint.function_mode import CHECKS_CLASSES, TO_PYTHON_VALUES
from fxpipe.opaque.taint.observations import TaintObservations, is_trackable, own_work
from fxpipe.opaque.taint.propagation import propagate
from fxpipe.opaque.taint.rules.common import TaintedCall

_TRUTH_TESTS = {Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero}
# These give Python a plain number. None is for a read that no function mode has seen.
_CONVERSIONS = {Tensor.__int__, Tensor.__index__, Tensor.__float__, None}
_SELECTIONS = ("nonzero", "masked_select", "index", "index_put", "index_put_impl")
# The scalar arguments whose values end up in a result.
_NUMBERS = ("self", "other", "value", "fill_value", "s", "start", "end", "min", "max", "alpha")


class TaintDispatchMode(compat.TorchDispatchMode):
    """Runs each operation, and labels its results in the shadow memory."""

    def __init__(self, observations: TaintObservations) -> None:
        super().__init__()
        self._seen = observations
        self._memory = observations.memory

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = _aten_call(op, args, kwargs)
        if self._seen.forced.selects_all and compat.inside_custom_function():
            self._seen.check_kernel_is_safe()
        if op.namespace != "aten":
            return self._run_custom_operator(call, args, kwargs)
        with own_work():
            if call.name in _SELECTIONS:
                args, kwargs = self._with_forced_masks(call, (args, kwargs))
                call = _aten_call(op, args, kwargs)
            result = op(*args, **kwargs)
            call = call._replace(outputs=tuple(leaves_of(result, Tensor)))
            if not all(map(is_trackable, (*call.inputs, *call.outputs))):
                self._label_untracked(call)
            elif isinstance(result, (bool, int, float, complex)):
                return self._read_scalar(call, result)
            else:
                self._label_results(call)
        return result

    def _run_custom_operator(self, call: AtenCall, args: Any, kwargs: dict[str, Any]) -> Any:
        self._seen.check_kernel_is_safe()
        result = call.op(*args, **kwargs)
        with own_work():
            self._label_untracked(call._replace(outputs=tuple(leaves_of(result, Tensor))))
        return result

    def _label_results(self, aten: AtenCall) -> None:
        call, counts = TaintedCall(aten, self._memory), self._seen.count_arguments
        if aten.name == "lift_fresh":  # a tensor made from Python's values, or NumPy's
            if self._seen.untracked or counts:
                (made,) = call.outputs
                self._memory[made] = POSITION if counts else self._guess(made)
            return
        is_view = aten.op.is_view or aten.name == "unsafe_view"
        if is_view or torch.Tag.inplace_view in aten.op.tags:
            return
        written = written_by(aten.op, aten.arguments)
        is_tainted = any(tensor in self._memory for tensor in (*call.inputs, *written))
        if not (is_tainted or counts or "empty" in aten.name):
            return
        if not call.outputs:  # as for the foreach operations in place
            if written:
                self._label_untracked(aten)
            return
        extra = self._taint_of_counts(aten)
        # All are computed before any is stored, since they may be views of the shadow memory.
        taints = [taint | extra for taint in propagate(call)]
        for tensor, taint in zip(call.outputs, taints, strict=True):
            self._seen.label(tensor, taint)

    def _label_untracked(self, call: AtenCall) -> None:
        """For an operation of which only a numeric comparison can tell what it does to rows."""
        inputs: list[Any] = list(call.inputs)
        self._seen.exported = [self._memory[tensor] for tensor in filter(is_trackable, inputs)]
        if found := bits_of(*self._seen.exported):
            self._seen.untracked = True
            results: list[Any] = [*call.outputs, *written_by(call.op, call.arguments)]
            for tensor in filter(is_trackable, results):
                self._memory[tensor] = MIXED if found & MIXED else self._guess(tensor)

    def _guess(self, tensor: Tensor) -> Taint | int:
        """A result of untracked code is taken to hold rows as an input of its leading shape did,
        so that the operations after it are still checked."""
        for taint in sorted(self._seen.exported, key=lambda taint: not bits_of(taint) & PACKED):
            axes = [axis for axis in range(taint.ndim) if varies_along(taint, axis)]
            rank = max(axes, default=-1) + 1
            if axes and taint.shape[:rank] == tensor.shape[:rank]:
                rows = union(taint & (ROWS | PACKED), range(rank, taint.ndim))
                return rows.reshape(*taint.shape[:rank], *[1] * (tensor.dim() - rank)) | UNKNOWN
        return UNKNOWN

    def _taint_of_counts(self, call: AtenCall) -> int:
        """What the counts among the arguments bring into a result, as its values or its size."""
        numbers = leaves_of([call.arguments.get(name) for name in _NUMBERS], (int, float))
        sizes = call.arguments.get("size") or ()
        bits = 0
        for count in self._seen.count_arguments:
            if plain(count) in numbers:
                bits |= POSITION
            if count.data_dependent and plain(count) in sizes:
                bits |= PACKED
        return bits

    def _with_forced_masks(self, call: AtenCall, arguments: Any) -> Any:
        """Notes a selection by masks, and replaces those that the forced path decides."""
        masks: list[Any] = list(call.inputs[:1])
        if call.name != "nonzero":
            masks = [tensor for tensor in call.inputs[1:] if tensor.dtype == torch.bool]
        forced = {}
        for mask in masks:
            selects = mask is not call.arguments.get("values") and mask.numel()
            if selects and (fill := self._seen.select(mask)) is not None:
                forced[id(mask)] = torch.full_like(mask, fill)
                self._memory[forced[id(mask)]] = self._memory[mask]
        return map_leaves(lambda leaf: forced.get(id(leaf), leaf), arguments)

    def _read_scalar(self, call: AtenCall, value: Any) -> Any:
        """Notes a value that torch's C++ reads, for Python or for itself, and may force it."""
        seen = self._seen
        if seen.function in TO_PYTHON_VALUES or seen.function is CHECKS_CLASSES:
            return value  # the function mode deals with the former
        found = bits_of(*(self._memory[tensor] for tensor in call.inputs))  # type: ignore[index]
        if call.name != "local_scalar_dense":  # such as `equal`
            return seen.branch(value, MIXED) if found & ~PACKED and type(value) is bool else value
        if seen.function in _TRUTH_TESTS:
            answer = seen.read(bool(value), found)
            return value if answer == bool(value) else type(value)(answer)
        value = seen.read(value, found)
        if isinstance(value, BatchCount):
            seen.count_arguments.append(value)
            if seen.function in _CONVERSIONS:
                seen.note_lost_counts(value)
        return plain(value)


def _aten_call(op: Any, args: Any, kwargs: dict[str, Any]) -> AtenCall:
    """With real tensors for its inputs, and no outputs yet."""
    arguments = bind_arguments(op, args, kwargs)
    inputs = leaves_of({k: v for k, v in arguments.items() if k != "out"}, Tensor)
    return AtenCall(op, arguments, tuple(inputs), ())
