"""Clips gradients that lie in several processes by the norm of them all."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from fxpipe import torch_internals as internals
from fxpipe.runtime.distributed.dtensors import local, shards
from fxpipe.transfers import Readback, move

if TYPE_CHECKING:
    from fxpipe.runtime.distributed.processes import Processes


def clip_grad_norm_(
    crew: Processes, parameters: Iterable[Tensor], max_norm: float, order: float
) -> Tensor:
    by_copies: dict[int, list[Tensor]] = {}  # how many processes hold the same values
    for grad in (parameter.grad for parameter in parameters):
        if grad is not None:
            copies = crew.mesh.grid.size // len(crew.peers) // shards(grad)
            by_copies.setdefault(copies, []).append(local(grad))
    norms = {copies: get_total_norm(grads, order) for copies, grads in by_copies.items()}
    readback = Readback()
    norms = {copies: readback.start(norm) for copies, norm in norms.items()}
    readback.wait()
    ours = [(float(norm) / copies ** (1 / order), norm.dtype) for copies, norm in norms.items()]
    with crew.guarded(begins=True):
        found = [entry for entries in crew.gather("clips gradients", ours) for entry in entries]
    parts, dtypes = zip(*found or [(0.0, torch.float32)], strict=True)
    total = torch.linalg.vector_norm(torch.tensor(parts, dtype=torch.float64), order)
    scale = max_norm / (float(total) + 1e-6)
    if scale < 1 or math.isnan(scale):
        for grads in by_copies.values():
            internals.scale_all(grads, scale)
    return move(total.to(dtypes[0]), crew.device)
