"""Lazy calls on the stages, in threads and in processes, beside the unsplit model."""

import gc
import threading
from collections import Counter

import pytest
import torch
from torch import nn

from fxpipe import ops
from fxpipe.partition.schedule.actions import Action, ActionKind
from fxpipe.runtime.execution.stage_state import StageState
from fxpipe.runtime.lazy.stages.state import LazyStepState
from fxpipe.runtime.lazy.switch import lazy_execution
from fxpipe.runtime.lowering.mode import CallMode
from tests.compare import assert_close, assert_same_state, check_call, check_step, square
from tests.models import VOCAB, WIDTH, Net, itself, rows
from tests.ranks import on_ranks
from tests.runtime.lazy.stages.support import Captioner, captions, pipeline, plain_loss

FORWARD = ActionKind.FORWARD
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def run_scenario(name, device):
    with lazy_execution("always"):
        SCENARIOS[name](device)


def step(pipe, twin, batch):
    check_step(pipe, twin, *batch, loss_fn=itself)


def has_no_gradients(pipe):
    return all(parameter.grad is None for parameter in pipe.parameters())


def squared_loss(model, logits, labels):
    return plain_loss(model, logits, labels).square() * model.temperature


def logged(x):
    x.sum().item()
    return x


@scenario
def images_follow_their_rows_under_each_schedule(device):
    for schedule in ("1f1b", "zb-h1", "zb-v"):
        pipe, twin = pipeline(Captioner(), device, schedule=schedule)
        for images in ((1, 0, 2, 0), (0, 0, 0, 1, 0), (0, 0, 0, 0)):
            step(pipe, twin, captions(device, images))
            assert pipe.instructions().mode is CallMode.FUSED
            assert pipe.plan.microbatches == 4


@scenario
def a_loss_that_is_not_linear_and_reads_a_weight(device):
    modes = {"gpipe": CallMode.FORWARD_THEN_BACKWARD, "1f1b": CallMode.TWO_PASS}
    for schedule, mode in modes.items():
        pipe, twin = pipeline(Captioner(finish=squared_loss), device, schedule=schedule)
        step(pipe, twin, captions(device))
        assert pipe.instructions().mode is mode


@scenario
def a_call_with_and_without_gradients(device):
    pipe, twin = pipeline(Captioner(finish=lambda model, logits, labels: logits.mT), device)
    check_call(pipe, twin, *captions(device))
    with torch.inference_mode():
        check_call(pipe, twin, *captions(device))
    assert pipe.instructions().mode is CallMode.FORWARD


@scenario
def python_reads_a_value_in_every_block(device):
    pipe, twin = pipeline(Captioner(between=logged), device)
    for _ in range(2):
        step(pipe, twin, captions(device))
    check_call(pipe, twin, *captions(device), loss_fn=itself)


@scenario
def weights_that_no_microbatch_needs_get_zeros(device):
    def ignoring_the_first_row(model, logits, labels):
        model.unused = logits * model.temperature
        return plain_loss(model, logits[1:], labels[1:])

    def without_it(model, logits, labels):
        return plain_loss(model, logits[1:], labels[1:])

    for finish in (without_it, ignoring_the_first_row):
        pipe, twin = pipeline(Captioner(finish=finish), device)
        step(pipe, twin, captions(device, images=(2, 0, 0, 0, 0)))
        assert not twin.tower[0].weight.grad.any() and twin.temperature.grad is None


@scenario
def inputs_get_their_gradients(device):
    def skipping(net, x):
        return net.plain(logged(net.blocks[0](x))) + x[:, :3]

    pipe, twin = pipeline(Net(skipping), device, loss_fn=square)
    ours = rows(device).requires_grad_()
    theirs = ours.detach().requires_grad_()
    pipe.train_step(ours * 2)
    square(pipe(ours)).backward()
    (square(twin(theirs * 2)) + square(twin(theirs))).backward()
    assert_close(ours.grad, theirs.grad)
    assert_same_state(pipe, twin)


@scenario
def hooks_run_once_and_autograd_grad_adds_nothing(device):
    pipe, twin = pipeline(Captioner(between=logged), device)
    batch, calls = captions(device), []
    step(pipe, twin, batch)
    own = {name: p for name, p in pipe.named_parameters() if p.grad is not None}
    pipe.zero_grad()
    loss = pipe(*batch)
    found = torch.autograd.grad(loss, list(own.values()), retain_graph=True)
    assert has_no_gradients(pipe)
    assert_close(found, tuple(twin.get_parameter(name).grad for name in own))
    loss.backward()
    assert_same_state(pipe, twin)
    with pytest.raises(RuntimeError, match=r"back-propagated already|a second time"):
        loss.backward()

    for name, parameter in pipe.named_parameters():
        parameter.register_hook(lambda grad, name=name: calls.append(name))
    pipe.train_step(*batch)
    assert sorted(calls) == sorted(own)


class Fails(torch.autograd.Function):
    armed = False

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        if Fails.armed:
            raise ZeroDivisionError
        return grad * 2


