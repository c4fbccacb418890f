"""Calls that are spelt another way before they are recorded, mostly to use what is already known.

A form gets the tracker and the call's arguments. The torch calls that it makes are recorded as the
model's are. It returns `NotImplemented` to leave the call as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.lazy.recording.tensors.tracker import ValueTracker

aten = torch.ops.aten
Form = Callable[..., Any]
CANONICAL_FORMS: dict[compat.OpOverload, Form] = {}


def _form_of(names: str) -> Callable[[Form], Form]:
    def add(form: Form) -> Form:
        CANONICAL_FORMS.update(dict.fromkeys(map(compat.aten, names.split()), form))
        return form

    return add


def _constant(tracker: ValueTracker, tensor: Tensor) -> Tensor | None:
    """A tensor's values, if they are known."""
    return (
        tracker.value_of(tensor).constant if tracker.is_lazy(tensor) or tensor.is_meta else tensor
    )


# Calls that use a tensor only for its shape, type or device give real tensors.


def _like(
    op: compat.OpOverload, tracker: ValueTracker, like: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not tracker.is_lazy(like):
        return NotImplemented
    blank = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
    kwargs["device"] = kwargs.get("device") or tracker.device_of(like)
    return op(blank, *args, **kwargs)


_LIKES = (
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like "
    "randint_like.low_dtype new_empty new_empty_strided new_zeros new_ones new_full"
)
CANONICAL_FORMS.update({op: partial(_like, op) for op in map(compat.aten, _LIKES.split())})


@_form_of("_to_copy")
def _to_copy(tracker: ValueTracker, tensor: Tensor, **kwargs: Any) -> Any:
    if (device := kwargs.get("device")) is None or device.type != "meta" or tensor.is_meta:
        return NotImplemented
    return torch.empty_like(tensor, dtype=kwargs.get("dtype"), device=device)


@_form_of("type_as")
def _type_as(tracker: ValueTracker, tensor: Tensor, other: Tensor) -> Any:
    return aten.to.device(tensor, tracker.device_of(other), other.dtype)


@_form_of("to.dtype")
def _to_dtype(
    tracker: ValueTracker, tensor: Tensor, dtype: torch.dtype, *args: Any, **kwargs: Any
) -> Any:
    if args or kwargs:
        return NotImplemented
    return tensor if tensor.dtype == dtype else compat.aten("_to_copy")(tensor, dtype=dtype)


# Selection by constants has a known shape.


def _integer_indices(tracker: ValueTracker, tensor: Tensor, indices: list[Any]) -> list[Any] | None:
    """The same indices without their constant masks. None if they have none."""
    result: list[Any] = []
    axis, has_changed = 0, False
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if is_mask and index.dim() and (mask := _constant(tracker, index)) is not None:
            if mask.shape != tensor.shape[axis : axis + mask.dim()]:
                raise IndexError(
                    f"The shape of the mask {list(mask.shape)} does not match the shape of the "
                    f"indexed tensor {list(tensor.shape)} at index {axis}"
                )
            result += mask.nonzero().unbind(1)
            has_changed = True
        else:
            result.append(index)
        axis += index.dim() if is_mask else 1
    return result if has_changed else None


@_form_of("index.Tensor")
def _index(tracker: ValueTracker, tensor: Tensor, indices: list[Any]) -> Any:
    integers = _integer_indices(tracker, tensor, indices)
    return NotImplemented if integers is None else aten.index.Tensor(tensor, integers)


@_form_of("index_put")
def _index_put(
    tracker: ValueTracker,
    tensor: Tensor,
    indices: list[Any],
    values: Tensor,
    accumulate: bool = False,
) -> Any:
    *skipped, mask = indices
    if mask is not None and mask.dtype == torch.bool and all(each is None for each in skipped):
        end = len(skipped) + mask.dim()
        if values.dim() == 0 and not accumulate and mask.shape == tensor.shape[len(skipped) : end]:
            mask = mask.reshape([*mask.shape, *[1] * (tensor.dim() - end)])
            return aten.where.self(mask, values.to(tensor.dtype), tensor)
    integers = _integer_indices(tracker, tensor, indices)
    if integers is None:
        return NotImplemented
    return aten.index_put.default(tensor, integers, values, accumulate)


@_form_of("masked_select")
def _masked_select(tracker: ValueTracker, tensor: Tensor, mask: Tensor) -> Any:
    if (known := _constant(tracker, mask)) is None:
        return NotImplemented
    tensor, known = torch.broadcast_tensors(torch.atleast_1d(tensor), known)
    return aten.index.Tensor(tensor, [known])


# Calls that need not be made, or whose kernels would be chosen by a device that is not theirs.


@_form_of("dropout")
def _dropout(tracker: ValueTracker, tensor: Tensor, p: float, train: bool) -> Any:
    return NotImplemented if train and p else tensor


@_form_of("all")
def _all(tracker: ValueTracker, tensor: Tensor) -> Any:
    """The micro-batches' answers to `any` add up."""
    return ~(~tensor).any() if tensor.dtype == torch.bool else NotImplemented


@_form_of("copy_")
def _copy(tracker: ValueTracker, tensor: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    source = source if source.shape == tensor.shape else source.expand(tensor.shape)
    copy = compat.aten("_to_copy")(source, dtype=tensor.dtype)
    if torch.is_grad_enabled() and tracker.covers_history(tensor):
        copy = copy.where(torch.tensor(True), tensor)  # so the old values get a gradient of zero
    tracker.write(tensor, tracker.value_of(copy), torch.is_grad_enabled())
    return tensor


@_form_of("batch_norm")
def _batch_norm(
    tracker: ValueTracker,
    tensor: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    arguments = tensor, weight, bias, mean, variance, training, momentum, eps
    if not tensor.numel():
        return NotImplemented
    if not training or mean is None or variance is None:
        return aten.native_batch_norm.default(*arguments)[0]
    result, _, _, *updated = compat.aten("_native_batch_norm_legit_functional")(*arguments)
    for statistic, new in zip((mean, variance), updated, strict=True):
        tracker.write(statistic, tracker.states.detached(tracker.value_of(new)), grad=False)
    return result


@_form_of("_conj.default")
def _conj(tracker: ValueTracker, tensor: Tensor) -> Any:
    return tensor.conj_physical()


@_form_of("_neg_view.default")
def _neg_view(tracker: ValueTracker, tensor: Tensor) -> Any:
    return tensor.neg()
