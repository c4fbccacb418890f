"""The two entry points."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fxpipe.comm.world import launched
from fxpipe.layer_list import LayerList, stage_layers
from fxpipe.options import Options
from fxpipe.partition.hardware import Cluster, resolve_cluster
from fxpipe.partition.plan import Plan
from fxpipe.randomness import StepSeed
from fxpipe.runtime.crew import Crew
from fxpipe.runtime.engine import Engine
from fxpipe.runtime.mesh import DATA, grid_of_mesh, grid_of_sizes
from fxpipe.runtime.pipeline import Pipeline
from fxpipe.runtime.planning import Planning
from fxpipe.runtime.processes import Processes
from fxpipe.storage.ranks import Ranks
from fxpipe.storage.store import Store
from fxpipe.tracer import Inputs


def auto_pipeline(
    model: nn.Module | Sequence[Any],
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Pipeline:
    """Makes `model` pipeline-parallel. It plans at once from examples, or else at its first batch.

    `fxpipe.Options` lists the options.
    """
    chosen = Options.of(options)
    model = _as_module(model)
    if chosen.fsdp and example_args is None and example_kwargs is None:
        raise ValueError(
            "fsdp=True replaces the parameters, which must happen before an optimizer is built. "
            "Pass example_args or example_kwargs, so that the pipeline plans at once."
        )
    crew, cluster = _hire(model, chosen)
    if crew.mesh.size(DATA) > 1:  # a mesh, or what the other sizes leave, may have said so
        chosen = replace(chosen, mesh=None, data_parallel=crew.mesh.size(DATA))
    store = Store(model, chosen.weights, Ranks(crew.world if isinstance(crew, Processes) else None))
    engine = Engine(_planning(model, cluster, chosen), crew, store)
    if example_args is not None or example_kwargs is not None:
        inputs, for_loss = _example(engine.planning, example_args, example_kwargs)
        with crew.operation("plans from an example"):
            engine.prepare(inputs, StepSeed(), for_loss)
    elif not crew.spans_processes and all(device.type == "cpu" for device in crew.devices):
        store.fill()  # No placement would put the weights anywhere else.
    return Pipeline(engine)


def make_plan(
    model: nn.Module | Sequence[Any],
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Plan:
    """The plan that `auto_pipeline` would make. It needs neither the weights nor the hardware."""
    chosen = Options.of(options)
    model = _as_module(model)
    if example_args is None and example_kwargs is None:
        raise ValueError(
            "make_plan needs a batch to plan for: pass example_args or example_kwargs."
        )
    planning = _planning(model, _cluster(chosen), chosen)
    inputs, for_loss = _example(planning, example_args, example_kwargs)
    return planning.place(inputs, StepSeed(), for_loss)


def _as_module(model: Any) -> nn.Module:
    if isinstance(model, (list, tuple)) or type(model) is nn.ModuleList:
        return LayerList(model)
    if not isinstance(model, nn.Module) or isinstance(model, Pipeline):
        raise TypeError(f"model is a {type(model).__name__}. Pass the unsplit torch.nn.Module.")
    return model


def _hire(model: nn.Module, options: Options) -> tuple[Crew, Cluster]:
    """A process for each rank under a launcher, and otherwise a thread."""
    processes = launched()
    if processes > 1 and options.backend != "in-process":
        backend, grid = options.backend or "torch.distributed", _grid(processes, options)
        crew = Processes(model, options.loss_fn, options.devices, grid, options.timeout, backend)
        return crew, crew.cluster
    grid_of_sizes(1, None, options.data_parallel, options.tensor_parallel)
    cluster = _cluster(options)
    if not cluster.present:
        raise ValueError(
            f"devices={options.devices!r} describes hardware, and cannot run a model. Pass it to "
            "make_plan, or name devices of this machine."
        )
    devices = [torch.device(device.name) for device in cluster.devices]
    backend = options.backend or "in-process"
    return Crew(model, devices, options.timeout, backend, options.copy_at_cuts), cluster


def _grid(processes: int, options: Options) -> np.ndarray:
    if options.mesh is not None:
        return grid_of_mesh(processes, options.mesh)
    return grid_of_sizes(processes, *options.sizes)


def _cluster(options: Options) -> Cluster:
    plan = options.pins.plan
    count = options.pipeline_parallel or (len(plan.peak_bytes) if plan else None)
    cluster = resolve_cluster(count if options.devices is None else options.devices)
    return options.parallelism.pipeline(cluster) if options.parallelism else cluster


def _planning(model: nn.Module, cluster: Cluster, options: Options) -> Planning:
    pins = options.pins
    if options.partition is not None:
        pins = replace(pins, layers=stage_layers(model, options.partition, len(cluster)))
    return Planning(
        model,
        cluster,
        pins,
        options.loss_fn,
        dict(options.batch_axes or {}),
        options.parallelism,
    )


def _example(
    planning: Planning, args: Any, kwargs: Mapping[str, Any] | None
) -> tuple[Inputs, bool]:
    """The example as a call, and whether it is enough to compute the loss from."""
    args = () if args is None else tuple(args) if isinstance(args, (tuple, list)) else (args,)
    kwargs = dict(kwargs or {})
    target = kwargs.pop("target", None)
    return planning.inputs(args, kwargs, target), target is not None or not planning.needs_target
