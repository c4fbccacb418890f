"""Chooses variable names for sizes and values, that say where in the model they come from."""

from __future__ import annotations

import builtins
import itertools
import math
from collections.abc import Callable, Iterable

import sympy
from torch.fx import Node

from fxpipe.codegen.segments import Segment, SegmentInput, node_of
from fxpipe.codegen.syntax import to_name, tuple_of
from fxpipe.ir.graph import info, pick, writable, written
from fxpipe.ir.sizes import Dim, python_source, symbols_in
from fxpipe.ir.trace import Trace
from fxpipe.opaque.module import OpaqueModule

TOTAL_BATCH = "total_batch"  # the whole batch's size, in code that sees a micro-batch
# Generated code, live or exported, has its own uses for these.
_RESERVED = {
    *("self", "torch", "F", "math", "device", "device_of", "checkpoint", "ops", "seeded", "anchor"),
    *("Stage", "Weight", "assemble", "restore", "find", "expect", "check_shape", TOTAL_BATCH),
    *("args", "kwargs", "given", "bind", "optional", "expect_tensor"),
    *("Model", "Package", "load", "rebuild"),
    *dir(builtins),
}
# Better names for the results of some operations.
_PLAINER = {
    "v_and": "both",
    "v_or": "either",
    "sum": "total",
    "getitem": "part",
    "pow": "power",
    "scaled_dot_product_attention": "attention",
}


def fresh(base: str, is_taken: Callable[[str], bool]) -> str:
    """The first of `base`, `base_1`, `base_2`, ... that is free."""
    options = itertools.chain([base], (f"{base}_{n}" for n in itertools.count(1)))
    return next(name for name in options if name not in _RESERVED and not is_taken(name))


class VariableNames:
    """The names that all segments of one program share.

    `symbols` names the sizes. `shared` names the inputs, and the values that leave a segment.
    """

    def __init__(self, trace: Trace, segments: Iterable[Segment]) -> None:
        self._sizes = sizes = trace.sizes
        self._batch = trace.batching.symbol
        self.taken: set[str] = set()
        self.shared = {node: self._take(to_name(str(node.target))) for node in trace.placeholders}
        self.symbols: dict[sympy.Symbol, str] = {}
        for symbol in sizes.independent:
            index, axis = sizes.places(symbol)[0]
            name = f"{self.shared[trace.placeholders[index]]}_size{axis}"
            if symbol == trace.batching.symbol:
                name = "batch_size" if "batch" in self.taken else "batch"
            elif axis < 2 and "length" not in self.taken:
                name = "length"
            self.symbols[symbol] = self._take(name)
        self.symbols.update((symbol, self._take("number")) for symbol in sizes.numbers)
        self._returned = {nodes[0]: path for path, nodes in reversed(trace.returns) if nodes}
        for node in (node for segment in segments for node in segment.outputs):
            block = [part for part in info(node).module.split(".") if part.isdigit()][:1]
            self.shared[node] = self._take("_".join([self.base(node), *block]))

    def _take(self, base: str) -> str:
        name = fresh(base, self.taken.__contains__)
        self.taken.add(name)
        return name

    def base(self, node: Node) -> str:
        """The name of the module that returns a value, or else of the operation that makes it."""
        module = self._returned.get(node, "").rpartition(".")[2]
        if module and not module.isdigit():
            return to_name(module)
        if node.target in (pick, writable, written):
            source = node.all_input_nodes[0]
            return self.base(source) if source.op == "call_function" else to_name(source.name)
        if isinstance(node.target, OpaqueModule):
            name = info(node).module.rpartition(".")[2]
        else:
            stem, _, number = node.name.rpartition("_")  # fx numbers the nodes of one operation
            name = stem if number.isdigit() else node.name
        name = to_name(name)
        return _PLAINER.get(name, name.lower())

    def shape(self, dims: Iterable[Dim]) -> str:
        return tuple_of([self.size(dim) for dim in dims])

    def size(self, dim: Dim, total: bool = False) -> str:
        """A size as code. `total`: of the whole batch, where the code sees a micro-batch."""
        dim = self._sizes.resolve(dim)
        if isinstance(dim, sympy.Basic):
            dim = dim.xreplace({s: self._renamed(s, total) for s in dim.free_symbols})
        return python_source(dim)

    def names_in(self, dim: Dim, total: bool = False) -> list[str]:
        """The variables that `size(dim, total)` reads."""
        symbols = symbols_in([self._sizes.resolve(dim)])
        return [self._renamed(symbol, total).name for symbol in symbols]

    def _renamed(self, symbol: sympy.Symbol, total: bool) -> sympy.Symbol:
        name = TOTAL_BATCH if total and symbol == self._batch else self.symbols.get(symbol)
        if name is None:  # It depends on the data, and appears only in comments.
            return sympy.Symbol("?")
        return sympy.Symbol(name, **symbol.assumptions0)


class LocalVariables:
    """The variables of one generated function. Positions count the nodes of its segment.

    A value takes over the name of one that will not be read again, which also frees that memory.
    """

    def __init__(self, names: VariableNames) -> None:
        self.of: dict[SegmentInput, str] = {}  # the code that reads each value
        self._names = names
        self._last_read: dict[str, float] = {}  # by name

    def define_argument(self, source: SegmentInput) -> None:
        name = fresh(self._names.shared[node_of(source)], self._last_read.__contains__)
        self.assign(source, name, math.inf)

    def define(self, node: Node, base: str, now: int, last_read: int) -> str:
        """Chooses a name like `base` that is free at position `now`."""

        def is_taken(name: str) -> bool:
            return name in self._names.taken or self._last_read.get(name, -1) > now

        name = fresh(base, is_taken)
        self.of[node], self._last_read[name] = name, last_read
        return name

    def assign(self, source: SegmentInput, name: str, last_read: float) -> str:
        """Records that `name`, which may hold other values too, holds `source`."""
        self.of[source] = name
        self._last_read[name] = max(self._last_read.get(name, 0), last_read)
        return name

    def name_function(self, base: str, last_read: float = math.inf) -> str:
        """Chooses a name for a nested function, that no variable has had."""
        name = fresh(base, lambda name: name in self._names.taken or name in self._last_read)
        self._last_read[name] = last_read
        return name

    def enclosed(self) -> LocalVariables:
        """The variables of a nested function, which reads ours and must not shadow them."""
        inner = LocalVariables(self._names)
        inner.of.update(self.of)
        inner._last_read = dict.fromkeys(self._last_read, math.inf)
        return inner
