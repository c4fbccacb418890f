"""What an opaque module writes is written once for each step, and is seen in every process."""

import collections
import contextvars
import logging
import random
import threading
import types
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

from fxpipe import auto_pipeline
from fxpipe.comm import RankFailure
from fxpipe.runtime.program_cache import ProgramCache
from tests.compare import assert_close, check_call, check_step, split, spread, square
from tests.models import WIDTH, Layer, Net, opaque, rows
from tests.ranks import on_ranks, rank

HUGE = 1e6  # no probe's data is as large


def is_huge(tensor):
    """In numpy, where no probe can turn the answer round."""
    return np.abs(tensor.detach().cpu().numpy()).max() > HUGE


class Meter:
    def __init__(self):
        self.total = 0.0

    def add(self, amount):
        self.total += amount


class Watchful(nn.Linear):
    """Runs `effect` if any value is huge."""

    def __init__(self, effect):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.effect = effect
        self.register_buffer("count", torch.ones((), dtype=torch.float64))
        self.loose, self.array = torch.zeros(2), np.zeros(2)
        self.notes = types.SimpleNamespace(seen=0, sizes=[], meter=Meter(), by_name={})

    def forward(self, x):
        if is_huge(x):
            self.effect(self, x)
        return super().forward(x.tanh()) * self.count.clone()

    def state(self):
        notes = vars(self.notes) | {"meter": self.notes.meter.total}
        return notes, self.loose.tolist(), self.array.tolist()


def watchful(effect, body=None):
    model = Net(body)
    model.blocks[0], model.blocks[1] = nn.Linear(WIDTH, WIDTH).double(), Watchful(effect)
    return model


def everything(layer, x):
    layer.count += 1
    layer.loose.data[0] += len(x)
    layer.array[1] += len(x)
    layer.notes.seen += 1
    layer.notes.sizes.append(len(x))
    layer.notes.by_name[len(layer.notes.by_name)] = len(x)
    layer.notes.meter.add(len(x) ** 2)


def assigns_data(layer, x):
    layer.bias.data = layer.bias.data + 1


def through_numpy(layer, x):
    layer.loose.numpy()[0] += 1


EFFECTS = {
    "many at once": everything,
    "a parameter": lambda layer, x: layer.bias.data.add_(1),
    "a parameter's memory": assigns_data,
    "through numpy": through_numpy,
    "an out argument": lambda layer, x: torch.add(layer.loose, 1, out=layer.loose),
}


def rare_effect(make, device, effect, scales=(1, HUGE**2, 1), **options):
    model = watchful(effect)
    pipe, twin = make(model, device, loss_fn=square, **options)
    for scale in scales:
        check_step(pipe, twin, rows(device) * scale)
        assert model.blocks[1].state() == twin.blocks[1].state()
    return pipe


@pytest.mark.parametrize("name", EFFECTS)
@pytest.mark.sweep
def test_an_effect_on_a_rare_branch_happens_once(name):
    rare_effect(split, "cpu", EFFECTS[name], recompute=True)


def test_a_rare_effect_costs_only_its_own_step_unless_it_recurs(device):
    pipe = rare_effect(split, device, everything)
    assert not any("side effects" in note for note in pipe.plan.notes)
    pipe = rare_effect(split, device, everything, scales=(1, HUGE**2, HUGE**2, 1))
    assert any("side effects" in note for note in pipe.plan.notes)


def test_rare_prints_and_logs_appear_once(capsys, caplog):
    def effect(layer, x):
        print("rows:", len(x))
        logging.getLogger("model").warning("rows: %d", len(x))

    pipe, _ = split(watchful(effect), loss_fn=square, recompute=True)
    pipe.train_step(rows())
    pipe.train_step(rows() * HUGE**2)
    logged = [record.getMessage() for record in caplog.records if record.name == "model"]
    assert (capsys.readouterr().out, logged) == ("rows: 6\n", ["rows: 6"])


@pytest.mark.parametrize("place", ["pure", "with other effects", "after the last layer"])
@pytest.mark.parametrize("read", [lambda layer: layer.count, lambda layer: layer.notes.seen + 1])
@pytest.mark.sweep
def test_traced_code_sees_a_rare_effect_in_the_same_step(place, read):
    def body(net, x):
        x = net.plain(x)
        if place == "after the last layer":
            x = net.last(x.mean(0).expand(WIDTH, -1).t())
        return x * read(net.last if place == "after the last layer" else net.blocks[1])

    model = watchful(everything, body)
    if place == "with other effects":
        model.blocks[1].register_forward_hook(lambda layer, *_: layer.notes.sizes.append(0))
    elif place == "after the last layer":
        model.last, model.blocks[1] = model.blocks[1], nn.Identity()
        model.blocks[2] = model.blocks[3] = nn.Linear(WIDTH, WIDTH).double()
    pipe, twin = split(model, loss_fn=square)
    for scale in (1, HUGE**2, 1):
        check_step(pipe, twin, rows() * scale)


