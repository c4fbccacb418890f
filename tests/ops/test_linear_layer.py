"""A layer that defers its weight gradient lets the model overwrite whatever torch's own does."""

import pytest
import torch
from torch import nn

from tests.compare import check_step, split, square


class Overwrites(nn.Module):
    def __init__(self, what):
        super().__init__()
        self.first, self.second, self.what = nn.Linear(128, 128), nn.Linear(128, 128), what

    def forward(self, x):
        x = self.first(x)
        y = self.second(x.transpose(0, 1)).transpose(0, 1)
        if self.what == "a transposed input":
            x.mul_(0.5)
        else:
            with torch.no_grad():
                self.first.weight.mul_(0.5)
        return x + y + self.first(y)


@pytest.mark.parametrize("what", ["a transposed input", "the first layer's weight"])
def test_what_the_backward_pass_does_not_read_may_be_overwritten(what, device):
    pipe, twin = split(Overwrites(what).double(), device, 1, loss_fn=square)
    check_step(pipe, twin, torch.randn(4, 3, 128, dtype=torch.float64, device=device))
