"""Turns rewrites off, so that a test can compare a program with and without each."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from contextlib import contextmanager


class Rewrite(enum.Enum):
    """A change to the model's computation that only makes it faster or lets it overlap."""

    SLICED_HEAD = "sliced-head"
    TOKEN_SKIPPING = "token-skipping"
    FUSIONS = "fusions"
    DEFERRED_WEIGHT_GRADIENTS = "deferred-weight-gradients"
    HOISTING = "hoisting"
    CSE = "cse"

    @property
    def enabled(self) -> bool:
        return self not in _disabled


_disabled: frozenset[Rewrite] = frozenset()


@contextmanager
def disabled(*rewrites: Rewrite) -> Iterator[None]:
    """Holds for every thread. A pipeline keeps its traces, so make and run it inside the block."""
    global _disabled
    outer, _disabled = _disabled, _disabled.union(rewrites)
    try:
        yield
    finally:
        _disabled = outer
