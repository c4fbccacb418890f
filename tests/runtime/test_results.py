"""The ways in which pipelines are known to train wrongly, each against the unsplit model."""

import copy
import gc
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from fxpipe import auto_pipeline
from fxpipe.passes import sliced_head
from fxpipe.runtime.runners import threads as thread_runner
from tests.compare import (
    assert_close,
    assert_same_state,
    check_call,
    check_step,
    split,
    square,
)
from tests.models import VOCAB, WIDTH, Language, Layer, Net, itself, rows, tokens

SCHEDULES = ["fthenb", "1f1b", "interleaved", "zb-h1", "zb-v", "searched"]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_gives_the_unsplit_models_gradients(schedule, recompute, device):
    pipe, twin = split(
        Language(), device, 2, schedule=schedule, microbatches=5, recompute=recompute
    )
    check_step(pipe, twin, *tokens(device), loss_fn=itself)
    assert pipe.plan.schedule == schedule
    assert any(stage.recompute for stage in pipe.plan.stages) == recompute


@pytest.mark.parametrize(
    "options",
    [{}, {"label_smoothing": 0.1}, {"weight": torch.rand(VOCAB).double()}, {"reduction": "sum"}],
)
def test_tokens_are_weighted_by_their_true_count(options, device):
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    pipe, twin = split(Language(**options), device, microbatches=4, schedule="1f1b")
    for lengths in ((16, 14, 11, 9, 6, 3), (0, 0, 5, 9, 16, 2)):
        check_step(pipe, twin, *tokens(device, lengths), loss_fn=itself)
        assert not pipe.plan.notes


LOSSES = {
    "masked mean": lambda out, mask: (out.square().sum(-1) * mask).sum() / mask.sum(),
    "mean of row means": lambda out, mask: ((out.sum(-1) * mask).sum(1) / mask.sum(1)).mean(),
    "selected": lambda out, mask: out[mask.bool()].square().mean(),
    "divided by len": lambda out, mask: out.square().sum() / len(out),
    "rows divided by the batch": lambda out, mask: (out / out.shape[0]).exp().sum(),
    "root of a mean": lambda out, mask: F.mse_loss(out[..., 0], mask).sqrt(),
    "contrastive": lambda out, mask: F.cross_entropy(
        out[:, 0] @ out[:, 1].T, torch.arange(len(out), device=out.device)
    ),
    "divergence": lambda out, mask: F.kl_div(
        out[..., 0].log_softmax(1), mask.softmax(1), reduction="batchmean"
    ),
    "logistic": lambda out, mask: F.binary_cross_entropy_with_logits(out[..., 0], mask),
    "python branch": lambda out, mask: out.abs().mean() if out.sum() > 0 else out.square().mean(),
    "largest": lambda out, mask: out.max() + out.std(0).mean(),
}


# A linear loss runs in one mode under any schedule. The others run twice under 1F1B.
NOT_LINEAR = ["root of a mean", "contrastive", "python branch", "largest"]


@pytest.mark.parametrize(
    ("name", "schedule"),
    [*((name, "1f1b") for name in LOSSES), *((name, "auto") for name in NOT_LINEAR)],
)
def test_any_loss_is_exact(name, schedule, device):
    pipe, twin = split(Net(), device, loss_fn=LOSSES[name], microbatches=4, schedule=schedule)
    x, mask = rows(device, 7, 5), (torch.rand(7, 5, device=device) > 0.4).double()
    mask[:, 0] = 1
    expected = LOSSES[name](twin(x), mask)
    (expected * 3).backward()
    assert_close(pipe.train_step(x, target=mask, loss_scale=3), expected)
    assert_same_state(pipe, twin)
    assert pipe.plan.microbatches == 4


def test_a_loss_with_parameters_and_a_weight_penalty(device):
    def loss_of(model, scale, out):
        penalty = sum(p.square().sum() for p in model.parameters())
        return square(out) * scale.exp() + scale + 0.1 * penalty

    model, scales = Net(), [nn.Parameter(torch.tensor(0.3, device=device).double()) for _ in "ab"]
    pipe, twin = split(model, device, loss_fn=partial(loss_of, model, scales[0]), microbatches=3)
    check_step(pipe, twin, rows(device), loss_fn=partial(loss_of, twin, scales[1]))
    assert_close(scales[0].grad, scales[1].grad)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("side", [lambda h: h.square().mean(), lambda h: h.mean(0).square().sum()])
def test_a_side_loss_from_the_first_stage(side, schedule, device):
    def body(net, x):
        first = net.blocks[0](x)
        return square(net.head(net.blocks[3](net.blocks[2](net.blocks[1](first))))) + side(first)

    pipe, twin = split(Net(body), device, 2, schedule=schedule, microbatches=3)
    check_step(pipe, twin, rows(device), loss_fn=itself)


