"""Sums the gradients that the stages compute for one weight.

Each stage has its own leaf tensor for the weight, or for a slice of its rows, and sums its
micro-batches' gradients on that. So no two threads add to one tensor, and the order of additions
is fixed.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fxpipe import ops
from fxpipe._torch import compat

ALL_ROWS = slice(None)


class GradientAccumulator:
    """One weight's gradient in one step: `begin`, run the stages, `collect`, and `finish`."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.total: Tensor | None = None
        self.in_place = False  # `total` is the weight's `.grad`
        self._includes_grad = False  # `total` is another tensor, to which `.grad` has been added
        self._whole: list[tuple[ops.StageContext, Tensor]] = []  # leaves for the whole weight
        self._slices: list[tuple[slice, Tensor]] = []  # and for some of its rows
        self._is_open = False

    def add_reader(self, context: ops.StageContext, leaf: Tensor, rows: slice) -> None:
        """Registers the leaf that a stage uses for these rows of the weight."""
        if rows == ALL_ROWS:
            self._whole.append((context, leaf))
        else:
            self._slices.append((rows, leaf))

    def begin(self, may_add_in_place: bool) -> None:
        """Prepares the leaves. Adding in place to an earlier `.grad` saves a second copy of it."""
        weight = self.weight
        self._is_open = True
        earlier = None
        if may_add_in_place and weight.is_leaf and not compat.has_gradient_hooks(weight):
            earlier = None if weight.grad is None or weight.grad.is_sparse else weight.grad
        if self._slices:  # They do not overlap, so all stages on its device can share one tensor.
            self.total = torch.empty_like(weight) if earlier is None else earlier
            for rows, leaf in self._local_slices():
                if earlier is None:
                    ops.reserve_grad_buffer(leaf, self.total[rows])
                else:
                    leaf.grad = self.total[rows]
        elif earlier is not None:
            local = next((leaf for _, leaf in self._whole if leaf.device == weight.device), None)
            if local is not None:
                self.total = local.grad = earlier
        self.in_place = earlier is not None and self.total is earlier

    def collect(self) -> None:
        """Sums what this process's stages have computed into `total`."""
        if not self._is_open:
            return
        self._is_open = False
        total = self.total
        if total is not None and self._slices:
            total = self._collect_slices(total)
        for _, leaf in self._whole:
            grad, leaf.grad = leaf.grad, None
            if grad is not None and grad is not total:
                total = ops.add_gradients(total, grad.to(self.weight.device))
        for context, leaf in self._whole:
            if lookups := context.embeddings.pop(leaf, None):
                total = lookups.add_to(total, self.weight)
        self.total = total

    def add(self, rows: slice, grad: Tensor) -> None:
        """Adds what another process has computed for these rows."""
        total = torch.zeros_like(self.weight) if self.total is None else self.total
        self.total = ops.to_dense(total)
        target = self.total if rows == ALL_ROWS else self.total[rows]
        ops.add_gradients(target, grad.to(total.device))

    def total_with_earlier_steps(self) -> Tensor | None:
        """`total` plus the weight's `.grad`. At `finish`, the total will then replace `.grad`."""
        total, earlier = self.total, self.weight.grad
        if self.in_place or earlier is None:
            return total
        self._includes_grad = True
        if total is None:
            return earlier.clone()
        return earlier + total if total.is_sparse else total.add_(earlier)

    def finish(self) -> Tensor | None:
        """What is left for autograd to add to `.grad`."""
        total, self.total = self.total, None
        if self._includes_grad:
            self.weight.grad = None
            self._includes_grad = False
        return None if self.in_place else total

    def _local_slices(self) -> list[tuple[slice, Tensor]]:
        """The first leaf for each slice on the weight's device. A slice has several leaves if a
        sliced head feeds several losses, and only one may write to the shared tensor."""
        first: dict[int, tuple[slice, Tensor]] = {}
        for rows, leaf in self._slices:
            if leaf.device == self.weight.device:
                first.setdefault(rows.start, (rows, leaf))
        return list(first.values())

    def _collect_slices(self, total: Tensor) -> Tensor | None:
        """Completes `total` with the slices that were computed elsewhere, and with zeros."""
        found = [(rows, leaf.grad) for rows, leaf in self._slices if leaf.grad is not None]
        for _, leaf in self._slices:
            leaf.grad = None
            ops.reserve_grad_buffer(leaf, None)
        if not found and not self.in_place:
            return None

        def is_elsewhere(rows: slice, grad: Tensor) -> bool:
            return grad.data_ptr() != total[rows].data_ptr()

        filled = 0  # rows of `total` that have valid values
        for rows, grad in sorted(found, key=lambda part: (part[0].start, is_elsewhere(*part))):
            if self.in_place or rows.start < filled:
                if is_elsewhere(rows, grad):
                    total[rows].add_(grad.to(total.device))
            else:
                if is_elsewhere(rows, grad):
                    total[rows].copy_(grad.to(total.device))
                total[filled : rows.start].zero_()
            filled = rows.stop
        if not self.in_place:
            total[filled:].zero_()
        return total
