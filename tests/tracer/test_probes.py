"""Where, and at which sizes, an opaque module is probed."""

from collections import Counter
from unittest.mock import patch

import torch
from torch import nn

from fxpipe.randomness import StepSeed
from fxpipe.tracer import Inputs, Traces
from fxpipe.tracer.probe import Prober
from tests import simulated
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
        x.data_ptr()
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


def probes(layer):
    """Traces four such layers, and counts the runs of their probes by device and length."""
    model = Stack(layer)
    batch = torch.randn(ROWS, LENGTH, WIDTH), torch.arange(LENGTH).flip(0).repeat(ROWS, 1)
    runs, run = Counter(), Prober.run

    def counted(self, call, arguments, trial, quiet=False):
        for tensor in trial.inputs.values():
            if tensor.dtype == torch.long:
                runs[trial.device.type, tensor.shape[1]] += 1
        return run(self, call, arguments, trial, quiet)

    with patch.object(Prober, "run", counted), simulated.checked():
        traces = Traces(model, torch.device(DEVICE), {})
        trace, _ = traces.get(Inputs.of(model.forward, batch, {}), None, StepSeed())
    assert len(trace.opaque) == 4
    assert trace.batching.symbol is not None
    return runs, trace


@in_simulation
def test_a_module_that_needs_the_accelerator_is_tried_on_the_cpu_once_and_small():
    runs, trace = probes(Kernel)
    assert sum(count for (kind, _), count in runs.items() if kind == "cpu") == 1
    assert max(length for _, length in runs) < LENGTH / 8
    assert not trace.batching.middle


@in_simulation
def test_an_index_that_is_out_of_range_never_reaches_the_accelerator():
    runs, _ = probes(Lookup)
    assert {length for kind, length in runs if kind != "cpu"} == {LENGTH}
