"""Generation in one process, on weights that lie on several devices."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe._torch.colocate import colocate_model_calls
from fxpipe._torch.devices import device_guard
from fxpipe._torch.functional_call import swapped_weights
from fxpipe.generation.block_arguments import convert, convert_values, shelves
from fxpipe.generation.placed_blocks import PlacedBlock, redirected


@contextmanager
def across_devices(parts: list[PlacedBlock], devices: Sequence[torch.device]) -> Iterator[None]:
    """A part's inputs move to its device. Only the little code between parts is colocated."""

    def move(part: PlacedBlock, tensor: Tensor) -> Tensor:
        return tensor.to(devices[part.rank])

    def call(part: PlacedBlock, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bring = partial(move, part)
        with compat.without_torch_function(), device_guard(devices[part.rank]):
            for shelf in shelves((*args, *kwargs.values())):
                shelf.update(convert_values(bring, shelf))
            return forward(*convert(bring, args), **convert_values(bring, kwargs))

    with ExitStack() as stack:
        for part in parts:
            stack.enter_context(swapped_weights(part.module, partial(move, part)))
        with redirected(parts, call), colocate_model_calls(devices[0]):
            yield
