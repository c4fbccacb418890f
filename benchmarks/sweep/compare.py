"""Runs one workload split and unsplit, and gives the verdict."""

from __future__ import annotations

import math
import time
import traceback
from dataclasses import replace

import torch
from torch import Tensor, nn

from benchmarks.sweep.results import Result
from benchmarks.sweep.workload import Workload, describe
from fxpipe import auto_pipeline

RANKS = 3
# Many models compute their norms and their loss in float32, whatever their weights are.
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-6}

_RUNS_AS_IT_IS = "The model runs as it is"
_ROWS_MIX = ("One micro-batch", "Each micro-batch stands for")


def judge(workload: Workload, result: Result) -> Result:
    """A difference in float32 is put down to rounding only if it is gone in float64."""
    single = _compare(workload, torch.float32, result)
    if single.verdict != "wrong":
        return single
    if _is_random(workload):
        return replace(single, verdict="skipped", reason="two unsplit runs differ")
    try:
        return _compare(workload, torch.float64, result)
    except Exception as error:
        reason = f"{single.reason}; unsplit, it fails in float64 with {describe(error)}"
        return replace(single, reason=reason)


def _compare(workload: Workload, dtype: torch.dtype, result: Result) -> Result:
    result = replace(result, dtype=str(dtype).removeprefix("torch."))
    reference = workload.copy(dtype)
    expected = reference.step()
    try:
        split, pipe, seconds = _plan(workload, dtype)
        loss = pipe.train_step(*split.images, target=split.target, **split.inputs)
    except Exception as error:
        traceback.print_exc()
        return replace(result, verdict="refused", reason=describe(error))

    plan = pipe.plan
    errors = _errors(loss, split.model, expected, reference.model)
    worst = max(errors, key=errors.__getitem__)
    result = replace(
        result,
        error=errors[worst],
        microbatches=plan.microbatches,
        notes=list(plan.notes),
        plan_seconds=round(seconds, 1),
    )
    if errors[worst] > TOLERANCES[dtype]:
        reason = f"{worst} differs by {errors[worst]:.1e} in {result.dtype}"
        return replace(result, verdict="wrong", reason=reason)
    if note := next((note for note in plan.notes if note.startswith(_RUNS_AS_IT_IS)), None):
        reason = note.partition("because ")[2].partition(". Times count")[0]
        return replace(result, verdict="unsplit", reason=reason or note)
    if len({stage.rank for stage in plan.stages if stage.parameters}) < RANKS:
        return replace(result, verdict="unsplit", reason="a rank holds no parameter")
    return replace(result, verdict="right", reason="")


def _plan(workload: Workload, dtype: torch.dtype) -> tuple[Workload, nn.Module, float]:
    """Two micro-batches, unless rows mix. The likelier setting comes first, to trace only once."""
    has_statistics = any(hasattr(m, "running_mean") for m in workload.model.modules())
    for microbatches in (None, 2) if has_statistics else (2, None):
        split, start = workload.copy(dtype), time.process_time()
        try:
            pipe = auto_pipeline(
                split.model,
                split.images,
                {**split.inputs, "target": split.target},
                devices=["cpu"] * RANKS,
                loss_fn=split.loss_fn,
                microbatches=microbatches,
                copy_at_cuts=True,
            )
        except ValueError as error:
            if microbatches and not has_statistics and "micro-batch" in str(error):
                continue
            raise
        mixes = any(note.startswith(_ROWS_MIX) for note in pipe.plan.notes)
        untraced = any(note.startswith(_RUNS_AS_IT_IS) for note in pipe.plan.notes)
        if untraced or mixes == (microbatches is None):
            break
    return split, pipe, time.process_time() - start


def _is_random(workload: Workload) -> bool:
    first, second = workload.copy(), workload.copy()
    errors = _errors(first.step(), first.model, second.step(), second.model)
    return max(errors.values()) > TOLERANCES[torch.float32]


def _errors(loss: Tensor, model: nn.Module, expected: Tensor, reference: nn.Module) -> dict:
    """Gradients are measured against the whole gradient's norm, and the rest against their own."""
    errors = {"the loss": _distance(loss, expected, _norm(expected))}
    gradients = {name: p.grad for name, p in model.named_parameters()}
    wanted = {name: p.grad for name, p in reference.named_parameters()}
    whole = math.hypot(*(_norm(grad) for grad in wanted.values() if grad is not None))
    for name in wanted | gradients:
        errors[f"the gradient of {name}"] = _distance(gradients.get(name), wanted.get(name), whole)
    buffers, wanted = dict(model.named_buffers()), dict(reference.named_buffers())
    for name in wanted | buffers:
        scale = max(_norm(wanted[name].nan_to_num(0, 0, 0)), 1.0) if name in wanted else 1.0
        errors[f"the buffer {name}"] = _distance(buffers.get(name), wanted.get(name), scale)
    return errors


def _distance(found: Tensor | None, wanted: Tensor | None, scale: float) -> float:
    if found is None or wanted is None or found.shape != wanted.shape:
        return 0.0 if found is wanted else math.inf
    if torch.equal(found, wanted):
        return 0.0
    distance = _norm(found.double() - wanted.double()) / scale
    return math.inf if math.isnan(distance) else distance


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().double()))
