"""A plan's HTML report: figures, pictures and the table, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from fxpipe._text import counted, format_bytes, format_seconds
from fxpipe.partition.plan import Plan
from fxpipe.viz import table, timelines
from fxpipe.viz.cost_chart import cost_chart
from fxpipe.viz.spans import KIND_NAMES, ActionSpan, predicted
from fxpipe.viz.svg import Markup, tag

Spans = Sequence[Sequence[ActionSpan]]  # by rank

# Every rule is under .fxpipe, since a notebook shares its page.
_STYLE = Markup("""
.fxpipe{font:14px/1.45 system-ui,"Segoe UI",Inter,sans-serif;color:#1c2433;background:#fff;
 max-width:1180px;min-width:640px;margin:auto;padding:20px 24px;box-sizing:border-box;flex:1}
.fxpipe h1{font-size:20px;font-weight:650;margin:0 0 4px;color:inherit}
.fxpipe h2{font-size:15px;font-weight:650;margin:0;color:inherit}
.fxpipe p{margin:2px 0;color:#566174;overflow-wrap:anywhere}
.fxpipe .tiles{display:flex;flex-wrap:wrap;gap:10px;margin:14px 0 0}
.fxpipe .tiles div{flex:1;background:#f3f5f9;border-radius:8px;padding:8px 14px;color:#566174;
 font-size:12px;white-space:nowrap}
.fxpipe .tiles b{display:block;font-size:20px;font-weight:650;color:#1c2433}
.fxpipe header{display:flex;flex-wrap:wrap;gap:2px 14px;align-items:baseline;margin:18px 0 8px}
.fxpipe header span,.fxpipe label{font-size:12px;color:#566174}
.fxpipe header i{display:inline-block;width:10px;height:10px;border-radius:2px;margin-right:5px}
.fxpipe .zoom{margin-left:auto}
.fxpipe input{margin:0 3px 0 8px;vertical-align:-2px}
.fxpipe .chart{display:flex}
.fxpipe svg{display:block;flex:none;font-size:11px;fill:#566174;max-width:none}
.fxpipe text{pointer-events:none}
.fxpipe .plot{flex:1;min-width:0}
.fxpipe .plot>svg{overflow:visible}
.fxpipe form:has([value="4"]:checked,[value="16"]:checked) .plot{overflow-x:auto}
.fxpipe form:has([value="4"]:checked) .plot>svg{width:400%}
.fxpipe form:has([value="16"]:checked) .plot>svg{width:1600%}
.fxpipe form:has([value="16"]:checked) .fine{display:inline}
.fxpipe table{border-collapse:collapse;width:100%;font-size:13px;margin:0 0 10px;color:inherit;
 table-layout:auto;font-variant-numeric:tabular-nums}
.fxpipe th,.fxpipe td{padding:3px 10px;border-bottom:1px solid #e3e7ee;background:#fff}
.fxpipe .right{text-align:right;white-space:nowrap}
.fxpipe .left{text-align:left}
.fxpipe td.left+.left{overflow-wrap:anywhere}
""")


def page(plan: Plan, about: Sequence[str] = (), recorded: Spans | None = None) -> str:
    """The report as a whole document. `about` has sentences for its top."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", _title(plan)),
    )
    body = tag("body", figure(plan, about, recorded))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def figure(plan: Plan, about: Sequence[str] = (), recorded: Spans | None = None) -> Markup:
    """The report as one element, as a notebook wants it."""
    return tag(
        "div",
        tag("style", _STYLE),
        tag("h1", _title(plan)),
        (tag("p", line) for line in about),
        tag("div", _tiles(plan, recorded), class_="tiles"),
        _pictures(plan, recorded),
        tag("header", tag("h2", "Stages")),
        _table(plan),
        (tag("p", line) for line in (*table.summary(plan), *plan.notes)),
        class_="fxpipe",
    )


def _title(plan: Plan) -> str:
    title = f"{counted(len(plan.stages), 'stage')} on {counted(plan.pipeline_parallel, 'rank')}"
    return f"{title}, each {plan.parallelism}" if plan.parallelism.copies > 1 else title


def _tiles(plan: Plan, recorded: Spans | None) -> Iterator[Markup]:
    """The headline figures."""
    tiles = {"predicted step": format_seconds(plan.step_seconds)}
    if recorded:
        tiles["recorded, first action to last"] = format_seconds(_end(recorded))
    tiles["predicted idle"] = f"{plan.bubble:.1%}"
    tiles["on the fullest rank"] = format_bytes(max(plan.peak_bytes))
    tiles["micro-batches" if plan.microbatches > 1 else "micro-batch"] = str(plan.microbatches)
    if plan.even_split_seconds and plan.step_seconds:
        tiles["the speed of an even split"] = f"{plan.even_split_seconds / plan.step_seconds:.2f}x"
    return (tag("div", tag("b", number), caption) for caption, number in tiles.items())


def _pictures(plan: Plan, recorded: Spans | None) -> Iterator[Markup]:
    """A section for each chart that there is data for."""
    forecast = plan.forecast
    expected = predicted(plan)
    schedules = {"Predicted schedule": expected, "Recorded schedule": recorded}
    seconds = max((_end(spans) for spans in schedules.values() if spans), default=0) or 1e-6
    if forecast and forecast.parts and expected:
        hint = tag("span", "up: time per micro-batch; down: weights and their state; dashed: cuts")
        yield _section("Cost along the model", [hint], cost_chart(plan, forecast))
    else:
        yield tag("p", "This plan was saved without its timeline. Make it again to see it drawn.")
    kinds = {action.kind for actions in plan.actions for action in actions}
    keys = [
        _key(timelines.COLOURS[kind][0], name) for kind, name in KIND_NAMES.items() if kind in kinds
    ]
    if len(plan.stages) > len(plan.actions):
        keys.append(tag("span", "a rank's stages alternate between dark and light"))
    for name, spans in schedules.items():
        if spans:
            yield _section(name, keys, timelines.schedule_chart(name, plan, spans, seconds))
    if forecast and expected:
        keys = [
            _key(timelines.RESIDENT, "weights and their state"),
            _key(timelines.TRANSIENT, "activations and copies"),
        ]
        if min(forecast.limits) < 2 * max(plan.peak_bytes):
            keys.append(_key(timelines.LIMIT, "limit"))
        yield _section(
            "Predicted memory", keys, timelines.memory_chart(plan, forecast, expected, seconds)
        )


def _section(title: str, keys: Iterable[Markup], chart: Markup) -> Markup:
    """A chart under its title and legend. The form keeps its zoom buttons to itself."""
    buttons = (
        tag("label", tag("input", type="radio", name="zoom", value=times, **on), f"{times}x")
        for times, on in ((1, {"checked": ""}), (4, {}), (16, {}))
    )
    zoom = tag("span", "zoom", buttons, class_="zoom")
    return tag("form", tag("header", tag("h2", title), keys, zoom), chart)


def _key(colour: str, name: str) -> Markup:
    return tag("span", tag("i", style=f"background:{colour}"), name)


def _table(plan: Plan) -> Markup:
    def row(kind: str, cells: Sequence[str]) -> Markup:
        aligned = zip(cells, table.ALIGN, strict=True)
        return tag("tr", (tag(kind, cell, class_=side) for cell, side in aligned))

    stages = (row("td", table.cells(plan, index)) for index in range(len(plan.stages)))
    return tag("table", row("th", table.HEADERS), stages)


def _end(spans: Spans) -> float:
    return max(span.end for actions in spans for span in actions)
