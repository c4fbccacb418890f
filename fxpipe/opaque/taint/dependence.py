"""Decides from taints whether a call keeps rows apart, on every path that its code can take."""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.fx import Node

from fxpipe.ir.graph import info, reachable
from fxpipe.ir.layouts import BatchLayout, BatchShard
from fxpipe.ir.pytree import flatten
from fxpipe.ir.sizes import evaluate
from fxpipe.opaque.row_experiment import RowExperiment, is_close
from fxpipe.opaque.taint import bits as taints
from fxpipe.opaque.taint.bits import (
    MIXED,
    NONE,
    POSITION,
    ROUTED,
    ROWS,
    SOME,
    STATISTIC,
    TOTAL,
    UNKNOWN,
    Taint,
    bits_of,
)
from fxpipe.opaque.taint.tracker import BatchBranch, BranchSite, ForcedPath, TaintTracker

_MOST_PATHS = 32


@dataclass
class RowDependence:
    """What watching a call has shown."""

    apart: list[bool]  # for each output, whether no element follows from another row
    unseen: bool = False  # part of the call could not be watched, and so is not vouched for


@dataclass
class _Path:
    """One watched run."""

    tracker: TaintTracker
    apart: list[bool] = field(default_factory=list)
    results: list[tuple[Tensor, Taint]] = field(default_factory=list)  # outputs first
    effects: set[Any] = field(default_factory=set)
    error: BaseException | None = None


class _Turn(NamedTuple):
    """A way to leave a path that has been watched."""

    start: _Path
    detour: ForcedPath
    may_change: int | None  # the taints of the elements that may differ; None for all
    may_fail: bool  # whether a torch operation may fail on it, for lack of data


def find_dependence(experiment: RowExperiment, inputs: dict[Node, Tensor]) -> RowDependence | None:
    """Takes each branch on the batch both ways. A micro-batch may answer differently from the whole
    batch, so the other way has to raise or give the same results.

    None if the call as a whole needs every row.
    """
    usual = _watch(experiment, inputs, ForcedPath())
    if usual.error:
        raise usual.error
    if usual.tracker.mixes or (usual.apart and not any(usual.apart)):
        return None
    found, known = RowDependence(usual.apart, usual.tracker.unseen), set[BranchSite]()
    pending = list(_turns(usual, usual.tracker, known))
    for _ in range(_MOST_PATHS):
        if not pending:
            return found
        turn = pending.pop(0)
        path = _watch(experiment, inputs, turn.detour)
        if path.error and _is_deliberate(path.error):
            continue
        if path.effects - usual.effects:
            info(experiment.node).op.effects = True  # type: ignore[union-attr]
            return None
        if path.tracker.mixes or (path.error and not turn.may_fail):
            return None
        if not path.error:
            same = _compare(turn.start, path, turn.may_change)
            found.apart = [all(each) for each in zip(found.apart, path.apart, same, strict=True)]
        found.unseen |= path.tracker.unseen and turn.may_change == 0
        pending += _turns(turn.start if path.error else path, path.tracker, known)
    return None


def _turns(start: _Path, tracker: TaintTracker, known: set[BranchSite]) -> Iterator[_Turn]:
    """At the places that a run was the first to reach."""
    detour = tracker.detour
    for site, question in tracker.questions.items():
        for answer in (True, False):
            if site in known or set(question.answers) == {answer}:
                continue
            answers = {**detour.answers, site: (answer, len(question.answers))}
            is_existence = question.taint & STATISTIC in (SOME, NONE)  # as `if mask.any()` is
            if is_existence and answer == bool(question.taint & SOME):
                # Work that is done for no row must change nothing.
                yield _Turn(start, replace(detour, answers=answers), 0, may_fail=True)
            else:
                other = replace(detour, answers=answers, misleads=True)
                yield _Turn(start, other, _may_change(question, is_existence), is_existence)
    # A selection that has never held two rows has not shown what is done with it.
    sparse = frozenset(site for site, several in tracker.selections.items() if not several)
    if sparse - known:
        yield _Turn(start, replace(detour, selects_all=sparse, misleads=True), None, may_fail=True)
    known.update(tracker.questions, tracker.selections)


def _may_change(question: BatchBranch, is_existence: bool) -> int:
    """Skipped work may matter to the elements that chose it, and a row's own branch to that row."""
    if is_existence:
        return ROUTED | TOTAL | UNKNOWN
    return 0 if question.taint & STATISTIC else question.taint & ROWS | TOTAL


def _compare(start: _Path, path: _Path, may_change: int | None) -> list[bool]:
    count = len(start.apart)
    if may_change is None:
        return [True] * count
    same = []
    for (expected, before), (found, after) in zip(start.results, path.results, strict=False):
        if expected.shape != found.shape:
            return [False] * count
        fixed = torch.from_numpy(np.asarray((before | after) & may_change == 0)).to(found.device)
        same.append(is_close(expected[fixed], found[fixed]))
    return [is_same and all(same[count:]) for is_same in same[:count]]


