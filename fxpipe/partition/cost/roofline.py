"""The roofline model: a node's time from its shapes alone, without weights or hardware.

Times come in threes, for the forward, input-gradient and weight-gradient passes. The last is only
what a schedule can defer; any other gradient of a weight is part of the second.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.fx import Node

from fxpipe.ir.flops import LOOKUPS, attention_flops, flops, is_kernel
from fxpipe.ir.graph import (
    InnerTensor,
    TensorMeta,
    Work,
    attention_arguments,
    info,
    op_of,
    value,
)
from fxpipe.ir.sizes import SizePoint, numel
from fxpipe.partition.hardware.devices import Device
from fxpipe.passes.layer_weights import deferrable_stack, deferrable_weight, embedding_weight

_NO_ARITHMETIC = ("add", "sub", "clone", "cat", "stack")  # hand their gradient on as it is

# Seconds in the interpreter, by pass.
_PYTHON_CALL = np.array([5e-6, 6e-6, 0.0])
_PYTHON_LAYER = np.array([30e-6, 55e-6, 25e-6])  # one whose backward pass is written in Python
_PYTHON_OBSERVED = np.array([25e-6, 6e-6, 0.0])  # a call in an opaque module, which modes watch
_PYTHON_RESEEDING = np.array([25e-6, 0.0, 0.0])


class _Kernel(NamedTuple):
    """The arithmetic and the memory traffic of one kernel launch."""

    flops: float
    nbytes: float
    dtype: torch.dtype

    def seconds(self, device: Device) -> float:
        dtype = str(self.dtype).removeprefix("torch.")
        return float(device.seconds(self.flops, self.nbytes, dtype))


def estimate(node: Node, point: SizePoint, device: Device) -> np.ndarray:
    """The device's seconds for each pass."""
    if work := op_of(node).work:
        weights, dtype = _weights(node), info(node).context.autocast
        dtype = dtype or max(weights, key=lambda meta: meta.nbytes(point)).dtype
        passes = counted_seconds(
            work, work.scale(point), total_bytes(weights, point), dtype, device
        )
        if not info(node).defers_weight_grad:
            passes = np.array([passes[0], passes[1] + passes[2], 0.0])
        return passes * [1, has_backward(node), has_backward(node)]
    fused = device.asynchronous and is_attention(node)
    kernels = [_attention(node, point)] if fused else list(_forward_kernels(node, point))
    forward = sum(kernel.seconds(device) for kernel in kernels)
    if not has_backward(node):
        return np.array([forward, 0.0, 0.0])
    products = [kernel for kernel in kernels if kernel.flops]
    if not products:
        return np.array([forward, _plain_backward(node, point, device, forward), 0.0])

    weight = deferrable_weight(node) or deferrable_stack(node)
    deferred = 0.0
    if weight:  # The product is added to the gradient so far, which is read and written.
        adding = value(weight).nbytes(point)
        deferred = sum(k._replace(nbytes=k.nbytes + adding).seconds(device) for k in products)
    # Each matrix that needs a gradient costs the product again; fused attention, 2.5 times.
    others = [value(operand) for operand in info(node).operands if operand is not weight]
    matrices = sum(meta.requires_grad and len(meta.shape) > 1 for meta in others)
    times = min(matrices, 2.5 if op_of(node).steps else 2)
    return np.array([forward, max(forward * times, device.launch_overhead), deferred])


def counted_seconds(
    work: Work, scale: float, weight_bytes: int, dtype: torch.dtype, device: Device
) -> np.ndarray:
    """The seconds of each pass, for `scale` times the work that a run has counted."""
    count = work.flops * scale
    # Each multiplication reads at most one element, so little data reaches only a few experts.
    read = min(weight_bytes, count / 2 * dtype.itemsize)
    products = _Kernel(count, work.product_bytes * scale + read, dtype).seconds(device)
    others = _Kernel(0, work.other_bytes * scale, dtype).seconds(device)
    others += device.launch_overhead * work.launches * work.repeats
    layers, deferred = (n / max(work.flops, 1) for n in (work.layer_flops, work.deferred_flops))
    adding = _Kernel(count, work.product_bytes * scale + 3 * read, dtype).seconds(device)
    # A product that is no layer has two operands that need a gradient.
    return np.array([products + others, products * (2 - layers) + 1.5 * others, adding * deferred])


