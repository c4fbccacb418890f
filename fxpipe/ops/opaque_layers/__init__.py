"""Layers that the graph does not show as such: those in opaque modules, and stacks of experts."""

from fxpipe.ops.opaque_layers.deferral import DeferringProducts, stack_call

__all__ = ["DeferringProducts", "stack_call"]
