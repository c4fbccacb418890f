"""Chooses the matrix kernels for a device and dtype. Only CPU tensors ever load the plug-in."""

from __future__ import annotations

import os

import torch

from fxpipe.ops.matmul import TORCH_KERNELS, MatmulKernels


def cpu_plugin_enabled() -> bool:
    return os.environ.get("FXPIPE_CPU_KERNELS") != "0"


def kernels_for(dtype: torch.dtype, on_cpu: bool) -> MatmulKernels:
    """The kernels with which the layers multiply matrices of `dtype`."""
    if not (on_cpu and cpu_plugin_enabled()):
        return TORCH_KERNELS
    from fxpipe.ops.cpu import choose_kernels

    return choose_kernels(dtype)
