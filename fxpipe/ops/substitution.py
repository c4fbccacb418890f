"""Decides which op runs in place of a node's call.

The planner, the stages and the compiled stages all ask here, so the planner times what will run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxpipe.ir.graph import info, value
from fxpipe.ops.conv import convolution
from fxpipe.ops.dropout import seeded_dropout
from fxpipe.ops.embedding import embedding_lookup
from fxpipe.ops.linear_layer import addmm, linear
from fxpipe.ops.matmul import TORCH_KERNELS, MatmulKernels
from fxpipe.ops.opaque_layers import stack_call
from fxpipe.ops.plugin import kernels_for
from fxpipe.passes.layer_weights import (
    deferrable_stack,
    deferrable_weight,
    embedding_weight,
    layer_weight,
    leads_to_deferrable_stack,
)

_LINEAR: dict[Any, Callable[..., Any]] = {F.linear: linear, torch.addmm: addmm}
# How the names of the ATen operators that multiply matrices begin.
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "scaled_dot_product")


# In `Substitute.first`, this stands for a compiled stage's own scalar that requires a gradient.
# The compiler drops an operator whose result goes unused, so ours give this scalar's gradient.
ANCHOR = object()


class Substitute(NamedTuple):
    """A call of `layer(*first, *args, **kwargs)`, in place of a node's own."""

    layer: Callable[..., Any]
    first: tuple[Any, ...] = ()
    seeds_itself: bool = False  # so the call needs no `with seeded(...)` around it
    deferred_weight: Node | None = None  # whose gradient it leaves to the schedule
    kernels: MatmulKernels = TORCH_KERNELS  # with which it multiplies


def substitute(node: Node, device: torch.device, shared: bool = False) -> Substitute | None:
    """The op for a node on `device`, or None if the node's own call should run.

    `shared`: the node's random numbers are the same for every micro-batch.
    """
    about = info(node)
    if about.op is None or about.op.steps is None or about.value is None:
        return None
    if table := embedding_weight(node):
        return Substitute(embedding_lookup, deferred_weight=table)

    dtype, on_cpu = value(node).dtype, device.type == "cpu"
    kernels = kernels_for(dtype, on_cpu)
    weight = deferrable_weight(node)
    if weight or (kernels is not TORCH_KERNELS and layer_weight(node)):
        layer = _LINEAR.get(node.target, convolution)
        return Substitute(layer, deferred_weight=weight, kernels=kernels)
    if deferrable_stack(node) or leads_to_deferrable_stack(node):
        weights = [i for i, arg in enumerate(node.args) if getattr(arg, "op", "") == "get_attr"]
        return Substitute(stack_call, (node.target, tuple(weights)), kernels=kernels)
    if on_cpu and about.op.random and node.target is F.dropout and dtype.is_floating_point:
        return Substitute(seeded_dropout, ((about.serial, shared),), seeds_itself=True)
    multiplies = any(step.name.startswith(_PRODUCTS) for step in about.op.steps)
    if kernels.wrap_call and multiplies and not about.op.writes:
        return Substitute(kernels.wrap_call, (dtype, node.target), kernels=kernels)
    return None
