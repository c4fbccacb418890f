"""The entry points: `auto_pipeline`, `make_plan` and `recommend`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fxpipe._torch.rng import StepSeed
from fxpipe.comm.mesh import DATA, TENSOR, grid_of_mesh, grid_of_sizes
from fxpipe.comm.world import process_count
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.sizes import SizePoint
from fxpipe.ir.trace import Trace, Untraced
from fxpipe.layer_list import LayerList
from fxpipe.layer_partition import stage_layers
from fxpipe.options import Options
from fxpipe.partition.hardware.devices import Cluster
from fxpipe.partition.hardware.free_memory import with_free_memory
from fxpipe.partition.hardware.resolve import resolve_cluster
from fxpipe.partition.parallelism import Parallelism, divide
from fxpipe.partition.plan import Plan
from fxpipe.partition.recommend import rank_layouts
from fxpipe.passes.tensor_parallel.collectives import TensorGroup
from fxpipe.runtime.engine import Engine
from fxpipe.runtime.params.tensor_parallel import TensorParallelRanks
from fxpipe.runtime.pipeline import Pipeline
from fxpipe.runtime.program_cache import ProgramCache
from fxpipe.runtime.runners.processes import ProcessRunner
from fxpipe.runtime.runners.runner import Runner
from fxpipe.runtime.runners.threads import ThreadRunner
from fxpipe.storage.weight_store import WeightStore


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
    runner: Runner
    if process_count() > 1 and chosen.backend != "in-process":
        runner, program_cache = _for_processes(model, chosen)
    else:
        runner, program_cache = _for_threads(model, chosen)
    store = WeightStore(model, chosen.weights, runner.world)
    engine = Engine(program_cache, runner, store, chosen.compile)
    if example_args is not None or example_kwargs is not None:
        inputs, for_loss = example_call(program_cache, example_args, example_kwargs)
        with runner.operation("plans from an example"):
            engine.ensure_placed(inputs, StepSeed(), for_loss)
    elif chosen.fsdp or program_cache.planner.parallelism.replaces_parameters:
        if not chosen.constraints.plan:
            raise ValueError(
                f"{'fsdp=True' if chosen.fsdp else 'tensor_parallel'} replaces the parameters, "
                "which must happen before an optimizer is built. Pass example_args, "
                "example_kwargs or plan, so that the pipeline plans at once."
            )
        with runner.operation("places the weights"):
            engine.place(chosen.constraints.plan)
    elif not runner.spans_processes and all(device.type == "cpu" for device in runner.devices):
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
    cluster, parallelism = _one_pipeline_of(model, chosen)
    program_cache = _program_cache(model, cluster, chosen, parallelism)
    inputs, for_loss = example_call(program_cache, example_args, example_kwargs)
    return program_cache.place(inputs, StepSeed(), for_loss)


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
    cluster = _with_free_memory(resolve_cluster(chosen.devices), model)
    program_cache = _program_cache(model, cluster, chosen)
    inputs, for_loss = example_call(program_cache, example_args, example_kwargs)

    def trace(split: frozenset[str]) -> tuple[Trace | Untraced, SizePoint]:
        return program_cache.without_traces(split).trace(inputs, StepSeed(), for_loss)

    with torch.inference_mode(False), torch.enable_grad():
        return rank_layouts(
            model,
            cluster,
            chosen.constraints,
            trace,
            tp_plan=chosen.tp_plan,
            sizes=chosen.sizes,
            fsdp=options.get("fsdp"),
            sequence=options.get("sequence_parallel"),
            top=top,
        )


def as_module(model: Any) -> nn.Module:
    """The user's `model` argument as a module. A list of layers becomes a `LayerList`."""
    if isinstance(model, (list, tuple)) or type(model) is nn.ModuleList:
        return LayerList(model)
    if not isinstance(model, nn.Module) or isinstance(model, Pipeline):
        raise TypeError(f"model is a {type(model).__name__}. Pass the unsplit torch.nn.Module.")
    return model


