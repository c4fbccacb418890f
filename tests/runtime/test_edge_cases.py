"""Unusual models and calls, which must give the unsplit model's answer or a clear error."""

import copy
import gc
import multiprocessing
from unittest.mock import Mock, patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe import auto_pipeline
from fxpipe.comm import Aborted, MessageSpec
from fxpipe.comm.backend import spec_of
from fxpipe.comm.c10d import buffers
from fxpipe.comm.c10d.buffer_pool import BufferPool
from fxpipe.comm.channel import WaitTracker
from fxpipe.runtime.params.gradients import GradientAccumulator
from fxpipe.runtime.program_cache import ProgramCache
from tests.compare import assert_same_state, check_step, split, spread, square
from tests.models import WIDTH, Language, Layer, Net, itself, rows, tokens
from tests.ranks import on_ranks

VOCABULARY = 2**14 + 64  # large enough to be sliced


class TwoLosses(Language):
    def forward(self, ids, labels):
        first, second = (self.logits(each).flatten(0, 1) for each in (ids, ids.flip(1)))
        return F.cross_entropy(first, labels.flatten()) + F.cross_entropy(second, labels.flatten())


def head_with_two_losses(make, device, tied):
    pipe, twin = make(TwoLosses(VOCABULARY, tied), device, microbatches=2)
    for _ in range(2):
        check_step(pipe, twin, *tokens(device, vocab=VOCABULARY), loss_fn=itself)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_a_sliced_head_that_feeds_two_losses(tied, in_place, device):
    with patch.object(ProgramCache, "is_memory_tight", return_value=in_place):
        head_with_two_losses(split, device, tied)


def test_the_same_across_processes(device):
    on_ranks(3, head_with_two_losses, spread, device, False)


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


def test_verify_sees_a_nan_where_the_gradient_is_zero():
    model = Net()
    nn.init.zeros_(model.head.weight)
    pipe, finish = split(model, loss_fn=square)[0], GradientAccumulator.finish

    def spoil(gradient):
        total = finish(gradient)
        return total.masked_fill(total == 0, torch.nan)

    pipe.verify(rows())
    with (
        patch.object(GradientAccumulator, "finish", spoil),
        pytest.raises(AssertionError, match="gradient"),
    ):
        pipe.verify(rows())


class Trims(nn.Module):
    def forward(self, x):
        return x[:, : int((x.abs().sum(-1) < 1e4).sum(1).max())]


def test_a_surprising_shape_beside_an_input_of_one_row():
    model = Net(lambda net, x, shift: net.plain(net.trim(net.blocks[0][0](x) + shift)))
    model.trim = nn.Sequential(Trims(), nn.Linear(WIDTH, WIDTH).double())
    pipe, twin = split(model, loss_fn=square)
    x, shift = rows("cpu", 8, 6), rows("cpu", 1, 6)
    check_step(pipe, twin, x, shift)
    x[:, 4:] = 1e6
    check_step(pipe, twin, x, shift)


class FailsOnNan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        if grad.isnan().any():
            raise ArithmeticError
        return grad


def test_a_failed_step_frees_its_gradients():
    def held():
        pipe.zero_grad()
        gc.collect()
        return sum(
            type(each) is nn.Parameter and each.grad is not None for each in gc.get_objects()
        )

    model = Net(block=lambda: Layer(lambda layer, y: FailsOnNan.apply(y)))
    pipe, _ = split(model, loss_fn=square, microbatches=3, schedule="1f1b")
    pipe.train_step(x := rows())
    before, x[-1] = held(), torch.nan
    with pytest.raises(ArithmeticError):
        pipe.train_step(x)
    assert held() == before


def test_a_forked_child_gets_an_error():
    pipe, twin = split(Net(), loss_fn=square)
    check_step(pipe, twin, rows())

    def child():
        with pytest.raises(RuntimeError, match="survive a fork"):
            pipe.train_step(rows())

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    check_step(pipe, twin, rows())


def test_pipeline_parallel_must_agree_with_the_devices():
    with pytest.raises(ValueError, match="pipeline_parallel=4, but devices="):
        auto_pipeline(Net(), devices=["cpu"] * 2, pipeline_parallel=4)


CALLS = []


def test_verify_leaves_loose_tensors_and_globals_as_they_were():
    def body(layer, x):
        layer.total += x.detach().sum()
        layer.held[0].data = layer.held[0] + 1
        CALLS.append(x.tolist())
        return x

    model = Net()
    model.blocks[1] = layer = Layer(body)
    layer.total, layer.held = torch.zeros((), dtype=torch.float64), [torch.zeros(2)]
    split(model, loss_fn=square)[0].verify(rows())
    assert (layer.total.item(), layer.held[0].tolist(), CALLS) == (0, [0, 0], [])


def test_a_failure_to_pack_a_message_is_not_blamed_on_the_peer():
    unreadable, operator = [torch.empty(2, device="meta")], WaitTracker(0, 60)
    manifest, pool = MessageSpec.of("", (spec_of(unreadable[0]),)), BufferPool(torch.device("cpu"))
    with pytest.raises(RuntimeError, match="meta"):
        operator.timed_call("", 1, None, buffers.pack, unreadable, manifest, pool)
    with pytest.raises(Aborted, match="lost touch with rank 1"):
        operator.timed_call("", 1, None, Mock(side_effect=ConnectionResetError))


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
