"""Builds the graph: follows each tensor of the running model, through views and writes in place."""

from __future__ import annotations

import gc
import itertools
import re
import weakref
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from fxpipe._torch import compat
from fxpipe._torch.remote_parameters import is_plain
from fxpipe.ir.fake_tensors import meta_of
from fxpipe.ir.graph import (
    CallSummary,
    ExecutionContext,
    NodeInfo,
    SealedPath,
    SourceLine,
    TensorMeta,
    TracedWeights,
    Untraceable,
    info,
    map_leaves,
    pick,
    reachable,
    value,
    where,
    writable,
    written,
)
from fxpipe.ir.pytree import Leaf, leaf_paths
from fxpipe.opaque.periodic_weights import storage_of


class Proxy(compat.FakeTensor):
    """What the model's code holds in place of a tensor.

    It has an identity and nothing more: the recorder answers every question about it. Libraries
    take it for a fake tensor, and so do not read its values, unless `shortcuts` lets them.
    """

    # A fake tensor answers these by itself, out of the recorder's sight.
    device, layout, is_mkldnn = Tensor.device, Tensor.layout, Tensor.is_mkldnn  # type: ignore[assignment]
    tolist, to_dense = Tensor.tolist, Tensor.to_dense  # type: ignore[assignment]

    tape_index = -1  # counts the handles that the model has been given

    @staticmethod
    def of(meta: TensorMeta) -> Proxy:
        shape = tuple(1 if dim == 1 else 2 for dim in meta.shape)  # argument parsing looks at this
        return compat.make_subclass(Proxy, meta_tensor(shape, meta.dtype))

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise Untraceable("calls compiled code")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def become(self, tensor: Tensor) -> None:
        """Turns into an ordinary tensor, for whatever holds it."""
        compat.swap_contents(self, tensor.view_as(tensor) if tensor.grad_fn else tensor.detach())
        vars(self).pop("tape_index", None)
        self.__class__ = Tensor  # type: ignore[assignment]


@lru_cache(maxsize=4096)
def meta_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


@dataclass(eq=False)
class TrackedTensor:
    """One tensor of the running model."""

    node: Node  # the latest that gives its value
    weight: str | None = None  # the parameter, buffer or constant that it is
    root: TrackedTensor | None = None  # the tensor that it is a view of
    origin: tuple[RecordedCall, int] | None = None  # how to take that view again
    version: int = 0  # writes to its memory that `node` reflects
    kin: list[TrackedTensor] = field(
        default_factory=list
    )  # may share its memory, through an opaque call
    uncertain: bool = False  # one of those has been written

    @property
    def owner(self) -> TrackedTensor:
        return self.root or self


@dataclass(frozen=True)
class RecordedCall:
    func: Any
    arguments: Any  # (args, kwargs), with a Tracked for each tensor
    operands: tuple[TrackedTensor, ...]
    op: CallSummary
    context: ExecutionContext
    module: str
    line: SourceLine | None


