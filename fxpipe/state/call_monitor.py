"""A profile hook on a model's Python calls, for what neither tensors nor attributes show."""

from __future__ import annotations

import io
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

import torch

from fxpipe._torch import compat, patches
from fxpipe.ir.graph import SourceLine, Untraceable
from fxpipe.ir.sizes import Dim, expression
from fxpipe.state.call_stack import is_called_by_user
from fxpipe.state.code_origin import FXPIPE_FOLDER, TORCH_FOLDER, is_stdlib_code, is_user_code
from fxpipe.state.watcher import StateWatcher

ShadowedBuiltin = tuple[dict[str, Any], str]  # a Python module's globals, and a builtin's name

OPENS_A_FILE = "opens a file"
SEEDS_TORCH = "seeds torch's generator"
DROPS_PADDING = "zeroes its padding, but not when it is traced"
_EXTERNAL_EFFECTS: dict[object, str] = {
    print: "prints",
    open: OPENS_A_FILE,
    os.urandom: "draws random numbers in Python",
    **dict.fromkeys((time.time, time.perf_counter, time.monotonic), "reads the clock"),
    time.sleep: "sleeps",
}
_SWAP_TENSORS = torch.utils.swap_tensors.__code__
_SYMBOLIC_BOOL = torch.SymBool.__bool__.__code__
_SYMBOLIC_REPR = torch.SymInt.__repr__.__code__
_LOGGER_HANDLE = logging.Logger.handle.__code__


class CallMonitor:
    """Sees every Python and C call of this thread, through `sys.setprofile`.

    - It reports effects outside the model, such as printing or reading the clock, to `on_effect`.
    - When a function first runs, it has `state` watch the globals that the function mentions, and
      shadows those of the `builtins` that it uses.
    - It notes the conditions on symbolic sizes that the model branches on.
    """

    def __init__(
        self, state: StateWatcher, on_effect: Callable[[str], None], builtins: Mapping[str, Any]
    ) -> None:
        self._state = state
        self._on_effect = on_effect
        self._builtins = builtins
        self._seen: set[CodeType] = set()
        self._patches = ExitStack()
        self.shadowed: list[ShadowedBuiltin] = []
        self.user_namespaces: list[dict[str, Any]] = []  # the globals of the user code that has run
        # The shape environment does not have them all: `size > 1` leaves no guard there.
        self.size_conditions: dict[Dim, SourceLine] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Pauses the collector, whose callbacks and finalizers would pass for the model's code."""
        with (
            patches.paused_garbage_collection(),
            self._patches,
            self._state.hiding_iterators(),
            patches.profile_hook(self._hook),
        ):
            yield

    def pause(self) -> None:
        patches.set_profile_hook(None)

    def resume(self) -> None:
        patches.set_profile_hook(self._hook)

    def _hook(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "call":
            code = frame.f_code
            if code not in self._seen:
                self._on_first_call(code, frame.f_globals)
            if code is _LOGGER_HANDLE and is_called_by_user(frame.f_back):
                self._on_effect("writes to a log")
            elif code is _SYMBOLIC_REPR and is_called_by_user(frame.f_back):
                int(frame.f_locals["self"])  # specialises the size, so that its text is its number
            elif code is _SYMBOLIC_BOOL:
                self._note_size_condition(frame)
            elif code is _SWAP_TENSORS:  # which no mode sees, and no probe could undo
                raise Untraceable("swaps two tensors")
        elif event == "c_call":
            writes = callee.__name__ == "write" and isinstance(callee.__self__, io.IOBase)
            effect = "writes to a file" if writes else _EXTERNAL_EFFECTS.get(callee)
            if callee.__name__ == "manual_seed" and callee.__self__ is torch.default_generator:
                self._on_effect(SEEDS_TORCH)
            elif callee is torch.overrides.has_torch_function and _would_drop_padding(frame):
                self._on_effect(DROPS_PADDING)
            elif effect and is_called_by_user(frame):
                self._on_effect(effect)

    def _note_size_condition(self, frame: FrameType) -> None:
        caller = frame.f_back
        if caller and not caller.f_code.co_filename.startswith((FXPIPE_FOLDER, TORCH_FOLDER)):
            line = SourceLine(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
            self.size_conditions.setdefault(expression(frame.f_locals["self"]), line)

    def _on_first_call(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self._seen.add(code)
        file = code.co_filename
        if file.startswith((FXPIPE_FOLDER, TORCH_FOLDER)) or is_stdlib_code(file):
            return
        if namespace.get("__name__", "").startswith(("sympy", "torch.")):
            return
        if is_user_code(file) and code.co_name != "<module>" and "__spec__" in namespace:
            self._state.watch_code(code, namespace)
            self.user_namespaces.append(namespace)
        shadowed = [
            (namespace, name)
            for name, replacement in self._builtins.items()
            if name in code.co_names and namespace.get(name, replacement) is replacement
        ]
        self._patches.enter_context(patches.shadow_builtins(shadowed, self._builtins))
        self.shadowed += shadowed


class ProfileHookPaused:
    """Surrounds fxpipe's own Python, which a `CallMonitor` would slow down severalfold."""

    def __enter__(self) -> None:
        self._hook = sys.getprofile()
        patches.set_profile_hook(None)

    def __exit__(self, *exception: object) -> None:
        patches.set_profile_hook(self._hook)


def tensor_len(item: Any) -> Any:
    """Replaces `len`, which would turn a symbolic or tracked size into a plain number."""
    return item.shape[0] if isinstance(item, torch.Tensor) and item.dim() else len(item)


def _would_drop_padding(frame: FrameType) -> bool:
    """Whether `frame` is inference code, as in `nn.TransformerEncoder`, that switches to nested
    tensors unless it finds a torch function mode."""
    module = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
    if not isinstance(module, torch.nn.Module) or "to_padded_tensor" not in frame.f_code.co_names:
        return False
    with compat.without_torch_function():
        return not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))
