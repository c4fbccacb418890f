"""Adds nodes to a graph, each with its `NodeInfo`.

`GraphBuilder` is for passes. The functions below it are the steps that it shares with the tracer.
"""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from fxpipe._torch import compat
from fxpipe.ir.fake_tensors import FakeTensorRunner, call_signature
from fxpipe.ir.graph import (
    ROOT,
    CallSummary,
    ExecutionContext,
    NodeInfo,
    SealedPath,
    SourceLine,
    TensorMeta,
    base_of,
    entering,
    info,
    leaves_of,
    map_leaves,
    pick,
    value,
)
from fxpipe.ir.pytree import Leaf, leaf_paths, unflatten
from fxpipe.ir.sizes import Dim, SymbolicSize, depends_on_data
from fxpipe.ir.trace import Trace


class CallOrigin(NamedTuple):
    """The module and line that a call is attributed to, and the modes that it runs under."""

    module: str
    line: SourceLine | None
    context: ExecutionContext

    @classmethod
    def of(cls, node: Node) -> CallOrigin:
        about = info(node)
        return cls(about.module, about.line, about.context)


class _UnknownSize(Exception):
    """A size depends on data, as that of `x[mask]` does, so a stage has no variable for it."""


class GraphBuilder:
    """Replaces nodes of a trace by other calls, whose shapes it finds on fake tensors.

        def emit() -> Node:
            return builder.call(F.silu, x, inplace=False)

        with GraphBuilder(trace, context.fakes) as builder:
            builder.replace(product, emit)

    The trace's results and size guards are brought up to date when the block ends. New nodes get no
    layout, so a pass that uses a builder runs before the batch axis is found.
    """

    def __init__(self, trace: Trace, fakes: FakeTensorRunner) -> None:
        self._trace = trace
        self._fakes = fakes
        self._origin = CallOrigin(ROOT, None, trace.context)
        self._added: list[Node] = []  # for the replacement under way
        self._replaced: dict[Node, Node] = {}
        self._guard_count = fakes.symbols.guard_count
        self._views: dict[Node | None, list[Node]] = defaultdict(list)  # by their base
        for node in trace.graph.nodes:
            self._views[info(node).base].append(node)

    def __enter__(self) -> GraphBuilder:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is not None:
            return
        trace, symbols = self._trace, self._fakes.symbols
        if self._replaced:
            trace.substitute(self._replaced)
        if symbols.guard_count != self._guard_count:
            trace.sizes = trace.batching.sizes = symbols.finish()

    def replace(self, node: Node, emit: Callable[[], Node]) -> bool:
        """Puts the calls that `emit` makes in place of `node`, and says whether that worked.

        They get the node's module, line and modes. The graph stays as it was if their result
        differs from the node's in shape, strides or dtype, or if they need a size that depends on
        data.
        """
        graph = self._trace.graph
        self._added = []
        try:
            with graph.inserting_before(node), self.attributed_to(CallOrigin.of(node)):
                new = emit()
            fits = self._is_same(value(new), value(node))
        except (
            _UnknownSize,
            compat.DataDependentOutputException,
            compat.GuardOnDataDependentSymNode,
        ):
            fits = False
        if not fits:
            for added in reversed(self._added):
                graph.erase_node(added)
            return False
        for user in list(node.users):
            redirect(user, node, new)
        for view in self._views.pop(node, ()):
            info(view).base = new
        info(new).read_late |= info(node).read_late
        graph.erase_node(node)
        self._replaced[node] = new
        return True

    @contextmanager
    def attributed_to(self, origin: CallOrigin) -> Iterator[None]:
        """Gives another module, line or modes to the calls that are added inside the block."""
        outer, self._origin = self._origin, origin
        try:
            yield
        finally:
            self._origin = outer

    def call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Adds a call that neither writes in place nor draws random numbers.

        Takes nodes for tensors, `size(dim)` for sizes and `LateBound.DEVICE` for the device.
        Returns what `func` returns, with nodes for tensors.
        """
        context = self._origin.context
        arguments = map_leaves(lambda leaf: leaf, (args, kwargs))  # without fx's immutable types
        operands = tuple(dict.fromkeys(leaves_of(arguments, Node)))
        metas = tuple(map(value, operands))
        key = func, call_signature(arguments, operands, metas, context)
        if (op := self._fakes.known.get(key)) is None:
            with entering(context, self._fakes.device):
                op, _ = self._fakes.observe(func, arguments, operands, metas)
            self._fakes.known[key] = op
        assert not (op.writes or op.random), f"a pass cannot add {func}"
        if op.returns and len(op.outputs) == 1:  # as `.float()` on a float tensor
            return operands[op.returns[0]]
        node, outputs = add_call(self._trace.graph, func, arguments, operands, op, self._origin)
        self._added += dict.fromkeys([node, *outputs])
        for output, operand in op.aliases.items():
            base = info(outputs[output]).base = base_of(operands[operand])
            self._views[base].append(outputs[output])
        return unflatten(op.result, outputs)

    def size(self, dim: Dim) -> int | SymbolicSize:
        """A size as an argument of `call`."""
        dim = self._fakes.symbols.resolve(dim)
        if depends_on_data([dim]):
            raise _UnknownSize
        return dim if isinstance(dim, int) else SymbolicSize(dim)

    def weight_rows(self, weight: Node, start: int, stop: int) -> Node:
        """Adds some rows of a weight as a weight of their own, which a stage can hold alone."""
        name = f"{weight.target}[{start}:{stop}]"
        self._trace.weights.parts[name] = str(weight.target), slice(start, stop)
        meta = dataclasses.replace(value(weight), shape=(stop - start, *value(weight).shape[1:]))
        about = dataclasses.replace(info(weight), value=meta)
        node = add_source(self._trace.graph, "get_attr", name, about)
        self._added.append(node)
        return node

    def _is_same(self, first: TensorMeta, second: TensorMeta) -> bool:
        """Whether two tensors are alike, given all that is known of their sizes by now."""
        if (first.dtype, first.requires_grad) != (second.dtype, second.requires_grad):
            return False
        dims, others = first.shape + first.stride, second.shape + second.stride
        return len(dims) == len(others) and all(map(self._fakes.symbols.are_equal, dims, others))


def add_source(graph: Graph, kind: str, name: str, about: NodeInfo) -> Node:
    """Adds an input (`kind` is "placeholder") or a weight ("get_attr")."""
    node = graph.create_node(kind, name, name=_identifier(name))
    node.meta["info"] = about
    return node


def add_node(
    graph: Graph, func: Any, arguments: Any, meta: TensorMeta | None, origin: CallOrigin
) -> Node:
    """Adds one `call_function` node with no `CallSummary`. `arguments` is (args, kwargs)."""
    args, kwargs = arguments
    node = graph.create_node("call_function", func, args, kwargs, name=_node_name(func))
    node.meta["info"] = NodeInfo(
        module=origin.module,
        context=origin.context,
        value=meta,
        line=origin.line,
        parameter_free=all(info(source).parameter_free for source in node.all_input_nodes),
        group=node,
    )
    return node


def add_call(
    graph: Graph,
    func: Any,
    arguments: Any,
    operands: Sequence[Node],
    op: CallSummary,
    origin: CallOrigin,
) -> tuple[Node, list[Node]]:
    """Adds a call, and a `pick` for each tensor unless it returns just one.

    Returns the call's node and the nodes of its tensors.
    """
    is_single = isinstance(op.result, Leaf)
    node = add_node(graph, func, arguments, op.outputs[0] if is_single else None, origin)
    about = info(node)
    about.op = op
    about.operands = tuple(operands)
    about.parameter_free &= not op.effects
    if is_single:
        return node, [node]
    picks = []
    for path, meta in zip(leaf_paths(op.result), op.outputs, strict=True):
        picks.append(add_node(graph, pick, ((node, SealedPath(path)), {}), meta, origin))
        info(picks[-1]).group = node
    return node, picks


def redirect(user: Node, old: Node, new: Node) -> None:
    """Makes `user` read `new` where it read `old`."""
    user.replace_input_with(old, new)
    info(user).operands = tuple(new if node is old else node for node in info(user).operands)


def _node_name(func: Any) -> str:
    name = getattr(func, "__name__", "call")
    is_property = name == "__get__"
    return _identifier(func.__self__.__name__ if is_property else name)


def _identifier(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII).strip("_") or "value"
