"""Finds the rank that caused a failure.

Each rank writes to the store what it was doing, and reads what the others have written. All draw
the same conclusion from that. A rank that writes nothing has died or been stopped.
"""

from __future__ import annotations

import json
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch.distributed as dist

from fxpipe.comm.backend import Aborted
from fxpipe.comm.channel import PeerTimeout

_STATUS_SECONDS = 2.0  # within which every living rank publishes its status
# Gloo closes a rank's connections when one of its waits times out, which is just before that rank
# publishes its status. So a closed connection means a death only after this many seconds.
_DEATH_SECONDS = 0.5
_POLL_SECONDS = 0.02


class RankFailure(RuntimeError):
    """Another process raised an error, died or stalled. `rank` says which."""

    def __init__(self, message: str, rank: int, status: RankStatus | None) -> None:
        super().__init__(message)
        self.rank = rank
        self.status = status  # None if that rank did not answer

    def __reduce__(self) -> Any:
        return type(self), (str(self), self.rank, self.status)


class RankTimeout(RankFailure, TimeoutError):  # type: ignore[misc]
    """Another process has sent nothing for the length of the timeout."""


@dataclass(frozen=True)
class RankStatus:
    """What a rank was doing when it failed, or learnt of a failure."""

    awaited_peer: int | None = None
    error: str | None = None  # that it raised itself
    kind: str | None = None  # that error's class
    module: str | None = None  # that the error names
    timeout: float | None = None  # after which it gave up waiting
    connection_error: str | None = None
    in_user_code: bool = False  # it was not inside a call of the pipeline

    @classmethod
    def of(cls, error: BaseException, awaited_peer: int | None, timeout: float) -> RankStatus:
        """The status of a rank whose operation has ended in `error`."""
        if isinstance(error, PeerTimeout):
            return cls(awaited_peer, timeout=timeout)
        if isinstance(error, Aborted):
            return cls(awaited_peer, connection_error=str(error))
        module = getattr(error, "module", None)
        return cls(
            error="".join(traceback.format_exception_only(error)).strip(),
            kind=type(error).__name__,
            module=module if isinstance(module, str) else None,
        )


class FailureDiagnosis:
    """Publishes this rank's status, and collects the others'.

    It does so in a thread, since the store may hang too.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, status: RankStatus) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._status = status
        self._statuses: Future[dict[int, RankStatus]] = Future()
        self._published = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fxpipe-diagnosis", daemon=True)
        self._thread.start()
        self._published.wait(_STATUS_SECONDS / 2)

    def _run(self) -> None:
        """Publishes and collects. A rank that has raised then waits until all have read why."""
        store = self._store
        began = time.monotonic()
        with suppress(RuntimeError):  # the store has gone with the process that held it
            store.set(f"status/{self._rank}", json.dumps(asdict(self._status)))
            self._published.set()
            self._statuses.set_result(self._collect_statuses(began))
            store.add("informed", 1)
            # An exit may take the store with it, and makes the launcher end the other ranks.
            while self._status.error and time.monotonic() < began + _STATUS_SECONDS:
                if store.add("informed", 0) == self._size:
                    break
                time.sleep(_POLL_SECONDS)

    def _collect_statuses(self, began: float) -> dict[int, RankStatus]:
        """Reads statuses until one has an error, every rank is accounted for, or time is up."""
        statuses = {self._rank: self._status}
        while (elapsed := time.monotonic() - began) < _STATUS_SECONDS:
            missing = set(range(self._size)) - statuses.keys()
            for rank in missing:
                if self._store.check([f"status/{rank}"]):
                    statuses[rank] = RankStatus(**json.loads(self._store.get(f"status/{rank}")))
            missing -= statuses.keys()
            if elapsed > _DEATH_SECONDS:
                missing -= {s.awaited_peer for s in statuses.values() if s.connection_error}
            if not missing or any(status.error for status in statuses.values()):
                break
            time.sleep(_POLL_SECONDS)
        return statuses

    def join(self) -> None:
        self._thread.join(_STATUS_SECONDS + 1)

    def result(self, describe: Callable[[int], str]) -> RankFailure:
        """The error to raise. `describe` names a rank in its message."""
        self.join()
        if self._statuses.done():
            statuses = self._statuses.result()
        else:  # The store does not answer. Unless a launcher holds it, rank 0 does.
            statuses = dict.fromkeys(range(1, self._size), self._status)
        return _find_cause(statuses, self._size, describe)


def _find_cause(
    statuses: Mapping[int, RankStatus], size: int, describe: Callable[[int], str]
) -> RankFailure:
    """Blames a rank that raised, or else one that is silent, or else one that waits for nobody."""
    ranks = sorted(statuses)
    for rank in ranks:
        if error := statuses[rank].error:
            return RankFailure(f"{describe(rank)} raised {error}", rank, statuses[rank])

    timeout = next((statuses[rank].timeout for rank in ranks if statuses[rank].timeout), None)
    awaited = {status.awaited_peer for status in statuses.values()}
    silent = [rank for rank in range(size) if rank not in statuses]
    busy = [rank for rank in ranks if statuses[rank].awaited_peer is None]
    # Where all wait for each other, the one that was given up on first is the best guess.
    given_up = [s.awaited_peer for s in statuses.values() if s.timeout and s.awaited_peer in ranks]
    suspects: list[Any] = silent or busy or given_up or ranks
    rank = next((rank for rank in suspects if rank in awaited), suspects[0])
    if timeout:
        if silent:
            state = "stopped"
        elif statuses[rank].in_user_code:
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
    cause = next((s.connection_error for s in statuses.values() if s.connection_error), "")
    return RankFailure(f"The connection to {describe(rank)} broke. {cause}", rank, statuses[rank])
