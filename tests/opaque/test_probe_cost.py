"""Probes of large models stay small: periodic weights, shared results, untraced loops."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from fxpipe import make_plan
from fxpipe.opaque import dispatch_log, periodic_weights, probe
from fxpipe.tracer import attempt
from tests.compare import check_step, square
from tests.models import WIDTH, Layer, Net, rows
from tests.opaque.pipelines import split


def plan_for_experts(activation=None):
    sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=8, vocab_size=64)
    config = hf.MixtralConfig(num_hidden_layers=1, **sizes)
    with torch.device("meta"):
        model = hf.MixtralForCausalLM(config).bfloat16()
    if activation:
        model.model.layers[0].mlp.experts.act_fn = activation
    ids = torch.zeros(4, 8, dtype=torch.long)
    return make_plan(model, None, dict(input_ids=ids, labels=ids), devices="2xH100")


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.sweep
def test_a_probe_through_periodic_weights_still_sees_whether_rows_mix(monkeypatch, mixes):
    monkeypatch.setattr(periodic_weights, "LARGE", 1000)
    notes = plan_for_experts(Centred() if mixes else None).notes
    assert any("do not overlap" in note for note in notes) == mixes


USES = [
    lambda x, w: F.linear(x, w[1], w[0, :, 0]),
    lambda x, w: w[2, 3:50] @ x.T,
    lambda x, w: x.expand(3, -1, -1) @ w.mT,
    lambda x, w: (x.float() @ w.float()[1].T).double(),
    lambda x, w: x @ w.view(-1, 300).T,
]


@pytest.mark.parametrize("use", USES)
def test_a_periodic_weight_takes_no_room_and_computes_as_its_values_do(use):
    made = periodic_weights.PeriodicWeights()
    weight = made.make([3, 200, 300], torch.float64, 0, torch.device("cpu"))
    assert weight.untyped_storage().nbytes() < weight.nbytes / 100
    x = torch.randn(5, 300, dtype=torch.float64)
    with dispatch_log.DispatchLog(set(), made):
        found = use(x, weight)
    torch.testing.assert_close(found, use(x, weight.contiguous()), atol=1e-5, rtol=0)


class Numbered(nn.Linear):
    def __init__(self, place):
        super().__init__(WIDTH, WIDTH, device="meta")
        self.place = place

    def forward(self, x):
        x.data_ptr()  # makes it opaque
        return super().forward(x - x.mean(0) if self.place == 5 else x)


def test_like_blocks_share_a_probe_unless_they_differ(monkeypatch):
    runs, run = [], probe.Prober.run
    monkeypatch.setattr(probe.Prober, "run", lambda *a, **k: runs.append(1) or run(*a, **k))

    def plan(depth):
        runs.clear()
        model, x = nn.Sequential(*map(Numbered, range(depth))), torch.ones(4, WIDTH)
        return make_plan(model, (x,), devices="2xH100", loss_fn=square).notes, len(runs)

    (_, three), (notes, five) = plan(3), plan(5)
    assert five == three + 2 and not any("mixes" in note for note in notes)
    assert any("mixes" in note for note in plan(7)[0])


class Gated(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.axis, self.gate = axis, nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        x.data_ptr()  # makes it opaque
        return x + self.gate * x.softmax(self.axis)


def test_blocks_that_start_from_zero_may_still_differ():
    axes = iter([1, 1, 0, 1])
    model = Net(block=lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), Gated(next(axes))))
    pipe, twin = split(model, loss_fn=square)
    check_step(pipe, twin, rows("cpu"))
    assert any("blocks.2.1" in note and "mixes" in note for note in pipe.plan.notes)


@torch.library.custom_op("tests::read_weight", mutates_args=[])
def read_weight(weight: torch.Tensor) -> torch.Tensor:
    return weight.as_strided([weight.numel()], [1]).sum()  # as a kernel that takes a pointer


def insists(weight):
    assert weight.is_contiguous()


@pytest.mark.parametrize(
    ("use", "writes"),
    [
        (insists, False),
        (read_weight, False),
        (lambda weight: weight.view(-1).mul_(0.9), True),
        (lambda weight: weight.flatten().mul_(0.9), True),
    ],
)
@pytest.mark.sweep
def test_code_may_rely_on_how_a_large_weight_lies_in_memory(use, writes, monkeypatch, device):
    def body(layer, x):
        x.data_ptr()  # makes it opaque
        use(layer.weight.data)
        return x

    monkeypatch.setattr(periodic_weights, "HUGE", 10)
    model, count = Net(block=lambda: Layer(body)), None if writes else 2
    pipe, twin = split(model, device, loss_fn=square, microbatches=count)
    with torch.no_grad():
        torch.testing.assert_close(pipe(x := rows(device)), twin(x))
    assert pipe.plan.microbatches == (count or 1)
    assert any("own state" in note for note in pipe.plan.notes) == writes


def scan(layer, x):
    states = [x[:, 0]]
    for token in x.unbind(1)[1:]:
        states.append((states[-1] + token).tanh())
    return torch.stack(states, 1)


def test_a_long_loop_is_not_unrolled(monkeypatch, device):
    monkeypatch.setattr(attempt, "MOST_CALLS", 20)
    pipe, twin = split(Net(block=lambda: Layer(scan)), device, loss_fn=square, microbatches=2)
    check_step(pipe, twin, rows(device, 4, 16))
    check_step(pipe, twin, rows(device, 4, 13))
    assert pipe.traces == 1 and any("in a loop" in note for note in pipe.plan.notes)


def test_a_loop_is_unrolled_if_a_cut_lies_in_its_module(monkeypatch):
    class Scans(nn.Sequential):
        def forward(self, x):
            return self[1](scan(self, self[0](x)))

    monkeypatch.setattr(attempt, "MOST_CALLS", 8)
    model = Net(block=lambda: Scans(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)))
    pipe, twin = split(model, ranks=2, loss_fn=square, split_at="blocks.1.1")
    check_step(pipe, twin, rows("cpu", 4, 6))


class Remembers(nn.Linear):
    def forward(self, x, memory):
        memory.append(scan(self, super().forward(x)))


def test_a_loop_that_cannot_be_opaque_is_unrolled_after_all(monkeypatch):
    def body(net, x):
        memory = [x]
        for block in net.blocks:
            block(memory[-1], memory)
        return net.head(memory[-1])

    monkeypatch.setattr(attempt, "MOST_CALLS", 8)
    model = Net(body, lambda: Remembers(WIDTH, WIDTH))
    pipe, twin = split(model, loss_fn=square, microbatches=2)
    check_step(pipe, twin, rows("cpu", 4, 6))
    assert pipe.plan.microbatches == 2
