"""Brings home the gradients that the stages compute on stand-ins for the weights.

Every stage sums its own gradient for a weight, so no two threads add to one tensor and the order of
additions is fixed. A weight that lives on another device, or in another process, is copied for the
step.
"""

from __future__ import annotations

from torch import Tensor

from fxpipe import ops
from fxpipe._torch import compat
from fxpipe.ops import cpu

ALL = slice(None)


class GradientAccumulator:
    """One weight's gradient, as the stages compute it."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.in_place = False  # it is being added straight to `.grad`
        self.replaces = False  # `total` has come to include `.grad`
        self.total: Tensor | None = None
        self._whole: list[tuple[ops.StageContext, Tensor]] = []
        self._parts: list[tuple[slice, Tensor]] = []
        self._open = False

    def add_reader(self, turn: ops.StageContext, leaf: Tensor, rows: slice) -> None:
        if rows == ALL:
            self._whole.append((turn, leaf))
        else:
            self._parts.append((rows, leaf))

    def begin(self, may_add_in_place: bool) -> None:
        """Adding straight to an earlier step's gradient saves a second copy of it."""
        weight, self._open = self.weight, True
        earlier = weight.grad if may_add_in_place and self.can_add_in_place else None
        if earlier is not None and earlier.is_sparse:
            earlier = None
        if self._parts:  # slices do not overlap, so all stages on its device can share one tensor
            self.total = cpu.empty_like(weight) if earlier is None else earlier
            # Several stages read one slice if the head feeds several losses. One gets its memory.
            nearby = (part for part in reversed(self._parts) if part[1].device == weight.device)
            for rows, leaf in {part[0].start: part for part in nearby}.values():
                if earlier is None:
                    ops.reserve_grad_buffer(leaf, self.total[rows])
                else:
                    leaf.grad = self.total[rows]
        elif earlier is not None:
            home = next((leaf for _, leaf in self._whole if leaf.device == weight.device), None)
            if home is not None:
                self.total = home.grad = earlier
        self.in_place = earlier is not None and self.total is earlier

    @property
    def can_add_in_place(self) -> bool:
        return self.weight.is_leaf and not compat.has_gradient_hooks(self.weight)

    def collect(self) -> None:
        """Sums what this process's stages have computed into `total`."""
        if not self._open:
            return
        total, self._open = self.total, False
        if total is not None and self._parts:
            total = self._gather_parts(total)
        for _, leaf in self._whole:
            grad, leaf.grad = leaf.grad, None
            if grad is not None and grad is not total:
                total = ops.add_gradients(total, grad.to(self.weight.device))
        for turn, leaf in self._whole:
            if lookups := turn.embeddings.pop(leaf, None):
                total = lookups.add_to(total, self.weight)
        self.total = total

    def add(self, rows: slice, grad: Tensor) -> None:
        """Adds what another process has computed."""
        total = cpu.empty_like(self.weight).zero_() if self.total is None else self.total
        self.total = ops.to_dense(total)
        ops.add_gradients(self.total if rows == ALL else self.total[rows], grad.to(total.device))

    def finish(self) -> Tensor | None:
        """What is left for autograd to add to `.grad`."""
        total, self.total = self.total, None
        if self.replaces:
            self.weight.grad, self.replaces = None, False
        return None if self.in_place else total

    def _gather_parts(self, total: Tensor) -> Tensor | None:
        found = [(rows, leaf.grad) for rows, leaf in self._parts if leaf.grad is not None]
        for _, leaf in self._parts:
            leaf.grad = None
            ops.reserve_grad_buffer(leaf, None)
        if not found and not self.in_place:
            return None

        def is_apart(rows: slice, grad: Tensor) -> bool:
            return grad.data_ptr() != total[rows].data_ptr()

        filled = 0
        for rows, grad in sorted(found, key=lambda part: (part[0].start, is_apart(*part))):
            adds = self.in_place or rows.start < filled
            if is_apart(rows, grad):
                (total[rows].add_ if adds else total[rows].copy_)(grad.to(total.device))
            if not adds:
                total[filled : rows.start].zero_()
            filled = rows.stop
        if not self.in_place:
            total[filled:].zero_()
        return total
