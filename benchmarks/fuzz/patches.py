"""What the fuzzer patches into fxpipe: to choose the plan, and to see which rewrites fire."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from random import Random
from typing import Any
from unittest.mock import patch

import torch.nn.functional as F

from benchmarks.fuzz.programs import Program
from fxpipe import ops
from fxpipe.ir.graph import info
from fxpipe.partition import planner
from fxpipe.passes import cse
from fxpipe.passes.sliced_head import score

OVERLAP = "several micro-batches"


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
    """A context in which a call to `owner.name` goes to `wrapper`, with the original first."""
    original = getattr(owner, name)

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return patch.object(owner, name, call)


@contextmanager
def random_plans(program: Program) -> Iterator[None]:
    """Cuts anywhere, also between the slices of a head, and times no kernel.

    The option `microbatches` would allow them where rows mix. This leaves that to the tracer.
    """
    split, random = program.split, Random(program.seed)

    def search(original: Any, request: Any) -> Any:
        count = request.microbatches or min(split.microbatches, request.rows)
        request = replace(request, microbatches=count)
        if request.cuts is None:
            units, ranks = len(request.chain(request.microbatches).names), len(request.cluster)
            stages = ranks * min(split.laps, units // ranks)
            cuts = sorted(random.sample(range(1, units), stages - 1))
            request = replace(request, cuts=tuple(cuts))
        return original(request)

    with wrapped(planner, "search", search), patch.object(planner.Planner, "measures", False):
        yield


@contextmanager
def watching() -> Iterator[set[str]]:
    """Yields the names of the rewrites that have changed what runs."""
    fired: set[str] = set()

    def plan(original: Any, self: Any, costs: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(self, costs, *args, **kwargs)
        targets = {node.target for node in costs.program.body}
        checks = {
            "sliced-head": score in targets,
            "fusions": targets & {F.gelu, F.silu, F.rms_norm},
            "hoisting": any(info(node).stores for node in costs.program.prologue),
            OVERLAP: found.microbatches > 1,
        }
        fired.update(name for name, holds in checks.items() if holds)
        return found

    def plan_lazy(original: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        if found.microbatches > 1:
            fired.add(OVERLAP)
        return found

    def pack(original: Any, tokens: ops.Tokens, *args: Any) -> Any:
        if tokens.packs:
            fired.add("token-skipping")
        return original(tokens, *args)

    def add_up(original: Any, shares: Any) -> None:
        if shares:
            fired.add("deferred-weight-gradients")
        original(shares)

    def redirect(original: Any, *args: Any) -> None:
        fired.add("cse")
        original(*args)

    with ExitStack() as stack:
        stack.enter_context(wrapped(planner.Planner, "plan", plan))
        stack.enter_context(wrapped(planner.Planner, "plan_lazy", plan_lazy))
        stack.enter_context(wrapped(ops.Tokens, "pack", pack))
        stack.enter_context(wrapped(ops, "compute_weight_grads", add_up))
        stack.enter_context(wrapped(cse, "redirect", redirect))
        yield fired
