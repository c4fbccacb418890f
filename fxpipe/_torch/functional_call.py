"""Runs a module on other weights for a while, and leaves its own untouched.

This is what `torch.func.functional_call` does, as a context manager. A caller that swaps the same
weights at every step finds their slots once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from fxpipe._torch import compat

# Where a module holds a weight: its dictionary of parameters or of buffers, and the key.
WeightSlot = tuple[dict[str, Any], str]


@contextmanager
def swapped_slots(replacements: Iterable[tuple[WeightSlot, Tensor | None]]) -> Iterator[None]:
    """Puts each tensor into its slot, and afterwards puts back what was there."""
    originals = []
    try:
        for (table, key), tensor in replacements:
            originals.append((table, key, table[key]))
            table[key] = tensor
        yield
    finally:
        for table, key, original in reversed(originals):
            table[key] = original


@contextmanager
def swapped_weights(model: nn.Module, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Each parameter and buffer becomes `replace(weight)`. Tied weights stay tied."""
    made: dict[int, Tensor] = {}
    replacements: list[tuple[WeightSlot, Tensor]] = []
    for table in (table for module in model.modules() for table in compat.weight_tables(module)):
        for key, weight in table.items():
            if weight is None:
                continue
            if id(weight) not in made:
                made[id(weight)] = replace(weight)
            if made[id(weight)] is not weight:
                replacements.append(((table, key), made[id(weight)]))
    with swapped_slots(replacements):
        yield
