"""From a command's options to calls of the library."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch

from fxpipe.api import auto_pipeline, make_plan, recommend
from fxpipe.cli.models import by_name
from fxpipe.cli.models.workload import Workload, WorkloadSpec
from fxpipe.cli.terminal import NegativeAnswer, Progress, explain
from fxpipe.partition.hardware.resolve import resolve_cluster
from fxpipe.partition.parallelism import mesh_shape
from fxpipe.partition.plan import Plan
from fxpipe.partition.search.result import DoesNotFit
from fxpipe.runtime.pipeline import Pipeline
from fxpipe.runtime.verify import Mismatch

_SIZES = ("data_parallel", "tensor_parallel", "pipeline_parallel")
# Options that go to the library as they are.
_LIBRARY_OPTIONS = (
    "microbatches",
    "schedule",
    "split_at",
    "memory_limit",
    "recompute",
    "optimizer_slots",
    *_SIZES,
    "fsdp",
    "sequence_parallel",
)


class CommandJob:
    """The model, batch and devices that a command names, and the library's calls on them.

    With `runs`, the model gets real weights and its batch real values.
    """

    def __init__(self, options: Namespace, progress: Progress, runs: bool, trains: bool) -> None:
        self.options = options
        self.trains = trains
        self._progress = progress
        # Whatever can be wrong without the model is found before that is loaded.
        given = {name: getattr(options, name, None) for name in _LIBRARY_OPTIONS}
        self._keywords = {name: item for name, item in given.items() if item is not None}
        devices = options.devices
        if options.plan:
            plan = self._keywords["plan"] = Plan.load(options.plan)
            devices = devices or plan.pipeline_parallel
        if not devices and "pipeline_parallel" in self._keywords:
            devices = math.prod(self._keywords.get(name, 1) for name in _SIZES)
        self.cluster = resolve_cluster(devices)
        self.recommends = getattr(options, "recommend", False)
        # `recommend` divides the batch itself, and `make_plan` takes one replica's share.
        self.replicas = 1 if self.recommends else self._count_replicas()
        if (options.batch or 0) % self.replicas:
            raise ValueError(
                f"--batch {options.batch} does not divide among {self.replicas} replicas. Give a "
                f"multiple of {self.replicas}."
            )
        self.workload = self._load(runs)

    @property
    def hardware(self) -> str:
        """The devices as people write them: 4xA100+4xH100."""
        runs = groupby(device.name for device in self.cluster.devices)
        return "+".join(
            f"{count}x{name}" if (count := len(list(run))) > 1 else name for name, run in runs
        )

    def plan(self, **more: Any) -> Plan:
        return make_plan(**self._example(), devices=self.cluster, **self._keywords | more)

    def recommend(self) -> list[Plan]:
        return recommend(**self._example(), devices=self.cluster, **self._keywords)

    def pipeline(self, **more: Any) -> Pipeline:
        """The pipeline, with `more` options. A plan for described hardware runs on CPU workers."""
        if self.cluster.present:
            keywords = {"devices": self.cluster, **self._keywords, **more}
        else:
            keywords = {"devices": ["cpu"] * len(self.cluster), "plan": self.plan(**more)}
        return auto_pipeline(**self._example(), copy_at_cuts=True, **keywords)

    @contextmanager
    def working(self, task: str) -> Iterator[None]:
        """Runs under the autocast that was asked for, and says which batch a failure is about."""
        self._progress(task)
        kind = torch.device(self.cluster.devices[0].name).type if self.cluster.present else "cpu"
        dtype = self.options.autocast and getattr(torch, self.options.autocast)
        try:
            with torch.autocast(kind, dtype, enabled=bool(dtype)):
                yield
        except DoesNotFit as error:
            reason = str(error).removeprefix("No plan fits in memory. ")
            if self.options.command == "plan" and not self.recommends and len(self.cluster) > 1:
                reason += " --recommend tries other layouts."
            raise NegativeAnswer(f"Does not fit on {self.hardware}. {reason}") from error
        except Mismatch as error:
            raise NegativeAnswer(str(error)) from error
        except (ValueError, OSError):
            raise
        except Exception as error:
            context = f"{self.options.model} failed on {self.workload.shapes()}."
            raise ValueError(" ".join([context, *self.workload.notes, explain(error)])) from error

    def _load(self, runs: bool) -> Workload:
        """Builds the model and its batch, in the mode that the command needs."""
        options = self.options
        self._progress(f"Loading {options.model}" if runs else f"Building {options.model}")
        if runs:
            default_batch = max(4, options.microbatches or 0)
        else:
            default_batch = 4 * len(self.cluster) // self.replicas
        spec = WorkloadSpec(
            runs=runs,
            pretrained=runs and not options.random_weights,
            labelled=self.trains,
            default_batch=default_batch,
            default_seq=32 if runs else 1024,
            precise=options.command == "verify",  # Half precision hides faults, and invents some.
            batch=options.batch and options.batch // self.replicas,
            seq=options.seq,
            images=options.images or 0,
            image_size=options.image_size,
            inputs=options.input or (),
            settings=dict(options.set or ()),
            dtype=options.dtype and getattr(torch, options.dtype),
        )
        torch.manual_seed(0)
        workload = by_name.load(options.model, spec)
        if options.images and not workload.images:
            raise ValueError(
                "--images is for a transformers model that reads both text and images, without "
                "--input. For a model of images alone, --batch counts them."
            )
        workload.model.train(self.trains)
        if not self.trains:
            workload.loss_fn = None
        if options.inference:
            workload.model.requires_grad_(False)
        return workload

    def _count_replicas(self) -> int:
        """The data-parallel size. Refuses sizes and flags that do not suit the devices."""
        keywords, devices = self._keywords, len(self.cluster)
        data, tensor, pipeline = (keywords.get(name) for name in _SIZES)
        shape = _, data, tensor = mesh_shape(devices, pipeline, data, tensor)
        if pipeline:
            keywords["data_parallel"] = data
        if math.prod(shape) != devices:
            given = " x ".join(f"{name}={keywords[name]}" for name in _SIZES if name in keywords)
            raise ValueError(
                f"{given} does not divide up {devices} devices. Change one or the other."
            )
        if keywords.get("fsdp") and data == 1:
            raise ValueError("--fsdp needs data_parallel above 1, or --recommend.")
        if keywords.get("sequence_parallel") and tensor == 1:
            raise ValueError("--sequence-parallel needs tensor_parallel above 1, or --recommend.")
        return data

    def _example(self) -> dict[str, Any]:
        workload = self.workload
        return {
            "model": workload.model,
            "example_args": workload.args,
            "example_kwargs": workload.kwargs,
            "loss_fn": workload.loss_fn,
        }