class ProxyTracker:
    def __init__(self, weights: Mapping[str, Tensor], ambient: ExecutionContext) -> None:
        self.graph = Graph()
        self.weights = TracedWeights()
        self.calls: list[Node] = []
        self.mutated_tensors: dict[Hashable, str] = {}  # names and storages, by which opaque module
        self._names = {id(tensor): name for name, tensor in weights.items()}
        self._ambient = ambient
        self._tracked: dict[int, tuple[Tensor, TrackedTensor]] = {}
        self._serials = itertools.count()

    def input(self, name: str, meta: TensorMeta) -> Proxy:
        node = self.graph.create_node("placeholder", name, name=_identifier(name))
        node.meta["info"] = NodeInfo("", self._ambient, meta, parameter_free=True)
        return self.handle(TrackedTensor(node))

    def handle(self, tracked: TrackedTensor) -> Proxy:
        handle = Proxy.of(value(tracked.node))
        self.rebind(handle, tracked)
        return handle

    def rebind(self, tensor: Tensor, tracked: TrackedTensor) -> None:
        self._tracked[id(tensor)] = tensor, tracked

    def release(self, stored: Container[int] | None) -> list[tuple[Proxy, TrackedTensor]]:
        """Forgets every handle. Returns those that something else still holds, such as a cache.

        Given the indices of those that are known to be `stored`, reference cycles do not count.
        """
        held = [(weakref.ref(t), x) for t, x in self._tracked.values() if isinstance(t, Proxy)]
        self._tracked.clear()
        alive = [getattr(ref(), "tape_index", -1) for ref, _ in held if ref() is not None]
        if stored is not None and any(index not in stored for index in alive):
            gc.collect()
        return [(handle, tracked) for ref, tracked in held if (handle := ref()) is not None]

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tracked or id(tensor) in self._names

    def track(self, tensor: Tensor) -> TrackedTensor:
        """A real tensor that the model comes upon joins the graph as a weight."""
        if id(tensor) not in self._tracked:
            if not is_plain(tensor) or tensor.layout != torch.strided:
                kind = type(tensor).__name__ if tensor.layout == torch.strided else tensor.layout
                raise Untraceable(f"uses a tensor of kind {kind}")
            name = self._names.get(id(tensor), f"_constant{len(self.weights)}")
            self.weights[name] = tensor
            node = self.graph.create_node("get_attr", name, name=_identifier(name))
            free = not isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            node.meta["info"] = NodeInfo("", self._ambient, meta_of(tensor), parameter_free=free)
            self.rebind(tensor, TrackedTensor(node, weight=name))
        return self._tracked[id(tensor)][1]

    def part(self, weight: Node, start: int, stop: int) -> Proxy:
        """Some rows of a weight, which a stage can hold without the rest."""
        name = f"{weight.target}[{start}:{stop}]"
        self.weights.parts[name] = str(weight.target), slice(start, stop)
        node = self.graph.create_node("get_attr", name, name=_identifier(name))
        meta = replace(value(weight), shape=(stop - start, *value(weight).shape[1:]))
        node.meta["info"] = replace(info(weight), value=meta)
        return self.handle(TrackedTensor(node))

    def node(self, tracked: TrackedTensor) -> Node:
        """A view is taken afresh after any write to its memory."""
        if tracked.owner.uncertain:
            raise Untraceable("writes in place to what an opaque call may have passed through")
        if tracked.origin and tracked.version != tracked.owner.version:
            call, index = tracked.origin
            node = self._emit(call)[index]
            base = info(node).base = tracked.owner.node
            if value(base).requires_grad and call.context.grad and not _detaches(call):
                info(node).value = replace(value(node), requires_grad=True)
            tracked.node, tracked.version = node, tracked.owner.version
        return tracked.node

    def record(self, call: RecordedCall) -> list[TrackedTensor]:
        """Adds a call to the graph, and returns its tensors."""
        if self.mutated_tensors:
            self._check_unaltered(call)
        op = call.op
        nodes = self._write(call) if op.writes else self._emit(call)
        results = []
        for index, node in enumerate(nodes):
            if op.returns.get(index) in op.writes:
                results.append(call.operands[op.returns[index]])
            elif index in op.aliases and not op.writes:
                root = call.operands[op.aliases[index]].owner
                info(node).base = root.node
                results.append(TrackedTensor(node, None, root, (call, index), root.version))
            else:
                results.append(TrackedTensor(node))
        for output, operand in op.shares:
            results[output].kin.append(source := call.operands[operand].owner)
            source.kin.append(results[output])
        return results

    def check_no_aliases(self) -> None:
        """The graph has no edge from a write to another tensor that has the same memory."""
        loose = {
            n: storage_of(t) for n, t in self.weights.items() if not isinstance(t, nn.Parameter)
        }
        owners = Counter(loose.values())
        for node in self.calls:
            if (name := info(node).stores) in loose and owners[loose[name]] > 1:
                place = where(info(node).module, info(node).line)
                raise Untraceable("writes to memory that two tensors share", place=place)

    def _check_unaltered(self, call: RecordedCall) -> None:
        """The graph has no edge from an opaque call to a weight that it changes by itself."""
        for name in filter(None, (operand.owner.weight for operand in call.operands)):
            keys = name, storage_of(self.weights[name])
            if any(self.mutated_tensors.get(key, call.module) != call.module for key in keys):
                raise Untraceable("reads a tensor that an untraced module has changed")

    def _write(self, call: RecordedCall) -> list[Node]:
        roots = list(dict.fromkeys(call.operands[index].owner for index in call.op.writes))
        neutral = replace(call, context=call.context._replace(grad=self._ambient.grad))
        start = len(self.calls)
        for root in roots:
            root.node = self._add(writable, (root.node,), {}, neutral, value(root.node))
            info(root.node).stores = root.weight
            root.version += 1
        nodes = self._emit(call)
        write = info(nodes[0]).group if nodes else self.calls[-1]
        gains_history = call.context.grad and any(
            value(operand.node).requires_grad for operand in call.operands
        )
        for root in roots:
            meta = value(root.node)
            if gains_history and (meta.dtype.is_floating_point or meta.dtype.is_complex):
                meta = replace(meta, requires_grad=True)
            root.node = self._add(written, (root.node, write), {}, neutral, meta)
            info(root.node).stores = root.weight
            root.version += 1
        for relative in reachable(roots, lambda tracked: tracked.kin) - {*roots}:
            relative.uncertain = True
        added = self.calls[start:]
        free = all(info(node).parameter_free and not info(node).stores for node in added)
        for node in added:
            info(node).group, info(node).parameter_free = added[0], free
        return nodes

    def _emit(self, call: RecordedCall) -> list[Node]:
        op = call.op
        args, kwargs = map_leaves(
            lambda leaf: self.node(leaf) if isinstance(leaf, TrackedTensor) else leaf,
            call.arguments,
        )
        single = isinstance(op.result, Leaf)
        node = self._add(call.func, args, kwargs, call, op.outputs[0] if single else None)
        about = info(node)
        about.op, about.operands = op, tuple(operand.node for operand in call.operands)
        about.parameter_free &= not op.effects
        about.serial = next(self._serials) if op.random else 0
        if single:
            return [node]
        outputs = zip(leaf_paths(op.result), op.outputs, strict=True)
        picks = [
            self._add(pick, (node, SealedPath(path)), {}, call, meta) for path, meta in outputs
        ]
        for picked in picks:
            info(picked).group = node
        return picks

    def _add(
        self, func: Any, args: Any, kwargs: Any, call: RecordedCall, meta: TensorMeta | None
    ) -> Node:
        node = self.graph.create_node("call_function", func, args, kwargs, name=_name(func))
        self.calls.append(node)
        free = _all_free(node.all_input_nodes)
        node.meta["info"] = NodeInfo(
            call.module, call.context, meta, line=call.line, parameter_free=free, group=node
        )
        return node


def _all_free(nodes: Iterable[Node]) -> bool:
    return all(info(node).parameter_free for node in nodes)


def _detaches(call: RecordedCall) -> bool:
    if call.func in (Tensor.detach, torch.detach, Tensor.data.__get__):  # type: ignore[attr-defined]
        return True
    return not value(call.operands[0].node).requires_grad


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "call")
    return _identifier(func.__self__.__name__ if name == "__get__" else name)


def _identifier(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII).strip("_") or "value"
