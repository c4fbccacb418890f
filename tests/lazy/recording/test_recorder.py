"""What the recorder makes of a model's Python, compared with running it."""

import copy
from typing import ClassVar

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxpipe._torch.remote_parameters import make_remote
from fxpipe.ir.graph import LateBound, Untraceable, op_name
from fxpipe.lazy.graph import calls_for
from fxpipe.lazy.recording.checks import NotFinite
from tests.lazy.recording.support import backward, build, compare, gradients, recorder_for


def names(calls):
    return [op_name(call.signature.target) for call in calls]


def record(model, x, device="cpu", **options):
    recorder = recorder_for(model, device, **options)
    with recorder.recording():
        output = model(x)
    return recorder, output


def test_only_calls_that_need_a_weight_are_recorded(device):
    def body(net, x):
        h = net.first(x.sin())
        mask = torch.vmap(lambda i: torch.arange(6, device=x.device) > i)(h.new_ones(4).cumsum(0))
        shift = torch.zeros_like(h) + x.type_as(h) + x[0].expand_as(h) + x.to(net.first.weight)
        return net.second(h.masked_fill(mask, shift.sum().item()))

    calls = compare(body, device)
    assert names(calls) == ["linear", "masked_fill", "linear"]
    assert [call.module for call in calls] == ["first", "", "second"]
    assert {(call.line.file, call.line.function) for call in calls} == {(__file__, "body")}
    assert [value.weight for value in calls[0].inputs] == [None, "first.weight", "first.bias"]


def test_calls_that_look_alike_share_a_signature_between_recordings():
    def body(net, x):
        h = net.first(x) + net.second(x)
        return h * 0.0, h * -0.0, h * 0, h.to(x.device, torch.float32)

    first, second = ([call.signature for call in compare(body)] for _ in range(2))
    assert first == second
    assert first[0] is first[1] and len(set(first)) == len(first) - 1
    assert first[-1].kwargs["device"] is LateBound.DEVICE


def test_only_calls_that_draw_are_random():
    model, x = build(lambda net, x: F.dropout(F.dropout(net.first(x), 0.0), 0.5).normal_())
    recorder, _output = record(model, x)
    assert [call.signature.random for call in calls_for(recorder.alive())] == [False, True, True]


def test_selection_by_constants_needs_no_evaluation(device):
    def body(net, x):
        h, counts = net.first(x), torch.tensor([2, 0, 1, 3], device=x.device)
        return h[x > 0], h[:, x[0] > 0], h.masked_select(x[0] > 0), h.repeat_interleave(counts, 0)

    compare(body, device)


def test_the_ctc_loss_needs_no_evaluation():
    def body(net, x):
        log_probs = net.first(x).view(4, 2, 3).log_softmax(-1)
        given = torch.tensor([[1, 2], [2, 0]]), torch.tensor([4, 3]), torch.tensor([2, 1])
        return [F.ctc_loss(log_probs, *given, reduction=each) for each in ("mean", "none")]

    assert names(compare(body)).count("ctc_loss") == 2


