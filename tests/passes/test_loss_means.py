"""A loss whose mean is rewritten as a sum over a count keeps its value."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.compare import check_step, on, split


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    def forward(self, x, teacher, scored):
        student = self.layers(x)[scored].log_softmax(-1)
        return F.kl_div(student, teacher[scored].softmax(-1), reduction="batchmean")


def test_a_batch_mean_over_a_number_of_tokens_that_depends_on_data(device):
    pipe, twin = split(Distilled().double(), device, 2)
    for count in (5, 17):
        x, teacher = torch.randn(2, 4, 6, 4, dtype=torch.float64)
        scored = torch.randperm(24).view(4, 6) < count
        check_step(pipe, twin, *on(device, (x, teacher, scored)), loss_fn=lambda loss: loss)
