"""Layers that a script adds after wrapping, and the norms that it takes for itself."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from fxpipe import auto_pipeline
from tests.compare import assert_close, assert_same_state, assert_same_weights, spread, square
from tests.models import WIDTH, Net, rows
from tests.ranks import on_ranks, rank


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)
        self.down.double(), self.up.double()
        self.register_buffer("gain", torch.rand((), dtype=torch.float64))

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * self.gain


def add_adapters(model):
    for block in (model.blocks[0], model.blocks[3]):
        block[0] = Adapter(block[0])


def replace_head(model):
    model.head = nn.Linear(WIDTH, 3, dtype=torch.float64)


def resize_head(model):
    for parameter in model.head.parameters():
        parameter.grad = None
        parameter.data = torch.randn(5, *parameter.shape[1:]).to(parameter)


def change(edit, model, seed):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        edit(model)


def step(pipe, twin, device):
    batch = rows(device)
    expected = square(twin(batch))
    expected.backward()
    assert_close(pipe.train_step(batch.chunk(pipe.data_size)[pipe.data_rank]), expected)
    assert_same_state(pipe, twin)


def gradients(model):
    return [p.grad.detach() for p in model.parameters() if p.grad is not None]


def train_after_changes(device, folder, options):
    model = Net()
    pipe, twin = spread(model, device, example_args=rows(device), loss_fn=square, **options)
    for edit in (add_adapters, replace_head, resize_head):
        change(edit, model, seed=rank()), change(edit, twin, seed=0)
        optimizers = [
            torch.optim.SGD(m.parameters(), 0.1, 0.9, foreach=False) for m in (pipe, twin)
        ]
        if edit is replace_head:  # a checkpoint may be the first to see it
            pipe.save(folder)
        twin.to(device)
        for _ in range(2):
            step(pipe, twin, device)
            norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
            assert_close(pipe.clip_grad_norm_(0.1), norm)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        pipe.save(folder, optimizers[0])
        pipe.load(folder, optimizers[0])
        assert_same_weights(pipe, twin)


@pytest.mark.parametrize(
    ("size", "options"),
    [(2, {}), (2, {"data_parallel": 2}), (4, {"data_parallel": 2, "fsdp": True})],
)
@pytest.mark.sweep
def test_added_layers_are_one_on_all_ranks_and_in_checkpoints(size, options, device, tmp_path):
    on_ranks(size, train_after_changes, device, tmp_path, options)


def change_before_the_first_call():
    model = Net()
    pipe, twin = spread(model, loss_fn=square, data_parallel=2)
    for edit in (resize_head, lambda net: net.blocks[1][0].reset_parameters()):
        change(edit, model, seed=rank()), change(edit, twin, seed=0)
    step(pipe, twin, "cpu")

    unchanged = copy.copy(model.head)
    if rank():
        replace_head(model)
    with pytest.raises((ValueError, RuntimeError), match="built different models"):
        pipe.train_step(rows())
    model.head = unchanged


def test_changes_before_the_first_call_count_and_one_sided_ones_are_refused():
    on_ranks(2, change_before_the_first_call)


def total_norms(device):
    # Copies are told by their shapes, so no rank of any pipeline may have just the head's.
    gc.unfreeze()  # a search for thread-local values refreezes whatever is alive
    gc.collect()
    gc.freeze()
    pipe, twin = spread(Net(), device, loss_fn=square, split_at="blocks.2")
    step(pipe, twin, device)
    for order in (1, 2, float("inf")):
        assert_close(get_total_norm(gradients(pipe), order), get_total_norm(gradients(twin), order))
    assert_close(get_total_norm(gradients(pipe.head)), get_total_norm(gradients(twin.head)))
    for model in (pipe, twin):
        clip_grads_with_norm_(model.parameters(), 0.01, norm := get_total_norm(gradients(model)))
        assert f"{norm:.3f}" == f"{float(norm):.3f}"
    assert_same_state(pipe, twin)
    with pytest.raises(RuntimeError, match="copies of this rank's gradients"):
        get_total_norm([grad.float() for grad in gradients(pipe)])
    with pytest.raises(RuntimeError, match="Remove this all_reduce"):
        dist.all_reduce(get_total_norm(gradients(pipe)) ** 2)


def test_get_total_norm_covers_every_rank(device):
    on_ranks(2, total_norms, device)


def fail_after_batch_norm(**options):
    model = Net(lambda net, x, ids: square(net.plain(x).gather(1, ids)))
    model.blocks[0].append(nn.BatchNorm1d(WIDTH, dtype=torch.float64))
    twin, pipe, batch = copy.deepcopy(model), auto_pipeline(model, **options), rows()
    ids = torch.ones(6, 1, dtype=torch.long)
    pipe.train_step(batch, ids)
    twin(batch, ids).backward()
    with pytest.raises(RuntimeError, match="out of bounds"):
        pipe.train_step(batch, ids * 9)
    assert_same_state(pipe, twin)


def test_a_failed_step_leaves_the_buffers_as_they_were():
    fail_after_batch_norm(devices=["cpu"] * 2)
    on_ranks(2, fail_after_batch_norm, devices=["cpu"] * 2)
