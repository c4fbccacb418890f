"""`pipe.generate`: places the weights if need be, and runs the model's own method on them."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch.devices import device_guard
from fxpipe._torch.rng import StepSeed
from fxpipe.generation.block_arguments import map_output, map_tensors, map_values
from fxpipe.generation.multi_device import across_devices
from fxpipe.generation.multi_process import across_processes
from fxpipe.generation.placed_blocks import parameter_readers, place_blocks
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.pytree import PLAIN
from fxpipe.runtime.engine import Engine
from fxpipe.runtime.runners.processes import ProcessRunner


def generate(engine: Engine, /, *args: Any, **kwargs: Any) -> Any:
    model: Any = engine.program_cache.model
    runner, seed = engine.runner, StepSeed()
    if not runner.placement.is_placed and getattr(model, "main_input_name", None) != "input_ids":
        engine.store.fill()
        return model.generate(*args, **kwargs)  # it is still whole, and we have no batch for it
    # Streamers and the like may differ between processes; prompts and settings may not.
    settings = {
        k: v for k, v in kwargs.items() if isinstance(v, (Tensor, *PLAIN)) and v is not None
    }
    inputs = Inputs.of(model.generate, args, settings)
    with engine.running("generates", inputs, seed):
        if not runner.placement.is_placed:
            with torch.inference_mode(False):
                example, for_loss = _example(engine, inputs)
                engine.ensure_placed(example, seed, for_loss)
        device = runner.devices[0]
        args = map_tensors(lambda tensor: tensor.to(device), args)
        kwargs = map_values(lambda tensor: tensor.to(device), kwargs)
        with device_guard(device):
            result = _run(engine, args, kwargs)
    home = inputs.tensors[0].device if inputs.tensors else device
    return map_output(lambda tensor: tensor.to(home), result)


def _run(engine: Engine, args: Any, kwargs: dict[str, Any]) -> Any:
    model: Any = engine.program_cache.model
    runner = engine.runner
    if not isinstance(runner, ProcessRunner) and len(set(runner.devices)) == 1:
        return model.generate(*args, **kwargs)
    blocks = place_blocks(model, runner.placement.owners)
    with torch.compiler.set_stance("force_eager"):  # a static cache would have it compiled
        if not isinstance(runner, ProcessRunner):
            with across_devices(blocks, runner.devices):
                return model.generate(*args, **kwargs)
        group = runner.groups.pipeline
        with runner.placement.gathered_on(parameter_readers(model, blocks, group.size)):
            return across_processes(model, blocks, group, args, kwargs)


def _example(engine: Engine, prompt: Inputs) -> tuple[Inputs, bool]:
    """A batch to place the weights by, and whether it gives a loss."""
    program_cache, forward = engine.program_cache, engine.program_cache.model.forward
    shape = next((t.shape[:2] for t in prompt.tensors if t.dim() > 1), (1, 1))
    ids = torch.ones([max(size, 2) for size in shape], dtype=torch.long)
    names = {"input_ids", "labels"} & inspect.signature(forward).parameters.keys()
    example = dict.fromkeys(sorted(names), ids)
    return program_cache.inputs(
        (), example, None
    ), "labels" in names and not program_cache.needs_target
