"""Decides from taints whether a call keeps rows independent, on every path that it can take."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.graph import op_of
from fxpipe.opaque.row_experiment import RowExperiment, is_close
from fxpipe.opaque.taint.bits import NONE, ROUTED, ROWS, SOME, STATISTIC, TOTAL, UNKNOWN
from fxpipe.opaque.taint.observations import BatchBranch, BranchSite, ForcedPath
from fxpipe.opaque.taint.tracked_run import TrackedRun
from fxpipe.opaque.taint.tracker import TaintTracker

_MAX_PATHS = 32


@dataclass
class RowDependence:
    """What tracking a call has shown."""

    independent: list[bool]  # for each output, whether no element depends on another row
    untracked: bool = False  # part of the call could not be tracked, so this is no proof


class _OtherPath(NamedTuple):
    """A path that has yet to be tried, and how its results may differ from those of `start`."""

    start: TrackedRun
    forced: ForcedPath
    may_change: int | None  # the taints of the elements that may differ; None for all
    may_fail: bool  # whether a torch operation may fail on it, for lack of data


def find_dependence(experiment: RowExperiment, inputs: dict[Node, Tensor]) -> RowDependence | None:
    """Takes each branch on the batch both ways. A micro-batch may branch differently from the whole
    batch, so the other way has to raise or give the same results.

    None if the call as a whole needs every row. If only another path has side effects, the node's
    summary is marked as having them.
    """
    usual = TrackedRun(experiment, inputs, ForcedPath())
    if usual.error:
        raise usual.error
    if usual.tracker.mixes or (usual.independent and not any(usual.independent)):
        return None
    found = RowDependence(usual.independent, usual.tracker.untracked)
    explored: set[BranchSite] = set()
    pending = list(_other_paths(usual, usual.tracker, explored))
    for _ in range(_MAX_PATHS):
        if not pending:
            return found
        path = pending.pop(0)
        run = TrackedRun(experiment, inputs, path.forced)
        if run.error and _is_deliberate(run.error):
            continue
        if run.effects - usual.effects:
            op_of(experiment.node).effects = True
            return None
        if run.tracker.mixes or (run.error and not path.may_fail):
            return None
        if not run.error:
            agrees = _compare(path.start, run, path.may_change)
            verdicts = zip(found.independent, run.independent, agrees, strict=True)
            found.independent = list(map(all, verdicts))
        found.untracked |= run.tracker.untracked and path.may_change == 0
        pending += _other_paths(path.start if run.error else run, run.tracker, explored)
    return None


def _other_paths(
    start: TrackedRun, tracker: TaintTracker, explored: set[BranchSite]
) -> Iterator[_OtherPath]:
    """The ways to leave a run at the sites that are not yet `explored`, to which it adds them."""
    forced = tracker.forced
    for site, branch in tracker.branches.items():
        for answer in (True, False):
            if site in explored or set(branch.answers) == {answer}:
                continue
            answers = {**forced.answers, site: (answer, len(branch.answers))}
            tests_existence = branch.taint & STATISTIC in (SOME, NONE)  # as `if mask.any()` does
            if tests_existence and answer == bool(branch.taint & SOME):
                # Work that is done for no row must change nothing.
                yield _OtherPath(start, replace(forced, answers=answers), 0, may_fail=True)
            else:
                other = replace(forced, answers=answers, unsafe_for_kernels=True)
                may_change = _may_change(branch, tests_existence)
                yield _OtherPath(start, other, may_change, may_fail=tests_existence)
    # A selection that has never held two rows has not shown what is done with it.
    sparse = frozenset(site for site, several in tracker.selections.items() if not several)
    if sparse - explored:
        other = replace(forced, selects_all=sparse, unsafe_for_kernels=True)
        yield _OtherPath(start, other, may_change=None, may_fail=True)
    explored.update(tracker.branches, tracker.selections)


def _may_change(branch: BatchBranch, tests_existence: bool) -> int:
    """Skipped work may matter to the elements that chose it, and a row's own branch to that row."""
    if tests_existence:
        return ROUTED | TOTAL | UNKNOWN
    return 0 if branch.taint & STATISTIC else branch.taint & ROWS | TOTAL


def _compare(start: TrackedRun, other: TrackedRun, may_change: int | None) -> list[bool]:
    """For each output, whether two runs agree on it, on the written inputs and on the gradients.

    Elements with one of the taints `may_change` are left out.
    """
    count = len(start.independent)
    if may_change is None:
        return [True] * count
    same = []
    for (expected, before), (found, after) in zip(start.results, other.results, strict=False):
        if expected.shape != found.shape:
            return [False] * count
        fixed = torch.from_numpy(np.asarray((before | after) & may_change == 0)).to(found.device)
        same.append(is_close(expected[fixed], found[fixed]))
    return [is_same and all(same[count:]) for is_same in same[:count]]


def _is_deliberate(error: BaseException) -> bool:
    """Whether the code meant to stop, by `raise` or `assert`, as opposed to a call that failed."""
    if isinstance(error, SystemExit):
        return True
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or last.tb_frame.f_globals.get("__name__", "").startswith("fxpipe."):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
