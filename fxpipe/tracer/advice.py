"""Learns from traces that did not last, so that training never settles into tracing every step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Container, Hashable, Mapping
from dataclasses import dataclass, field

from fxpipe.tracer.cells import Address, Cell
from fxpipe.tracer.graph import info
from fxpipe.tracer.opaque import Effects
from fxpipe.tracer.recorder import ValueGuard
from fxpipe.tracer.structure import Path

_PATIENCE = 2  # short-lived traces that one cause may end before it is no longer traced
_SHORT_LIFE = 20  # calls


@dataclass
class Advice:
    """What earlier traces of a model suggest for the next."""

    batch_axes: Mapping[str, int | None]
    split: Container[str] = ()  # weights that tensor ranks divide, so that no head slices them
    shards: bool = False  # a call has only some of the batch's rows, and other replicas the rest
    cuts: Collection[str] = ()  # modules that are to begin stages
    found_axis: tuple[str, int] | None = None  # the input axis along which rows stayed apart
    varying: set[tuple[int, int]] = field(default_factory=set)  # input axes seen at several sizes
    numbers: set[Path] = field(default_factory=set)  # Python arguments seen with several values
    variables: dict[Address, Cell] = field(default_factory=dict)  # numbers that the user changed
    volatile: dict[Address, Cell] = field(default_factory=dict)  # state that no trace can follow
    no_guards: set[str] = field(default_factory=set)  # modules whose value guards keep failing
    shortcuts: bool = True  # until those that libraries take have ended too many traces
    irregular: set[str] = field(default_factory=set)  # opaque modules with unforeseen shapes
    effects: Mapping[str, Effects] = field(default_factory=dict)  # that no probe saw, by module
    _strikes: Counter[Hashable] = field(default_factory=Counter)

    def exhausted(self, cause: Hashable, calls: int, leniency: int = 1) -> bool:
        """Notes that `cause` ended a trace after so many calls, and says whether to give up."""
        self._strikes[cause] += calls < _SHORT_LIFE
        return self._strikes[cause] >= _PATIENCE * leniency

    def note_changes(self, changes: Mapping[Address, Cell], calls: int) -> None:
        for address, cell in changes.items():
            holder, key = address
            # A flag has few values, and so soon has a trace for each.
            is_flag = cell.by_key and isinstance(cell.read().get(key), (bool, type(None)))
            cause = address if cell.by_key else holder
            if is_flag or not cell.may_be_volatile or not self.exhausted(cause, calls):
                continue
            is_number = cell.by_key and type(cell.read().get(key)) in (int, float)
            (self.variables if is_number else self.volatile)[address] = cell

    def note_failed_guard(self, guard: ValueGuard, mode: Hashable, calls: int) -> None:
        """Shortcuts soon have a trace for each answer, in each `mode` of calling the model."""
        module = info(guard.node).module
        if guard.shortcut:
            self.shortcuts &= not self.exhausted(("shortcuts", mode), calls, leniency=4)
        elif self.exhausted(module, calls, leniency=3):
            self.no_guards.add(module)

    def distrust_variables(self, calls: int) -> None:
        """A trace has pinned one of its numbers down, as `range(n)` does."""
        if self.variables and self.exhausted("variables", calls):
            self.volatile |= self.variables
            self.variables = {}
