"""Sorts a trace's nodes into what runs before the pipeline, in it, and after it.

    prologue   needs no parameter: positions, padding, token counts    once, on the whole batch
    body       treats rows one by one, or adds them up                 once per micro-batch
    tail       needs the whole batch: the loss's division, statistics  once, on the joined results

Since counts come from the prologue and the division happens in the tail, a mean is exact however
the rows fall into micro-batches. The prologue leaves its largest values, such as dense attention
masks, for the stages to rematerialize.

Where rows mix ahead of a layer, the batch stays whole unless the user asks for micro-batches. Each
then stands for the batch throughout the model, and the tail only weighs their totals and applies
`loss_fn`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property

from torch.fx import Node

from fxpipe.ir.graph import (
    LOSS,
    CallSummary,
    OpaqueTarget,
    ancestors,
    descendants,
    has_effects,
    info,
    value,
    where,
    writable,
)
from fxpipe.ir.layouts import (
    PARTIAL_MEAN,
    REPLICATE,
    BatchLayout,
    BatchShard,
    BatchSize,
    MicrobatchInput,
)
from fxpipe.ir.rematerialization import Recipe, Rematerialization
from fxpipe.ir.sizes import depends_on_data, numel
from fxpipe.ir.trace import Trace

_LINEAR = {
    *("add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat", "select", "slice", "expand"),
    *("view", "squeeze", "unsqueeze", "to_copy", "clone", "copy", "detach", "alias", "unbind"),
}


class Program:
    def __init__(
        self,
        trace: Trace,
        results: Iterable[Node],
        loss: Node | None = None,
        per_microbatch: bool = False,
    ) -> None:
        """`per_microbatch`: wherever the model mixes rows, it mixes those of one micro-batch."""
        self.trace, self.batching, self.loss = trace, trace.batching, loss
        self.per_microbatch = per_microbatch
        wanted = [*results, *([loss] if loss else []), *trace.updates.values(), *trace.kept]
        self.results = list(dict.fromkeys(wanted))
        nodes = trace.graph.nodes
        live = ancestors([*self.results, *filter(has_effects, nodes)])
        # Every result of an opaque call is checked, and a write is finished once it is begun.
        whole = {
            info(n).group
            for n in live
            if isinstance(n.target, OpaqueTarget) or n.target is writable
        }
        live |= {node for node in nodes if info(node).group in whole}
        calls = [node for node in nodes if node in live and node.op == "call_function"]
        rest = [node for node in calls if not info(node).parameter_free]
        tail = self._find_tail(rest)
        self.body = [node for node in rest if node not in tail]
        self.tail = [node for node in rest if node in tail]
        known = trace.needed.packed if set(self.results) == trace.needed.results else {}
        self.packed = {node: known[node] for node in self.body if node in known}
        masks = ancestors(packing.mask for packing in self.packed.values())
        self._rematerialization = Rematerialization(trace.graph, self.batching)
        self.recipes = self._find_recipes()
        free = [node for node in calls if info(node).parameter_free]
        self.prologue = self._find_prologue(free + [n for n in trace.needed.masks if n in masks])
        self.obstacle = self.batching.obstacle(live)
        # Python state and the outside world have to see one call for each step.
        once = next(filter(_has_python_effects, self.body), None)
        if once and self.batching.symbol is not None:
            self.obstacle = f"{where(info(once).module, info(once).line)} has side effects"
        self.divisible = self.batching.symbol is not None and once is None

    def for_microbatches(self) -> Program:
        """The program to run if the user asks for several micro-batches."""
        if self.per_microbatch or not (self.obstacle and self.divisible):
            return self
        return Program(self.trace, self.results, self.loss, per_microbatch=True)

    def _find_recipes(self) -> dict[Node, Recipe]:
        """For each value that the body reads and that is rematerialized."""
        read = dict.fromkeys(operand for node in self.body for operand in self.rematerialized(node))
        return {node: self._rematerialization.recipe(node) for node in read}

    def _find_prologue(self, free: list[Node]) -> list[Node]:
        """Leaves out the large values, unless something needs them for the whole batch."""
        whole = [node for node in free if node not in self._rematerialization.nodes]
        whole += [node for recipe in self.recipes.values() for node in recipe.inputs]
        whole += [operand for node in self.tail for operand in node.all_input_nodes]
        sources = (self.source(node, n) for node in self.body for n in node.all_input_nodes)
        whole += [source.node for source in sources if isinstance(source, MicrobatchInput)]
        needed = ancestors(node for node in (*whole, *self.results) if info(node).parameter_free)
        return [node for node in free if node in needed]

    def _find_tail(self, nodes: list[Node]) -> set[Node]:
        batching, live = self.batching, set(nodes)
        if batching.symbol is None:
            return set()
        # Where rows mix in the middle, each micro-batch stands for the batch, state updates too.
        middle = [node for node in batching.middle if node in live]
        if self.per_microbatch:
            after = descendants(filter(batching.is_cross_batch, nodes))
            inside = (node for node in nodes if node in after and info(node).module != LOSS)
            middle += [node for node in inside if not self._weighs_totals(node)]
        modules = {info(node).module for node in middle}
        middle += [node for node in nodes if info(node).stores and info(node).module in modules]
        # A stage's write to a weight is followed there by the later ones, which continue from it.
        stored = {info(node).stores for node in ancestors(middle) if node in live} - {None}
        middle += [node for node in nodes if info(node).stores in stored]
        local = {info(node).group for node in ancestors(middle)}
        tail = descendants(
            n for n in nodes if batching.is_cross_batch(n) and info(n).group not in local
        )
        groups = {info(node).group for node in tail & live}
        # A penalty on the weights, which only the tail reads, is computed there, once.
        members = {g: list(ns) for g, ns in itertools.groupby(nodes, lambda n: info(n).group)}
        for group, parts in reversed(members.items()):
            readers = {info(u).group for n in parts for u in n.users if u in live} - {group}
            if (
                readers
                and readers <= groups
                and batching.weights.issuperset(parts)
                and group not in local
            ):
                groups.add(group)
        return {node for node in nodes if info(node).group in groups}

    def _weighs_totals(self, node: Node) -> bool:
        """Whether a node only scales and adds values that have no rows, as a loss's mean does."""
        about, batching = info(node), self.batching
        batch = BatchSize(batching.sizes, batching.symbol)
        dims = [dim for operand in about.operands for dim in value(operand).shape]
        if has_effects(node) or depends_on_data(dims):
            return False
        if any(batch.scales(dim) is not False for dim in dims):
            return False
        variable = [not (info(n).parameter_free or n in batching.weights) for n in about.operands]
        return about.op is None or _is_linear(about.op, variable)

    def source(self, node: Node, operand: Node) -> Node | MicrobatchInput:
        """What a node of the body, or of a recipe, reads for one of its operands."""
        return self._rematerialization.source(node, operand)

    def rematerialized(self, node: Node) -> list[Node]:
        """The operands of a node of the body that its stage computes from their recipes."""
        return self._rematerialization.read_by(node)

    def mask(self, node: Node) -> MicrobatchInput:
        """Says which tokens a packed node runs on."""
        return MicrobatchInput(self.packed[node].mask, self.packed[node].layout, on_host=True)

    def share(self, node: Node) -> float:
        """The part of its tokens that a node runs on, in the batch that was traced."""
        packing = self.packed.get(node)
        return self.trace.needed.shares.get(packing.mask, 1.0) if packing else 1.0

    def layout(self, node: Node) -> BatchLayout:
        """How the micro-batches' values of a node of the body are joined."""
        layout = self.batching.layouts.get(node, REPLICATE)
        varies = self.obstacle is not None and value(node).dtype.is_floating_point
        return PARTIAL_MEAN if layout is REPLICATE and varies else layout

    @cached_property
    def joined(self) -> list[Node]:
        """The values of the body that the tail or the caller reads."""
        read = {*self.results, *(source for n in self.tail for source in n.all_input_nodes)}
        return [node for node in self.body if node in read]

    @cached_property
    def stateful(self) -> bool:
        """Whether running the body twice would show."""
        return any(map(has_effects, self.body))

    @cached_property
    def loss_tail(self) -> list[Node]:
        needed = ancestors([self.loss] if self.loss else [])
        return [node for node in self.tail if node in needed]

    @cached_property
    def loss_terms(self) -> list[Node]:
        read = {self.loss, *(source for n in self.loss_tail for source in n.all_input_nodes)}
        return [node for node in self.joined if node in read]

    @cached_property
    def linear(self) -> bool:
        """Whether the loss is linear in the body's totals, so that their gradients are known
        before the step, and a micro-batch can run backward without waiting for the others."""
        if any(isinstance(self.layout(node), BatchShard) for node in self.loss_terms):
            return False
        terms = set(self.loss_terms)
        for node in self.loss_tail:
            op, operands = info(node).op, info(node).operands
            if has_effects(node):
                return False
            if not terms.isdisjoint(node.all_input_nodes):
                if op and not _is_linear(op, [operand in terms for operand in operands]):
                    return False
                terms.add(node)
        return True

    @cached_property
    def units(self) -> list[list[Node]]:
        """The body, in runs that no cut may separate."""
        position = {node: index for index, node in enumerate(self.body)}
        reach = list(range(len(self.body)))  # the last position that must stay with each
        first_touch: dict[object, int] = {}
        for index, node in enumerate(self.body):
            about, sources = info(node), node.all_input_nodes
            tied = [position.get(about.group, index)]  # type: ignore[arg-type]
            tied += [position[s] for s in sources if s in position and _is_unsendable(s)]
            for source in sources:
                if source.op == "get_attr":
                    first_touch.setdefault(source.target, index)
            if about.stores:
                tied.append(first_touch.setdefault(about.stores, index))
            if isinstance(node.target, OpaqueTarget) and has_effects(node):
                tied.append(first_touch.setdefault(node.target.callee, index))
            reach[min(tied)] = max(reach[min(tied)], index)
            if self._costs_nothing(node):
                reach[index] = max(reach[index], min(index + 1, len(reach) - 1))
        units: list[list[Node]] = []
        end = -1
        for index, node in enumerate(self.body):
            if index > end:
                units.append([])
            units[-1].append(node)
            end = max(end, reach[index])
        if len(units) > 1 and all(map(self._costs_nothing, units[-1])):
            units[-2:] = [units[-2] + units[-1]]
        return units

    def _costs_nothing(self, node: Node) -> bool:
        """A view that is no smaller than its source is never worth sending in its place."""
        about, hints = info(node), self.trace.sizes.hints
        if about.base is None or not about.operands:
            return False
        return numel(value(node).shape, hints) >= numel(value(about.operands[0]).shape, hints)


def _has_python_effects(node: Node) -> bool:
    return (op := info(node).op) is not None and op.effects and not op.only_tensor_effects


def _is_unsendable(node: Node) -> bool:
    meta = info(node).value
    return meta is None or depends_on_data(meta.shape)


def _is_linear(op: CallSummary, variable: Sequence[bool]) -> bool:
    if op.steps is None:
        return False
    ids = {i for i, is_variable in zip(op.operand_ids, variable, strict=True) if is_variable}
    for step in op.steps:
        flags = [slot.id in ids for slot in step.inputs]
        if any(flags):
            scales = step.name == "mul" and sum(flags) == 1
            divides = step.name == "div" and flags[0] and sum(flags) == 1
            if not (scales or divides or step.name in _LINEAR):
                return False
            ids.update(slot.id for slot in step.outputs)
    return True
