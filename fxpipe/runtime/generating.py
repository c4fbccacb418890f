"""`pipe.generate`: places the weights if need be, and runs the model's own method on them."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from fxpipe.generation.arguments import convert, convert_output, convert_values
from fxpipe.generation.cores import Cores
from fxpipe.generation.courier import Courier
from fxpipe.generation.devices import across_devices
from fxpipe.generation.parts import find_parts, readers
from fxpipe.generation.processes import across_processes
from fxpipe.randomness import StepSeed
from fxpipe.runtime.distributed.processes import Processes
from fxpipe.runtime.engine import Engine
from fxpipe.tracer import Inputs
from fxpipe.tracer.structure import PLAIN
from fxpipe.transfers import Readback, device_guard


def generate(engine: Engine, /, *args: Any, **kwargs: Any) -> Any:
    model: Any = engine.planning.model
    crew, seed = engine.crew, StepSeed()
    if not engine.is_placed and getattr(model, "main_input_name", None) != "input_ids":
        engine.store.fill()
        return model.generate(*args, **kwargs)  # it is still whole, and we have no batch for it
    # Streamers and the like may differ between processes; prompts and settings may not.
    settings = {
        k: v for k, v in kwargs.items() if isinstance(v, (Tensor, *PLAIN)) and v is not None
    }
    inputs = Inputs.of(model.generate, args, settings)
    with engine.lock, crew.calling("generates", inputs, seed, Readback()):
        crew.agree(None)
        if not engine.is_placed:
            with torch.inference_mode(False):
                example, for_loss = _example(engine, inputs)
                engine.prepare(example, seed, for_loss)
        device = crew.devices[0]
        args = convert(lambda tensor: tensor.to(device), args)
        kwargs = convert_values(lambda tensor: tensor.to(device), kwargs)
        with device_guard(device):
            result = _run(engine, args, kwargs)
    home = inputs.tensors[0].device if inputs.tensors else device
    return convert_output(lambda tensor: tensor.to(home), result)


def _run(engine: Engine, args: Any, kwargs: dict[str, Any]) -> Any:
    model: Any = engine.planning.model
    crew = engine.crew
    if not isinstance(crew, Processes) and len(set(crew.devices)) == 1:
        return model.generate(*args, **kwargs)
    parts = find_parts(model, crew.residence.owners)
    with torch.compiler.set_stance("force_eager"):  # a static cache would have it compiled
        if not isinstance(crew, Processes):
            with across_devices(parts, crew.devices):
                return model.generate(*args, **kwargs)
        courier = _courier(crew)
        with crew.residence.lending(readers(model, parts, courier.ranks)):
            return across_processes(model, parts, courier, args, kwargs)


def _courier(crew: Processes) -> Courier:
    hosts = crew.cluster.hosts
    cores = Cores(hosts.count(hosts[crew.rank]) if crew.device.type == "cpu" else 1)
    return Courier(crew.world, crew.port, crew.peers, crew.device, cores)


def _example(engine: Engine, prompt: Inputs) -> tuple[Inputs, bool]:
    """A batch to place the weights by, and whether it gives a loss."""
    planning, forward = engine.planning, engine.planning.model.forward
    shape = next((t.shape[:2] for t in prompt.tensors if t.dim() > 1), (1, 1))
    ids = torch.ones([max(size, 2) for size in shape], dtype=torch.long)
    names = {"input_ids", "labels"} & inspect.signature(forward).parameters.keys()
    example = dict.fromkeys(sorted(names), ids)
    return planning.inputs((), example, None), "labels" in names and not planning.needs_target
