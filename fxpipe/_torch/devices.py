"""Copies between host and accelerator that do not stall the host, and the device guard."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def move(tensor: Tensor, device: torch.device, copy: bool = False) -> Tensor:
    """`tensor.to(device)`. An upload goes through pinned memory, so the host need not wait."""
    uploads = tensor.is_cpu and device.type != "cpu" and tensor.layout == torch.strided
    if not uploads or (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor.to(device, copy=copy)
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


class Readback:
    """Copies any number of tensors to the host, and waits for the device only once."""

    def __init__(self) -> None:
        self._streams: set[torch.Stream] = set()

    def start(self, tensor: Tensor) -> Tensor:
        """The tensor on the host. It holds its values once `wait` has returned."""
        if tensor.is_cpu:
            return tensor
        self._streams.add(torch.accelerator.current_stream(tensor.device))
        return tensor.detach().to("cpu", non_blocking=True)

    def wait(self) -> None:
        while self._streams:
            self._streams.pop().synchronize()


def device_guard(device: torch.device) -> AbstractContextManager[Any]:
    """Makes `device` current. Triton launches on the current device, wherever its tensors are."""
    if device.type in ("cpu", "meta"):
        return nullcontext()
    return torch.accelerator.device_index(device.index)
