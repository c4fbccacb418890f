import numpy as np
import pytest
import torch

from fxpipe._text import parse_bytes
from fxpipe.partition.hardware import resolve
from fxpipe.partition.hardware.devices import CATALOGUE, Device, Link
from fxpipe.partition.hardware.resolve import resolve_cluster


@pytest.fixture
def no_accelerator(monkeypatch):
    monkeypatch.setattr(resolve, "local_accelerators", list)


def test_described_clusters_fill_hosts_and_link_them():
    cluster = resolve_cluster("16xh100")
    assert cluster.devices == (CATALOGUE["H100"],) * 16
    assert not cluster.present
    assert cluster.link(0, 7) == CATALOGUE["H100"].link
    assert cluster.link(7, 8) == CATALOGUE["H100"].network

    mixed = resolve_cluster("4xA100 + 4xH100")
    assert mixed.hosts == (0, 0, 0, 0, 1, 1, 1, 1)
    assert mixed.link(3, 4) == CATALOGUE["A100"].network
    assert resolve_cluster(mixed) is mixed


def test_users_can_mix_in_their_own_devices():
    own = Device("own", 2**30, {"float32": 1e12}, 1e11, network=Link(1e9))
    cluster = resolve_cluster([own, "H100", own])
    assert cluster.devices == (own, CATALOGUE["H100"], own)
    assert len(set(cluster.devices)) == 2
    assert cluster.link(0, 1) == own.network
    with pytest.raises(ValueError, match="positive"):
        Device("own", 2**30, {"float32": 0}, 1e11)


def test_cpu_workers_share_the_machine(no_accelerator):
    (whole,), shared = resolve_cluster(1).devices, resolve_cluster(["cpu", torch.device("cpu")])
    assert shared == resolve_cluster(None) == resolve_cluster(2)
    assert shared.present
    assert shared.devices[0].memory == whole.memory // 2
    assert shared.devices[0].flops["float32"] == whole.flops["float32"] / 2
    assert shared.link(0, 1).seconds(2**30) == 0


def test_too_few_accelerators(monkeypatch):
    monkeypatch.setattr(resolve, "local_accelerators", lambda: [torch.device("cuda:0")])
    with pytest.raises(ValueError, match=r"devices=4.*has 1 cuda"):
        resolve_cluster(4)


@pytest.mark.parametrize("devices", [0, -1, [], "", "0xH100", "8xH10", ["cuda:0"], 2.5, True])
def test_bad_devices_are_refused(no_accelerator, devices):
    with pytest.raises(ValueError, match=r"(?i)device"):
        resolve_cluster(devices)


def test_the_roofline():
    device = CATALOGUE["H100"]
    flops = np.array([1e6, 1e10, 1e14])
    share = flops / device.seconds(flops, 0, "bfloat16") / device.flops["bfloat16"]
    assert share[0] < share[1] < share[2] < device.efficiency
    assert share[2] == pytest.approx(device.efficiency, rel=0.01)
    assert device.seconds(1, 1e9, "bfloat16") > 1e9 / device.bandwidth
    assert device.seconds(1e12, 0, "int64") == device.seconds(1e12, 0, "float32")


def test_sizes_read_as_people_type_them():
    sizes = ["80GB", "80 GiB", " 1.5g ", "512 mib", "100B", 4096, 8e10, "1e9"]
    expected = [80 * 10**9, 80 * 2**30, 15 * 10**8, 2**29, 100, 4096, 80 * 10**9, 10**9]
    assert list(map(parse_bytes, sizes)) == expected


@pytest.mark.parametrize("size", ["", "GB", "80 XB", "-1GB", 0, -5, True, float("inf"), "1e999"])
def test_bad_sizes_are_refused(size):
    with pytest.raises(ValueError, match="not a size"):
        parse_bytes(size)
