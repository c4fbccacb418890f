"""The instruction lists that the lowering makes, without running them."""

from functools import cache

import pytest
import torch
from torch import nn

from fxpipe import auto_pipeline
from fxpipe._torch.rng import StepSeed
from fxpipe.options import Options
from fxpipe.partition.hardware.resolve import resolve_cluster
from fxpipe.partition.schedule.actions import Action, F, W
from fxpipe.runtime.lowering import instructions as ins
from fxpipe.runtime.lowering.instructions import Keep, Phase, WeightRoute
from fxpipe.runtime.lowering.lower import Deployment, lower
from fxpipe.runtime.lowering.mode import CallMode
from fxpipe.runtime.program_cache import ProgramCache
from fxpipe.runtime.staged_program import StagedProgram
from tests.compare import square
from tests.models import WIDTH, Language, Layer, Net, rows, tokens


def stage(model, args, loss_fn=None, **options):
    """A model's program and plan for two ranks."""
    constraints = Options.of({"split_at": "blocks.2", "microbatches": 2} | options).constraints
    programs = ProgramCache(model, resolve_cluster(["cpu"] * 2), constraints, loss_fn, {})
    inputs = programs.inputs(args, {}, None)
    plan = programs.place(inputs, StepSeed(), for_loss=True)
    cached = programs.program_for(programs.trace(inputs, StepSeed(), True)[0], for_loss=True)
    cuts = programs.planner.cuts(plan, cached.costs.names)
    return StagedProgram(cached.program, cuts, plan.ranks, [torch.device("cpu")] * 2), plan


@cache
def tied_language_model(schedule, recompute=False):
    return stage(Language(), tokens(), schedule=schedule, recompute=recompute)


def in_threads(staged, plan, mode):
    return lower(staged.outline, plan, mode, Deployment(dict.fromkeys(staged.weights, (0, 1))))


def in_processes(staged, plan, mode, **flags):
    owners = {name: (stage.rank,) for stage in plan.stages for name in stage.parameters}
    holders = {name: owners.get(name, (0, 1)) for name in staged.weights}
    return lower(staged.outline, plan, mode, Deployment(holders, processes=True, **flags))


def only(kind, instructions):
    return [instruction for instruction in instructions if isinstance(instruction, kind)]


def actions_in(instructions):
    return tuple(
        compute.action._replace(microbatch=microbatch)
        for compute in only(ins.Compute, instructions)
        for microbatch in compute.microbatches
    )


def test_the_printed_lists_of_a_fused_step():
    staged, plan = tied_language_model("fthenb")
    executable = in_processes(staged, plan, CallMode.FUSED)
    assert str(executable).split("rank 1\n  before")[0].splitlines() == [
        "Mode FUSED, 2 micro-batch(es) (mb)",
        "rank 0",
        "  before the schedule",
        "    FETCH_PARAMS embed.weight (rank 0 -> 1)",
        "  schedule",
        "    FORWARD stage 0, mb 0",
        "    SEND activations, stage 0 -> 1, mb 0, to rank 1",
        "    FORWARD stage 0, mb 1",
        "    SEND activations, stage 0 -> 1, mb 1, to rank 1",
        "    POST_RECV gradients, stage 1 -> 0, mb 0, from rank 1",
        "    POST_RECV gradients, stage 1 -> 0, mb 1, from rank 1",
        "    WAIT_RECV gradients, stage 1 -> 0, mb 0",
        "    BACKWARD stage 0, mb 0",
        "    WAIT_RECV gradients, stage 1 -> 0, mb 1",
        "    BACKWARD stage 0, mb 1",
        "  after the schedule",
        "    BROADCAST_RESULTS of stage 1",
        "  at the end of the backward pass",
        "    RETURN_GRADS embed.weight (rank 1 -> 0)",
    ]


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1", "fthenb"])
def test_the_compute_instructions_are_the_plans_actions(schedule):
    staged, plan = tied_language_model(schedule)
    for actions, phases in zip(plan.actions, in_threads(staged, plan, CallMode.FUSED).ranks):  # noqa: B905
        assert list(phases) == [Phase.SCHEDULE]
        assert actions_in(phases[Phase.SCHEDULE]) == actions


def test_adjacent_weight_gradients_run_as_one():
    lists = [[(kind, s, mb) for kind in "FIW" for mb in (0, 1)] for s in (0, 1)]
    executable = in_threads(*stage(Language(), tokens(), schedule=lists), CallMode.FUSED)
    last = only(ins.Compute, executable.ranks[1][Phase.SCHEDULE])[-1]
    assert (last.action, last.microbatches) == (Action(W, 1, 0), (0, 1))


