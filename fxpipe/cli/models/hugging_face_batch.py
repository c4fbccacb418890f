"""The batch that a transformers model's tokenizer or processor would make, from its config."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe.cli.models.workload import (
    Workload,
    WorkloadSpec,
    any_loss,
    require,
    with_described_inputs,
)

TEXT_TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    "IMAGE_TEXT_TO_TEXT",
)
_CLASSIFIED_MEDIA = ("IMAGE", "AUDIO", "VIDEO", "SEQUENCE")
_SHIFTING = ("decoder_start_token_id", "pad_token_id")  # with which labels give a decoder its input
_LONGEST = ("max_target_positions", "max_position_embeddings")
_FEATURES = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")


def with_batch(
    model: Any, source: str, spec: WorkloadSpec, location: str | None = None
) -> Workload:
    """The model with the batch that its tokenizer or processor would make.

    `location` is the folder or the hub name that it came from.
    """
    if spec.inputs:
        return with_described_inputs(model, source, spec)
    config = model.config
    parameters = inspect.signature(model.forward).parameters
    text = config.get_text_config(decoder=True)
    main = model.main_input_name
    longest = _first_setting(text, _LONGEST) or 0
    seq = spec.seq or min(spec.default_seq, longest if longest > 0 else spec.default_seq)
    workload = Workload(model, source, rows=spec.rows)
    inputs = workload.kwargs

    contrastive = "return_loss" in parameters and "pixel_values" in parameters  # as CLIP is
    reads_images = any("pixel" in name or "patches" in name for name in parameters)
    if spec.images and "input_ids" in parameters and not contrastive and reads_images:
        require("torchvision", "--images")  # as transformers' image processors do
        from fxpipe.cli.models.image_text.batch import with_images  # which imports transformers

        return with_images(model, source, location, spec)
    if main == "input_ids" or contrastive:
        reader = getattr(config, "encoder", None) or text
        inputs |= _text_inputs(reader, parameters, seq, spec)
        workload.tokens = spec.rows * seq
    if main != "input_ids" or contrastive:
        name = "pixel_values" if contrastive else main
        inputs[name] = spec.floats(model, *_media_shape(config, name, seq, spec))
    elif "pixel_values" in parameters:
        workload.notes.append(
            "The batch is text alone, so the vision tower holds only weights. --images N adds some."
        )
    if spec.labelled and getattr(config, "apply_spec_augment", False):
        workload.notes.append(
            "If SpecAugment keeps it from being traced, pass --set apply_spec_augment=false."
        )
    if config.is_encoder_decoder and main != "input_ids" and longest > 0:
        seq = min(seq, longest)
    elif workload.tokens and 0 < longest < seq:
        workload.notes.append(
            f"Its config allows {longest:,} positions, so the real model may refuse --seq {seq}."
        )

    labels = _labels(model, text, seq, spec) if spec.labelled else None
    if contrastive and spec.labelled:
        inputs["return_loss"] = True
    elif labels is not None:
        inputs["labels"] = labels
    else:
        workload.loss_fn = any_loss
    shifts = "labels" in inputs and all(
        getattr(config, name, None) is not None for name in _SHIFTING
    )
    if config.is_encoder_decoder and "decoder_input_ids" in parameters and not shifts:
        inputs["decoder_input_ids"] = spec.integers(text.vocab_size, seq)
    return workload


def _text_inputs(config: Any, parameters: Any, seq: int, spec: WorkloadSpec) -> dict[str, Tensor]:
    """Token ids. A model that is to run also gets padding and token types, if it takes them."""
    inputs = {"input_ids": spec.integers(getattr(config, "vocab_size", 2), seq)}
    if spec.runs and "attention_mask" in parameters:
        lengths = seq - torch.arange(spec.rows) % max(seq // 2, 1)
        inputs["attention_mask"] = (torch.arange(seq) < lengths[:, None]).long()
    if spec.runs and "token_type_ids" in parameters and getattr(config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = spec.integers(1, seq)
    return inputs


def _media_shape(config: Any, name: str, seq: int, spec: WorkloadSpec) -> list[int]:
    """One row of an input that is not text. For sound, `seq` counts the encoder's frames."""
    for part in ("vision_config", "encoder", "encoder_config"):
        config = getattr(config, part, None) or config
    features = _first_setting(config, _FEATURES)
    if name.startswith("pixel_values"):
        size = spec.image_size or getattr(config, "image_size", None) or 224
        frames = filter(None, [_first_setting(config, ("num_frames", "frames_per_clip"))])
        sides = [size, size] if isinstance(size, int) else size
        return [*frames, getattr(config, "num_channels", 3), *sides]
    if name == "input_values":
        if features and hasattr(config, "time_stride"):  # a spectrogram of a fixed length
            return [config.max_length, features]
        return [seq * getattr(config, "inputs_to_logits_ratio", 320)]
    if name == "input_features" and features:
        if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
            return [features, 2 * config.max_source_positions]  # which must be filled exactly
        return [seq, features]
    raise ValueError(
        f"Its config gives no shape for {name}. Give one, as in --input {name}=80x300."
    )


def _labels(model: Any, text: Any, seq: int, spec: WorkloadSpec) -> Tensor | None:
    """Labels for the model's task, or None if its own loss cannot be given any."""
    classes = model.config.num_labels
    if _does_task(model, *TEXT_TASKS):
        return spec.integers(text.vocab_size, seq)
    if _does_task(model, "CTC"):
        return spec.integers(text.vocab_size, max(seq // 4, 1))
    if _does_task(model, "TOKEN_CLASSIFICATION"):
        return spec.integers(classes, seq)
    single = classes > 1 and model.config.problem_type in (None, "single_label_classification")
    if single and _does_task(model, *(f"{kind}_CLASSIFICATION" for kind in _CLASSIFIED_MEDIA)):
        return spec.integers(classes)
    return None


def _first_setting(config: Any, names: tuple[str, ...]) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def classes_for(task: str) -> dict[str, Any]:
    """The names of the classes that do a task, by model type."""
    from transformers.models.auto import modeling_auto

    return getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")


def _does_task(model: nn.Module, *tasks: str) -> bool:
    entries = (entry for task in tasks for entry in classes_for(task).values())
    names = {name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)}
    return any(kind.__name__ in names for kind in type(model).__mro__)