def python_seconds(node: Node) -> np.ndarray:
    """The interpreter's seconds for each pass, whatever the sizes and the device."""
    op = op_of(node)
    defers = info(node).defers_weight_grad and not embedding_weight(node)
    if work := op.work:
        seconds = (_PYTHON_OBSERVED * work.launches + _PYTHON_LAYER * work.layers) * work.repeats
    elif op.steps is None:  # An opaque module: about a layer for each of its weights.
        seconds = _PYTHON_LAYER * max(len(_weights(node)), 1)
    elif defers or embedding_weight(node):
        seconds = _PYTHON_LAYER
    else:
        seconds = _PYTHON_CALL * max(sum(map(is_kernel, op.steps)), 1)
    if op.random:
        seconds = seconds + _PYTHON_RESEEDING
    return np.where([True, has_backward(node), defers], seconds, 0.0)


def has_backward(node: Node) -> bool:
    return info(node).context.grad and any(meta.requires_grad for meta in op_of(node).outputs)


def is_attention(node: Node) -> bool:
    """Whether an accelerator would run this as one fused kernel, whatever the trace shows."""
    return node.target is F.scaled_dot_product_attention and value(node).dtype != torch.float64


def data_of(node: Node) -> list[TensorMeta]:
    """The tensors that a call reads and returns, other than weights."""
    operands = (value(operand) for operand in info(node).operands if operand.op != "get_attr")
    return [*operands, *op_of(node).outputs]


def total_bytes(tensors: Iterable[TensorMeta | InnerTensor], point: SizePoint) -> int:
    return sum(numel(tensor.shape, point) * tensor.dtype.itemsize for tensor in tensors)


def _weights(node: Node) -> list[TensorMeta]:
    return [value(operand) for operand in info(node).operands if operand.op == "get_attr"]


def _forward_kernels(node: Node, point: SizePoint) -> Iterator[_Kernel]:
    steps = op_of(node).steps
    if steps is None:
        yield from _guessed_kernels(node, point)
        return
    for step in filter(is_kernel, steps):
        read = step.outputs if step.name in LOOKUPS else step.inputs
        moved = total_bytes((*read, *step.outputs), point)
        yield _Kernel(flops(step, point), moved, step.outputs[0].dtype)


def _guessed_kernels(node: Node, point: SizePoint) -> Iterator[_Kernel]:
    """A call whose steps are unknown is taken to apply each weight to each row of its data.

    Given a few indices for each row, it applies only that many of a stack, as experts do.
    """
    data, weights = data_of(node), _weights(node)
    main = max(data, key=lambda meta: meta.nbytes(point), default=None)
    if main is None:
        return
    rows = numel(main.shape[:-1], point)
    indices = (m for m in data if m.dtype == torch.int64 and m.shape[:-1] == main.shape[:-1])
    chosen = next((numel(meta.shape[-1:], point) for meta in indices), math.inf)
    parameters = 0.0  # that each row meets
    for weight in weights:
        is_stack = len(weight.shape) == 3
        share = min(chosen / numel(weight.shape[:1], point), 1) if is_stack else 1
        parameters += numel(weight.shape, point) * share
    yield _Kernel(2 * rows * parameters, 2 * total_bytes((*data, *weights), point), main.dtype)


def _attention(node: Node, point: SizePoint) -> _Kernel:
    given, result = attention_arguments(node), value(node)
    count = attention_flops(result, value(given["key"]), given.get("is_causal"), point)
    return _Kernel(count, total_bytes(data_of(node), point), result.dtype)


def _plain_backward(node: Node, point: SizePoint, device: Device, forward: float) -> float:
    """The backward pass of a call with no matrix product."""
    op = op_of(node)
    if op.aliases and not op.writes:  # The gradient of a part is copied into one for the whole.
        whole = value(info(node).operands[min(op.aliases.values())])
        if op.outputs[0].nbytes(point) >= whole.nbytes(point):
            return forward
        return forward + _Kernel(0, 2 * whole.nbytes(point), whole.dtype).seconds(device)
    if op.steps and all(step.name in _NO_ARITHMETIC for step in op.steps):
        return device.launch_overhead
    return 1.5 * forward
