"""Tells a probe's harness of the writes that no ATen operation shows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxpipe.opaque.dispatch_log import DispatchLog
from fxpipe.opaque.module import OpaqueModule
from fxpipe.state.reachable import ReachableState
from fxpipe.tracer.autograd_functions import AutogradFunctionCall

_ASSIGNS_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_EXPOSE_MEMORY = (Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__)
_SMALL = 2**20  # elements; such a buffer is compared even if nothing is seen to get its memory


class HiddenWriteMode(TorchFunctionMode):
    """Sees `tensor.data = ...`, and memory that is handed to numpy or to a kernel."""

    def __init__(
        self, harness: DispatchLog, call: Callable[..., Any], operands: Iterable[Tensor]
    ) -> None:
        super().__init__()
        self._harness, self._operands = harness, operands
        self._code = call.callee if isinstance(call, OpaqueModule) else call
        self._code = call.function if isinstance(call, AutogradFunctionCall) else self._code
        self._has_seen_extension = False
        # Compiled code may have kept a pointer to one of these since the module was built.
        for module in self._code.modules() if isinstance(self._code, nn.Module) else ():
            for item in (*module.buffers(recurse=False), *vars(module).values()):
                if issubclass(type(item), Tensor) and item.numel() <= _SMALL:
                    harness.may_write(item)

    def before_extension(self) -> None:
        """A compiled function takes the pointers of whatever tensors it is given, unseen."""
        if not self._has_seen_extension:
            self._has_seen_extension = True
            for tensor in (*self._operands, *ReachableState({"": self._code}).tensors.values()):
                self._harness.may_write(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _ASSIGNS_DATA:
            with self._harness.may_rebind(args[0]):
                return func(*args)
        if func in _EXPOSE_MEMORY:
            self._harness.may_write(args[0])
        return func(*args, **(kwargs or {}))
