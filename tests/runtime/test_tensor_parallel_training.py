"""Tensor x pipeline parallelism in real processes, against the unsplit model."""

import copy
import random

import pytest
import torch
from torch import nn

from fxpipe import RankFailure, auto_pipeline, make_plan
from fxpipe._torch.remote_parameters import is_remote
from fxpipe.runtime.params.dtensors import local_tensor
from tests.compare import (
    assert_close,
    assert_same_state,
    assert_same_weights,
    check_call,
    check_step,
    import_package,
    on,
    spread,
)
from tests.models import itself, tokens
from tests.passes.shared_fakes import sharing_fakes
from tests.ranks import on_ranks, rank
from tests.transformer import PLAN, Transformer, llama

BATCHES = (8, 7, 6, 5, 4, 3), (9, 9, 7, 0, 0, 2, 5, 1), (1, 1, 1)


def split_in_two(model, device, **options):
    example = options.pop("example_args", None) or tokens(device, BATCHES[0])
    return spread(model, device, example_args=example, tensor_parallel=2, tp_plan=PLAN, **options)


def step_both(pipe, twin, optimizers):
    assert_close(pipe.clip_grad_norm_(0.5), nn.utils.clip_grad_norm_(twin.parameters(), 0.5))
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def adam(*models):
    return [torch.optim.AdamW(model.parameters(), lr=0.01, foreach=True) for model in models]


@sharing_fakes("train")
def train(device, sequence, schedule):
    pipe, twin = split_in_two(
        Transformer(), device, sequence_parallel=sequence, schedule=schedule, microbatches=3
    )
    plan, optimizers = pipe.plan, adam(pipe, twin)
    assert (plan.tensor_parallel, plan.pipeline_parallel, plan.sequence_parallel) == (
        2,
        2,
        sequence,
    )
    for name, parameter in pipe.named_parameters():
        if not is_remote(parameter):
            whole = "norm" in name or name.endswith(("out.bias", "down.bias"))
            assert local_tensor(parameter).numel() * (1 if whole else 2) == parameter.numel(), name
    for lengths in BATCHES:
        check_step(pipe, twin, *tokens(device, lengths), loss_fn=itself)
        step_both(pipe, twin, optimizers)
    assert_same_weights(pipe, twin)
    check_call(pipe, twin, tokens(device)[0])
    pipe.eval(), twin.eval()
    with torch.inference_mode():
        check_call(pipe, twin, tokens(device, (5, 5))[0])


@pytest.mark.parametrize(("sequence", "schedule"), [(False, "1f1b"), (True, "zb-v")])
@pytest.mark.sweep
def test_two_tensor_by_two_pipeline_ranks_train_as_the_unsplit_model(sequence, schedule, device):
    on_ranks(4, train, device, sequence, schedule)


@sharing_fakes("train_in_three_dimensions")
def train_in_three_dimensions(device, **options):
    options |= dict(schedule="interleaved", recompute=True, microbatches=2, sequence_parallel=True)
    pipe, twin = split_in_two(Transformer(), device, data_parallel=2, **options)
    optimizers, stages = adam(pipe, twin), pipe.plan.stages
    assert len(stages) >= 4 and all(stage.recompute for stage in stages)
    assert "2 tensor (and sequence) x 2 pipeline = 8 devices" in str(pipe.plan)

    def accumulate(lengths):
        batch = tokens(device, lengths)
        (expected := twin(*batch)).backward()
        shard = (tensor[pipe.data_rank :: 2] for tensor in batch)
        assert_close(pipe.train_step(*shard), expected)

    for _ in range(3):
        with pipe.no_sync():
            accumulate(BATCHES[0])
        accumulate(BATCHES[1])
        assert_same_state(pipe, twin)
        step_both(pipe, twin, optimizers)
    assert_same_weights(pipe, twin)


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True])
def test_three_dimensions_with_interleaving_recomputation_and_accumulation(fsdp, device):
    on_ranks(8, train_in_three_dimensions, device, fsdp=fsdp)


def follow_own_plan(device, folder):
    ids, labels = tokens(device, BATCHES[0])
    batch, model = dict(input_ids=ids, labels=labels), llama(vocab_size=2**14)
    pipe, twin = spread(model, device, example_kwargs=batch, tensor_parallel=2, microbatches=2)
    assert pipe.plan.split_axes["lm_head.weight"] == 0
    assert pipe.plan.split_axes["model.layers.1.mlp.down_proj.weight"] == 1
    check_step(pipe, twin, loss_fn=lambda output: output.loss, **batch)
    assert pipe.verify(**batch).gradients
    exported = import_package(pipe.export(folder)).load(device=device)
    assert_close(exported(**batch).logits, twin(**batch).logits)


