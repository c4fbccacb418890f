"""Every change that fxpipe makes to state that the whole process shares.

While a model is traced, probed or replayed:
    `autograd.Function.apply`       intercept_function_apply (other threads pass through)
    builtins in a model's globals   shadow_builtins (on real values each acts as the builtin)
    this thread's profile hook      profile_hook, set_profile_hook
While a model is recorded lazily:
    `autograd.Function.apply`       intercept_function_apply
    some functions' `__code__`      `redirect.py`: declared functions, custom functions' `forward`
    `torch.compile`'s stance        suspend_compilation (other threads' code runs uncompiled too)
While an opaque module is probed (these reach other threads too):
    stdout, warnings, logging       suppress_output
    stderr, `builtins.print`        redirect_stderr, replace_print
While a step runs:
    `autograd.Function.apply`       intercept_function_apply, if the model runs unsplit
    stdout, stderr, `Logger.handle` filter_output, if the step runs the user's code
    `torch.random.default_generator` set_default_generator, while the user's code draws in threads
    this thread's profile hook      profile_hook, during the first call of such code
    `torch.compile`'s settings      compiler_settings, while a compiled stage runs forward
For a moment:
    the garbage collector           paused_garbage_collection (one run of a model's Python under
                                    tracing, a probe or a replay; reading a file);
                                    unfrozen_heap (looking for thread-local objects)
    torch's default thread count    set_thread_count, while a worker thread starts
    a hook on new parameters        on_parameter_registration, while building on the meta device
    environment variables           environment, while an NCCL group is made
    this thread's scheduling policy batch_scheduled_threads, while a gloo group is made
    a warnings filter               ignore_warnings, during an ONNX export
    an exception in another thread  raise_in_thread, after a rank has failed
Until the object that needs it is gone:
    a hook on all optimizers        before_optimizer_steps, from moving weights to their next step
    `linecache`                     register_source, for each generated module
For good:
    torch's lists of tensor types   allow_foreach, for the classes of parameters under torchrun
    `nn.utils.get_total_norm`       replace_total_norm, once a model is spread over processes
In the `fxpipe` command only, which owns its process:
    stdout, warnings, logging       suppress_output, redirect_stdout
    environment variables           set_environment
    `sys.path`, `modules`, `argv`   importing_script

`rng.py` also reseeds the global generators, and puts their states back. Changes to the user's own
model are not global, and are made elsewhere: its weights (`functional_call.py`), the class of its
parameters (`remote_parameters.py`), and while tracing its modules' calls and some attributes
(`tracer/replay/overrides.py`, `state/watcher.py`).

Functions here import torch themselves, so that `fxpipe --help` need not.
"""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import gc
import io
import linecache
import logging
import os
import sys
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from torch import Tensor
    from torch.utils.hooks import RemovableHandle

ApplyHandler = Callable[..., Any]  # takes a custom function's class, then the call's arguments
OutputFilter = Callable[[FrameType], bool]  # says whether to drop what a frame writes

# For the patches that several threads may hold at once. A profile hook may patch meanwhile.
_lock = threading.RLock()


# Custom autograd functions

_apply_handlers: dict[int, list[ApplyHandler]] = {}  # by thread, innermost last


@contextmanager
def intercept_function_apply(handler: ApplyHandler) -> Iterator[None]:
    """Sends this thread's calls of custom autograd functions, which no mode sees, to `handler`."""
    from torch.autograd import Function

    thread, original = threading.get_ident(), _torchs_apply()
    with _lock:
        _apply_handlers.setdefault(thread, []).append(handler)
        Function.apply = classmethod(_intercepted_apply)  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        with _lock:
            _apply_handlers[thread].pop()
            if not _apply_handlers[thread]:
                del _apply_handlers[thread]
            if not _apply_handlers:
                Function.apply = original  # type: ignore[method-assign]


