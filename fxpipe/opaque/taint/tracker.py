"""Follows the rows of the batch through code as it runs on real tensors.

ATen operations pass taints on by rule. Python sees only the values that it reads, so those are
noted: a branch on the batch becomes a `BatchBranch`, which a later run can answer the other way.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxpipe._torch import compat
from fxpipe.ir.fake_tensors import bind_arguments, written_by
from fxpipe.ir.graph import AtenCall, leaves_of, map_leaves
from fxpipe.opaque.argument_check import InconsistentArguments
from fxpipe.opaque.taint import bits as taints
from fxpipe.opaque.taint.bits import (
    COUNT,
    MIXED,
    NONE,
    PACKED,
    POSITION,
    ROUTED,
    ROWS,
    SOME,
    STATISTIC,
    TOTAL,
    UNKNOWN,
    ShadowMemory,
    Taint,
    bits_of,
    varies_along,
)
from fxpipe.opaque.taint.counts import BatchCount, plain
from fxpipe.opaque.taint.propagation import TaintedCall, propagate

BranchSite = Hashable  # a call stack

_SHAPE = Tensor.shape.__get__  # type: ignore[attr-defined]
_TESTS = {Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero}
_LISTS = {Tensor.item, Tensor.tolist}
_CONVERTS = {Tensor.__int__, Tensor.__index__, Tensor.__float__, None}
_EXPORTS = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_POINTERS = {Tensor.data_ptr, Tensor.untyped_storage}
_SELECTIONS = ("nonzero", "masked_select", "index", "index_put", "index_put_impl")
_NUMBERS = ("self", "other", "value", "fill_value", "s", "start", "end", "min", "max", "alpha")


@dataclass
class BatchBranch:
    """A place at which the code has branched on the batch."""

    taint: int = 0
    answers: list[bool] = field(default_factory=list)


@dataclass(frozen=True)
class ForcedPath:
    """How a run departs from what its data says."""

    # An answer, and how many times to give it: a loop has to end.
    answers: Mapping[BranchSite, tuple[bool, int]] = field(default_factory=dict)
    selects_all: frozenset[BranchSite] = frozenset()
    misleads: bool = False  # the code may then give a kernel arguments that disagree


class TaintTracker:
    def __init__(self, detour: ForcedPath) -> None:
        self.memory, self.detour = ShadowMemory(), detour
        self.mixes = False  # Python has used a statistic of the batch
        self.unseen = False  # values have passed through code that cannot be watched
        self.has_hooks = False
        self.questions: dict[BranchSite, BatchBranch] = {}
        self.selections: dict[BranchSite, bool] = {}  # whether each has ever held several rows
        self._lost_counts: list[bool] = []  # those that became plain numbers: whether any is not 0
        self._exposed: list[tuple[Tensor, Tensor]] = []  # each with a copy
        self._handed_out: list[Taint] = []  # of what unseen code was last given
        self._function: Any = None  # the torch function that is running
        self._counts: list[BatchCount] = []  # its arguments that depend on the batch
        self._entry: Any = None
        self._has_departed = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._entry = sys._getframe(2)
        try:
            with _Operations(self), _Functions(self):
                yield
        finally:
            self._entry = None
        self.unseen |= not all(_is_unchanged(*pair) for pair in self._exposed)
        # What Python does with a count of something rare has not been seen.
        self.mixes |= bool(self._lost_counts) and not any(self._lost_counts)

    def label(self, tensor: Tensor, taint: Taint) -> None:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            taint = np.where(taint & ROWS, taint | ROUTED, taint)
        self.memory[tensor] = taint

    def ask(self, answer: bool, taint: int) -> bool:
        """Notes a branch on the batch, and returns the answer that the code is to get."""
        forced = self._note_question([answer], taint)
        return answer if forced is None else forced

    def lose_sight(self) -> None:
        self.unseen = True

    def _note_question(self, answers: list[bool], taint: int) -> bool | None:
        if self._entry is None:  # a count has outlived the run
            return None
        site = self._site()
        question = self.questions.setdefault(site, BatchBranch())
        forced, times = self.detour.answers.get(site, (None, 0))
        is_forced = len(question.answers) < times
        self._has_departed |= is_forced
        question.taint |= taint
        question.answers += answers
        return forced if is_forced else None

    def _site(self) -> BranchSite:
        frames, frame = [], sys._getframe(1)
        while frame.f_back and frame is not self._entry:
            frames.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        return tuple(frames)

    # ATen operations

    def operate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        step = _step(op, args, kwargs)
        if self.detour.selects_all and compat.inside_custom_function():
            self._check_kernel()
        if op.namespace != "aten":
            return self._run_unseen(step, args, kwargs)
        with _aside():
            if step.name in _SELECTIONS:
                args, kwargs = self._steer(step, (args, kwargs))
                step = _step(op, args, kwargs)
            result = op(*args, **kwargs)
            step = step._replace(outputs=tuple(leaves_of(result, Tensor)))
            if not all(map(_is_dense, (*step.inputs, *step.outputs))):
                self._lose(step)
            elif isinstance(result, (bool, int, float, complex)):
                return self._read_inside(step, result)
            else:
                self._propagate(step)
        return result

    def _run_unseen(self, step: AtenCall, args: Any, kwargs: dict[str, Any]) -> Any:
        self._check_kernel()
        result = step.op(*args, **kwargs)
        with _aside():
            self._lose(step._replace(outputs=tuple(leaves_of(result, Tensor))))
        return result

    def _check_kernel(self) -> None:
        if self._has_departed and self.detour.misleads:
            raise InconsistentArguments("arguments from a path that the data does not take")

    def _lose(self, step: AtenCall) -> None:
        """Only a comparison can tell what this step does to rows."""
        inputs: list[Any] = list(step.inputs)
        self._handed_out = [self.memory[tensor] for tensor in filter(_is_dense, inputs)]
        if found := bits_of(*self._handed_out):
            self.unseen = True
            results: list[Any] = [*step.outputs, *written_by(step.op, step.arguments)]
            for tensor in filter(_is_dense, results):
                self.memory[tensor] = found & MIXED or self._guess(tensor)

    def _guess(self, tensor: Tensor) -> Taint | int:
        """A result of unseen code is taken to hold rows as an input of its leading shape did, so
        that the operations after it are still checked."""
        for taint in sorted(self._handed_out, key=lambda taint: not bits_of(taint) & PACKED):
            axes = [axis for axis in range(taint.ndim) if varies_along(taint, axis)]
            rank = max(axes, default=-1) + 1
            if axes and taint.shape[:rank] == tensor.shape[:rank]:
                rows = taints.union(taint & (ROWS | PACKED), range(rank, taint.ndim))
                return rows.reshape(*taint.shape[:rank], *[1] * (tensor.dim() - rank)) | UNKNOWN
        return UNKNOWN

    def _propagate(self, step: AtenCall) -> None:
        call, written = TaintedCall(step, self.memory), written_by(step.op, step.arguments)
        if step.name == "lift_fresh":  # a tensor made from Python's values, or NumPy's
            if self.unseen or self._counts:
                (made,) = call.outputs
                self.memory[made] = POSITION if self._counts else self._guess(made)
            return
        is_view = step.op.is_view or step.name == "unsafe_view"
        if is_view or torch.Tag.inplace_view in step.op.tags:
            return
        is_tainted = any(tensor in self.memory for tensor in (*call.inputs, *written))
        if not (is_tainted or self._counts or "empty" in step.name):
            return
        if not call.outputs:  # as `_foreach_add_`
            return self._lose(step) if written else None
        extra = self._taint_of_counts(step)
        found = [taint | extra for taint in propagate(call)]
        for tensor, taint in zip(call.outputs, found, strict=True):
            self.label(tensor, taint)

    def _taint_of_counts(self, step: AtenCall) -> int:
        """What a count brings into a result, as a number in it or as its size."""
        numbers = leaves_of([step.arguments.get(name) for name in _NUMBERS], (int, float))
        sizes = step.arguments.get("size") or ()
        is_number = any(plain(count) in numbers for count in self._counts)
        is_size = any(count.selected and plain(count) in sizes for count in self._counts)
        return POSITION * is_number | PACKED * is_size

    def _steer(self, step: AtenCall, arguments: Any) -> Any:
        """Notes a selection by masks, and replaces those that the detour decides."""
        given = step.inputs[:1] if step.name == "nonzero" else step.inputs[1:]
        masks: list[Any] = [t for t in given if step.name == "nonzero" or t.dtype == torch.bool]
        filled = {}
        for mask in masks:
            is_mask = mask is not step.arguments.get("values") and mask.numel()
            if is_mask and (fill := self._note_selection(mask)) is not None:
                filled[id(mask)] = torch.full_like(mask, fill)
                self.memory[filled[id(mask)]] = self.memory[mask]
        return map_leaves(lambda leaf: filled.get(id(leaf), leaf), arguments)

    def _note_selection(self, mask: Tensor) -> bool | None:
        taint, chosen = self.memory[mask], (mask != 0).numpy(force=True)
        if (flag := _existence_flag(bits_of(taint))) in (SOME, NONE):  # as for the experts in use
            return self._note_question(chosen.flatten().tolist(), flag)
        if bits_of(taint) & (STATISTIC | POSITION):
            self.mixes |= not chosen.any()  # there is no element to carry the taint
        elif taints.has_several_rows(taints.union(taint)).any():
            site, several = self._site(), taints.has_several_rows(taints.union(taint[chosen]))
            self.selections[site] = self.selections.get(site, False) or bool(several.any())
            if site in self.detour.selects_all:
                self._has_departed = True
                return True
        return None

    def _read_inside(self, step: AtenCall, value: Any) -> Any:
        """A value that torch's C++ reads, for Python or for itself."""
        if self._function in _LISTS or self._function is _KNOWS_CLASSES:
            return value
        found = bits_of(*(self.memory[tensor] for tensor in step.inputs))  # type: ignore[index]
        if step.name != "local_scalar_dense":
            return self.ask(value, MIXED) if found & ~PACKED and type(value) is bool else value
        if self._function in _TESTS:
            answer = self._read(bool(value), found)
            return value if answer == bool(value) else type(value)(answer)
        value = self._read(value, found)
        if isinstance(value, BatchCount):
            self._counts.append(value)
            if self._function in _CONVERTS:
                self._lose_counts(value)
        return plain(value)

    def _read(self, value: Any, taint: int) -> Any:
        """What Python gets for an element."""
        if not taint & (ROWS | STATISTIC | POSITION | UNKNOWN):
            return value
        if isinstance(value, bool):
            is_own = not taint & (STATISTIC | POSITION | UNKNOWN)
            return self.ask(value, taint & ROWS if is_own else _existence_flag(taint))
        if taint & STATISTIC == TOTAL | COUNT and isinstance(value, int):
            return BatchCount(value, self, selected=True)
        self.mixes |= bool(taint & STATISTIC)
        self.unseen = True
        return value

    def _lose_counts(self, counts: Any) -> None:
        self.unseen = True
        self._lost_counts.append(bool(np.any(plain(counts))))

    # Calls from Python

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        outer = self._function, self._counts
        self._function, self._counts = function, leaves_of((args, kwargs), BatchCount)
        if function is F.one_hot and (args[1:] or [kwargs.get("num_classes", -1)])[0] != -1:
            self._function = _KNOWS_CLASSES
        self.has_hooks |= function is Tensor.register_hook
        try:
            return function(*args, **kwargs)
        finally:
            self._function, self._counts = outer

    def observe(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        """Notes what a call has told Python about a tensor, and returns what Python is to get."""
        tensor = args[0]
        if function in _POINTERS:
            self._expose(tensor)
        elif tensor not in self.memory:  # a list of which the selected rows take a part each
            ends = (b for _, both in _cuts(function, tensor, args[1:], kwargs) for b in both)
            self.mixes |= any(map(self._counts_selected, ends))
        elif function in (Tensor.size, Tensor.numel, torch.numel) or function == _SHAPE:
            return self._sizes(function, tensor, [*args[1:], *kwargs.values()], result)
        elif function in _LISTS:
            return self._read_each(result, self.memory[tensor].reshape(np.shape(result)).tolist())
        elif function in _EXPORTS:
            self._export(tensor)
        elif function in (Tensor.split, torch.split):
            size = args[1] if args[1:] else kwargs.get("split_size")
            axis = (args[2] if args[2:] else kwargs.get("dim", 0)) % tensor.dim()
            if bits_of(self.memory[tensor]) & PACKED:  # chunks of all the tokens are harmless
                self._check_cut(tensor, axis, [size])
        else:
            for axis, bounds in _cuts(function, tensor, args[1:], kwargs):
                self._check_cut(tensor, axis, bounds)
        return result

    def _counts_selected(self, number: Any) -> bool:
        if isinstance(number, Tensor):
            return bool(bits_of(self.memory[number]) & COUNT)
        return isinstance(number, BatchCount) and number.selected

    def _expose(self, tensor: Tensor) -> None:
        """A kernel may now write to it."""
        self._check_kernel()
        if not isinstance(tensor, torch.nn.Parameter):
            self._exposed.append((tensor, tensor.detach().clone()))

    def _export(self, tensor: Tensor) -> None:
        self._handed_out = [self.memory[tensor]]
        found = bits_of(*self._handed_out)
        if found & STATISTIC == TOTAL | COUNT:
            self._lose_counts(tensor.numpy(force=True))
        else:
            self.mixes |= bool(found & STATISTIC)
            self.unseen |= bool(found)

    def _read_each(self, values: Any, taint: Any) -> Any:
        if isinstance(values, list):
            return [self._read_each(*pair) for pair in zip(values, taint, strict=True)]
        return self._read(values, taint)

    def _batch_axes(self, tensor: Tensor) -> tuple[list[int], bool]:
        """The axes whose sizes depend on the batch, and whether they do so through its data."""
        taint = self.memory[tensor]
        found = bits_of(taint)
        if 0 in tensor.shape:
            return [axis for axis, size in enumerate(tensor.shape) if not size], True
        if found == PACKED and not tensor.is_floating_point():  # such as the experts in use
            return [0][: tensor.dim()], True
        return [a for a in range(tensor.dim()) if varies_along(taint, a)], bool(found & PACKED)

    def _sizes(self, function: Any, tensor: Tensor, given: list[Any], result: Any) -> Any:
        axes, selected = self._batch_axes(tensor)
        if isinstance(result, torch.Size):
            sizes = enumerate(result)
            return torch.Size([BatchCount(n, self, selected) if a in axes else n for a, n in sizes])
        depends = given[0] % tensor.dim() in axes if function is Tensor.size else axes
        return BatchCount(result, self, selected) if depends else result

    def _check_cut(self, tensor: Tensor, axis: int, bounds: list[Any]) -> None:
        """A cut through the rows at a fixed place treats them by their position in the batch."""
        axes, selected = self._batch_axes(tensor)
        numbers = [bound for bound in bounds if isinstance(bound, int)]
        if axis not in axes or not numbers:
            return
        counted = [
            n for n in numbers if isinstance(n, BatchCount) and n.exact and n.selected == selected
        ]
        is_fixed = any(map(plain, numbers)) and len(counted) < sum(
            isinstance(n, BatchCount) or n != 0 for n in numbers
        )
        if selected:  # as an expert's capacity does
            overshoots = max(map(plain, numbers)) > tensor.shape[axis]
            self.mixes |= overshoots or (is_fixed and not self._lost_counts)
        else:
            self.unseen |= is_fixed


_KNOWS_CLASSES = object()  # `one_hot`, when it reads its input only to check it


class _Operations(compat.TorchDispatchMode):
    def __init__(self, tracker: TaintTracker) -> None:
        super().__init__()
        self._tracker = tracker

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tracker.operate(op, args, kwargs or {})


class _Functions(TorchFunctionMode):
    def __init__(self, tracker: TaintTracker) -> None:
        super().__init__()
        self._tracker = tracker

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._tracker.call(func, args, kwargs or {})
        if not (args and isinstance(args[0], Tensor)):
            return result
        if compat.is_functorch_wrapper(args[0]):  # ATen sees the tensor inside it
            self._tracker.unseen |= func in _LISTS or func in _EXPORTS
            return result
        with _aside(), compat.without_dispatch_modes():
            return (
                self._tracker.observe(func, args, kwargs or {}, result)
                if _is_dense(args[0])
                else result
            )


@contextmanager
def _aside() -> Iterator[None]:
    """Our own work, which the profile hook would slow down severalfold."""
    hook = sys.getprofile()
    sys.setprofile(None)
    try:
        with compat.without_torch_function():
            yield
    finally:
        sys.setprofile(hook)


def _step(op: Any, args: Any, kwargs: dict[str, Any]) -> AtenCall:
    arguments = bind_arguments(op, args, kwargs)
    inputs = leaves_of({k: v for k, v in arguments.items() if k != "out"}, Tensor)
    return AtenCall(op, arguments, tuple(inputs), ())


def _is_dense(tensor: Any) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_special = tensor.is_nested or tensor.is_quantized or is_wrapper
    return tensor.layout == torch.strided and not is_special


def _is_unchanged(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.shape == copy.shape and torch.equal(tensor.detach(), copy)


def _existence_flag(taint: int) -> int:
    """What it means for the batch if an element with this taint is true."""
    flags = {TOTAL | COUNT: SOME, SOME: SOME, NONE: NONE}
    return flags.get(taint & (STATISTIC | ROWS | POSITION), MIXED)


def _cuts(function: Any, tensor: Tensor, args: Any, kwargs: Any) -> Iterator[tuple[int, list[Any]]]:
    """Each axis that a call slices, with its bounds. ATen never sees a slice that cuts nothing."""
    if function in (Tensor.narrow, torch.narrow):
        given = dict(zip(("dim", "start", "length"), args, strict=False)) | kwargs
        yield given["dim"] % tensor.dim(), [given["start"], given["length"]]
    elif function in (Tensor.__getitem__, Tensor.__setitem__):
        parts = args[0] if isinstance(args[0], tuple) else (args[0],)
        spans, axis = list(map(_axes_indexed, parts)), 0
        for part, span in zip(parts, spans, strict=True):
            if isinstance(part, slice):
                yield axis, [part.start, part.stop]
            axis += tensor.dim() - sum(spans) if part is Ellipsis else span


def _axes_indexed(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.dim()
    return 0 if part is None or part is Ellipsis or isinstance(part, bool) else 1
