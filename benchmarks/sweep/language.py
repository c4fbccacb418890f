"""Every causal, masked and sequence-to-sequence language model of transformers, made tiny."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto as auto

from benchmarks.sweep.configs import RECIPES, VOCABULARY, Recipe, shrink
from benchmarks.sweep.workload import (
    ROWS,
    Batch,
    Unbuildable,
    Workload,
    count_weights,
    first_that_trains,
    prepare,
)

MAX_WEIGHTS = 40_000_000
TASKS = {
    "causal-lm": (auto.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked-lm": (auto.AutoModelForMaskedLM, auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (auto.AutoModelForSeq2SeqLM, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}


def language_cases(task: str) -> dict[str, Callable[[], Workload]]:
    """Model types that share a class count once, under the shortest name."""
    kinds: dict[str, list[str]] = {}
    for kind, class_name in TASKS[task][1].items():
        kinds.setdefault(class_name, []).append(kind)
    chosen = sorted(min(names, key=len) for names in kinds.values())
    return {kind: partial(_tiny, task, kind) for kind in chosen}


def _tiny(task: str, kind: str) -> Workload:
    return first_that_trains(partial(_workload, task, kind, recipe) for recipe in RECIPES)


def _workload(task: str, kind: str, recipe: Recipe) -> Workload:
    default = transformers.CONFIG_MAPPING[kind]()
    role = {"is_decoder": True} if task == "causal-lm" and hasattr(default, "is_decoder") else {}

    def build() -> transformers.PreTrainedModel:
        return TASKS[task][0].from_config(shrink(default, recipe, **role), dtype=torch.float32)

    if (size := count_weights(build)) > MAX_WEIGHTS:
        raise Unbuildable(f"it still has {size:,} weights")
    model = prepare(build())
    inputs = _tokens(12, getattr(model.config.get_text_config(), "pad_token_id", None) or 0)
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["labels"] = _tokens(10, 0)["labels"]
    return Workload(f"{type(model).__name__} ({recipe.name})", model, [Batch(inputs)])


def _tokens(length: int, pad: int) -> dict[str, Tensor]:
    """Right-padded rows, each shorter than the one before."""
    real = torch.arange(length) < length - 2 * torch.arange(ROWS)[:, None]
    ids = torch.randint(5, VOCABULARY // 2, (ROWS, length))
    return {
        "input_ids": ids.where(real, pad),
        "attention_mask": real.long(),
        "labels": ids.where(real, -100),
    }
