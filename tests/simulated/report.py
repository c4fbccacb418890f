"""Collects what the detectors find, with the source line that caused it."""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tests.simulated.build import TORCH, native

_HERE = Path(__file__).parent
_LIBRARIES = str(TORCH) + "/", str(Path(contextmanager.__code__.co_filename).parent / "contextlib")
_SHOWN = 20  # different findings in an error message
_watching = []  # innermost last


class Entry(NamedTuple):
    kind: str
    text: str
    line: str  # "fxpipe/runtime/stages.py:83", the innermost one outside torch

    def __str__(self):
        return f"{self.line}: {self.kind}: {self.text}"


@dataclass
class Report:
    findings: list[Entry] = field(default_factory=list)
    host_waits: list[Entry] = field(default_factory=list)
    allocations: dict[str, int] = field(default_factory=dict)  # by device; filled at the end

    @property
    def kinds(self):
        return {finding.kind for finding in self.findings}

    def summary(self):
        lines = [f"{finding} (x{count})" for finding, count in Counter(self.findings).items()]
        if len(lines) > _SHOWN:
            lines[_SHOWN:] = [f"and {len(lines) - _SHOWN} more"]
        return lines

    def check(self):
        if self.findings:
            raise AssertionError("\n".join(["The simulated devices found:", *self.summary()]))


@contextmanager
def watch():
    """Reports on all threads. Findings go only to the innermost report, so tests can plant them."""
    report, before = Report(), _allocations()
    _watching.append(report)
    try:
        yield report
    finally:
        _watching.pop()
        report.allocations = dict(_allocations() - before)


@contextmanager
def checked():
    """The same, and fails if a detector fired. It starts as if the devices had been idle."""
    native().forget_completed_work()
    with watch() as report:
        try:
            yield report
        except BaseException as error:
            for line in report.summary():
                error.add_note(line)
            raise
    report.check()


def note(kind, text, line=None):
    entry, reports = Entry(kind, text, line or source_line()), list(_watching)
    if kind == "host wait":
        for report in reports:
            report.host_waits.append(entry)
    elif reports:
        reports[-1].findings.append(entry)
    else:
        print(entry, file=sys.stderr)


def source_line():
    frame = sys._getframe()
    while frame and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return "a thread of torch's"
    name = frame.f_code.co_filename.removeprefix(f"{_HERE.parent.parent}/")
    return f"{name}:{frame.f_lineno}"


def _is_library(name):
    ours = name.startswith(f"{_HERE}/") and not name.startswith(f"{_HERE}/test_")
    return ours or name.startswith(_LIBRARIES)


def _allocations():
    return Counter({f"sim:{i}": native().allocation_count(i) for i in range(native().DEVICES)})
