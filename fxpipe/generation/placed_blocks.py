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
    """A block, or a layer outside the blocks."""

    path: str
    module: nn.Module
    rank: int  # the one that has most of its weights


def place_blocks(model: nn.Module, owners: Mapping[str, int]) -> list[PlacedBlock]:
    ranks = {id(weight): owners.get(name, 0) for name, weight in model.named_parameters()}
    parts: list[PlacedBlock] = []
    for path, module in model.named_modules():
        if not path or (parts and path.startswith(f"{parts[-1].path}.")):
            continue
        is_block = block_of(path) is not None and not isinstance(module, nn.ModuleList)
        is_layer = any(True for _ in module.parameters(recurse=False)) and not any(
            block_of(inner) for inner, _ in module.named_modules()
        )
        sizes: Counter[int] = Counter()
        for weight in module.parameters() if is_block or is_layer else ():
            sizes[ranks[id(weight)]] += weight.numel()
        if sizes and type(module).forward is not nn.Module.forward:
            parts.append(PlacedBlock(path, module, sizes.most_common(1)[0][0]))
    return parts


def readers(model: nn.Module, parts: list[PlacedBlock], everyone: range) -> dict[str, list[int]]:
    """The ranks that need each parameter. Outside the parts, all run the model's code."""
    found: dict[int, set[int]] = {}
    inside = {module: part.rank for part in parts for module in part.module.modules()}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            ranks = [inside[module]] if module in inside else everyone
            found.setdefault(id(weight), set()).update(ranks)
    return {name: sorted(found[id(weight)]) for name, weight in model.named_parameters()}


@contextmanager
def redirected(parts: list[PlacedBlock], call: Callable[..., Any]) -> Iterator[None]:
    """Each part's `forward` becomes `call(part, forward, ...)`. Its hooks run as before."""
    with ExitStack() as stack:
        for part in parts:
            attributes, forward = vars(part.module), part.module.forward
            if "forward" in attributes:
                stack.callback(attributes.__setitem__, "forward", forward)
            else:
                stack.callback(attributes.__delitem__, "forward")
            attributes["forward"] = update_wrapper(partial(call, part, forward), forward)
        yield