def _for_processes(model: nn.Module, options: Options) -> tuple[ProcessRunner, ProgramCache]:
    """Sets up this process as one rank of a job that a launcher has started."""
    if options.mesh is not None:
        grid = grid_of_mesh(process_count(), options.mesh)
    else:
        grid = grid_of_sizes(process_count(), *options.sizes)
    backend = options.backend or "processes"
    runner = ProcessRunner(model, options.loss_fn, options.devices, grid, options.timeout, backend)
    sizes = Parallelism(runner.mesh.size(DATA), runner.mesh.size(TENSOR))
    tensor_group = TensorParallelRanks.of(runner.groups.tensor)
    return runner, _program_cache(
        model, runner.cluster, options, sizes, tensor_group, runner.device
    )


def _for_threads(model: nn.Module, options: Options) -> tuple[ThreadRunner, ProgramCache]:
    """Sets up one pipeline in this process, with a thread for each rank."""
    _, data, tensor = options.sizes
    grid_of_sizes(1, None, data, tensor)  # raises if they ask for more processes
    cluster = _with_free_memory(_requested_cluster(options), model)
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
    runner = ThreadRunner(model, devices, options.timeout, backend, options.copy_at_cuts)
    return runner, _program_cache(model, cluster, options, Parallelism())


def _requested_cluster(options: Options) -> Cluster:
    """`devices`, or else as many default devices as the pipeline size or the plan asks for."""
    plan = options.constraints.plan
    count = options.pipeline_parallel or (len(plan.peak_bytes) if plan else None)
    return resolve_cluster(count if options.devices is None else options.devices)


def _with_free_memory(cluster: Cluster, model: nn.Module) -> Cluster:
    """Measures each device's free memory, except in a job, where other processes own them."""
    return cluster if process_count() > 1 else with_free_memory(cluster, model)


def _one_pipeline_of(model: nn.Module, options: Options) -> tuple[Cluster, Parallelism]:
    """Divides all the devices into one pipeline's ranks, and the numbers of its copies."""
    pipeline, data, tensor = options.sizes
    if options.mesh is not None:
        pipeline, data, tensor = grid_of_mesh(options.mesh.size(), options.mesh).shape
    if options.devices is None and pipeline:
        cluster = resolve_cluster(pipeline)
    else:
        cluster = _requested_cluster(options)
    return divide(_with_free_memory(cluster, model), pipeline, data, tensor)


def _program_cache(
    model: nn.Module,
    cluster: Cluster,
    options: Options,
    sizes: Parallelism | None = None,
    tensor_group: TensorGroup | None = None,
    device: torch.device | None = None,
) -> ProgramCache:
    """Passes the options on. `cluster` is one pipeline's, and `sizes` counts its copies."""
    constraints = options.constraints
    if options.partition is not None:
        layers = stage_layers(model, options.partition, len(cluster))
        constraints = replace(constraints, layers=layers)
    if sizes is not None:
        sizes = replace(sizes, fsdp=options.fsdp, sequence=options.sequence_parallel)
    return ProgramCache(
        model,
        cluster,
        constraints,
        options.loss_fn,
        batch_axes=dict(options.batch_axes or {}),
        parallelism=sizes,
        tp_plan=options.tp_plan,
        tensor_group=tensor_group,
        device=device,
    )


def example_call(
    program_cache: ProgramCache, args: Any, kwargs: Mapping[str, Any] | None
) -> tuple[Inputs, bool]:
    """The example as a call, and whether it is enough to compute the loss from."""
    if args is None:
        args = ()
    elif not isinstance(args, (tuple, list)):
        args = (args,)
    kwargs = dict(kwargs or {})
    target = kwargs.pop("target", None)
    has_loss = target is not None or not program_cache.needs_target
    return program_cache.inputs(tuple(args), kwargs, target), has_loss
