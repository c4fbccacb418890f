"""The entry points."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fxpipe.comm.world import launched
from fxpipe.layer_list import LayerList
from fxpipe.options import Options
from fxpipe.partition.free_memory import with_free_memory
from fxpipe.partition.hardware import Cluster, resolve_cluster
from fxpipe.partition.layer_counts import stage_layers
from fxpipe.partition.layouts import Wishes, rank_layouts
from fxpipe.partition.parallelism import Parallelism, divide
from fxpipe.partition.plan import Plan
from fxpipe.partition.tensor.collectives import Team
from fxpipe.randomness import StepSeed
from fxpipe.runtime.crew import Crew
from fxpipe.runtime.distributed.processes import Processes
from fxpipe.runtime.distributed.tensor import Peers
from fxpipe.runtime.engine import Engine
from fxpipe.runtime.mesh import DATA, TENSOR, grid_of_mesh, grid_of_sizes
from fxpipe.runtime.pipeline import Pipeline
from fxpipe.runtime.planning import Planning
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
    model = as_module(model)
    crew, cluster = _hire(model, chosen)
    store = Store(model, chosen.weights, Ranks(crew.world if isinstance(crew, Processes) else None))
    planning = _planning(model, cluster, chosen, *_copies(crew), crew.devices[0])
    engine = Engine(planning, crew, store, chosen.compile)
    if example_args is not None or example_kwargs is not None:
        inputs, for_loss = example_call(engine.planning, example_args, example_kwargs)
        with crew.operation("plans from an example"):
            engine.prepare(inputs, StepSeed(), for_loss)
    elif chosen.fsdp or engine.planning.planner.parallelism.replaces_parameters:
        if not chosen.pins.plan:
            raise ValueError(
                f"{'fsdp=True' if chosen.fsdp else 'tensor_parallel'} replaces the parameters, "
                "which must happen before an optimizer is built. Pass example_args, "
                "example_kwargs or plan, so that the pipeline plans at once."
            )
        with crew.operation("places the weights"):
            engine.place(chosen.pins.plan)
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
    model = as_module(model)
    if example_args is None and example_kwargs is None:
        raise ValueError(
            "make_plan needs a batch to plan for: pass example_args or example_kwargs."
        )
    cluster, parallelism = _described(model, chosen)
    planning = _planning(model, cluster, chosen, parallelism)
    inputs, for_loss = example_call(planning, example_args, example_kwargs)
    return planning.place(inputs, StepSeed(), for_loss)


def recommend(
    model: nn.Module | Sequence[Any],
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    top: int = 5,
    **options: Any,
) -> list[Plan]:
    """Plans for the `top` fastest ways to divide `devices` into data x tensor x pipeline.

    The example is the whole batch of a step, which the replicas will share. The options are
    `make_plan`'s, and any size or flag that is given holds for every layout.
    """
    chosen = Options.of(options)
    model = as_module(model)
    if example_args is None and example_kwargs is None:
        raise ValueError("recommend needs a step's batch: pass example_args or example_kwargs.")
    for name in ("plan", "mesh", "split_at", "partition"):
        if options.get(name) is not None:
            raise ValueError(f"{name} fixes the layout, which is what recommend chooses. Omit it.")
    wishes = Wishes(*chosen.sizes, options.get("fsdp"), options.get("sequence_parallel"), top)
    cluster = _as_found(resolve_cluster(chosen.devices), model)
    planning = _planning(model, cluster, chosen)
    inputs, for_loss = example_call(planning, example_args, example_kwargs)

    def trace(split: frozenset[str]) -> Any:
        return planning.afresh(split).trace(inputs, StepSeed(), for_loss)

    with torch.inference_mode(False), torch.enable_grad():
        return rank_layouts(model, cluster, chosen.pins, trace, chosen.tp_plan, wishes)


def as_module(model: Any) -> nn.Module:
    if isinstance(model, (list, tuple)) or type(model) is nn.ModuleList:
        return LayerList(model)
    if not isinstance(model, nn.Module) or isinstance(model, Pipeline):
        raise TypeError(f"model is a {type(model).__name__}. Pass the unsplit torch.nn.Module.")
    return model


def _hire(model: nn.Module, options: Options) -> tuple[Crew, Cluster]:
    """A process for each rank under a launcher, and otherwise a thread."""
    processes = launched()
    if processes > 1 and options.backend != "in-process":
        backend, grid = options.backend or "processes", _grid(processes, options)
        crew = Processes(model, options.loss_fn, options.devices, grid, options.timeout, backend)
        return crew, crew.cluster
    grid_of_sizes(1, None, *options.sizes[1:])
    cluster = _as_found(_cluster(options), model)
    if not cluster.present:
        raise ValueError(
            f"devices={options.devices!r} describes hardware, and cannot run a model. Pass it to "
            "make_plan, or name devices of this machine."
        )
    if options.pipeline_parallel not in (None, len(cluster)):
        raise ValueError(
            f"pipeline_parallel={options.pipeline_parallel}, but devices={options.devices!r} names "
            f"{len(cluster)}, and one process runs one pipeline. Leave one of the two out."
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
    return resolve_cluster(count if options.devices is None else options.devices)


def _as_found(cluster: Cluster, model: nn.Module) -> Cluster:
    """With each device's free memory, except in a job, where other processes own the devices."""
    return cluster if launched() > 1 else with_free_memory(cluster, model)


def _described(model: nn.Module, options: Options) -> tuple[Cluster, Parallelism]:
    """The ranks of one pipeline and the numbers of its copies, out of all the devices."""
    pipeline, data, tensor = options.sizes
    if options.mesh is not None:
        pipeline, data, tensor = grid_of_mesh(options.mesh.size(), options.mesh).shape
    counted = options.devices is None and pipeline
    cluster = resolve_cluster(pipeline) if counted else _cluster(options)
    return divide(_as_found(cluster, model), pipeline, data, tensor)


def _copies(crew: Crew) -> tuple[Parallelism, Team | None]:
    if not isinstance(crew, Processes):
        return Parallelism(), None
    return Parallelism(crew.mesh.size(DATA), crew.mesh.size(TENSOR)), Peers.of(crew)


def _planning(
    model: nn.Module,
    cluster: Cluster,
    options: Options,
    sizes: Parallelism | None = None,
    team: Team | None = None,
    device: torch.device | None = None,
) -> Planning:
    pins = options.pins
    if options.partition is not None:
        pins = replace(pins, layers=stage_layers(model, options.partition, len(cluster)))
    parallelism = sizes and replace(sizes, fsdp=options.fsdp, sequence=options.sequence_parallel)
    loss_fn, axes = options.loss_fn, dict(options.batch_axes or {})
    return Planning(model, cluster, pins, loss_fn, axes, parallelism, options.tp_plan, team, device)


def example_call(
    planning: Planning, args: Any, kwargs: Mapping[str, Any] | None
) -> tuple[Inputs, bool]:
    """The example as a call, and whether it is enough to compute the loss from."""
    args = () if args is None else tuple(args) if isinstance(args, (tuple, list)) else (args,)
    kwargs = dict(kwargs or {})
    target = kwargs.pop("target", None)
    return planning.inputs(args, kwargs, target), target is not None or not planning.needs_target
