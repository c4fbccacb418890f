"""Stops a thread that goes on computing after another rank has failed."""

import threading
from contextlib import suppress

from fxpipe._torch import patches
from fxpipe.comm.backend import Aborted


def interrupt(thread: int) -> None:
    """Raises `Aborted` in the thread of this identifier, when it next runs Python code."""
    # While a blocked thread has yet to take its exception, Python 3.11 spins in any other thread
    # that is being profiled, as the tracer's is. Taking one ourselves clears that state.
    with suppress(Aborted):
        for target in (thread, threading.get_ident()):
            patches.raise_in_thread(target, Aborted)
