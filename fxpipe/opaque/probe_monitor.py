"""Stops a probe just before it does what could not be undone, such as writing a file."""

from __future__ import annotations

import builtins
import io
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, NoReturn

import torch

from fxpipe._torch import compat, patches
from fxpipe._torch.redirect import redirect_functions
from fxpipe.ir.graph import Untraceable
from fxpipe.opaque.declared.declaration import Declaration
from fxpipe.opaque.declared.libraries import flex_functions
from fxpipe.opaque.declared.registry import intercepting_declared
from fxpipe.state.call_monitor import OPENS_A_FILE, CallMonitor, tensor_len
from fxpipe.state.watcher import StateWatcher

_FILE = "writes to a file"
_NETWORK = "uses the network"
_QUEUE = "sends to another thread"
# The effects of compiled functions, by their module or class and their name.
_COMPILED_EFFECTS = {
    (owner, name): effect
    for effect, owners, names in [
        (_FILE, "posix", "write writev pwrite sendfile mkdir rename replace remove unlink rmdir"),
        (_FILE, "posix", "link symlink truncate ftruncate"),
        (_FILE, "_pickle Pickler writer ndarray", "dump writerow writerows tofile"),
        (_FILE, "Connection Cursor", "execute executemany executescript"),
        (_NETWORK, "socket SSLSocket", "connect connect_ex send sendall sendto sendmsg"),
        (_NETWORK, "_SSLSocket", "write"),
        (_QUEUE, "SimpleQueue", "put put_nowait"),
        ("starts a process", "posix _posixsubprocess", "system fork fork_exec posix_spawn"),
        ("ends a process", "posix", "_exit abort kill killpg"),
    ]
    for owner in owners.split()
    for name in names.split()
}
# The same for functions that are written in Python.
_PYTHON_EFFECTS = {
    ("torch.serialization", "save"): _FILE,
    ("safetensors.torch", "save_file"): _FILE,
    ("numpy.lib._npyio_impl", "save"): _FILE,
    ("pathlib", "write_text"): _FILE,
    ("pathlib", "write_bytes"): _FILE,
    ("queue", "put"): _QUEUE,
    ("multiprocessing.queues", "put"): _QUEUE,
}
# What these write is a cache of compiled code, which a second run only reads.
_COMPILERS = (
    *("importlib", "_frozen_importlib", "ctypes", *compat.COMPILER_MODULES),
    *("torch.utils.cpp_extension", "triton", "numba", "cupy", "tilelang", "cutlass"),
)
_EXPOSE_MEMORY = ("data_ptr", "numpy")
# Packages whose compiled functions check their arguments. Those of any other are extensions.
_CHECKED_PACKAGES = sys.stdlib_module_names | {"torch", "numpy"}


