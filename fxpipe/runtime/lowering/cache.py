"""Keeps each `Executable` from step to step."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

from fxpipe.partition.plan import Plan
from fxpipe.runtime.lowering.instructions import Executable
from fxpipe.runtime.lowering.lower import Deployment, lower
from fxpipe.runtime.lowering.mode import CallMode
from fxpipe.runtime.lowering.outline import Outline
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
        self._lazy: dict[Hashable, Executable] = {}

    def get(
        self, staged: StagedProgram, plan: Plan, mode: CallMode, replicated: bool
    ) -> Executable:
        """For a traced program, whose executables last as long as it does."""
        self._check_owners()
        known = self._programs.setdefault(staged, {})
        return self._lowered(known, staged.outline, plan, mode, replicated)

    def for_outline(self, outline: Outline, plan: Plan, mode: CallMode) -> Executable:
        """For stages that are made anew in each call, and mostly look like earlier ones."""
        self._check_owners()
        return self._lowered(self._lazy, outline, plan, mode, replicated=False)

    def _check_owners(self) -> None:
        if self._owners is not self._placement.owners:
            self._owners = self._placement.owners
            self._programs.clear()
            self._lazy.clear()

    def _lowered(
        self,
        known: dict[Hashable, Executable],
        outline: Outline,
        plan: Plan,
        mode: CallMode,
        replicated: bool,
    ) -> Executable:
        # The executable keeps its plan alive.
        key = id(plan), mode, replicated, len(outline.weights), len(outline.links)
        executable = known.pop(key, None)
        if not (executable and (executable.outline is outline or executable.outline == outline)):
            executable = lower(outline, plan, mode, self._deployment(outline, replicated))
        known[key] = executable  # as the most recent
        if len(known) > _CAPACITY:
            del known[next(iter(known))]
        return executable

    def _deployment(self, outline: Outline, replicated: bool) -> Deployment:
        placement = self._placement
        return Deployment(
            holders={name: placement.holders(outline.whole(name)) for name in outline.weights},
            processes=self._processes,
            replicated=replicated,
            sharded=placement.sharding is not None,
        )