READS = {
    "item": lambda h: h.sum().item(),
    "bool": lambda h: 2 if h.sum() > 0 else 3,
    "numpy": lambda h: float(np.asarray(h.detach().cpu()).sum()),
    "format": lambda h: float(f"{h.mean():.3f}") + len(str(h.detach().cpu())),
    "list of tensors": lambda h: torch.tensor([h.detach().min(), h.detach().max()]).sum().item(),
    "nonzero": lambda h: len((h > 0).nonzero()),
    "mask": lambda h: h[h > 0].sum(),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_computes_what_is_alive_and_python_goes_on(read, device):
    def body(net, x):
        h = net.first(x)
        return net.second(h) * READS[read](h)

    compare(body, device, reads=None)


def test_cond_takes_one_branch():
    model, x = build(lambda net, x: torch.cond(x.sum() > 0, net.first, net.second, (x,)))
    recorder, output = record(model, x)
    recorder.finish()
    torch.testing.assert_close(output, (model.first if x.sum() > 0 else model.second)(x))


def test_fetched_indices_are_constants():
    def body(net, x):
        best = net.first(x).argmax(1)
        return [net.second(x)[:, best[row].item() :] * (best + 1).max().item() for row in range(4)]

    compare(body, reads=1)


def test_small_weights_and_earlier_results_are_read_without_an_evaluation():
    def body(net, x):
        h = net.first(x) * (2 if net.second.bias.sigmoid().mean() > 0.5 else 3)
        sums = [row.sum().item() for row in h]
        return net.second(h) * max(sums)

    compare(body, reads=1)


def test_an_encoder_that_would_zero_its_padding_is_refused():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    padding = torch.tensor([[False, True]])
    with (
        torch.no_grad(),
        pytest.raises(Untraceable, match="nested"),
        recorder_for(model).recording(),
    ):
        model(torch.ones(1, 2, 4), None, padding)


def test_transforms_of_lazy_tensors():
    def body(net, x):
        return torch.vmap(net.first)(x), torch.func.jvp(lambda h: net.second(h).sin(), (x,), (x,))

    compare(body)


def test_a_random_value_is_drawn_once_though_it_is_read():
    def body(net, x):
        h = F.dropout(net.first(x), 0.5)
        row, other = h[0], h[1]
        del h
        before = other.tolist()
        row.zero_()
        return other, torch.tensor(before, dtype=x.dtype)

    recorder, (after, before) = record(*build(body))
    recorder.finish()
    assert torch.equal(after, before)


def test_an_assertion_is_checked_with_the_next_evaluation():
    model, x = build(lambda net, x: torch._assert_async(net.first(x).abs().sum() < 0, "negative"))
    recorder, _ = record(model, x)
    assert not recorder.reads
    with pytest.raises(RuntimeError, match="negative"):
        recorder.finish()


def test_a_guard_against_overflow_is_checked_afterwards():
    def body(net, x):
        h = net.first(x)
        if not h.isfinite().all() or (h.isinf() | h.isnan()).any():
            h = h.nan_to_num()
        return net.second(h), torch.distributions.Categorical(logits=h).entropy()

    compare(body, expects_finite=True)
    compare(body, reads=1)
    model, x = build(body)
    recorder, _output = record(model, x / 0, expects_finite=True)
    with pytest.raises(NotFinite):
        recorder.finish()


def test_a_lazy_tensor_answers_as_a_real_one(device):
    def body(net, x):
        h = net.first(x)
        tensors = h, h.t(), h.detach(), h.cpu(), h.argmax(1), copy.deepcopy(h.detach()), h[1:, 2]
        facts = [
            [t.requires_grad, t.grad_fn is None, t.is_leaf, t.is_contiguous(), t.device == x.device]
            for t in tensors
        ]
        return facts, [(*t.stride(), t.storage_offset()) for t in tensors], tensors

    compare(body, device)


@pytest.mark.parametrize("hook", ["register_hook", "retain_grad", "requires_grad_"])
def test_the_gradient_of_an_activation_can_be_seen(hook):
    def body(net, x):
        net.kept = h = net.first(x).detach() if hook == "requires_grad_" else net.first(x)
        getattr(h, hook)(*([net.seen.append] if hook == "register_hook" else []))
        return net.second(h) * h

    model, x = build(body)
    model.seen = []
    twin = copy.deepcopy(model)
    recorder, output = record(model, x)
    recorder.finish()
    backward(output)
    backward(twin(x))
    seen = [net.seen if hook == "register_hook" else net.kept.grad for net in (model, twin)]
    torch.testing.assert_close(*seen)


def test_autocast_gives_the_same_types_and_values(device):
    def body(net, x):
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=True):
            h = net.first(x).float()
            before = net.second(h.clone()), torch.einsum("ij,kj->ik", h, h)
            changed = h * 1
            F.linear(changed, x)
            changed.add_(1)
            real = torch.einsum("ij,kj->ik", x, x)
            return before, F.linear(changed, x), F.layer_norm(before[0], (6,)), real

    compare(body, device, torch.float32)


@pytest.mark.parametrize("reentrant", [False, True])
def test_calls_know_their_checkpoint(reentrant):
    def body(net, x):
        h = net.first(x)
        for _ in range(2):
            h = checkpoint(lambda h: net.second(h).tanh(), h, use_reentrant=reentrant)
        return h

    assert [call.context.checkpoint for call in compare(body)] == [None, 0, 0, 1, 1]


def test_what_escapes_a_reentrant_checkpoint_has_no_gradient():
    def body(net, x):
        def inner(h):
            shared["key"] = key = net.second(h)
            shared["result"] = key.sin()
            return shared["result"]

        shared = {}
        return (
            checkpoint(inner, net.first(x), use_reentrant=True) * shared["key"] + shared["result"]
        )

    compare(body)


def test_a_read_inside_a_checkpoint():
    def inner(net, h):
        return net.second(h * net.first(h).sum().item())

    compare(lambda net, x: checkpoint(inner, net, net.first(x), use_reentrant=False), reads=1)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad, None


reverse = Reversed.apply


