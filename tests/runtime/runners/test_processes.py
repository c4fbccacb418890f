"""Real processes against the unsplit model, which each of them also holds."""

import copy
import functools
import io
import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe import auto_pipeline
from fxpipe._torch.remote_parameters import is_remote
from fxpipe.partition.schedule.named import schedule_names
from tests.compare import (
    assert_close,
    assert_same_state,
    assert_same_weights,
    check_call,
    check_step,
    import_package,
    on,
    spread,
    square,
)
from tests.models import WIDTH, Language, Layer, Net, itself, rows, tokens
from tests.ranks import on_ranks, rank


def on_three_ranks(test):
    """Runs a test's body on each of three ranks."""

    @functools.wraps(test)
    def run(device):
        if "RANK" in os.environ:
            test(device)
        else:
            on_ranks(3, run, device)

    return run


def train(device, schedule, recompute):
    pipe, twin = spread(Language(), device, schedule=schedule, microbatches=4, recompute=recompute)
    optimizers = [torch.optim.AdamW(model.parameters(), lr=0.01) for model in (pipe, twin)]
    for lengths in ((16, 14, 11, 9, 6, 3), (9, 9, 7, 0, 0, 2, 5, 1), (5, 4, 3)):
        check_step(pipe, twin, *tokens(device, lengths), loss_fn=itself)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(pipe, twin)
    return pipe.plan.to_json()


SCHEDULES = [name for name in schedule_names() if name != "forward"]


@pytest.mark.parametrize(
    ("schedule", "size"),
    # Each runs on three ranks with recomputation, and on two or on four without.
    [(name, size) for index, name in enumerate(SCHEDULES) for size in (3, (2, 4)[index % 2])],
)
@pytest.mark.sweep
def test_every_schedule_trains_tied_weights_from_one_plan(schedule, size, device):
    assert len(set(on_ranks(size, train, device, schedule, size == 3))) == 1


@on_three_ranks
def test_calls_and_steps_accumulate_in_any_mode(device):
    pipe, twin = spread(Net(), device, loss_fn=square, microbatches=3)
    check_call(pipe, twin, rows(device, 7))
    check_step(pipe, twin, rows(device, 5, 2))
    check_call(pipe, twin, rows(device, 1))
    pipe.eval(), twin.eval()
    with torch.no_grad():
        check_call(pipe, twin, rows(device, 4))
    with torch.inference_mode():
        check_call(pipe, twin, rows(device, 4))

    x, y = rows(device).requires_grad_(), rows(device)
    found, expected = (
        torch.autograd.grad(square(model(x)) + square(model(y) * model(x)), x)
        for model in (pipe, twin)
    )
    assert_close(found, expected)


def skips_and_ignores(net, x):
    first = net.blocks[0](x)
    second = net.blocks[2](net.blocks[1](first) + (first > 0))
    return net.head(second + first), net.blocks[3](second)


@on_three_ranks
def test_an_unused_output_gives_its_weights_no_gradient(device):
    pipe, twin = spread(Net(skips_and_ignores), device, microbatches=2)
    check_call(pipe, twin, rows(device), loss_fn=lambda output: square(output[0]))
    assert twin.blocks[3][0].weight.grad is None


@on_three_ranks
def test_a_stage_with_nothing_to_train(device):
    model = Net()
    model.blocks[:3].requires_grad_(False)
    pipe, twin = spread(
        model, device, loss_fn=square, microbatches=3, split_at=["blocks.1", "blocks.3"]
    )
    check_step(pipe, twin, rows(device))
    check_call(pipe, twin, rows(device))


def contrast(net, x):
    features = F.normalize(net.plain(x))
    similarity = features @ features.T * net.temperature + net.blocks[0][0].weight.square().sum()
    return F.cross_entropy(similarity, torch.arange(len(x), device=x.device))


@on_three_ranks
def test_the_tail_reads_another_ranks_weight(device):
    model = Net(contrast)
    model.temperature = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
    pipe, twin = spread(model, device, microbatches=3)
    for _ in range(2):
        check_step(pipe, twin, rows(device), loss_fn=itself)


