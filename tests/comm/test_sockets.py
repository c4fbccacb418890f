import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from fxpipe.comm import Endpoint, MessageSpec, TorchDistributed
from fxpipe.comm.backend import contiguous_spec
from fxpipe.comm.sockets import Sockets, shortest_way


def connect(count):
    shared = (torch.device("cpu"),) * count, dist.HashStore(), "test"
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(shortest_way, (Endpoint(r, *shared) for r in range(count))))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems fall back to gloo")
def test_messages_arrive_whole_and_no_wait_is_endless():
    first, _, last = ends = connect(3)
    assert all(isinstance(end, Sockets) for end in ends)
    base = torch.randn(4, 6)
    message = [base.t(), base[:0], base.bfloat16(), base.sum(), base > 0, torch.randn(2**22)]
    manifest = MessageSpec.of("test", tuple(contiguous_spec(t.shape, t.dtype) for t in message))
    for _ in range(3):  # more than the socket holds
        last.send(0, message, manifest)
    for _ in range(3):
        torch.testing.assert_close(first.receive(2, manifest)(60), message, rtol=0, atol=0)
    last.flush(60)
    with pytest.raises(TimeoutError):
        first.receive(1, manifest)(0.01)
    first.send(2, message, manifest)
    last.abort()
    with pytest.raises(ConnectionError):
        first.receive(2, manifest)(3600)
    with pytest.raises(ConnectionError):
        first.flush(3600)


def test_ranks_that_cannot_all_reach_each_other_use_gloo(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(socket.socket, "listen", lambda *args: None)  # as if on other hosts
    assert all(isinstance(end, TorchDistributed) for end in connect(2))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems fall back to gloo")
@pytest.mark.parametrize("greeting", [b"", b"x" * 16])
def test_a_caller_that_is_no_rank_is_turned_away(greeting, monkeypatch):
    listen, strangers = socket.socket.listen, []

    def listen_and_be_called(door, *args):
        listen(door, *args)
        strangers.append(stranger := socket.socket(socket.AF_UNIX))
        stranger.connect(door.getsockname())
        stranger.sendall(greeting)

    monkeypatch.setattr(socket.socket, "listen", listen_and_be_called)
    first, last = connect(2)
    manifest = MessageSpec.of("test", (contiguous_spec([3], torch.float32),))
    first.send(1, [torch.ones(3)], manifest)
    assert last.receive(0, manifest)(60)[0].equal(torch.ones(3))
    for stranger in strangers:
        stranger.close()
