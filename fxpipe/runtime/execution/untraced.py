"""The last resort: runs a model that cannot be traced through its own `forward`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from fxpipe._torch.colocate import colocate_model_calls
from fxpipe._torch.devices import device_guard
from fxpipe.ir.pytree import flatten, unflatten
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.execution.loss import back_propagate_loss, check_loss
from fxpipe.tracer.request import default_loss


def run_untraced(
    model: nn.Module,
    loss_fn: Callable[..., Any] | None,
    call: PipelineCall,
    devices: Sequence[torch.device],
) -> Any:
    """The call's result, with no overlap. The model's weights may be on any of `devices`."""
    inputs = call.inputs
    args, kwargs, target = inputs.call()
    spans_devices = len({*devices, *(tensor.device for tensor in inputs.tensors)}) > 1
    with colocate_model_calls(devices[0]) if spans_devices else device_guard(devices[0]):
        result = model(*args, **kwargs)
        if call.for_loss:
            loss = loss_fn(result, *target) if loss_fn else default_loss(result)
            check_loss(loss, loss_fn is not None)
            result = back_propagate_loss(loss, call.loss_scale)
    if not spans_devices or not inputs.tensors:
        return result
    tensors, spec = flatten(result)
    return unflatten(spec, [tensor.to(inputs.tensors[0].device) for tensor in tensors])
