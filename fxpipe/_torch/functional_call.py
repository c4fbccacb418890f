"""Runs a model on other weights for a while, and leaves its own untouched."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from fxpipe._torch import compat


@contextmanager
def swapped_weights(model: nn.Module, stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Each parameter and buffer becomes `stand_in(weight)`. Tied weights stay tied."""
    made: dict[int, Tensor] = {}
    with ExitStack() as stack:
        for table in (t for module in model.modules() for t in compat.weight_tables(module)):
            for key, weight in table.items():
                if weight is not None and id(weight) not in made:
                    made[id(weight)] = stand_in(weight)
                if weight is not None and made[id(weight)] is not weight:
                    stack.callback(table.__setitem__, key, weight)
                    table[key] = made[id(weight)]
        yield
