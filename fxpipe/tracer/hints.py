"""Learns from traces that did not last, so that training never settles into tracing every step."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from fxpipe.ir.graph import ROOT, info
from fxpipe.ir.trace import ValueGuard
from fxpipe.opaque.module import ObservedEffects
from fxpipe.state.containers import StateAddress, WatchedContainer
from fxpipe.tracer.replay.replayer import Divergence
from fxpipe.tracer.replay.tape import ArgumentSite

_PATIENCE = 2  # short-lived traces that one cause may end before it is no longer traced
_SHORT_LIFE = 20  # calls
IMAGE_RANK = 4  # an input with so many axes or more is taken for [rows, channels, height, width]


class ImageSizes(enum.Enum):
    """What is known about the heights and widths of the inputs."""

    UNKNOWN = enum.auto()
    FIXED = enum.auto()  # symbols for them have proved costly, and they have not changed so far
    VARYING = enum.auto()


@dataclass(kw_only=True)
class TracingHints:
    """A pipeline's options, and what its earlier traces suggest for the next.

    As in Dynamo's automatic dynamic shapes, what has varied becomes symbolic. What keeps ending
    traces in other ways makes its module opaque.
    """

    # Options
    batch_axes: Mapping[str, int | None]
    split_weights: Container[str]  # that tensor ranks divide
    has_replicas: bool  # a call has only some of the batch's rows, and other replicas the rest
    cuts: Collection[str]  # modules that are to begin stages, so a loop around one is unrolled
    may_stop: bool = False  # at a trace that is unlikely to pay, to try lazy execution first

    # Learnt about sizes and numbers
    found_axis: tuple[str, int] | None = None  # the input axis along which rows stayed apart
    image_sizes: ImageSizes = ImageSizes.UNKNOWN
    varying_numbers: set[ArgumentSite] = field(default_factory=set)
    shortcuts: bool = True  # until those that libraries take have ended too many traces

    # Learnt about modules, by their paths
    unstable: set[str] = field(default_factory=set)  # keep making other calls
    unguardable: set[str] = field(default_factory=set)  # their value guards keep failing
    wrong_shapes: set[str] = field(default_factory=set)  # returned a shape that no probe foresaw
    effects: Mapping[str, ObservedEffects] = field(default_factory=dict)  # that no probe saw

    # State that opaque modules read, and that changes too often to be guarded.
    volatile: dict[StateAddress, WatchedContainer] = field(default_factory=dict)
    _short_lives: Counter[Hashable] = field(default_factory=Counter)  # of traces, by cause

    def note_shapes(self, old: Sequence[int], new: Sequence[int]) -> None:
        """An input that had the `old` shape when it was traced has the `new` one."""
        if len(new) >= IMAGE_RANK and old[2:] != new[2:]:
            self.image_sizes = ImageSizes.VARYING

    def note_changes(self, changes: Mapping[StateAddress, WatchedContainer], calls: int) -> None:
        """These changes of state have ended a trace that served so many `calls`."""
        for address, container in changes.items():
            holder, key = address
            # A flag has few values, and so soon has a trace for each.
            is_flag = container.by_key and isinstance(container.read().get(key), (bool, type(None)))
            cause = address if container.by_key else holder
            if not is_flag and self._is_too_frequent(cause, calls):
                self.volatile[address] = container

    def note_divergence(self, divergence: Divergence, kind: Hashable, calls: int) -> None:
        """A replay has left its tape. Modules of one `kind` are counted together.

        This is lenient, since a model with a few modes soon has a trace for each.
        """
        if divergence.sites - self.varying_numbers:
            self.varying_numbers |= divergence.sites
        elif self._is_too_frequent(kind, calls, leniency=3 if divergence.is_pinned else 6):
            self.unstable.add(divergence.module)

    def note_failed_guard(self, guard: ValueGuard, mode: Hashable, calls: int) -> None:
        """A value guard has failed. Shortcuts are counted for each `mode` of calling the model."""
        module = info(guard.node).module
        if guard.shortcut:
            if self._is_too_frequent(("shortcuts", mode), calls, leniency=4):
                self.shortcuts = False
        elif self._is_too_frequent(module, calls, leniency=3):
            self.unguardable.add(module)

    def note_untraced(self, mode: Hashable) -> bool:
        """Notes that a call has no trace, and says whether to stop trying for others like it."""
        if ROOT in self.unstable or ROOT in self.unguardable:
            return True
        return self._is_too_frequent(("untraced", mode), calls=0)

    def _is_too_frequent(self, cause: Hashable, calls: int, leniency: int = 1) -> bool:
        """Notes that `cause` ended a trace after so many calls, and says whether to give up."""
        if calls < _SHORT_LIFE:
            self._short_lives[cause] += 1
        return self._short_lives[cause] >= _PATIENCE * leniency
