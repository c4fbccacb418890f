"""Chooses names for sizes and values that say where in the model they come from."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Container, Iterable

import sympy
from torch.fx import Node

from fxpipe.codegen.segments import Segment
from fxpipe.codegen.syntax import to_name, tuple_of
from fxpipe.ir.graph import info, pick, writable, written
from fxpipe.ir.sizes import Dim, python_source
from fxpipe.ir.trace import Trace

RESERVED = {
    *("self", "torch", "F", "math", "device", "device_of", "checkpoint", "layers", "seeded"),
    *("compilable", "anchor"),
    *("Stage", "Weight", "assemble", "restore", "find", "expect", "check_shape", "total_batch"),
    *("args", "kwargs", "given", "bind", "optional", "expect_tensor"),
    *("Model", "Package", "load", "rebuild"),
    *dir(builtins),
}
_PLAINER = {
    "v_and": "both",
    "v_or": "either",
    "sum": "total",
    "getitem": "part",
    "pow": "power",
    "scaled_dot_product_attention": "attention",
}


def fresh(base: str, taken: Container[str]) -> str:
    options = itertools.chain([base], (f"{base}_{n}" for n in itertools.count(1)))
    return next(name for name in options if name not in taken and name not in RESERVED)


class VariableNames:
    """The names that all segments of one program share."""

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
        self.taken.add(name := fresh(base, self.taken))
        return name

    def base(self, node: Node) -> str:
        """The name of the module that returns a value, or else of the operation that makes it."""
        module = self._returned.get(node, "").rpartition(".")[2]
        if module and not module.isdigit():
            return to_name(module)
        if node.target in (pick, writable, written):
            source = node.all_input_nodes[0]
            return self.base(source) if source.op == "call_function" else to_name(source.name)
        name = (
            node.name.rstrip("0123456789") if node.name.rpartition("_")[2].isdigit() else node.name
        )
        name = to_name(info(node).module.rpartition(".")[2] if name.startswith("opaque") else name)
        return _PLAINER.get(name, name.lower())

    def shape(self, dims: Iterable[Dim]) -> str:
        return tuple_of([self.size(dim) for dim in dims])

    def size(self, dim: Dim, total: bool = False) -> str:
        """`total`: the whole batch's size, where the code otherwise sees a micro-batch's."""
        names = dict(self.symbols)
        if total:
            names[self._batch] = "total_batch"
        dim = self._sizes.resolve(dim)
        if isinstance(dim, sympy.Basic):
            renamed = {s: sympy.Symbol(name, **s.assumptions0) for s, name in names.items()}
            dim = dim.xreplace({s: renamed.get(s, sympy.Symbol("?")) for s in dim.free_symbols})
        return python_source(dim)
