"""Plans for recorded graphs."""

import pytest
import torch

from fxpipe import Plan, auto_pipeline, make_plan
from fxpipe.partition.planner import Planner
from tests.compare import split
from tests.runtime.lazy_calls.models import (
    Captioner,
    Decoder,
    Matcher,
    Packed,
    check_lazy_step,
    is_lazy,
)


def plan_for(model, batch, **options):
    return make_plan(model, example_kwargs=batch, **{"devices": "2xH100", **options})


def on_meta(kind):
    with torch.device("meta"):
        return kind().double()


@pytest.mark.parametrize("kind", [Captioner, Matcher])
def test_a_model_without_weights_is_planned_from_its_recording(kind):
    plan = plan_for(on_meta(kind), kind.batch(), microbatches=3)
    assert plan.microbatches == 3 and "recorded at each call" in plan.notes[0]
    assert all(stage.parameters and stage.seconds > 0 for stage in plan.stages)


@pytest.mark.usefixtures("lazily")
def test_the_tower_is_costed_for_the_pictures_that_it_is_given():
    def tower_and_rest(most):
        batch = Captioner.batch(length=2001, most=most)
        plan = plan_for(on_meta(Captioner), batch, microbatches=2, split_at="layers.0")
        assert "tower" in plan.stages[0].modules and "tower" not in plan.stages[1].modules
        return [stage.memory_bytes for stage in plan.stages]

    (small, rest), (large, same_rest) = tower_and_rest(most=5), tower_and_rest(most=1000)
    assert large - small > 2**21 > abs(same_rest - rest)


def test_a_recording_costs_about_what_the_trace_does(monkeypatch):
    batch, options = Decoder.batch(16, 4096), dict(microbatches=4, split_at="layers.1")
    with torch.device("meta"):
        model = Decoder()
    static = plan_for(model, batch, schedule="1f1b", **options)
    monkeypatch.setenv("FXPIPE_LAZY", "always")
    lazy = plan_for(model, batch, schedule="1f1b", **options)
    for found, expected in zip(lazy.stages, static.stages, strict=True):
        assert found.parameters == expected.parameters
        assert found.seconds == pytest.approx(expected.seconds, rel=0.25)
        assert found.memory_bytes == pytest.approx(expected.memory_bytes, rel=0.25)


@pytest.mark.usefixtures("lazily")
def test_a_memory_limit_is_kept_or_refused():
    batch = Captioner.batch(8, 200)
    free = plan_for(on_meta(Captioner), batch, schedule="fthenb")
    limit = max(free.peak_bytes) - 400_000
    tight = plan_for(on_meta(Captioner), batch, memory_limit=limit)
    assert max(tight.peak_bytes) <= limit
    with pytest.raises(ValueError, match="No plan fits"):
        plan_for(on_meta(Captioner), batch, memory_limit=1000)


@pytest.mark.usefixtures("lazily")
@pytest.mark.parametrize("schedule", ["fthenb", "interleaved", "zb-v"])
def test_the_users_choices_hold_and_can_be_saved(schedule, device):
    options = dict(microbatches=4, schedule=schedule, recompute=True)
    pipe, twin = split(Captioner().double(), device, ranks=2, **options)
    check_lazy_step(pipe, twin, Captioner.batch())
    assert pipe.plan.schedule == schedule and all(stage.recompute for stage in pipe.plan.stages)
    again, twin = split(Captioner().double(), device, 2, plan=Plan.from_json(pipe.plan.to_json()))
    check_lazy_step(again, twin, Captioner.batch())
    assert again.plan == pipe.plan


@pytest.mark.usefixtures("lazily")
def test_a_cut_can_fall_inside_the_tower():
    pipe, twin = split(Captioner().double(), microbatches=4, split_at=["tower.1", "layers.1"])
    check_lazy_step(pipe, twin, Captioner.batch())
    firsts = ["embed.weight", "tower.1.norm.weight", "layers.1.norm.weight"]
    assert [pipe.plan.weight_stages[name] for name in firsts] == [0, 1, 2]
    assert pipe.plan.weight_stages["tower.0.out.weight"] == 0


@pytest.mark.usefixtures("lazily")
def test_random_batches_settle_to_few_plans(monkeypatch):
    made, plan_lazy = [], Planner.plan_lazy
    monkeypatch.setattr(Planner, "plan_lazy", lambda *a, **k: made.append(0) or plan_lazy(*a, **k))
    pipe = auto_pipeline(Packed().double(), devices=2, microbatches=4)
    for _ in range(20):
        pipe.train_step(**Packed.batch(documents=8))
    assert len(made) <= 5


def test_an_example_and_stored_weights_are_enough(device):
    twin = Captioner().double().to(device)
    options = dict(weights=twin.state_dict(), devices=[device] * 2, microbatches=4)
    pipe = auto_pipeline(on_meta(Captioner), example_kwargs=Captioner.batch(), **options)
    assert is_lazy(pipe) and pipe.plan.microbatches == 4
    check_lazy_step(pipe, twin, Captioner.batch())
