"""The list of passes, and the loop that runs them.

A pass is a function `(trace, context) -> trace`. It may change the trace in place. To add one,
write that function and give it a line in `PASSES`.

Two environment variables take names from the list, separated by commas:

    FXPIPE_DISABLE_PASSES=fusions,cse     turns these off; so does `with disabled("fusions", "cse")`
    FXPIPE_PRINT_AFTER=record,batch-axis  prints the graph to stderr after these, or after `all`

`record` stands for the graph as it was recorded, before any pass.
"""

from __future__ import annotations

import enum
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fxpipe.ir.printer import format_trace
from fxpipe.ir.trace import Trace
from fxpipe.passes.batch_dim import find_batch_axis
from fxpipe.passes.context import PassContext
from fxpipe.passes.cse import eliminate_common_subexpressions
from fxpipe.passes.fusion import fuse_functions
from fxpipe.passes.hoisting import hoist_weight_updates
from fxpipe.passes.layer_weights import defer_weight_gradients
from fxpipe.passes.loss_means import split_loss_means
from fxpipe.passes.sliced_head import slice_heads
from fxpipe.passes.tensor_parallel import TensorParallelContext, shard_tensors
from fxpipe.passes.unpad import skip_tokens

DISABLE_VARIABLE = "FXPIPE_DISABLE_PASSES"
PRINT_VARIABLE = "FXPIPE_PRINT_AFTER"
RECORD = "record"


class When(enum.Enum):
    """Which traces a pass runs on, and so who runs it and with which context."""

    RECORDED = enum.auto()  # each recording that the tracer considers; a `PassContext`
    CHOSEN = enum.auto()  # the one that it keeps; a `PassContext`
    PER_TENSOR_RANK = enum.auto()  # that one, from the planner; a `TensorParallelContext`


@dataclass(frozen=True)
class GraphPass:
    """One line of `PASSES`."""

    name: str
    run: Callable[[Trace, Any], Trace]
    when: When
    in_exports: bool = True  # False if an export should keep the model's own calls


PASSES = (
    GraphPass("fusions", fuse_functions, When.RECORDED, in_exports=False),
    GraphPass("sliced-head", slice_heads, When.RECORDED),
    GraphPass("loss-means", split_loss_means, When.RECORDED),
    GraphPass("hoisting", hoist_weight_updates, When.RECORDED),
    GraphPass("cse", eliminate_common_subexpressions, When.RECORDED, in_exports=False),
    GraphPass("batch-axis", find_batch_axis, When.RECORDED),
    GraphPass("token-skipping", skip_tokens, When.CHOSEN, in_exports=False),
    GraphPass("deferred-weight-gradients", defer_weight_gradients, When.CHOSEN),
    GraphPass("tensor-parallel", shard_tensors, When.PER_TENSOR_RANK),
)
PASS_NAMES = tuple(each.name for each in PASSES)

Observer = Callable[[str, Trace], None]
_observers: list[Observer] = []
_disabled: frozenset[str] = frozenset()


def run_passes(when: When, trace: Trace, context: PassContext | TensorParallelContext) -> Trace:
    """Runs, in order, the passes of one `when` that are turned on."""
    if when is When.PER_TENSOR_RANK and not is_enabled("tensor-parallel"):
        raise ValueError(
            "The tensor-parallel pass is turned off, so no weight can be split. Turn it on, or "
            "leave tensor_parallel at 1."
        )
    for_export = isinstance(context, PassContext) and context.for_export
    if when is When.RECORDED:
        _report(RECORD, trace)
    for each in PASSES:
        if each.when is when and is_enabled(each.name) and (each.in_exports or not for_export):
            trace = each.run(trace, context)
            _report(each.name, trace)
    return trace


def is_enabled(name: str) -> bool:
    return name not in _disabled and name not in _names_in(DISABLE_VARIABLE, PASS_NAMES)


@contextmanager
def disabled(*names: str) -> Iterator[None]:
    """Turns passes off in every thread. A pipeline keeps its traces, so make and run it inside."""
    global _disabled
    _check_names("disabled()", names, PASS_NAMES)
    outer, _disabled = _disabled, _disabled.union(names)
    try:
        yield
    finally:
        _disabled = outer


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Calls `observer(name, trace)` after recording and after each pass, in every thread."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def _report(name: str, trace: Trace) -> None:
    printed = _names_in(PRINT_VARIABLE, (RECORD, *PASS_NAMES, "all"))
    if name in printed or "all" in printed:
        print(f"=== fxpipe: after {name} ===\n{format_trace(trace)}\n", file=sys.stderr)
        trace.lint()
    for observer in _observers:
        observer(name, trace)


def _names_in(variable: str, choices: Collection[str]) -> list[str]:
    names = os.environ.get(variable, "").replace(",", " ").split()
    _check_names(variable, names, choices)
    return names


def _check_names(source: str, names: Collection[str], choices: Collection[str]) -> None:
    for name in names:
        if name not in choices:
            raise ValueError(
                f"{source} names {name!r}, which is no pass. Choose from: {', '.join(choices)}."
            )
