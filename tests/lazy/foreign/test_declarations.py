"""`declare_rows`, in static traces and in lazy execution."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import Function

import fxpipe
from fxpipe.opaque.declared import registry
from fxpipe.opaque.probe import Prober
from tests.compare import check_step, on, split
from tests.lazy.foreign.support import (
    WIDTH,
    Calls,
    Stack,
    assert_overlaps,
    check,
    foreign_names,
    tokens,
    twins,
)


@pytest.fixture(autouse=True)
def isolated_and_never_probed(monkeypatch):
    monkeypatch.setattr(registry, "_declared", {})
    monkeypatch.setattr(Prober, "run", lambda *args, **kwargs: pytest.fail("it was probed"))


def scale(x, weight):
    x.data_ptr()  # as a kernel does, so this cannot be traced
    return x * weight


class ScaleInPlace(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x.clone(), weight)
        x.data.mul_(weight)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).flatten(0, -2).sum(0)


@torch.library.custom_op("fxpipe_declared::scale", mutates_args=())
def scale_operator(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * weight


scale_operator.register_fake(lambda x, weight: torch.empty_like(x))
scale_operator.register_autograd(
    ScaleInPlace.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


@pytest.mark.parametrize(
    "function", [scale, ScaleInPlace, scale_operator], ids=["def", "class", "op"]
)
def test_independent_rows_in_a_trace_and_lazily(function, device):
    overwrites = "x" if function is ScaleInPlace else ""
    fxpipe.declare_rows(function, "x: ... d, weight: d -> ... d", overwrites=overwrites)
    code = scale.__code__

    def block(weight, x):
        return (function.apply if function is ScaleInPlace else function)(x, weight)

    pipe, twin = split(Stack(lambda: Calls(block)), device, 2, microbatches=3, schedule="1f1b")
    for shape in (6, 5), (9, 4):
        check_step(pipe, twin, *on(device, tokens(*shape)), loss_fn=lambda loss: loss)
    assert (pipe.plan.microbatches, pipe.traces, pipe.plan.notes) == (3, 1, ())
    assert_overlaps(check(*twins(Stack(lambda: Calls(block)), device), *tokens(6, 5)))
    assert scale.__code__ is code


def test_a_call_without_a_formula_is_traced_as_usual():
    def shift(x, amount):
        return x + amount

    fxpipe.declare_rows(shift, lambda x: "x: t d -> t d" if len(x.shape) == 2 else None)
    pipe, twin = split(Stack(lambda: Calls(lambda w, x: shift(x, w))), ranks=2, microbatches=3)
    for _ in range(2):
        check_step(pipe, twin, *tokens(6, 5), loss_fn=lambda loss: loss)
    assert (pipe.plan.microbatches, pipe.traces) == (3, 1)


def fused_loss(x, weight, labels, reduction):
    x.data_ptr()
    assert len(x) == len(labels) > 0
    logits = x @ weight.T
    return F.cross_entropy(logits, labels, reduction=reduction), None, logits.argmax(-1)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_fused_loss_is_computed_in_the_stages(reduction, device):
    class Model(Stack):
        def loss(self, x, labels):
            loss, _, predictions = fused_loss(x, self.head.weight, labels, reduction)
            return loss.sum() + (predictions * torch.arange(len(x), device=x.device)).sum()

    fxpipe.declare_rows(
        fused_loss,
        lambda reduction: (
            f"x: t d, weight: v d, labels: t -> {reduction.replace('none', 't')}, None, int64 t"
        ),
        weights=lambda labels: labels != -100,
    )
    model, twin = twins(Model(lambda: Calls(torch.mul)), device)
    division = assert_overlaps(check(model, twin, *tokens(4, 5)))
    assert foreign_names(division.body) == ["fused_loss"]


def running_sums(x, starts, *, longest):
    x.data_ptr()
    lengths = starts.diff().tolist()
    assert starts[0] == 0 and max(lengths) == longest
    return torch.cat([part.cumsum(0) for part in x.split(lengths)])


def test_random_offsets():
    fxpipe.declare_rows(running_sums, "x: t d, starts: offsets(t), longest: longest(t) -> t d")

    def block(weight, x, starts):
        flat = (x * weight).view(-1, WIDTH)
        return running_sums(flat, starts, longest=starts.diff().max()).view_as(x)

    model, twin, draw = *twins(Stack(lambda: Calls(block))), random.Random(0)
    for _ in range(12):
        rows, length = draw.choice([1, 1, 2, 5]), draw.randint(3, 12)
        cuts = [draw.randint(0, rows * length) for _ in range(draw.randint(0, 6))]
        if is_aligned := draw.random() < 0.7:
            cuts += range(0, rows * length, length)
        starts = torch.tensor(sorted([0, *cuts, rows * length]))
        (division,) = check(model, twin, *tokens(rows, length), starts)
        if is_aligned:
            assert len(division.microbatches) == min(4, len(starts.unique()) - 1)


@pytest.mark.parametrize(
    ("formula", "complaint"),
    [
        ("t d -> t d", "not a formula like"),
        ("y: t d -> t d", "no argument y, only x, weight"),
        ("x: t d -> t e", "no argument has an axis 'e'"),
        ("x: t t -> t", "two axes of one tensor"),
        ("x: t d -> d", "lacks the rows' axis 't'"),
        ("x: t d -> t mean", "still has the axis 't'"),
        ("x: t d, weight: longest(t) -> t d", "but no 'offsets"),
        ("x: t d, weight: offset(t) -> t d", "is not a label"),
    ],
)
def test_a_formula_that_fits_no_call(formula, complaint):
    with pytest.raises(ValueError, match=f"does not fit scale: .*{complaint}"):
        fxpipe.declare_rows(scale, formula)


@pytest.mark.parametrize(
    ("formula", "complaint"),
    [
        ("x: t d -> t d", "x has 3 axes, and not 2"),
        ("x: b t d, weight: t -> b t d", r"weight has the shape \[8\]"),
        ("x: b t d -> b t d, None", "returns 1 results"),
        ("x: b t d -> b t 1", "returns a torch.float64 tensor of shape"),
    ],
)
def test_a_formula_that_does_not_fit_this_call(formula, complaint):
    fxpipe.declare_rows(scale, formula)

    def block(weight, x):
        result = scale(x, weight)
        return result[0] if isinstance(result, tuple) else result

    with pytest.raises(ValueError, match=f"does not fit scale: .*{complaint}"):
        check(*twins(Stack(lambda: Calls(block))), *tokens(4, 5))


def test_what_is_no_function_is_refused():
    with pytest.raises(TypeError, match="Wrap it in a function"):
        fxpipe.declare_rows(torch.nn.ReLU(), "input: ... -> ...")
