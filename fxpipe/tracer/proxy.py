"""The proxies that a model's code holds while it is traced, and the nodes that they stand for."""

from __future__ import annotations

import gc
import itertools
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
from fxpipe.ir.builder import CallOrigin, add_call, add_node, add_source
from fxpipe.ir.fake_tensors import meta_of
from fxpipe.ir.graph import (
    ROOT,
    CallSummary,
    ExecutionContext,
    NodeInfo,
    TensorMeta,
    TracedWeights,
    Untraceable,
    info,
    map_leaves,
    reachable,
    value,
    where,
    writable,
    written,
)


class Proxy(compat.FakeTensor):
    """What the model's code holds in place of a tensor.

    It has an identity and nothing more: the recorder answers every question about it. Libraries
    take it for a fake tensor, and so do not read its values, unless `shortcuts` lets them.
    """

    # A fake tensor answers these by itself, out of the recorder's sight.
    device = Tensor.device  # type: ignore[assignment]
    layout = Tensor.layout
    is_mkldnn = Tensor.is_mkldnn  # type: ignore[assignment]
    tolist = Tensor.tolist
    to_dense = Tensor.to_dense  # type: ignore[assignment]

    tape_index = -1  # counts the proxies that the model has been given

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
    origin: tuple[RecordedCall, int] | None = None  # the call and output that take that view again
    version: int = 0  # writes to its memory that `node` reflects
    may_alias: list[TrackedTensor] = field(default_factory=list)  # through an opaque call
    maybe_overwritten: bool = False  # one of those has been written

    @property
    def owner(self) -> TrackedTensor:
        return self.root or self


@dataclass(frozen=True)
class RecordedCall:
    """A call of the model's, ready to be added to the graph."""

    func: Any
    arguments: Any  # (args, kwargs), with a TrackedTensor for each tensor
    operands: tuple[TrackedTensor, ...]
    op: CallSummary
    origin: CallOrigin


