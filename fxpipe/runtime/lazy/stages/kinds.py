"""What a stage must know about a call, beyond how to run it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from fxpipe.ir.graph import InnerTensor
from fxpipe.lazy.foreign.target import ForeignTarget
from fxpipe.lazy.graph import Call, Signature, Value, per_signature

# The arguments of ATen's operators that must be on the host, wherever the others are.
_HOST_ARGUMENTS = ("lengths", "batch_sizes", "tensor_indices_or_sections")


def is_foreign(signature: Signature) -> bool:
    """Whether a call runs a module, a custom autograd function or a custom operator."""
    return isinstance(signature.target, ForeignTarget)


def is_opaque(signature: Signature) -> bool:
    """Whether a call runs one of the model's own modules."""
    return isinstance(signature.target, ForeignTarget) and signature.target.is_module


def is_attention(signature: Signature) -> bool:
    return signature.aten is not None and signature.aten.name.startswith("scaled_dot_product")


def host_constants(calls: Iterable[Call], inputs_device: torch.device) -> set[Value]:
    """The constants that these calls expect to find on the host, and that must not be moved."""
    # If the inputs are on the host, so is every constant, and that says nothing.
    is_deliberate = inputs_device.type != "cpu"
    return {
        value
        for call in calls
        if is_deliberate or not is_foreign(call.signature)
        for index in _host_inputs(call.signature)
        if (tensor := (value := call.inputs[index]).constant) is not None and tensor.is_cpu
    }


@per_signature
def _host_inputs(signature: Signature) -> Sequence[int]:
    if signature.aten is None:
        return range(len(signature.inputs) if is_foreign(signature) else 0)
    named = map(signature.aten.arguments.get, _HOST_ARGUMENTS)
    return [tensor.id for tensor in named if isinstance(tensor, InnerTensor)]
