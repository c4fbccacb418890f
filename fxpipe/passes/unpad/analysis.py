"""Finds the tokens on which no result depends, so that the stages can leave them out.

Padding is hidden from attention and ignored by the loss, a masked language model scores one token
in seven, and a classifier reads only the first. Which they are follows from the inputs alone, so
the prologue computes the masks. Layers that treat tokens one by one then run *packed*, on the
others only.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from fxpipe.ir.graph import (
    ExecutionContext,
    NodeInfo,
    TensorMeta,
    attention_arguments,
    concrete_arguments,
    info,
    leaves_of,
    pick,
    value,
    writable,
    written,
)
from fxpipe.ir.layouts import REPLICATE, BatchLayout, BatchShard
from fxpipe.ir.rematerialization import Rematerialization
from fxpipe.ir.sizes import SizePoint, depends_on_data, numel
from fxpipe.passes.batch_dim.analysis import Batching, output_index
from fxpipe.passes.layer_weights import layer_weight
from fxpipe.passes.unpad import masks, zeroed_tokens
from fxpipe.passes.unpad.attention_masks import find_barring, is_free
from fxpipe.passes.unpad.chunked_masks import ChunkedMaskReader
from fxpipe.passes.unpad.liveness import RESHAPES, Need, Shapes, Some, Walk, either, some
from fxpipe.passes.unpad.masks import Reason, sized

LEAST_WEIGHT = 2**16  # elements; packing for a smaller layer costs about what it saves
_KEEPS_ORDER = RESHAPES | {"alias", "clone", "slice"}


class PackedNode(NamedTuple):
    """How one node runs on the needed tokens, which lie along the first axes of its tensors."""

    mask: Node
    layout: BatchLayout  # of the mask
    axes: int  # how many, in the node's results
    operands: dict[Node, int]  # and in those of its operands that hold tokens
    reshapes: bool  # it does nothing else


@dataclass
class TokenPacking:
    results: Collection[Node] = ()  # for which this holds
    packed: dict[Node, PackedNode] = field(default_factory=dict)
    masks: list[Node] = field(default_factory=list)  # calls that are no part of the trace's graph
    shares: dict[Node, float] = field(default_factory=dict)  # of each mask, in the traced batch
    strict: set[Node] = field(default_factory=set)  # masks that must pack, however little it saves

    def measure(self, real: Callable[[Node], Any], point: SizePoint, device: torch.device) -> None:
        known: dict[Node, Any] = {}
        for mask in self.masks:
            if mask.target is masks.unbounded:  # Its weight may have no values here.
                known[mask] = torch.tensor(False, device=device)
                continue
            given = {n: known[n] if n in known else real(n) for n in mask.all_input_nodes}
            if any(tensor is None or tensor.is_meta for tensor in given.values()):
                return
            args = concrete_arguments(mask.args, lambda n: given[n].to(device), point, device)  # noqa: B023
            known[mask] = mask.target(*args)  # type: ignore[operator]
            self.shares[mask] = float(known[mask].float().mean())

    def largest(self, point: SizePoint) -> int:
        """The most elements in a tensor that a mask is computed from."""
        sources = {source for mask in self.masks for source in mask.all_input_nodes}
        sources |= {
            mask.target.mask for mask in self.masks if isinstance(mask.target, ChunkedMaskReader)
        }
        return max((numel(value(source).shape, point) for source in sources), default=0)


def find_needed(graph: Graph, results: Collection[Node], batching: Batching) -> TokenPacking:
    nodes = [
        node for node in graph.nodes if node.op == "call_function" and not info(node).parameter_free
    ]
    weights = filter(None, map(layer_weight, nodes))
    if not any(map(_is_large_matrix, weights)):
        return TokenPacking()
    large, whole = Rematerialization(graph, batching), set[Node]()
    while True:
        search = _Search(batching, results, large, whole)
        for node in reversed(nodes):
            search.visit(node)
        needed, unsafe = search.pack(nodes)
        if not unsafe:
            return needed
        whole |= unsafe


class _Search:
    def __init__(
        self,
        batching: Batching,
        results: Collection[Node],
        large: Rematerialization,
        whole: set[Node],
    ) -> None:
        """`whole`: calls that need every token of their operands, whatever is needed of them."""
        self._large, self._whole = large, whole
        self._batching, self._shapes = batching, Shapes(batching.sizes)
        self._needs: dict[Node, Need] = dict.fromkeys(results)
        self._picked: dict[Node, dict[int, Need]] = {}
        self._walks: dict[Any, Walk] = {}  # repeated blocks share them
        self._tokenwise: dict[Node, tuple[Some, Walk]] = {}
        self._graph, self._masks = Graph(), dict[Any, Node]()
        self._needed = TokenPacking(set(results))

    def visit(self, node: Node) -> None:
        about, op = info(node), info(node).op
        if about.stores or (op and op.effects):
            self._needs[node] = None
        if node not in self._needs and node not in self._picked:
            return
        need = self._needs.get(node)
        found: dict[Node, Need]
        if node.target is pick:
            self._picked.setdefault(node.all_input_nodes[0], {})[output_index(node)] = need
            return
        if node.target in (writable, written):
            target, *writes = node.all_input_nodes
            found = {target: need} | {w: need if _is_whole(w, target) else None for w in writes}
        elif not op or op.steps is None or self._needs_everything(node):
            found = dict.fromkeys(node.all_input_nodes)
        else:
            found = self._known_call(node, need) or self._walk(node, need)
        for source, wanted in found.items():
            self._needs[source] = either(self._needs.get(source, wanted), wanted)

    def _needs_everything(self, node: Node) -> bool:
        verdict = self._batching.verdicts.get(node)
        return node in self._whole or bool(verdict and verdict.mixes) or _is_irregular(node)

    def _walk(self, node: Node, need: Need) -> dict[Node, Need]:
        about = info(node)
        assert about.op
        if about.op.writes and not about.value:
            return dict.fromkeys(about.operands)
        results = self._picked.get(node) or {0: need}
        if (key := (about.op, *results.items())) not in self._walks:
            self._walks[key] = Walk(about.op, results, self._shapes)
        walk, (first, *others) = self._walks[key], results.values()
        if walk.tokenwise and first and all(other == first for other in others):
            self._tokenwise[node] = first, walk
        return {about.operands[index]: wanted for index, wanted in walk.operands.items()}

    def _known_call(self, node: Node, need: Need) -> dict[Node, Need] | None:
        """The calls that ignore some tokens, according to a mask or a label."""
        target, args = node.target, node.args
        found: list[tuple[Any, Need]] = []
        if target is F.scaled_dot_product_attention:
            found = self._attention(node, need)
        elif target in (F.cross_entropy, F.nll_loss) and is_free(args[1]):
            logits, labels = map(value, args[:2])  # type: ignore[arg-type]
            if not labels.dtype.is_floating_point and labels.shape:
                ignored = node.kwargs.get("ignore_index", -100)
                scored = Reason.of(masks.differs, args[1], ignored, sized(labels.shape))
                found = [(args[0], some(logits.shape, [0, *range(2, len(logits.shape))], scored))]
        elif need is None and target in (torch.where, Tensor.mul, torch.mul) and len(args) > 1:
            commutes = target is not torch.where and not is_free(args[0])
            gate, gated = args[1::-1] if commutes else args[:2]
            if is_free(gate) and isinstance(gated, Node):
                found = [(gated, self._gated(node, gate, gated))]  # type: ignore[arg-type]
        if not found:
            return None
        # An operand that is passed twice may be needed in two ways.
        given = leaves_of((args, dict(node.kwargs)), Node)
        return dict.fromkeys(given) | {n: wanted for n, wanted in found if given.count(n) == 1}

    def _gated(self, node: Node, gate: Node, gated: Node) -> Need:
        shape, gates = value(node).shape, value(gate).shape
        if len(gates) != len(shape) or not self._shapes.equal(value(gated).shape, shape):
            return None
        count = max((axis + 1 for axis, size in enumerate(gates) if size != 1), default=0)
        spread = sized(shape[:count] + gates[count:])
        return some(shape, range(count), Reason.of(masks.differs, gate, 0, spread))

    def _attention(self, node: Node, need: Need) -> list[tuple[Node, Need]]:
        given = attention_arguments(node)
        query, key, values = (given[name] for name in ("query", "key", "value"))
        shapes = [value(each).shape for each in (node, query, key, values)]
        if any(len(s) != 4 or not self._shapes.equal(s[:1], shapes[0][:1]) for s in shapes):
            return []
        of_queries = need if need and set(need.axes) <= {0, 2} else None
        keys, dtype = shapes[2], value(query).dtype
        barring = find_barring(given.get("attn_mask"), dtype)
        tokens, reasons = sized((keys[0], keys[2])), frozenset[Reason]()
        # In self-attention the keys' need includes the queries', so that layers are packed alike.
        own = some(keys, (0, 2)) if self._shapes.equal(keys[2:3], shapes[1][2:3]) else None
        if of_queries and own and own.axes == of_queries.axes:
            reasons = of_queries.reasons
        if barring and not given.get("is_causal"):  # under both, barred keys may be all that show
            bounds = {r for r in reasons if r.func is masks.unbounded}
            reasons = _through_mask(reasons - bounds, barring.mask, barring.bars, dtype, tokens)
            if barring.table:
                bounds.add(Reason.of(masks.unbounded, barring.table, tokens))
            reasons |= bounds
        elif given.get("is_causal") and given.get("attn_mask") is None:
            spread = (r for r in reasons if r.func is not masks.earlier)
            reasons |= {Reason.of(masks.earlier, frozenset([r]), tokens) for r in spread}
        else:
            reasons = frozenset()
        of_keys = some(keys, (0, 2), *reasons) if reasons else None
        return [(query, of_queries), (key, of_keys), (values, of_keys)]

    def pack(self, nodes: list[Node]) -> tuple[TokenPacking, set[Node]]:
        """Packing begins at a large layer, and lasts while calls treat tokens one by one.

        It leaves blanks, which a call such as a division must not read. That call is packed too,
        and those that cannot be are returned.
        """
        packed, unsafe = self._needed.packed, set[Node]()
        blanked: dict[Node, set[Node]] = {}  # the masks that may have left blanks in a value
        for node in (node for node in nodes if node in self._needs or node in self._picked):
            sources = [source for source in node.all_input_nodes if source in blanked]
            causes = set[Node]().union(*(blanked[source] for source in sources))
            is_safe = not sources or zeroed_tokens.is_safe(node, sources)
            if node.target is pick and (call := packed.get(node.all_input_nodes[0])):
                packed[node] = call._replace(operands={node.all_input_nodes[0]: call.axes})
            elif node in self._tokenwise and (packing := self._packing(node, forced=not is_safe)):
                packed[node] = packing
                if not is_safe and causes - {packing.mask}:
                    self._needed.strict.add(packing.mask)
                causes.add(packing.mask)
            elif not is_safe:
                unsafe.add(node)
            if causes and (node in self._picked or self._needs[node] is not None):
                blanked[node] = causes
        for node in reversed(nodes):
            if node in packed and packed[node].reshapes and packed.keys().isdisjoint(node.users):
                del packed[node]
        return self._needed, unsafe - self._whole

    def _packing(self, node: Node, forced: bool) -> PackedNode | None:
        (need, walk), about, packed = self._tokenwise[node], info(node), self._needed.packed
        op, verdict = about.op, self._batching.verdicts.get(node)
        assert op and op.steps is not None
        weight, known = layer_weight(node), self._masks.get(need.reasons)
        continues = any(each in packed and packed[each].mask is known for each in about.operands)
        if not (forced or continues or (weight and _is_large_matrix(weight))) or op.writes:
            return None
        holders = {about.operands[i]: wanted for i, wanted in walk.operands.items() if wanted}
        tensors = [(meta, need) for meta in op.outputs]
        tensors += [(value(operand), wanted) for operand, wanted in holders.items()]
        reshapes = len(about.operands) == 1 and all(s.name in _KEEPS_ORDER for s in op.steps)
        reshapes = reshapes and self._count(op.outputs[0]) == self._count(value(about.operands[0]))
        layout = verdict.outputs[0] if verdict else REPLICATE
        fits = (
            len(walk.operands) == len(about.operands) and holders,
            all(
                _leads(meta, wanted) and wanted.reasons == need.reasons for meta, wanted in tensors
            ),
            reshapes or (not op.aliases and all(each.axes == need.axes for _, each in tensors)),
            all(map(self._is_contiguous, op.outputs)),
            layout is REPLICATE or isinstance(layout, BatchShard),
        )
        if not all(fits):
            return None
        shape, axes = op.outputs[0].shape, need.axes[-1] + 1
        if isinstance(layout, BatchShard):
            outer = sympy.Mul(*shape[: layout.axis], layout.outer)
            layout = BatchShard(0, 1 if outer == 1 else outer) if layout.axis < axes else REPLICATE
        mask = self._mask(need.reasons, sympy.Mul(*shape[:axes]), about.context)
        operands = {operand: wanted.axes[-1] + 1 for operand, wanted in holders.items()}
        return PackedNode(mask, layout, axes, operands, reshapes)

    def _count(self, meta: TensorMeta) -> Any:
        return self._shapes.size(*meta.shape)

    def _is_contiguous(self, meta: TensorMeta) -> bool:
        size, shape = self._shapes.size, meta.shape
        strides = enumerate(meta.stride)
        return all(shape[i] == 1 or size(step) == size(*shape[i + 1 :]) for i, step in strides)

    def _mask(self, why: frozenset[Reason] | Reason, count: Any, context: ExecutionContext) -> Node:
        if why in self._masks:
            return self._masks[why]
        if isinstance(why, frozenset) and len(why) == 1:
            return self._masks.setdefault(why, self._mask(next(iter(why)), count, context))
        is_one = isinstance(why, Reason)
        func, args = (why.func, why.args) if is_one else (masks.union, sorted(why, key=repr))  # type: ignore[union-attr,arg-type]
        nested = (frozenset, Reason)
        args = tuple(self._mask(a, count, context) if isinstance(a, nested) else a for a in args)
        if func in (masks.visible, masks.reached):
            func = ChunkedMaskReader(func, args[0], self._large, self._batching)
            args = func.arguments(), *args[1:]
        node = self._masks[why] = self._graph.create_node(
            "call_function", func, args, name="tokens"
        )
        # Only a mask that a stage reads has its shape looked at, and that one has `count` tokens.
        meta = TensorMeta((count,), (1,), torch.bool, requires_grad=False)
        node.meta["info"] = NodeInfo(
            "", ExecutionContext(context.grad, None, None), meta, parameter_free=True, group=node
        )
        self._needed.masks.append(node)
        return node


def _is_large_matrix(weight: Node) -> bool:
    shape = value(weight).shape
    return len(shape) == 2 and shape[0] * shape[1] >= LEAST_WEIGHT


def _is_irregular(node: Node) -> bool:
    op = info(node).op
    return bool(op) and any(depends_on_data(s.shape) for step in op.steps for s in step.outputs)  # type: ignore[union-attr]


def _is_whole(write: Node, target: Node) -> bool:
    """Whether a write in place is to the tensor itself, and not through a view."""
    about = info(write)
    return bool(about.op and [about.operands[i] for i in about.op.writes] == [target])


def _leads(meta: TensorMeta, need: Some) -> bool:
    return all(axis in need.axes or meta.shape[axis] == 1 for axis in range(need.axes[-1]))


def _through_mask(queries: frozenset[Reason], *attention: Any) -> frozenset[Reason]:
    """Gives the same reasons for layer after layer, so that they do not each get a mask."""
    closures = [reason for reason in queries if reason.func is masks.reached]
    if any(r.args[:-1] == attention and queries <= {r, *r.args[-1]} for r in closures):
        return queries
    if queries and not closures:
        return queries | {Reason.of(masks.reached, *attention, queries)}
    return queries | {Reason.of(masks.visible, *attention)}
