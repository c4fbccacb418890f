"""The sentences around a plan's table: what was planned, and what that comes to."""

from __future__ import annotations

from collections.abc import Sequence

from fxpipe._text import format_bytes, format_count, format_seconds
from fxpipe.cli.job import CommandJob
from fxpipe.cli.models.workload import dtype_of
from fxpipe.partition.plan import Plan


def heading(job: CommandJob) -> list[str]:
    """Says which model and batch were planned for."""
    model, options = job.workload.model, job.options
    size = format_count(sum(parameter.numel() for parameter in model.parameters()))
    dtype = str(dtype_of(model)).removeprefix("torch.")
    autocast = f", autocast to {options.autocast}" if options.autocast else ""
    share = f", in each of {job.replicas} replicas" if job.replicas > 1 else ""
    return [
        f"{options.model}: {type(model).__name__} from {job.workload.source}, {size} "
        f"parameters in {dtype}{autocast}.",
        f"{'Training' if job.trains else 'Inference'} on {job.workload.shapes()}{share}.",
        *job.workload.notes,
    ]


def verdict(job: CommandJob, plan: Plan, others: Sequence[Plan]) -> list[str]:
    """Says how well the plan fits and how fast it is. `others` are the next best layouts."""
    peaks = plan.peak_bytes
    workload = job.workload
    if notes_say(plan, "count only the weights"):
        return [
            f"The weights and their state fit on {job.hardware}. The model could "
            "not be traced, so its activations and its speed are unknown."
        ]
    fit = f"Fits on {job.hardware}"
    if plan.forecast:
        peak, limit = max(zip(peaks, plan.forecast.limits, strict=True), key=lambda p: p[0] / p[1])
        fit += f": the fullest rank holds {format_bytes(peak)} of its {format_bytes(limit)}"
    amount, unit = (workload.tokens, "tokens") if workload.tokens else (workload.rows, "rows")
    lines = [f"{fit}."]
    if amount and plan.step_seconds:
        speed = format_count(amount * job.replicas / plan.step_seconds)
        lines.append(f"Predicted speed: {speed} {unit}/s.")
    if job.recommends:
        lines += [
            f"Fastest: {_layout(plan)}.",
            *(f"Next: {_layout(other)}." for other in others),
        ]
    return lines


def _layout(plan: Plan) -> str:
    return (
        f"{plan.parallelism} x {plan.pipeline_parallel} pipeline, "
        f"{format_seconds(plan.step_seconds)} a step in {format_bytes(max(plan.peak_bytes))}"
    )


def notes_say(plan: Plan, words: str) -> bool:
    return any(words in note for note in plan.notes)
