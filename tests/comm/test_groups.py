"""The `Group` interface, among threads and among processes, and the mesh that arranges them."""

import uuid

import numpy as np
import pytest
import torch
import torch.distributed as dist

from fxpipe.comm import Aborted, Endpoint, InProcess, MessageSpec
from fxpipe.comm.backend import spec_of
from fxpipe.comm.channel import WaitTracker
from fxpipe.comm.distributed_group import MeshGroups
from fxpipe.comm.group import SingleProcess, ThreadGroup
from fxpipe.comm.mesh import DATA, PIPELINE, TENSOR, Mesh, grid_of_sizes
from tests.ranks import on_ranks, rank

CPU = torch.device("cpu")
SPEC = MessageSpec.of("test", (spec_of(torch.ones(3)),))


def test_a_mesh_takes_its_axes_by_name():
    mesh = Mesh(grid_of_sizes(12, None, 3, 2), rank=9)
    assert [mesh.size(axis) for axis in (PIPELINE, DATA, TENSOR)] == [2, 3, 2]
    assert mesh.coordinates(9) == {PIPELINE: 1, DATA: 1, TENSOR: 1}
    assert mesh.ranks_along(DATA) == [7, 9, 11]
    assert mesh.ranks_along(PIPELINE, TENSOR) == mesh.ranks_at(DATA, 1) == [2, 3, 8, 9]


def test_threads_exchange_tensors_until_they_abort():
    shared = (CPU, CPU), dist.HashStore(), uuid.uuid4().hex
    first, second = (
        ThreadGroup(InProcess(Endpoint(r, *shared)), r, (CPU, CPU), WaitTracker(r, 60))
        for r in (0, 1)
    )
    first.send(1, [torch.ones(3)], SPEC)
    assert second.recv(0, SPEC)()[0].equal(torch.ones(3))
    second.abort()
    with pytest.raises(Aborted):
        second.recv(0, SPEC)()


def test_a_single_process_gathers_only_its_own_objects():
    group = SingleProcess()
    assert group.all_gather_object("tests", 3) == group.run_on_each("tests", lambda: 3) == [3]
    assert group.run_on_first("tests", lambda: 3) == 3


def groups_of(grid):
    mesh = Mesh(np.array(grid), rank())
    return MeshGroups(mesh, CPU, "processes", 60, "Rank {}".format, lambda error: None)


def talk_within_groups():
    groups = groups_of([[[3], [0]], [[1], [2]]])  # two pipelines: 3 -> 1 and 0 -> 2
    pipeline, data = groups.pipeline, groups.data
    own, other = torch.full((3,), float(rank())), 1 - pipeline.rank
    with groups.guarded():
        for group in (pipeline, pipeline.host):
            receive = group.recv(other, SPEC)
            group.send(other, [own], SPEC)
            assert receive()[0][0] == pipeline.ranks[other]
            group.flush()
        assert data.all_gather_object("tests", rank()) == data.ranks
        assert data.run_on_first("tests", rank) == data.ranks[0]
        data.all_gather("test", gathered := torch.empty(2, 3), own)
        assert gathered[:, 0].tolist() == data.collective_order == sorted(data.ranks)
        data.all_reduce("test", own, largest=True)()
        assert own[0] == max(data.ranks)
        groups.world.all_gather_object("ends", None)


def test_peers_are_numbered_within_their_group():
    on_ranks(4, talk_within_groups)


def send_before_receiving():
    groups = groups_of([[[0]], [[1]]])
    world, other = groups.world, 1 - rank()
    with groups.guarded():
        for index in range(40):  # each takes two messages
            world.send_object(other, [index] * 2000)
        assert [world.recv_object(other)[0] for _ in range(40)] == list(range(40))
        world.all_gather_object("ends", None)


def test_two_ranks_may_both_send_objects_before_either_receives():
    on_ranks(2, send_before_receiving)


def reject_on_one_rank():
    groups = groups_of([[[0]], [[1]]])
    with pytest.raises(ValueError, match="invalid literal"):
        groups.world.run_on_each("parses", lambda: int("x" if rank() else "1"))
    assert groups.connections.is_open
    assert groups.world.run_on_each("counts", rank) == [0, 1]


def test_an_input_that_one_rank_rejects_raises_on_all_and_keeps_the_connections():
    on_ranks(2, reject_on_one_rank)
