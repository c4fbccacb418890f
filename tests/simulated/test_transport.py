"""The simulated transport keeps NCCL's rules. Each fault is planted, and seen."""

import copy
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import ErrorType

from tests import simulated
from tests.compare import assert_close, assert_same_state
from tests.ranks import free_port, rank
from tests.simulated.build import why_unavailable
from tests.simulated.pools import on_simulated_ranks, simulated_ranks

MOMENT = 0.2  # seconds for something that must not happen to happen


def join():
    torch.sim.set_device(simulated.own_device())
    if not dist.is_initialized():
        dist.init_process_group(f"cpu:gloo,sim:{simulated.BACKEND}")


def meet():
    """A barrier between the hosts alone."""
    dist.all_reduce(torch.zeros(1))


def full(value, count=4):
    return torch.full((count,), float(value), device=simulated.own_device())


@contextmanager
def lane():
    """A group whose ranks 0 and 1 are connected, and which is aborted at the end."""
    join()
    group = dist.new_group(backend=dist.get_default_backend_for_device(simulated.own_device()))
    if rank() < 2:
        (group.recv if rank() else group.send)([full(0)], 1 - rank(), 0).wait()
    torch.sim.synchronize()
    yield group
    meet()
    group.abort()
    dist.destroy_process_group(group)


def error_of(group):
    return group._get_backend(simulated.own_device()).get_error()


