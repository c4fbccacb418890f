"""The little of HTML and SVG that the charts need.

Across a chart, positions are shares of its width, so it fills any window and can be zoomed while
its text keeps its size. Down it, they are pixels.
"""

from __future__ import annotations

import html
import math
from collections.abc import Iterable

from fxpipe._text import printable

WIDTH = 1000  # about the pixels across a chart, by which to judge whether a label fits
GRAIN = 100_000  # steps across a chart, for paths
AXIS = 22  # pixels for the labels under a chart
LETTER = 6.4  # pixels, at the labels' size
GRID, BAND, INK = "#e3e7ee", "#f3f5f9", "#1c2433"


class Markup(str):
    """Text that is already HTML. Any other text is escaped on its way in."""


def tag(name: str, /, *children: str | Iterable[str], **attributes: object) -> Markup:
    """An element. In an attribute's name, `_` stands for `-`, or is dropped at the end."""
    opening = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape(item)}"'
        for key, item in attributes.items()
    )
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    inside = "".join(part if isinstance(part, Markup) else _escape(part) for part in parts)
    if name in ("input", "meta"):  # void elements
        return Markup(f"<{name}{opening}>")
    return Markup(f"<{name}{opening}>{inside}</{name}>")


def box(left: float, right: float, top: float, height: float, tip: str, **style: object) -> Markup:
    """A rectangle, with `tip` as its tooltip."""
    title = [tag("title", tip)] if tip else []
    width = _percent(right - left)
    return tag("rect", title, x=_percent(left), width=width, y=top, height=height, **style)


def label(text: str, x: float, y: float, anchor: str = "middle", **style: object) -> Markup:
    return tag("text", text, x=_percent(x), y=y, text_anchor=anchor, **style)


def vertical_line(x: float, top: float, bottom: float, **style: object) -> Markup:
    return tag("line", x1=_percent(x), x2=_percent(x), y1=top, y2=bottom, **style)


def horizontal_line(y: float, **style: object) -> Markup:
    return tag("line", x1=0, x2="100%", y1=y, y2=y, **style)


def stretched(paths: Iterable[Markup], height: float) -> Markup:
    """Paths that are GRAIN steps across."""
    view = f"0 0 {GRAIN} {height:g}"
    return tag("svg", paths, viewBox=view, preserveAspectRatio="none", width="100%", height=height)


def chart(
    name: str,
    height: float,
    left: Iterable[Markup],
    body: Iterable[Markup],
    right: Iterable[Markup],
) -> Markup:
    """A chart whose body scrolls when it is zoomed, between two margins that stay."""
    plot = tag("svg", body, height=height, width="100%", role="img", aria_label=name)
    return tag(
        "div",
        tag("svg", left, height=height, width=64),
        tag("div", plot, class_="plot"),
        tag("svg", right, height=height, width=72),
        class_="chart",
    )


def ticks(most: float, about: int) -> list[float]:
    """Round numbers from 0 up to `most`."""
    unit = 10 ** math.floor(math.log10(most / about))
    step = next(unit * k for k in (1, 2, 5, 10) if unit * k * about >= most)
    return [step * index for index in range(int(most / step) + 1)]


def _percent(share: float) -> str:
    return f"{round(share * 100, 3):g}%"


def _escape(item: object) -> str:
    text = f"{round(item, 1):g}" if isinstance(item, float) else str(item)
    # As ASCII, the page survives whatever encoding a shell gives it.
    return html.escape(printable(text)).encode("ascii", "xmlcharrefreplace").decode()
