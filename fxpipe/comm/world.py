"""The processes of one job: their connections, what they tell each other, and their recovery."""

from __future__ import annotations

import atexit
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fxpipe._torch import compat
from fxpipe.comm import objects
from fxpipe.comm.backend import Aborted, Endpoint
from fxpipe.comm.c10d import process_groups
from fxpipe.comm.c10d.process_groups import as_timedelta
from fxpipe.comm.channel import Channel, WaitTracker
from fxpipe.comm.connections import Connections
from fxpipe.comm.failures.diagnosis import (
    FailureDiagnosis,
    PeerMonitor,
    RankFailure,
    RankStatus,
    interrupt,
)
from fxpipe.comm.sockets import shortest_way

T = TypeVar("T")
SETUP_TIMEOUT = 600.0  # seconds, at least, for work that happens once: starting, tracing, planning
_GRACE = 0.5  # seconds for an operation to end by itself when a peer has failed
_HOST = torch.device("cpu")


class Disagreement(ValueError):
    """The ranks were not given the same model, batch or call."""


def process_count() -> int:
    """How many processes the job has."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1))


class World:
    """One for each process, however many pipelines it has."""

    _current: World | None = None

    def __init__(self) -> None:
        self.rank, self.size, self._default = (
            dist.get_rank(),
            dist.get_world_size(),
            dist.group.WORLD,
        )
        self.operator = WaitTracker(self.rank, SETUP_TIMEOUT)
        self._meshes: dict[Any, Any] = {}  # torch caches by a mesh's value, so equal ones are one
        self._dropped: list[Connections] = []  # to be closed when no operation is under way
        self._session: _Session | None = None
        self._fatal: RankFailure | None = None
        self._callers: list[int] = []  # the threads of the operations under way, innermost last
        self._idle = threading.Condition()
        self._shared: BaseException | None = None  # raised on every rank, so none needs telling
        atexit.register(self._close)

    @classmethod
    def current(cls) -> World | None:
        world = cls._current
        alive = world and dist.is_initialized() and world._default is dist.group.WORLD
        return world if alive else None

    @classmethod
    def join(cls, device: torch.device) -> World:
        if not dist.is_initialized():
            process_groups.start_default_group(device)
            atexit.register(process_groups.end_default_group)
        if (world := cls.current()) is None:
            if cls._current:
                cls._current._close()
            world = cls._current = cls()
        return world

    @contextmanager
    def together(
        self, timeout: float = SETUP_TIMEOUT, describe: Callable[[int], str] = "Rank {}".format
    ) -> Iterator[None]:
        """Surrounds an operation that all ranks take part in. If it fails on one, it fails on all.

        That needs the operation to end with something that waits for the others, such as `gather`.
        """
        if self._fatal:
            raise self._fatal.with_traceback(None)
        outer, depth = self.operator.timeout, len(self._callers)
        if self._session is None:
            self._session = _Session(self, max(timeout, SETUP_TIMEOUT), describe)
        try:
            self.operator.timeout = timeout
            self._callers.append(threading.get_ident())
            yield
            self._leave(depth)
        except BaseException as error:
            self._leave(depth)
            if depth or error is self._shared:
                raise
            failure = self._fail(error, describe)
            if failure is None:
                raise
            raise failure from None
        finally:
            self.operator.timeout = outer
            if not depth:
                self._shared = None  # its traceback holds the pipeline
                self._close_dropped()

    def _leave(self, depth: int) -> None:
        with self._idle:
            del self._callers[depth:]
            self._idle.notify_all()

    @property
    def _live(self) -> _Session:
        assert self._session, "the ranks talk only inside `together`"
        return self._session

    @property
    def control(self) -> Channel:
        """Connects the hosts. `tell` and `gather` go through it."""
        return self._live.control

    @property
    def busy(self) -> bool:
        return bool(self._callers)

    @contextmanager
    def extended_timeout(self, seconds: float = SETUP_TIMEOUT) -> Iterator[None]:
        outer, self.operator.timeout = self.operator.timeout, max(self.operator.timeout, seconds)
        try:
            yield
        finally:
            self.operator.timeout = outer

    def gather(
        self, what: str, item: T, ranks: Sequence[int] | None = None, purpose: str = "control"
    ) -> list[T]:
        """Each rank's item. `what` reads like "calls train_step", and must be the same on all."""
        ranks = range(self.size) if ranks is None else ranks
        if len(ranks) == 1:
            return [item]
        port, peers = self._live.control, [rank for rank in ranks if rank != self.rank]
        answers = objects.listen(port, peers, purpose)
        objects.tell(port, peers, (what, item), purpose)
        said = dict(zip(peers, answers(), strict=True))
        port.flush()
        for peer, (theirs, _) in said.items():
            if theirs != what:
                raise Disagreement(
                    f"Rank {self.rank} {what} while rank {peer} {theirs}. Every rank must make "
                    "the same calls on the pipeline, in the same order."
                )
        return [item if rank == self.rank else said[rank][1] for rank in ranks]

    def tell(self, peer: int, item: Any) -> None:
        objects.tell(self._live.control, [peer], item)

    def hear(self, peer: int) -> Any:
        return objects.listen(self._live.control, [peer])()[0]

    def each(self, what: str, work: Callable[[], T], ranks: Sequence[int] | None = None) -> list[T]:
        """Every rank's result. If one refuses its input or its files, all raise that error."""
        outcome: tuple[Any, Exception | None]
        try:
            outcome = work(), None
        except (ValueError, TypeError, OSError) as error:
            if not objects.travels(error):
                raise
            outcome = None, error
        with self.extended_timeout():
            results, refusals = zip(*self.gather(what, outcome, ranks), strict=True)
        if refusal := outcome[1] or next(filter(None, refusals), None):
            self._shared = refusal if len(results) == self.size else None
            raise refusal
        return list(results)

    def decide(self, what: str, make: Callable[[], T], ranks: Sequence[int] | None = None) -> T:
        """The first rank does the work, and all get its result."""
        first = self.rank == (ranks[0] if ranks else 0)
        return self.each(what, make if first else lambda: None, ranks)[0]  # type: ignore[return-value]

    def connect(
        self,
        owner: object,
        backend: str,
        devices: tuple[torch.device, ...],
        own_devices: bool,
        transport: str,
        teams: Mapping[str, Sequence[int]],
    ) -> Connections:
        """New connections, which are closed when `owner` is dropped. All ranks ask together."""
        session = self._live
        if session.is_aborted:  # by another rank's failure, which this one has yet to raise
            raise Aborted
        name = f"connections/{next(session.serials)}"
        store = dist.PrefixStore(name, session.store)
        endpoint = Endpoint(self.rank, devices, store, f"{session.epoch}/{name}", own_devices)
        made = Connections(endpoint, backend, transport, teams, self.operator, session.link_failed)
        session.connections.add(made)
        weakref.finalize(owner, self._drop, weakref.ref(made)).atexit = False
        made.make_groups()
        return made

    def _drop(self, connections: weakref.ref[Connections]) -> None:
        """The garbage collector calls this at any time and in any thread, and closing may block."""
        if (found := connections()) is not None:
            self._dropped.append(found)
        if not self.busy and threading.current_thread() is threading.main_thread():
            self._close_dropped()

    def _close_dropped(self) -> None:
        while self._dropped:
            connections = self._dropped.pop()
            connections.close()
            if self._session:
                self._session.connections.discard(connections)

    def device_mesh(self, transport: str, kind: str, grid: Any, names: tuple[str, ...]) -> Any:
        """For DTensors. It outlives a pipeline, as the model does. All ranks ask together."""
        if (key := (transport, kind, repr(grid))) not in self._meshes:
            self._meshes[key] = process_groups.device_mesh(transport, kind, grid, names)
        return self._meshes[key]

    def _fail(self, error: BaseException, describe: Callable[[int], str]) -> RankFailure | None:
        """Tells the others. Returns what to raise if the error is only an echo of theirs."""
        session = self._live
        # After a link has failed, this rank's own code may have failed on what it delivered.
        status = session.link_status or RankStatus.of(
            error, self.operator.awaits, self.operator.timeout
        )
        inquiry = session.inquire(status)
        session.abort()
        self._session = self.operator.awaits = None
        if status.raised:
            inquiry.finish()
            return None
        failure = inquiry.verdict(describe)
        self._fatal = None if failure.status else failure
        return failure

    def _alarm(self, session: _Session) -> None:
        """Another rank has failed. Ends this one's operation, by ever firmer means."""

        def ended(seconds: float) -> bool:
            done = lambda: not self._callers or self._session is not session  # noqa: E731
            return self._idle.wait_for(done, seconds)

        with self._idle:
            stuck = not ended(_GRACE)
        session.inquire(RankStatus(self.operator.awaits, outside=not stuck))
        session.abort()
        with self._idle:
            if stuck and not ended(2 * _GRACE):
                interrupt(self._callers[-1])
                self._abort_meshes()

    def _abort_meshes(self) -> None:
        """In case the rank is stuck in one of DTensor's collectives."""
        while self._meshes:
            for group in self._meshes.popitem()[1].get_all_groups():
                if process_groups.is_gloo(group):  # torch times out the others by itself
                    process_groups.abort(group)

    def _close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()


