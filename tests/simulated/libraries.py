"""Adapts the libraries that know only a fixed list of devices."""

from functools import partial

import safetensors.torch
import torch


def register():
    torch.compile = partial(torch.compile, backend="aot_eager")  # Inductor has no code for ours
    safetensors.torch.load_file = partial(_load_through_host, safetensors.torch.load_file)


def _load_through_host(load_file, filename, device="cpu", **options):
    return {name: tensor.to(device) for name, tensor in load_file(filename, **options).items()}
