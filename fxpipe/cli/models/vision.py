"""Models of torchvision and timm. As in timm, a tag after a dot names trained weights."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import nn

from fxpipe.cli.models.workload import Workload, WorkloadSpec, described, require

LIBRARIES = ("torchvision", "timm")  # The first to know a name has it.
_FRAMES = 16  # of a video


def knows(library: str, name: str) -> bool:
    architecture, _, tag = name.partition(".")
    if architecture not in _architectures(library):
        return False
    return library == "timm" or not tag or tag.upper() in _weights(architecture)


def suggestion(architecture: str, libraries: Iterable[str]) -> str:
    names = {name for library in libraries for name in _architectures(library)}
    near = difflib.get_close_matches(architecture, names, n=1, cutoff=0.75)
    return f"Did you mean {near[0]}?" if near else ""


def from_timm(name: str, order: WorkloadSpec) -> Workload:
    timm = require("timm", name)
    name = f"hf-hub:{name}" if "/" in name and ":" not in name else name
    if ":" not in name:
        _check_known("timm", name)
    pretrained = order.pretrained and any(mark in name for mark in ".:")
    create = partial(timm.create_model, name, pretrained=pretrained, **order.settings)
    model: Any = order.build(create)
    channels, *sides = model.pretrained_cfg.get("input_size", (3, 224, 224))
    if order.image_size and model.pretrained_cfg.get("fixed_input_size"):
        model = order.build(partial(create, img_size=order.image_size))
    return _workload(model, "timm", [channels], sides, pretrained, order)


def from_torchvision(name: str, order: WorkloadSpec) -> Workload:
    models = require("torchvision", name).models
    _check_known("torchvision", name)
    architecture, _, tag = name.partition(".")
    builder, weights = models.get_model_builder(architecture), _weights(architecture)
    task = builder.__module__.split(".")[2]
    if task in ("detection", "optical_flow", "quantization") and not order.inputs:
        raise ValueError(
            f"{name} takes more than a batch of images. Write a function that returns it with a "
            "batch, and pass file.py:function."
        )
    pretrained = order.pretrained and bool(tag)
    settings = {"weights": weights[tag.upper()] if pretrained else None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        settings["weights_backbone"] = None  # By default, these alone are downloaded.
    if order.image_size and task == "vision_transformer" and not pretrained:
        settings["image_size"] = order.image_size
    model = order.build(partial(builder, **settings | dict(order.settings)))
    transform = weights["DEFAULT"].transforms() if weights else None
    crop = [getattr(model, "image_size", None) or getattr(transform, "crop_size", [224])[0]] * 2
    leading = [3, _FRAMES] if task == "video" else [3]
    return _workload(model, "torchvision", leading, crop, pretrained, order)


def _workload(
    model: nn.Module,
    source: str,
    leading: Sequence[int],
    sides: Sequence[int],
    pretrained: bool,
    order: WorkloadSpec,
) -> Workload:
    workload = described(model.to(order.dtype), source, order)
    if not order.inputs:
        sides = [order.image_size] * 2 if order.image_size else sides
        workload.args = (order.floats(model, *leading, *sides),)
    if order.pretrained and not pretrained:
        tag = "resnet18.a1_in1k" if source == "timm" else "resnet18.DEFAULT"
        workload.notes.append(f"The weights are random. A tag names trained ones, as in {tag}.")
    return workload


def _check_known(library: str, name: str) -> None:
    if not knows(library, name):
        hint = suggestion(name.partition(".")[0], [library])
        raise ValueError(f"{library} has no model {name!r}. {hint}")


def _architectures(library: str) -> list[str]:
    return require(library, "This model").models.list_models()


def _weights(architecture: str) -> dict[str, Any]:
    models = require("torchvision", architecture).models
    return dict(models.get_model_weights(architecture).__members__)
