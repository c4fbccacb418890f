"""Runs a program through a pipeline, and finds the first difference from the unsplit model."""

from __future__ import annotations

import copy
import time
import traceback
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.fuzz.fakes import sharing_fakes
from benchmarks.fuzz.faults import FAULTS
from benchmarks.fuzz.patches import random_plans, watching
from benchmarks.fuzz.programs import Program, generate
from benchmarks.fuzz.results import Results, differences
from fxpipe import auto_pipeline
from fxpipe.comm.world import process_count
from fxpipe.passes.manager import disabled, observing
from fxpipe.runtime.lazy.switch import ALWAYS, NEVER, lazy_execution
from tests.compare import devices_like


class Outcome(NamedTuple):
    difference: str | None
    fired: set[str]
    seconds: float  # of processor time


def check(
    seed: int,
    device: str = "cpu",
    fault: str | None = None,
    without: Sequence[str] = (),
    cold: bool = False,
    lazy: bool = False,
) -> Outcome:
    """In threads, or as one rank of a job. `cold`: tracing learns nothing from earlier programs."""
    began, program = time.process_time(), generate(seed, device, lazy)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "fxpipe")
        stack.enter_context(disabled(*program.split.disabled, *without))
        stack.enter_context(lazy_execution(ALWAYS if lazy else NEVER))
        stack.enter_context(observing(lambda name, trace: trace.lint()))
        stack.enter_context(random_plans(program))
        fired = stack.enter_context(watching())
        if not cold:
            stack.enter_context(sharing_fakes())
        if fault:
            stack.enter_context(FAULTS[fault]())
        try:
            difference = next(differences(_run(program, device), program.expected), None)
        except Exception:
            difference = traceback.format_exc()
    return Outcome(difference, fired, time.process_time() - began)


def _run(program: Program, device: str) -> list[Results]:
    model, split = copy.deepcopy(program.model), program.split
    pipe = auto_pipeline(
        model,
        devices=[device] * process_count()
        if process_count()
        else devices_like(device, split.ranks),
        schedule=split.schedule,
        recompute=split.recompute,
        copy_at_cuts=split.copy_at_cuts,
        timeout=60,
    )
    return program.run(model, pipe)
