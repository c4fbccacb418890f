"""The classes that parameters get when the model is spread over several processes.

A parameter stays the same object, so an optimizer that holds it stays valid, and only its class
changes: to `RemoteParameter` if another rank has its values, and otherwise to `LocalParameter`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import compat, patches

_REMEDY = (
    "Call pipe.full_state_dict() on every rank for all the weights, or pipe.state_dict() for this "
    "rank's."
)
# What a remote parameter supports, since it needs no values.
_PROPERTIES = (
    *("shape", "dtype", "device", "layout", "ndim", "itemsize", "nbytes", "requires_grad", "grad"),
    *("grad_fn", "is_leaf", "retains_grad", "output_nr", "is_cpu", "is_cuda", "is_meta", "is_xpu"),
    *("is_sparse", "is_nested", "is_quantized", "is_mkldnn", "grad_dtype"),
    *compat.METADATA_PROPERTIES,
)
_METHODS = (
    *("size", "dim", "numel", "nelement", "stride", "storage_offset", "element_size", "__len__"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_inference", "is_conj", "is_neg"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "untyped_storage"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "__hash__", "__dir__"),
    *compat.METADATA_METHODS,
)
# Of these, only one that changes nothing gets past the missing storage.
_CONVERSIONS = ("to", "cpu", "cuda", "float", "double", "half", "bfloat16")

_grad_access: ContextVar[Any] = ContextVar("grad_access", default=compat.without_torch_function)


class LocalParameter(nn.Parameter):
    """This rank's parameter. It refuses code that takes one rank's gradients for all of them."""

    original: type  # the class that it had

    @property
    def grad(self) -> Tensor | None:
        _check_grad_reader(sys._getframe(1))
        with _grad_access.get()():
            return Tensor.grad.__get__(self)  # type: ignore[union-attr]

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        with _grad_access.get()():
            Tensor.grad.__set__(self, grad)  # type: ignore[union-attr]


class RemoteParameter(LocalParameter):
    """Another rank's parameter: a shape with no storage. Loading a value into it does nothing."""

    location: str

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter of shape {list(self.shape)}: {self.location}"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "copy_" and is_remote(args[0]):
            return args[0]
        if name == "__set__" and args[0] is args[1]:  # `Module.to` that has nothing to change
            return None
        if reads_only_metadata(func) or name in _CONVERSIONS or func is torch.autograd.grad:
            with compat.without_torch_function():
                return func(*args, **(kwargs or {}))
        found = next(filter(is_remote, compat.tree_leaves((args, kwargs))))
        raise RuntimeError(f"{found.location}, and has no values here. {_REMEDY}")


class ReplacedParameter(RemoteParameter):
    """A parameter that the model no longer has. An optimizer that holds it would train nothing."""

    @property  # type: ignore[misc]
    def grad(self) -> Tensor | None:  # type: ignore[override]
        raise RuntimeError(
            f"{self.location}. Build the optimizer after auto_pipeline, from pipe.parameters()."
        )


patches.allow_foreach(LocalParameter)


def reads_only_metadata(func: Any) -> bool:
    """Whether a torch function works on a parameter whose values are elsewhere."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return func.__self__.__name__ in _PROPERTIES
    return name in _METHODS


@contextmanager
def showing_gradient_access() -> Iterator[None]:
    """Inside, torch function modes see `.grad` of these parameters, as they do that of others."""
    token = _grad_access.set(compat.without_subclass_functions)
    try:
        yield
    finally:
        _grad_access.reset(token)


def is_remote(tensor: Any) -> bool:
    return isinstance(tensor, RemoteParameter)


def has_values(tensor: Tensor) -> bool:
    """Whether all of a tensor can be read in this process."""
    return not (is_remote(tensor) or tensor.is_meta or compat.is_dtensor(tensor))


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor computes as torch's own do, wherever its values are."""
    return _original_class(tensor) in (Tensor, nn.Parameter) or compat.is_dtensor(tensor)


def make_local(parameter: nn.Parameter) -> None:
    """Marks a parameter as this rank's."""
    if _original_class(parameter) is nn.Parameter or is_remote(parameter):
        parameter.__class__ = _class_for(LocalParameter, _original_class(parameter))


def make_remote(parameter: nn.Parameter, location: str, device: torch.device) -> None:
    """Frees a parameter's memory. `location` reads like "fc.weight lives on rank 1"."""
    with compat.without_torch_function(), torch.inference_mode(False):
        blank = torch.empty_like(parameter, device=device, requires_grad=False)
        compat.drop_storage(blank, f"{location}, and has no values here. {_REMEDY}")
        parameter.grad = None
        if parameter.is_meta:  # `.data` cannot leave the meta device
            compat.swap_contents(parameter, blank.requires_grad_(parameter.requires_grad))
        else:
            parameter.data = blank
    parameter.__class__ = _class_for(RemoteParameter, _original_class(parameter))
    parameter.location = location  # type: ignore[attr-defined]


def replace_parameters(model: nn.Module, replacements: Mapping[nn.Parameter, nn.Parameter]) -> None:
    """Puts other parameters wherever the model has these, which are freed."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    for module in model.modules():
        for key, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old in replacements:
                setattr(module, key, replacements[old])
    for new in replacements.values():
        if type(new).grad is Tensor.grad:
            new.__class__ = _with_checked_grad(type(new))
    for old in replacements:
        if _original_class(old) is nn.Parameter and not old.is_meta:
            make_remote(old, f"{names[old]} was replaced when the model was sharded", old.device)
            old.__class__ = ReplacedParameter


def _original_class(tensor: Tensor) -> type:
    return tensor.original if isinstance(tensor, LocalParameter) else type(tensor)


@cache
def _class_for(state: type, original: type) -> type:
    """`state`, which is one of the classes above, combined with a parameter's own class."""
    if original is nn.Parameter:
        state.original = original  # type: ignore[attr-defined]
        return state
    return type(original.__name__, (state, original), {"original": original})


@cache
def _with_checked_grad(kind: type[Tensor]) -> type:
    """A subclass of a tensor class, such as DTensor, that has `LocalParameter`'s `grad`."""
    guarded = type(kind.__name__, (kind,), {"grad": LocalParameter.grad, "__slots__": ()})
    patches.allow_foreach(guarded)
    return guarded


def _check_grad_reader(frame: FrameType) -> None:
    """Refuses to show `.grad` to torch's utilities that would need every rank's gradients."""
    if compat.is_clipping_by_norm(frame):
        raise RuntimeError(
            "torch.nn.utils.clip_grad_norm_ sees only this rank's gradients, and would clip each "
            "rank by another norm. Call pipe.clip_grad_norm_(max_norm) on every rank."
        )
    scaler = compat.scaler_running_in(frame)
    if scaler is not None and not getattr(scaler, "spans_ranks", False):
        raise RuntimeError(
            "torch.amp.GradScaler sees only this rank's gradients, so an overflow would skip the "
            "step on some ranks and not on others. Use fxpipe.GradScaler in its place."
        )
