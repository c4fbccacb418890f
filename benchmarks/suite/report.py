"""Turns results into Markdown tables, and writes them between the markers of a page."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from tabulate import tabulate

from benchmarks.suite import chart, emulated, models, overhead
from benchmarks.suite.results import Results

LABELS = {
    "even": "Peer, even split",
    "tuned": "Peer, tuned cut",
    "1F1B": "Peer, even 1F1B",
    "DeepSpeed": "DeepSpeed",
    "torchgpipe": "torchgpipe",
    "one core": "Unsplit, one core",
    "two cores": "Unsplit, two cores",
    "fxpipe": "fxpipe",
    "portable": "fxpipe, portable",
    "one process": "fxpipe, one process",
    "limited": "fxpipe, limited",
}
COMPARISONS = {  # a heading, and the two sides whose times it divides
    "Portable / even": ("even", "portable"),
    "Default / even": ("even", "fxpipe"),
    "Bound / even": ("even", "bound"),
    "Portable / tuned": ("tuned", "portable"),
    "Default / tuned": ("tuned", "fxpipe"),
    "One process / default": ("fxpipe", "one process"),
}
UNMEASURED = "Unmeasured."
Rows = Mapping[str, Mapping[str, Any]]  # by model


def tables(results: Results) -> dict[str, str]:
    found = {"emulated": _emulated(results), "overhead": _overhead(results)}
    for mode in ("training", "forward", "compiled"):
        for dtype in ("float32", "bfloat16"):
            rows = _rows(results, mode, dtype)
            found[f"{mode} {dtype} ratios"] = _ratios(rows)
            found[f"{mode} {dtype} times"] = _times(rows)
            found[f"{mode} {dtype} settings"] = _settings(rows)
    return found | {"memory": _memory(_rows(results, "training", "float32"))}


def text(results: Results) -> str:
    measured = ((name, table) for name, table in tables(results).items() if table != UNMEASURED)
    return "".join(f"\n{name}\n\n{table}\n" for name, table in measured)


def publish(results: Results, page: Path) -> None:
    """Tables go between `<!-- name -->` and `<!-- end -->`, and the chart beside the page."""
    found = tables(results)
    marked = re.compile(r"<!-- ([\w ]+) -->\n.*?<!-- end -->", re.DOTALL)
    filled = marked.sub(lambda m: f"<!-- {m[1]} -->\n{found[m[1]]}\n<!-- end -->", page.read_text())
    page.write_text(filled)
    gains = {
        name: {side: _ratio(row, "even", side) for side in (*chart.SERIES, "bound")}
        for name, row in _rows(results, "training", "float32").items()
    }
    means = {side: _mean(row[side] for row in gains.values()) for side in (*chart.SERIES, "bound")}
    page.with_suffix(".svg").write_text(chart.draw(gains | {"Geometric mean": means}))


def _rows(results: Results, mode: str, dtype: str) -> Rows:
    return {name: row for name in models.MODELS if (row := results.get(mode, dtype, name))}


def _seconds(row: Mapping[str, Any], side: str) -> float | None:
    if side == "bound":
        return (whole := _seconds(row, "one core")) and whole / 2
    times = row["sides"].get(side, {}).get("seconds")
    if times and side == "tuned":  # the even split is a cut too
        return min(median(times), _seconds(row, "even") or math.inf)
    return median(times) if times else None


def _ratio(row: Mapping[str, Any], slower: str, faster: str) -> float | None:
    theirs, ours = _seconds(row, slower), _seconds(row, faster)
    return theirs / ours if theirs and ours else None


def _mean(ratios: Iterable[float | None]) -> float | None:
    """None unless every row has a figure, so that a mean never leaves out a failure."""
    figures = list(ratios)
    return geometric_mean(filter(None, figures)) if figures and all(figures) else None


def _ratios(rows: Rows) -> str:
    columns = {
        heading: ratios
        for heading, pair in COMPARISONS.items()
        if any(ratios := [_ratio(row, *pair) for row in rows.values()])
    }
    cells = ([*map(_gain, ratios), f"**{_gain(_mean(ratios))}**"] for ratios in columns.values())
    lines = list(zip([*rows, "Geometric mean"], *cells, strict=True))
    return _table(["Speed of", *columns], lines if rows else [])


def _times(rows: Rows) -> str:
    def cell(side: Mapping[str, Any]) -> str:
        if "error" in side:
            return "failed"
        return f"{_spread(side['seconds'])}, {side['peak'] / 1e9:.2f}"

    lines = _by_side(rows, LABELS, cell)
    bounds = [_seconds(row, "bound") for row in rows.values()]
    if any(bounds):
        lines.append(["Bound", *(f"{s:.2f}" if s else "-" for s in bounds)])
    return _table(["Seconds, peak GB", *rows], lines)


def _settings(rows: Rows) -> str:
    names = ("even", "tuned", "fxpipe")
    lines = [
        [name, row["shape"], *(row["sides"].get(side, {}).get("setting", "-") for side in names)]
        for name, row in rows.items()
    ]
    return _table(["Model", "Batch", *map(LABELS.get, names)], lines)


def _memory(rows: Rows) -> str:
    lines = []
    for name, row in rows.items():
        ours, theirs = (row["sides"].get(side, {}) for side in ("limited", "1F1B"))
        if "peak" in ours:
            peaks = (f"{ours[kind] / theirs[kind]:.0%}" for kind in ("peak", "resident"))
            gains = (_gain(_ratio(row, side, "limited")) for side in ("1F1B", "even", "tuned"))
            lines.append([name, *peaks, *gains])
    peaks = ["Peak / 1F1B's", "Resident / 1F1B's"]
    return _table(["Limited", *peaks, "Speed / 1F1B", "Speed / even", "Speed / tuned"], lines)


def _emulated(results: Results) -> str:
    lines = []
    for pace in (str(emulated.STRETCH), "1"):
        gains = []
        for name in emulated.MODELS:
            if not (row := results.get("emulated", name)):
                continue
            peers = dict(row["paces"][pace])
            ours = peers.pop("fxpipe")
            best = min(peers, key=lambda schedule: median(peers[schedule]["seconds"]))
            seconds = median(ours["seconds"])
            gains.append(median(peers[best]["seconds"]) / seconds)
            times = (_spread(side["seconds"], 1e3, 0) for side in (peers[best], ours))
            simulated = f"{ours['simulated'] * 1e3:.0f}", f"{seconds / ours['simulated'] - 1:+.1%}"
            lines.append([name, f"{pace}x", best, *times, _gain(gains[-1]), *simulated])
        if gains:
            lines.append(["Geometric mean", f"{pace}x", "", "", "", f"**{_gain(_mean(gains))}**"])
    headers = ["Emulated", "Sleeps", "Peer's best", "Peer, ms", "fxpipe, ms", "Speed-up"]
    return _table([*headers, "Simulated, ms", "Over that"], lines)


def _overhead(results: Results) -> str:
    lines = []
    for name in overhead.SCHEDULES:
        if row := results.get("overhead", name):
            times = (_spread(side["seconds"], 1e6, 0) for side in row["sides"].values())
            layers, peer, ours, *_ = (median(side["seconds"]) for side in row["sides"].values())
            shares = ours / peer, (ours - layers) / (peer - layers)
            lines.append([name, *times, *(f"{share:.0%}" for share in shares)])
    headers = ["µs per action", "Layers alone", "Peer", "fxpipe", "One process"]
    return _table([*headers, "fxpipe / peer", "Less the layers"], lines)


def _by_side(rows: Rows, labels: Mapping[str, str], cell: Callable[..., str]) -> list[list[str]]:
    everyone = [row["sides"] for row in rows.values()]
    return [
        [label, *(cell(sides[side]) if side in sides else "-" for sides in everyone)]
        for side, label in labels.items()
        if any(side in sides for sides in everyone)
    ]


def _spread(seconds: Sequence[float], scale: float = 1, digits: int = 2) -> str:
    """The median, and half the range as a share of it."""
    middle = median(seconds)
    spread = f" ±{(max(seconds) - min(seconds)) / 2 / middle:.0%}" if len(seconds) > 1 else ""
    return f"{middle * scale:.{digits}f}{spread}"


def _gain(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else "-"


def _table(headers: Sequence[Any], lines: Sequence[Sequence[Any]]) -> str:
    return tabulate(lines, headers, "github", disable_numparse=True) if lines else UNMEASURED
