"""A trace, with what it takes to check that the model's Python still does the same."""

from __future__ import annotations

from dataclasses import dataclass

from fxpipe.ir.trace import Trace
from fxpipe.state.guard import StateGuard
from fxpipe.state.rollback import StateRollback
from fxpipe.tracer.replay.tape import Tape


@dataclass(eq=False, kw_only=True)
class ReplayableTrace(Trace):
    """What the tracer makes and caches. Code outside it needs only the `Trace`."""

    tape: Tape
    undo: StateRollback
    state: StateGuard  # of what the opaque modules can read, since a replay does not run those
