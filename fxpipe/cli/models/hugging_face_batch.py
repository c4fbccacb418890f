"""The batch that a transformers model's tokenizer or processor would make, from its config."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe.cli.models.workload import Workload, WorkloadSpec, any_loss, described

TEXT_TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    "IMAGE_TEXT_TO_TEXT",
)
_CLASSES = ("IMAGE", "AUDIO", "VIDEO", "SEQUENCE")
_SHIFTING = ("decoder_start_token_id", "pad_token_id")  # with which labels give a decoder its input
_LONGEST = ("max_target_positions", "max_position_embeddings")
_FEATURES = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")


def with_batch(model: Any, source: str, order: WorkloadSpec) -> Workload:
    """The model with the batch that its tokenizer or processor would make."""
    if order.inputs:
        return described(model, source, order)
    config, takes = model.config, inspect.signature(model.forward).parameters
    text, main = config.get_text_config(decoder=True), model.main_input_name
    longest = _first(text, _LONGEST) or 0
    seq = order.seq or min(order.default_seq, longest if longest > 0 else order.default_seq)
    workload = Workload(model, source, rows=order.rows)
    inputs = workload.kwargs

    pairs = "return_loss" in takes and "pixel_values" in takes  # of a text and an image
    if main == "input_ids" or pairs:
        reader = getattr(config, "encoder", None) or text
        inputs |= _text(reader, takes, seq, order)
        workload.tokens = order.rows * seq
    if main != "input_ids" or pairs:
        name = "pixel_values" if pairs else main
        inputs[name] = order.floats(model, *_media_shape(config, name, seq, order))
    elif "pixel_values" in takes:
        workload.notes.append("The batch is text alone, so the vision tower holds only weights.")
    if order.labelled and getattr(config, "apply_spec_augment", False):
        workload.notes.append(
            "If SpecAugment keeps it from being traced, pass --set apply_spec_augment=false."
        )
    if config.is_encoder_decoder and main != "input_ids" and longest > 0:
        seq = min(seq, longest)
    elif workload.tokens and 0 < longest < seq:
        workload.notes.append(
            f"Its config allows {longest:,} positions, so the real model may refuse --seq {seq}."
        )

    labels = _labels(model, text, seq, order) if order.labelled else None
    if pairs and order.labelled:
        inputs["return_loss"] = True
    elif labels is not None:
        inputs["labels"] = labels
    else:
        workload.loss_fn = any_loss
    shifts = "labels" in inputs and all(
        getattr(config, name, None) is not None for name in _SHIFTING
    )
    if config.is_encoder_decoder and "decoder_input_ids" in takes and not shifts:
        inputs["decoder_input_ids"] = order.integers(text.vocab_size, seq)
    return workload


def _text(config: Any, takes: Any, seq: int, order: WorkloadSpec) -> dict[str, Tensor]:
    inputs = {"input_ids": order.integers(getattr(config, "vocab_size", 2), seq)}
    if order.runs and "attention_mask" in takes:
        lengths = seq - torch.arange(order.rows) % max(seq // 2, 1)
        inputs["attention_mask"] = (torch.arange(seq) < lengths[:, None]).long()
    if order.runs and "token_type_ids" in takes and getattr(config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = order.integers(1, seq)
    return inputs


def _media_shape(config: Any, name: str, seq: int, order: WorkloadSpec) -> list[int]:
    """One row of an input that is not text. For sound, `seq` counts the encoder's frames."""
    for part in ("vision_config", "encoder", "encoder_config"):
        config = getattr(config, part, None) or config
    features = _first(config, _FEATURES)
    if name.startswith("pixel_values"):
        size = order.image_size or getattr(config, "image_size", None) or 224
        frames = filter(None, [_first(config, ("num_frames", "frames_per_clip"))])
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


def _labels(model: Any, text: Any, seq: int, order: WorkloadSpec) -> Tensor | None:
    classes = model.config.num_labels
    if _does(model, *TEXT_TASKS):
        return order.integers(text.vocab_size, seq)
    if _does(model, "CTC"):
        return order.integers(text.vocab_size, max(seq // 4, 1))
    if _does(model, "TOKEN_CLASSIFICATION"):
        return order.integers(classes, seq)
    single = classes > 1 and model.config.problem_type in (None, "single_label_classification")
    if single and _does(model, *(f"{kind}_CLASSIFICATION" for kind in _CLASSES)):
        return order.integers(classes)
    return None


def _first(config: Any, names: tuple[str, ...]) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def classes_for(task: str) -> dict[str, Any]:
    """The names of the classes that do a task, by model type."""
    from transformers.models.auto import modeling_auto

    return getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")


def _does(model: nn.Module, *tasks: str) -> bool:
    entries = (entry for task in tasks for entry in classes_for(task).values())
    names = {name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)}
    return any(kind.__name__ in names for kind in type(model).__mro__)
