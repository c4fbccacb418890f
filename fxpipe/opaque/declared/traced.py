"""What a declaration tells a static trace about a node, in place of its probes.

A trace divides only along one axis into equal rows. So a call with offsets, or one that reduces
over the rows, counts as mixing them there, which leaves the model to lazy execution.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fxpipe.ir.graph import CallSummary, InnerTensor, map_leaves, value
from fxpipe.ir.layouts import BatchLayout, BatchShard
from fxpipe.ir.pytree import flatten
from fxpipe.ir.sizes import Dim, SizeSymbols, depends_on_data, evaluate
from fxpipe.opaque.declared.declaration import DeclaredCall, placeholders
from fxpipe.opaque.declared.registry import declaration_of


def declared_summary(
    target: Any, arguments: Any, operands: Sequence[Node], sizes: SizeSymbols
) -> CallSummary | None:
    """What a call does, if it is declared. Sizes that have one label become equal in the trace."""

    def equal(first: Dim, second: Dim) -> bool:
        if depends_on_data([first, second]) or sizes.are_equal(first, second):
            return True
        if evaluate(first, sizes.hints) != evaluate(second, sizes.hints):
            return False
        sizes.equate(first, second)
        return True

    if (call := _bind(target, arguments, operands, equal, sizes.resolve)) is None:
        return None
    inputs = (value(node) for node in operands if node.op != "get_attr")
    return CallSummary(
        result=flatten(call.result([torch.empty(0)] * len(call.outputs)))[1],
        outputs=call.outputs,
        writes=tuple(call.overwritten),
        saved=tuple(InnerTensor(-1, meta.shape, meta.dtype) for meta in inputs),
        random=call.random,
    )


def declared_independence(
    node: Node, operands: dict[Node, BatchLayout], outputs: Sequence[BatchLayout]
) -> bool | None:
    """Whether these layouts divide the call along one of its rows' labels. None if undeclared."""
    call = _bind(node.target, (node.args, node.kwargs), [*operands], lambda a, b: True, lambda d: d)
    if call is None:
        return None
    named = {call.tensors[name].id: labels for name, labels in call.axes.arguments.items()}
    tensors = [(named.get(index, ()), layout) for index, layout in enumerate(operands.values())]
    tensors += zip(call.axes.results, outputs, strict=True)
    cuts = {
        (labels[layout.axis], layout.outer) if labels else (None, 1)
        for labels, layout in tensors
        if isinstance(layout, BatchShard)
    }
    if len(cuts) != 1 or call.formula.offsets:
        return False
    ((label, _),) = cuts
    whole = (labels for labels, layout in tensors if not isinstance(layout, BatchShard))
    is_in_results = all(isinstance(layout, BatchShard) for layout in outputs)
    return label is not None and is_in_results and not any(label in labels for labels in whole)


def _bind(
    target: Any,
    arguments: Any,
    operands: Sequence[Node],
    equal: Callable[[Dim, Dim], bool],
    resolve: Callable[[Dim], Dim],
) -> DeclaredCall | None:
    if (declaration := declaration_of(target)) is None:
        return None
    metas = [
        replace(value(node), shape=tuple(map(resolve, value(node).shape))) for node in operands
    ]
    inner = dict(zip(operands, placeholders(metas), strict=True))
    args, kwargs = map_leaves(lambda x: inner[x] if isinstance(x, Node) else x, arguments)
    return declaration.bind(args, kwargs, metas, equal)
