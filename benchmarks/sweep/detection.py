"""Detectors and segmenters with their own losses, which match predictions to each row's objects."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_convert
from transformers.models.auto import modeling_auto as auto

from benchmarks.sweep.configs import RECIPES, WIDTH, Recipe, shrink
from benchmarks.sweep.workload import Batch, Workload, first_that_trains, prepare

CLASSES = 4
# Each row's number of objects, the height and the width.
SIZES = (((2, 0, 1), 64, 64), ((1, 3, 0, 2), 96, 96))

# Each is set where the configuration has such a field.
_FIELDS = {
    "num_queries": 6,
    "num_detection_tokens": 6,
    "num_denoising": 4,
    "group_detr": 2,
    "projector_scale_factors": [1.0],
    "auxiliary_loss": True,
    "train_num_points": 32,
    "feature_size": WIDTH,
    "mask_feature_size": WIDTH,
    "fpn_feature_size": WIDTH,
    "encoder_in_channels": (WIDTH,) * 3,
    "decoder_in_channels": (WIDTH,) * 3,
}
_VISION_TRANSFORMER = {"image_size": 64, "patch_size": 16, "out_indices": [2, 4]}


def detection_cases() -> dict[str, Callable[[], Workload]]:
    """Leaves out the ports of PaddleOCR, which have no loss."""
    classes = dict(auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES)
    for kind in ("maskformer", "mask2former"):
        classes[kind] = auto.MODEL_FOR_UNIVERSAL_SEGMENTATION_MAPPING_NAMES[kind]
    cases = {k: partial(_tiny, k, name) for k, name in classes.items() if not k.startswith("pp_")}
    for kind in (detection.FasterRCNN, detection.FCOS, detection.RetinaNet):
        cases[kind.__name__.lower()] = partial(first_that_trains, [partial(_torchvision, kind)])
    return cases


def _tiny(kind: str, class_name: str) -> Workload:
    return first_that_trains(partial(_workload, kind, class_name, recipe) for recipe in RECIPES[:2])


def _workload(kind: str, class_name: str, recipe: Recipe) -> Workload:
    default = transformers.CONFIG_MAPPING[kind]()
    fields = {name: item for name, item in _FIELDS.items() if hasattr(default, name)}
    if backbone := getattr(default, "backbone_config", None):
        fields["backbone_config"], default.backbone_config = _backbone(backbone, recipe), None
    if kind == "yolos":  # its auxiliary loss fails in transformers
        fields["auxiliary_loss"] = False
    config = shrink(default, recipe, num_labels=CLASSES, **fields)
    model = prepare(getattr(transformers, class_name)(config))
    names = inspect.signature(model.forward).parameters
    batches = [_batch(names, *sizes) for sizes in SIZES]
    return Workload(f"{class_name} ({recipe.name})", model, batches)


def _backbone(default: transformers.PreTrainedConfig, recipe: Recipe) -> Any:
    """A vision transformer keeps its kind. A convolutional one becomes a small ResNet."""
    if isinstance(default, transformers.SwinConfig):
        sizes = {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2}
        return transformers.SwinConfig(**sizes, out_indices=[1, 2, 3, 4])
    if hasattr(default, "num_windows"):
        windows = 4 if default.num_windows == 16 else 2  # in all, or along each side
        return shrink(default, recipe, num_windows=windows, **_VISION_TRANSFORMER)
    return transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[WIDTH] * 4,
        depths=[1] * 4,
        layer_type="basic",
        out_indices=list(default.out_indices),
    )


def _batch(names: Any, counts: tuple[int, ...], height: int, width: int) -> Batch:
    inputs: dict[str, Any] = {"pixel_values": torch.randn(len(counts), 3, height, width)}
    if "pixel_mask" in names:
        is_real = torch.arange(width) < width - 8 * torch.arange(len(counts))[:, None]
        inputs["pixel_mask"] = is_real[:, None].repeat(1, height, 1).long()
    if "mask_labels" in names:
        inputs["class_labels"] = [torch.randint(CLASSES, (n,)) for n in counts]
        inputs["mask_labels"] = [torch.rand(n, height, width).round() for n in counts]
    else:
        inputs["labels"] = [
            {"class_labels": torch.randint(CLASSES, (n,)), "boxes": _boxes(n)} for n in counts
        ]
    return Batch(inputs)


def _boxes(count: int) -> Tensor:
    """Centres and sizes, as shares of the image."""
    return 0.3 + 0.3 * torch.rand(count, 4)


def _torchvision(kind: type) -> Workload:
    """These take images of unequal sizes in a list, and return the terms of their loss."""
    layers = (nn.Conv2d(channels, WIDTH, 3, stride=2, padding=1) for channels in (3, WIDTH, WIDTH))
    backbone: Any = nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU())))
    backbone.out_channels = WIDTH
    anchors = AnchorGenerator(sizes=((24,),), aspect_ratios=((1.0,),))
    options = {"anchor_generator": anchors}
    if kind is detection.FasterRCNN:
        options = {"rpn_anchor_generator": anchors, "box_batch_size_per_image": 8}
    model = prepare(kind(backbone, num_classes=CLASSES, min_size=64, max_size=96, **options))
    batches = []
    for counts, height, width in SIZES:
        images = [torch.rand(3, height, width + 8 * row) for row in range(len(counts))]
        targets = [
            {
                "labels": torch.randint(1, CLASSES, (n,)),
                "boxes": height * box_convert(_boxes(n), "cxcywh", "xyxy"),
            }
            for n in counts
        ]
        batches.append(Batch({"images": images, "targets": targets}))
    return Workload(kind.__name__, model, batches, _total)


def _total(losses: dict[str, Tensor], target: None = None) -> Tensor:
    return sum(losses.values())
