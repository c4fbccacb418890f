"""`pipe.verify` finds what differs from the unsplit model, and changes nothing."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

from fxpipe.runtime.params.gradients import GradientAccumulator
from fxpipe.runtime.verify import Mismatch
from tests.compare import assert_close, split, square
from tests.models import WIDTH, Layer, Net, rows


def normalising():
    return Net(
        block=lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(), nn.BatchNorm1d(WIDTH))
    )


def test_verify_changes_nothing(device):
    pipe, _ = split(normalising(), device, loss_fn=square)
    x = rows(device)
    pipe.train_step(x)

    def everything():
        tensors = *pipe.state_dict().values(), *(p.grad for p in pipe.parameters())
        return [tensor.clone() for tensor in (*tensors, torch.get_rng_state())]

    before = everything()
    assert pipe.verify(x).gradients == len(list(pipe.parameters()))
    assert_close(everything(), before, tolerance=1e-300)


CALLS = []


def test_verify_leaves_loose_tensors_and_globals_as_they_were():
    def body(layer, x):
        layer.total += x.detach().sum()
        layer.held[0].data = layer.held[0] + 1
        CALLS.append(x.tolist())
        return x

    model = Net()
    model.blocks[1] = layer = Layer(body)
    layer.total, layer.held = torch.zeros((), dtype=torch.float64), [torch.zeros(2)]
    split(model, loss_fn=square)[0].verify(rows())
    assert (layer.total.item(), layer.held[0].tolist(), CALLS) == (0, [0, 0], [])


def test_verify_names_the_first_module_that_differs(device):
    pipe, _ = split(normalising(), device, loss_fn=square, microbatches=2)
    with pytest.raises(Mismatch, match=r"in blocks\.0\.2: its output"):
        pipe.verify(rows(device))


def test_verify_sees_a_nan_where_the_gradient_is_zero():
    model = Net()
    nn.init.zeros_(model.head.weight)
    pipe, finish = split(model, loss_fn=square)[0], GradientAccumulator.finish

    def spoil(gradient):
        total = finish(gradient)
        return total.masked_fill(total == 0, torch.nan)

    pipe.verify(rows())
    with (
        patch.object(GradientAccumulator, "finish", spoil),
        pytest.raises(AssertionError, match="gradient"),
    ):
        pipe.verify(rows())


def test_verify_allows_for_a_model_that_magnifies_rounding_but_not_for_a_fault(device):
    """The pipeline rounds a spelt-out GELU once, and the model at every step."""

    def magnify(layer, y):
        return (200 * (0.5 * y * (1 + torch.erf(y * 0.5**0.5)))).sin()

    model, x = Net(block=lambda: Layer(magnify)).bfloat16(), rows(device).bfloat16()
    report = split(model, device, loss_fn=square, microbatches=2)[0].verify(x)
    assert report.largest_error > 0.1 and "verify in float32" in str(report)
    assert all(parameter.dtype == torch.bfloat16 for parameter in model.parameters())

    pipe, _ = split(normalising().bfloat16(), device, loss_fn=square, microbatches=2)
    with pytest.raises(Mismatch, match=r"in blocks\.0\.2: its output"):
        pipe.verify(x)
