"""What traced Python writes is written on every rank."""

import pytest
import torch
from torch import nn

from tests.compare import assert_close, assert_same_state, check_step, spread, square
from tests.models import WIDTH, Net, rows
from tests.ranks import on_ranks, rank


class Tracker(nn.Module):
    """Replaces a buffer, keeps a tensor, and counts its calls."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH, dtype=torch.float64))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        shifted = x - self.mean / self.calls
        self.mean, self.last = 0.5 * self.mean + x.detach().mean(0), x
        return shifted


def track(device, options):
    model = Net()
    tracker = model.blocks[2][1] = Tracker()
    pipe, twin = spread(model, device, example_args=(rows(device),), loss_fn=square, **options)
    theirs = twin.blocks[2][1]
    for batch in (8, 8, 4, 8):
        x = rows(device, batch)
        expected = square(twin(x))
        expected.backward()
        assert_close(pipe.train_step(x.chunk(pipe.data_size)[pipe.data_rank]), expected)
        assert_same_state(pipe, twin)
        assert_close(tracker.last, theirs.last.chunk(pipe.data_size)[pipe.data_rank])
        assert tracker.calls == theirs.calls
    assert_close(dict(pipe.full_state_dict()), dict(twin.state_dict()))
    assert pipe.plan.microbatches == 2 and pipe.traces <= 4


TENSOR = dict(tensor_parallel=2, tp_plan={"blocks.2.0": "colwise", "blocks.3.0": "rowwise"})


@pytest.mark.parametrize(
    "layout", [{}, dict(data_parallel=2), dict(data_parallel=2, fsdp=True), TENSOR]
)
def test_every_rank_has_the_unsplit_models_state(layout, device):
    on_ranks(2, track, device, layout | dict(microbatches=2))


class TwoTables(nn.Module):
    """Makes its tables in an order of its own, as a loop over a set of strings does."""

    def __init__(self, order):
        super().__init__()
        self.order = order
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("near", torch.arange(4.0))
        self.register_buffer("far", 10 * torch.arange(4.0))

    def forward(self, x):
        tables = {name: (x * getattr(self, name)).cos() for name in self.order}
        return self.second(self.first(x) * tables["near"]) * tables["far"]


def train_with_tables_in_either_order():
    model = TwoTables(["far", "near"] if rank() else ["near", "far"]).double()
    pipe, twin = spread(model, loss_fn=square, microbatches=2)
    check_step(pipe, twin, torch.randn(4, 4, dtype=torch.float64))


def test_ranks_may_compute_the_prologue_in_different_orders():
    on_ranks(2, train_with_tables_in_either_order)
