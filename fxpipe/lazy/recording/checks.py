"""Checks on lazy values that wait for the next evaluation, so that they cost no overlap."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxpipe.ir.graph import map_leaves
from fxpipe.lazy.graph import Value

aten = torch.ops.aten
_IF_FINITE: dict[Any, bool] = {
    aten.isfinite.default: True,
    aten.isnan.default: False,
    aten.isinf.default: False,
}
# As `torch.distributions` tests for NaN.
_WITH_ITSELF: dict[Any, bool] = {aten.eq.Tensor: True, aten.ne.Tensor: False}
_LONGEST_CONDITION = 8  # calls, from a test of finiteness to the flag that Python reads


class DeferredCheck(NamedTuple):
    """A call such as `_assert_async`, which is made once its values are known."""

    function: Callable[..., Any]
    arguments: Any  # (args, kwargs), with a `Value` for each tensor
    place: str

    def run(self, fetch: Callable[[Value], Tensor]) -> None:
        args, kwargs = map_leaves(lambda x: fetch(x) if isinstance(x, Value) else x, self.arguments)
        try:
            self.function(*args, **kwargs)
        except Exception as error:
            error.add_note(f"The check was made by {self.place}.")
            raise


class NotFinite(BaseException):
    """The model was told that its values are finite, and they are not. It has to run again."""


def if_finite(value: Value, device: torch.device, depth: int = 0) -> Tensor | None:
    """What a value will be if no tensor has an infinity or a NaN. None if that does not settle it.

    Many models guard against overflow in every layer, and waiting for each answer would leave no
    two layers to overlap.
    """
    if (call := value.call) is None or call.signature.random or depth > _LONGEST_CONDITION:
        return None
    compares_with_itself = len(call.inputs) == 2 and call.inputs[0] is call.inputs[1]
    flags = _WITH_ITSELF if compares_with_itself else _IF_FINITE
    if (flag := flags.get(call.signature.target)) is not None:
        return torch.full((), flag, device=device).expand(value.meta.shape)  # type: ignore[arg-type]
    inputs = []
    for each in call.inputs:
        if each.meta.dtype.is_floating_point:
            return None
        if (known := if_finite(each, device, depth + 1)) is None:
            return None
        inputs.append(known)
    return call.signature.run(inputs, device)[value.index] if inputs else None


def confirm(flag: Tensor, expected: bool) -> None:
    if bool(flag) != expected:
        raise NotFinite
