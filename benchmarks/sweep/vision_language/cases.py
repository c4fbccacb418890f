"""Builds each architecture, and batches such as a training script's collator would give it."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image
from torch import nn
from torch.utils._pytree import tree_map
from transformers import (
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from benchmarks.sweep.configs import RECIPES, Recipe, shrink
from benchmarks.sweep.language import MAX_WEIGHTS
from benchmarks.sweep.vision_language.architectures import ARCHITECTURES
from benchmarks.sweep.vision_language.processors import tiny_processor
from benchmarks.sweep.vision_language.settings import CONFIG, Architecture
from benchmarks.sweep.workload import (
    Batch,
    Unbuildable,
    Workload,
    count_weights,
    first_that_trains,
    prepare,
)
from fxpipe.cli.models.image_text.processor import special_token_ids
from fxpipe.cli.models.image_text.tokenizer import WORDS, random_words

# The images in each row. The first batch has as many images as rows, but not one in each.
COUNTS = ((1, 0, 2, 1), (2, 0, 0))
SIZES = ((16, 16), (32, 16), (16, 24), (24, 32), (16, 32))  # taken in turn


def vision_language_cases() -> dict[str, Callable[[], Workload]]:
    """Model types that share a class count once, under the shortest name."""
    kinds: dict[str, list[str]] = {}
    for kind, class_name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items():
        kinds.setdefault(class_name, []).append(kind)
    return {kind: partial(_tiny, kind) for kind in sorted(min(n, key=len) for n in kinds.values())}


def _tiny(kind: str) -> Workload:
    architecture = ARCHITECTURES.get(kind, Architecture())
    if architecture.unfit:
        raise Unbuildable(architecture.unfit)
    return first_that_trains(partial(_workload, kind, architecture, r) for r in RECIPES[:4])


def _workload(kind: str, architecture: Architecture, recipe: Recipe) -> Workload:
    processor = tiny_processor(kind, architecture)
    default = transformers.CONFIG_MAPPING[kind](**copy.deepcopy(architecture.parts))
    settings = CONFIG | _token_ids(default, processor, architecture) | architecture.config
    config = shrink(default, replace(recipe, sets=settings))

    def build() -> PreTrainedModel:
        return AutoModelForImageTextToText.from_config(copy.deepcopy(config), dtype=torch.float32)

    if (size := count_weights(build)) > MAX_WEIGHTS:
        raise Unbuildable(f"it still has {size:,} weights")
    model = prepare(_scale_weights(build()))
    sizes = itertools.cycle(SIZES)
    batches = [_collate(model, processor, architecture, counts, sizes) for counts in COUNTS]
    return Workload(f"{type(model).__name__} ({recipe.name})", model, batches, architecture.loss_fn)


def _scale_weights(model: PreTrainedModel) -> PreTrainedModel:
    """Each matrix keeps its input's scale. With the usual, smaller weights, the gradient of some
    vision towers would be too faint to count in a comparison."""
    for weight in model.parameters():
        if weight.dim() > 1 and weight.is_floating_point():
            nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    return model


def _token_ids(
    config: PreTrainedConfig, processor: ProcessorMixin, architecture: Architecture
) -> dict[str, Any]:
    """The processor's number for each special token that the configuration names."""
    tokenizer, ids = processor.tokenizer, {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    ids |= special_token_ids(config, processor)
    return ids | tree_map(tokenizer.convert_tokens_to_ids, architecture.tokens)


def _collate(
    model: PreTrainedModel,
    processor: ProcessorMixin,
    architecture: Architecture,
    counts: Sequence[int],
    sizes: Iterator[tuple[int, int]],
) -> Batch:
    """Rows are padded, and only their words are scored."""
    counts = [n if n in architecture.counts else 1 for n in counts]
    mark = getattr(processor, "image_token", "") if architecture.mark is None else architecture.mark
    text = [
        f"{random_words(2)} {f'{mark} {random_words(1)} ' * n}{random_words(len(counts) + row % 3)}"
        for row, n in enumerate(counts)
    ]
    images = [[_image(*next(sizes)) for _ in range(n)] for n in counts]
    options = {"padding": True, "return_tensors": "pt"} | architecture.call
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        options["return_mm_token_type_ids"] = True
    inputs = dict(processor(**architecture.arguments(text, images), **options))
    ids = inputs.get("input_ids", inputs.get("decoder_input_ids"))
    words = torch.tensor(processor.tokenizer.convert_tokens_to_ids(WORDS))
    inputs.setdefault("labels", ids.where(torch.isin(ids, words), -100))
    inputs = architecture.finish(inputs)
    return Batch(inputs, target=inputs.pop("target", None))


def _image(height: int, width: int) -> Image.Image:
    return Image.fromarray(torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy())
