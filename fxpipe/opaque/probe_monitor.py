"""Stops a probe just before it does what could not be undone."""

from __future__ import annotations

import builtins
import io
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from types import FrameType
from typing import Any, NoReturn

import torch

from fxpipe._torch import compat
from fxpipe.ir.graph import Untraceable
from fxpipe.state.call_monitor import CallMonitor
from fxpipe.state.watcher import StateWatcher

_FILE, _NETWORK, _QUEUE = "writes to a file", "uses the network", "sends to another thread"
# Compiled functions by their module or class, and their names.
_WRITERS = {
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
# The same for functions in Python, by their module.
_PYTHON_WRITERS = {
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
    *("importlib", "_frozen_importlib", "ctypes", "torch._dynamo", "torch._inductor"),
    *("torch.utils.cpp_extension", "triton", "numba", "cupy", "tilelang", "cutlass"),
)
_EXPOSE_MEMORY = ("data_ptr", "numpy")
_CHECKED = sys.stdlib_module_names | {"torch", "numpy"}


class ProbeMonitor(CallMonitor):
    """A monitor that refuses writes to the outside world, and calls to kernels if told to."""

    def __init__(
        self, state: StateWatcher, on_effect: Callable[[str], None], fault: str | None
    ) -> None:
        """`fault` says why no kernel may be given this probe's arguments."""
        super().__init__(state, self._hear)
        self._listener, self._fault = on_effect, fault
        self.stopped_kernel = False
        self.on_extension: Callable[[], None] = lambda: None  # is told before each call to one
        self._refusal: Untraceable | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """The refusal stands even if the probed code catches it."""
        with redirect_stderr(io.StringIO()), self._checking_prints():
            self._hushed = sys.stdout, sys.stderr
            try:
                with super().installed():
                    yield
            finally:
                if self._refusal:
                    raise self._refusal

    @contextmanager
    def _checking_prints(self) -> Iterator[None]:
        """A profile hook cannot see where `print` is told to write."""
        original, thread = builtins.print, threading.get_ident()

        def checked(*args: Any, file: Any = None, **kwargs: Any) -> None:
            if threading.get_ident() == thread:
                if file is not None and file not in self._hushed:
                    self._refuse_write(_FILE, sys._getframe(1))
                self._listener("prints")
            original(*args, file=file, **kwargs)

        builtins.print = checked  # type: ignore[assignment]
        try:
            yield
        finally:
            builtins.print = original

    def _hear(self, effect: str) -> None:
        if effect == "opens a file":  # which may empty it
            self._refuse_write(effect, sys._getframe())
        self._listener(effect)

    def _hook(self, frame: FrameType, event: str, callee: Any) -> None:
        if event in ("call", "c_call"):
            if effect := (self._compiled_write(callee) if callee else _python_write(frame)):
                self._refuse_write(effect, frame)
            if self._fault and (_is_compiled_kernel(callee) if callee else _enters_kernel(frame)):
                self.stopped_kernel = True
                self._refuse(f"gives a kernel {self._fault}")
            if callee and _is_extension(callee):
                self.on_extension()
        super()._hook(frame, event, callee)

    def _compiled_write(self, callee: Any) -> str | None:
        owner, name = callee.__self__, callee.__name__
        if name in ("write", "writelines", "truncate") and isinstance(owner, io.IOBase):
            return None if owner in self._hushed else _FILE
        return _WRITERS.get((callee.__module__ or type(owner).__name__, name))

    def _refuse_write(self, effect: str, frame: FrameType | None) -> None:
        """Looks at the calls from `frame` up to the probe's own."""
        while frame and (module := _module(frame)) != "fxpipe.opaque.probe":
            # A compiled module calls its `forward` from the frame that evaluates it.
            if module.startswith(_COMPILERS) and module != "torch._dynamo.eval_frame":
                return
            frame = frame.f_back
        self._refuse(f"{effect}, which a probe could not undo")

    def _refuse(self, reason: str) -> NoReturn:
        self._refusal = Untraceable(reason)
        raise self._refusal


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _python_write(frame: FrameType) -> str | None:
    return _PYTHON_WRITERS.get((_module(frame), frame.f_code.co_name))


def _enters_kernel(frame: FrameType) -> bool:
    """Whether a call begins a custom autograd function, a custom operator or a Triton launch."""
    module, name = _module(frame), frame.f_code.co_name
    if (module, name) == ("torch._ops", "__call__"):
        return not str(frame.f_locals["self"]).startswith(("aten.", "prim.", "profiler."))
    return compat.inside_custom_function() or module.startswith("triton")


def _is_compiled_kernel(callee: Any) -> bool:
    """Whether a function belongs to an extension, or hands a tensor's memory to one."""
    if callee.__name__ in _EXPOSE_MEMORY:
        return isinstance(callee.__self__, torch.Tensor)
    return _is_extension(callee)


def _is_extension(callee: Any) -> bool:
    return (callee.__module__ or "torch").partition(".")[0] not in _CHECKED
