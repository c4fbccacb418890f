"""Image classifiers: the smallest member of each family, on the smallest image that it takes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from benchmarks.sweep.workload import (
    ROWS,
    Batch,
    Unbuildable,
    Workload,
    count_weights,
    first_that_trains,
    prepare,
)

CLASSES = 10
SIDES = (32, 64, 96, 128, 224, 256, 299, 384)
TIMM_FAMILIES = 40


def torchvision_cases() -> dict[str, Callable[[], Workload]]:
    """A family is one source file of `torchvision.models`."""
    families: dict[str, list[str]] = {}
    for name in torchvision.models.list_models(torchvision.models):
        module = torchvision.models.get_model_builder(name).__module__
        families.setdefault(module.rpartition(".")[2], []).append(name)
    create = torchvision.models.get_model
    return {family: partial(_smallest, create, names) for family, names in families.items()}


def timm_cases() -> dict[str, Callable[[], Workload]]:
    """Families at even steps through timm's alphabetical list, without its own test models."""
    modules = sorted(timm.list_modules())
    families = [modules[i * len(modules) // TIMM_FAMILIES] for i in range(TIMM_FAMILIES)]
    members = partial(timm.list_models, exclude_filters="test_*")
    return {f: partial(_smallest, timm.create_model, members(module=f)) for f in families}


def _smallest(create: Callable[..., nn.Module], names: Iterable[str]) -> Workload:
    sizes = {}
    for name in names:
        with contextlib.suppress(Exception):  # some constructors read a tensor's values
            sizes[name] = count_weights(partial(create, name, num_classes=CLASSES))
    if not sizes:
        raise Unbuildable("no member builds on the meta device")
    name = min(sizes, key=sizes.__getitem__)
    torch.manual_seed(0)
    model = prepare(create(name, num_classes=CLASSES))
    return first_that_trains(partial(_workload, name, model, side) for side in SIDES)


def _workload(name: str, model: nn.Module, side: int) -> Workload:
    images, target = torch.randn(ROWS, 3, side, side), torch.randint(CLASSES, (ROWS,))
    return Workload(f"{name} at {side} px", model, [Batch({}, (images,), target)], _loss)


def _loss(output: Any, target: Tensor) -> Tensor:
    """Auxiliary heads are scored too. Of a feature map, each channel's mean is a logit."""
    heads = output if isinstance(output, (tuple, list)) else [output]
    logits = (head.flatten(2).mean(2) if head.dim() > 2 else head for head in heads)
    return sum(F.cross_entropy(head, target) for head in logits)
