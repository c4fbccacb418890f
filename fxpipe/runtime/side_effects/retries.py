"""Undoes a call in which an opaque module did what no probe foresaw, and prepares the next attempt.

A module may return an unexpected shape, or have a side effect. The next trace then takes that into
account, usually by running the module on the whole batch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fxpipe._torch.export_support import ShapeError
from fxpipe.comm import RankFailure
from fxpipe.lazy.foreign.probed import ProbedCalls, UnforeseenCall
from fxpipe.opaque.module import ObservedEffects
from fxpipe.runtime.runners.runner import Runner
from fxpipe.runtime.side_effects.findings import EffectFinding, UnforeseenEffect
from fxpipe.runtime.side_effects.journal import EffectJournal
from fxpipe.tracer.cache import TraceCache

# A module whose effects are at least this many calls apart gets its micro-batches back in between.
_RARE_INTERVAL = 100
_RECOVERABLE = ShapeError, UnforeseenEffect, UnforeseenCall
_CALL_AGAIN = "Clear the gradients and call again: it will run on the whole batch."


class _Report(NamedTuple):
    """What one process has found in a failed attempt."""

    findings: dict[str, EffectFinding]  # by module
    wrong_shape: str | None  # the module that returned one
    repeatable: bool
    unforeseen: str | None = None  # the callee that has surprised a lazy call


class RetryPolicy:
    """Decides whether a failed call is tried again, and remembers the modules' side effects."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._calls = 0
        self._effects: dict[str, ObservedEffects] = {}  # by module
        self._last_seen: dict[str, int] = {}  # the number of the call with a module's last effect
        self._always_effectful: set[str] = set()
        # The rest is for the call under way.
        self.shown: Counter[str | None] = Counter()  # what it has printed or logged, by module
        self._effectful_now: set[str] = set()
        self._journal: EffectJournal | None = None
        self._repeatable = True

    @property
    def expected(self) -> dict[str, ObservedEffects]:
        """The modules that are to be traced as having effects."""
        paths = self._always_effectful | self._effectful_now
        return {path: self._effects[path] for path in sorted(paths)}

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Surrounds a call, with all its attempts."""
        self._calls += 1
        self.shown = Counter()
        try:
            yield
        finally:
            if self._journal:
                self._journal.close()
            self.begin_step(None, repeatable=True)
            self._effectful_now = set()

    def begin_step(self, journal: EffectJournal | None, repeatable: bool) -> None:
        """`repeatable`: the step will change nothing that its journal cannot undo."""
        self._journal = journal
        self._repeatable = repeatable

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Surrounds one attempt, and undoes what its journal has recorded if it fails."""
        try:
            yield
        except BaseException:
            if self._journal:
                self._journal.undo()
            raise

    def recover(self, error: BaseException, traces: TraceCache, probed: ProbedCalls) -> bool:
        """Learns from an attempt's error, with all processes. Returns whether to try again."""
        if not _is_recoverable(error):
            return False
        reports = self._gather_reports(error, self._journal, self._repeatable)
        wrong_shapes = [report.wrong_shape for report in reports if report.wrong_shape]
        for module in wrong_shapes:
            traces.report_wrong_shape(module)
        unforeseen = [report.unforeseen for report in reports if report.unforeseen]
        for callee in unforeseen:
            probed.distrust(callee)
        before = self.expected
        paths = self._learn(reports, self._journal)
        has_learnt = self.expected != before or bool(wrong_shapes or unforeseen)
        tries_again = has_learnt and all(report.repeatable for report in reports)
        if self._is_nested:
            error.add_note("Call the pipeline on this batch first: it will run the module whole.")
        elif not tries_again:
            self._always_effectful |= paths
            error.add_note(_CALL_AGAIN)
        self.begin_step(None, repeatable=True)
        return tries_again

    @contextmanager
    def after_the_call(self, journal: EffectJournal) -> Iterator[None]:
        """Surrounds a backward pass that the caller starts, which cannot be tried again."""
        try:
            yield
        except (UnforeseenEffect, RankFailure) as error:
            if _is_recoverable(error):
                journal.undo()
                reports = self._gather_reports(error, journal, repeatable=False)
                self._always_effectful |= self._learn(reports, journal)
                error.add_note(_CALL_AGAIN)
            raise

    @property
    def _is_nested(self) -> bool:
        """Whether the call is a part of a larger operation of the processes, such as `verify`."""
        return bool(self._runner.rounds and self._runner.rounds.groups.is_busy)

    def _gather_reports(
        self, error: BaseException, journal: EffectJournal | None, repeatable: bool
    ) -> list[_Report]:
        if self._is_nested:  # The others cannot be reached, so no process may learn anything.
            return [_Report({}, None, False)]
        own = _Report(
            findings=journal.findings if journal else {},
            wrong_shape=error.module if isinstance(error, ShapeError) else None,
            repeatable=repeatable and (not journal or journal.is_complete),
            unforeseen=error.callee if isinstance(error, UnforeseenCall) else None,
        )
        with self._runner.operation("recovers"):
            return self._runner.world.all_gather_object("tells what went wrong", own)

    def _learn(self, reports: list[_Report], journal: EffectJournal | None) -> set[str]:
        """Records the effects in these reports, and returns the modules that had them."""
        paths = set()
        for report in reports:
            for path, finding in report.findings.items():
                new = journal.effects(path, finding) if journal else ObservedEffects(finding.what)
                known = self._effects.get(path)
                self._effects[path] = new if known is None else known.joined(new)
                paths.add(path)
        for path in paths:
            is_frequent = self._calls - self._last_seen.get(path, -_RARE_INTERVAL) < _RARE_INTERVAL
            has_no_overlap_to_lose = journal is not None and path not in journal.pure
            if is_frequent or has_no_overlap_to_lose:
                self._always_effectful.add(path)
            self._last_seen[path] = self._calls
        self._effectful_now |= paths
        return paths


def _is_recoverable(error: BaseException) -> bool:
    """Whether an opaque module has contradicted its probes, on this rank or on another."""
    if isinstance(error, RankFailure):
        return bool(error.status and error.status.kind in [kind.__name__ for kind in _RECOVERABLE])
    return isinstance(error, _RECOVERABLE)
