"""A convolution that defers its weight gradient gives torch's gradients."""

import pytest
import torch
from torch import nn

from fxpipe import ops
from fxpipe._torch.rng import StepSeed
from tests.compare import assert_close, square


@pytest.mark.parametrize(
    "window",
    [
        dict(kernel_size=1),
        dict(kernel_size=1, stride=2, bias=False),
        dict(kernel_size=(3, 2), stride=(1, 2), padding=(2, 1)),
        dict(kernel_size=3, dilation=2),
        dict(kernel_size=3, groups=2),
    ],
    ids=str,
)
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("defers", [False, True])
def test_two_microbatches_add_up_to_torchs_gradients(window, order, defers):
    conv, x = nn.Conv2d(4, 6, **window).double(), torch.randn(3, 4, 7, 8).double()
    x = x.to(memory_format=order).requires_grad_()
    sources = [x, *conv.parameters()]
    expected = torch.autograd.grad(2 * square(conv(x)), sources)
    options = conv.stride, conv.padding, conv.dilation, conv.groups
    deferred = [] if defers else None
    with ops.use_context(ops.StageContext(StepSeed(), x.device, deferred_grads=deferred)):
        for _ in range(2):
            square(ops.convolution(x, conv.weight, conv.bias, *options)).backward()
    if defers:
        assert conv.weight.grad is None
        with torch.no_grad():
            ops.compute_weight_grads(deferred)
    assert_close(tuple(source.grad for source in sources), expected)
