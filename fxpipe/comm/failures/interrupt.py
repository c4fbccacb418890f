"""Stops a thread that goes on computing after another rank has failed."""

import ctypes
import threading
from contextlib import suppress

from fxpipe.comm.backend import Aborted


def interrupt(thread: int) -> None:
    """Raises `Aborted` in the thread of this identifier, when it next runs Python code."""
    # While a blocked thread has yet to take its exception, Python 3.11 spins in any other thread
    # that is being profiled, as the tracer's is. Taking one ourselves clears that state.
    with suppress(Aborted):
        for target in (thread, threading.get_ident()):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(target), ctypes.py_object(Aborted)
            )
