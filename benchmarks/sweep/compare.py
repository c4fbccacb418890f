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
from fxpipe.partition.plan import Plan

RANKS = 3
MOST_TURNS = 3  # each read of a value drains the pipeline, so many leave it no overlap
# Many models compute their norms and their loss in float32, whatever their weights are.
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-6}

_RUNS_AS_IT_IS = "The model runs as it is"
_STANDS_FOR_BATCH = "Each micro-batch stands for"
_IN_TURNS = "The stages run in"
_ONE_MICROBATCH = "One micro-batch"


class _RowsMix(Exception):
    """The micro-batches that were asked for would, or did, change the answer."""


def judge(workload: Workload, result: Result) -> Result:
    """A difference in float32 is put down to rounding only if it is gone in float64.

    Some models cast to other types themselves, and so fail in float64. For those it must be within
    four times what a change in the weights' last bit does to the unsplit model.
    """
    single = _compare(workload, torch.float32, result)
    if single.verdict != "wrong":
        return single
    if _is_random(workload):
        return replace(single, verdict="skipped", reason="two unsplit runs differ")
    try:
        return _compare(workload, torch.float64, result)
    except Exception:  # of the unsplit model
        return _compare(workload, torch.float32, result, 4 * _rounding_error(workload))


def _compare(
    workload: Workload, dtype: torch.dtype, result: Result, tolerance: float | None = None
) -> Result:
    """Asks for two micro-batches, unless rows mix."""
    tolerance = tolerance or TOLERANCES[dtype]
    result = replace(result, dtype=str(dtype).removeprefix("torch."), tolerance=tolerance)
    if _has_batch_statistics(workload):
        found = _run(workload, dtype, None, result)
        return replace(found, verdict="batchnorm") if found.verdict == "serial" else found
    try:
        found = _run(workload, dtype, 2, result)
    except _RowsMix:
        found = _run(workload, dtype, None, result)
    is_excused = workload.mixes and found.verdict in ("serial", "unsplit")
    return replace(found, verdict="mixing") if is_excused else found


def _run(
    workload: Workload, dtype: torch.dtype, microbatches: int | None, result: Result
) -> Result:
    """A step for each batch. A wrong or refused one ends the run."""
    reference, split = workload.copy(dtype), workload.copy(dtype)
    pipe = auto_pipeline(
        split.model,
        devices=["cpu"] * RANKS,
        loss_fn=split.loss_fn,
        microbatches=microbatches,
        copy_at_cuts=True,
    )
    result = replace(result, verdict="right", reason="")
    for same_batch, batch in zip(reference.batches, split.batches, strict=True):
        expected = reference.step(same_batch)
        split.reset()
        start = time.process_time()
        try:
            loss = pipe.train_step(*batch.args, target=batch.target, **batch.kwargs)
        except Exception as error:
            traceback.print_exc()
            if microbatches and isinstance(error, ValueError) and "micro-batch" in str(error):
                raise _RowsMix from error
            return replace(result, verdict="refused", reason=describe(error))
        seconds = round(time.process_time() - start, 1)
        if microbatches and _note(pipe.plan, _STANDS_FOR_BATCH):
            raise _RowsMix

        errors = _errors(loss, split.model, expected, reference.model)
        worst = max(errors, key=errors.__getitem__)
        result = replace(
            result,
            error=max(errors[worst], result.error or 0.0),
            microbatches=[*result.microbatches, pipe.plan.microbatches],
            seconds=[*result.seconds, seconds],
            traces=[*result.traces, pipe.traces],
            notes=list(dict.fromkeys([*result.notes, *pipe.plan.notes])),
        )
        if errors[worst] > result.tolerance:
            reason = f"{worst} differs by {errors[worst]:.1e} in {result.dtype}"
            return replace(result, verdict="wrong", reason=reason)
        if result.verdict == "right":
            verdict, reason = _assess(pipe.plan)
            result = replace(result, verdict=verdict, reason=reason)
    return result


def _assess(plan: Plan) -> tuple[str, str]:
    """The verdict on a step that gave the right answer, and the reason for it."""
    if note := _note(plan, _RUNS_AS_IT_IS):
        return "unsplit", note.partition("because ")[2].partition(". Times count")[0] or note
    if len({stage.rank for stage in plan.stages if stage.parameters}) < RANKS:
        return "unsplit", "a rank holds no parameter"
    if plan.microbatches == 1:
        return "serial", _note(plan, _ONE_MICROBATCH) or "the planner chose one micro-batch"
    if (note := _note(plan, _IN_TURNS)) and int(note.split()[4]) > MOST_TURNS:
        return "serial", note
    return "right", ""


def _note(plan: Plan, start: str) -> str | None:
    return next((note for note in plan.notes if note.startswith(start)), None)


def _has_batch_statistics(workload: Workload) -> bool:
    """Whether a batch norm runs in training mode. A frozen or unused one updates no mean."""
    means = {n: b for n, b in workload.model.named_buffers() if n.endswith("running_mean")}
    if not means:
        return False
    trial = workload.copy()
    trial.step(trial.batches[0])
    return any(not torch.equal(trial.model.get_buffer(name), mean) for name, mean in means.items())


def _is_random(workload: Workload) -> bool:
    """Whether it draws from torch's generator, whose numbers depend on how a batch is divided."""
    first, second = workload.copy(), workload.copy()
    second.model.register_forward_pre_hook(_reseed)
    losses = [twin.step(twin.batches[0]) for twin in (first, second)]
    errors = _errors(losses[0], first.model, losses[1], second.model)
    return max(errors.values()) > TOLERANCES[torch.float32]


def _rounding_error(workload: Workload) -> float:
    """How far the unsplit model's results move if each weight is rounded the other way."""
    exact, nudged = workload.copy(), workload.copy()
    for weight in nudged.model.parameters():
        weight.data = weight.data.nextafter(math.inf * torch.randn_like(weight))
    worst = 0.0
    for batch, same_batch in zip(nudged.batches, exact.batches, strict=True):
        errors = _errors(nudged.step(batch), nudged.model, exact.step(same_batch), exact.model)
        worst = max(worst, *errors.values())
    return worst


def _reseed(*_: object) -> None:
    torch.manual_seed(1)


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