class ProxyTracker:
    """Builds the graph, following each tensor of the model through views and writes in place."""

    def __init__(self, weights: Mapping[str, Tensor], ambient: ExecutionContext) -> None:
        self.graph = Graph()
        self.weights = TracedWeights()
        self.calls: list[Node] = []
        self._names = {id(tensor): name for name, tensor in weights.items()}
        self._ambient = ambient  # the modes that the model was called in
        self._tracked: dict[int, tuple[Tensor, TrackedTensor]] = {}
        self._mutated_by: dict[Hashable, str] = {}  # weight name or storage -> opaque module
        self._random_serials = itertools.count()

    def add_input(self, name: str, meta: TensorMeta) -> Proxy:
        about = NodeInfo(module=ROOT, context=self._ambient, value=meta, parameter_free=True)
        return self.new_proxy(TrackedTensor(add_source(self.graph, "placeholder", name, about)))

    def new_proxy(self, tracked: TrackedTensor) -> Proxy:
        proxy = Proxy.of(value(tracked.node))
        self.rebind(proxy, tracked)
        return proxy

    def rebind(self, tensor: Tensor, tracked: TrackedTensor) -> None:
        self._tracked[id(tensor)] = tensor, tracked

    def release(self, stored: Container[int] | None) -> list[tuple[Proxy, TrackedTensor]]:
        """Forgets every proxy. Returns those that something else still holds, such as a cache.

        Garbage that the run has made does not count. Given the indices of the proxies that are
        known to be `stored`, older garbage does not either, though collecting it is slow.
        """
        held = [(weakref.ref(t), x) for t, x in self._tracked.values() if isinstance(t, Proxy)]
        self._tracked.clear()
        gc.collect(0)
        alive = [getattr(ref(), "tape_index", -1) for ref, _ in held if ref() is not None]
        if stored is not None and any(index not in stored for index in alive):
            gc.collect()
        return [(proxy, tracked) for ref, tracked in held if (proxy := ref()) is not None]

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
            about = NodeInfo(
                module=ROOT,
                context=self._ambient,
                value=meta_of(tensor),
                parameter_free=not isinstance(tensor, nn.Parameter) and not tensor.requires_grad,
            )
            node = add_source(self.graph, "get_attr", name, about)
            self.rebind(tensor, TrackedTensor(node, weight=name))
        return self._tracked[id(tensor)][1]

    def node(self, tracked: TrackedTensor) -> Node:
        """The node of a tensor's present value. A view is taken again after each write."""
        if tracked.owner.maybe_overwritten:
            raise Untraceable("writes in place to what an opaque call may have passed through")
        if tracked.origin and tracked.version != tracked.owner.version:
            call, index = tracked.origin
            _, outputs = self._add_call(call)
            node = outputs[index]
            base = info(node).base = tracked.owner.node
            if value(base).requires_grad and call.origin.context.grad and not _detaches(call):
                info(node).value = replace(value(node), requires_grad=True)
            tracked.node = node
            tracked.version = tracked.owner.version
        return tracked.node

    def record(self, call: RecordedCall) -> list[TrackedTensor]:
        """Adds a call to the graph, and returns its tensors."""
        if self._mutated_by:
            self._check_not_mutated(call)
        op = call.op
        _, nodes = self._add_write(call) if op.writes else self._add_call(call)
        results = []
        for index, node in enumerate(nodes):
            if op.returns.get(index) in op.writes:
                results.append(call.operands[op.returns[index]])
            elif index in op.aliases and not op.writes:
                root = call.operands[op.aliases[index]].owner
                info(node).base = root.node
                view = TrackedTensor(node, root=root, origin=(call, index), version=root.version)
                results.append(view)
            else:
                results.append(TrackedTensor(node))
        for output, operand in op.shares:
            source = call.operands[operand].owner
            results[output].may_alias.append(source)
            source.may_alias.append(results[output])
        return results

    def note_mutations(self, tensors: Iterable[Hashable], module: str) -> None:
        """An opaque module changes these by itself: weights by name, other tensors by storage."""
        self._mutated_by.update(dict.fromkeys(tensors, module))

    def check_no_aliases(self) -> None:
        """The graph has no edge from a write to another tensor that has the same memory."""
        loose = {
            n: compat.storage_of(t)
            for n, t in self.weights.items()
            if not isinstance(t, nn.Parameter)
        }
        owners = Counter(loose.values())
        for node in self.calls:
            if (name := info(node).stores) in loose and owners[loose[name]] > 1:
                place = where(info(node).module, info(node).line)
                raise Untraceable("writes to memory that two tensors share", place=place)

    def _check_not_mutated(self, call: RecordedCall) -> None:
        """The graph has no edge from an opaque call to a weight that it changes by itself."""
        module = call.origin.module
        for name in filter(None, (operand.owner.weight for operand in call.operands)):
            keys = name, compat.storage_of(self.weights[name])
            if any(self._mutated_by.get(key, module) != module for key in keys):
                raise Untraceable("reads a tensor that an untraced module has changed")

    def _add_call(self, call: RecordedCall) -> tuple[Node, list[Node]]:
        """Returns the call's node, and the nodes of its tensors."""
        arguments = map_leaves(
            lambda leaf: self.node(leaf) if isinstance(leaf, TrackedTensor) else leaf,
            call.arguments,
        )
        operands = [operand.node for operand in call.operands]
        node, outputs = add_call(self.graph, call.func, arguments, operands, call.op, call.origin)
        if call.op.random:
            info(node).serial = next(self._random_serials)
        self.calls += dict.fromkeys([node, *outputs])
        return node, outputs

    def _add_write(self, call: RecordedCall) -> tuple[Node, list[Node]]:
        """Adds a call that writes in place, between `writable` and `written`, as one group."""
        roots = list(dict.fromkeys(call.operands[index].owner for index in call.op.writes))
        start = len(self.calls)
        for root in roots:
            self._add_version(root, writable, (root.node,), value(root.node), call.origin)
        write, outputs = self._add_call(call)
        gains_history = call.origin.context.grad and any(
            value(operand.node).requires_grad for operand in call.operands
        )
        for root in roots:
            meta = value(root.node)
            if gains_history and (meta.dtype.is_floating_point or meta.dtype.is_complex):
                meta = replace(meta, requires_grad=True)
            self._add_version(root, written, (root.node, write), meta, call.origin)
        for alias in reachable(roots, lambda tracked: tracked.may_alias) - {*roots}:
            alias.maybe_overwritten = True
        group = self.calls[start:]
        is_free = all(info(node).parameter_free and not info(node).stores for node in group)
        for node in group:
            info(node).group = group[0]
            info(node).parameter_free = is_free
        return write, outputs

    def _add_version(
        self, root: TrackedTensor, marker: Any, args: Any, meta: TensorMeta, origin: CallOrigin
    ) -> None:
        """Gives `root` a new node. It keeps its autograd history even if the write has none."""
        origin = origin._replace(context=origin.context._replace(grad=self._ambient.grad))
        root.node = add_node(self.graph, marker, (args, {}), meta, origin)
        root.version += 1
        info(root.node).stores = root.weight
        self.calls.append(root.node)


def _detaches(call: RecordedCall) -> bool:
    if call.func in (Tensor.detach, torch.detach, Tensor.data.__get__):  # type: ignore[attr-defined]
        return True
    return not value(call.operands[0].node).requires_grad