class ProbeMonitor(CallMonitor):
    """Raises `Untraceable` before a write to the outside world, or an unsafe call to a kernel."""

    def __init__(
        self, state: StateWatcher, fault: str | None, on_extension: Callable[[], None]
    ) -> None:
        """`fault` says why no kernel may be given this probe's arguments, if none may.
        `on_extension` is called before each call to a compiled extension."""
        super().__init__(state, self._note_effect, builtins={"len": tensor_len})
        self.saw_external_effect = False  # a harmless one, such as printing or reading the clock
        self.stopped_kernel = False
        self._fault = fault
        self._on_extension = on_extension
        self._refusal: BaseException | None = None
        self._suppressed_streams: tuple[Any, ...] = ()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """A refusal is raised again on leaving, in case the probed code has caught it."""
        with patches.redirect_stderr(io.StringIO()), self._checking_prints():
            self._suppressed_streams = sys.stdout, sys.stderr
            try:
                with (
                    intercepting_declared(self._call_declared),
                    redirect_functions([*flex_functions(), torch.cond], self._call_compiler),
                    super().installed(),
                ):
                    yield
            finally:
                if self._refusal:
                    raise self._refusal

    def _checking_prints(self) -> AbstractContextManager[None]:
        """Wraps `print`, since a profile hook cannot see its `file` argument."""
        original, thread = builtins.print, threading.get_ident()

        def checked(*args: Any, file: Any = None, **kwargs: Any) -> None:
            if threading.get_ident() == thread:
                if file is not None and file not in self._suppressed_streams:
                    self._refuse_effect(_FILE, sys._getframe(1))
                self.saw_external_effect = True
            original(*args, file=file, **kwargs)

        return patches.replace_print(checked)

    def _call_declared(self, declaration: Declaration, /, *args: Any, **kwargs: Any) -> Any:
        """Probed code may itself derive a kernel's arguments from made-up data."""
        with compat.without_torch_function(), compat.without_dispatch_modes():
            self._fault = self._fault or declaration.fault(args, kwargs)
        if self._fault:
            self._refuse_kernel()
        return declaration.apply(*args, **kwargs)

    def _call_compiler(self, function: Any, args: Any, kwargs: Any) -> Any:
        """These compile the functions that they are passed, which fails under a probe's modes."""
        self._refuse(f"calls {function.__name__}, which a probe cannot look into")

    def _note_effect(self, effect: str) -> None:
        if effect == OPENS_A_FILE:  # which may empty it
            self._refuse_effect(effect, sys._getframe())
        self.saw_external_effect = True

    def _hook(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "call":
            if effect := _PYTHON_EFFECTS.get((_module(frame), frame.f_code.co_name)):
                self._refuse_effect(effect, frame)
            if self._fault and _enters_kernel(frame):
                self._refuse_kernel()
        elif event == "c_call":
            if effect := self._compiled_effect(callee):
                self._refuse_effect(effect, frame)
            if self._fault and _is_compiled_kernel(callee):
                self._refuse_kernel()
            if _is_extension(callee):
                self._on_extension()
        else:
            return
        super()._hook(frame, event, callee)

    def _compiled_effect(self, callee: Any) -> str | None:
        owner, name = callee.__self__, callee.__name__
        if name in ("write", "writelines", "truncate") and isinstance(owner, io.IOBase):
            return None if owner in self._suppressed_streams else _FILE
        return _COMPILED_EFFECTS.get((callee.__module__ or type(owner).__name__, name))

    def _refuse_effect(self, effect: str, frame: FrameType | None) -> None:
        """Refuses it, unless a compiler lies between `frame` and the `Prober`."""
        while frame and (module := _module(frame)) != f"{__package__}.probe":
            # A compiled module calls the user's `forward` from a frame of the compiler's.
            if module.startswith(_COMPILERS) and module != compat.COMPILED_CALL_MODULE:
                return
            frame = frame.f_back
        self._refuse(f"{effect}, which a probe could not undo")

    def _refuse_kernel(self) -> NoReturn:
        self.stopped_kernel = True
        self._refuse(f"gives a kernel {self._fault}")

    def _refuse(self, reason: str) -> NoReturn:
        self._refusal = Untraceable(reason)
        raise self._refusal


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _enters_kernel(frame: FrameType) -> bool:
    """Whether a call begins a custom autograd function, a custom operator or a Triton launch."""
    module = _module(frame)
    if module == compat.OPERATORS_MODULE and frame.f_code.co_name == "__call__":
        return not str(frame.f_locals["self"]).startswith(("aten.", "prim.", "profiler."))
    return compat.inside_custom_function() or module.startswith("triton")


def _is_compiled_kernel(callee: Any) -> bool:
    """Whether a function belongs to an extension, or hands a tensor's memory to one."""
    if callee.__name__ in _EXPOSE_MEMORY:
        return isinstance(callee.__self__, torch.Tensor)
    return _is_extension(callee)


def _is_extension(callee: Any) -> bool:
    return (callee.__module__ or "torch").partition(".")[0] not in _CHECKED_PACKAGES