@scenario
def a_step_that_fails_in_its_first_evaluation_adds_nothing(device):
    def failing_early(net, x):
        return net.plain(logged(Fails.apply(net.blocks[0](x)))) * net.head.bias.sum()

    pipe, twin = pipeline(Net(failing_early), device, loss_fn=square)
    check_step(pipe, twin, rows(device))
    Fails.armed = True
    try:
        with pytest.raises((ZeroDivisionError, RuntimeError)):
            pipe.train_step(rows(device))
    finally:
        Fails.armed = False
    assert_same_state(pipe, twin)
    check_step(pipe, twin, rows(device))


@scenario
def recomputation_draws_the_same_masks(device):
    found, batch = [], captions(device)
    for checkpointed, recompute in ((False, False), (True, False), (True, True)):
        torch.manual_seed(1)
        model = Captioner(checkpointed=checkpointed)
        for block in model.blocks:
            block.append(nn.Dropout(0.5))
        pipe, _ = pipeline(model, device, recompute=recompute, schedule="1f1b", split_at="blocks.2")
        torch.manual_seed(2)
        loss = pipe.train_step(*batch)
        found.append([loss, *(p.grad for p in pipe.parameters() if p.grad is not None)])
        assert pipe.train_step(*batch) != loss
    assert_close(found[1], found[0])
    assert_close(found[2], found[0])


@scenario
def recomputation_reads_a_buffer_as_the_forward_pass_did(device):
    def shifting(net, x):
        y = logged(net.plain(x + net.head.weight[0] + net.shift))
        net.shift.add_(1)
        return y

    model = Net(shifting)
    model.register_buffer("shift", torch.ones(WIDTH, dtype=torch.float64))
    pipe, twin = pipeline(model, device, recompute=True, loss_fn=square)
    check_step(pipe, twin, rows(device))


@scenario
def only_what_is_read_is_sent(device):
    def logging_its_loss(model, logits, labels):
        return logged(plain_loss(model, logits, labels))  # while the logits are alive

    pipe, twin = pipeline(Captioner(finish=logging_its_loss), device, split_at="blocks.2")
    step(pipe, twin, batch := captions(device))
    with pipe.log_communication() as log:
        step(pipe, twin, batch)
    sent = Counter()
    for entry in log.entries:
        sent[entry.operation] += entry.nbytes
    assert sent["send activations"] == sent["send gradients"] == batch[0].numel() * WIDTH * 8
    assert sent["send results"] <= 8


@scenario
def nothing_outlives_its_step(device):
    def states():
        return sum(type(item) is LazyStepState for item in gc.get_objects())

    pipe, twin = pipeline(Captioner(between=logged, checkpointed=True), device)
    step(pipe, twin, captions(device))
    gc.collect()
    gc.disable()
    try:
        before = states()
        pipe.train_step(*captions(device))
        loss = pipe(*captions(device))
        assert states() > before
        del loss
        assert states() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("name", SCENARIOS)
def test_in_threads(name, device):
    run_scenario(name, device)


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.sweep
def test_in_two_processes(name, device):
    on_ranks(2, run_scenario, name, device)


def test_in_three_processes(device):
    for name in ("python_reads_a_value_in_every_block", "inputs_get_their_gradients"):
        on_ranks(3, run_scenario, name, device)


@pytest.fixture
def always_lazy():
    with lazy_execution("always"):
        yield


@pytest.mark.parametrize("autocast", [False, True])
def test_weight_gradients_are_left_to_the_schedule(autocast, device, always_lazy, monkeypatch):
    def noting(deferred):
        shapes.update(tuple(each.weight.shape) for each in deferred)
        compute(deferred)

    shapes, compute = set(), ops.compute_weight_grads
    monkeypatch.setattr(ops, "compute_weight_grads", noting)
    pipe, twin = pipeline(Captioner().float(), device, schedule="zb-v")
    ids, labels, pixels = captions(device)
    with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=autocast):
        check_step(pipe, twin, ids, labels, pixels.float(), loss_fn=itself, tolerance=autocast / 50)
    assert shapes == {(WIDTH, 3, 1), (WIDTH, WIDTH), (VOCAB, WIDTH)}


def test_an_error_names_the_module_and_the_line(always_lazy):
    pipe, twin = pipeline(Captioner(), "cpu")
    step(pipe, twin, captions())
    ids, labels, pixels = captions()
    ids[-1, -1] = VOCAB
    with pytest.raises(IndexError, match=r"Raised in embed \(.*support.py:\d+\)"):
        pipe.train_step(ids, labels, pixels)
    assert_same_state(pipe, twin)


def test_two_stages_work_at_once(always_lazy, monkeypatch):
    def meeting(stage, instruction, mailbox):
        if instruction.action in (Action(FORWARD, 0, 1), Action(FORWARD, 1, 0)):
            barrier.wait(timeout=60)
        forward(stage, instruction, mailbox)

    barrier, forward = threading.Barrier(2), StageState.forward
    monkeypatch.setattr(StageState, "forward", meeting)
    pipe, twin = pipeline(Captioner(), "cpu", schedule="1f1b")
    with pipe.record() as recording:
        step(pipe, twin, captions())
    (_, first, *_), (second, *_) = recording.last_step
    assert max(first.start, second.start) < min(first.end, second.end)
    assert "SEND activations, stage 0 -> 1, mb 3" in repr(pipe.instructions())
