"""Token liveness for a whole graph, from its results back to its inputs.

Tokens die at the calls that ignore them: attention under a mask, a loss with ignored labels, a
product with a mask, and slices. `liveness.py` carries that through every other call.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.annotations import Batching
from fxpipe.ir.axis_rules.size_comparer import SizeComparer
from fxpipe.ir.graph import (
    attention_arguments,
    info,
    leaves_of,
    op_of,
    pick,
    value,
    writable,
    written,
)
from fxpipe.ir.sizes import depends_on_data
from fxpipe.passes.batch_dim.analysis import output_index
from fxpipe.passes.unpad import masks
from fxpipe.passes.unpad.attention_masks import KeyMask, find_key_mask, is_constant
from fxpipe.passes.unpad.liveness import Liveness, LiveTokens, OperandLiveness, live_tokens, merge
from fxpipe.passes.unpad.masks import MaskCall, shape_argument

_ATTENTION_TOKEN_AXES = (0, 2)  # of [batch, head, token, feature]


class GraphLiveness:
    """The live tokens of each node's value, given that all of the `results` are live."""

    def __init__(
        self,
        nodes: Sequence[Node],
        results: Iterable[Node],
        batching: Batching,
        sizes: SizeComparer,
        read_all_tokens: Container[Node],
    ) -> None:
        """`read_all_tokens`: calls whose operands are wholly live, whatever their results are."""
        self._batching = batching
        self._sizes = sizes
        self._read_all_tokens = read_all_tokens
        self._values: dict[Node, Liveness] = dict.fromkeys(results)
        self._picked: dict[Node, dict[int, Liveness]] = {}  # for calls with several outputs
        self._known: dict[Hashable, OperandLiveness] = {}  # repeated blocks share them
        # The calls that could run packed, with their results' liveness and their operands'.
        self.tokenwise: dict[Node, tuple[LiveTokens, OperandLiveness]] = {}
        for node in reversed(nodes):
            self._visit(node)

    def is_read(self, node: Node) -> bool:
        """Whether any result depends on a node."""
        return node in self._values or node in self._picked

    def may_have_dead_tokens(self, node: Node) -> bool:
        return node in self._picked or self._values[node] is not None

    def _visit(self, node: Node) -> None:
        op = info(node).op
        if info(node).stores or (op and op.effects):
            self._values[node] = None
        if not self.is_read(node):
            return
        live = self._values.get(node)
        if node.target is pick:
            self._picked.setdefault(node.all_input_nodes[0], {})[output_index(node)] = live
            return
        for source, own in self._of_operands(node, live).items():
            self._values[source] = merge(self._values.get(source, own), own)

    def _of_operands(self, node: Node, live: Liveness) -> dict[Node, Liveness]:
        if node.target in (writable, written):
            target, *writes = node.all_input_nodes
            of_writes = {
                write: live if _writes_directly(write, target) else None for write in writes
            }
            return {target: live, **of_writes}
        if self._reads_everything(node):
            return dict.fromkeys(node.all_input_nodes)
        if ignoring := self._ignored_by(node, live):
            # An operand that is passed twice may be needed in two ways.
            given = leaves_of((node.args, dict(node.kwargs)), Node)
            once = {operand: own for operand, own in ignoring if given.count(operand) == 1}
            return dict.fromkeys(given) | once
        return self._by_axis_rules(node, live)

    def _reads_everything(self, node: Node) -> bool:
        op, verdict = info(node).op, self._batching.verdicts.get(node)
        if op is None or op.steps is None or node in self._read_all_tokens:
            return True
        tensors = (tensor for call in op.steps for tensor in call.outputs)
        return bool(verdict and verdict.mixes) or any(depends_on_data(t.shape) for t in tensors)

    def _by_axis_rules(self, node: Node, live: Liveness) -> dict[Node, Liveness]:
        about, op = info(node), op_of(node)
        if op.writes and not about.value:
            return dict.fromkeys(about.operands)
        results = self._picked.get(node) or {0: live}
        if (key := (op, *results.items())) not in self._known:
            self._known[key] = OperandLiveness(op, results, self._sizes)
        found = self._known[key]
        first, *others = results.values()
        if found.tokenwise and first and all(other == first for other in others):
            self.tokenwise[node] = first, found
        return {about.operands[index]: own for index, own in found.operands.items()}

    def _ignored_by(self, node: Node, live: Liveness) -> list[tuple[Any, Liveness]]:
        """For a call that ignores tokens by a mask or a label, the operands that it so reads."""
        target, args = node.target, node.args
        if target is F.scaled_dot_product_attention:
            return self._of_attention(node, live)
        if target in (F.cross_entropy, F.nll_loss) and is_constant(args[1]):
            return _of_logits(node)
        if live is None and target in (torch.where, Tensor.mul, torch.mul) and len(args) > 1:
            gate, gated = args[:2]
            if target is not torch.where and not is_constant(gate):
                gate, gated = gated, gate
            if is_constant(gate) and isinstance(gated, Node):
                return [(gated, self._of_gated(node, gate, gated))]
        return []

    def _of_gated(self, node: Node, gate: Node, gated: Node) -> Liveness:
        """In `gate * gated` and `where(gate, gated, ...)`, tokens are dead where the gate is 0."""
        shape, gate_shape = value(node).shape, value(gate).shape
        if len(gate_shape) != len(shape) or not self._sizes.equal_shapes(value(gated).shape, shape):
            return None
        count = max((axis + 1 for axis, size in enumerate(gate_shape) if size != 1), default=0)
        expanded = shape_argument(shape[:count] + gate_shape[count:])
        return live_tokens(shape, range(count), MaskCall.of(masks.differs, gate, 0, expanded))

    def _of_attention(self, node: Node, live: Liveness) -> list[tuple[Node, Liveness]]:
        """A query is live if its output is. Keys and values are if a live query attends to them."""
        given, equal = attention_arguments(node), self._sizes.equal
        query, key, values = given["query"], given["key"], given["value"]
        shapes = [value(each).shape for each in (node, query, key, values)]
        if any(len(shape) != 4 or not equal(shape[0], shapes[0][0]) for shape in shapes):
            return []
        of_queries = live if live and set(live.axes) <= set(_ATTENTION_TOKEN_AXES) else None
        key_shape = value(key).shape

        # In self-attention the live keys include the live queries, so layers are packed alike.
        queries: frozenset[MaskCall] = frozenset()
        key_tokens = live_tokens(key_shape, _ATTENTION_TOKEN_AXES)
        is_self_attention = equal(key_shape[2], value(query).shape[2])
        if is_self_attention and of_queries and key_tokens and key_tokens.axes == of_queries.axes:
            queries = of_queries.masks

        tokens, dtype = shape_argument((key_shape[0], key_shape[2])), value(query).dtype
        key_mask = find_key_mask(given.get("attn_mask"), dtype)
        if key_mask and not given.get("is_causal"):  # under both, only hidden keys may be left
            keys = _keys_under_mask(queries, key_mask, dtype, tokens)
        elif given.get("is_causal") and given.get("attn_mask") is None:
            keys = _causal_keys(queries, tokens)
        else:
            keys = frozenset()
        of_keys = live_tokens(key_shape, _ATTENTION_TOKEN_AXES, *keys) if keys else None
        return [(query, of_queries), (key, of_keys), (values, of_keys)]