def test_the_effects_of_traced_code_are_not_repeated():
    def body(net, x):
        net.blocks[1].notes.calls += 1
        return net.plain(x)

    model = watchful(lambda layer, x: layer.count.add_(1), body)
    model.blocks[1].notes.calls = 0
    pipe, twin = split(model, loss_fn=square)
    for scale in (1, HUGE**2):
        check_step(pipe, twin, rows() * scale)
    assert model.blocks[1].notes.calls == 2


def test_a_rare_write_to_an_input():
    def body(net, x):
        x = net.blocks[0](x)
        return net.head(net.blocks[3](net.blocks[2](net.blocks[1](x))) + x)

    pipe, twin = split(watchful(lambda layer, x: x.data.clamp_(-1, 1), body), loss_fn=square)
    for scale in (1, HUGE**2):
        check_step(pipe, twin, rows() * scale)


def test_the_steps_other_effects_are_not_repeated(capsys):
    model = watchful(everything)
    model.blocks[2] = nn.BatchNorm1d(WIDTH).double()
    model.blocks[3] = Watchful(everything)

    def reports(layer, args, output):
        everything(layer, output)
        print(len(output))

    model.blocks[3].register_forward_hook(reports)
    pipe, twin = split(model, loss_fn=square)
    for scale in (1, HUGE**2):
        check_step(pipe, twin, rows() * scale)
        assert model.blocks[3].state() == twin.blocks[3].state()
        assert capsys.readouterr().out == "6\n" * 2  # the twin's and ours


def test_a_step_that_cannot_be_tried_again_is_undone_and_names_the_module():
    model = watchful(everything)
    pipe, twin = split(model, loss_fn=square)
    with patch.object(ProgramCache, "is_memory_tight", return_value=True):
        check_step(pipe, twin, rows())
        with pytest.raises(RuntimeError, match=r"blocks\.1 .* did not do when it was probed"):
            pipe.train_step(x := rows() * HUGE**2)
        assert model.blocks[1].state() == twin.blocks[1].state()
        twin.zero_grad()
        check_step(pipe, twin, x)


LOCAL = threading.local()
VARIABLE = contextvars.ContextVar("calls", default=0)


def test_writes_to_thread_locals_and_context_variables_reach_the_caller():
    def body(layer, x):
        LOCAL.calls += 1
        VARIABLE.set(VARIABLE.get() + 1)
        return x * LOCAL.calls / VARIABLE.get() ** 2

    pipe, twin = split(Net(block=lambda: Layer(opaque(body))))
    results, x = [], rows()
    for model in (pipe, twin):
        LOCAL.calls = 0
        VARIABLE.set(0)
        results.append([model(x), model(x)])
        assert (LOCAL.calls, VARIABLE.get()) == (8, 8)
    assert_close(*results)


def records_gradients(layer, x):
    x.register_hook(lambda grad: layer.log.append(grad))
    return x


def test_a_tensor_hook_with_an_effect_runs_once():
    model = Net(block=lambda: Layer(records_gradients))
    for block in model.blocks:
        block.log = []
    pipe, twin = split(model, recompute=True)
    check_call(pipe, twin, rows())
    assert_close(model.blocks[1].log, twin.blocks[1].log)


SPIKES = []


class NotesSpikes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        if is_huge(grad):
            SPIKES.append(len(grad))
        return grad


def rare_effect_in_the_callers_backward_pass(device, make=spread):
    SPIKES.clear()
    pipe, _ = make(
        Net(block=lambda: Layer(lambda _, x: NotesSpikes.apply(x))), device, microbatches=2
    )
    with pytest.raises(RuntimeError, match=r"blocks\.\d changes a list"):
        square(pipe(rows(device))).mul(HUGE**3).backward()
    assert SPIKES == []
    square(pipe(rows(device))).mul(HUGE**3).backward()
    assert SPIKES == [6] * 4


def test_a_backward_pass_that_cannot_be_tried_again_is_right_the_next_time():
    rare_effect_in_the_callers_backward_pass("cpu", split)


# Across processes

TALLY = collections.Counter()