def test_clipping_uses_the_whole_norm(device):
    pipe, twin = split(Language(), device, microbatches=2)
    check_step(pipe, twin, *tokens(device), loss_fn=itself)
    assert_close(pipe.clip_grad_norm_(0.01), nn.utils.clip_grad_norm_(twin.parameters(), 0.01))
    assert_same_state(pipe, twin)


@pytest.mark.parametrize("schedule", ["zb-h1", "zb-v"])
def test_the_lower_half_frozen_and_then_thawed(schedule, device):
    model = Net()
    model.blocks[:2].requires_grad_(False)
    pipe, twin = split(model, device, 2, loss_fn=square, schedule=schedule, microbatches=3)
    check_step(pipe, twin, rows(device))
    homes = [stage.parameters for stage in pipe.plan.stages]
    for net in (model, twin):
        net.requires_grad_(True)
    check_step(pipe, twin, rows(device))
    assert [stage.parameters for stage in pipe.plan.stages] == homes


@pytest.mark.parametrize(
    ("ranks", "count", "schedule"), [(4, 1, "1f1b"), (2, 3, "interleaved"), (3, 5, "interleaved")]
)
def test_awkward_counts_do_not_deadlock(ranks, count, schedule, device):
    options = {"microbatches": count, "schedule": schedule, "timeout": 30}
    pipe, twin = split(Net(), device, ranks, loss_fn=square, **options)
    check_step(pipe, twin, rows(device))


def test_outputs_are_ordinary_autograd_tensors(device):
    pipe, twin = split(Net(), device, microbatches=2)
    a, b, found = rows(device), rows(device), []
    for model in (pipe, twin):
        first, second = model(a), model(b)
        found.append(
            torch.autograd.grad(square(first), list(model.parameters()), retain_graph=True)
        )
        (first * second).sum().backward()
    assert_close(*found)
    assert_same_state(pipe, twin)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(square(pipe(a)), list(pipe.parameters()), create_graph=True)


def test_batch_norm_gets_one_microbatch_unless_told_otherwise(device):
    def model():
        return Net(block=lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)))

    pipe, twin = split(model(), device, loss_fn=square)
    with pytest.warns(UserWarning, match="blocks.0.1") as warned:
        for _ in range(2):
            check_step(pipe, twin, rows(device))
    assert len(warned) == pipe.plan.microbatches == 1
    assert "blocks.0.1" in str(pipe.plan)

    pipe, twin = split(model(), device, loss_fn=square, microbatches=2)
    x = rows(device, 7)
    for part in x.split(4):
        (square(twin(part)) * len(part) / 7).backward()
    pipe.train_step(x)
    assert_same_state(pipe, twin)
    with torch.no_grad():
        check_call(pipe.eval(), twin.eval(), x)


def dropping():
    return Net(block=lambda: Layer(lambda layer, x: F.dropout(x, 0.5, layer.training)))


def test_a_seeded_run_repeats_and_recomputation_redraws_its_masks(device):
    model, x, outcomes = dropping().to(device), rows(device), []
    for recompute in (False, False, True):
        options = {"microbatches": 3, "schedule": "1f1b", "split_at": ["blocks.1", "blocks.3"]}
        pipe, _ = split(
            copy.deepcopy(model), device, loss_fn=square, recompute=recompute, **options
        )
        torch.manual_seed(5)
        losses = [pipe.train_step(x) for _ in range(2)]
        outcomes.append([*losses, *(p.grad for p in pipe.parameters())])
        assert losses[0] != losses[1]
    for other in outcomes[1:]:
        assert all(map(torch.equal, outcomes[0], other))


def test_microbatches_get_different_masks_and_evaluation_none(device):
    pipe, twin = split(dropping(), device, microbatches=4)
    x = rows(device, 1, 20).expand(4, -1, -1)
    for _ in range(2):
        assert len(pipe.train()(x).unique(dim=0)) == 4
        check_call(pipe.eval(), twin.eval(), x)


def test_a_model_without_noise_leaves_the_generator_alone(device):
    pipe, _ = split(Net(), device, loss_fn=square)
    x, before = rows(device), torch.get_rng_state()
    pipe.train_step(x)
    assert torch.equal(torch.get_rng_state(), before)


def test_autocast_reaches_every_stage(device):
    pipe, twin = split(Net().float(), device, microbatches=2, schedule="zb-h1", loss_fn=square)
    x = rows(device).float()
    check_step(pipe, twin, x)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        assert pipe(x).dtype == torch.bfloat16
        check_step(pipe, twin, x, tolerance=3e-2)


def test_an_evaluation_first_still_places_for_training(device):
    pipe, twin = split(Net(), device, loss_fn=square)
    with torch.inference_mode():
        check_call(pipe, twin, rows(device))
    assert pipe.plan.schedule == "forward"
    check_step(pipe, twin, rows(device))


class Shifted(Language):
    def forward(self, ids, labels):
        logits = 5 * torch.tanh(self.logits(ids) / 5)
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], **self.loss_options)


