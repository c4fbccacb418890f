"""Makes a `mask_mod` or a `score_mod` of flex attention a function of the tensors that it holds.

It was written for the whole batch, and finds its tensors in closures or on modules. A stage has to
give it its own copies, and the numbers that a micro-batch's rows and tokens have in the batch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

ROWS, TOKENS = "rows", "tokens"

# By their source, so that `torch.compile` meets the same code at every step.
_functions: dict[str, Callable[..., Tensor]] = {}


class LiftedMod(NamedTuple):
    """`function` takes None, a score, the four indices in the batch, the row, query and key in the
    micro-batch, and then the pieces of `tensors`."""

    function: Callable[..., Tensor]
    tensors: list[Tensor]
    labels: list[tuple[str | None, ...]]  # the axes of each that are divided with rows or tokens
    reads_row: bool
    reads_head: bool


class _Lifter(GraphAppendingTracer):
    """Makes an argument of each tensor that the traced function brings along."""

    def __init__(self) -> None:
        super().__init__(Graph())
        names = ("score", "b", "h", "q", "k", "own_b", "own_q", "own_k")
        self.arguments = {name: self.graph.placeholder(name) for name in names}
        self.held: dict[int, tuple[Tensor, Node]] = {}

    def create_arg(self, item: Any) -> Any:
        if isinstance(item, torch.device):
            return self.graph.call_function(getattr, (self.arguments["q"], "device"))
        if not isinstance(item, Tensor):
            return super().create_arg(item)
        if id(item) not in self.held:
            with self.graph.inserting_after(self.graph.find_nodes(op="placeholder")[-1]):
                self.held[id(item)] = item, self.graph.placeholder(f"held{len(self.held)}")
        return self.held[id(item)][1]

    def create_node(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> Node:
        if kind == "call_method" and target.startswith("__") and hasattr(operator, target):
            kind, target = "call_function", getattr(operator, target)
        return super().create_node(kind, target, *args, **kwargs)


def lift(mod: Callable[..., Any], takes_score: bool, sizes: dict[str, int]) -> LiftedMod:
    """`sizes` has the number of `ROWS`, and that of `TOKENS` if the queries are also the keys."""
    lifter = _Lifter()
    graph, given = lifter.graph, lifter.arguments
    names = ["score", "b", "h", "q", "k"][0 if takes_score else 1 :]
    graph.output(lifter.create_arg(mod(*(Proxy(given[name], lifter) for name in names))))
    reads = bool(given["b"].users), bool(given["h"].users)
    held = lifter.held.values()
    labels = [_index_pieces(node, tensor.shape, given, sizes) for tensor, node in held]
    code = graph.python_code("self")
    if code.src not in _functions:
        exec(code.src, code.globals)
        _functions[code.src] = code.globals["forward"]
    return LiftedMod(_functions[code.src], [tensor for tensor, _ in held], labels, *reads)


def for_piece(
    function: Callable[..., Tensor],
    takes_score: bool,
    tensors: Sequence[Tensor],
    numbers: Sequence[Tensor],
) -> Callable[..., Tensor]:
    """The mod for a piece, whose rows, queries and keys have these `numbers` in the batch."""
    rows, queries, keys = numbers

    def score_mod(score: Any, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return function(None, score, rows[b], h, queries[q], keys[k], b, q, k, *tensors)

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score_mod(None, b, h, q, k)

    return score_mod if takes_score else mask_mod


def _index_pieces(
    tensor: Node, shape: Sequence[int], given: dict[str, Node], sizes: dict[str, int]
) -> tuple[str | None, ...]:
    """Labels each axis that is only ever indexed by the row, or only by tokens, and makes those
    lookups use the numbers within the micro-batch."""
    kinds = {given["b"]: ROWS, given["q"]: TOKENS, given["k"]: TOKENS}
    lookups = {
        user: list(user.args[1]) if isinstance(user.args[1], tuple) else [user.args[1]]
        for user in tensor.users
        if user.target is operator.getitem and user.args[0] is tensor
    }
    items = [item for index in lookups.values() for item in index]
    is_plain = all(isinstance(item, (Node, int)) and item is not tensor for item in items)
    labels: list[str | None] = [None] * len(shape)
    if len(lookups) == len(tensor.users) and is_plain:
        for axis, used in enumerate(zip(*lookups.values(), strict=False)):
            label, *others = {kinds.get(item) for item in used}  # type: ignore[arg-type]
            if label and not others and sizes.get(label) == shape[axis]:
                labels[axis] = label
                for index in lookups.values():
                    index[axis] = given[f"own_{index[axis].name}"]  # type: ignore[union-attr]
        for user, index in lookups.items():
            user.args = tensor, tuple(index)
    return tuple(labels)