def original_function_apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function.apply` as torch defines it, bypassing any handler."""
    return _torchs_apply().__get__(None, function)(*args, **kwargs)


@cache
def _torchs_apply() -> Any:
    from torch.autograd import Function

    return vars(Function)["apply"]


def _intercepted_apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    handlers = _apply_handlers.get(threading.get_ident())
    return (handlers[-1] if handlers else original_function_apply)(function, *args, **kwargs)


# Builtins

_shadow_counts: Counter[tuple[int, str]] = Counter()  # two threads may each be running a model


@contextmanager
def shadow_builtins(
    places: Iterable[tuple[dict[str, Any], str]], replacements: Mapping[str, Any]
) -> Iterator[None]:
    """Sets `namespace[name] = replacements[name]` for each place, as `torch.fx.wrap` does.

    A name that the namespace defines for itself is left alone.
    """
    namespaces = {(id(namespace), name): namespace for namespace, name in places}
    with _lock:
        for key, namespace in namespaces.items():
            _shadow_counts[key] += 1
            namespace.setdefault(key[1], replacements[key[1]])
    try:
        yield
    finally:
        with _lock:
            for key, namespace in namespaces.items():
                _shadow_counts[key] -= 1
                if not _shadow_counts[key]:
                    del _shadow_counts[key]
                    if namespace.get(key[1]) is replacements[key[1]]:
                        del namespace[key[1]]


@contextmanager
def replace_print(function: Callable[..., None]) -> Iterator[None]:
    original = builtins.print
    builtins.print = function
    try:
        yield
    finally:
        builtins.print = original


# The profile hook

# Not a wrapper, because a hook would see the wrapper's own call and return.
set_profile_hook = sys.setprofile


@contextmanager
def profile_hook(hook: Callable[[FrameType, str, Any], Any] | None) -> Iterator[None]:
    """Installs `hook` in this thread, and then restores the previous one."""
    previous: Any = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile's hook is an object that has to put itself back
            previous.enable()


# Printing, logging and warnings

redirect_stdout = contextlib.redirect_stdout
redirect_stderr = contextlib.redirect_stderr

_LOGGER_HANDLE = logging.Logger.handle
_output_filters: list[OutputFilter] = []


@contextmanager
def suppress_output(prints: TextIO | None = None) -> Iterator[None]:
    """Drops all warnings and log records. What is printed goes to `prints`, or nowhere."""
    level = logging.root.manager.disable
    with redirect_stdout(prints or io.StringIO()), ignore_warnings():
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(level)


@contextmanager
def ignore_warnings(message: str = "") -> Iterator[None]:
    """Drops the warnings that begin with the regular expression `message`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message)
        yield


@contextmanager
def filter_output(drops: OutputFilter) -> Iterator[None]:
    """Asks `drops` about everything that any thread prints or logs."""
    with _lock:
        if not _output_filters:
            sys.stdout, sys.stderr = _filtered(sys.stdout), _filtered(sys.stderr)
            logging.Logger.handle = _filtered_handle  # type: ignore[method-assign,assignment]
        _output_filters.append(drops)
    try:
        yield
    finally:
        with _lock:
            _output_filters.remove(drops)
            if not _output_filters:
                sys.stdout, sys.stderr = _unfiltered(sys.stdout), _unfiltered(sys.stderr)
                logging.Logger.handle = _LOGGER_HANDLE  # type: ignore[method-assign]


class _FilteredStream:
    """A text stream that drops what an output filter rejects."""

    def __init__(self, stream: TextIO) -> None:
        self.__wrapped__ = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def write(self, text: str) -> int:
        return len(text) if _is_dropped(sys._getframe(1)) else self.__wrapped__.write(text)


def _filtered(stream: TextIO | None) -> Any:
    return None if stream is None else _FilteredStream(stream)


def _unfiltered(stream: Any) -> Any:
    return stream.__wrapped__ if isinstance(stream, _FilteredStream) else stream


def _filtered_handle(logger: logging.Logger, record: logging.LogRecord) -> None:
    if not _is_dropped(sys._getframe(1)):
        _LOGGER_HANDLE(logger, record)


def _is_dropped(frame: FrameType) -> bool:
    return any(drops(frame) for drops in dict.fromkeys(_output_filters))


# Torch's global state


def set_default_generator(generator: Any) -> None:
    """Chooses what `torch.get_rng_state`, `set_rng_state` and `manual_seed` act on for the CPU."""
    import torch

    torch.random.default_generator = generator


def set_thread_count(count: int) -> None:
    """Sets this thread's number of intra-op threads, which is also the default for new threads."""
    import torch

    torch.set_num_threads(count)


@contextmanager
def compiler_settings() -> Iterator[None]:
    """Allows more recompilations, and a retained graph: a stage meets more shapes and modes than
    a model does."""
    from fxpipe._torch.compat import compiler_configs

    dynamo, aot_autograd = compiler_configs()
    with dynamo.patch(recompile_limit=32), aot_autograd.patch(donated_buffer=False):
        yield


_suspensions: list[contextlib.ExitStack] = []  # the first holds the stance


@contextmanager
def suspend_compilation() -> Iterator[None]:
    """Makes compiled functions run as they are written."""
    import torch

    with _lock:
        _suspensions.append(stack := contextlib.ExitStack())
        if len(_suspensions) == 1:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
    try:
        yield
    finally:
        with _lock:
            _suspensions.pop().close()


def allow_foreach(cls: type[Tensor]) -> None:
    """Lets optimizers and clipping use their multi-tensor kernels on a tensor subclass."""
    from fxpipe._torch.compat import FOREACH_TYPE_LISTS

    for types in FOREACH_TYPE_LISTS:
        types.append(cls)


def replace_total_norm(function: Callable[..., Tensor]) -> None:
    """Replaces the body of `get_total_norm`, even for code that has imported it by name."""
    from fxpipe._torch.compat import total_norm_cell

    total_norm_cell().cell_contents = function


def before_optimizer_steps(hook: Callable[..., Any]) -> RemovableHandle:
    """Calls `hook(optimizer, args, kwargs)` before each step of every optimizer."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    return register_optimizer_step_pre_hook(hook)


def on_parameter_registration(hook: Callable[..., Any]) -> RemovableHandle:
    """Lets `hook(module, name, parameter)` replace each parameter that any module registers."""
    from torch.nn.modules.module import register_module_parameter_registration_hook

    return register_module_parameter_registration_hook(hook)


# The interpreter and the process


@contextmanager
def paused_garbage_collection() -> Iterator[None]:
    """Turns the cyclic collector off. What is made meanwhile stays in its youngest generation."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def unfrozen_heap() -> Iterator[None]:
    """Shows the collector what the user's `gc.freeze` has hidden, and then freezes it again."""
    gc.unfreeze()
    try:
        yield
    finally:
        gc.freeze()


def set_environment(settings: Mapping[str, str]) -> None:
    os.environ.update(settings)


@contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables, and then restores them."""
    previous = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, setting in previous.items():
            if setting is None:
                del os.environ[name]
            else:
                os.environ[name] = setting


@contextmanager
def batch_scheduled_threads() -> Iterator[None]:
    """Threads that this one starts meanwhile do not push others off a core when they wake."""
    is_usual = hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER
    with contextlib.ExitStack() as stack:
        if is_usual:
            with contextlib.suppress(OSError):  # a sandbox may refuse
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def raise_in_thread(thread: int, error: type[BaseException]) -> None:
    """Raises `error` in the thread with this identifier, when it next runs Python code."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))


def register_source(file: str, text: str, owner: object) -> None:
    """Lets tracebacks quote generated code, for as long as `owner` lives."""
    linecache.cache[file] = 0, None, text.splitlines(keepends=True), file
    weakref.finalize(owner, linecache.cache.pop, file, None)


@contextmanager
def importing_script(module: ModuleType, path: Path) -> Iterator[None]:
    """Makes a script and its folder importable for good, and hides our arguments while it runs."""
    sys.path.insert(0, str(path.parent.resolve()))
    sys.modules[module.__name__] = module
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        yield
    finally:
        sys.argv = arguments
