import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from fxpipe import Plan, make_plan
from fxpipe._text import format_bytes
from fxpipe.viz.spans import predicted
from fxpipe.viz.svg import GRAIN


def plan_for(names, rows=8, **options):
    with torch.device("meta"):
        model = nn.Sequential()
        for name in names:
            model.add_module(name, nn.Linear(512, 512))
    return make_plan(model, torch.zeros(rows, 512), loss_fn=torch.mean, **options)


@pytest.fixture(scope="module")
def plan():
    return plan_for("abcdefgh", devices="2xH100", microbatches=4, schedule="zb-v", recompute=True)


def parse(html):
    """Strictly, as XML, so that an unclosed or unescaped element is an error."""
    html = re.sub(r"<style>.*</style>", "", html.removeprefix("<!doctype html>"), flags=re.DOTALL)
    return ElementTree.fromstring(re.sub(r"<((?:input|meta) [^>]*)>", r"<\1/>", html))


def chart(plan, name):
    return parse(plan._repr_html_()).find(f".//svg[@aria-label='{name}']")


def test_the_forecast_agrees_with_the_plans_figures(plan):
    spans = predicted(plan)
    assert max(span.end for row in spans for span in row) == pytest.approx(plan.step_seconds, 1e-4)
    assert tuple(max(span.nbytes for span in row) for row in spans) == plan.peak_bytes
    assert [part.module for part in plan.forecast.parts] == [*"abcdefgh", "<loss_fn>"]
    plain = plan_for("abcd", devices="2xH100")
    for index, stage in enumerate(plain.stages):
        parts = (part for part in plain.forecast.parts if part.stage == index)
        assert sum(part.seconds for part in parts) == pytest.approx(stage.seconds)


def test_each_action_is_drawn_at_its_time_on_its_rank(plan):
    drawn = {
        box.findtext("title").partition(":")[0]: box
        for box in chart(plan, "Predicted schedule").iter("rect")
        if box.findtext("title")
    }
    rows = []
    for spans in predicted(plan):
        boxes = [drawn.pop(str(span)) for span in spans if span.end > span.start]
        starts = [100 * span.start / plan.step_seconds for span in spans if span.end > span.start]
        assert [float(box.get("x")[:-1]) for box in boxes] == pytest.approx(starts, abs=0.01)
        (row,) = {box.get("y") for box in boxes}
        rows.append(float(row))
    assert not drawn and rows[0] < rows[1]


def test_every_cut_and_every_ranks_peak_is_shown(plan):
    cuts = chart(plan, "Cost along the model").findall("line[@stroke-dasharray]")
    assert len(cuts) == len(plan.stages) - 1
    assert len(chart(plan, "Memory over time").findall("svg/path")) == 2
    assert all(f">{format_bytes(peak)}</text>" in plan._repr_html_() for peak in plan.peak_bytes)


def test_a_saved_plan_draws_the_same_page(plan):
    assert Plan.from_json(plan.to_json())._repr_html_() == plan._repr_html_()


def test_a_plan_saved_without_its_timeline_shows_its_table(plan):
    data = plan.to_dict()
    del data["forecast"]
    page = parse(Plan.from_dict(data)._repr_html_())
    assert len(page.findall(".//tr")) == 1 + len(plan.stages)
    assert page.find(".//svg") is None


def test_the_page_needs_nothing_else_and_keeps_names_as_text(tmp_path):
    names = ["<script>alert(1)</script>", '"><img src=x>', "&amp;層\x00", "x" * 500]
    plan = replace(plan_for(names, devices="4xH100"), notes=tuple(names), schedule=names[1])
    plan.save_html(tmp_path / "plan.html")
    html = (tmp_path / "plan.html").read_text(encoding="ascii")
    page = parse(html)
    assert not {"script", "img", "link"} & {element.tag for element in page.iter()}
    assert not {"src", "href"} & {key for element in page.iter() for key in element.attrib}
    assert "url(" not in html and "@import" not in html
    assert {*names[:2], "&amp;層\\x00"} <= {cell.text for cell in page.iter("td")}


def test_a_large_schedule_is_whole_and_light():
    names = [f"layer{index}" for index in range(32)]
    plan = plan_for(names, 128, devices="16xH100", microbatches=128, schedule="zb-v")
    paths = chart(plan, "Predicted schedule").iter("path")
    starts = [int(x) for path in paths for x in re.findall(r"M(\d+)", path.get("d"))]
    assert len(starts) == sum(map(len, plan.actions)) > 10_000
    assert 0.99 * GRAIN < max(starts) <= GRAIN
    assert len(plan._repr_html_()) < 500_000
    assert len(list(parse(plan._repr_html_()).iter())) < 2000
