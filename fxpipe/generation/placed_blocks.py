"""Gives each block to one rank, although a plan may cut inside it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

from torch import nn

from fxpipe.partition.blocks import block_of


@dataclass(eq=False)
class PlacedBlock:
    """A transformer block, or a layer outside the blocks, and the rank that runs it."""

    path: str
    module: nn.Module
    rank: int  # the one that has most of its weights


def place_blocks(model: nn.Module, owners: Mapping[str, int]) -> list[PlacedBlock]:
    """Finds the outermost blocks and layers that have weights. `owners` has each weight's rank."""
    ranks = {id(weight): owners.get(name, 0) for name, weight in model.named_parameters()}
    blocks: list[PlacedBlock] = []
    for path, module in model.named_modules():
        if not path or (blocks and path.startswith(f"{blocks[-1].path}.")):
            continue
        is_block = block_of(path) is not None and not isinstance(module, nn.ModuleList)
        is_layer = any(True for _ in module.parameters(recurse=False)) and not any(
            block_of(inner) for inner, _ in module.named_modules()
        )
        if not (is_block or is_layer):
            continue
        sizes: Counter[int] = Counter()
        for weight in module.parameters():
            sizes[ranks[id(weight)]] += weight.numel()
        if sizes and type(module).forward is not nn.Module.forward:
            blocks.append(PlacedBlock(path, module, sizes.most_common(1)[0][0]))
    return blocks


def parameter_readers(
    model: nn.Module, blocks: list[PlacedBlock], size: int
) -> dict[str, list[int]]:
    """The ranks that need each parameter. Outside the blocks, all run the model's code."""
    found: dict[int, set[int]] = {}
    inside = {module: block.rank for block in blocks for module in block.module.modules()}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            ranks = [inside[module]] if module in inside else range(size)
            found.setdefault(id(weight), set()).update(ranks)
    return {name: sorted(found[id(weight)]) for name, weight in model.named_parameters()}


@contextmanager
def replaced_forwards(blocks: list[PlacedBlock], call: Callable[..., Any]) -> Iterator[None]:
    """Replaces each block's `forward` by `call(block, forward, ...)`. Hooks run as before."""
    with ExitStack() as stack:
        for block in blocks:
            attributes = vars(block.module)
            forward = block.module.forward
            if "forward" in attributes:
                stack.callback(attributes.__setitem__, "forward", forward)
            else:
                stack.callback(attributes.__delitem__, "forward")
            attributes["forward"] = update_wrapper(partial(call, block, forward), forward)
        yield
