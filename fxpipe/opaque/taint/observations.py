"""What one run under taint tracking has shown, and the branches that it is made to take.

Python sees only the values that it reads. A branch on such a value is noted as a `BatchBranch`, and
a later run can be forced down its other side.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.opaque.argument_check import InconsistentArguments
from fxpipe.opaque.taint.bits import (
    COUNT,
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
    has_several_rows,
    union,
)
from fxpipe.opaque.taint.counts import BatchCount, plain
from fxpipe.opaque.taint.shadow_memory import ShadowMemory
from fxpipe.state.call_monitor import ProfileHookPaused

BranchSite = Hashable  # a call stack


@dataclass
class BatchBranch:
    """A place at which the code has branched on the batch."""

    taint: int = 0  # of the conditions
    answers: list[bool] = field(default_factory=list)  # the true ones, each time that it was met


@dataclass(frozen=True)
class ForcedPath:
    """How a run is to depart from the path that its data would take."""

    # An answer, and how many times to give it: a loop has to end.
    answers: Mapping[BranchSite, tuple[bool, int]] = field(default_factory=dict)
    selects_all: frozenset[BranchSite] = (
        frozenset()
    )  # the masks there are replaced by all-true ones
    unsafe_for_kernels: bool = False  # the code may then give a kernel arguments that disagree


class TaintObservations:
    """The state that the dispatch mode and the function mode of one run share."""

    def __init__(self, forced: ForcedPath) -> None:
        self.forced = forced
        self.memory = ShadowMemory()
        self.mixes = False  # Python has used a statistic of the batch
        self.untracked = False  # values have passed through code that cannot be tracked
        self.has_hooks = False  # on gradients
        self.branches: dict[BranchSite, BatchBranch] = {}
        self.selections: dict[BranchSite, bool] = {}  # whether each has ever held several rows
        self.exported: list[Taint] = []  # of the tensors that untracked code was last given
        self.exposed: list[tuple[Tensor, Tensor]] = []  # whose pointers were taken, with copies
        self.lost_counts: list[bool] = []  # those that became plain numbers: whether any is not 0
        self.function: Any = None  # the torch function that is running
        self.count_arguments: list[BatchCount] = []  # its arguments that depend on the batch
        self._entry: FrameType | None = None  # the frame that has begun tracking, while that lasts
        self._has_departed = False  # from the path of the data

    def label(self, tensor: Tensor, taint: Taint) -> None:
        """Sets a tensor's taint. An integer that depends on a row counts as a choice it made."""
        if not (tensor.is_floating_point() or tensor.is_complex()):
            taint = np.where(taint & ROWS, taint | ROUTED, taint)
        self.memory[tensor] = taint

    def read(self, value: Any, taint: int) -> Any:
        """Notes that Python reads an element, and returns the value that it is to get."""
        if not taint & (ROWS | STATISTIC | POSITION | UNKNOWN):
            return value
        if isinstance(value, bool):
            is_per_row = not taint & (STATISTIC | POSITION | UNKNOWN)
            return self.branch(value, taint & ROWS if is_per_row else _meaning_if_true(taint))
        if taint & STATISTIC == TOTAL | COUNT and isinstance(value, int):
            return BatchCount(value, self, data_dependent=True)
        self.mixes |= bool(taint & STATISTIC)
        self.untracked = True
        return value

    def branch(self, answer: bool, taint: int) -> bool:
        """Notes a branch on the batch, and returns the answer that the code is to get."""
        forced = self._note_branch([answer], taint)
        return answer if forced is None else forced

    def select(self, mask: Tensor) -> bool | None:
        """Notes a selection by a mask. Returns the value to fill the mask with, if it is forced."""
        taint, chosen = self.memory[mask], (mask != 0).numpy(force=True)
        if (flag := _meaning_if_true(bits_of(taint))) in (SOME, NONE):  # as for the experts in use
            return self._note_branch(chosen.flatten().tolist(), flag)
        if bits_of(taint) & (STATISTIC | POSITION):
            self.mixes |= not chosen.any()  # there is no element to carry the taint
        elif has_several_rows(union(taint)).any():
            site = self._site()
            holds_several = bool(has_several_rows(union(taint[chosen])).any())
            self.selections[site] = self.selections.get(site, False) or holds_several
            if site in self.forced.selects_all:
                self._has_departed = True
                return True
        return None

    def note_untracked(self) -> None:
        self.untracked = True

    def note_lost_counts(self, counts: Any) -> None:
        """Notes that Python gets a count, or an array of them, as plain numbers."""
        self.untracked = True
        self.lost_counts.append(bool(np.any(plain(counts))))

    def check_kernel_is_safe(self) -> None:
        """Stops a forced run before a kernel that does not check its arguments."""
        if self._has_departed and self.forced.unsafe_for_kernels:
            raise InconsistentArguments("arguments from a path that the data does not take")

    def _note_branch(self, answers: list[bool], taint: int) -> bool | None:
        """Returns the forced answer, if there is one."""
        if self._entry is None:  # a count has outlived the run
            return None
        site = self._site()
        branch = self.branches.setdefault(site, BatchBranch())
        forced, times = self.forced.answers.get(site, (None, 0))
        is_forced = len(branch.answers) < times
        self._has_departed |= is_forced
        branch.taint |= taint
        branch.answers += answers
        return forced if is_forced else None

    def _site(self) -> BranchSite:
        """The instructions that are running, up to the frame that has begun tracking."""
        frames, frame = [], sys._getframe(1)
        while frame.f_back and frame is not self._entry:
            frames.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        return tuple(frames)


@contextmanager
def own_work() -> Iterator[None]:
    """Surrounds the tracker's own calls, which neither function modes nor the monitor need see."""
    with ProfileHookPaused(), compat.without_torch_function():
        yield


def is_trackable(tensor: Any) -> bool:
    """Whether it is a dense tensor with a storage of its own, for which taints can be kept."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_special = tensor.is_nested or tensor.is_quantized or is_wrapper
    return tensor.layout == torch.strided and not is_special


def _meaning_if_true(taint: int) -> int:
    """What it says about the batch if an element with this taint is true."""
    flags = {TOTAL | COUNT: SOME, SOME: SOME, NONE: NONE}
    return flags.get(taint & (STATISTIC | ROWS | POSITION), MIXED)
