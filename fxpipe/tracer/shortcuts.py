"""Lets a library take the shortcuts that it keeps for real tensors.

Code that asks `isinstance(mask, FakeTensor)` skips reading the mask if it is fake, and takes a
general path: a dense attention mask, say, where an unpadded batch could have used causal flash
attention. The model is first traced with every such check answered "fake". Then it is traced with
"real" for the tensors that are known before the step, and their reads become guards. The second
trace is kept unless it is worse in some way.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TypeVar

import sympy

from fxpipe.ir.annotations import Batching
from fxpipe.ir.graph import SourceLine, ancestors, info, is_random_node
from fxpipe.ir.layouts import PARTIAL_MEAN, PARTIAL_SUM
from fxpipe.ir.rematerialization import Rematerialization
from fxpipe.ir.trace import Trace

T = TypeVar("T")
CallStack = tuple[SourceLine, ...]  # from the running module's `forward` inwards


@dataclass
class FakeChecks:
    """The places at which one attempt's code asks whether a tensor with known values is fake."""

    declined: Collection[CallStack] | None = None  # those that are told "fake"; None for all
    asked: list[CallStack] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)  # that have been told "real"

    def answer(self, stack: CallStack, module: str) -> bool:
        """Notes a check, and says whether it is told "fake"."""
        if stack not in self.asked:
            self.asked.append(stack)
        if self.declined is None or stack in self.declined:
            return True
        self.modules.add(module)
        return False


def with_most_shortcuts(
    checks: Collection[CallStack], attempt: Callable[[Collection[CallStack]], T | None]
) -> T | None:
    """Tries all shortcuts at once, and failing that adds them one by one.

    `attempt` traces with some checks declined, and gives None if that is no improvement.
    """
    best = attempt(())
    if best is not None or len(checks) == 1:
        return best
    declined = set(checks)
    for check in checks:
        if (found := attempt(declined - {check})) is not None:
            best = found
            declined.remove(check)
    return best


def is_no_worse(new: Trace, old: Trace, has_replicas: bool) -> bool:
    """Whether a trace that takes shortcuts may replace the general one."""
    if not _is_as_general(new.batching, old.batching):
        return False
    reads = ancestors(guard.node for guard in new.guards if guard.shortcut)
    if not Rematerialization(new.graph, new.batching).nodes.isdisjoint(reads):
        return False  # checking the guards would build a dense mask for the whole batch
    # Another replica may take another shortcut, or none.
    return not has_replicas or _replica_joins(new) == _replica_joins(old)


def _is_as_general(new: Batching, old: Batching) -> bool:
    """Whether a trace leaves as many sizes free, and keeps rows apart as well, as an older one."""
    return (
        new.symbol == old.symbol
        and len(new.sizes.independent) >= len(old.sizes.independent)
        and _count_equalities(new) <= _count_equalities(old)
        and len(new.cross_batch_nodes) <= len(old.cross_batch_nodes)
        and _count_mixing(new) <= _count_mixing(old)
    )


def _replica_joins(trace: Trace) -> Counter[tuple[str, SourceLine | None]]:
    """The places at which replicas must act together, and so on which their traces must agree."""
    found: Counter[tuple[str, SourceLine | None]] = Counter()
    for node in ancestors(trace.outputs):
        if verdict := trace.batching.verdicts.get(node):
            is_total = PARTIAL_SUM in verdict.outputs or PARTIAL_MEAN in verdict.outputs
            needs_all_rows = verdict.mixes or verdict.counts_rows or verdict.reads_row_numbers
            if is_total or needs_all_rows or is_random_node(node):
                found[info(node).module, info(node).line] += 1
    return found


def _count_equalities(batching: Batching) -> int:
    return sum(isinstance(guard, sympy.Eq) for guard in batching.sizes.guards)


def _count_mixing(batching: Batching) -> int:
    return sum(
        batching.is_cross_batch(node) for node in batching.verdicts if not info(node).parameter_free
    )
