"""`pipe.export`: traces the latest call's inputs again, and writes the stages as a package."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import torch

from fxpipe._torch.rng import StepSeed
from fxpipe.codegen.export.files import export
from fxpipe.codegen.export.package import PackageSource
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.trace import Untraced
from fxpipe.runtime.engine import Engine
from fxpipe.runtime.program_cache import ProgramCache


def export_stages(engine: Engine, inputs: Inputs, folder: Path) -> Path:
    """Exports the model in its current mode. The job's first process gathers the weights for it."""
    runner = engine.runner
    gathered = runner.placement.whole(torch.device("cpu"), to_all=False)
    with engine.lock, runner.operation("exports"), gathered:
        cache = engine.program_cache
        if runner.spans_processes:  # A cached trace would keep the gathered weights alive.
            cache = cache.without_traces()
        write = partial(_write, cache, inputs.without_target(), folder)
        engine.run_on_first_process("exports", write)
    return folder


def _write(cache: ProgramCache, inputs: Inputs, folder: Path) -> Path:
    with torch.inference_mode(False), torch.enable_grad():
        trace, point = cache.traces.get(inputs, None, StepSeed(), for_export=True)
        if isinstance(trace, Untraced):
            plan = cache.planner.plan_untraced(trace, inputs)
            return export(folder, PackageSource(cache.model, inputs, None, (), plan))
        cached = cache.program_for(trace, for_loss=False)
        plan = cache.describe(cached, point)
        cuts = cache.planner.cuts(plan, cached.costs.names)
        any_batch = cache.traces.holds_for_one_row(trace, inputs)
        any_mode = cache.traces.holds_in_other_mode(trace, inputs)
        source = PackageSource(cache.model, inputs, cached.program, cuts, plan, any_batch, any_mode)
        return export(folder, source)
