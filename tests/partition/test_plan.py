import dataclasses
import json
from dataclasses import replace

import pytest

from benchmarks.chains import random_problem
from fxpipe.partition.plan import Plan
from fxpipe.partition.schedule.actions import ActionKind
from fxpipe.partition.search.driver import search
from fxpipe.partition.search.request import SearchRequest


@pytest.fixture(scope="module")
def plan():
    chain, cluster = random_problem(1, 8, 2)
    return search(
        SearchRequest(chain, 4, cluster, schedule="zb-v", recompute=True, notes=("A note.",))
    )


def test_a_plan_survives_json(plan, tmp_path):
    path = tmp_path / "plan.json"
    plan.save(path)
    loaded = Plan.load(path)
    assert loaded == plan
    assert hash(loaded) == hash(plan)
    assert loaded.actions[0][0].kind is ActionKind.FORWARD
    assert json.loads(json.dumps(dataclasses.asdict(plan))) == plan.to_dict()

    path.write_bytes(plan.to_json().replace("\n", "\r\n").encode("utf-8-sig"))
    assert Plan.load(path) == plan


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(version=99), "version 99.*Upgrade"),
        (lambda d: d.pop("version"), "not a plan"),
        (lambda d: d.update(version="2"), "version, '2', is no integer"),
        (lambda d: d.pop("bubble"), "plan.bubble is missing"),
        (lambda d: d["stages"][1].update(rank="one"), r"stages\[1\].rank should be of type int"),
        (lambda d: d["stages"][1].update(rank=7), "disagree about the ranks"),
        (lambda d: d["stages"][0]["parameters"].clear(), "each parameter"),
        (lambda d: d["stages"][-1].update(recompute=False), "which stages recompute"),
        (lambda d: d["actions"][0].pop(), "lacks W"),
        (lambda d: d.update(actions=None), "not a schedule"),
        (lambda d: d.update(step_seconds=float("nan")), "step_seconds is not a number"),
        (lambda d: d.update(stages={}), "stages should be"),
        (lambda d: d.update(version=0), "no format version 0"),
        (lambda d: d.update(step_seconds=float("inf")), "step_seconds is too large"),
        (lambda d: d.update(bubble=7), "more than the whole step"),
        (lambda d: d["stages"][1].update(seconds=-1), r"stages\[1\].seconds is negative"),
        (lambda d: d["parallelism"].update(data=10**9), "too many devices"),
        (lambda d: d["forecast"]["parts"][0].update(stage=99), "forecast is for other stages"),
        (lambda d: d.update(microbatches=10**15), "lacks"),
        (lambda d: d.update(stages=d["stages"] * 1025), "too many stages: the most is 4,096"),
        (lambda d: d.update(actions=[[["F", 0, 0]] * 400_000]), "too many values"),
        (lambda d: d.update(actions=[[["F", 0, 0]] * 200_001]), "too many actions"),
        (lambda d: d.update(notes=["x" * 2**25]), "too large: the most is 32 MiB"),
    ],
)
def test_a_damaged_plan_is_refused(plan, damage, message):
    data = plan.to_dict()
    damage(data)
    with pytest.raises(ValueError, match=message):
        Plan.from_json(json.dumps(data))


@pytest.mark.parametrize(
    "content",
    [b"", b'{"version": 1, "sta', b"[1]", b"\x80\x81", pytest.param(b"[" * 10**5, id="deep")],
)
def test_another_file_is_refused_by_name(tmp_path, content):
    (tmp_path / "other.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"other\.json"):
        Plan.load(tmp_path / "other.json")


def test_a_plan_for_another_model_is_refused_with_the_first_difference(plan):
    plan.check(plan.shapes)
    first, second, *_ = plan.shapes
    with pytest.raises(ValueError, match=rf"'{first}' is \[\d+\] in the plan and \[3, 3\]"):
        plan.check({**plan.shapes, first: (3, 3), second: (4,)})
    with pytest.raises(ValueError, match="the plan has no parameter 'extra'"):
        plan.check({**plan.shapes, "extra": ()})
    with pytest.raises(ValueError, match=f"the model has no parameter '{first}'"):
        plan.check({})


def test_the_table_has_every_stage_and_the_summary(plan):
    text = str(plan)
    assert text == repr(plan)
    for part in ("zb-v", "% idle", "even split under 1F1B", "* recompute", "A note."):
        assert part in text
    assert all(stage.modules in text for stage in plan.stages)
    assert "would not fit" not in text
    assert "would not fit" in str(replace(plan, even_split_fits=False))


@pytest.mark.parametrize("name", ["x" * 400, "a.b " * 90, "層" * 200, "a\x1b[31m\n\tb" * 30])
def test_the_table_fits_100_columns_whatever_the_names(plan, name):
    stage = replace(plan.stages[0], rank=127, device=name, modules=name, memory_bytes=10**16)
    lines = str(replace(plan, stages=(stage,) * 128, notes=(name,))).split("\n")
    assert all(line.isprintable() for line in lines)
    assert max(len(line) + line.count("層") for line in lines) <= 100


@pytest.mark.parametrize("name", ["1e5", "007", "0.10"])
def test_a_module_named_like_a_number_stays_text(plan, name):
    stages = tuple(replace(stage, modules=name) for stage in plan.stages)
    assert f" {name} " in str(replace(plan, stages=stages))