def _is_deliberate(error: BaseException) -> bool:
    """Whether the code meant to stop, as opposed to an operation that failed."""
    if isinstance(error, SystemExit):
        return True
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or last.tb_frame.f_globals.get("__name__", "").startswith("fxpipe."):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _watch(experiment: RowExperiment, inputs: dict[Node, Tensor], detour: ForcedPath) -> _Path:
    path = _Path(TaintTracker(detour))

    def run(tensors: dict[Node, Tensor], call: Callable[[], Any]) -> None:
        try:
            _Watch(experiment, path, tensors).run(call)
        except (Exception, SystemExit) as error:
            path.error = error

    trial = experiment.run(inputs, around=run)
    path.effects = {*trial.changes, *trial.mutated_tensors}
    if trial.reaches_outside:
        path.effects.add("outside")
    return path


class _Watch:
    def __init__(self, experiment: RowExperiment, path: _Path, tensors: dict[Node, Tensor]) -> None:
        self.experiment, self.path, self.tensors = experiment, path, tensors
        self.tracker, self.memory = path.tracker, path.tracker.memory

    def run(self, call: Callable[[], Any]) -> None:
        experiment, tracker = self.experiment, self.tracker
        operands = [(tensor, experiment.operands[node]) for node, tensor in self.tensors.items()]
        for tensor, layout in operands:
            if isinstance(layout, BatchShard):
                tracker.label(tensor, self._expected(tensor, layout))
        trained = experiment.differentiated(self.tensors)
        sources = [pair for pair in operands if pair[0] in trained]
        edges, given = [get_gradient_edge(t) for t, _ in sources], {t.grad_fn for t, _ in operands}
        with tracker.watching():
            result = call()
        outputs = list(zip(flatten(result)[0], experiment.outputs, strict=True))
        apart = [self._check(tensor, layout) for tensor, layout in outputs]
        rest = [self._check(*pair) for pair in operands if pair[0] in self.memory]  # if written
        roots = [pair for pair, ok in zip(outputs, apart, strict=True) if ok and pair[0].grad_fn]
        is_custom = tracker.has_hooks or _has_custom_backward([t for t, _ in roots], given)
        if sources and roots and is_custom and not tracker.detour.selects_all:
            gradients = self._backward(roots, edges)
            pairs = zip(gradients, sources, strict=True)
            rest += [self._check(g, x, is_gradient=True) for g, (_, x) in pairs if g is not None]
        tracker.mixes |= not all(rest)
        self.path.apart = apart

    def _backward(
        self, roots: Sequence[tuple[Tensor, BatchLayout]], edges: list[Any]
    ) -> Sequence[Any]:
        """Built-in derivatives follow their operations, but a custom one can do anything."""
        generator, seeds = torch.Generator().manual_seed(0), []
        for output, layout in roots:
            seeds.append(torch.randn(output.shape, generator=generator).to(output))
            is_divided = isinstance(layout, BatchShard)
            self.memory[seeds[-1]] = self._expected(output, layout) if is_divided else TOTAL
        # Given edges for tensors, `grad` leaves torch function modes on.
        starts = [get_gradient_edge(output) for output, _ in roots]
        with self.tracker.watching():
            return torch.autograd.grad(starts, edges, seeds, allow_unused=True)

    def _expected(self, tensor: Tensor, layout: BatchLayout) -> Taint:
        """The row that each element belongs to."""
        if not isinstance(layout, BatchShard):
            return taints.uniform(0, ())
        point, rows = self.experiment.point, self.experiment.rows
        outer = round(evaluate(layout.outer, point))
        inner = tensor.shape[layout.axis] // (outer * rows)
        line = np.tile(taints.of_rows(rows).repeat(inner), outer)
        return line.reshape(-1, *[1] * (tensor.dim() - 1 - layout.axis))

    def _check(self, tensor: Tensor, layout: BatchLayout, is_gradient: bool = False) -> bool:
        """Whether each element follows from its own row alone."""
        if tensor.layout != torch.strided:
            self.tracker.unseen = True
            return True
        taint = self.memory[tensor]
        found, has_rows = bits_of(taint), isinstance(layout, BatchShard)
        self.path.results.append((tensor.detach().clone(), taint.copy()))
        # Rows that follow from nothing have been computed out of sight.
        self.tracker.unseen |= bool(found & UNKNOWN or (has_rows and not found & ROWS))
        if is_gradient and not has_rows:
            return not found & (MIXED | POSITION)
        foreign = taint & ROWS & ~self._expected(tensor, layout)
        return not (found & (STATISTIC | POSITION) or foreign.any())


def _has_custom_backward(outputs: Sequence[Tensor], given: set[Any]) -> bool:
    def sources(node: Any) -> list[Any]:
        return [] if node in given else [source for source, _ in node.next_functions if source]

    nodes = reachable((output.grad_fn for output in outputs), sources)
    return any(isinstance(node, BackwardCFunction) or "CppNode" in node.name() for node in nodes)  # type: ignore[union-attr]
