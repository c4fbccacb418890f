"""The time of a recorded call, and of any piece of it.

Each distinct call becomes a node of a scratch graph, which the roofline and the profiles cost like
any other. A piece takes as long as the whole call would on a device that is so much faster.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from fxpipe.ir.fake_tensors import FakeTensorRunner
from fxpipe.ir.graph import (
    CallSummary,
    InnerTensor,
    NodeInfo,
    TensorMeta,
    Untraceable,
    entering,
    info,
    map_leaves,
    op_of,
)
from fxpipe.ir.pytree import flatten
from fxpipe.ir.sizes import SizeSymbols
from fxpipe.lazy.graph import Call, Signature
from fxpipe.lazy.regions import size_of
from fxpipe.lazy.slicing.slicer import SlicedCall
from fxpipe.partition.cost.profile import DeviceProfile
from fxpipe.partition.cost.roofline import estimate, has_backward, is_attention, python_seconds
from fxpipe.partition.hardware.devices import Device
from fxpipe.passes.layer_weights import layer_weight

aten = torch.ops.aten
# The cost model knows layers by the functions that a model calls.
_FUNCTIONS: dict[Any, Any] = {
    aten.linear.default: F.linear,
    aten.addmm.default: torch.addmm,
    aten.conv1d.default: torch.conv1d,
    aten.conv2d.default: torch.conv2d,
    aten.conv3d.default: torch.conv3d,
    aten.scaled_dot_product_attention.default: F.scaled_dot_product_attention,
}

# For each device and kind of call: measured over estimated seconds, by pass.
Corrections = dict[tuple[Device, Hashable], np.ndarray]

# For each mode and device. Successive graphs mostly have the same signatures.
_summaries: WeakKeyDictionary[Signature, dict[Hashable, CallSummary]] = WeakKeyDictionary()


class PieceCost(NamedTuple):
    """What one micro-batch's part of a call costs."""

    seconds: np.ndarray  # [device, pass]
    input_bytes: tuple[int, ...]
    output_bytes: tuple[int, ...]
    inner_bytes: int  # saved for the backward pass, besides inputs and outputs


class CallCost:
    """The costs of the calls that look alike. `is_weight` has a flag for each input."""

    def __init__(
        self, call: Call, is_weight: Sequence[bool], node: Node, fused_attention: bool
    ) -> None:
        signature, op = call.signature, op_of(node)
        self.node = node
        self.is_weight = is_weight
        self.aliases = op.aliases  # for each output that is a view, its input
        self.python = python_seconds(node)
        self.defers = info(node).defers_weight_grad
        self._signature = signature
        self._pieces: dict[Hashable, PieceCost] = {}
        # Equal for calls that differ only in the sizes of their data.
        described = zip(signature.inputs, is_weight, strict=True)
        self.kind = (
            signature.target,
            *((m.dtype, m.requires_grad, m.shape if w else len(m.shape)) for m, w in described),
        )

        saved = {tensor.id for tensor in op.saved}
        self.saved_inputs = [i for i, key in enumerate(op.operand_ids) if key in saved]
        self.saved_outputs = [i for i, key in enumerate(op.output_ids) if key in saved]
        named = {*op.operand_ids, *op.output_ids}
        self._inner_bytes = sum(_nbytes(t) for t in op.saved if t.id not in named)
        if has_backward(node) and (op.steps is None or (fused_attention and is_attention(node))):
            self.saved_inputs = list(range(len(signature.inputs)))
            self.saved_outputs = list(range(len(signature.outputs)))
            self._inner_bytes = 0

    def piece(
        self, sliced: SlicedCall | None, devices: Sequence[Device], corrections: Corrections
    ) -> PieceCost:
        """The costs of a slice of the call, or for None, of all of it."""
        metas = *self._signature.inputs, *self._signature.outputs
        if sliced is None:
            sizes = tuple(math.prod(meta.shape) for meta in metas)
        else:
            sizes = tuple(map(size_of, (*sliced.inputs, *sliced.outputs)))
        if (known := self._pieces.get(sizes)) is None:
            nbytes = [size * meta.dtype.itemsize for size, meta in zip(sizes, metas, strict=True)]
            inputs = len(self.is_weight)
            flops = self._share_of_flops(sizes, sliced)
            moved = max(sum(nbytes), 1) / max(sum(map(_nbytes, metas)), 1)
            seconds = [
                estimate(self.node, {}, _faster(device, flops, moved))
                * corrections.get((device, self.kind), 1)
                for device in devices
            ]
            known = self._pieces[sizes] = PieceCost(
                np.array(seconds),
                input_bytes=tuple(nbytes[:inputs]),
                output_bytes=tuple(nbytes[inputs:]),
                inner_bytes=int(self._inner_bytes * flops),
            )
        return known

    def forget_pieces(self) -> None:
        self._pieces.clear()

    def _share_of_flops(self, sizes: Sequence[int], sliced: SlicedCall | None) -> float:
        """Arithmetic follows the output or, for a sum over rows, the largest input."""
        signature, inputs = self._signature, len(self.is_weight)
        whole = [max(math.prod(m.shape), 1) for m in (*signature.inputs, *signature.outputs)]
        share = sum(sizes[inputs:]) / max(sum(whole[inputs:]), 1)
        if is_attention(self.node) and sliced and (keys := sliced.inputs[1]):
            return share * len(keys[-2]) / max(signature.inputs[1].shape[-2], 1)
        data = [index for index in range(inputs) if not self.is_weight[index]]
        if share == 1 and data:
            largest = max(data, key=whole.__getitem__)
            return sizes[largest] / whole[largest]
        return share


