"""An embedding's weight gradient, summed in at least float32.

A frequent token's row is a sum of thousands of terms, which half precision cannot hold. So the
micro-batches' terms stay apart from `.grad`, and are rounded once, at the end of the step.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.ops.matmul import HALF_DTYPES

_BLOCK = 2**24  # elements that are widened to float32 at a time

Lookup = tuple[Tensor, Tensor]  # row numbers [n], and the gradient [n, width] of what was read


class EmbeddingGradient:
    """What one stage adds to one table's gradient in one step."""

    def __init__(self, weight: Tensor, microbatches: int) -> None:
        self._weight = weight
        self._microbatches = microbatches
        self._pending: list[Lookup] = []
        self._float32_sum: Tensor | None = None

    def add(self, ids: Tensor, grad: Tensor) -> None:
        """Takes one lookup's gradient. It keeps no reference to either tensor."""
        weight = self._weight
        lookups = [*self._pending, (ids, grad)]
        count = sum(len(ids) for ids, _ in lookups)
        if weight.dtype in HALF_DTYPES:
            # Keeps whichever will be smaller: all of the step's lookups, or a float32 table.
            expected = max(count, len(ids) * self._microbatches)
            if self._float32_sum is None and expected > 2 * len(weight):
                self._float32_sum = torch.zeros_like(weight, dtype=torch.float32)
            total = self._float32_sum
        else:
            # A tied head will have made a dense gradient by the end of the step, so few rows wait.
            if weight.grad is not None or 4 * count > len(weight):
                weight.grad = _dense(weight.grad, weight)
            total = weight.grad
        if total is None:
            self._pending.append((ids.clone(), grad.clone()))
        else:
            _add_lookups(total, lookups)
            self._pending = []

    def add_to(self, total: Tensor | None, weight: Tensor) -> Tensor | None:
        """Adds what is not yet in the stage's `.grad` to `total`, a gradient of `weight`."""
        if self._float32_sum is not None:
            rounded = self._float32_sum.to(weight.dtype).to(weight.device)
            return add_gradients(total, rounded)
        if self._pending:
            total = _dense(total, weight)
            _add_lookups(total, self._pending)
        return total


def add_gradients(total: Tensor | None, grad: Tensor) -> Tensor:
    """The sum of two gradients, either of which may be sparse or be overwritten."""
    if total is None:
        return grad
    if total.is_sparse and not grad.is_sparse:
        total, grad = grad, total
    if grad.is_sparse and not total.is_sparse and (grad.sparse_dim(), grad.dense_dim()) == (1, 1):
        indices, values = compat.uncoalesced_entries(grad)
        _add_lookups(total, [(indices[0], values)])
        return total
    return total.add_(grad)


def to_dense(grad: Tensor) -> Tensor:
    """`grad.to_dense()`, with a sparse gradient's repeated rows summed in at least float32."""
    if not grad.is_sparse:
        return grad
    return add_gradients(torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device), grad)


def _dense(total: Tensor | None, weight: Tensor) -> Tensor:
    return torch.zeros_like(weight) if total is None else to_dense(total)


def _add_lookups(total: Tensor, lookups: Sequence[Lookup]) -> None:
    """Adds to the rows that were read, rounding each once.

    No shape here depends on the data, so the host does not wait for an accelerator.
    """
    device = total.device
    if total.is_cpu and total.dtype not in HALF_DTYPES:
        for ids, grad in lookups:
            total.index_add_(0, ids.to(device), grad.to(device, total.dtype))
        return

    # On CUDA, `index_add_` adds in no fixed order, and `index_put_` adds a row's terms one by one
    # in the table's precision. An embedding's own backward kernel does neither. It is given a
    # table with a slot for each id, where equal ids share their first place in sorted order.
    ids = torch.cat([ids for ids, _ in lookups]).to(device, torch.int64)
    if not len(ids):
        return
    slots = torch.searchsorted(ids.sort().values, ids)
    wide = torch.promote_types(total.dtype, torch.float32)
    width = max(_BLOCK // len(ids), 1)
    for start in range(0, total.shape[1], width):
        columns = slice(start, start + width)
        terms = torch.cat([grad[:, columns] for _, grad in lookups]).to(device).to(wide)
        sums = torch.ops.aten.embedding_dense_backward(terms, slots, len(ids), -1, False)
        block = total[:, columns]
        updated = sums.index_select(0, slots).add_(block.index_select(0, ids))
        block.index_copy_(0, ids, updated.to(total.dtype))  # equal ids write equal rows