def _of_logits(loss: Node) -> list[tuple[Any, Liveness]]:
    """Logits are dead where their label is `ignore_index`. Their second axis holds the classes."""
    logits, labels = loss.args[:2]
    assert isinstance(logits, Node) and isinstance(labels, Node)
    if value(labels).dtype.is_floating_point or not value(labels).shape:
        return []
    ignored, shape = loss.kwargs.get("ignore_index", -100), value(logits).shape
    scored = MaskCall.of(masks.differs, labels, ignored, shape_argument(value(labels).shape))
    return [(logits, live_tokens(shape, [0, *range(2, len(shape))], scored))]


def _causal_keys(queries: frozenset[MaskCall], tokens: tuple[Any, ...]) -> frozenset[MaskCall]:
    others = (mask for mask in queries if mask.func is not masks.causal_keys)
    return queries | {MaskCall.of(masks.causal_keys, frozenset([mask]), tokens) for mask in others}


def _keys_under_mask(
    queries: frozenset[MaskCall], key_mask: KeyMask, dtype: torch.dtype, tokens: tuple[Any, ...]
) -> frozenset[MaskCall]:
    """The live keys. Layer after layer gets the same set, so that they share one token mask."""
    bias_checks = {mask for mask in queries if mask.func is masks.all_if_unbounded}
    queries -= bias_checks
    if key_mask.bias_table:
        bias_checks.add(MaskCall.of(masks.all_if_unbounded, key_mask.bias_table, tokens))
    attention = key_mask.mask, key_mask.true_hides, dtype, tokens
    closures = [mask for mask in queries if mask.func is masks.reachable_keys]
    if any(c.args[:-1] == attention and queries <= {c, *c.args[-1]} for c in closures):
        return queries | bias_checks  # a later layer has already closed them under this mask
    if queries and not closures:
        keys = MaskCall.of(masks.reachable_keys, *attention, queries)
    else:
        keys = MaskCall.of(masks.visible_keys, *attention)
    return queries | bias_checks | {keys}


def _writes_directly(write: Node, target: Node) -> bool:
    """Whether a write in place is to the tensor itself, and not through a view."""
    about = info(write)
    return bool(about.op and [about.operands[i] for i in about.op.writes] == [target])
