"""Real processes on loopback, which outlive a test because starting them is slow.

    def test_something():
        on_ranks(2, check, "an argument")     # `check` is a function at a test module's top level

A function runs on every rank, from the same seed; `on_ranks` returns what each returned. An
argument that names the first accelerator, as the `device` fixture does, arrives as the rank's own
device. So does such an item of a list.
"""

import atexit
import gc
import importlib
import multiprocessing
import os
import socket
import traceback
import warnings
from contextlib import nullcontext
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from tests import simulated as simulation
from tests.compare import devices_like
from tests.simulated.build import build, why_unavailable

_CONTEXT = multiprocessing.get_context("forkserver")
# Each new rank would otherwise spend seconds on importing these.
_CONTEXT.set_forkserver_preload(
    [
        "fxpipe.api",
        "tests.compare",
        "networkx",
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
    ]
)
_pools = {}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank():
    return int(os.environ["RANK"])


class Ranks:
    """Started as torchrun would start them. With `hosted`, the store is outside them, as there.

    They have the simulated devices if this process does, or if `simulated` says so.
    """

    def __init__(self, size, hosted=True, simulated=False, **environment):
        simulated = simulated or simulation.installed()
        if simulated:
            if reason := why_unavailable():
                pytest.skip(reason)
            build()
            environment["CUDA_VISIBLE_DEVICES"] = ""  # torch has one accelerator at a time
        self.store = hosted and dist.TCPStore(
            "127.0.0.1", 0, is_master=True, wait_for_workers=False
        )
        port = self.store.port if hosted else free_port()
        shared = dict(WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT=port, **environment)
        shared |= dict(GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_USE_AGENT_STORE=hosted)
        self.pipes, self.processes = [], []
        for index in range(size):
            ours, theirs = _CONTEXT.Pipe()
            settings = shared | dict(RANK=index, LOCAL_RANK=index)
            settings = {name: str(item).format(rank=index) for name, item in settings.items()}
            self.pipes.append(ours)
            arguments = theirs, settings, simulated
            self.processes.append(_CONTEXT.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            theirs.close()

    def start(self, function, *args, **kwargs):
        task = function.__module__, function.__name__, args, kwargs, os.environ.get("FXPIPE_CACHE")
        for pipe in self.pipes:
            pipe.send(task)

    def result(self, index, patience=240):
        assert wait([self.pipes[index]], patience), f"rank {index} hangs"
        return self.pipes[index].recv()

    def run(self, function, *args, **kwargs):
        self.start(function, *args, **kwargs)
        results, pending = {}, list(self.pipes)
        while pending:
            ready = wait(pending, 240)
            assert ready, f"ranks {[self.pipes.index(pipe) for pipe in pending]} hang"
            for pipe in ready:
                pending.remove(pipe)
                failure, results[self.pipes.index(pipe)] = pipe.recv()
                assert not failure, f"rank {self.pipes.index(pipe)} failed:\n{failure}"
        return [results[index] for index in sorted(results)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


def on_ranks(size, function, *args, **kwargs):
    return pooled(size, simulation.installed(), function, args, kwargs)


def pooled(size, simulated, function, args, kwargs):
    key = size, simulated
    if key not in _pools:
        # gloo's threads poll, so idle ranks take time. Most tests use two, and those stay.
        for other in [other for other in _pools if other[0] > 2]:
            _pools.pop(other).close()
        _pools[key] = Ranks(size, simulated=simulated)
        atexit.register(_pools[key].close)
    try:
        return _pools[key].run(function, *args, **kwargs)
    except BaseException:
        _pools.pop(key).close()  # they may be out of step
        raise


def _serve(pipe, settings, simulated):
    os.environ.update(settings)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    warnings.filterwarnings("ignore", "fxpipe runs one micro-batch")
    if simulated:
        simulation.install()
    gc.freeze()  # so that the collections below are quick
    while True:
        gc.collect()  # a dropped pipeline's gloo threads would keep waking up
        try:
            module, name, args, kwargs, cache = pipe.recv()
        except EOFError:
            return
        try:
            os.environ.update({"FXPIPE_CACHE": cache} if cache else {})
            function = getattr(importlib.import_module(module), name)
            args = [_localized(argument) for argument in args]
            kwargs = {key: _localized(argument) for key, argument in kwargs.items()}
            torch.manual_seed(0)
            with simulation.checked() if simulated else nullcontext():
                result = function(*args, **kwargs)
            pipe.send((None, result))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


def _localized(argument):
    if type(argument) is list:
        return [_localized(item) for item in argument]
    if isinstance(argument, str) and argument.endswith(":0"):
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator and argument == f"{accelerator.type}:0":
            return devices_like(argument, rank() + 1)[rank()]
    return argument
