"""Gradients of activations that the model asks for, though no stage keeps them."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from fxpipe.lazy.graph import Value
from fxpipe.lazy.recording.signatures import describe
from fxpipe.lazy.recording.tensors.aliasing import TensorState
from fxpipe.lazy.recording.tensors.lazy import LazyTensor
from fxpipe.lazy.recording.tensors.tracker import ValueTracker

aten = torch.ops.aten


class LazyLeaves:
    """The lazy tensors that were given `requires_grad_()`, as PEFT does to frozen embeddings.

    A call's output requires a gradient only if an input does, so each gets zeros added that do.
    """

    def __init__(self, tracker: ValueTracker) -> None:
        self._tracker = tracker
        self._builder = tracker.builder
        self._leaves: list[tuple[weakref.ref[LazyTensor], Value, Tensor]] = []

    def add(self, tensor: LazyTensor) -> None:
        value = self._tracker.value_of(tensor)
        with self._builder.paused():
            zero = torch.full((), -0.0, dtype=tensor.dtype, device=self._builder.device)
            source = Value(describe(zero.requires_grad_()), tensor=zero)
        zeros = self._builder.call(aten.expand.default, source, list(tensor.shape))
        self._leaves.append((weakref.ref(tensor), zeros, zero))
        tensor.requires_grad = True
        tensor.lazy_state = TensorState(self._builder.call(aten.add.Tensor, value, zeros))

    def before_evaluation(self) -> None:
        """A leaf gets its `.grad`, which is large, only if Python still holds it and could look."""
        for holder, zeros, zero in self._leaves:
            if holder() is not None:
                with self._builder.paused():
                    real = zero.detach().expand(zeros.meta.shape).requires_grad_()
                    retain_grad(holder, real)
                zeros.call, zeros.tensor = None, real
        self._leaves.clear()


def retain_grad(holder: weakref.ref[Any], real: Tensor) -> None:
    """Sums the gradients of `real` in the `.grad` of a tensor that is still lazy."""
    total: Tensor | None = None

    def retain(grad: Tensor) -> None:
        nonlocal total
        total = grad.clone() if total is None else total + grad
        if (tensor := holder()) is not None:
            tensor.grad = total.to(tensor.device)

    real.register_hook(retain)
