"""What every backend must do. Add a name to `BACKENDS`, and these tests cover it."""

import queue
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from fxpipe.comm import Aborted, Endpoint, MessageSpec, register_backend
from fxpipe.comm.backend import spec_of
from fxpipe.comm.c10d.buffer_pool import BufferPool
from fxpipe.comm.registry import BACKENDS
from tests.compare import check_step, split, square
from tests.models import Net, rows


class Queues:
    """A user's own backend, in a few lines."""

    channels, lock = {}, threading.Lock()

    def __init__(self, endpoint):
        self.endpoint, self.arrived, self.posted, self.aborted = endpoint, {}, {}, False

    def channel(self, source, destination):
        with self.lock:
            return self.channels.setdefault(
                (self.endpoint.name, source, destination), queue.Queue()
            )

    def send(self, peer, tensors, spec):
        self.channel(self.endpoint.rank, peer).put([t if t is None else t.cpu() for t in tensors])

    def receive(self, peer, spec):
        rank, arrived = self.endpoint.rank, self.arrived.setdefault(peer, [])
        place = self.posted[peer] = self.posted.get(peer, -1) + 1

        def wait(timeout):
            for _ in range(int(timeout * 100)):
                while not self.channel(peer, rank).empty():
                    arrived.append(self.channel(peer, rank).get())
                if len(arrived) > place:
                    return [
                        t if t is None else t.to(self.endpoint.devices[rank])
                        for t in arrived[place]
                    ]
                if self.aborted:
                    raise Aborted
                threading.Event().wait(0.01)
            raise TimeoutError

        return wait

    def flush(self, timeout):
        pass

    def abort(self):
        self.aborted = True


register_backend("queues", Queues)


@pytest.fixture(params=[name for name in BACKENDS if name != "nccl"])  # that one needs processes
def pair(request, device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    shared = (torch.device(device),) * 2, dist.HashStore(), uuid.uuid4().hex
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(BACKENDS[request.param], (Endpoint(r, *shared) for r in (0, 1))))


def awkward(device):
    base = torch.randn(4, 6, device=device)
    return [
        [base],
        [base.t(), base[:, ::2], base[0].expand(3, 6)],
        [base > 0, base.long(), base.bfloat16(), base.sum(), base[:0]],
        [torch.complex(base, base).conj()],
        [base[:0]],
        [torch.randn(2**20, device=device)],
    ]


def conform(backend, rank, device):
    """Rank 0 sends everything before rank 1 waits, and rank 1 waits in reverse."""
    generator = torch.random.fork_rng([torch.device(device)] if device != "cpu" else [])
    with Queues.lock, generator:
        torch.manual_seed(0)
        messages = awkward(device)
    specs = [MessageSpec.of("test", tuple(map(spec_of, m)), optional=len(m) > 1) for m in messages]
    messages[1][1] = None
    for source in (0, 1):
        if rank == source:
            for message, spec in zip(messages, specs, strict=True):
                backend.send(1 - rank, message, spec)
        else:
            receives = [backend.receive(source, spec) for spec in specs]
            for wait, message in reversed(list(zip(receives, messages, strict=True))):
                torch.testing.assert_close(wait(60), message, rtol=0, atol=0)
        backend.flush(60)


def test_messages_arrive_whole_and_in_order(pair, device):
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(conform, pair, (0, 1), [device] * 2))


SPEC = MessageSpec.of("test", (spec_of(torch.ones(3)),))


def test_a_wait_ends_at_its_timeout(pair):
    with pytest.raises((RuntimeError, TimeoutError)):
        pair[0].receive(1, SPEC)(0.05)


def test_abort_releases_a_wait(pair):
    wait = pair[0].receive(1, SPEC)
    threading.Timer(0.05, pair[0].abort).start()
    with pytest.raises((RuntimeError, OSError, Aborted)):
        wait(3600)


def test_a_pipeline_runs_on_a_registered_backend_and_logs_it(device):
    options = dict(loss_fn=square, microbatches=2, schedule="1f1b", backend="queues")
    pipe, twin = split(Net(), device, 2, split_at="blocks.2", **options)
    with pipe.log_communication() as log:
        check_step(pipe, twin, rows(device))
    assert [entry[:4] for entry in log.entries] == [
        (0, "receive gradients", 1, 2),
        (0, "send activations", 1, 2),
        (1, "receive activations", 0, 2),
        (1, "send gradients", 0, 2),
    ]
    assert f"The straggler is rank {log.straggler}" in repr(log)


def test_names_are_checked():
    with pytest.raises(ValueError, match="exists already"):
        register_backend("gloo", Queues)
    with pytest.raises(ValueError, match="register_backend"):
        split(Net(), backend="pigeons")


def test_a_buffer_is_used_again_only_once_nothing_lives_in_it():
    pool = BufferPool(torch.device("cpu"))
    view = pool.take(1000).view(torch.float32).data
    place = view.data_ptr()
    assert pool.take(1000).data_ptr() != place
    del view
    assert pool.take(900).data_ptr() == place
