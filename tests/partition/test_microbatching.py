"""`microbatches=N` where rows mix: the unsplit model's result on each micro-batch, or an error."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe.runtime.lazy.switch import lazy_execution
from tests.compare import assert_close, assert_same_state, check_step, split, square
from tests.models import WIDTH, Layer, Net, itself, rows

ADVICE = "Pass microbatches=N"


def model_with(body):
    model = Net(body)
    model.norm, model.last_norm = nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(3)
    model.untraced = Untraced()
    return model.double()


def normed(net, x):
    return net.plain(net.norm(net.blocks[0](x)))


class Untraced(nn.Module):
    def forward(self, function, *args):
        args[0].tolist()
        return function(*args)


class FusedLoss(torch.autograd.Function):
    """Like a kernel, it takes the count of tokens from one operand and does not check the other."""

    @staticmethod
    def forward(ctx, x, weight, labels):
        with torch.enable_grad():
            x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
            loss = F.cross_entropy(x @ weight.T, labels[: len(x)], reduction="sum") / len(labels)
            ctx.grads = torch.autograd.grad(loss, (x, weight))
        return loss.detach()

    @staticmethod
    def backward(ctx, grad):
        return ctx.grads[0] * grad, ctx.grads[1] * grad, None


class Attach(torch.autograd.Function):
    """Gives an auxiliary loss a constant gradient."""

    @staticmethod
    def forward(ctx, x, loss):
        ctx.save_for_backward(loss)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones_like(*ctx.saved_tensors)


def centre(x):
    return x - x.mean(0)


def attach(x):
    return Attach.apply(x, x.square().mean())


def asserts(net, x):
    assert x.isfinite().all() and not (x > 100).any()
    return normed(net, x)


def contrasts(net, x):
    out = normed(net, x)
    return (out @ out.T).logsumexp(1).mean() + (out @ out.T).square().mean()


ARRANGED = {
    "batch norm": normed,
    "batch norm after the last layer": lambda net, x: net.last_norm(normed(net, x)),
    "centring after the last layer": lambda net, x: centre(normed(net, x)).exp(),
    "centring in an opaque call": lambda net, x: net.plain(net.untraced(centre, net.blocks[0](x))),
    "a sum over the batch's size": lambda net, x: (y := normed(net, x)) - y.sum(0) / len(y),
    "a contrastive loss": contrasts,
    "a root of a mean": lambda net, x: normed(net, x).square().mean().sqrt(),
    "an assertion": asserts,
}


@pytest.mark.parametrize("name", ARRANGED)
def test_each_microbatch_gets_what_the_unsplit_model_gives_it(name, device):
    def loss_fn(out):
        return square(out) if out.dim() else out

    x, model = rows(device, 7), model_with(ARRANGED[name])
    pipe, twin = split(model, device, 2, loss_fn=loss_fn, microbatches=2)
    expected = sum(loss_fn(twin(part)) * len(part) / 7 for part in x.tensor_split(2))
    expected.backward()
    assert_close(pipe.train_step(x), expected)
    assert_same_state(pipe, twin)


def places_images(net, x, images):
    return net.plain(net.blocks[0](x).masked_scatter(x[:, :1] > -9, net.blocks[1](images)))


def fused_loss(net, x, labels):
    return FusedLoss.apply(net.blocks[1](net.blocks[0](x)), net.head.weight, labels)


def scale_rows(x, scales):
    return x * x.new_tensor([scales[row % len(scales)] for row in range(len(x))])[:, None]


def numbers(x):
    return torch.arange(len(x), device=x.device)[:, None]


def labels(x):
    return [x[:, :3].argmax(1)]


REFUSED = {
    "images": (places_images, "reads the input 'arg1'", lambda x: [x + 1]),
    "labels": (fused_loss, "reads the input 'arg1'|only a total", labels),
    "a fused loss": (lambda net, x: fused_loss(net, x, *labels(x)), "only a total"),
    "a list": (
        lambda net, x: net.plain(net.untraced(scale_rows, net.blocks[0](x), [*range(8)])),
        "is passed a list",
    ),
    "statistics of the inputs": (lambda net, x: normed(net, centre(x)), "whole batch's inputs"),
    "a loss that they scale": (lambda net, x: square(normed(net, x)) * x.std(), "batch's inputs"),
    "a total of an input": (lambda net, x, y: normed(net, x) / y.sum(), "input 'arg1'", labels),
    "row numbers": (lambda net, x: normed(net, x) + numbers(x), "place in the whole batch"),
    "the batch size": (lambda net, x: normed(net, x) / len(x), "size of the whole batch"),
    "a branch": (lambda net, x: normed(net, x if x.mean() > 0 else -x), "whole batch in Python"),
    "a branch on the size": (lambda net, x: normed(net, x if len(x) > 5 else -x), "another branch"),
    "an injected gradient": (lambda net, x: net.plain(attach(net.blocks[0](x))), "adds a gradient"),
    "one injected in an opaque call": (
        lambda net, x: net.plain(net.untraced(attach, net.blocks[0](x))),
        "adds a gradient",
    ),
    "a matrix of pairs": (lambda net, x: (y := normed(net, x)) @ y.T, "cannot be joined"),
}
# Only a trace is refused for these, whose rows do not really mix.
RECORDED = {"images", "labels", "a fused loss", "a list", *(n for n in REFUSED if "injected" in n)}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_arranged_is_refused_and_not_recommended(name):
    body, message, *more = REFUSED[name]
    x = rows("cpu", 8)
    inputs = [x, *(extra for make in more for extra in make(x))]
    options = {"ranks": 2, "loss_fn": square, "batch_axes": {"arg0": 0}}
    pipe, twin = split(model_with(body), microbatches=2, **options)
    refusal = pytest.raises(ValueError, match=f"microbatches=2 would give a wrong.*({message})")
    with lazy_execution("never" if name in RECORDED else "auto"), refusal:
        pipe.train_step(*inputs)
    assert_same_state(pipe, twin)
    if name in RECORDED:
        check_step(pipe, twin, *inputs)

    pipe, twin = split(model_with(body), **options)
    check_step(pipe, twin, *inputs)
    assert not any(ADVICE in note for note in pipe.plan.notes)


def test_a_mean_over_tokens_weighs_microbatches_by_their_counts(device):
    x, target = rows(device), torch.tensor([0, -100, -100, 1, 2, 0]).to(device)
    model = model_with(lambda net, x, target: F.cross_entropy(normed(net, x), target))
    pipe, twin = split(model, device, 2, microbatches=2)
    expected = (twin(x[:3], target[:3]) + 3 * twin(x[3:], target[3:])) / 4
    expected.backward()
    assert_close(pipe.train_step(x, target), expected)
    assert_same_state(pipe, twin)


def convolutional(middle):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), middle, nn.Conv2d(4, 4, 3)
    return nn.Sequential(*layers).float()


def test_the_batch_size_by_which_torch_chooses_a_convolution_kernel_is_no_obstacle(device):
    """On the CPU, torch asks whether a float32 batch has at least 16 rows."""
    x = torch.randn(16, 3, 8, 8, device=device)
    pipe, twin = split(convolutional(nn.ReLU()), device, 2, microbatches=4)
    assert_close(pipe(x), torch.cat([twin(part) for part in x.chunk(4)]))
    assert_same_state(pipe, twin)


def test_a_length_that_such_a_choice_has_made_constant_is_refused():
    class AddsFirstRows(nn.Module):
        def forward(self, x):
            return x + x[:8].sum(0) / len(x[:8])

    pipe, _ = split(convolutional(AddsFirstRows()), microbatches=4, batch_axes={"input": 0})
    with pytest.raises(ValueError, match="false for a micro-batch of size 4"):
        pipe(torch.randn(16, 3, 8, 8))


def test_a_branch_for_a_single_row_is_refused_only_where_a_microbatch_has_one():
    model = Net(lambda net, x: net.plain(centre(net.blocks[0](x)) if len(x) > 1 else x))
    pipe, twin = split(model, microbatches=2, batch_axes={"arg0": 0})
    x = rows("cpu", 4)
    assert_close(pipe(x), torch.cat([twin(part) for part in x.chunk(2)]))
    with pytest.raises(ValueError, match=r"test_microbatching\.py:\d+ would take another branch"):
        pipe(x[:3])


def test_microbatches_are_recommended_where_they_work():
    pipe, twin = split(model_with(normed), loss_fn=square)
    check_step(pipe, twin, rows())
    assert any(ADVICE in note for note in pipe.plan.notes)


def test_an_input_that_is_said_to_have_no_rows_goes_whole_to_each_microbatch():
    def body(net, x, memory):
        keys = torch.cat([x := net.blocks[0](x), memory])
        return square(net.plain((x @ keys.T).softmax(1) @ keys))

    x, memory = rows(), rows("cpu", 5)
    options = {"microbatches": 2, "batch_axes": {"arg0": 0, "arg1": None}}
    pipe, twin = split(Net(body), loss_fn=itself, **options)
    assert_close(pipe.train_step(x, memory), sum(twin(part, memory) for part in x.chunk(2)) / 2)


def counts_calls(layer, x):
    layer.calls = getattr(layer, "calls", 0) + 1
    return x * x.shape[1] / len(x[0].tolist())


def counting():
    model = Net()
    model.blocks[1] = Layer(counts_calls)
    return model


LOWERED = {
    "only 3 rows": (Net, 3, 3),
    "one row": (Net, 1, 1),
    "blocks.1 .* has side effects": (counting, 6, 1),
    "batch size as a Python number": (lambda: Net(lambda n, x: n.plain(torch.stack([*x]))), 6, 1),
    "numpy": (lambda: Net(lambda n, x: n.plain(x) + x.numpy().size), 6, 1),
}


@pytest.mark.parametrize("cause", LOWERED)
@lazy_execution("never")
def test_a_lowered_count_is_warned_of_once_with_its_cause(cause):
    make, batch, count = LOWERED[cause]
    pipe, twin = split(model := make(), loss_fn=square, microbatches=4)
    with pytest.warns(UserWarning, match=f"though microbatches=4: .*{cause}"):
        check_step(pipe, twin, rows("cpu", batch))
    with warnings.catch_warnings(action="error"):
        check_step(pipe, twin, rows("cpu", batch))
    assert pipe.plan.microbatches == count
    assert getattr(model.blocks[1], "calls", None) == getattr(twin.blocks[1], "calls", None)
