"""Lets code that was written for one device run on tensors that lie on several."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from fxpipe._torch import compat, patches
from fxpipe._torch.devices import device_guard
from fxpipe._torch.remote_parameters import has_values

_TAKES_ANY_DEVICE = {Tensor.to, Tensor.copy_, Tensor.type_as, Tensor.view_as, Tensor.expand_as}


class ColocateMode(TorchFunctionMode):
    """Moves each call's tensors to the device of the one it writes, or else of its parameter."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _colocated(func, args, kwargs or {})
        return func(*args, **kwargs)


class _CurrentDeviceMode(TorchFunctionMode):
    """Colocates too, and makes current the device of each call, and then that of its result."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _colocated(func, args, kwargs or {})
        _make_current((args, kwargs))
        result = func(*args, **kwargs)
        _make_current(result)
        return result


@contextmanager
def colocate_model_calls(device: torch.device) -> Iterator[None]:
    """`ColocateMode` for a whole model, which may launch kernels of its own on the current device.

    `device` is current at first. Afterwards the previous device is current again.
    """

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with compat.without_torch_function():
            args, kwargs = _colocated(function, args, kwargs)
            _make_current((args, kwargs))
        return patches.original_function_apply(function, *args, **kwargs)

    with device_guard(device), _CurrentDeviceMode(), patches.intercept_function_apply(apply):
        yield


def _tensors(item: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_aggregate(item, lambda leaf: found.append(leaf) if isinstance(leaf, Tensor) else None)
    return found


def _make_current(item: Any) -> None:
    """Makes current the device of the first accelerator tensor in `item`, if it has one."""
    for tensor in _tensors(item):
        if not (tensor.is_cpu or tensor.is_meta):
            torch.accelerator.set_device_index(tensor.device)
            return


def _colocated(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A call's arguments, on one device."""
    tensors = _tensors((args, kwargs))
    if len({tensor.device for tensor in tensors}) < 2 or func in _TAKES_ANY_DEVICE:
        return args, kwargs

    name = getattr(func, "__name__", "")
    writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    device = tensors[0].device if writes else max(tensors, key=_priority).device
    keeps_lengths = func in compat.TAKES_CPU_LENGTHS

    def move(item: Any) -> Any:
        if not isinstance(item, Tensor) or (keeps_lengths and item.dtype == torch.int64):
            return item
        # A weight with no values is met only while probing a model that is being planned.
        return torch.ones_like(item, device=device) if not has_values(item) else item.to(device)

    return map_aggregate((args, kwargs), move)


def _priority(tensor: Tensor) -> tuple[bool, ...]:
    """A call runs on the device of its tensor with the highest priority."""
    return has_values(tensor), isinstance(tensor, nn.Parameter), not tensor.is_cpu
