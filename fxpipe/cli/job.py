"""From a command's options to calls of the library."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch

from fxpipe._text import parse_bytes
from fxpipe.api import auto_pipeline, make_plan, recommend
from fxpipe.cli.models import by_name
from fxpipe.cli.models.workload import WorkloadSpec
from fxpipe.cli.terminal import NegativeAnswer, Progress, explain
from fxpipe.partition.hardware.resolve import resolve_cluster
from fxpipe.partition.plan import Plan
from fxpipe.partition.schedule.named import canonical_name
from fxpipe.partition.search.result import DoesNotFit
from fxpipe.runtime.pipeline import Pipeline
from fxpipe.runtime.verify import Mismatch

_SIZES = ("data_parallel", "tensor_parallel", "pipeline_parallel")
_LAYOUT = (*_SIZES, "fsdp", "sequence_parallel")
_PINS = ("microbatches", "schedule", "split_at", "memory_limit", "recompute", "optimizer_slots")


class CommandJob:
    """The model, batch, devices and pins that the options name."""

    def __init__(self, options: Namespace, progress: Progress, runs: bool, trains: bool) -> None:
        self.options, self.progress, self.trains = options, progress, trains
        # Whatever can be wrong without the model is found before that is loaded.
        self.constraints = {
            k: v for k in (*_PINS, *_LAYOUT) if (v := vars(options).get(k)) is not None
        }
        if options.memory_limit is not None:
            parse_bytes(options.memory_limit)
        if options.schedule is not None:
            canonical_name(options.schedule)
        devices = options.devices
        if options.plan:
            self.constraints["plan"] = Plan.load(options.plan)
            devices = devices or len(self.constraints["plan"].peak_bytes)
        sizes = [self.constraints.get(name, 1) for name in _SIZES]
        self.cluster = resolve_cluster(
            devices or (math.prod(sizes) if "pipeline_parallel" in self.constraints else None)
        )
        self.compares = bool(vars(options).get("recommend"))
        # `recommend` divides the batch itself, and `make_plan` takes one replica's share.
        self.replicas = 1 if self.compares else self._replicas()
        if (options.batch or 0) % self.replicas:
            raise ValueError(
                f"--batch {options.batch} does not divide among {self.replicas} replicas. Give a "
                f"multiple of {self.replicas}."
            )

        progress(f"Loading {options.model}" if runs else f"Building {options.model}")
        torch.manual_seed(0)
        order = WorkloadSpec(
            runs=runs,
            pretrained=runs and not options.random_weights,
            labelled=trains,
            default_batch=max(4, options.microbatches or 0)
            if runs
            else 4 * len(self.cluster) // self.replicas,
            default_seq=32 if runs else 1024,
            precise=options.command == "verify",  # Half precision hides faults, and invents some.
            batch=options.batch and options.batch // self.replicas,
            seq=options.seq,
            image_size=options.image_size,
            inputs=options.input or (),
            settings=dict(options.set or ()),
            dtype=options.dtype and getattr(torch, options.dtype),
        )
        self.workload = by_name.load(options.model, order)
        self.workload.model.train(trains)
        if not trains:
            self.workload.loss_fn = None
        if options.inference:
            self.workload.model.requires_grad_(False)

    @property
    def hardware(self) -> str:
        """As people write it: 4xA100+4xH100."""
        runs = groupby(device.name for device in self.cluster.devices)
        return "+".join(
            f"{count}x{name}" if (count := len(list(run))) > 1 else name for name, run in runs
        )

    def plan(self) -> Plan:
        return make_plan(**self._call(), devices=self.cluster, **self.constraints)

    def layouts(self) -> list[Plan]:
        return recommend(**self._call(), devices=self.cluster, **self.constraints)

    def pipeline(self) -> Pipeline:
        """Described hardware gets its plan, and CPU workers stand in for it."""
        constraints, cluster = self.constraints, self.cluster
        if not cluster.present:
            constraints, cluster = {"plan": self.plan()}, resolve_cluster(["cpu"] * len(cluster))
        return auto_pipeline(**self._call(), devices=cluster, copy_at_cuts=True, **constraints)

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
            if self.options.command == "plan" and not self.compares and len(self.cluster) > 1:
                reason += " --recommend tries other layouts."
            raise NegativeAnswer(f"Does not fit on {self.hardware}. {reason}") from error
        except Mismatch as error:
            raise NegativeAnswer(str(error)) from error
        except (ValueError, OSError):
            raise
        except Exception as error:
            context = f"{self.options.model} failed on {self.workload.shapes()}."
            raise ValueError(" ".join([context, *self.workload.notes, explain(error)])) from error

    def _replicas(self) -> int:
        """As under torchrun, they take the devices that a pipeline of a given size leaves."""
        constraints, devices = self.constraints, len(self.cluster)
        data, tensor, pipeline = (constraints.get(name) for name in _SIZES)
        if pipeline and not data:
            data = constraints["data_parallel"] = max(devices // (pipeline * (tensor or 1)), 1)
        product = (data or 1) * (tensor or 1) * (pipeline or 1)
        if devices % product or (pipeline and product != devices):
            given = " x ".join(
                f"{name}={constraints[name]}" for name in _SIZES if name in constraints
            )
            raise ValueError(
                f"{given} does not divide up {devices} devices. Change one or the other."
            )
        for flag, name in (("fsdp", "data_parallel"), ("sequence_parallel", "tensor_parallel")):
            if constraints.get(flag) and constraints.get(name, 1) == 1:
                raise ValueError(
                    f"--{flag.replace('_', '-')} needs {name} above 1, or --recommend."
                )
        return data or 1

    def _call(self) -> dict[str, Any]:
        workload = self.workload
        return {
            "model": workload.model,
            "example_args": workload.args,
            "example_kwargs": workload.kwargs,
            "loss_fn": workload.loss_fn,
        }
