"""Code that runs as it is inside a stage sees what it would see in the caller's thread."""

import contextvars
import gc
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fxpipe.runtime.side_effects.caller_context import CallerContext
from tests.compare import assert_close, assert_same_state, check_step, split, square
from tests.models import WIDTH, Layer, Net, opaque, rows

LOCAL = threading.local()
VARIABLE = contextvars.ContextVar("scale", default=1.0)


def scale():
    return getattr(LOCAL, "scale", 1.0) * VARIABLE.get()


def set_scale(factor):
    LOCAL.scale = factor
    VARIABLE.set(factor + 1)


class Scales(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * scale()

    @staticmethod
    def backward(ctx, grad):
        return grad * scale() ** 2


@pytest.mark.parametrize(
    "body", [opaque(lambda layer, x: x * scale()), lambda _, x: Scales.apply(x)]
)
@pytest.mark.sweep
def test_thread_locals_and_context_variables_are_current(body, device):
    model = Net(block=lambda: Layer(body))
    pipe, twin = split(model, device, loss_fn=square, microbatches=2, recompute=True)
    for factor in (0.5, 0.25):
        set_scale(factor)
        with torch.autograd.set_multithreading_enabled(False):  # for the twin's backward pass
            check_step(pipe, twin, rows(device))


def test_a_later_backward_pass_recomputes_with_the_settings_of_its_call():
    def body(layer, x):
        assert not torch.backends.cuda.flash_sdp_enabled()
        return Scales.apply(x.sin() * scale() * (1 + layer.training))

    pipe, twin = split(Net(block=lambda: Layer(opaque(body))), microbatches=2, recompute=True)
    set_scale(0.5)
    with sdpa_kernel(SDPBackend.MATH):
        losses = [square(model(x)) for x in [rows()] for model in (pipe, twin)]
    set_scale(0.25)
    for model, loss in zip((pipe, twin), losses, strict=True):
        model.eval()
        loss.backward()
    assert_same_state(pipe, twin)
    assert not pipe.blocks[0].training and torch.backends.cuda.flash_sdp_enabled()


def test_a_value_that_the_model_sets_around_an_opaque_call():
    def body(net, x):
        token = VARIABLE.set(3.0)
        x = net.plain(x)
        VARIABLE.reset(token)
        return x

    pipe, twin = split(Net(body, lambda: Layer(opaque(lambda _, x: x * scale()))), loss_fn=square)
    check_step(pipe, twin, rows())


@pytest.mark.parametrize("freezes", [False, True])
def test_a_thread_local_that_is_made_later_is_found(freezes):
    CallerContext()
    local, seen = threading.local(), []
    local.value = 3
    if freezes:
        gc.freeze()
    try:
        context = CallerContext()
    finally:
        gc.unfreeze()

    def read():
        with context.entered():
            seen.append(local.value)

    thread = threading.Thread(target=read)
    thread.start()
    thread.join()
    assert seen == [3]


class DoublesSines(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is torch.Tensor.sin else result


class RoundsSines(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return result.round(decimals=1) if op is torch.ops.aten.sin.default else result


@pytest.mark.parametrize("mode", [DoublesSines, RoundsSines])
def test_the_callers_modes_reach_the_stages(mode):
    pipe, twin = split(Net(block=lambda: Layer(opaque(lambda _, x: x.sin()))), loss_fn=square)
    check_step(pipe, twin, rows())
    with mode():
        check_step(pipe, twin, rows())
    check_step(pipe, twin, rows())


def test_denormals_are_flushed_where_the_caller_flushes_them():
    tiny = sys.float_info.min / 16
    pipe, twin = split(Net(block=lambda: Layer(lambda _, x: x + (x.abs() * tiny > 0))))
    pipe(x := rows())
    try:
        torch.set_flush_denormal(True)
        assert_close(pipe(x), twin(x))
    finally:
        torch.set_flush_denormal(False)
    assert_close(pipe(x), twin(x))


def test_a_module_sees_that_gradients_are_on_though_its_stage_is_recomputed():
    body = opaque(lambda _, x: x.sin() * (1 + x.requires_grad + torch.is_grad_enabled()))
    pipe, twin = split(Net(block=lambda: Layer(body)), loss_fn=square, recompute=True)
    check_step(pipe, twin, rows())


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def slope(energy, x):
    [grad] = torch.autograd.grad(energy.sum(), x, create_graph=True, allow_unused=True)
    return torch.zeros_like(x) if grad is None else grad


def hooks_an_input(energy, x):
    x.register_hook(lambda grad: grad * 2)
    return x * 1


def back_propagates(energy, x):
    energy.sum().backward(retain_graph=True)
    return x * 1


@pytest.mark.parametrize(
    "function",
    [
        slope,
        hooks_an_input,
        back_propagates,
        lambda energy, x: x * (1 + x.is_leaf),
        lambda energy, x: x * len(type(x.grad_fn).__name__),
    ],
)
def test_autograd_history_from_outside_a_module(function):
    def body(net, x):
        x = net.blocks[0](x)
        energy = net.plain(x)
        return energy + net.last(energy, x)[:, :3]

    model = Net(body)
    model.last = Calls(function)
    pipe, twin = split(model, loss_fn=square)
    check_step(pipe, twin, rows())


def test_a_gradient_within_one_module_keeps_its_micro_batches(device):
    def body(layer, x):
        return slope(F.linear(x, layer.weight).tanh(), x)

    model = Net(block=lambda: Calls(lambda x: slope(x.sin().square(), x)))
    model.blocks[0] = nn.Linear(WIDTH, WIDTH).double()
    model.blocks[2] = Layer(body)
    pipe, twin = split(model, device, loss_fn=square, microbatches=2, recompute=True)
    check_step(pipe, twin, rows(device))
    assert pipe.plan.microbatches == 2