def writes_everywhere():
    """Each block adds to state that all of them share, and reads what the earlier ones wrote."""
    calls = 0

    def body(layer, x):
        nonlocal calls
        calls += 1
        TALLY["rows"] += len(x)
        layer.last, layer.peak = x.detach(), x.abs().max().item()
        layer.shared["order"].append((layer, calls, TALLY["rows"], random.random()))
        layer.shared.setdefault("sums", []).append(x.detach().sum(0))
        layer.total += x.detach().mean().cpu()
        x.register_hook(lambda grad: layer.shared["order"].append((layer, grad)))
        return x * len(layer.shared["order"]) * layer.total.clone() + np.random.rand()

    model = Net(block=lambda: Layer(body))
    shared, total = {"order": []}, torch.ones((), dtype=torch.float64)
    for block in model.blocks:
        block.shared, block.total = shared, total
    return model


def describe(model):
    first, index = model.blocks[0], {block: i for i, block in enumerate(model.blocks)}
    order = [(index[layer], *rest) for layer, *rest in first.shared["order"]]
    kept = [(block.last, block.peak) for block in model.blocks]
    state = order, first.shared["sums"], first.total, kept, TALLY["rows"], random.random()
    return as_tensors(state)


def as_tensors(item):
    if isinstance(item, (list, tuple)):
        return [as_tensors(part) for part in item]
    return torch.as_tensor(item, dtype=torch.float64)


def shared_python_state(device):
    x, found = rows(device), []
    for pipelined in (False, True):
        torch.manual_seed(0), random.seed(0), np.random.seed(0), TALLY.clear()
        model = writes_everywhere().to(device)
        run = auto_pipeline(model, devices=[device] * 3, loss_fn=square) if pipelined else model
        losses = [square(run(x))]
        losses[0].backward()
        if pipelined:
            with patch.object(torch.Tensor, "__reduce_ex__", side_effect=AssertionError):
                losses.append(run.train_step(x))
            assert "runs as it is, with its weights" not in str(run.plan.notes)
        else:
            losses.append(square(run(x)))
            losses[1].backward()
        found.append((losses, describe(model)))
    assert_close(*found)


def test_every_process_sees_the_state_that_the_unsplit_model_would(device):
    on_ranks(3, shared_python_state, device)


def rare_effect_in_another_process(device):
    rare_effect(spread, device, everything, scales=(1, HUGE**2, 1, HUGE**2))


def test_a_rare_effect_in_one_process_happens_once_in_all(device):
    on_ranks(3, rare_effect_in_another_process, device)


def counting_blocks(shares):
    """Their only effect is on a tensor, so they may be given micro-batches."""

    def body(layer, x):
        layer.rows += len(x)
        return x

    model, common = Net(block=lambda: Layer(opaque(body))), torch.zeros(())
    for block in model.blocks:
        block.rows = common if shares else torch.zeros(())
    return model


def tensors_written_under_micro_batches(device):
    pipe, _ = spread(counting_blocks(shares=False), device, loss_fn=square, microbatches=2)
    pipe.train_step(rows(device))
    assert (pipe.plan.microbatches, [block.rows for block in pipe.blocks]) == (2, [6] * 4)
    pipe, _ = spread(counting_blocks(shares=True), device, loss_fn=square, microbatches=2)
    with pytest.raises((ValueError, RankFailure), match=r"several processes write blocks\.0\.rows"):
        pipe.train_step(rows(device))
    assert pipe.blocks[0].rows == 0


def test_overlapping_stages_may_write_their_own_tensors_but_no_shared_one(device):
    on_ranks(3, tensors_written_under_micro_batches, device)


def keeps_a_function(layer, x):
    layer.log.append(lambda: None)
    return x


def state_that_cannot_be_sent(device):
    model = Net(block=lambda: Layer(opaque(keeps_a_function)))
    for block in model.blocks:
        block.log = []
    pipe, _ = spread(model, device, loss_fn=square)
    with pytest.raises((ValueError, RankFailure), match=r"blocks\.0\.log something that cannot"):
        pipe.train_step(rows(device))
    assert not any(block.log for block in model.blocks)


def test_state_that_cannot_be_sent_is_named_and_undone(device):
    on_ranks(3, state_that_cannot_be_sent, device)


def test_a_late_backward_pass_is_right_the_next_time_in_every_process(device):
    on_ranks(3, rare_effect_in_the_callers_backward_pass, device)


def rare_effect_in_the_other_replica(device):
    model = watchful(through_numpy)
    pipe, twin = spread(model, device, data_parallel=2, timeout=20)
    for scale in (1, HUGE**2, 1):
        x = rows(device)
        x[3:] *= scale
        with torch.no_grad():
            assert_close(pipe(x.chunk(2)[rank()]), twin(x).chunk(2)[rank()])
        assert model.blocks[1].state() == twin.blocks[1].state()


def test_a_replica_that_learns_of_a_rare_effect_only_at_the_commit_tries_again(device):
    on_ranks(2, rare_effect_in_the_other_replica, device)
