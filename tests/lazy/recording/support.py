"""Runs a function of some weights both eagerly and recorded, and compares all that it does."""

import copy

import torch
from torch import nn

from fxpipe.ir.pytree import flatten
from fxpipe.lazy.graph import calls_for
from fxpipe.lazy.recording.local import LocalEvaluator
from fxpipe.lazy.recording.recorder import LazyRecorder


class Net(nn.Module):
    """Its `forward` is `body(self, x)`."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.first, self.second, self.norm = nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6)
        self.register_buffer("total", torch.zeros(6))

    def forward(self, x):
        return self.body(self, x)


def build(body, device="cpu", dtype=torch.float64):
    return Net(body).to(device, dtype), torch.randn(4, 6, dtype=dtype).to(device)


def recorder_for(model, device="cpu", **options):
    return LazyRecorder(model, torch.device(device), LocalEvaluator(device), **options)


def backward(output):
    tensors = [t for t in flatten(output)[0] if t.requires_grad]
    terms = [(t.flatten() * torch.arange(1, t.numel() + 1).to(t)).real.sum() for t in tensors]
    if terms:
        sum(terms).backward()


def gradients(model):
    return [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]


def compare(body, device="cpu", dtype=torch.float64, reads=0, **options):
    """Returns the calls that were left to the end."""
    model, x = build(body, device, dtype)
    twin, twin_x = copy.deepcopy((model, x))
    expected = twin(twin_x)
    backward(expected)
    recorder = recorder_for(model, device, **options)
    with recorder.recording():
        found = model(x)
    calls = calls_for(recorder.alive())
    recorder.finish()
    backward(found)

    def observed(output, net, batch):
        flags = [tensor.requires_grad for tensor in flatten(output)[0]]
        return output, flags, batch, net.state_dict(), gradients(net)

    torch.testing.assert_close(observed(found, model, x), observed(expected, twin, twin_x))
    assert all(type(tensor) is torch.Tensor for tensor in flatten(found)[0])
    assert reads is None or len(recorder.reads) == reads
    return calls
