"""Which layer runs in place of a node's call. The planner times what the stages will run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxpipe.ir.graph import info, value
from fxpipe.ops import conv, cpu, noise, weighted, winograd
from fxpipe.ops.widening import widened
from fxpipe.passes.layer_weights import deferrable_weight, embedding_weight, layer_weight

_WEIGHTED: dict[Any, Any] = {F.linear: weighted.linear, torch.addmm: weighted.addmm}
_NOISY: dict[Any, Any] = {
    F.dropout: noise.dropout,
    F.scaled_dot_product_attention: noise.attention,
}
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "scaled_dot_product")


class Substitute(NamedTuple):
    layer: Callable[..., Any]
    first: tuple[Any, ...] = ()  # arguments that come before the call's own
    seeds_itself: bool = False


def substitute(node: Node, device: torch.device, shared: bool = False) -> Substitute | None:
    """`shared`: the node's noise is the same for every micro-batch."""
    about, on_cpu = info(node), device.type == "cpu"
    if about.op is None or about.op.steps is None or about.value is None:
        return None
    dtype = value(node).dtype
    if embedding_weight(node):
        return Substitute(weighted.embedding)
    if on_cpu and (weight := deferrable_weight(node)):
        winograd.suits(value(weight).shape)  # now, and not while a step or the planner is timed
    if deferrable_weight(node) or (on_cpu and layer_weight(node) and cpu.route_for(dtype)):
        return Substitute(_WEIGHTED.get(node.target, conv.convolution))
    if on_cpu and about.op.random and node.target in _NOISY and dtype.is_floating_point:
        return Substitute(_NOISY[node.target], ((about.serial, shared),), seeds_itself=True)
    products = any(step.name.startswith(_PRODUCTS) for step in about.op.steps)
    if on_cpu and products and not about.op.writes and cpu.widens(dtype):
        return Substitute(widened, (dtype, node.target))
    return None
