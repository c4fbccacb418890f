"""`Trace`: one call of a model as a graph, with all that is known about it. Passes rewrite it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Graph, Node

from fxpipe.ir.annotations import Batching, TokenPacking
from fxpipe.ir.graph import (
    ExecutionContext,
    OpaqueTarget,
    SourceLine,
    TracedWeights,
    info,
    pick,
    writable,
    written,
)
from fxpipe.ir.pytree import TreeSpec
from fxpipe.ir.sizes import Dim, SymbolicSize, TraceSizes


@dataclass(frozen=True)
class ValueGuard:
    """Python code read `node`, which needs only the inputs, and went on as it would for `value`.

    A `shortcut` is a read that the code leaves out when given a fake tensor. It only chooses how a
    result is computed, so each replica may decide it from its own rows.
    """

    node: Node
    value: Any
    shortcut: bool = False


@dataclass(eq=False, kw_only=True)
class Trace:
    """A model's graph for the whole batch, its inputs and results, and what it assumes.

    The graph has no `output` node, and keeps nodes that no result needs. `Program` selects those
    that have to run.
    """

    graph: Graph
    weights: TracedWeights
    captured: frozenset[str]  # the weights that are no parameters; a later call may bring others
    context: ExecutionContext  # that the model was called in

    inputs: TreeSpec
    placeholders: list[Node]  # the leaves of `inputs`
    output: TreeSpec
    results: list[Node | SymbolicSize]  # the leaves of `output`
    loss: Node | None
    loss_only: bool  # whether the caller reads the loss and not the output
    updates: dict[int, Node]  # the final value of each input that the model writes in place
    kept: list[Node]  # the tensors that the model stores in Python state
    returns: list[tuple[str, list[Node]]]  # the tensors of each module call, as it ended

    sizes: TraceSizes
    size_conditions: dict[Dim, SourceLine]  # that the model branched on
    guards: list[ValueGuard]

    batching: Batching  # from the batch-axis pass
    needed: TokenPacking  # from the token-skipping pass

    @property
    def outputs(self) -> list[Node]:
        """The tensors that the caller reads, or that the model keeps."""
        read = [self.loss] if self.loss_only else self.results
        leaves = *read, *self.updates.values(), *self.kept
        return [leaf for leaf in leaves if isinstance(leaf, Node)]

    @property
    def opaque(self) -> dict[str, OpaqueTarget]:
        """The modules that run as they are, by their paths."""
        targets = (node.target for node in self.graph.nodes)
        return {target.path: target for target in targets if isinstance(target, OpaqueTarget)}

    def substitute(self, replacements: Mapping[Node, Node]) -> None:
        """Updates the fields that name nodes, after a pass has replaced some in the graph."""

        def new(leaf: Any) -> Any:
            return replacements.get(leaf, leaf)

        self.results = list(map(new, self.results))
        self.loss = new(self.loss)
        self.updates = {index: new(node) for index, node in self.updates.items()}
        self.kept = list(map(new, self.kept))
        self.returns = [(path, list(map(new, nodes))) for path, nodes in self.returns]
        self.guards = [replace(guard, node=new(guard.node)) for guard in self.guards]

    def lint(self) -> None:
        """Raises `AssertionError` unless the invariants hold that every pass must keep."""
        self.graph.lint()
        if violations := list(self._violations()):
            raise AssertionError("The trace is inconsistent:\n" + "\n".join(violations))

    def _violations(self) -> Iterator[str]:
        earlier: set[Node] = set()
        for node in self.graph.nodes:
            yield from (f"{node} {text}" for text in self._node_violations(node, earlier))
            earlier.add(node)
        named = [*self.placeholders, *self.results, self.loss, *self.updates.values(), *self.kept]
        named += [guard.node for guard in self.guards]
        named += [node for _, nodes in self.returns for node in nodes]
        for leaf in named:
            if isinstance(leaf, Node) and leaf not in earlier:
                yield f"{leaf} is named by the trace, but is not in its graph"
        if self.batching.sizes is not self.sizes:
            yield "the batching has other sizes than the trace"

    def _node_violations(self, node: Node, earlier: set[Node]) -> Iterator[str]:
        if "info" not in node.meta:
            yield "has no NodeInfo"
            return
        about, sources = info(node), node.all_input_nodes
        if node.op == "get_attr" and self.weights.whole(str(node.target)) not in self.weights:
            yield "reads an unknown weight"
        if self.batching.symbol is not None and about.value and node not in self.batching.layouts:
            yield "has no layout"
        if node.op != "call_function":
            return
        if about.op is None and node.target not in (pick, writable, written):
            yield "has no CallSummary"
        if about.op and set(about.operands) != set(sources):
            yield "has other operands than its arguments"
        if about.base is not None and about.base not in earlier:
            yield "is a view of no earlier node"
        if about.group is not node and about.group not in earlier:
            yield "belongs to the group of no earlier node"
        # A hoisted update of a weight reads that weight.
        computed = (source for source in sources if source.op != "get_attr")
        if about.parameter_free and not all(info(source).parameter_free for source in computed):
            yield "is parameter-free, but reads a value that is not"


@dataclass(eq=False)
class Untraced:
    """Takes the place of a trace for a model whose own `forward` has to run at every call."""

    reason: str
    error: Exception | None = None  # what went wrong, if it may be the user's own mistake
