"""The speech recognisers of transformers, made tiny, with SpecAugment and layer drop on."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

from benchmarks.sweep.configs import RECIPES, VOCABULARY, WIDTH, Recipe, shrink
from benchmarks.sweep.workload import (
    ROWS,
    Batch,
    Unbuildable,
    Workload,
    count_weights,
    first_that_trains,
    prepare,
)

MAX_WEIGHTS = 10_000_000
LAYER_DROP = 0.1
BINS, FRAMES, SAMPLES_PER_FRAME = 16, 100, 80
_MOST_AUDIO_TOKENS = 32
_LAYOUTS = ("time first", "channels first", "fixed length")
_NOT_RECOGNISERS = ("dia", "pop2piano", "vibevoice")

# Each is set in every configuration that has such a field.
_FIELDS = {
    "apply_spec_augment": True,
    "mask_time_prob": 0.2,
    "mask_time_length": 3,
    "mask_feature_prob": 0.1,
    "mask_feature_length": 2,
    "num_mel_bins": BINS,
    "input_feat_per_channel": BINS,
    "feature_projection_input_dim": BINS,
    "input_dim": BINS,
    "max_source_positions": FRAMES // 2,
    "num_conv_pos_embeddings": 8,
    "conv_channels": WIDTH,
    "subsampling_conv_channels": 8,
    "num_filters": 2,
    "downsample_rate": 4,
    "context_size": 16,
    "word_boundary_layer": 1,
    "word_timestamp_layer": 1,
    "output_dim": WIDTH,
}
_BLANKS = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "audio_token_id": VOCABULARY - 1,
    "mask_feature_min_masks": 0,
}


def speech_cases() -> dict[str, Callable[[], Workload]]:
    classes = auto.MODEL_FOR_CTC_MAPPING_NAMES | auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
    return {
        kind: partial(_tiny, kind, name)
        for kind, name in classes.items()
        if kind not in _NOT_RECOGNISERS
    }


def _tiny(kind: str, class_name: str) -> Workload:
    return first_that_trains(
        partial(_workload, kind, class_name, recipe, layout)
        for recipe in RECIPES[:4]
        for layout in _LAYOUTS
    )


def _workload(kind: str, class_name: str, recipe: Recipe, layout: str) -> Workload:
    config = _shrink(transformers.CONFIG_MAPPING[kind](), recipe)
    build = partial(getattr(transformers, class_name), config)
    if (size := count_weights(build)) > MAX_WEIGHTS:
        raise Unbuildable(f"it still has {size:,} weights")
    model = prepare(build())
    for holder in (*model.modules(), *_parts(config)):
        vars(holder).update({name: LAYER_DROP for name in vars(holder) if "layerdrop" in name})
    sizes = (ROWS, FRAMES, 4), (ROWS + 1, FRAMES if layout == "fixed length" else 80, 3)
    batches = [_batch(model, layout, *each) for each in sizes]
    return Workload(f"{class_name} ({recipe.name})", model, batches)


def _shrink(config: PreTrainedConfig, recipe: Recipe) -> PreTrainedConfig:
    fields = {name: item for name, item in _FIELDS.items() if name in vars(config)}
    for name, item in list(vars(config).items()):
        if isinstance(item, PreTrainedConfig):
            fields[name] = _shrink(item, recipe)
            delattr(config, name)
    small = shrink(config, recipe, **fields)
    for name, item in _BLANKS.items():
        if getattr(small, name, None) is None:
            setattr(small, name, item)
    return small


def _parts(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for item in vars(config).values():
        if isinstance(item, PreTrainedConfig):
            yield from _parts(item)


def _batch(model: nn.Module, layout: str, rows: int, frames: int, words: int) -> Batch:
    """Right-padded recordings, each shorter than the one before, with their transcripts."""
    names = inspect.signature(model.forward).parameters
    if "input_values" in names:
        frames *= SAMPLES_PER_FRAME
        shape = (frames,) if layout == "time first" else (1, frames)
        audio = {"input_values": torch.randn(rows, *shape)}
    else:
        shape = (frames, BINS) if layout == "time first" else (BINS, frames)
        audio = {"input_features": torch.randn(rows, *shape)}
    mask = next((n for n in ("input_features_mask", "padding_mask") if n in names), None)
    labels = torch.randint(5, 30, (rows, words))
    labels[1, -1] = -100
    if "input_ids" in names and "decoder_input_ids" not in names:
        if mask:
            audio[mask] = torch.ones(rows, frames, dtype=torch.long)
        return _prompted(model, audio, labels)
    is_real = torch.arange(frames) < frames - frames // 16 * torch.arange(rows)[:, None]
    return Batch({**audio, mask or "attention_mask": is_real.long(), "labels": labels})


def _prompted(model: nn.Module, audio: dict[str, Any], labels: Tensor) -> Batch:
    """For a language model that listens: finds how many placeholders a recording takes."""
    token = model.config.audio_token_id
    for count in range(_MOST_AUDIO_TOKENS, 0, -1):
        prompt = torch.full((len(labels), count), token)
        inputs = audio | {
            "input_ids": torch.cat([prompt, labels.clamp(min=0)], 1),
            "attention_mask": torch.cat([prompt >= 0, labels >= 0], 1).long(),
            "labels": torch.cat([torch.full_like(prompt, -100), labels], 1),
        }
        with contextlib.suppress(ValueError, RuntimeError), torch.no_grad():
            model(**inputs)
            break
    return Batch(inputs)
