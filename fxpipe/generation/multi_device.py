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
from fxpipe.generation.block_arguments import map_tensors, map_values, shared_dicts
from fxpipe.generation.placed_blocks import PlacedBlock, replaced_forwards


@contextmanager
def across_devices(blocks: list[PlacedBlock], devices: Sequence[torch.device]) -> Iterator[None]:
    """Inside this, each block runs on its rank's device, with copies of any weights from elsewhere.

    Only the little code between the blocks pays for a torch function mode that moves operands.
    """

    def move(block: PlacedBlock, tensor: Tensor) -> Tensor:
        return tensor.to(devices[block.rank])

    def call(block: PlacedBlock, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        to_device = partial(move, block)
        with compat.without_torch_function(), device_guard(devices[block.rank]):
            for shared in shared_dicts((*args, *kwargs.values())):
                shared.update(map_values(to_device, shared))
            return forward(*map_tensors(to_device, args), **map_values(to_device, kwargs))

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(swapped_weights(block.module, partial(move, block)))
        with replaced_forwards(blocks, call), colocate_model_calls(devices[0]):
            yield