@on_three_ranks
@pytest.mark.slow
def test_a_sliced_head_is_fetched_and_its_gradient_returned(device):
    pipe, twin = spread(Language(vocab=40_000), device, microbatches=2)
    for _ in range(2):
        check_step(pipe, twin, *tokens(device, vocab=40_000), loss_fn=itself)


@on_three_ranks
def test_written_buffers_reach_every_rank(device):
    def block():
        return nn.Sequential(nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)), nn.BatchNorm1d(WIDTH))

    pipe, twin = spread(Net(block=block), device, loss_fn=square)
    for _ in range(2):
        check_step(pipe, twin, rows(device))


def through_numpy(layer, y):
    layer.seen += len(y)
    return y * torch.from_numpy(np.sign(y.detach().cpu().numpy())).to(y.device)


@on_three_ranks
def test_opaque_modules_run_and_are_traced_again(device):
    model = Net(block=lambda: Layer(through_numpy))
    for block in model.blocks:
        block.register_buffer("seen", torch.zeros(()))
    pipe, twin = spread(model, device, loss_fn=square)
    check_step(pipe, twin, rows(device))
    check_step(pipe, twin, rows(device, 4, 3))  # traced again, without the other ranks' weights
    check_call(pipe, twin, rows(device, 1))


@on_three_ranks
def test_pythons_generators_advance_as_in_the_unsplit_model(device):
    model = Net(block=lambda: Layer(lambda layer, y: y * np.random.rand() + random.random()))
    pipe, twin = spread(model, device, loss_fn=square)
    outcomes = []
    for step in (lambda x: square(twin(x)).backward(), pipe.train_step):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        step(rows(device)), step(rows(device))
        outcomes.append((np.random.rand(), random.random()))
    assert outcomes[0] == outcomes[1]
    assert_same_state(pipe, twin)


def branches(net, x):
    x = net.blocks[0](x)
    return net.head(net.blocks[1 if x.sum().item() > 0 else 2](net.blocks[3](x)))


@on_three_ranks
def test_a_model_that_cannot_be_traced_runs_whole(device):
    pipe, twin = spread(Net(branches), device, loss_fn=square)
    for _ in range(3):
        check_step(pipe, twin, rows(device))
        check_call(pipe, twin, rows(device))


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(3, dtype=torch.float64))

    def forward(self, output):
        return square(output * self.scale)


@on_three_ranks
def test_a_loss_function_with_parameters_is_trained(device):
    mine = Weighted().to(device)
    theirs = copy.deepcopy(mine)
    pipe, twin = spread(Net(), device, loss_fn=mine, microbatches=2)
    for _ in range(2):
        check_step(pipe, twin, rows(device), loss_fn=theirs)
    assert_same_state(mine, theirs)


@on_three_ranks
def test_verify_compares_the_gradients_of_every_rank(device):
    pipe, _ = spread(Language(), device, microbatches=2)
    assert pipe.verify(*tokens(device)).gradients == 9


def seeded_apart(device):
    def build(seed):
        torch.manual_seed(seed)
        model = Net(lambda net, x: net.plain(x * net.gain + net.shift))
        model.register_buffer("gain", torch.randn(WIDTH, dtype=torch.float64))
        model.shift = torch.randn(WIDTH, dtype=torch.float64).to(device)
        return model

    pipe, _ = spread(build(rank()), device, loss_fn=square, microbatches=2)
    twin = build(0).to(device)
    check_step(pipe, twin, rows(device))
    assert_same_weights(pipe, twin)


def test_models_from_different_seeds_become_one(device):
    on_ranks(3, seeded_apart, device)


def with_dropout(device, **options):
    model = Net()
    model.blocks[3].append(nn.Dropout(0.5))
    pipe = auto_pipeline(model, loss_fn=square, microbatches=2, **options)
    return [float(pipe.train_step(rows(device))) for _ in range(3)]


def test_noise_on_one_rank_keeps_all_generators_in_step(device):
    found = on_ranks(2, with_dropout, device, devices=[device] * 2)
    torch.manual_seed(0)
    assert found == [pytest.approx(with_dropout(device, devices=[device] * 2))] * 2