@pytest.mark.parametrize(
    ("schedule", "linear_loss", "mode"),
    [
        ("1f1b", True, CallMode.FUSED),
        ("fthenb", True, CallMode.FUSED),
        ("fthenb", False, CallMode.FORWARD_THEN_BACKWARD),
        ("1f1b", False, CallMode.TWO_PASS),
    ],
)
def test_the_mode_follows_from_the_plan_and_the_loss(schedule, linear_loss, mode):
    assert CallMode.of(tied_language_model(schedule)[1], linear_loss) is mode


def test_forward_then_backward_leaves_the_backward_actions_to_autograd():
    staged, plan = tied_language_model("fthenb")
    phases = in_threads(staged, plan, CallMode.FORWARD_THEN_BACKWARD).ranks[0]
    first, second = actions_in(phases[Phase.SCHEDULE]), actions_in(phases[Phase.BACKWARD_SCHEDULE])
    assert first + second == plan.actions[0] and {action.kind for action in first} == {F}


@pytest.mark.parametrize(("recompute", "kept"), [(False, Keep.GRAPH), (True, Keep.INPUTS)])
def test_the_first_of_two_passes_keeps_nothing(recompute, kept):
    staged, plan = tied_language_model("1f1b", recompute)
    phases = in_threads(staged, plan, CallMode.TWO_PASS).ranks[0]
    assert {each.keep for each in only(ins.Compute, phases[Phase.SCHEDULE])} == {Keep.NOTHING}
    again = phases[Phase.BACKWARD_SCHEDULE]
    assert actions_in(again) == plan.actions[0]
    assert {each.keep for each in only(ins.Compute, again) if each.action.kind is F} == {kept}


def test_threads_only_compute_and_pass_messages():
    executable = in_threads(*tied_language_model("1f1b"), CallMode.FUSED)
    kinds = {type(each) for phases in executable.ranks for some in phases.values() for each in some}
    assert kinds == {ins.Compute, ins.Send, ins.PostRecv, ins.WaitRecv, ins.WaitSends}


def test_a_tied_weight_is_fetched_and_its_gradient_returned():
    staged, plan = tied_language_model("1f1b")
    for phases in in_processes(staged, plan, CallMode.FUSED).ranks:
        (fetch,), (back,) = phases[Phase.BEFORE_SCHEDULE], phases[Phase.AFTER_BACKWARD]
        assert fetch == ins.FetchParams((WeightRoute("embed.weight", 0, (1,)),))
        assert back == ins.ReturnGrads((WeightRoute("embed.weight", 1, (0,)),))


def test_replicas_reduce_a_stages_gradients_once_it_has_sent_its_last_message():
    executable = in_processes(*tied_language_model("1f1b"), CallMode.FUSED, replicated=True)
    *_, compute, send, reduce = executable.ranks[1][Phase.SCHEDULE]
    assert (type(compute), type(send), reduce) == (ins.Compute, ins.Send, ins.ReduceGrads(1))
    assert executable.ranks[1][Phase.AFTER_BACKWARD][-1] == ins.ReduceGrads()


def test_sharded_weights_are_gathered_for_each_pass():
    staged, plan = tied_language_model("fthenb")
    phases = in_processes(staged, plan, CallMode.FORWARD_THEN_BACKWARD, sharded=True).ranks[0]
    assert phases[Phase.BEFORE_PROLOGUE] == (ins.Unshard(),)
    assert phases[Phase.BACKWARD_SCHEDULE][0] == ins.Unshard(again=True)
    assert Phase.AFTER_TAIL not in phases


def counts_calls(layer, x):
    layer.calls.append(x.sum().item())
    return x


def test_side_effects_and_buffers_reach_the_other_processes():
    model = Net(block=lambda: nn.Sequential(Layer(counts_calls), nn.BatchNorm1d(WIDTH)))
    for layer, _ in model.blocks:
        layer.calls = []
    staged, plan = stage(model, (rows(),), square, microbatches=1)
    phases = in_processes(staged, plan, CallMode.FUSED, replicated=True).ranks[0]
    kinds = [type(each) for each in phases[Phase.SCHEDULE] if not isinstance(each, ins.PostRecv)]
    assert kinds[:4] == [ins.RecvPythonState, ins.Compute, ins.Send, ins.SendPythonState]
    afterwards = list(map(type, phases[Phase.AFTER_SCHEDULE]))
    assert afterwards == [ins.SyncWeights, ins.AlignBuffers, ins.BroadcastResults]


def test_a_pipeline_lowers_each_plan_once_and_shows_its_latest():
    pipe = auto_pipeline(Net(), devices=["cpu"] * 2, loss_fn=square, microbatches=2)
    with pytest.raises(RuntimeError, match="not been called yet"):
        pipe.instructions()
    pipe.train_step(rows())
    training = pipe.instructions()
    with torch.no_grad():
        pipe(rows())
    assert "FORWARD stage 1, mb 1 (keeps nothing)" in str(pipe.instructions())
    assert (training.mode, pipe.instructions().mode) == (CallMode.FUSED, CallMode.FORWARD)
    pipe.train_step(rows())
    assert pipe.instructions() is training
