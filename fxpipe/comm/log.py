"""Counts what the ranks exchange, and finds the one that the others wait for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tabulate import tabulate


class LogEntry(NamedTuple):
    """The totals of one rank's calls of one operation with one peer."""

    rank: int
    operation: str
    peer: int
    calls: int
    nbytes: int
    seconds: float  # for which the rank's thread was held up; for a receive, mostly waiting

    @property
    def bandwidth(self) -> float:
        """In bytes per second."""
        return self.nbytes / max(self.seconds, 1e-9)


@dataclass(repr=False)
class Log:
    """What `pipe.log_communication()` yields. It prints as a table."""

    # Calls, bytes and seconds, by rank, operation and peer.
    totals: dict[tuple[int, str, int], tuple[int, int, float]] = field(default_factory=dict)

    def add(self, rank: int, operation: str, peer: int, nbytes: int, seconds: float) -> None:
        key = rank, operation, peer
        calls, size, time = self.totals.get(key, (0, 0, 0.0))
        self.totals[key] = calls + 1, size + nbytes, time + seconds

    @property
    def entries(self) -> list[LogEntry]:
        return [LogEntry(*key, *total) for key, total in sorted(self.totals.items())]

    @property
    def waited(self) -> dict[int, float]:
        """The seconds that each rank spent on communication."""
        seconds: dict[int, float] = {}
        for entry in self.entries:
            seconds[entry.rank] = seconds.get(entry.rank, 0.0) + entry.seconds
        return seconds

    @property
    def straggler(self) -> int | None:
        """The rank that waited least, since the others were waiting for it."""
        waited = self.waited
        return min(waited, key=waited.__getitem__, default=None)

    def __repr__(self) -> str:
        if (straggler := self.straggler) is None:
            return "No messages."
        rows = [
            (*entry[:4], entry.nbytes / 2**20, entry.seconds * 1e3, entry.bandwidth / 2**20)
            for entry in self.entries
        ]
        headers = "rank", "operation", "peer", "count", "MiB", "ms", "MiB/s"
        waited = self.waited
        return (
            f"{tabulate(rows, headers, floatfmt='.2f')}\n\nThe straggler is rank {straggler}: it "
            f"waited {waited[straggler]:.3g} s, and others up to {max(waited.values()):.3g} s."
        )