class AlsoReadsLogits(Language):
    def forward(self, ids, labels):
        logits = self.logits(ids).flatten(0, 1)
        return F.cross_entropy(logits, labels.flatten()) + logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", [Language, Shifted, AlsoReadsLogits])
@pytest.mark.sweep
def test_a_large_head_is_spread_over_stages(kind, tied, device, monkeypatch):
    monkeypatch.setattr(sliced_head, "MIN_SLICE_ROWS", 500)
    weight = torch.rand(4000, device=device).double() if tied else None
    pipe, twin = split(kind(4000, tied, weight=weight), device, microbatches=3, schedule="zb-v")
    for _ in range(2):
        check_step(pipe, twin, *tokens(device, (40, 0, 33, 64, 9, 50), 4000), loss_fn=itself)
    holders = sum("head" in stage.modules for stage in pipe.plan.stages)
    assert holders > 1 or kind is AlsoReadsLogits
    check_call(pipe, twin, *tokens(device, vocab=4000), loss_fn=itself)


def test_a_sliced_head_refuses_a_label_out_of_range(monkeypatch):
    monkeypatch.setattr(sliced_head, "MIN_SLICE_ROWS", 500)
    ids, labels = tokens()
    with pytest.raises(IndexError):
        auto_pipeline(Language(4000)).train_step(ids, labels.masked_fill(labels == -100, -1))


def test_memory_stays_flat_as_microbatches_are_added(monkeypatch):
    """Counts the tensors of logits' width that are alive at once on the workers."""
    alive, peaks = set(), []

    class Census(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.shape[-1:] == (500,) and result.numel() > 4000:
                alive.add(StorageWeakRef(result.untyped_storage()))
                peaks[-1] = max(peaks[-1], sum(not ref.expired() for ref in list(alive)))
            return result

    def counted(*args, execute=thread_runner.execute):
        with Census():
            execute(*args)

    monkeypatch.setattr(thread_runner, "execute", counted)
    for count in (4, 64):
        pipe = auto_pipeline(
            Language(500),
            devices=["cpu"] * 2,
            microbatches=count,
            schedule="1f1b",
            split_at="blocks.2",
        )
        gc.collect()
        peaks.append(0)
        pipe.train_step(*tokens("cpu", (16,) * count, 500))
    assert 0 < peaks[1] == peaks[0]


def test_a_sliced_head_with_banned_tokens(device, monkeypatch):
    monkeypatch.setattr(sliced_head, "MIN_SLICE_ROWS", 500)
    model = Language(4000, tied=False)
    model.head.bias.data[1000:] = -torch.inf
    pipe, twin = split(model, device, microbatches=2)
    check_step(pipe, twin, *tokens(device), loss_fn=itself)


def test_a_loss_that_calls_another_pipeline(device):
    teacher, unsplit_teacher = split(Net().requires_grad_(False), device)
    pipe, twin = split(Net(), device, loss_fn=lambda out, x: square(out - teacher(x)))
    x = rows(device)
    square(twin(x) - unsplit_teacher(x)).backward()
    pipe.train_step(x, target=x)
    assert_same_state(pipe, twin)


@torch.library.custom_op("fxpipe_tests::gelu", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(0)


centre.register_fake(torch.empty_like)
centre.register_autograd(lambda ctx, grad: grad - grad.mean(0))


def test_a_custom_operator_gets_no_rule_for_its_name():
    model = Net(block=lambda: Layer(lambda layer, y: centre(y).exp()))
    pipe, twin = split(model, loss_fn=square)
    check_step(pipe, twin, rows())
    assert any("mixes the rows" in note for note in pipe.plan.notes)


def swaps(layer, y):
    torch.utils.swap_tensors(layer.count, layer.count + 1)
    return y * layer.count.clone()


def test_swapping_a_buffer_in_forward():
    model = Net(block=lambda: Layer(swaps))
    for block in model.blocks:
        block.register_buffer("count", torch.ones((), dtype=torch.float64))
    pipe, twin = split(model, loss_fn=square)
    for _ in range(2):
        check_step(pipe, twin, rows())


def test_no_loss_scale_is_a_scale_of_one():
    pipe, twin = split(Net(), loss_fn=square)
    square(twin(x := rows())).backward()
    pipe.train_step(x, loss_scale=None)
    assert_same_state(pipe, twin)


@pytest.mark.slow
def test_a_whole_step_runs_through_the_triton_kernels():
    pytest.importorskip("triton")
    script = """
import torch
from fxpipe import kernels
from tests.compare import check_call, check_step, on, split, square
from tests.models import Net, rows
model = Net(lambda net, x: net.plain(x.transpose(0, 1)).transpose(0, 1))
pipe, twin = split(model, "cpu", 2, loss_fn=square, microbatches=2, batch_axes={"arg0": 1})
check_step(pipe, twin, rows("cpu", 3, 5))
check_call(pipe, twin, rows("cpu", 3, 5))
assert kernels.launch_count() >= 9, kernels.launch_count()
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )
