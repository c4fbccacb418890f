"""Tells a probe's `DispatchLog` of the writes to tensors that no ATen operation shows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxpipe.ir.graph import AutogradFunctionCall
from fxpipe.opaque.dispatch_log import DispatchLog
from fxpipe.opaque.module import OpaqueModule
from fxpipe.state.reachable import ReachableState

_ASSIGNS_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_EXPOSE_MEMORY = (Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__)
_SMALL_BUFFER = 2**20  # elements; such a buffer is compared even if nothing is seen to expose it


class HiddenWriteMode(TorchFunctionMode):
    """Sees `tensor.data = ...`, and memory that is handed to NumPy or to a kernel."""

    def __init__(
        self, log: DispatchLog, call: Callable[..., Any], operands: Iterable[Tensor]
    ) -> None:
        super().__init__()
        self._log = log
        self._operands = operands
        self._user_code = _user_code_of(call)
        self._has_seen_extension = False
        if isinstance(self._user_code, nn.Module):
            self._save_small_buffers(self._user_code)

    def before_extension(self) -> None:
        """Saves every tensor within reach, since a compiled extension takes pointers unseen."""
        if not self._has_seen_extension:
            self._has_seen_extension = True
            reachable = ReachableState({"": self._user_code})
            for tensor in (*self._operands, *reachable.tensors.values()):
                self._log.may_write(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _ASSIGNS_DATA:
            with self._log.may_rebind(args[0]):
                return func(*args)
        if func in _EXPOSE_MEMORY:
            self._log.may_write(args[0])
        return func(*args, **(kwargs or {}))

    def _save_small_buffers(self, root: nn.Module) -> None:
        """Compiled code may have kept a pointer to one of them since the module was built."""
        for module in root.modules():
            for item in (*module.buffers(recurse=False), *vars(module).values()):
                if issubclass(type(item), Tensor) and item.numel() <= _SMALL_BUFFER:
                    self._log.may_write(item)


def _user_code_of(target: Callable[..., Any]) -> Any:
    """The module, the function or the autograd function's class that a node's target runs."""
    if isinstance(target, OpaqueModule):
        return target.callee
    return target.function if isinstance(target, AutogradFunctionCall) else target
