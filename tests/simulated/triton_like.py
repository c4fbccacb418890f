"""A stand-in for a Triton kernel, which runs on the current device wherever its pointers are."""

from functools import partial

import torch

from tests.simulated.report import note

# The tracer does not look into a partial's globals, where the reports are no state of the model's.
_wrong_device = partial(note, "wrong current device")


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return _copy(tensor)

    @staticmethod
    def backward(ctx, grad):
        return _copy(grad)


def launch(tensor):
    """A copy of `tensor`. Both passes report a wrong current device, and refuse a CPU tensor."""
    return _Kernel.apply(tensor)


def _copy(tensor):
    if tensor.device.type != "sim":
        raise ValueError("Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)")
    current = torch.sim.current_device()
    if tensor.device.index != current and type(tensor) in (torch.Tensor, torch.nn.Parameter):
        _wrong_device(f"a kernel on sim:{current} got a tensor on {tensor.device}")
    return tensor.clone()
