"""This process's membership of a job: control messages, and recovery from a rank's failure."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from fxpipe.comm import objects
from fxpipe.comm.c10d import process_groups
from fxpipe.comm.channel import Channel, WaitTracker
from fxpipe.comm.connections import ConnectionOptions, Connections
from fxpipe.comm.failures.diagnosis import RankFailure, RankStatus
from fxpipe.comm.failures.interrupt import interrupt
from fxpipe.comm.group import SETUP_TIMEOUT
from fxpipe.comm.session import Session

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")
_GRACE = 0.5  # seconds for an operation to end by itself when a peer has failed


class Disagreement(ValueError):
    """The ranks were not given the same model, batch or call."""


def process_count() -> int:
    """How many processes the job has."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1))


class World:
    """All processes of the job. Each process has one, however many pipelines it has.

    The ranks communicate only inside `collective_section`. When one fails, every rank aborts its
    `Session`, and all raise an error that names that rank. The next section makes a new session.
    """

    _current: World | None = None

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.tracker = WaitTracker(self.rank, SETUP_TIMEOUT)
        self._default_group = dist.group.WORLD
        self._meshes: dict[Any, DeviceMesh] = {}  # torch caches by value, so equal ones are one
        self._dropped: list[Connections] = []  # to be closed when no section is open
        self._session: Session | None = None
        self._fatal: RankFailure | None = None  # a rank has died, so the job cannot recover
        self._open_sections: list[int] = []  # the thread of each, innermost last
        self._section_closed = threading.Condition()
        self._raised_everywhere: BaseException | None = None
        atexit.register(self._close)

    @classmethod
    def current(cls) -> World | None:
        """The world of torch's present default process group, if a pipeline has joined it."""
        world = cls._current
        if world and dist.is_initialized() and world._default_group is dist.group.WORLD:
            return world
        return None

    @classmethod
    def join(cls, device: torch.device) -> World:
        """The current world, or a new one. It initialises torch.distributed if need be."""
        if not dist.is_initialized():
            process_groups.start_default_group(device)
            atexit.register(process_groups.end_default_group)
        if (world := cls.current()) is None:
            if cls._current:
                cls._current._close()
            world = cls._current = cls()
        return world

    @contextmanager
    def collective_section(
        self, timeout: float = SETUP_TIMEOUT, describe: Callable[[int], str] = "Rank {}".format
    ) -> Iterator[None]:
        """Surrounds an operation that all ranks take part in. If it fails on one, it fails on all.

        For that it must end with something that waits for the others, such as `all_gather_object`.
        Sections may nest, and the outermost handles a failure.
        """
        if self._fatal:
            raise self._fatal.with_traceback(None)
        outer_timeout = self.tracker.timeout
        depth = len(self._open_sections)
        if self._session is None:
            self._session = Session(
                self.tracker,
                self.size,
                max(timeout, SETUP_TIMEOUT),
                describe,
                self._on_peer_failure,
            )
        try:
            self.tracker.timeout = timeout
            self._open_sections.append(threading.get_ident())
            yield
            self._leave_section(depth)
        except BaseException as error:
            self._leave_section(depth)
            if depth or error is self._raised_everywhere:
                raise
            failure = self._end_session(error, describe)
            if failure is None:
                raise
            raise failure from None
        finally:
            self.tracker.timeout = outer_timeout
            if not depth:
                self._raised_everywhere = None  # its traceback holds the pipeline
                self._close_dropped()

    def _leave_section(self, depth: int) -> None:
        with self._section_closed:
            del self._open_sections[depth:]
            self._section_closed.notify_all()

    def mark_raised_everywhere(self, error: BaseException) -> None:
        """Notes that every rank is about to raise `error`, so that it need not end the session."""
        self._raised_everywhere = error

    @property
    def is_busy(self) -> bool:
        """Whether a collective section is open."""
        return bool(self._open_sections)

    @contextmanager
    def extended_timeout(self, seconds: float = SETUP_TIMEOUT) -> Iterator[None]:
        """Gives the waits inside it at least so many seconds."""
        outer = self.tracker.timeout
        self.tracker.timeout = max(outer, seconds)
        try:
            yield
        finally:
            self.tracker.timeout = outer

    @property
    def _open_session(self) -> Session:
        assert self._session, "the ranks communicate only inside `collective_section`"
        return self._session

    @property
    def control(self) -> Channel:
        """The channel between the hosts, over gloo. It carries all Python objects."""
        return self._open_session.control

    def all_gather_object(
        self, what: str, item: T, ranks: Sequence[int] | None = None, purpose: str = "control"
    ) -> list[T]:
        """The item of each of `ranks`, by default all. Raises unless they pass the same `what`."""
        ranks = range(self.size) if ranks is None else ranks
        if len(ranks) == 1:
            return [item]
        control = self.control
        peers = [rank for rank in ranks if rank != self.rank]
        wait = objects.recv_objects(control, peers, purpose)
        objects.send_object(control, peers, (what, item), purpose)
        received = wait()
        control.flush()
        items = {self.rank: item}
        for peer, (their_call, their_item) in zip(peers, received, strict=True):
            if their_call != what:
                raise Disagreement(
                    f"Rank {self.rank} {what} while rank {peer} {their_call}. Every rank must make "
                    "the same calls on the pipeline, in the same order."
                )
            items[peer] = their_item
        return [items[rank] for rank in ranks]

    def connect(self, owner: object, options: ConnectionOptions) -> Connections:
        """New connections, which are closed when `owner` is dropped. All ranks ask together."""
        connections = self._open_session.add_connections(options)
        weakref.finalize(owner, self._drop, weakref.ref(connections)).atexit = False
        connections.connect_collectives()
        return connections

    def _drop(self, reference: weakref.ref[Connections]) -> None:
        """Closes connections now if that is safe, and otherwise when a section next ends.

        The garbage collector calls this at any time and in any thread, and closing may block.
        """
        if (connections := reference()) is not None:
            self._dropped.append(connections)
        if not self.is_busy and threading.current_thread() is threading.main_thread():
            self._close_dropped()

    def _close_dropped(self) -> None:
        while self._dropped:
            connections = self._dropped.pop()
            connections.close()
            if self._session:
                self._session.connections.discard(connections)

    def device_mesh(
        self, transport: str, device_type: str, grid: list[Any], names: tuple[str, ...]
    ) -> DeviceMesh:
        """A mesh for DTensors. It outlives a pipeline, as the model does. All ranks ask at once."""
        key = transport, device_type, repr(grid)
        if key not in self._meshes:
            self._meshes[key] = process_groups.device_mesh(transport, device_type, grid, names)
        return self._meshes[key]

    def _end_session(
        self, error: BaseException, describe: Callable[[int], str]
    ) -> RankFailure | None:
        """Aborts all ranks after `error`. Returns what to raise instead, if a peer caused it."""
        session = self._open_session
        tracker = self.tracker
        # After a link has failed, this rank's own code may have failed on what it delivered.
        status = session.link_status or RankStatus.of(error, tracker.awaited_peer, tracker.timeout)
        diagnosis = session.diagnose(status)
        session.abort()
        self._session = None
        tracker.awaited_peer = None
        if status.error:
            diagnosis.join()
            return None
        failure = diagnosis.result(describe)
        if failure.status is None:
            self._fatal = failure
        return failure

    def _on_peer_failure(self, session: Session) -> None:
        """Ends this rank's operation: it waits, then aborts, and then interrupts the thread."""

        def has_ended() -> bool:
            return not self._open_sections or self._session is not session

        with self._section_closed:
            is_stuck = not self._section_closed.wait_for(has_ended, _GRACE)
        session.diagnose(RankStatus(self.tracker.awaited_peer, in_user_code=not is_stuck))
        session.abort()
        with self._section_closed:
            if is_stuck and not self._section_closed.wait_for(has_ended, 2 * _GRACE):
                interrupt(self._open_sections[-1])
                self._abort_meshes()

    def _abort_meshes(self) -> None:
        """Frees a rank that is stuck in one of DTensor's collectives."""
        while self._meshes:
            for group in self._meshes.popitem()[1].get_all_groups():
                if process_groups.is_gloo(group):  # torch times out the others by itself
                    process_groups.abort(group)

    def _close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()
