"""How groups are made, as far as that can be seen without a GPU."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from fxpipe.comm.c10d import nccl, process_groups
from fxpipe.partition.hardware.nccl_memory import PAIR_CHANNELS

DEVICE = torch.device("cuda:3")
with_nccl = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a build with NCCL")


@with_nccl
def test_a_pair_gets_few_channels_and_none_of_torchs_own_error_handling(monkeypatch):
    def note(store, rank, size, options, *device):
        assert device == ((DEVICE,) if hasattr(options, "lazy_init") else ())
        return rank, size, options, os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]

    note.Options = dist.ProcessGroupNCCL.Options
    monkeypatch.setattr(dist, "ProcessGroupNCCL", note)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun sets it
    monkeypatch.delenv("TORCH_NCCL_DUMP_ON_TIMEOUT", raising=False)
    *place, options, handling = process_groups.device_group(
        "nccl", DEVICE, dist.HashStore(), "pair", 1, 2, point_to_point=True
    )
    assert (place, options.config.max_ctas, handling) == ([1, 2], PAIR_CHANNELS, "0")
    assert getattr(options, "lazy_init", True) and options._timeout == process_groups.FOREVER
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"
    assert "TORCH_NCCL_DUMP_ON_TIMEOUT" not in os.environ


@with_nccl
@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch's older backend needs a GPU")
def test_torchs_own_backend_binds_a_pair_to_the_ranks_device():
    """In a process of its own, since the group's destructor needs a driver."""
    script = """
import os, torch
from fxpipe.comm.c10d.process_groups import device_group
group = device_group("nccl", torch.device("cuda:3"), torch.distributed.HashStore(), "pair", 1, 2)
print(group.bound_device_id, flush=True)
os._exit(0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "cuda:3", done.stderr


@with_nccl
def test_the_default_group_names_its_device_only_where_it_can_stay_lazy():
    options = nccl.default_group_options(DEVICE)
    if torch.__version__ >= "2.16":
        assert options["pg_options"].lazy_init and options["device_id"] == DEVICE
    assert ("device_id" in options) == ("pg_options" in options)


def test_an_error_in_connecting_over_gloo_names_the_remedy(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    with pytest.raises(RuntimeError) as caught:
        process_groups.host_group(dist.HashStore(), "host", 0, 1)
    assert "GLOO_SOCKET_IFNAME=missing0" in caught.value.__notes__[0]
