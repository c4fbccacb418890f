"""Functions that a model spells out run as torch's own kernels, and nothing else does."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe.ir.graph import ROOT, info
from fxpipe.ir.program import Program
from fxpipe.passes.manager import observing
from tests.compare import check_step, split, square

SCALE = math.sqrt(2 / math.pi)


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
    "tanh": (lambda x, w: 0.5 * x * (1 + torch.tanh(SCALE * (x + 0.044715 * x**3))), F.gelu),
    "factored": (lambda x, w: x * 0.5 * (1 + (x * SCALE * (1 + 0.044715 * x * x)).tanh()), F.gelu),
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


def checked_calls(model, x, tolerance=None):
    """Compares a step with the unsplit model's. Returns the calls between the two layers."""
    pipe, twin = split(model, x.device, 2, loss_fn=square, microbatches=2)
    traces = []
    with observing(lambda name, trace: traces.append(trace)):
        check_step(pipe, twin, x, tolerance=tolerance)
    body = Program(traces[-1], traces[-1].outputs).body
    return [node.target for node in body if info(node).module == ROOT]


@pytest.mark.parametrize("name", CASES)
def test_only_a_function_that_equals_a_kernel_is_replaced_by_it(name, device):
    function, kernel = CASES[name]
    x = torch.randn(4, 3, 8, dtype=torch.float64, device=device)
    calls = checked_calls(Around(function).double(), x)
    assert {F.gelu, F.silu, F.rms_norm} & {*calls} == {kernel} - {None}


def test_a_norm_in_half_precision_is_one_call(device):
    x = torch.randn(4, 3, 8, dtype=torch.bfloat16, device=device)
    assert checked_calls(Around(norm).bfloat16(), x, tolerance=3e-2) == [F.rms_norm]
