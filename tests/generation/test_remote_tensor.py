"""A block's results reach another rank when it needs them, as they were at that moment."""

import torch

from fxpipe.comm.distributed_group import MeshGroups
from fxpipe.comm.mesh import Mesh, grid_of_sizes
from fxpipe.generation.remote_tensor import RemoteTensor
from tests.ranks import on_ranks, rank


def fetch_from_the_first_rank():
    mesh = Mesh(grid_of_sizes(2, 2, None, None), rank())
    groups = MeshGroups(mesh, torch.device("cpu"), "processes", 60, str, lambda error: None)
    values = [
        torch.arange(6.0).view(2, 3).t(),
        torch.tensor(7),
        torch.ones(0, 3),
        torch.ones(2**18),
    ]
    with groups.guarded():
        for expected in values:
            local = expected.clone() if rank() == 0 else None
            remote = RemoteTensor.of(groups.pipeline, 0, expected.dtype, local)
            assert remote.dtype == expected.dtype and remote.fetch([0]) is local
            remote.add_(1)  # on both ranks, while the message may still be leaving
            assert torch.equal(remote, expected + 1)
        groups.world.all_gather_object("has finished", None)


def test_tensors_of_any_shape_arrive_and_may_be_written_at_once():
    on_ranks(2, fetch_from_the_first_rank)
