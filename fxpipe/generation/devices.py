"""Generation in one process, on weights that lie on several devices."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from fxpipe import torch_internals as internals
from fxpipe.colocate import Colocate
from fxpipe.generation.arguments import convert, convert_values, shelves
from fxpipe.generation.parts import Part, redirected


@contextmanager
def across_devices(parts: list[Part], devices: Sequence[torch.device]) -> Iterator[None]:
    """A part's inputs move to its device. Only the little code between parts is colocated."""

    def call(part: Part, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(devices[part.rank])

        with internals.without_torch_function():
            for shelf in shelves((*args, *kwargs.values())):
                shelf.update(convert_values(move, shelf))
            return forward(*convert(move, args), **convert_values(move, kwargs))

    with ExitStack() as stack:
        for part in parts:
            for table in (t for m in part.module.modules() for t in internals.weight_tables(m)):
                for key, weight in table.items():
                    if weight is not None and weight.device != devices[part.rank]:
                        stack.callback(table.__setitem__, key, weight)
                        table[key] = weight.detach().to(devices[part.rank])
        with redirected(parts, call), Colocate():
            yield