def test_a_custom_function_is_one_call_even_by_an_alias(device):
    def body(net, x):
        h = reverse(net.first(x), 3.0)
        with torch.no_grad():
            frozen = reverse(h, 3.0)
        return Reversed.apply(net.second(h.relu_()), 5.0), frozen, reverse(x, 1.0)

    compare(body, device)


class Counted(torch.autograd.Function):
    """It has an effect, so it runs at once."""

    calls: ClassVar[list[None]] = []

    @staticmethod
    def forward(ctx, x):
        Counted.calls.append(None)
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


def test_a_call_that_runs_at_once_may_write_in_place():
    def body(net, x):
        h = net.first(x)
        row = h[0]
        return Counted.apply(h).relu_(), row * 1

    compare(body, reads=1)


def test_a_packed_sequence():
    def body(net, x):
        packed = nn.utils.rnn.pack_padded_sequence(net.first(x).view(4, 2, 3), [4, 2])
        return nn.utils.rnn.pad_packed_sequence(recurrent(packed)[0])[0]

    recurrent = nn.GRU(3, 2).double()
    compare(body, reads=None)


def test_compiled_code_is_recorded_as_it_is_written():
    model, x = build(torch.compile(lambda net, x: net.first(x).sin(), fullgraph=True))
    recorder, _output = record(model, x)
    assert names(calls_for(recorder.alive())) == ["linear", "sin"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_without_gradients(mode):
    def body(net, x):
        h = net.first(x)
        h[:, 0] = net.second.weight.t()[0, :4]
        net.total += h.sum(0)
        return h

    with mode():
        compare(body)


@pytest.mark.parametrize("kind", ["meta", "remote"])
def test_weights_without_values_give_the_same_graph(kind):
    def body(net, x):
        positions = torch.arange(6, device=net.first.weight.device).to(net.first.weight)
        return net.norm(net.first(x) * positions.sum().item()) @ net.second.weight.T

    model, x = build(body)
    recorder, _output = record(model, x)
    expected = [call.signature for call in calls_for(recorder.alive())]
    recorder.abandon()
    del _output
    if kind == "meta":
        model.to("meta")
    for parameter in model.parameters() if kind == "remote" else ():
        make_remote(parameter, "it lives elsewhere", torch.device("cpu"))
    recorder, _output = record(model, x)
    assert set(expected) <= {call.signature for call in calls_for(recorder.alive())}


def test_an_abandoned_recording_leaves_no_trace():
    def body(net, x):
        if not cache:
            cache.extend([net.second.weight.sum(0), torch.zeros(6).add_(1)])
        x[:, 0] += 1
        net.total.add_(1)
        net.total.data = net.total * 2
        return net.norm(net.first(x.unsqueeze_(0)[0])) + cache[0] + cache[1]

    cache = []
    model, x = build(body)
    twin, twin_x = copy.deepcopy((model, x))
    record(model, x)[0].abandon()
    torch.testing.assert_close((model.state_dict(), x), (twin.state_dict(), twin_x))

    recorder, output = record(model, x)
    recorder.finish()
    cache.clear()
    expected = twin(twin_x)
    backward([output, expected])
    torch.testing.assert_close((output, gradients(model)), (expected, gradients(twin)))


def test_a_kept_view_of_a_weight_follows_its_updates():
    def body(net, x):
        net.transposed = getattr(net, "transposed", None)
        if net.transposed is None:
            net.transposed = net.first.weight.t()
        return x @ net.transposed

    model, x = build(body)
    for _ in range(2):
        nn.init.normal_(model.first.weight)
        recorder, output = record(model, x)
        recorder.finish()
        torch.testing.assert_close(output, x @ model.first.weight.t())
    assert torch.equal(model.transposed, model.first.weight.t())


def hooks_too_late(net, x):
    h = net.first(x)
    output = net.second(h)
    h.register_hook(print)
    return output


def has_a_backward_hook(net, x):
    net.first.register_full_backward_hook(lambda *_: None)
    return net.first(net.second(x))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda net, x: torch.autograd.grad(net.first(x).sum(), net.first.bias), "backward pass"),
        (lambda net, x: net.first(x).data_ptr(), "memory"),
        (lambda net, x: x.to_sparse() @ net.first.weight, "sparse"),
        (lambda net, x: type(net.first(x).grad_fn).__name__, "history"),
        (hooks_too_late, "has used"),
        (has_a_backward_hook, "backward hook"),
    ],
)
def test_what_cannot_be_recorded_is_refused_with_its_place(body, reason):
    with pytest.raises(Untraceable, match=f"test_recorder.py.*{reason}"):
        record(*build(body))