def in_thread(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def is_blocked(thread):
    thread.join(MOMENT)
    return thread.is_alive()


def eventually(condition):
    while not condition():  # the pool gives up on a rank that hangs
        time.sleep(0.005)


def collectives():
    def values(rank):
        return torch.arange(6.0) * (rank + 1)

    def mine():
        return values(rank()).to(simulated.own_device())

    join()
    everyone = torch.stack([values(each) for each in range(3)])
    for op, expected in dict(SUM=everyone.sum(0), AVG=everyone.mean(0), MAX=everyone[2]).items():
        dist.all_reduce(x := mine(), getattr(dist.ReduceOp, op))
        assert_close(x, expected)
    dist.broadcast(x := mine(), 1, async_op=True).wait()
    assert_close(x, everyone[1])
    dist.all_gather(parts := [full(0, 6) for _ in range(3)], mine())
    assert_close(parts, list(everyone))
    dist.all_gather_into_tensor(x := full(0, 18), mine())
    assert_close(x, everyone.flatten())
    dist.reduce_scatter(x := full(0, 2), list(mine().chunk(3)))
    assert_close(x, everyone.sum(0).chunk(3)[rank()])
    dist.reduce_scatter_tensor(x := full(0, 2), mine())
    assert_close(x, everyone.sum(0).chunk(3)[rank()])
    dist.scatter(x := full(0, 2), list(mine().chunk(3)) if rank() == 2 else None, 2)
    assert_close(x, everyone[2].chunk(3)[rank()])
    dist.all_to_all_single(x := full(0, 6), mine())
    assert_close(x, everyone.chunk(3, 1)[rank()].flatten())
    dist.reduce(x := mine(), 0)
    assert_close(x, values(rank()) if rank() else everyone.sum(0))
    dist.gather(mine(), parts if rank() == 1 else None, 1)
    assert_close(parts, list(everyone))
    with lane() as group, simulated.watch() as report:
        dist.barrier(group)
    assert [wait.text for wait in report.host_waits] == ["barrier"]


def test_collectives():
    on_simulated_ranks(3, collectives)


def ignores_tags():
    with lane() as group:
        buffers = [full(1), full(2)] if rank() == 0 else [full(0), full(0)]
        for buffer, tag in zip(buffers, (8, 9) if rank() == 0 else (9, 8), strict=True):
            (group.recv if rank() else group.send)([buffer], 1 - rank(), tag).wait()
        assert_close(buffers, [full(1), full(2)])


def test_messages_arrive_in_order_whatever_their_tags():
    on_simulated_ranks(2, ignores_tags)


def touches_early():
    with lane() as group, simulated.watch() as report:
        x = full(1)
        work = (group.recv if rank() else group.send)([x], 1 - rank(), 0)
        x.neg() if rank() else x.neg_()
        work.wait()
        torch.sim.synchronize()
    return report.kinds


def test_touching_a_buffer_before_the_wait_is_a_race():
    assert on_simulated_ranks(2, touches_early) == [{"race"}, {"race"}]


def runs_ahead():
    def compute(ids):
        torch.manual_seed(1)
        hidden = nn.functional.dropout(layer(table[ids.long() // ids.long()] * ids[:, None]))
        return hidden.add_(1), *torch.autograd.grad(hidden.square().sum(), layer.weight)

    with lane() as group:
        layer, table = nn.Linear(3, 3, device="sim"), torch.randn(2, 3, device="sim")
        if rank() == 0:
            meet()
            group.send([full(5)], 1, 0).wait()
        else:
            with simulated.watch() as report:
                work = group.recv([x := full(0)], 0, 0)
                work.wait()
                found = compute(x)
                event = torch.sim.current_stream().record_event()
            assert not (work.is_completed() or event.query() or report.host_waits)
            meet()
            assert_close(found, compute(full(5)))
            assert work.is_completed() and event.query()
        torch.sim.synchronize()


def test_a_wait_blocks_the_stream_and_the_host_runs_on():
    on_simulated_ranks(2, runs_ahead)


def fails_late():
    with lane() as group, simulated.watch() as report:
        if rank() == 0:
            meet()
            group.send([full(9)], 1, 0).wait()
        else:
            group.recv([x := full(0)], 0, 0).wait()
            x.index_select(0, x.long())
            meet()
        torch.sim.synchronize()
    return report.kinds


def test_a_queued_kernels_error_is_reported():
    assert on_simulated_ranks(2, fails_late) == [set(), {"kernel error"}]


def mismatches(first, second, count):
    with lane() as group, simulated.watch() as report:
        name, size = (second, count) if rank() else (first, 4)
        work = getattr(group, name)([full(0, size)], 1 - rank(), 0)
        eventually(lambda: report.findings)
        assert report.kinds == {"mismatch"} and not work.is_completed()
        assert "test_transport.py" in report.findings[0].line


@pytest.mark.parametrize("case", [("send", "recv", 5), ("send", "send", 4), ("recv", "recv", 4)])
def test_a_wrong_size_or_order_is_reported(case):
    on_simulated_ranks(2, mismatches, *case)


def breaks(culprit):
    with lane() as group:
        if rank() == culprit:
            simulated.break_link(after=1)
        buffers, errors = [full(1), full(1)], []
        for buffer in buffers:
            (group.recv if rank() else group.send)([buffer], 1 - rank(), 0).wait()
            torch.sim.synchronize()
            errors.append(error_of(group) != ErrorType.SUCCESS)
        return errors, [buffer.isnan().all().item() for buffer in buffers]


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_broken_link_leaves_garbage_and_raises_nothing(culprit):
    sender, receiver = on_simulated_ranks(2, breaks, culprit)
    assert sender == ([False, culprit == 0], [False, False])
    assert receiver == ([False, True], [False, True])


def is_stuck_until_aborted(group, work, buffer):
    work.wait()
    total, event = buffer.sum(), torch.sim.current_stream().record_event()
    reader = in_thread(total.item)
    assert is_blocked(reader) and not work.is_completed() and not event.query()
    assert error_of(group) == ErrorType.SUCCESS
    with pytest.raises(dist.DistBackendError, match="timed out"):
        work.wait(timedelta(milliseconds=10))
    group.abort()
    reader.join()
    assert event.query() and total.isnan()
    with pytest.raises(dist.DistBackendError, match="aborted"):
        group.allreduce([buffer])


def sticks(cause):
    with lane() as group:
        dist.all_reduce(x := full(1), group=group)
        torch.sim.synchronize()
        if rank() == 0 and cause == "abort":
            group.abort()
            return
        if rank() == 0:
            simulated.stall_link(only="all_reduce")
        is_stuck_until_aborted(group, dist.all_reduce(x, group=group, async_op=True), x)


@pytest.mark.parametrize("cause", ["stall", "abort"])
def test_a_stuck_link_holds_its_streams_until_the_abort(cause):
    on_simulated_ranks(2, sticks, cause)


def outlives_its_peer():
    join()
    dist.all_reduce(x := full(1))
    torch.sim.synchronize()
    if rank() == 0:
        os._exit(0)
    is_stuck_until_aborted(dist.group.WORLD, dist.all_reduce(x, async_op=True), x)


def test_a_dead_peer_looks_like_a_stuck_link():
    with simulated_ranks(2) as ranks:
        ranks.start(outlives_its_peer)
        assert ranks.result(1) == (None, None)


def aborts_in_the_wrong_order():
    with lane() as inward, lane() as outward:
        if rank() == 1:
            inward.recv([x := full(0)], 0, 0).wait()  # rank 0 sends nothing
            outward.send([x.neg()], 0, 0)
            first = in_thread(outward.abort)
            assert is_blocked(first)
            inward.abort()
            first.join()


def test_an_abort_waits_for_what_its_queue_is_behind():
    on_simulated_ranks(2, aborts_in_the_wrong_order)


def connects_to_nobody():
    def receive():
        with pytest.raises(dist.DistBackendError, match="aborted"):
            group.recv([full(0)], 0, 0)
        raised.set()

    with lane() as group:
        if rank() == 2:
            raised = threading.Event()
            receiver = in_thread(receive)
            assert is_blocked(receiver)
            group.abort()
            receiver.join()
            assert raised.is_set()


def test_the_first_message_of_a_pair_blocks_the_host():
    on_simulated_ranks(3, connects_to_nobody)


def counts(ending):
    def census():
        return simulated.communicators(), threading.active_count()

    join()
    before, group = census(), dist.new_group(backend=simulated.BACKEND)
    for peer in [0] * 2 if rank() else [1, 2] * 2:
        (group.recv if rank() else group.send)([full(0)], peer, 0).wait()
    dist.all_reduce(full(0), group=group)
    torch.sim.synchronize()
    used = simulated.communicators() - before[0]
    if ending == "abort":
        group.abort()
        assert census() == before
    dist.destroy_process_group(group)
    assert census() == before
    return used


@pytest.mark.parametrize("ending", ["abort", "destroy"])
def test_communicators_are_counted_and_released(ending):
    assert on_simulated_ranks(3, counts, ending) == [3, 2, 2]


def shards(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    join()
    twin = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    model, mesh, x = copy.deepcopy(twin), init_device_mesh("sim", (2,)), torch.randn(8, 4)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    for _ in range(2):
        model(x.chunk(2)[rank()].to("sim")).square().mean().backward()
        twin(x).square().mean().backward()
    assert_same_state(model, twin)
    dcp.save(model.state_dict(), checkpoint_id=folder)
    state = {name: torch.zeros_like(weight) for name, weight in model.state_dict().items()}
    dcp.load(state, checkpoint_id=folder)
    assert_close({name: each.full_tensor() for name, each in state.items()}, {**twin.state_dict()})


def test_fsdp_and_distributed_checkpoints(tmp_path):
    on_simulated_ranks(2, shards, tmp_path)


SCRIPT = """
import torch, torch.distributed as dist
from tests import simulated

simulated.install()
dist.init_process_group()
with simulated.checked():
    x = torch.ones((), device=simulated.own_device())
    dist.all_reduce(x)
    assert x.item() == 2
dist.destroy_process_group()
"""


@pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))
@pytest.mark.slow
def test_a_script_under_torchrun(request):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={free_port()}", "--no-python", sys.executable, "-c"]
    environment = os.environ | dict(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    arguments = [sys.executable, *command, SCRIPT]
    subprocess.run(arguments, cwd=request.config.rootpath, env=environment, check=True, timeout=500)
