"""A process's peak memory, as glibc and Linux count it."""

from __future__ import annotations

import ctypes
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_INTERVAL = 0.002  # seconds between samples
_HEAP_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _HEAP_FIELDS.split()]


libc = ctypes.CDLL(None)
libc.mallinfo2.restype = _Heap


class Meter:
    """Peaks in bytes, above what the process held when the meter was made."""

    def __init__(self) -> None:
        self._allocated, self._resident = _allocated(), _status()["RssAnon"]
        self.allocated = 0  # the most in use, during `sampling`

    @property
    def resident(self) -> int:
        """The most since `restart`. It includes what the allocator keeps without using it."""
        status = _status()
        return status["VmHWM"] - status["RssFile"] - self._resident

    def restart(self) -> None:
        release()
        Path("/proc/self/clear_refs").write_text("5")

    @contextmanager
    def sampling(self) -> Iterator[None]:
        done, samples = threading.Event(), [_allocated()]

        def watch() -> None:
            while not done.wait(_INTERVAL):
                samples.append(_allocated())

        (thread := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        self.allocated = max(samples) - self._allocated + _status()["RssShmem"]


def release() -> None:
    gc.collect()
    libc.malloc_trim(0)


def _allocated() -> int:
    heap = libc.mallinfo2()
    return heap.uordblks + heap.hblkhd


def _status() -> dict[str, int]:
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return {words[0][:-1]: 1024 * int(words[1]) for words in lines if words[-1] == "kB"}
