"""The pictures over time, with a row for each rank: the schedule, and memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from fxpipe._text import format_bytes, format_seconds
from fxpipe.partition.plan import Forecast, Plan
from fxpipe.partition.schedule.actions import B, F, I, R, W
from fxpipe.viz.spans import ActionSpan
from fxpipe.viz.svg import (
    AXIS,
    BAND,
    GRAIN,
    GRID,
    INK,
    LETTER,
    WIDTH,
    Markup,
    box,
    chart,
    horizontal_line,
    label,
    stretched,
    tag,
    ticks,
    vertical_line,
)

# Each has a second shade, for every other stage of a rank.
COLOURS = {
    F: ("#2f6fd0", "#86aff0"),
    B: ("#12806a", "#6cc7b0"),
    I: ("#12806a", "#6cc7b0"),
    W: ("#e09112", "#f5c66d"),
    R: ("#8557c9", "#bfa3ea"),
}
RESIDENT, TRANSIENT, LIMIT = "#64748b", "#a5b4ea", "#d1344a"
_DETAILED = 2000  # Up to this many actions, each is an element with a tooltip.


def schedule_chart(
    name: str, plan: Plan, spans: Sequence[Sequence[ActionSpan]], seconds: float
) -> Markup:
    """A row of actions for each rank, with `seconds` across the chart."""
    row = _row_height(len(spans), 34)
    detailed = sum(map(len, spans)) <= _DETAILED
    end = max(span.end for actions in spans for span in actions)
    body = [
        box(0, end / seconds, rank * row + 1, row - 2, "", fill=BAND) for rank in range(len(spans))
    ]
    body += _time_axis(seconds, row * len(spans))
    paths: list[Markup] = []
    idle = []
    for rank, actions in enumerate(spans):
        stages = [index for index, stage in enumerate(plan.stages) if stage.rank == rank]
        strokes: defaultdict[str, list[str]] = defaultdict(list)
        for span in actions:
            shade = stages.index(span.stage) % 2
            colour = COLOURS[span.kind][shade]
            left, right = span.start / seconds, span.end / seconds
            if not detailed:
                length = (right - left) * GRAIN * 0.94  # The gap tells neighbours apart.
                strokes[colour].append(f"M{left * GRAIN:.0f} {(rank + 0.5) * row:g}h{length:.0f}")
            elif right > left:
                body += _action(span, left, right, rank * row, row, colour, dark=not shade)
        paths += (
            tag("path", d="".join(d), stroke=c, stroke_width=row - 2) for c, d in strokes.items()
        )
        busy = sum(span.end - span.start for span in actions)
        idle.append(f"{max(1 - busy / end, 0) if end else 0:.0%} idle")
    height = row * len(spans) + AXIS
    return chart(
        name,
        height,
        _rank_labels(len(spans), row),
        [*body, stretched(paths, height)],
        _right_margin(idle, row),
    )


def memory_chart(
    plan: Plan, forecast: Forecast, spans: Sequence[Sequence[ActionSpan]], seconds: float
) -> Markup:
    """An area for each rank, all to one scale. A limit shows if a rank gets halfway to it."""
    row = _row_height(len(spans), 60)
    peaks = [max((span.nbytes for span in actions), default=0) for actions in spans]
    most = max(*peaks, *(limit for limit in forecast.limits if limit < 2 * max(peaks)), 1)
    body = [box(0, 1, rank * row + 4, row - 5, "", fill=BAND) for rank in range(len(spans))]
    body += _time_axis(seconds, row * len(spans))
    paths = []
    end = max(span.end for actions in spans for span in actions) / seconds
    for rank, (actions, limit) in enumerate(zip(spans, forecast.limits, strict=True)):
        floor = (rank + 1) * row - 1
        scale = (row - 5) / most  # pixels per byte
        heights = [
            (span.start / seconds * GRAIN, round(floor - span.nbytes * scale, 1))
            for span in actions
        ]
        own = sum(p.resident_bytes for p in forecast.parts if plan.stages[p.stage].rank == rank)
        least = min(own, *(span.nbytes for span in actions)) * scale
        steps = (f"H{x:.0f}V{y:g}" for (_, was), (x, y) in pairwise([(0, 0), *heights]) if y != was)
        outline = f"M0 {floor}{''.join(steps)}H{end * GRAIN:.0f}V{floor}z"
        paths.append(tag("path", d=outline, fill=TRANSIENT))
        paths.append(tag("rect", y=floor - least, width=end * GRAIN, height=least, fill=RESIDENT))
        if limit <= most:
            body.append(
                horizontal_line(
                    floor - limit * scale, stroke=LIMIT, opacity=0.6, stroke_dasharray="4 3"
                )
            )
    height = row * len(spans) + AXIS
    figures = _right_margin([format_bytes(peak) for peak in peaks], row)
    body.append(stretched(paths, height))
    return chart("Memory over time", height, _rank_labels(len(spans), row), body, figures)


def _action(
    span: ActionSpan, left: float, right: float, top: float, row: float, colour: str, dark: bool
) -> Iterator[Markup]:
    """One action's box, labelled with its micro-batches if there is room."""
    tip = f"{span}: {format_seconds(span.end - span.start)}"
    edge = min((right - left) * WIDTH / 6, 1.0)
    yield box(left, right, top + 1, row - 2, tip, fill=colour, stroke="#fff", stroke_width=edge)
    if (right - left) * WIDTH > LETTER * len(span.numbers) + 3 and row > 12:
        ink = "#fff" if dark and span.kind is not W else INK
        yield label(span.numbers, (left + right) / 2, top + row / 2 + 4, fill=ink)


def _time_axis(seconds: float, bottom: float) -> Iterator[Markup]:
    """Grid lines with their labels, and finer labels for the greatest zoom."""
    coarse = ticks(seconds, 10)
    fine = (n * coarse[1] / 10 for n in range(int(10 * seconds / coarse[1]) + 1) if n % 10)
    labels = (label(format_seconds(tick), tick / seconds, bottom + 16) for tick in fine)
    yield tag("g", labels, class_="fine", display="none")  # until it is fully zoomed
    for tick in coarse:
        x = tick / seconds
        yield vertical_line(x, 0, bottom + 4, stroke=GRID)
        anchor = "start" if not tick else "end" if x > 0.98 else "middle"
        yield label(format_seconds(tick) if tick else "0", x, bottom + 16, anchor)


def _row_height(ranks: int, most: int) -> int:
    return max(min(most, most * 10 // (ranks + 4)), 12)


def _rank_labels(count: int, row: float) -> list[Markup]:
    return [label(f"rank {rank}", 0.88, (rank + 0.5) * row + 4, "end") for rank in range(count)]


def _right_margin(texts: Sequence[str], row: float) -> list[Markup]:
    return [label(text, 0.1, (rank + 0.5) * row + 4, "start") for rank, text in enumerate(texts)]
