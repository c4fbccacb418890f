"""When one process fails, every other learns of it quickly, and learns which it was.

Each process listens to its two neighbours on a line that is otherwise idle. A process that fails,
or dies, closes its lines; the neighbours close theirs, and so on round the ring. Then each writes
to the store what it was doing, and all draw the same conclusion from what they read there.
"""

from __future__ import annotations

import ctypes
import json
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch

from fxpipe.comm.backend import Aborted
from fxpipe.comm.c10d.process_groups import FOREVER, abort, as_timedelta, host_group
from fxpipe.comm.channel import PeerTimeout

ROLL_CALL = 2.0  # seconds within which every living rank says what it was doing


class RankFailure(RuntimeError):
    """Another process raised an error, died or stalled."""

    def __init__(self, message: str, rank: int, status: RankStatus | None) -> None:
        super().__init__(message)
        self.rank, self.status = rank, status  # no status: that rank did not answer

    def __reduce__(self) -> Any:
        return type(self), (str(self), self.rank, self.status)


class RankTimeout(RankFailure, TimeoutError):  # type: ignore[misc]
    pass


@dataclass(frozen=True)
class RankStatus:
    """What a rank was doing when it learnt of a failure."""

    awaits: int | None = None
    raised: str | None = None  # its own error
    kind: str | None = None  # that error's class
    module: str | None = None  # that the error names
    timeout: float | None = None  # after which it gave up waiting
    lost: str | None = None  # the transport's error
    outside: bool = False  # in the user's own code

    @classmethod
    def of(cls, error: BaseException, awaits: int | None, timeout: float) -> RankStatus:
        if isinstance(error, PeerTimeout):
            return cls(awaits, timeout=timeout)
        if isinstance(error, Aborted):
            return cls(awaits, lost=str(error))
        module = getattr(error, "module", None)
        text = "".join(traceback.format_exception_only(error)).strip()
        return cls(None, text, type(error).__name__, module if isinstance(module, str) else None)


class PeerMonitor:
    """Calls `on_break` once, in a thread of its own, when any rank has cut its line or died."""

    def __init__(self, store: Any, rank: int, size: int, on_break: Callable[[], None]) -> None:
        self._group = host_group(store, "lifeline", rank, size)
        self._on_break, self._once, self._speaking = on_break, threading.Lock(), threading.Lock()
        self._neighbours = {(rank - 1) % size, (rank + 1) % size} - {rank}
        self._threads = [
            threading.Thread(target=self._listen, args=(peer,), name="fxpipe-lifeline", daemon=True)
            for peer in self._neighbours
        ]
        for thread in self._threads:
            thread.start()

    def cut(self) -> None:
        """It says so as well, since a forked child, such as a data loader, keeps sockets open."""
        self._hang_up(failed=True)

    def close(self) -> None:
        """Says goodbye. A thread that is still inside gloo when Python exits would abort it."""
        self._hang_up(failed=not self._once.acquire(blocking=False))
        for thread in self._threads:
            thread.join(2 * ROLL_CALL)

    def _hang_up(self, failed: bool) -> None:
        word = torch.tensor([failed], device="cpu")
        for peer in self._neighbours if self._speaking.acquire(blocking=False) else ():
            with suppress(RuntimeError):
                self._group.send([word], peer, 0).wait(as_timedelta(ROLL_CALL / 4))
        abort(self._group)

    def _listen(self, peer: int) -> None:
        failed = torch.tensor([True], device="cpu")
        with suppress(RuntimeError):
            self._group.recv([failed], peer, 0).wait(FOREVER)
        if failed and self._once.acquire(blocking=False):
            self.cut()
            self._on_break()


class FailureDiagnosis:
    """One rank's part in finding the cause. It has a thread, since the store may hang too."""

    def __init__(self, store: Any, rank: int, size: int, status: RankStatus) -> None:
        self._store, self._rank, self._size, self.status = store, rank, size, status
        self._statuses: Future[dict[int, RankStatus]] = Future()
        self._published = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fxpipe-inquiry", daemon=True)
        self._thread.start()
        self._published.wait(ROLL_CALL / 2)

    def _run(self) -> None:
        store, deadline = self._store, time.monotonic() + ROLL_CALL
        statuses = {self._rank: self.status}
        with suppress(RuntimeError):  # the store has gone with the process that held it
            store.set(f"status/{self._rank}", json.dumps(asdict(self.status)))
            self._published.set()
            while time.monotonic() < deadline:
                gone = {status.awaits for status in statuses.values() if status.lost}
                for rank in set(range(self._size)) - statuses.keys():
                    if store.check([f"status/{rank}"]):
                        statuses[rank] = RankStatus(**json.loads(store.get(f"status/{rank}")))
                raised = any(status.raised for status in statuses.values())
                if raised or gone.union(statuses).issuperset(range(self._size)):
                    break
                time.sleep(0.02)
            self._statuses.set_result(statuses)
            store.add("informed", 1)
            # An exit may take the store with it, and makes the launcher end the other ranks.
            while self.status.raised and time.monotonic() < deadline:
                if store.add("informed", 0) == self._size:
                    break
                time.sleep(0.02)

    def finish(self) -> None:
        self._thread.join(ROLL_CALL + 1)

    def verdict(self, describe: Callable[[int], str]) -> RankFailure:
        self.finish()
        if self._statuses.done():
            return _judge(self._statuses.result(), self._size, describe)
        # The store does not answer. Unless a launcher holds it, rank 0 does.
        return _judge(dict.fromkeys(range(1, self._size), self.status), self._size, describe)


def _judge(
    statuses: Mapping[int, RankStatus], size: int, describe: Callable[[int], str]
) -> RankFailure:
    ranks = sorted(statuses)
    if raisers := [rank for rank in ranks if statuses[rank].raised]:
        status = statuses[raisers[0]]
        return RankFailure(f"{describe(raisers[0])} raised {status.raised}", raisers[0], status)

    timeout = next((statuses[rank].timeout for rank in ranks if statuses[rank].timeout), None)
    awaited = {status.awaits for status in statuses.values()}
    silent = [rank for rank in range(size) if rank not in statuses]
    busy = [rank for rank in ranks if statuses[rank].awaits is None]
    # Where all wait for each other, the one that was given up on first is the best guess.
    given_up = [s.awaits for s in statuses.values() if s.timeout and s.awaits in statuses]
    suspects: list[Any] = silent or busy or given_up or ranks
    rank = next((rank for rank in suspects if rank in awaited), suspects[0])
    if timeout:
        if silent:
            state = "stopped"
        elif statuses[rank].outside:
            state = "not calling the pipeline"
        else:
            state = "still at work" if busy else "waiting too, so a link may be stuck"
        message = (
            f"{describe(rank)} has sent nothing for {timeout:g} s. It is {state}. If a step can "
            "take that long, pass a larger timeout."
        )
        return RankTimeout(message, rank, statuses.get(rank))
    if silent:
        message = f"{describe(rank)} has exited or been killed. Its own log may say why."
        return RankFailure(message, rank, None)
    lost = next((status.lost for status in statuses.values() if status.lost), "")
    return RankFailure(f"The connection to {describe(rank)} broke. {lost}", rank, statuses[rank])


def interrupt(thread: int) -> None:
    """Raises `Aborted` in a thread, when it next runs Python code."""
    # While a blocked thread has yet to take its exception, Python 3.11 spins in any other thread
    # that is being profiled, as the tracer's is. Taking one ourselves clears that state.
    with suppress(Aborted):
        for target in (thread, threading.get_ident()):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(target), ctypes.py_object(Aborted)
            )
