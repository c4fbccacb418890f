"""Keeps each `Executable` from step to step."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

from fxpipe.partition.plan import Plan
from fxpipe.runtime.lowering.instructions import Executable
from fxpipe.runtime.lowering.lower import Deployment, lower
from fxpipe.runtime.lowering.mode import CallMode
from fxpipe.runtime.params.placement import ParameterPlacement
from fxpipe.runtime.staged_program import StagedProgram

_CAPACITY = 64  # executables for each program


class ExecutableCache:
    """Lowers each plan once for each mode, and again if the weights change their ranks."""

    def __init__(self, placement: ParameterPlacement, processes: bool) -> None:
        self._placement = placement
        self._processes = processes
        self._owners = placement.owners
        self._programs = weakref.WeakKeyDictionary[StagedProgram, dict[Hashable, Executable]]()

    def get(
        self, staged: StagedProgram, plan: Plan, mode: CallMode, replicated: bool
    ) -> Executable:
        if self._owners is not self._placement.owners:
            self._owners = self._placement.owners
            self._programs.clear()
        known = self._programs.setdefault(staged, {})
        key = id(plan), mode, replicated  # the executable keeps its plan alive
        executable = known.pop(key, None)
        if executable is None:
            executable = lower(staged, plan, mode, self._deployment(staged, replicated))
        known[key] = executable  # as the most recent
        if len(known) > _CAPACITY:
            del known[next(iter(known))]
        return executable

    def _deployment(self, staged: StagedProgram, replicated: bool) -> Deployment:
        placement, traced = self._placement, staged.program.trace.weights
        return Deployment(
            holders={name: placement.holders(traced.whole(name)) for name in staged.weights},
            processes=self._processes,
            replicated=replicated,
            sharded=placement.sharding is not None,
        )
