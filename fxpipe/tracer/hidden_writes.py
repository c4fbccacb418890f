"""Tells a probe's harness of the writes that no ATen operation shows."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxpipe.tracer.harness import Harness

_ASSIGNS_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_EXPOSE_MEMORY = (Tensor.numpy, Tensor.__array__, Tensor.data_ptr)


class HiddenWrites(TorchFunctionMode):
    """Sees `tensor.data = ...`, and memory that is handed to numpy or to a kernel."""

    def __init__(self, harness: Harness) -> None:
        super().__init__()
        self._harness = harness

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _ASSIGNS_DATA:
            with self._harness.may_rebind(args[0]):
                return func(*args)
        if func in _EXPOSE_MEMORY:
            self._harness.may_write(args[0])
        return func(*args, **(kwargs or {}))