class CallCosts:
    """Makes the `CallCost`s of one graph. Calls run on fake tensors of `device`.

    With `fused_attention`, attention is taken to run as one kernel, whatever those show.
    """

    def __init__(self, device: torch.device, fused_attention: bool) -> None:
        self._graph = Graph()
        self._fakes = FakeTensorRunner(SizeSymbols(limited=False), device)
        self._fused_attention = fused_attention
        self._known: dict[Hashable, CallCost] = {}

    def of(self, call: Call, is_weight: tuple[bool, ...]) -> CallCost:
        key = call.signature, is_weight, call.context.grad, call.context.autocast
        if (cost := self._known.get(key)) is None:
            node = self._node(call, is_weight)
            cost = self._known[key] = CallCost(call, is_weight, node, self._fused_attention)
        return cost

    def _node(self, call: Call, is_weight: Sequence[bool]) -> Node:
        signature, graph, context = call.signature, self._graph, call.context
        operands = []
        for meta, weight in zip(signature.inputs, is_weight, strict=True):
            operand = graph.create_node("get_attr" if weight else "placeholder", "operand")
            operand.meta["info"] = NodeInfo(call.module, context, meta)
            operands.append(operand)

        def fill(leaf: Any) -> Any:
            return operands[leaf.id] if isinstance(leaf, InnerTensor) else leaf

        args, kwargs = map_leaves(fill, (signature.args, signature.kwargs))
        target = _FUNCTIONS.get(signature.target, signature.target)
        node = graph.create_node("call_function", target, args, kwargs, name="call")
        known = _summaries.setdefault(signature, {})
        setting = context.grad, context.autocast, self._fakes.device
        if (op := known.get(setting)) is None:
            op = known[setting] = self._summarize(call, (args, kwargs), operands)
        result = op.outputs[0] if op.outputs else None
        about = node.meta["info"] = NodeInfo(call.module, context, result, op, tuple(operands))
        if context.grad and op.steps and (weight_node := layer_weight(node)):
            about.defers_weight_grad = signature.inputs[operands.index(weight_node)].requires_grad
        return node

    def _summarize(self, call: Call, arguments: Any, operands: Sequence[Node]) -> CallSummary:
        """The steps of an operator. Other targets are the user's code, and are not run."""
        signature = call.signature
        if signature.aten:
            with suppress(Exception, Untraceable), entering(call.context, self._fakes.device):
                return self._fakes.observe(signature.target, arguments, operands, signature.inputs)[
                    0
                ]
        return CallSummary(flatten(None)[1], signature.outputs, random=signature.random)


def measure(
    calls: Iterable[CallCost], profiles: Mapping[Device, DeviceProfile], corrections: Corrections
) -> None:
    """Adds the corrections for new kinds of calls, by timing the largest call of each kind."""
    largest: dict[Hashable, CallCost] = {}
    totals: Counter[Hashable] = Counter()
    sizes: dict[CallCost, int] = {}
    for cost, count in Counter(calls).items():
        sizes[cost] = max(sum(map(_nbytes, op_of(cost.node).outputs)), 1)
        totals[cost.kind] += count * sizes[cost]
        if sizes[cost] >= sizes[largest.setdefault(cost.kind, cost)]:
            largest[cost.kind] = cost
    for device, profile in profiles.items():
        new = [cost for kind, cost in largest.items() if (device, kind) not in corrections]
        profile.learn({cost.node: totals[cost.kind] // sizes[cost] for cost in new}, {}, [{}])
        for cost in new if profile.measured else ():
            expected, ratio = estimate(cost.node, {}, device), np.ones(3)
            np.divide(profile.seconds(cost.node, {}), expected, out=ratio, where=expected > 0)
            corrections[device, cost.kind] = ratio
    for cost in sizes:
        cost.forget_pieces()


def _faster(device: Device, flops: float, moved: float) -> Device:
    """A device that does a whole call in the time that `device` takes for these shares of it."""
    rates = {dtype: rate / max(flops, 1e-9) for dtype, rate in device.flops.items()}
    return replace(device, flops=rates, bandwidth=device.bandwidth / moved)


def _nbytes(tensor: TensorMeta | InnerTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize
