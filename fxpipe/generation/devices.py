"""Generation in one process, on weights that lie on several devices."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpipe import torch_internals as internals
from fxpipe.colocate import following_devices
from fxpipe.generation.arguments import convert, convert_values, shelves
from fxpipe.generation.parts import Part, redirected
from fxpipe.swapping import swapped_weights
from fxpipe.transfers import device_guard


@contextmanager
def across_devices(parts: list[Part], devices: Sequence[torch.device]) -> Iterator[None]:
    """A part's inputs move to its device. Only the little code between parts is colocated."""

    def move(part: Part, tensor: Tensor) -> Tensor:
        return tensor.to(devices[part.rank])

    def call(part: Part, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bring = partial(move, part)
        with internals.without_torch_function(), device_guard(devices[part.rank]):
            for shelf in shelves((*args, *kwargs.values())):
                shelf.update(convert_values(bring, shelf))
            return forward(*convert(bring, args), **convert_values(bring, kwargs))

    with ExitStack() as stack:
        for part in parts:
            stack.enter_context(swapped_weights(part.module, partial(move, part)))
        with redirected(parts, call), following_devices(devices[0]):
            yield
