"""Functions that a model spells out run as torch's own kernels, and nothing else does."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe._torch.rng import StepSeed
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.program import Program
from fxpipe.tracer.cache import TraceCache
from tests.compare import check_step, split, square

ROOT = math.sqrt(2 / math.pi)


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(8, 8), nn.Linear(8, 8), function
        self.weight = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return self.last(self.function(self.first(x), self.weight))


def norm(x, weight, power=2, axis=-1):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(power).mean(axis, keepdim=True) + 0.1)).to(x.dtype)


def narrow_norm(x, weight):
    x = x.float()
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)).double()


def overwrites_between(x, weight):
    half, curve = 0.5 * x, 1 + torch.erf(x / math.sqrt(2))
    x.mul_(3)
    return half * curve + x


def overwrites_after(x, weight):
    x += 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))
    return x


def stops_gradient(x, weight):
    with torch.no_grad():
        gate = x.sigmoid()
    return x * gate


CASES = {
    "tanh": (lambda x, w: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * x**3))), F.gelu),
    "factored": (lambda x, w: x * 0.5 * (1 + (x * ROOT * (1 + 0.044715 * x * x)).tanh()), F.gelu),
    "erf": (lambda x, w: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), F.gelu),
    "silu": (lambda x, w: x * torch.sigmoid(x), F.silu),
    "norm": (norm, F.rms_norm),
    "overwrites between": (overwrites_between, F.gelu),
    "overwrites after": (overwrites_after, F.gelu),
    "nearly gelu": (lambda x, w: 0.5 * x * (1 + torch.tanh(0.7979 * (x + 0.0447 * x**3))), None),
    "quick gelu": (lambda x, w: x * torch.sigmoid(1.702 * x), None),
    "cut off far out": (lambda x, w: torch.sigmoid(60 - x) * torch.sigmoid(x) * x, None),
    "gated": (lambda x, w: x * torch.sigmoid(x * w), None),
    "stops the gradient": (stops_gradient, None),
    "fourth power": (lambda x, w: norm(x, w, power=4), None),
    "other axis": (lambda x, w: norm(x, w, axis=1), None),
    "in less precision": (narrow_norm, None),
}


def calls(model, x):
    traces = TraceCache(model, x.device, {})
    trace, _ = traces.get(Inputs.of(model.forward, (x,), {}), None, StepSeed())
    return [node.target for node in Program(trace, trace.results).body]


@pytest.mark.parametrize("name", CASES)
def test_same_answer(name, device):
    function, kernel = CASES[name]
    pipe, twin = split(Around(function).double(), device, 2, loss_fn=square, microbatches=2)
    x = torch.randn(4, 3, 8, dtype=torch.float64, device=device)
    check_step(pipe, twin, x)
    assert {F.gelu, F.silu, F.rms_norm} & {*calls(twin, x)} == {kernel} - {None}


def test_a_norm_in_half_precision_is_one_call(device):
    pipe, twin = split(Around(norm).bfloat16(), device, 2, loss_fn=square, microbatches=2)
    x = torch.randn(4, 3, 8, dtype=torch.bfloat16, device=device)
    check_step(pipe, twin, x, tolerance=3e-2)
    assert calls(twin, x) == [F.linear, F.rms_norm, F.linear]
