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
    AtenCall,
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
    "add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat", "select", "slice", "expand",
    "view", "squeeze", "unsqueeze", "to_copy", "clone", "copy", "detach", "alias", "unbind",
}  # fmt: skip


class Program:
    """The nodes of a trace that some results need, as `prologue`, `body` and `tail`.

    It leaves the trace as it is, so one trace can have a program for each set of results. With
    `per_microbatch`, wherever the model mixes rows it mixes those of one micro-batch.
    """

    def __init__(
        self,
        trace: Trace,
        results: Iterable[Node],
        loss: Node | None = None,
        per_microbatch: bool = False,
    ) -> None:
        self.trace = trace
        self.batching = trace.batching
        self.loss = loss
        self.per_microbatch = per_microbatch
        wanted = [*results, loss, *trace.updates.values(), *trace.kept]
        self.results = [node for node in dict.fromkeys(wanted) if node is not None]

        live = _live_nodes(trace, self.results)
        calls = [node for node in trace.graph.nodes if node in live and node.op == "call_function"]
        parameter_free = [node for node in calls if info(node).parameter_free]
        others = [node for node in calls if not info(node).parameter_free]
        tail = self._find_tail(others)
        self.body = [node for node in others if node not in tail]
        self.tail = [node for node in others if node in tail]

        # Tokens are skipped only for the results that the pass was run for.
        packed = trace.needed.packed if set(self.results) == trace.needed.results else {}
        self.packed = {node: packed[node] for node in self.body if node in packed}
        used_masks = ancestors(packing.mask for packing in self.packed.values())
        token_masks = [node for node in trace.needed.masks if node in used_masks]
        self._rematerialization = Rematerialization(trace.graph, self.batching)
        self.recipes = self._find_recipes()
        self.prologue = self._find_prologue(parameter_free + token_masks)

        # Python state and the outside world have to see one call for each step.
        once = next(filter(_has_python_effects, self.body), None)
        has_batch = self.batching.symbol is not None
        self.divisible = has_batch and once is None  # whether micro-batches can run at all
        self.obstacle = self.batching.obstacle(live)  # why they would change the answer
        if once and has_batch:
            self.obstacle = f"{where(info(once).module, info(once).line)} has side effects"

    def for_microbatches(self) -> Program:
        """The program to run if the user asks for several micro-batches."""
        if self.per_microbatch or not (self.obstacle and self.divisible):
            return self
        return Program(self.trace, self.results, self.loss, per_microbatch=True)

    def _find_recipes(self) -> dict[Node, Recipe]:
        """A recipe for each rematerialized value that the body reads."""
        read = dict.fromkeys(operand for node in self.body for operand in self.rematerialized(node))
        return {node: self._rematerialization.recipe(node) for node in read}

    def _find_prologue(self, candidates: list[Node]) -> list[Node]:
        """The parameter-free calls, less the large ones that nothing needs for the whole batch."""
        whole = [node for node in candidates if node not in self._rematerialization.nodes]
        whole += [node for recipe in self.recipes.values() for node in recipe.inputs]
        whole += [operand for node in self.tail for operand in node.all_input_nodes]
        sources = (self.source(node, n) for node in self.body for n in node.all_input_nodes)
        whole += [source.node for source in sources if isinstance(source, MicrobatchInput)]
        needed = ancestors(node for node in (*whole, *self.results) if info(node).parameter_free)
        return [node for node in candidates if node in needed]

    def _find_tail(self, nodes: list[Node]) -> set[Node]:
        """Of the `nodes` that need parameters, those that run once, on the joined results."""
        batching, live = self.batching, set(nodes)
        if batching.symbol is None:
            return set()
        in_stages = {info(node).group for node in ancestors(self._mixing_in_stages(nodes))}
        joins = (n for n in nodes if batching.is_cross_batch(n) and info(n).group not in in_stages)
        groups = {info(node).group for node in descendants(joins) & live}
        # A penalty on the weights, which only the tail reads, is computed there, once.
        members = {g: list(ns) for g, ns in itertools.groupby(nodes, lambda n: info(n).group)}
        for group, parts in reversed(members.items()):
            readers = {info(u).group for n in parts for u in n.users if u in live} - {group}
            is_penalty = readers and readers <= groups and batching.weights.issuperset(parts)
            if is_penalty and group not in in_stages:
                groups.add(group)
        return {node for node in nodes if info(node).group in groups}

    def _mixing_in_stages(self, nodes: list[Node]) -> list[Node]:
        """The nodes that need the whole batch and yet stay in the body.

        There each micro-batch stands for the batch, in its module's updates of state too.
        """
        batching, live = self.batching, set(nodes)
        found = [node for node in batching.cross_batch_nodes if node in live]
        if self.per_microbatch:
            after = descendants(filter(batching.is_cross_batch, nodes))
            inside = (node for node in nodes if node in after and info(node).module != LOSS)
            found += [node for node in inside if not self._weighs_totals(node)]
        modules = {info(node).module for node in found}
        found += [node for node in nodes if info(node).stores and info(node).module in modules]
        # A stage's write to a weight is followed there by the later ones, which continue from it.
        stored = {info(node).stores for node in ancestors(found) if node in live} - {None}
        return found + [node for node in nodes if info(node).stores in stored]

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
        """The mask of the tokens that a packed node runs on."""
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
        """The part of the tail that the loss needs."""
        needed = ancestors([self.loss] if self.loss else [])
        return [node for node in self.tail if node in needed]

    @cached_property
    def loss_terms(self) -> list[Node]:
        """The values of the body that the loss is computed from."""
        read = {self.loss, *(source for n in self.loss_tail for source in n.all_input_nodes)}
        return [node for node in self.joined if node in read]

    @cached_property
    def linear(self) -> bool:
        """Whether the loss is linear in the body's totals.

        Their gradients are then known before the step, and a micro-batch can run backward without
        waiting for the others.
        """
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
            if self._is_full_view(node):
                reach[index] = max(reach[index], min(index + 1, len(reach) - 1))
        units: list[list[Node]] = []
        end = -1
        for index, node in enumerate(self.body):
            if index > end:
                units.append([])
            units[-1].append(node)
            end = max(end, reach[index])
        if len(units) > 1 and all(map(self._is_full_view, units[-1])):
            units[-2:] = [units[-2] + units[-1]]
        return units

    def _is_full_view(self, node: Node) -> bool:
        """Whether a node is a view no smaller than its source, and so never worth sending."""
        about, hints = info(node), self.trace.sizes.hints
        if about.base is None or not about.operands:
            return False
        return numel(value(node).shape, hints) >= numel(value(about.operands[0]).shape, hints)


