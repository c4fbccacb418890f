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
from fxpipe.runtime.program_cache import ProgramCache
from fxpipe.runtime.runners.processes import ProcessRunner
from fxpipe.runtime.runners.runner import Runner


def generate(engine: Engine, /, *args: Any, **kwargs: Any) -> Any:
    """The model's `generate`. The results come back on the device of the prompt."""
    model: Any = engine.program_cache.model
    runner = engine.runner
    seed = StepSeed()
    if not runner.placement.is_placed and getattr(model, "main_input_name", None) != "input_ids":
        # No example can be made up for such a model, so its weights stay unplaced.
        engine.store.fill()
        return model.generate(*args, **kwargs)
    # Streamers and the like may differ between processes; prompts and settings may not.
    settings = {
        k: v for k, v in kwargs.items() if isinstance(v, (Tensor, *PLAIN)) and v is not None
    }
    inputs = Inputs.of(model.generate, args, settings)
    with engine.running("generates", inputs, seed):
        if not runner.placement.is_placed:
            with torch.inference_mode(False):
                example, for_loss = _example(engine.program_cache, inputs)
                engine.ensure_placed(example, seed, for_loss)
        device = runner.devices[0]
        args = map_tensors(lambda tensor: tensor.to(device), args)
        kwargs = map_values(lambda tensor: tensor.to(device), kwargs)
        with device_guard(device):
            result = _run(model, runner, args, kwargs)
    prompt_device = inputs.tensors[0].device if inputs.tensors else device
    return map_output(lambda tensor: tensor.to(prompt_device), result)


def _run(model: Any, runner: Runner, args: Any, kwargs: dict[str, Any]) -> Any:
    """Generates on placed weights."""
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


def _example(cache: ProgramCache, prompt: Inputs) -> tuple[Inputs, bool]:
    """A batch to place the weights by, and whether it gives a loss."""
    shape = next((t.shape[:2] for t in prompt.tensors if t.dim() > 1), (1, 1))
    ids = torch.ones([max(size, 2) for size in shape], dtype=torch.long)
    names = {"input_ids", "labels"} & inspect.signature(cache.model.forward).parameters.keys()
    example = dict.fromkeys(sorted(names), ids)
    has_loss = "labels" in names and not cache.needs_target
    return cache.inputs((), example, None), has_loss
