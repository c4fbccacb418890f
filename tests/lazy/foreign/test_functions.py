"""Custom autograd functions and operators that have no declaration."""

import pytest
import torch
from torch.autograd import Function

from tests.lazy.foreign.support import (
    Calls,
    Stack,
    assert_overlaps,
    check,
    foreign_names,
    tokens,
    twins,
)


class Scale(Function):
    @staticmethod
    def forward(ctx, weight, x):
        ctx.save_for_backward(weight, x)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        weight, x = ctx.saved_tensors
        return (grad * x).sum((0, 1)), grad * weight


@torch.library.custom_op("fxpipe_foreign::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3 / 8


cube.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0] ** 2 * 3 / 8,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def identity_with(backward):
    class Custom(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Custom


class Attach(Function):
    @staticmethod
    def forward(ctx, x, loss):
        ctx.save_for_backward(loss)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.full_like(ctx.saved_tensors[0], 0.3)


class Select(Function):
    @staticmethod
    def forward(ctx, x, mask):
        ctx.mask, ctx.shape = mask, x.shape
        return x[mask]

    @staticmethod
    def backward(ctx, grad):
        return grad.new_zeros(ctx.shape).index_put_((ctx.mask,), grad), None


def test_a_function_and_an_operator_of_plain_torch_code_overlap(device):
    model, twin = twins(Stack(lambda: Calls(lambda w, x: cube(Scale.apply(w, x)))), device)
    for shape in (6, 5), (5, 9):
        division = assert_overlaps(check(model, twin, *tokens(*shape)))
        assert len(foreign_names(division.body)) == 4


@pytest.mark.parametrize(
    "backward",
    [
        lambda grad, x: grad.clamp(-0.002, 0.002),
        lambda grad, x: grad + 0.01 * x.sign(),
        lambda grad, x: grad - grad.mean(0),
    ],
    ids=["clips", "adds a penalty", "mixes rows"],
)
def test_a_backward_pass_that_micro_batches_would_change(backward):
    custom = identity_with(backward)
    model, twin = twins(Stack(lambda: Calls(lambda w, x: custom.apply(x) * custom.apply(w))))
    assert check(model, twin, *tokens(6, 5))


def test_attached_losses_get_their_gradient_once_and_cost_no_overlap(device):
    def attach(weight, x):
        Attach.apply(x, x.sum())  # which the backward pass never reaches
        return Attach.apply(x * weight, x.mean((0, 1)).square().sum())

    model, twin = twins(Stack(lambda: Calls(attach)), device)
    assert_overlaps(check(model, twin, *tokens(6, 5)))


def test_a_shape_that_follows_from_a_mask_is_never_taken_from_an_earlier_one():
    def select(weight, x, mask):
        return x * weight + Select.apply(x, mask).mean(0)

    model, twin = twins(Stack(lambda: Calls(select)))
    for share in 1, 0.7, 0.3:
        assert check(model, twin, *tokens(6, 5), torch.rand(6, 5) < share)
