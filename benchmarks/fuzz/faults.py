"""Faults to plant, one for each rewrite. A fuzzer that misses one is too weak."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from benchmarks.fuzz.patches import wrapped
from fxpipe import ops
from fxpipe.ir.graph import info
from fxpipe.passes import cse, fusion, hoisting, sliced_head
from fxpipe.passes.unpad import masks


def _misses_an_edge() -> AbstractContextManager[Any]:
    """A slice does not find a target that is its first class."""
    return wrapped(
        sliced_head, "_holds", lambda holds, column, size: holds(column, size) & (column > 0)
    )


def _trusts_finite_masks() -> AbstractContextManager[Any]:
    """A score that is lowered by 32,768 counts as hidden."""
    return patch.object(masks, "hiding_gap", lambda dtype: 2.0**15)


def _fuses_lookalikes() -> AbstractContextManager[Any]:
    """An activation with rounded constants passes for GELU."""
    return patch.object(fusion, "_tolerance", lambda dtype: 1e-3)


def _drops_a_share() -> AbstractContextManager[Any]:
    """Of the deferred gradients that are added together, each weight gets only one."""

    def add_up(original: Any, shares: Any) -> None:
        original(list({id(share.weight): share for share in shares}.values()))

    return wrapped(ops, "compute_weight_grads", add_up)


def _hoists_past_a_read() -> AbstractContextManager[Any]:
    """A write to a weight moves ahead of the step, though the old value is still to be read."""
    return patch.object(hoisting, "_is_unread_view", lambda node: True)


def _merges_other_operands() -> AbstractContextManager[Any]:
    """Two calls count as the same though they read different values."""
    return patch.object(cse, "_key", lambda node: info(node).op)


FAULTS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "sliced-head": _misses_an_edge,
    "token-skipping": _trusts_finite_masks,
    "fusions": _fuses_lookalikes,
    "deferred-weight-gradients": _drops_a_share,
    "hoisting": _hoists_past_a_read,
    "cse": _merges_other_operands,
}
