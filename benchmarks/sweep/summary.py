"""The results as Markdown: totals for each group, then every case that fell short."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from tabulate import tabulate

from benchmarks.sweep.groups import is_held_out
from benchmarks.sweep.results import VERDICTS, Result

_WORST_FIRST = [
    "wrong",
    "refused",
    "timeout",
    "unsplit",
    "serial",
    "mixing",
    "batchnorm",
    "skipped",
]
_FOLDERS = re.compile(r"(?<![\w.:/])(?:/[\w.@+-]+)+/(?=[\w.-])")


def summarise(results: Sequence[Result]) -> str:
    seen = [result for result in results if not is_held_out(result.name)]
    held_out = [result for result in results if is_held_out(result.name)]
    parts = {"Seen": seen, "Held out": held_out}
    return "\n\n".join(f"## {title}\n\n{_section(part)}" for title, part in parts.items() if part)


def _section(results: Sequence[Result]) -> str:
    groups = dict.fromkeys(result.group for result in results)
    rows = [_totals(group, [r for r in results if r.group == group]) for group in groups]
    headers = ["Group", "Right and overlaps", "Without mixing", "Tried"]
    headers += [*map(str.capitalize, VERDICTS), "Retraced"]
    parts = [
        tabulate([*rows, _totals("all", results)], headers, tablefmt="github"),
        "Skipped cases do not count as tried. The first share leaves out batch norm in training, "
        "and the second also the models that mix rows or documents. Retraced cases were traced "
        "again for a later batch.",
    ]
    for verdict in _WORST_FIRST:
        if lines := [_line(result) for result in results if result.verdict == verdict]:
            parts += [f"### {verdict.capitalize()}: {VERDICTS[verdict]}", "\n".join(lines)]
    return "\n\n".join(parts)


def _totals(group: str, results: Sequence[Result]) -> list[object]:
    counts = Counter(result.verdict for result in results)
    tried = len(results) - counts["skipped"]
    counted = tried - counts["batchnorm"]
    shares = [
        f"{counts['right'] / n:.1%}" if n else "" for n in (counted, counted - counts["mixing"])
    ]
    retraced = sum(len(set(result.traces)) > 1 for result in results)
    return [group, *shares, tried, *(counts[verdict] for verdict in VERDICTS), retraced]


def _line(result: Result) -> str:
    return f"- `{result.name}`: {_FOLDERS.sub('', result.reason)}"
