"""What the runtime keeps of a program from call to call, and what a call needs of that."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor
from torch.fx import Node

from fxpipe.ir.graph import value
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.partition.cost.program_costs import ProgramCosts
from fxpipe.partition.plan import Plan
from fxpipe.runtime.consistency import program_digest
from fxpipe.runtime.staged_program import StagedProgram

_CAPACITY = 64  # plans for each program


class CachedProgram:
    """One program, with its costs, its plans for different sizes, and its stages.

    A plan serves for its own number of rows, and for other sizes down to half of its own. With
    `barrier`, the caller starts the backward pass, so every forward action must come first.
    """

    def __init__(self, costs: ProgramCosts) -> None:
        self.costs = costs
        self.staged: StagedProgram | None = None  # once it has run
        self._plans: OrderedDict[Hashable, tuple[SizePoint, Plan]] = OrderedDict()

    @property
    def program(self) -> Program:
        return self.costs.program

    @cached_property
    def has_gradients(self) -> bool:
        """Whether its stages have a backward pass."""
        program = self.program
        return program.trace.context.grad and any(value(n).requires_grad for n in program.joined)

    @cached_property
    def _digest(self) -> int:
        return program_digest(self.program)

    def identify(self, point: SizePoint) -> Hashable:
        """A value that is equal on two ranks if they would run the same graph at the same sizes."""
        return self._digest, *sorted(point.items())

    def known_plan(self, point: SizePoint, barrier: bool) -> Plan | None:
        key = self._key(point, barrier)
        if key not in self._plans:
            return None
        planned_for, plan = self._plans[key]
        if any(point[name] > planned_for[name] for name in self._lengths):
            return None
        self._plans.move_to_end(key)
        return plan

    def keep_plan(self, point: SizePoint, barrier: bool, plan: Plan) -> None:
        """Makes `plan` the one for these sizes, and for all that the plan it replaces served."""
        key = self._key(point, barrier)
        planned_for = self._plans[key][0] if self.known_plan(point, barrier) else point
        self._plans[key] = planned_for, plan
        self._plans.move_to_end(key)
        if len(self._plans) > _CAPACITY:
            self._plans.popitem(last=False)

    @cached_property
    def _lengths(self) -> list[str]:
        """The symbolic sizes other than the number of rows."""
        trace = self.program.trace
        return [size.name for size in trace.sizes.independent if size != trace.batching.symbol]

    def _key(self, point: SizePoint, barrier: bool) -> Hashable:
        symbol = self.program.trace.batching.symbol
        rows = 1 if symbol is None else point[symbol.name]
        powers_of_two = ((point[name] - 1).bit_length() for name in self._lengths)
        return barrier and self.has_gradients, rows, *powers_of_two


@dataclass(frozen=True)
class PreparedCall:
    """The program, the plan and the sizes with which one call will run."""

    cached: CachedProgram
    staged: StagedProgram
    plan: Plan
    point: SizePoint
    call_is_self_contained: bool  # see `PipelineCall.is_self_contained`
    masks: Mapping[Node, Tensor] = field(default_factory=dict)  # of tokens, if on the host already

    @cached_property
    def is_self_contained(self) -> bool:
        """Whether a backward pass follows at once, and reaches nothing but this call's weights."""
        weights = self.staged.program.trace.weights.values()
        return self.call_is_self_contained and all(weight.is_leaf for weight in weights)

    @property
    def identity(self) -> Hashable:
        return self.cached.identify(self.point)
