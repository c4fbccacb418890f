"""Cost along the model: a bar for each block, coloured by rank and divided where it is cut."""

from __future__ import annotations

import colorsys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from fxpipe._text import format_bytes, format_seconds
from fxpipe.partition.plan import BlockCost, Forecast, Plan
from fxpipe.viz.svg import (
    BAND,
    GRID,
    INK,
    LETTER,
    WIDTH,
    Markup,
    box,
    chart,
    horizontal_line,
    label,
    tag,
    ticks,
    vertical_line,
)

_HEADER = 40  # pixels, for the numbers of stages and ranks
_UP = 120  # for time
_DOWN = 40  # for weights
_BASE = _HEADER + _UP
_FOOT = _BASE + _DOWN + 4
_GAP = 0.1  # on each side of a bar, as a share of the narrowest
_LONGEST_NAME = 24  # letters of a module's name under its bar


class _Bar(NamedTuple):
    """One block, with a part for each stage that holds some of it."""

    parts: list[BlockCost]
    left: float
    right: float
    gap: float

    @property
    def seconds(self) -> float:
        return sum(part.seconds for part in self.parts)

    @property
    def nbytes(self) -> int:
        return sum(part.resident_bytes for part in self.parts)

    def pieces(self) -> Iterator[tuple[BlockCost, float, float]]:
        """Each part with its left and right edge. It is as wide as its share of the time."""
        left = self.left + self.gap
        width = self.right - self.left - 2 * self.gap
        seconds = self.seconds
        for part in self.parts:
            right = left + width * (part.seconds / seconds if seconds else 1 / len(self.parts))
            yield part, left, right
            left = right


def cost_chart(plan: Plan, forecast: Forecast) -> Markup:
    """Bars go up for time and down for weights, and a dashed line marks each cut."""
    bars = _bars(forecast.parts)
    slowest = max(bar.seconds for bar in bars) or 1
    largest = max(bar.nbytes for bar in bars) or 1
    marks = [
        (_BASE - t / slowest * _UP, format_seconds(t) if t else "0") for t in ticks(slowest, 5)
    ]
    body = [horizontal_line(y, stroke=GRID) for y, _ in marks]
    starts: dict[int, float] = {}
    for bar in bars:
        rise, drop = bar.seconds / slowest * _UP, bar.nbytes / largest * _DOWN
        for part, left, right in bar.pieces():
            starts.setdefault(part.stage, bar.left if part is bar.parts[0] else left)
            colour = _colour(plan.stages[part.stage].rank, len(plan.actions))
            tip = (
                f"{part.module or '(root)'}, in stage {part.stage}: "
                f"{format_seconds(part.seconds)}, {format_bytes(part.resident_bytes)}"
            )
            body.append(box(left, right, _BASE - rise, rise, tip, fill=colour))
            body.append(box(left, right, _BASE, drop, tip, fill=colour, opacity=0.4))
    bands = _stage_bands(plan, starts)
    cuts = (
        vertical_line(x, 0, _FOOT, stroke=INK, stroke_dasharray="3 3", opacity=0.6)
        for x in starts.values()
        if x
    )
    names = _short_names([bar.parts[0].module or "(root)" for bar in bars])
    height = _FOOT + 18 + 0.77 * LETTER * max(map(len, names))
    marks += [(10, "stage"), (24, "rank"), (_BASE + _DOWN, format_bytes(largest))]
    margin = (label(text, 0.88, y + 4, "end") for y, text in marks)
    kinds = (label(t, 0.1, y, "start") for t, y in (("time", _BASE - 8), ("weights", _BASE + 16)))
    body = [*bands, *body, *cuts, horizontal_line(_BASE, stroke=INK), *_captions(bars, names)]
    return chart("Cost along the model", height, margin, body, kinds)


def _bars(parts: Sequence[BlockCost]) -> list[_Bar]:
    """Lays out a bar for each block. One that is cut more than once gets more room."""
    blocks = [list(run) for _, run in groupby(parts, lambda part: part.module)]
    widths = [max(len(block) - 1, 1) for block in blocks]
    slot = 1 / sum(widths)
    bars = []
    left = 0.0
    for block, width in zip(blocks, widths, strict=True):
        bars.append(_Bar(block, left, left + width * slot, _GAP * slot))
        left += width * slot
    return bars


def _stage_bands(plan: Plan, starts: dict[int, float]) -> Iterator[Markup]:
    """A background for each stage, with its number and rank. `starts` has their left edges."""
    for (number, left), right in zip(starts.items(), [*starts.values(), 1][1:], strict=True):
        stage = plan.stages[number]
        tip = f"Stage {number}, on rank {stage.rank}: {format_seconds(stage.seconds)}"
        yield box(left, right, 0, _FOOT, tip, fill=BAND if number % 2 else "#fff")
        if (right - left) * WIDTH > LETTER * len(str(number)):
            yield label(str(number), (left + right) / 2, 14, fill=INK)
            yield label(str(stage.rank), (left + right) / 2, 28, fill=INK)


def _captions(bars: Sequence[_Bar], names: Sequence[str]) -> Iterator[Markup]:
    """The bars' names. If not all fit, they are picked from the end, to include the head."""
    every = 1 + len(bars) * 15 // WIDTH
    for bar, name in list(zip(bars, names, strict=True))[::-every]:
        slanted = tag("text", name, text_anchor="end", transform="rotate(-50)")
        yield tag(
            "svg", slanted, x=f"{(bar.left + bar.right) / 2:.3%}", y=_FOOT + 10, overflow="visible"
        )


def _short_names(names: Sequence[str]) -> list[str]:
    """The names without the container that most of them are in, such as `transformer.`."""
    roots = [name.partition(".")[0] for name in names]
    root = Counter(roots).most_common(1)[0][0]
    short = [name.removeprefix(f"{root}.") for name in names]
    if any(name[:1].isdigit() for name in short):
        short = list(names)
    return [
        n if len(n) <= _LONGEST_NAME else f"\N{HORIZONTAL ELLIPSIS}{n[1 - _LONGEST_NAME :]}"
        for n in short
    ]


def _colour(rank: int, ranks: int) -> str:
    """A rank's colour, from blue to rose, which the schedule's colours leave free."""
    channels = colorsys.hls_to_rgb(0.6 + 0.36 * rank / max(ranks - 1, 1), 0.56, 0.52)
    return "#" + "".join(f"{round(channel * 255):02x}" for channel in channels)