@pytest.mark.slow
def test_a_hugging_face_model_follows_its_own_plan_verifies_and_exports(device, tmp_path):
    on_ranks(2, follow_own_plan, device, tmp_path / "stages")


def start_from_a_plan(device):
    model, batch = Transformer(tied=False), tokens(device)
    options = dict(tensor_parallel=2, tp_plan=PLAN, sequence_parallel=True, microbatches=2)
    plan = make_plan(model, on("cpu", batch), devices="4xH100", **options)
    early = torch.optim.SGD(model.parameters(), lr=0.1)
    pipe, twin = spread(model, device, plan=plan.to_json())
    check_step(pipe, twin, *batch, loss_fn=itself)
    assert pipe.plan.sequence_parallel
    with pytest.raises(RuntimeError, match="was replaced when the model was sharded"):
        early.step()

    other = Transformer(tied=False).to(device)
    pipe.load_state_dict(other.state_dict())
    assert_same_weights(pipe, other)


@pytest.mark.slow
def test_a_saved_plan_replaces_the_example_and_the_sizes(device):
    on_ranks(4, start_from_a_plan, device)


def load_save_and_resume(device, folder):
    twin, batch = Transformer(tied=False).to(device), tokens(device)
    with torch.device("meta"):
        first, second = Transformer(tied=False), Transformer(tied=False)
    options = dict(devices=[device] * 2, microbatches=2, weights=twin.state_dict())
    pipe = auto_pipeline(first, batch, tensor_parallel=2, tp_plan=PLAN, **options)
    mine, theirs = adam(pipe, twin)
    check_step(pipe, twin, *batch, loss_fn=itself)
    step_both(pipe, twin, (mine, theirs))
    pipe.save(folder, mine)

    pipe = auto_pipeline(second, batch, **options)
    pipe.load(folder, mine := adam(pipe)[0])
    check_step(pipe, twin, *batch, loss_fn=itself)
    step_both(pipe, twin, (mine, theirs))
    assert_same_weights(pipe, twin)


def test_parts_load_from_whole_weights_and_resume_in_another_layout(device, tmp_path):
    on_ranks(2, load_save_and_resume, device, tmp_path / "run")


class Jitter(nn.Module):
    def forward(self, x):
        return x * random.uniform(0.5, 1.5)


def draw_in_python(device):
    model = Transformer()
    model.blocks[0].norm2 = nn.Sequential(model.blocks[0].norm2, Jitter())
    pipe, twin = split_in_two(model, device, microbatches=1)
    batch = tokens(device)
    random.seed(0)
    twin(*batch).backward()
    random.seed(rank())
    pipe.train_step(*batch)
    assert_same_state(pipe, twin)


@pytest.mark.slow
def test_tensor_ranks_make_the_same_python_draws(device):
    on_ranks(2, draw_in_python, device)


def fail_and_go_on(device):
    pipe, twin = split_in_two(Transformer(), device, microbatches=2)
    batch, runner = tokens(device), pipe._engine.runner
    usual = runner.observer
    if rank() == 1:  # its tensor peer is then waiting in a collective
        runner.observer = lambda *action: 1 / 0
    with pytest.raises(ZeroDivisionError if rank() == 1 else RankFailure, match="by zero"):
        pipe.train_step(*batch)
    runner.observer = usual
    check_step(pipe, twin, *batch, loss_fn=itself)


@pytest.mark.slow
def test_a_failure_on_one_tensor_rank_reaches_the_others(device):
    on_ranks(4, fail_and_go_on, device)


def refuse():
    model = Transformer()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="Pass example_args, example_kwargs or plan"):
        auto_pipeline(model, devices=["cpu"] * 2, tensor_parallel=2, tp_plan=PLAN)
    with pytest.raises(ValueError, match="Transformer has none of its own"):
        auto_pipeline(model, tokens(), devices=["cpu"] * 2, tensor_parallel=2)
    assert_close(model.state_dict(), before)


def test_what_cannot_be_split_is_refused_before_the_model_changes():
    on_ranks(2, refuse)
