"""Decides which of `fxpipe.ops` runs in place of a lazy call, as `ops/substitution.py` does for a
node. With them, a stage leaves its layers' weight gradients to the schedule."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxpipe import ops
from fxpipe.ir.graph import AtenCall, ExecutionContext
from fxpipe.lazy.graph import Call, Signature, Value, per_signature
from fxpipe.lazy.regions import whole
from fxpipe.lazy.slicing.slicer import SlicedCall
from fxpipe.ops.matmul import HALF_DTYPES
from fxpipe.ops.opaque_layers import DeferringProducts
from fxpipe.ops.plugin import kernels_for
from fxpipe.runtime.lazy.stages.kinds import is_opaque
from fxpipe.runtime.lazy.stages.routine import Run

_PRODUCTS = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "conv", "scaled_dot_product")


class SubstituteCall(NamedTuple):
    """What runs in place of a call. `inputs` are its own, or a weight in place of its cast."""

    run: Run
    inputs: Sequence[Value]
    context: ExecutionContext


class _Layer(NamedTuple):
    """A call that one of the ops can make, if only its `data` is sliced, along leading axes."""

    run: Run
    weight: int  # these two are indices among the call's inputs
    data: int
    leading_axes: int
    autocasts: bool = True


class Substitutes:
    """Finds the substitutes for the calls of one evaluation, on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # By the id of a sliced call, which the division keeps alive and which equal calls share.
        self._known: dict[int, tuple[_Layer | None, Run | None]] = {}

    def find(
        self, call: Call, sliced: SlicedCall, at_hand: Container[Value]
    ) -> SubstituteCall | None:
        """None if the call's own `sliced.run` should run. `at_hand` has the stage's inputs."""
        if is_opaque(call.signature):
            return _deferring_products(call, sliced)
        if (known := self._known.get(id(sliced))) is None:
            known = self._known[id(sliced)] = self._candidates(call.signature, sliced)
        layer, wrapped = known
        if layer and call.context.grad:
            inputs, context = list(call.inputs), call.context
            weight = inputs[layer.weight]
            if layer.autocasts and weight.call and _is_autocast(weight.call):
                context = context._replace(autocast=weight.meta.dtype)  # The ops cast once a step.
                weight = inputs[layer.weight] = weight.call.inputs[0]
            if weight.weight is not None and weight.meta.requires_grad and weight in at_hand:
                return SubstituteCall(layer.run, inputs, context)
        return SubstituteCall(wrapped, call.inputs, call.context) if wrapped else None

    def _candidates(
        self, signature: Signature, sliced: SlicedCall
    ) -> tuple[_Layer | None, Run | None]:
        """The layer, in case its weight is trained; and what else would run in its place."""
        layer, multiplies = _classify(signature)
        wrapped = None
        if multiplies and len(signature.outputs) == 1:
            dtype = signature.outputs[0].dtype
            if wrap := kernels_for(dtype, self._device.type == "cpu").wrap_call:
                wrapped = partial(_run_wrapped, partial(wrap, dtype), sliced.run)
        return layer if layer and _fits(layer, signature, sliced) else None, wrapped


def _deferring_products(call: Call, sliced: SlicedCall) -> SubstituteCall | None:
    """For one of the model's own modules, such as a layer of experts."""
    weights = [
        index
        for index, value in enumerate(call.inputs)
        if value.weight is not None and value.meta.requires_grad and len(value.meta.shape) > 1
    ]

    def run(tensors: Sequence[Any], device: torch.device) -> Sequence[Any]:
        with DeferringProducts(tensors[index] for index in weights if tensors[index] is not None):
            return sliced.run(tensors, device)

    return SubstituteCall(run, call.inputs, call.context) if weights and call.context.grad else None


def _fits(layer: _Layer, signature: Signature, sliced: SlicedCall) -> bool:
    """Whether a sliced call is the whole layer, on some of its data."""
    output = sliced.outputs[0]
    assert output is not None
    kept = output[: layer.leading_axes]
    expected = [whole(meta.shape) for meta in signature.inputs]
    expected[layer.data] = kept + expected[layer.data][len(kept) :]
    is_whole = output[len(kept) :] == whole(signature.outputs[0].shape[len(kept) :])
    return is_whole and tuple(expected) == sliced.inputs and all(kept)


def _is_autocast(call: Call) -> bool:
    """Whether a call only casts a trained float32 tensor to half precision."""
    signature = call.signature
    if signature.aten is None or signature.aten.name != "to_copy":
        return False
    (source,), (result,) = signature.inputs, signature.outputs
    return source.dtype == torch.float32 and result.dtype in HALF_DTYPES and result.requires_grad


@per_signature
def _classify(signature: Signature) -> tuple[_Layer | None, bool]:
    """The call as a layer, if it is one, and whether it multiplies matrices."""
    aten = signature.aten
    if aten is None:
        return None, False
    describe = _LAYERS.get(aten.name)
    is_real = all(not meta.dtype.is_complex for meta in signature.inputs)
    is_plain = is_real and len({tensor.id for tensor in aten.inputs}) == len(aten.inputs)
    layer = describe(aten) if describe and is_plain else None
    return layer, aten.name.startswith(_PRODUCTS)


def _linear(aten: AtenCall) -> _Layer | None:
    x, weight, *bias = aten.inputs
    if len(weight.shape) != 2 or any(len(each.shape) != 1 for each in bias):
        return None
    return _Layer(partial(_run, ops.linear, aten, ()), weight.id, x.id, len(x.shape) - 1)


def _addmm(aten: AtenCall) -> _Layer | None:
    bias, x, weight = aten.inputs
    if len(bias.shape) != 1 or (aten.arguments["alpha"], aten.arguments["beta"]) != (1, 1):
        return None
    return _Layer(partial(_run, ops.addmm, aten, ()), weight.id, x.id, 1)


def _convolution(aten: AtenCall) -> _Layer | None:
    (x, weight, *bias), given = aten.inputs, aten.arguments
    is_batched = len(x.shape) == len(weight.shape)
    if given.get("transposed") or isinstance(given["padding"], str) or not is_batched:
        return None
    options = [given[name] for name in ("stride", "padding", "dilation", "groups")]
    rest = options if bias else [None, *options]
    return _Layer(partial(_run, ops.convolution, aten, rest), weight.id, x.id, 1)


def _embedding(aten: AtenCall) -> _Layer | None:
    (weight, ids), given = aten.inputs, aten.arguments
    if given["scale_grad_by_freq"] or given["sparse"]:
        return None
    padding = None if given["padding_idx"] < 0 else given["padding_idx"]
    swapped = aten._replace(inputs=(ids, weight))
    run = partial(_run, ops.embedding_lookup, swapped, (padding,))
    return _Layer(run, weight.id, ids.id, len(ids.shape), autocasts=False)


_LAYERS: dict[str, Callable[[AtenCall], _Layer | None]] = {
    "linear": _linear,
    "addmm": _addmm,
    "embedding": _embedding,
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "convolution"), _convolution),
}


def _run(
    layer: Callable[..., Tensor], aten: AtenCall, rest: Sequence[Any], tensors: Any, _: Any
) -> tuple[Tensor]:
    return (layer(*[tensors[tensor.id] for tensor in aten.inputs], *rest),)


def _run_wrapped(
    wrap: Callable[..., Tensor], run: Run, tensors: Sequence[Any], device: torch.device
) -> tuple[Tensor]:
    return (wrap(lambda *operands: run(operands, device)[0], *tensors),)
