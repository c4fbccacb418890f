"""Checks a trace's value guards, and waits for the device as seldom as it safely can.

Guards are computed one after another on the device, and then read together. So a later one is
computed before it is known that the model would have come that far. That is only done where it
cannot fail on any values, since a bad index ends a process's use of its GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import cycle, islice
from typing import Any

from torch import Tensor
from torch.fx import Node

from fxpipe._torch.devices import Readback
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.axis_rules import table
from fxpipe.ir.evaluator import HOST, NodeEvaluator
from fxpipe.ir.graph import AtenCall, ancestors, info, is_random_node, leaves_of
from fxpipe.ir.trace import Trace, ValueGuard

_DRAWS = 200  # enough to find a branch that is taken a few times in a hundred

# Besides views and elementwise operations, these cannot fail on any values.
_TAKE_ANY_VALUES = {
    *("all", "any", "sum", "mean", "min", "max", "amin", "amax", "cumsum", "argmax", "sort"),
    *("cat", "stack", "constant_pad_nd", "flip", "roll", "clone", "to_copy", "copy", "isin"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
}


def failed_guard(
    guards: Iterable[ValueGuard],
    values: NodeEvaluator,
    readback: Readback,
    before_readback: Callable[[bool], None] | None = None,
) -> ValueGuard | None:
    """The first guard whose node now has another value than when it was traced.

    `before_readback` is called before the last wait, to add to it. It is told whether a branch of
    the model's own is still unchecked.
    """
    pending: list[tuple[ValueGuard, Callable[[], Any]]] = []

    def has_unchecked_branch() -> bool:
        """The code after a shortcut is valid either way, so those do not count."""
        return any(not guard.shortcut for guard, _ in pending)

    def read_pending() -> ValueGuard | None:
        if pending:
            readback.wait()
        failed = next((guard for guard, read in pending if read() != guard.value), None)
        pending.clear()
        return failed

    for guard in guards:
        if has_unchecked_branch() and not cannot_fail(guard.node) and (failed := read_pending()):
            return failed
        pending.append((guard, values.read_later(guard.node, readback)))
    if before_readback:
        before_readback(has_unchecked_branch())
    return read_pending()


def guard_left_to_chance(trace: Trace) -> ValueGuard | None:
    """A guard on a random number that another seed is found to fail, as those of layer drop do.

    Libraries draw that number even at a rate of zero, so only trying seeds can tell.
    """
    on_draws = [guard for guard in trace.guards if _is_coin_toss(guard.node)]
    for number, guard in enumerate(islice(cycle(on_draws), _DRAWS)):
        seed = StepSeed()
        seed.adopt(number)
        if NodeEvaluator({}, trace.sizes.hints, HOST, seed).of(guard.node) != guard.value:
            return guard
    return None


def _is_coin_toss(node: Node) -> bool:
    """Whether a value follows from single random numbers, and from nothing else."""
    sources = ancestors([node])
    shapes = (meta.shape for source in sources if (meta := info(source).value))
    is_small = all(size == 1 for shape in shapes for size in shape)
    is_closed = all(source.op == "call_function" for source in sources)
    return is_small and is_closed and any(map(is_random_node, sources))


def cannot_fail(node: Node) -> bool:
    """Whether a node, and all that it is computed from, can run on any values of the inputs."""
    if "cannot_fail" not in node.meta:
        node.meta["cannot_fail"] = all(map(_takes_any_values, ancestors([node])))
    return node.meta["cannot_fail"]


def _takes_any_values(node: Node) -> bool:
    op, operands = info(node).op, info(node).operands
    if op is None or not (op.outputs or op.writes):  # an input, a weight, or a guard's own read
        return True
    if op.steps is None:
        return False
    if node.target is Tensor.__getitem__:  # only its indices can be out of range
        return not any(map(_reads_data, leaves_of(node.args[1:], Node)))
    return all(map(_never_faults, op.steps)) or not any(map(_reads_data, operands))


def _reads_data(node: Node) -> bool:
    """Whether a value is more than a function of sizes."""
    return any(
        source.op != "call_function" or is_random_node(source) for source in ancestors([node])
    )


def _never_faults(call: AtenCall) -> bool:
    return call.op.is_view or call.name in _TAKE_ANY_VALUES or table.is_pointwise(call)
