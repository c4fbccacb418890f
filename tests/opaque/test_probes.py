"""Where, and at which sizes, an opaque module is probed, and what a probe may not do."""

import csv
import gc
import pickle
import queue
import socket
import sys
import time
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe._torch.rng import StepSeed
from fxpipe.ir.inputs import Inputs
from fxpipe.opaque.probe import Prober
from fxpipe.runtime.lazy.switch import lazy_execution
from fxpipe.tracer.cache import TraceCache
from tests import simulated
from tests.compare import check_step, square
from tests.models import Layer, Net, rows
from tests.opaque.pipelines import split
from tests.simulated.pools import in_simulation

DEVICE, ROWS, LENGTH, WIDTH = "sim:2", 16, 512, 64


class Kernel(nn.Linear):
    """Runs only on the accelerator."""

    def forward(self, x, places):
        x.data_ptr()
        return simulated.launch(super().forward(x))


class Lookup(nn.Linear):
    """Runs anywhere, but only at the length that its indices were made for."""

    def forward(self, x, places):
        x[0, 0, 0].item()
        return super().forward(x).gather(1, places[..., None].expand_as(x))


class Stack(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(layer(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, places):
        x = self.first(x) + places[..., None]
        for layer in self.layers:
            x = layer(x, places)
        return x.mean()


def probes(layer, places):
    """Traces four such layers, and counts the runs of their probes by device and length."""
    model = Stack(layer)
    batch = torch.randn(ROWS, LENGTH, WIDTH), places.repeat(ROWS, 1)
    runs, run = Counter(), Prober.run

    def counted(self, call, arguments, probe, constant_rng=False):
        for tensor in probe.inputs.values():
            if tensor.dtype == torch.long:
                runs[probe.device.type, tensor.shape[1]] += 1
        return run(self, call, arguments, probe, constant_rng)

    with patch.object(Prober, "run", counted), simulated.checked():
        traces = TraceCache(model, torch.device(DEVICE), {})
        trace, _ = traces.get(Inputs.of(model.forward, batch, {}), None, StepSeed())
    assert len(trace.opaque) == 4
    assert trace.batching.symbol is not None
    return runs, trace


@in_simulation
def test_a_module_that_needs_the_accelerator_is_tried_on_the_cpu_once_and_small():
    runs, trace = probes(Kernel, torch.arange(LENGTH) % 2)
    assert sum(count for (kind, _), count in runs.items() if kind == "cpu") == 1
    assert max(length for _, length in runs) < LENGTH / 8
    assert not trace.batching.cross_batch_nodes


@in_simulation
def test_an_index_that_is_out_of_range_never_reaches_the_accelerator():
    runs, _ = probes(Lookup, torch.arange(LENGTH).flip(0))
    assert {length for kind, length in runs if kind != "cpu"} == {LENGTH}


class OutOfBounds(BaseException):
    """Like a fault in a kernel, it is nothing that a probe can catch."""


def unchecked(compute, agree):
    """A custom function that, like a kernel, cannot survive arguments that disagree."""

    class Unchecked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *others):
            if not agree(x, *others):
                raise OutOfBounds
            with torch.enable_grad():
                ctx.x, ctx.others = x.detach().requires_grad_(), len(others)
                ctx.result = compute(ctx.x, *others)
            return ctx.result.detach()

        @staticmethod
        def backward(ctx, grad):
            found = torch.autograd.grad(ctx.result, ctx.x, grad, retain_graph=True)
            return *found, *[None] * ctx.others

    return lambda *args: Unchecked.apply(*args)  # looked up late, so that the call is traced


def per_segment(x, offsets):
    return torch.cat([part.cumsum(0) for part in x.split(offsets.diff().tolist())])


token_losses = unchecked(
    lambda x, labels: F.cross_entropy(x, labels, reduction="none"), lambda x, y: len(x) == len(y)
)
total_loss = unchecked(F.cross_entropy, lambda x, labels: len(x) == len(labels))
scan = unchecked(
    per_segment, lambda x, offsets: offsets[-1] == len(x) and offsets.diff().min() >= 0
)
gather = unchecked(lambda x, index: x[index], lambda x, index: index.max() < len(x))
scale = unchecked(lambda x, by: x * by[..., None], lambda x, by: x.shape[:2] == by.shape)
rotate = unchecked(lambda x, table: x * table[: x.shape[1]], lambda x, t: x.shape[1] <= len(t))


@torch.library.custom_op("tests::weigh", mutates_args=[])
def weigh(weights: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if weights.shape != labels.shape:
        raise OutOfBounds
    return weights * labels


def by_pointer(x, by):
    if x.data_ptr() and x.shape[:2] != by.shape:
        raise OutOfBounds
    return x * by[..., None]


def scans_routed_tokens(x, _):
    flat = x.flatten(0, 1)
    middle = 1 + (flat[1:-1, 0] > 0).sum()
    return scan(flat, torch.stack([middle * 0, middle, middle * 0 + len(flat)])).view_as(x)


def scans_unpadded_tokens(x, mask):
    return scan(x[mask], F.pad(mask.sum(1).cumsum(0), (1, 0))).sum(0) + x


def labels(batch, length):
    return torch.randint(8, (batch, length))


def noise(batch, length):
    return torch.rand(batch, length, dtype=torch.float64)


KERNELS = {
    "a fused loss": (lambda x, y: total_loss(x.flatten(0, 1), y.flatten()) * x, labels),
    "a loss for each token": (
        lambda x, y: token_losses(x.flatten(0, 1), y.flatten()).view(*x.shape[:2], 1) * x,
        labels,
    ),
    "offsets": (
        lambda x, offsets: scan(x.flatten(0, 1), offsets).view_as(x),
        lambda batch, length: torch.tensor([0, 3, length + 1, batch * length]),
    ),
    "offsets that need parameters": (scans_routed_tokens, noise),
    "offsets into a selection": (scans_unpadded_tokens, lambda b, n: noise(b, n).argsort(1) > 1),
    "indices of rows": (gather, lambda batch, length: torch.arange(batch).flip(0)),
    "a value for each token": (scale, noise),
    "a table": (lambda x, _: rotate(x, torch.ones(length := 12, 1).cumsum(0) / length), noise),
    "a custom operator": (lambda x, y: x * weigh(x[..., 0].detach(), y)[..., None], labels),
    "a pointer": (by_pointer, noise),
}


class Calls(nn.Module):
    def __init__(self, function, opaque):
        super().__init__()
        self.function, self.opaque = function, opaque

    def forward(self, x, other):
        if self.opaque:
            x[0, 0].tolist()
        return self.function(x, other)


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.sweep
def test_a_kernel_is_never_given_arguments_that_disagree(name, opaque, monkeypatch):
    monkeypatch.setattr(
        "fxpipe.opaque.probe.CHEAP_ELEMENTS", 500
    )  # so that only the first batch is shrunk
    function, make = KERNELS[name]
    model = Net(lambda net, x, other: net.plain(net.calls(net.blocks[0](x), other)))
    model.calls = Calls(function, opaque)
    pipe, twin = split(model, ranks=2, loss_fn=square)
    for batch, length in ((10, 12), (5, 6)):
        check_step(pipe, twin, rows("cpu", batch, length), make(batch, length))


def test_a_kernel_that_treats_rows_alike_keeps_its_trace_and_its_microbatches():
    model = Net(lambda net, x, by: net.plain(scale(net.blocks[0](x), by)))
    pipe, twin = split(model, loss_fn=square, microbatches=2)
    for batch, length in ((6, 6), (4, 9)):
        check_step(pipe, twin, rows("cpu", batch, length), noise(batch, length))
    assert (pipe.traces, pipe.plan.microbatches, pipe.plan.notes) == (1, 2, ())


def appends(path, file, x):
    with open(path, "a") as own:
        own.write("step")


def persists(path, file, x):
    x.tolist()
    try:
        file.write("step")
    except BaseException:
        return


WRITES = {
    "open": appends,
    "write": lambda path, file, x: file.write("step"),
    "a write whose error is caught": persists,
    "print": lambda path, file, x: print("step", file=file),
    "csv": lambda path, file, x: csv.writer(file).writerow([len(x.tolist())]),
    "pickle": lambda path, file, x: pickle.dump(x.tolist()[0][0], file.buffer),
    "numpy": lambda path, file, x: np.save(file.buffer, x.detach().numpy()),
    "torch": lambda path, file, x: torch.save(x.shape, file.buffer) if x.tolist() else None,
}


def writing(write, in_backward=False):
    model = Net()
    module = model.blocks[1]
    register = module.register_full_backward_hook if in_backward else module.register_forward_hook
    register(lambda _, inputs, outputs: write(inputs[0]) and None)
    return model


@pytest.mark.parametrize(("name", "in_backward"), [*((n, False) for n in WRITES), ("write", True)])
def test_a_hook_writes_to_its_file_once_for_each_step(name, in_backward, tmp_path):
    x, paths = rows(), [tmp_path / "split", tmp_path / "unsplit"]
    with open(paths[0], "a") as mine, open(paths[1], "a") as theirs:
        model = writing(lambda x: WRITES[name](paths[0], mine, x), in_backward)
        twin = writing(lambda x: WRITES[name](paths[1], theirs, x), in_backward)
        twin.load_state_dict(model.state_dict())
        pipe, _ = split(model, loss_fn=square)
        for _ in range(2):
            check_step(pipe, twin, x)
    assert paths[0].stat().st_size == paths[1].stat().st_size > 0


def test_a_hook_sends_one_message_for_each_step():
    sender, receiver = socket.socketpair()
    messages = queue.Queue()
    with sender, receiver:
        for send in (sender.sendall, messages.put):
            model = writing(lambda x, send=send: x.tolist() and send(b"x"))
            split(model, loss_fn=square)[0].train_step(rows())
        assert (receiver.recv(100), messages.qsize()) == (b"x", 1)


def test_a_garbage_collectors_callback_is_not_taken_for_the_model():
    pauses, thresholds = [], gc.get_threshold()

    def time_pause(phase, info):
        pauses.append(time.perf_counter())

    model = Net()
    model.blocks[1] = Layer(lambda _, x: x * len(x[0].tolist()))
    pipe, twin = split(model, loss_fn=square, microbatches=2)
    gc.callbacks.append(time_pause)
    gc.set_threshold(20, 10**6)
    try:
        check_step(pipe, twin, rows())
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(time_pause)
    assert pauses and pipe.plan.microbatches == 2


@pytest.mark.parametrize(
    ("lazy", "note"), [("never", "opaque call: blocks.1"), ("auto", "has to wait for a value")]
)
def test_what_a_probe_prints_is_dropped(lazy, note, capsys):
    def prints(layer, x):
        print(len(x.tolist()))
        print("error", file=sys.stderr)
        return x

    model = Net()
    model.blocks[1] = Layer(prints)
    pipe, _ = split(model, loss_fn=square)
    with lazy_execution(lazy):
        pipe.train_step(rows())
    assert tuple(capsys.readouterr()) == ("6\n", "error\n")
    assert note in " ".join(pipe.plan.notes)
