import copy
import json
from itertools import pairwise

import pytest
import torch
from torch import nn

from fxpipe import auto_pipeline
from fxpipe.partition.schedule.actions import Action
from tests.ranks import on_ranks


def build(device, **options):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))).to(device)
    twin, x = copy.deepcopy(model), torch.randn(8, 8, device=device)
    return auto_pipeline(model, loss_fn=torch.mean, microbatches=4, **options), twin, x


def actions(spans):
    return tuple(Action(s.kind, s.stage, number) for s in spans for number in s.microbatches)


def check_order(recording, slack=0.0):
    """Each rank ran its list, and no stage began a micro-batch before the one that feeds it."""
    rows = recording.last_step
    assert tuple(map(actions, rows)) == recording.plan.actions
    for row in rows:
        assert all(a.start <= a.end <= b.start for a, b in pairwise(row))
    starts = {(s.stage, *s.microbatches): s.start for row in rows for s in row if s.kind == "F"}
    assert min(starts.values()) == 0
    for (stage, microbatch), start in starts.items():
        assert start + slack >= starts.get((stage - 1, microbatch), 0)


@pytest.mark.parametrize("options", [dict(schedule="zb-v"), dict(schedule="1f1b", recompute=True)])
def test_a_recording_has_every_action_and_changes_nothing(device, options):
    pipe, twin, x = build(device, devices=[device] * 2, **options)
    with pipe.record() as recording:
        for _ in range(3):
            pipe.train_step(x)
            twin(x).mean().backward()
    pipe(x)
    assert [len(lane.steps) for lane in recording.lanes] == [3, 3]
    assert repr(recording).startswith("3 steps recorded")
    check_order(recording)
    for ours, theirs in zip(pipe.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_a_call_and_its_backward_pass_are_one_step():
    pipe, _, x = build("cpu", devices=["cpu"] * 2)
    with pipe.record() as recording:
        pipe.train_step(x)
        pipe(x).sum().backward()
    assert [len(lane.steps) for lane in recording.lanes] == [2, 2]
    check_order(recording)


def test_the_page_and_the_trace_hold_the_recording_and_the_prediction(tmp_path):
    pipe, _, x = build("cpu", devices=["cpu"] * 2, schedule="1f1b")
    with pipe.record() as recording:
        pipe.train_step(x)
        pipe.train_step(x)
    recording.save_html(tmp_path / "step.html")
    page = (tmp_path / "step.html").read_text()
    assert recording._repr_html_() in page
    assert page.count("Backward of stage 1, micro-batch 3:") == 2

    recording.save_trace(tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    groups = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    counts = {}
    for track in (e for e in events if e["name"] == "thread_name"):
        slices = [e for e in events if e["ph"] == "X" and e["tid"] == track["tid"]]
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))
        counts[groups[track["pid"]], track["args"]["name"]] = len(slices)
    assert counts == {
        (group, f"rank {rank}"): count
        for group, count in dict(Recorded=16, Predicted=8).items()
        for rank in range(2)
    }


def test_misuse_is_explained_and_leaves_the_pipeline_usable(tmp_path):
    pipe, _, x = build("cpu", devices=["cpu"] * 2)
    with pipe.record() as empty, pytest.raises(RuntimeError, match="already"), pipe.record():
        pass
    for save in (empty.save_html, empty.save_trace):
        with pytest.raises(RuntimeError, match="Nothing is recorded"):
            save(tmp_path / "step")
    with pytest.raises(ZeroDivisionError), pipe.record():
        pipe.train_step(x) + 1 / 0
    with pipe.record() as recording:
        pipe.train_step(x)
    check_order(recording)


def record_on_a_rank(options):
    pipe, _, x = build("cpu", schedule="zb-h1", **options)
    with pipe.record() as recording:
        pipe.train_step(x)
    check_order(recording, slack=float("inf"))  # The processes' clocks are only roughly alike.
    return recording.lanes


@pytest.mark.parametrize(("size", "options"), [(2, {}), (4, dict(data_parallel=2))])
def test_every_process_gets_every_ranks_recording(size, options):
    first, *others = on_ranks(size, record_on_a_rank, options)
    assert all(lanes == first for lanes in others)
    assert sorted(lane.rank for lane in first) == sorted([0, 1] * (size // 2))
    assert len({lane.name for lane in first}) == size
