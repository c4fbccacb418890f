"""What each command does. It returns the text to print."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from fxpipe.api import auto_pipeline, make_plan
from fxpipe.cli import models
from fxpipe.cli.formats import Answer
from fxpipe.cli.terminal import Progress, Refusal, explain
from fxpipe.cli.workload import Order, dtype_of
from fxpipe.partition.hardware import Cluster, parse_bytes, resolve_cluster
from fxpipe.partition.plan import Plan
from fxpipe.partition.report import DoesNotFit
from fxpipe.partition.schedules import canonical_name
from fxpipe.partition.table import format_bytes, format_count
from fxpipe.runtime.pipeline import Pipeline
from fxpipe.runtime.verify import Mismatch
from fxpipe.tracer import Inputs

_PINS = ("microbatches", "schedule", "split_at", "memory_limit", "recompute", "optimizer_slots")


def plan(options: Namespace, progress: Progress) -> str:
    job = Job(options, progress, runs=False, trains=not options.inference)
    with job.working("Tracing and planning"):
        made = job.plan()
    return _deliver(Answer(made, job.heading(), job.verdict(made)), options)


def show(options: Namespace, progress: Progress) -> str:
    return _deliver(Answer(Plan.load(options.plan)), options)


def verify(options: Namespace, progress: Progress) -> str:
    job = Job(options, progress, runs=True, trains=not options.inference)
    with job.working("Tracing and planning"):
        pipe = job.pipeline()
        # A small batch is fastest whole, but then cutting and joining it would go unchecked.
        must_stay_whole = _notes_say(pipe.plan, "overlap")
        if pipe.plan.microbatches == 1 and not (
            must_stay_whole or options.microbatches or options.plan
        ):
            job.pins["microbatches"] = 2
            pipe = job.pipeline()
    with job.working("Running it split and unsplit"):
        table = pipe.plan
        report = pipe.verify(*job.workload.args, **job.workload.kwargs)
    return Answer(table, job.heading(), [str(report)]).render("table")


def export(options: Namespace, progress: Progress) -> str:
    folder = options.folder or options.output or Path("stages")
    if options.train and options.inference:
        raise ValueError("--train and --inference ask for different graphs. Pass one of them.")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Name a folder to export to.")
    job = Job(options, progress, runs=True, trains=options.train)
    for module in job.workload.model.modules():  # A cache is no part of a stage's interface.
        if hasattr(config := getattr(module, "config", None), "use_cache"):
            config.use_cache = False  # type: ignore[union-attr]
    with job.working("Tracing and planning"):
        pipe = job.pipeline()
    with job.working("Writing the stages"):
        pipe.export(folder)
    done = f"Wrote {len(pipe.plan.stages)} stages to {folder}. Import it, and call its load()."
    return Answer(pipe.plan, job.heading(), [done]).render("table")


def _deliver(answer: Answer, options: Namespace) -> str:
    for path in options.output:
        answer.write(path)
    return answer.render(options.format or "table")


class Job:
    """The model, batch, devices and pins that the options name."""

    def __init__(self, options: Namespace, progress: Progress, runs: bool, trains: bool) -> None:
        self.options, self.progress, self.trains = options, progress, trains
        # Whatever can be wrong without the model is found before that is loaded.
        self.pins = {k: v for k in _PINS if (v := getattr(options, k)) is not None}
        if options.memory_limit is not None:
            parse_bytes(options.memory_limit)
        if options.schedule is not None:
            canonical_name(options.schedule)
        devices = options.devices
        if options.plan:
            self.pins["plan"] = Plan.load(options.plan)
            devices = devices or len(self.pins["plan"].peak_bytes)
        self.cluster = resolve_cluster(devices)

        progress(f"Loading {options.model}" if runs else f"Building {options.model}")
        torch.manual_seed(0)
        order = Order(
            runs=runs,
            pretrained=runs and not options.random_weights,
            labelled=trains,
            default_batch=max(4, options.microbatches or 0) if runs else 4 * len(self.cluster),
            default_seq=32 if runs else 1024,
            batch=options.batch,
            seq=options.seq,
            image_size=options.image_size,
            inputs=options.input or (),
            settings=dict(options.set or ()),
            dtype=options.dtype and getattr(torch, options.dtype),
        )
        self.workload = models.load(options.model, order)
        self.workload.model.train(trains)
        if not trains:
            self.workload.loss_fn = None
        if options.inference:
            self.workload.model.requires_grad_(False)

    def plan(self) -> Plan:
        return make_plan(**self._call(), devices=self.cluster, **self.pins)

    def pipeline(self) -> Pipeline:
        """Described hardware gets its plan, and CPU workers stand in for it."""
        pins, cluster = self.pins, self.cluster
        if not cluster.present:
            pins, cluster = {"plan": self.plan()}, resolve_cluster(["cpu"] * len(cluster))
        return auto_pipeline(**self._call(), devices=cluster, copy_at_cuts=True, **pins)

    @contextmanager
    def working(self, task: str) -> Iterator[None]:
        """Runs under the autocast that was asked for, and says which batch a failure is about."""
        self.progress(task)
        kind = torch.device(self.cluster.devices[0].name).type if self.cluster.present else "cpu"
        dtype = self.options.autocast and getattr(torch, self.options.autocast)
        try:
            with torch.autocast(kind, dtype, enabled=bool(dtype)):
                yield
        except DoesNotFit as error:
            reason = str(error).removeprefix("No plan fits in memory. ")
            raise Refusal(f"Does not fit on {_hardware(self.cluster)}. {reason}") from error
        except Mismatch as error:
            raise Refusal(str(error)) from error
        except (ValueError, OSError):
            raise
        except Exception as error:
            context = f"{self.options.model} failed on {self._batch()}."
            raise ValueError(" ".join([context, *self.workload.notes, explain(error)])) from error

    def heading(self) -> list[str]:
        model, options = self.workload.model, self.options
        size = format_count(sum(parameter.numel() for parameter in model.parameters()))
        dtype = str(dtype_of(model)).removeprefix("torch.")
        return [
            f"{options.model}: {type(model).__name__} from {self.workload.library}, {size} "
            f"parameters in {dtype}{f', autocast to {options.autocast}' * bool(options.autocast)}.",
            f"{'Training' if self.trains else 'Inference'} on {self._batch()}.",
            *self.workload.notes,
        ]

    def verdict(self, plan: Plan) -> list[str]:
        peaks, workload = plan.peak_bytes, self.workload
        if _notes_say(plan, "count only the weights"):
            return [
                f"The weights and their state fit on {_hardware(self.cluster)}. The model could "
                "not be traced, so its activations and its speed are unknown."
            ]
        fit = f"Fits on {_hardware(self.cluster)}"
        if plan.forecast:
            peak, limit = max(
                zip(peaks, plan.forecast.limits, strict=True), key=lambda p: p[0] / p[1]
            )
            fit += f": the fullest rank holds {format_bytes(peak)} of its {format_bytes(limit)}"
        amount, unit = (workload.tokens, "tokens") if workload.tokens else (workload.rows, "rows")
        if not amount or not plan.step_seconds:
            return [f"{fit}."]
        return [f"{fit}.", f"Predicted speed: {format_count(amount / plan.step_seconds)} {unit}/s."]

    def _call(self) -> dict[str, Any]:
        workload = self.workload
        return {
            "model": workload.model,
            "example_args": workload.args,
            "example_kwargs": workload.kwargs,
            "loss_fn": workload.loss_fn,
        }

    def _batch(self) -> str:
        workload = self.workload
        inputs = Inputs.of(workload.model.forward, workload.args, workload.kwargs)
        shapes = zip(inputs.names, inputs.tensors, strict=True)
        return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in shapes) or "no input"


def _notes_say(plan: Plan, words: str) -> bool:
    return any(words in note for note in plan.notes)


def _hardware(cluster: Cluster) -> str:
    runs = groupby(device.name for device in cluster.devices)
    return "+".join(
        f"{count}x{name}" if (count := len(list(run))) > 1 else name for name, run in runs
    )