def holds_only_its_own(device):
    model = Net(block=lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)))
    pipe, twin = spread(model, device, loss_fn=square)
    check_step(pipe, twin, rows(device))
    own = {name for stage in pipe.plan.stages if stage.rank == rank() for name in stage.parameters}
    for name, parameter in model.named_parameters():
        assert (parameter.untyped_storage().nbytes() > 0) == (name in own)
    saved = copy.deepcopy(pipe.to(device).double().state_dict())
    foreign = next(filter(is_remote, model.parameters()))
    readers = [foreign.sum, foreign.clone, lambda: foreign.data, lambda: torch.tensor(foreign)]
    readers += [
        model.state_dict,
        lambda: torch.save(model, io.BytesIO()),
        lambda: copy.deepcopy(model),
    ]
    for read in [*readers, lambda: model(rows(device))]:
        with pytest.raises(RuntimeError, match="full_state_dict"):
            read()

    pipe.train_step(rows(device))
    pipe.load_state_dict(saved)
    pipe.zero_grad(), twin.zero_grad()
    check_step(pipe, twin, rows(device))
    snapshot, expected = pipe.full_state_dict(), copy.deepcopy(twin.state_dict())
    for parameter in twin.parameters():
        parameter.data *= 2
    pipe.load_state_dict(twin.state_dict())
    assert_close(dict(snapshot), dict(expected), floor=1e-3)
    assert_same_weights(pipe, twin)
    return sorted(saved), sorted(twin.state_dict())


def test_each_rank_holds_only_its_own_weights(device):
    (first, everything), (second, _) = on_ranks(2, holds_only_its_own, device)
    assert sorted(first + second) == everything


def clips(device):
    pipe, twin = spread(Language(), device, microbatches=2)
    check_step(pipe, twin, *tokens(device), loss_fn=itself)
    for chosen in (pipe.parameters(), [p for p in pipe.parameters() if p.grad is not None]):
        with pytest.raises(RuntimeError, match=r"pipe\.clip_grad_norm_"):
            nn.utils.clip_grad_norm_(chosen, 0.01)
    for order in (2, 1, float("inf")):
        check_step(pipe, twin, *tokens(device), loss_fn=itself)
        expected = nn.utils.clip_grad_norm_(twin.parameters(), 0.01, order)
        assert_close(pipe.clip_grad_norm_(0.01, order), expected)
        assert_same_state(pipe, twin)
    for model in (pipe, twin):
        nn.utils.clip_grad_value_(model.parameters(), 0.001)
    assert_same_state(pipe, twin)


def test_clipping_uses_the_whole_norm(device):
    on_ranks(2, clips, device)


def exports(device, folder):
    pipe, twin = spread(Language(), device, microbatches=2)
    check_step(pipe, twin, *tokens(device), loss_fn=itself)
    exported, batch = import_package(pipe.export(folder)).load(device=device), tokens(device)
    assert_close(exported(*batch), twin(*batch))
    check_step(pipe, twin, *tokens(device), loss_fn=itself)


def test_the_first_rank_exports_the_whole_model(device, tmp_path):
    on_ranks(2, exports, device, tmp_path / "stages")


def zoo_case(device, name):
    from tests.zoo import CASES

    case = CASES[name]()
    count = None if case.batch_coupled else 4
    pipe, twin = spread(case.model, device, loss_fn=case.loss, microbatches=count)
    for batch, variant, check in ((8, 0, check_step), (5, 1, check_call)):
        args, kwargs = on(device, case.inputs(batch, variant))
        check(pipe, twin, *args, loss_fn=case.loss, **kwargs)


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        from tests.zoo import CASES

        sample = ["unet_long_skips", "hf_gpt2", "hf_t5", "hf_mixtral"]
        metafunc.parametrize("name", CASES if metafunc.config.getoption("whole_zoo") else sample)


@pytest.mark.slow
def test_a_zoo_model_matches_the_unsplit_model(name, device):
    on_ranks(2, zoo_case, device, name)


class Generates(Net):
    def generate(self, x):
        return self(x).argmax(-1)


def generates_from_a_saved_plan():
    model, x = Generates(), rows()
    expected = model.generate(x)
    options = dict(fsdp=True)
    plan = spread(copy.deepcopy(model), example_args=(x,), **options)[0].plan
    assert torch.equal(spread(model, plan=plan, **options)[0].generate(x), expected)


def test_generate_knows_that_a_saved_plan_has_placed_the_weights():
    on_ranks(3, generates_from_a_saved_plan)
