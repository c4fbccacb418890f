"""A call is tried again after an opaque module has contradicted its probes."""

from torch import nn

from tests.compare import check_step, split, square
from tests.models import WIDTH, Net, rows


class Trims(nn.Module):
    def forward(self, x):
        return x[:, : int((x.abs().sum(-1) < 1e4).sum(1).max())]


def test_a_surprising_shape_beside_an_input_of_one_row():
    model = Net(lambda net, x, shift: net.plain(net.trim(net.blocks[0][0](x) + shift)))
    model.trim = nn.Sequential(Trims(), nn.Linear(WIDTH, WIDTH).double())
    pipe, twin = split(model, loss_fn=square)
    x, shift = rows("cpu", 8, 6), rows("cpu", 1, 6)
    check_step(pipe, twin, x, shift)
    x[:, 4:] = 1e6
    check_step(pipe, twin, x, shift)
