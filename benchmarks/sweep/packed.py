"""Every causal language model on one row that holds several documents, with no padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from transformers import DataCollatorWithFlattening

from benchmarks.sweep.configs import VOCABULARY
from benchmarks.sweep.language import language_cases
from benchmarks.sweep.workload import Batch, Workload, first_that_trains

LENGTHS = ((7, 4, 9, 5), (6, 11, 5))  # of the documents in each batch
_ROUNDING = 2e-6  # of the largest logit: an expert may round differently for other tokens


def packed_cases() -> dict[str, Callable[[], Workload]]:
    return {kind: partial(_packed, build) for kind, build in language_cases("causal-lm").items()}


def _packed(build_padded: Callable[[], Workload]) -> Workload:
    padded = build_padded()
    workload = first_that_trains([lambda: replace(padded, batches=list(map(_batch, LENGTHS)))])
    workload.mixes = _mixes_documents(workload.copy())
    return workload


def _batch(lengths: Sequence[int]) -> Batch:
    """With a cache, transformers would not look for the documents' boundaries."""
    documents = [{"input_ids": torch.randint(5, VOCABULARY // 2, (n,)).tolist()} for n in lengths]
    return Batch({**DataCollatorWithFlattening()(documents), "use_cache": False})


@torch.no_grad()
def _mixes_documents(workload: Workload) -> bool:
    """Whether changing the second document changes the logits of another."""
    inputs = workload.batches[0].kwargs
    is_changed = (inputs["position_ids"] == 0).cumsum(1) == 2
    before, after = (
        workload.model(**inputs | {"input_ids": ids}).logits
        for ids in (inputs["input_ids"], inputs["input_ids"] + is_changed)
    )
    return bool((after - before)[~is_changed].abs().max() > _ROUNDING * before.abs().max())
