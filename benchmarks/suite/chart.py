"""The bar chart of docs/benchmarks.md, as a self-contained SVG."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from html import escape

SERIES = {  # by side: its label and colour
    "tuned": ("Peer, tuned cut", "#a8afb9"),
    "portable": ("fxpipe, portable", "#1f5fa8"),
    "fxpipe": ("fxpipe, default", "#7db8ee"),
}
TITLE = "Training speed over torch.distributed.pipelining's even split"
_WIDTH, _LEFT, _RIGHT, _TOP = 760, 130, 50, 92
_BAR, _GROUP, _INK = 13, 56, "#24292f"


def draw(gains: Mapping[str, Mapping[str, float | None]]) -> str:
    """`gains` has each model's speed-ups by side, and its "bound"."""
    most = max((gain or 1 for row in gains.values() for gain in row.values()), default=1)
    ticks, bottom = math.ceil(2 * most), _TOP + _GROUP * len(gains)
    unit = (_WIDTH - _LEFT - _RIGHT) * 2 / ticks
    parts = [
        f"<title>{escape(TITLE)}</title>",
        _box(0, 0, _WIDTH, bottom + 32, "#ffffff"),
        _text(16, 26, TITLE, 'font-size="16" font-weight="bold"'),
        _text(16, 46, "float32, two CPU ranks of one thread; longer is faster"),
        *_legend(),
    ]
    for tick in range(ticks + 1):
        x = _LEFT + unit * tick / 2
        parts.append(_box(x, _TOP - 6, 1, bottom - _TOP, "#8c959f" if tick == 2 else "#e4e7eb"))
        parts.append(_text(x, bottom + 12, f"{tick / 2:g}x", 'text-anchor="middle"'))
    for index, (name, row) in enumerate(gains.items()):
        parts += _group(name, row, _TOP + _GROUP * index, unit)
    size = f'width="{_WIDTH}" height="{bottom + 32}" viewBox="0 0 {_WIDTH} {bottom + 32}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{_INK}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"]
    )


def _legend() -> Iterator[str]:
    for index, (label, colour) in enumerate(SERIES.values()):
        yield _box(16 + 135 * index, 59, 12, 12, colour)
        yield _text(34 + 135 * index, 69, label)
    yield _box(20 + 135 * len(SERIES), 58, 2, 14, "#d1491f")
    yield _text(30 + 135 * len(SERIES), 69, "Bound: half the unsplit model's time on one core")


def _group(name: str, row: Mapping[str, float | None], top: int, unit: float) -> Iterator[str]:
    yield _text(_LEFT - 10, top + 25, name, 'text-anchor="end"')
    for index, (side, (_, colour)) in enumerate(SERIES.items()):
        if gain := row[side]:
            y, ink = top + index * (_BAR + 1), "#ffffff" if side == "portable" else _INK
            yield _box(_LEFT, y, unit * gain, _BAR, colour)
            yield _text(_LEFT + 5, y + 10.5, f"{gain:.2f}x", f'font-size="11" fill="{ink}"')
    if bound := row["bound"]:
        yield _box(_LEFT + unit * bound - 1, top - 3, 2, 3 * _BAR + 8, "#d1491f")


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'
