"""Learns from traces that did not last, so that training never settles into tracing every step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Container, Hashable, Mapping
from dataclasses import dataclass, field

from fxpipe.ir.graph import ROOT, info
from fxpipe.ir.trace import ValueGuard
from fxpipe.opaque.module import ObservedEffects
from fxpipe.state.containers import StateAddress, WatchedContainer
from fxpipe.tracer.replay.replayer import Divergence
from fxpipe.tracer.replay.tape import ArgumentSite

_PATIENCE = 2  # short-lived traces that one cause may end before it is no longer traced
_SHORT_LIFE = 20  # calls


@dataclass
class TracingHints:
    """What earlier traces of a model suggest for the next."""

    batch_axes: Mapping[str, int | None]
    split: Container[str] = ()  # weights that tensor ranks divide, so that no head slices them
    shards: bool = False  # a call has only some of the batch's rows, and other replicas the rest
    cuts: Collection[str] = ()  # modules that are to begin stages
    found_axis: tuple[str, int] | None = None  # the input axis along which rows stayed apart
    varying: set[tuple[int, int]] = field(default_factory=set)  # input axes seen at several sizes
    numbers: set[ArgumentSite] = field(default_factory=set)  # arguments seen with several values
    unstable: set[str] = field(default_factory=set)  # modules that keep making other calls
    volatile: dict[StateAddress, WatchedContainer] = field(
        default_factory=dict
    )  # what opaque modules read changes
    no_guards: set[str] = field(default_factory=set)  # modules whose value guards keep failing
    shortcuts: bool = True  # until those that libraries take have ended too many traces
    irregular: set[str] = field(default_factory=set)  # opaque modules with unforeseen shapes
    effects: Mapping[str, ObservedEffects] = field(
        default_factory=dict
    )  # that no probe saw, by module
    _strikes: Counter[Hashable] = field(default_factory=Counter)

    def exhausted(self, cause: Hashable, calls: int, leniency: int = 1) -> bool:
        """Notes that `cause` ended a trace after so many calls, and says whether to give up."""
        self._strikes[cause] += calls < _SHORT_LIFE
        return self._strikes[cause] >= _PATIENCE * leniency

    def note_changes(self, changes: Mapping[StateAddress, WatchedContainer], calls: int) -> None:
        for address, cell in changes.items():
            holder, key = address
            # A flag has few values, and so soon has a trace for each.
            is_flag = cell.by_key and isinstance(cell.read().get(key), (bool, type(None)))
            cause = address if cell.by_key else holder
            if not is_flag and self.exhausted(cause, calls):
                self.volatile[address] = cell

    def note_divergence(self, divergence: Divergence, kind: Hashable, calls: int) -> None:
        """A mode soon has a trace of its own. Modules of one `kind` share their strikes."""
        if divergence.sites - self.numbers:
            self.numbers |= divergence.sites
        elif self.exhausted(kind, calls, leniency=3 if divergence.is_pinned else 6):
            self.unstable.add(divergence.module)

    def is_hopeless(self, mode: Hashable) -> bool:
        """Notes that a call has no trace, and says whether to stop trying for others like it."""
        return ROOT in self.unstable | self.no_guards or self.exhausted(("untraced", mode), calls=0)

    def note_failed_guard(self, guard: ValueGuard, mode: Hashable, calls: int) -> None:
        """Shortcuts soon have a trace for each answer, in each `mode` of calling the model."""
        module = info(guard.node).module
        if guard.shortcut:
            self.shortcuts &= not self.exhausted(("shortcuts", mode), calls, leniency=4)
        elif self.exhausted(module, calls, leniency=3):
            self.no_guards.add(module)
