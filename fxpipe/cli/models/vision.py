"""Models of torchvision and timm. As in timm, a tag after a dot names trained weights."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import nn

from fxpipe._text import did_you_mean
from fxpipe.cli.models.workload import Workload, WorkloadSpec, require, with_described_inputs

LIBRARIES = ("torchvision", "timm")  # The first to know a name has it.
_FRAMES = 16  # of a video


def knows(library: str, name: str) -> bool:
    """Whether the library has this architecture, and for torchvision, these weights."""
    architecture, _, tag = name.partition(".")
    if architecture not in _architectures(library):
        return False
    return library == "timm" or not tag or tag.upper() in _weights(architecture)


def suggestion(architecture: str, libraries: Iterable[str]) -> str:
    names = {name for library in libraries for name in _architectures(library)}
    return did_you_mean(architecture, names, cutoff=0.75, show=str)


def from_timm(name: str, spec: WorkloadSpec) -> Workload:
    """A timm model by name, from the hub or from a folder, with a batch of images."""
    timm = require("timm", name)
    name = f"hf-hub:{name}" if "/" in name and ":" not in name else name
    if ":" not in name:
        _check_known("timm", name)
    pretrained = spec.pretrained and any(mark in name for mark in ".:")
    create = partial(timm.create_model, name, pretrained=pretrained, **spec.settings)
    model: Any = spec.build(create)
    channels, *sides = model.pretrained_cfg.get("input_size", (3, 224, 224))
    if spec.image_size and model.pretrained_cfg.get("fixed_input_size"):
        model = spec.build(partial(create, img_size=spec.image_size))
    return _workload(model, "timm", [channels], sides, pretrained, spec)


def from_torchvision(name: str, spec: WorkloadSpec) -> Workload:
    """A torchvision model by name, with a batch of images or videos."""
    models = require("torchvision", name).models
    _check_known("torchvision", name)
    architecture, _, tag = name.partition(".")
    builder = models.get_model_builder(architecture)
    weights = _weights(architecture)
    task = builder.__module__.split(".")[2]
    if task in ("detection", "optical_flow", "quantization") and not spec.inputs:
        raise ValueError(
            f"{name} takes more than a batch of images. Write a function that returns it with a "
            "batch, and pass file.py:function."
        )
    pretrained = spec.pretrained and bool(tag)
    settings = {"weights": weights[tag.upper()] if pretrained else None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        settings["weights_backbone"] = None  # By default, these alone are downloaded.
    if spec.image_size and task == "vision_transformer" and not pretrained:
        settings["image_size"] = spec.image_size[0]
    model = spec.build(partial(builder, **settings | dict(spec.settings)))
    transform = weights["DEFAULT"].transforms() if weights else None
    crop = [getattr(model, "image_size", None) or getattr(transform, "crop_size", [224])[0]] * 2
    leading = [3, _FRAMES] if task == "video" else [3]
    return _workload(model, "torchvision", leading, crop, pretrained, spec)


def _workload(
    model: nn.Module,
    source: str,
    leading: Sequence[int],
    sides: Sequence[int],
    pretrained: bool,
    spec: WorkloadSpec,
) -> Workload:
    """The model with inputs of shape [rows, *leading, *sides], unless options say otherwise."""
    workload = with_described_inputs(model.to(spec.dtype), source, spec)
    if not spec.inputs:
        workload.args = (spec.floats(model, *leading, *(spec.image_size or sides)),)
    if spec.pretrained and not pretrained:
        tag = "resnet18.a1_in1k" if source == "timm" else "resnet18.DEFAULT"
        workload.notes.append(f"The weights are random. A tag names trained ones, as in {tag}.")
    return workload


def _check_known(library: str, name: str) -> None:
    if not knows(library, name):
        hint = suggestion(name.partition(".")[0], [library])
        raise ValueError(f"{library} has no model {name!r}.{hint}")


def _architectures(library: str) -> list[str]:
    return require(library, "This model").models.list_models()


def _weights(architecture: str) -> dict[str, Any]:
    models = require("torchvision", architecture).models
    return dict(models.get_model_weights(architecture).__members__)
