"""Finds the sources whose gradient is zero, and not None, in the unsplit model.

A micro-batch runs only what it needs. But autograd goes through every call that a result was
computed from, as through a vision tower whose features are all masked, and so gives its weights
zeros. An optimizer tells the difference, by weight decay and momentum.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from fxpipe.lazy.division.result import Division
from fxpipe.lazy.graph import Call, Value
from fxpipe.runtime.lazy.stages.kinds import is_foreign

# Sets of sources, as bits: those that a value is a differentiable function of; those of them to
# which its gradient surely flows; and those behind a call that has not run.
_Sets = tuple[int, int, int]


class GradientPaths:
    """Which sources the gradient of each joined value flows to.

    A foreign call may give an input no gradient. Where such a call has run, that stands.
    `needed` has the calls that some micro-batch runs, and `read`, the sources that one reads.
    """

    def __init__(
        self,
        division: Division,
        sources: Sequence[Value],
        needed: Container[Call],
        read: Container[Value],
    ) -> None:
        sets: dict[Call | Value, _Sets] = {}
        for index, value in enumerate(sources):
            bit = 1 << index
            sets[value] = bit, bit, 0 if value in read else bit
        for call in division.body:
            every = sure = skipped = 0
            for value in call.inputs:
                if value.meta.requires_grad:
                    first, second, third = sets[value.call or value]
                    every, sure, skipped = every | first, sure | second, skipped | third
            if call not in needed:
                skipped = sure
            elif is_foreign(call.signature):
                sure = skipped
            sets[call] = every, sure, skipped
        self._of_joined = [sets[value.call or value] for value in division.joined]

    def reached(self, joined: Iterable[int]) -> tuple[int, int]:
        """From these joined values: the sources that may get a gradient, and those that must."""
        every = sure = 0
        for index in joined:
            every |= self._of_joined[index][0]
            sure |= self._of_joined[index][1]
        return every, sure