class _Session:
    """The connections, from one failure to the next."""

    _epochs = itertools.count()

    def __init__(self, world: World, timeout: float, describe: Callable[[int], str]) -> None:
        self.epoch = epoch = next(self._epochs)
        self._world, rank, size = world, world.rank, world.size
        # A launcher keeps its store when it restarts the processes.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self.store = dist.PrefixStore(f"fxpipe/{attempt}/{epoch}", compat.default_store())
        self._meet(timeout, describe)
        endpoint = Endpoint(rank, (_HOST,) * size, self.store, "control")
        self.control = Channel(shortest_way(endpoint), world.operator)
        self.connections: set[Connections] = set()
        self.serials = itertools.count()
        self.link_status: RankStatus | None = None  # if a watchdog was the first to see a failure
        self._inquiry: FailureDiagnosis | None = None
        self._lock, self.is_aborted = threading.Lock(), False
        self.lifeline = PeerMonitor(self.store, rank, size, partial(world._alarm, self))

    def _meet(self, timeout: float, describe: Callable[[int], str]) -> None:
        keys, began = [f"here/{rank}" for rank in range(self._world.size)], time.monotonic()
        self.store.set(keys[self._world.rank], "")
        with suppress(RuntimeError):
            self.store.wait(keys, as_timedelta(timeout))
        if missing := [rank for rank, key in enumerate(keys) if not self.store.check([key])]:
            raise RankFailure(
                f"{describe(missing[0])} has not called the pipeline in "
                f"{time.monotonic() - began:.0f} s. Every rank must run the same script.",
                missing[0],
                None,
            )

    def inquire(self, status: RankStatus) -> FailureDiagnosis:
        """Comes before `abort`, so that a connection which closes without a word means a death."""
        with self._lock:
            world = self._world
            self._inquiry = self._inquiry or FailureDiagnosis(
                self.store, world.rank, world.size, status
            )
            return self._inquiry

    def link_failed(self, peer: int, error: Exception) -> None:
        self.link_status = RankStatus.of(error, peer, self._world.operator.timeout)
        self.inquire(self.link_status)
        self.abort()

    def abort(self) -> None:
        with self._lock:
            if not self.is_aborted:
                self.is_aborted = True
                self.lifeline.cut()
                self.control.backend.abort()
                for connections in list(self.connections):
                    connections.abort()

    def close(self) -> None:
        """As the process exits. A rank that waits for this one raises, and does not hold it up."""
        self.lifeline.close()
        self.control.backend.abort()
        for connections in list(self.connections):
            connections.close()
