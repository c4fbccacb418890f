"""What a call's backward pass does with the gradient that it is given.

Built-in derivatives are linear in it, so a value's gradient may arrive in several parts, or not at
all where it is zero. A custom backward pass may instead clip that gradient, or add one of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpipe.opaque.probe import Prober, ProbeRun
from fxpipe.opaque.row_experiment import finite_norm, is_close

Rerun = Callable[[int], ProbeRun]  # makes the call on the data that a seed gives

_SCALE = 64  # of the gradients, so that they reach any usual threshold for clipping


def has_linear_backward(rerun: Rerun, prober: Prober) -> bool:
    """Whether the gradients that two others lead to add up to those that their sum leads to."""
    first, second, both = (
        _backward(rerun(0), prober, seeds)[1] for seeds in ([1], [2], [1, 2])
    )  # Each has a forward pass of its own, since a kernel may use up what it has saved.
    floor = 0.01 * max(map(finite_norm, both.values()), default=0)
    return all(is_close(both[key], first[key] + second[key], floor) for key in both)


def carrier_of_attached_loss(rerun: Rerun, prober: Prober) -> int | None:
    """The operand that a call returns and back-propagates to unchanged, if there is one, and if the
    other operands get constant gradients. That is how an auxiliary loss is attached to a tensor."""
    runs = [rerun(0), rerun(1000)]
    if len(runs[0].outputs) != 1:
        return None
    (given, first), (other, second) = (_backward(run, prober, [i]) for i, run in enumerate(runs))
    for index in first:
        passes_on = all(run.outputs[0].equal([*run.inputs.values()][index]) for run in runs)
        if passes_on and first[index].equal(given[0]) and second[index].equal(other[0]):
            return index if all(first[i].equal(second[i]) for i in first if i != index) else None
    return None


def _backward(
    forward: ProbeRun, prober: Prober, seeds: list[int]
) -> tuple[list[Tensor], dict[int, Tensor]]:
    """Back-propagates the sum of some random gradients. Returns that, and each operand's."""
    roots = [tensor for tensor in forward.outputs if tensor.requires_grad]
    sources = {
        index: tensor
        for index, tensor in enumerate(forward.inputs.values())
        if tensor.requires_grad and tensor not in prober.periodic_weights
    }
    if not roots or not sources:
        return [], {}
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    given: list[Any] = [
        _SCALE * sum(torch.randn(root.shape, generator=each).to(root) for each in generators)
        for root in roots
    ]
    copies = [tensor.clone() for tensor in given]  # a kernel may overwrite them
    grad = partial(torch.autograd.grad, roots, [*sources.values()], copies, materialize_grads=True)
    found = prober.run_closure(grad, forward.device).outputs
    return given, dict(zip(sources, found, strict=True))