def _live_nodes(trace: Trace, results: list[Node]) -> set[Node]:
    """The nodes that the results need, and those with side effects."""
    nodes = trace.graph.nodes
    live = ancestors([*results, *filter(has_effects, nodes)])
    # Every result of an opaque call is checked, and a write is finished once it is begun.
    starts = (n for n in live if isinstance(n.target, OpaqueTarget) or n.target is writable)
    groups = {info(node).group for node in starts}
    return live | {node for node in nodes if info(node).group in groups}


def _has_python_effects(node: Node) -> bool:
    return (op := info(node).op) is not None and op.effects and not op.only_tensor_effects


def _is_unsendable(node: Node) -> bool:
    meta = info(node).value
    return meta is None or depends_on_data(meta.shape)


def _is_linear(op: CallSummary, variable: Sequence[bool]) -> bool:
    """Whether a call is affine in the operands that are marked as `variable`."""
    if op.steps is None:
        return False
    ids = {i for i, is_variable in zip(op.operand_ids, variable, strict=True) if is_variable}
    for step in op.steps:
        flags = [tensor.id in ids for tensor in step.inputs]
        if any(flags):
            if not is_affine(step, flags):
                return False
            ids.update(tensor.id for tensor in step.outputs)
    return True


def is_affine(call: AtenCall, variable: Sequence[bool]) -> bool:
    """Whether an ATen call is affine in the inputs that are marked as `variable`."""
    scales = call.name == "mul" and sum(variable) == 1
    divides = call.name == "div" and variable[0] and sum(variable) == 1
    return scales or divides or call.name in _LINEAR
