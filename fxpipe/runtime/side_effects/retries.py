"""Undoes a call in which an opaque module did what no probe foresaw, and prepares the next try."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fxpipe._torch.export_support import ShapeError
from fxpipe.comm import RankFailure
from fxpipe.opaque.module import ObservedEffects
from fxpipe.runtime.runners.threads import ThreadRunner
from fxpipe.runtime.side_effects.findings import EffectFinding, UnforeseenEffect
from fxpipe.runtime.side_effects.journal import EffectJournal
from fxpipe.tracer.cache import TraceCache

_RARE = 100  # calls between two effects of a module, for it to get its micro-batches back
_SURPRISES = ShapeError, UnforeseenEffect


class _Report(NamedTuple):
    """What one process has found."""

    findings: dict[str, EffectFinding]
    misshapen: str | None  # the module
    repeatable: bool


class RetryPolicy:
    def __init__(self, runner: ThreadRunner) -> None:
        self._crew = runner
        self.journal: EffectJournal | None = None  # of the call under way
        self.repeatable = True  # that call has changed nothing that its journal cannot undo
        self.shown: Counter[str | None] = Counter()  # what it has printed or logged, by module
        self._calls = 0
        self._known: dict[str, ObservedEffects] = {}  # by module
        self._seen_at: dict[str, int] = {}
        self._lasting: set[str] = set()
        self._now: set[str] = set()  # have effects in this call, and perhaps in no other

    @property
    def expected(self) -> dict[str, ObservedEffects]:
        """The modules that are to be traced as having effects."""
        return {path: self._known[path] for path in sorted(self._lasting | self._now)}

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Surrounds a call, with all its tries."""
        self._calls, self.shown = self._calls + 1, Counter()
        try:
            yield
        finally:
            if self.journal:
                self.journal.close()
            self.journal, self.repeatable, self._now = None, True, set()

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Surrounds one try, and undoes what its journal has if it fails."""
        try:
            yield
        except BaseException:
            if self.journal:
                self.journal.undo()
            raise

    def recover(self, error: BaseException, traces: TraceCache) -> bool:
        """Returns whether to try the call again."""
        if not _is_surprise(error):
            return False
        reports = self._compare(error, self.journal, self.repeatable)
        for module in filter(None, (report.misshapen for report in reports)):
            traces.report_wrong_shape(module)
        before = self.expected
        paths = self._learn(reports, self.journal)
        has_learnt = self.expected != before or any(report.misshapen for report in reports)
        again = has_learnt and all(report.repeatable for report in reports)
        if self._crew.is_busy:
            error.add_note("Call the pipeline on this batch first: it will run the module whole.")
        elif not again:
            self._lasting |= paths
            error.add_note("Clear the gradients and call again: it will run on the whole batch.")
        self.journal, self.repeatable = None, True
        return again

    @contextmanager
    def after_the_call(self, journal: EffectJournal) -> Iterator[None]:
        """Surrounds a backward pass that the caller starts, which cannot be tried again."""
        try:
            yield
        except (UnforeseenEffect, RankFailure) as error:
            if _is_surprise(error):
                journal.undo()
                self._lasting |= self._learn(self._compare(error, journal, False), journal)
                error.add_note(
                    "Clear the gradients and call again: it will run on the whole batch."
                )
            raise

    def _compare(
        self, error: BaseException, journal: EffectJournal | None, clean: bool
    ) -> list[_Report]:
        misshapen = error.module if isinstance(error, ShapeError) else None
        findings = dict(journal.findings) if journal else {}
        ours = _Report(findings, misshapen, clean and (not journal or journal.is_complete))
        if self._crew.is_busy:  # the other processes cannot be reached, and must not fall behind
            return [_Report({}, None, False)]
        with self._crew.operation("recovers"):
            return self._crew.gather("tells what went wrong", ours)

    def _learn(self, reports: list[_Report], journal: EffectJournal | None) -> set[str]:
        found = [entry for report in reports for entry in report.findings.items()]
        for path, finding in found:
            effects = journal.effects(path, finding) if journal else ObservedEffects(finding.what)
            self._known[path] = (
                self._known[path].joined(effects) if path in self._known else effects
            )
        paths = {path for path, _ in found}
        self._lasting |= {p for p in paths if self._calls - self._seen_at.get(p, -_RARE) < _RARE}
        self._lasting |= paths - journal.pure if journal else set()  # which costs them nothing
        self._seen_at |= dict.fromkeys(paths, self._calls)
        self._now |= paths
        return paths


def _is_surprise(error: BaseException) -> bool:
    """Whether an opaque module has belied its probes, on this rank or another."""
    if isinstance(error, RankFailure):
        return bool(error.status and error.status.kind in [kind.__name__ for kind in _SURPRISES])
    return isinstance(error, _SURPRISES)
