"""The planner as users reach it: through `make_plan` and `auto_pipeline`, on traced models."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe import Plan, auto_pipeline, make_plan
from fxpipe.partition.schedule.named import SCHEDULES, schedule_names

MIB = 2**20


def mlp(layers=6, width=16):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
    )


def loss_fn(output):
    return output.square().mean()


def large_plan(model=None, rows=16, devices="2xH100", **options):
    """Eight layers of 16 MiB, each of which saves 16 MiB for each row."""
    with torch.device("meta"):
        model, x = model or mlp(8, 2048), torch.empty(rows, 2048, 2048)
    return make_plan(model, x, devices=devices, **{"loss_fn": loss_fn, **options})


def assert_same_gradients(pipe, twin, x):
    torch.testing.assert_close(pipe.train_step(x), loss := loss_fn(twin(x)))
    loss.backward()
    for ours, theirs in zip(pipe.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.query, self.dropout = nn.Linear(64, 64), dropout

    def forward(self, x):
        return F.scaled_dot_product_attention(self.query(x), x, x, dropout_p=self.dropout)


class Language(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(vocabulary, width), mlp(16, width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        logits = self.head(self.blocks(self.embed(ids)))
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("schedule", [name for name in schedule_names() if name != "forward"])
def test_every_schedule_gives_the_unsplit_gradients(device, schedule, recompute):
    model = mlp().to(device)
    twin, x = copy.deepcopy(model), torch.randn(5, 16, device=device)
    constraints = {"microbatches": 4, "schedule": schedule, "recompute": recompute}
    pipe = auto_pipeline(model, devices=[device] * 2, loss_fn=loss_fn, **constraints)
    assert_same_gradients(pipe, twin, x)
    assert schedule in ("auto", pipe.plan.schedule)
    assert [stage.recompute for stage in pipe.plan.stages] == [recompute] * len(pipe.plan.stages)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_tiny_model_gets_the_plain_plan_every_time(device, ranks):
    model, x = mlp(12), torch.randn(8, 16)
    first, second = (
        make_plan(model, x, devices=[device] * ranks, loss_fn=loss_fn, microbatches=4) for _ in "12"
    )
    assert first == second
    assert (first.schedule, first.ranks) == ("1f1b", tuple(range(ranks)))
    assert "cannot speed this up" in str(first)


def test_a_frozen_model_gets_a_forward_plan_with_no_training_state(device):
    model, x = mlp().to(device).requires_grad_(False), torch.randn(8, 16, device=device)
    pipe = auto_pipeline(model, devices=[device] * 2, microbatches=4)
    torch.testing.assert_close(pipe(x), model(x))
    assert (pipe.plan.schedule, pipe.plan.backward) == ("forward", False)

    with torch.device("meta"):
        frozen = mlp(8, 2048).requires_grad_(False)
    plan, training = large_plan(frozen), large_plan()
    assert plan.step_seconds < training.step_seconds / 2
    assert sum(plan.peak_bytes) < sum(training.peak_bytes) - 3 * 8 * 16 * MIB


def test_frozen_layers_are_cheaper_so_their_stage_takes_more():
    with torch.device("meta"):
        model = mlp(8, 2048)
    model[:4].requires_grad_(False)
    first, second = large_plan(model, schedule="1f1b").stages
    assert len(first.parameters) > len(second.parameters)


def test_a_faster_device_gets_more_of_the_model():
    slow, fast = large_plan(devices="A100+H100", schedule="1f1b").stages
    assert len(fast.parameters) > 2 * len(slow.parameters)


def test_a_large_tied_head_is_spread_out_and_stays_one_weight():
    with torch.device("meta"):
        model, ids = Language(2**17, 2048).bfloat16(), torch.empty(16, 2048, dtype=torch.long)
    plan = make_plan(model, ids, devices="4xH100")
    assert len({stage.rank for stage in plan.stages if "head" in stage.modules}) > 2
    assert plan.stages[0].parameters[0] == "embed.weight"
    assert plan.even_split_seconds > 2 * plan.step_seconds
    assert {stage.rank for stage in plan.stages if stage.parameters} == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "schedule",
    ["1f1b", "searched", SCHEDULES["zb-h1"], SCHEDULES["zb-v"]((0, 1, 1, 0), 4)],
    ids=["named", "searched", "function", "lists"],
)
def test_a_saved_plan_comes_back_and_serves_other_calls(device, schedule, tmp_path):
    model, x = mlp().to(device), torch.randn(8, 16, device=device)
    twin, options = copy.deepcopy(model), {"devices": [device] * 2, "loss_fn": loss_fn}
    plan = make_plan(model, x, microbatches=4, schedule=schedule, **options)
    plan.save(tmp_path / "plan.json")
    assert make_plan(model, x, plan=tmp_path / "plan.json", **options) == plan

    pipe = auto_pipeline(model, plan=Plan.load(tmp_path / "plan.json"), **options)
    assert_same_gradients(pipe, twin, x)
    assert pipe.plan == plan
    assert_same_gradients(pipe, twin, x[:3])
    assert (pipe.plan.schedule, pipe.plan.microbatches) == (plan.schedule, 3)
    torch.testing.assert_close(pipe(x), twin(x))
    assert [s.parameters for s in pipe.plan.stages] == [s.parameters for s in plan.stages]


def test_other_options_override_a_plan_but_keep_its_placement(device):
    model, x = mlp().to(device), torch.randn(64, 16, device=device)
    options = {"devices": [device] * 2, "loss_fn": loss_fn}
    plan = make_plan(model, x, schedule="fthenb", microbatches=8, **options)

    def changed(**constraints):
        pipe = auto_pipeline(model, plan=plan, **constraints, **options)
        pipe.train_step(x)
        assert pipe.plan.stages[1].start == plan.stages[1].start
        return pipe.plan

    fewer, other = changed(microbatches=4), changed(schedule="1f1b")
    assert (fewer.microbatches, fewer.schedule) == (4, "fthenb")
    assert (other.microbatches, other.schedule) == (8, "1f1b")
    assert any(stage.recompute for stage in changed(memory_limit=max(plan.peak_bytes) - 1).stages)


def test_a_plan_for_something_else_is_refused():
    plan = large_plan()
    with pytest.raises(ValueError, match=r"another model.*'0\.0\.weight'"):
        large_plan(mlp(8), plan=plan)
    with pytest.raises(ValueError, match="for 2 devices, not 4"):
        large_plan(plan=plan, devices="4xH100")


def test_split_at_begins_a_stage_and_leaves_the_other_cuts_to_the_planner():
    first, second, third = large_plan(devices="3xH100", split_at="1").stages
    assert first.parameters == ["0.0.weight", "0.0.bias"]
    assert abs(len(second.parameters) - len(third.parameters)) == 2


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.5"], "not a module of this model. Did you mean"),
        (["0"], "where the model begins"),
        (["2", "2.0"], "begins where '2' does"),
        (["1", "2"], "3 stages.*too many for 2 devices"),
    ],
)
def test_a_bad_split_says_what_is_wrong(names, message):
    with pytest.raises(ValueError, match=message):
        large_plan(split_at=names)


def test_a_memory_limit_brings_recomputation_and_then_an_error_with_a_way_out():
    constraints = {"schedule": "fthenb", "microbatches": 8}
    free = large_plan(**constraints)
    limit = int(0.75 * max(free.peak_bytes))
    tight = large_plan(memory_limit=limit, **constraints)
    assert not any(stage.recompute for stage in free.stages)
    assert any(stage.recompute for stage in tight.stages)
    assert max(tight.peak_bytes) <= limit

    with pytest.raises(ValueError, match="over its limit") as error:
        large_plan(memory_limit="100MB", recompute=False, **constraints)
    enough = int(re.search(r"memory_limit of (\d+)", str(error.value))[1])
    assert max(large_plan(memory_limit=enough, recompute=False, **constraints).peak_bytes) <= enough


def test_memory_counts_the_optimizer_the_inputs_and_the_joined_outputs():
    def peaks(**options):
        return large_plan(split_at="4", microbatches=16, **options).peak_bytes

    adam, sgd = peaks(schedule="1f1b"), peaks(schedule="1f1b", optimizer_slots=0)
    assert adam[0] - sgd[0] == 2 * 4 * 4 * (2048 * 2048 + 2048)
    batch = 16 * 16 * MIB
    assert min(sgd) > batch
    reduced, joined = peaks(schedule="fthenb"), peaks(schedule="fthenb", loss_fn=None)
    assert joined[1] - reduced[1] > batch


def test_autocast_copies_each_weight_once_however_many_microbatches_are_live():
    def peak():
        with torch.device("meta"):
            model, x = mlp(8, 2048), torch.empty(8, 2, 2048)
        constraints = {"microbatches": 8, "schedule": "fthenb"}
        return sum(make_plan(model, x, devices="2xH100", loss_fn=loss_fn, **constraints).peak_bytes)

    plain = peak()
    with torch.autocast("cpu", torch.bfloat16):
        assert 6 * 8 * MIB < peak() - plain <= 8 * 8 * MIB


def test_attention_with_dropout_is_one_kernel_on_described_hardware():
    def plan(dropout):
        with torch.device("meta"):
            layers = nn.Sequential(*(Attention(dropout) for _ in range(4)))
            x = torch.empty(4, 8, 4096, 64)
        options = dict(devices="2xH100", loss_fn=loss_fn, microbatches=1, schedule="1f1b")
        return make_plan(layers, x, **options)

    plain, with_dropout = plan(0.0), plan(0.1)
    assert with_dropout.step_seconds == pytest.approx(plain.step_seconds, rel=0.01)
    assert with_dropout.peak_bytes == plain.peak_bytes


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(16, 16), "at most 1 stage, but 3 are needed"),
        (nn.Sequential(nn.Tanh(), nn.ReLU()), "nothing that it returns depends on a parameter"),
        (nn.Identity(), "at most 0 stages"),
    ],
)
def test_more_stages_than_the_graph_can_give_is_an_error(device, model, message):
    with pytest.raises(ValueError, match=message):
        auto_pipeline(model, torch.randn(4, 16), devices=[device] * 3)
