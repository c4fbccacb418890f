"""Lets code that was written for one device run on tensors that lie on several."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from fxpipe import torch_internals as internals
from fxpipe.absent import has_values

_TAKES_ANY_DEVICE = {Tensor.to, Tensor.copy_, Tensor.type_as, Tensor.view_as, Tensor.expand_as}


class Colocate(TorchFunctionMode):
    """Brings each call's tensors together: at the one it writes, else at its parameter."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors: list[Tensor] = []
        map_aggregate((args, kwargs), lambda a: tensors.append(a) if isinstance(a, Tensor) else a)
        if len({tensor.device for tensor in tensors}) < 2 or func in _TAKES_ANY_DEVICE:
            return func(*args, **kwargs)

        name = getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        device = tensors[0].device if writes else max(tensors, key=_pull).device
        keeps_lengths = func in internals.TAKES_CPU_LENGTHS

        def move(item: Any) -> Any:
            if not isinstance(item, Tensor) or (keeps_lengths and item.dtype == torch.int64):
                return item
            # A weight with no values is met only while probing a model that is being planned.
            return torch.ones_like(item, device=device) if not has_values(item) else item.to(device)

        args, kwargs = map_aggregate((args, kwargs), move)
        return func(*args, **kwargs)


def _pull(tensor: Tensor) -> tuple[bool, ...]:
    return has_values(tensor), isinstance(tensor, nn.Parameter), not tensor.is_cpu
