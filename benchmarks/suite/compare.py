"""One row of the comparison: a model, a precision and a mode, with every side taking turns."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from benchmarks.suite import memory, models, sides
from benchmarks.suite.sides import Setting
from benchmarks.suite.team import Side, SideFailed, Team, race
from benchmarks.suite.workload import Workload, shared_weights

SIDES = (
    "even",
    "tuned",
    "1F1B",
    "DeepSpeed",
    "torchgpipe",
    "one core",
    "two cores",
    "fxpipe",
    "portable",
    "one process",
    "limited",
)
_MAIN = ("even", "tuned", "fxpipe", "portable", "one process")
_LEAST_ROUNDS = 2  # all that the other sides get


def prepare(model: str, dtype: str, mode: str, tiny: bool, enlarge: int = 1) -> Workload:
    work = models.load(model, getattr(torch, dtype), tiny, enlarge)
    work.model.train(mode != "forward").requires_grad_(mode != "forward")
    memory.release()
    return work


def entries(
    work: Workload, mode: str, settings: Mapping[str, Setting], limit: int | None = None
) -> dict[str, Side]:
    """The sides that can run this row. `limit` is the bytes per rank that "limited" may use."""
    training, compile, tuned = mode != "forward", mode == "compiled", settings["tuned"]
    options: dict[str, Any] = {"compile": True} if compile else {}
    if work.mixes_rows and training:
        options["microbatches"] = tuned.microbatches
    found = {name: sides.peer(work, setting, compile=compile) for name, setting in settings.items()}
    found |= {
        "one core": sides.unsplit(work, 1),
        "two cores": sides.unsplit(work, sides.RANKS),
        "fxpipe": sides.fxpipe(work, **options),
        "portable": sides.fxpipe(work, portable=True, **options),
        "one process": sides.fxpipe(work, ranks=1, **options),
        "limited": sides.fxpipe(work, memory_limit=limit, optimizer_slots=0, **options),
    }
    if not training:
        del found["1F1B"], found["limited"]
    halves = settings["halves"]
    del found["halves"]
    full_precision = next(work.model.parameters()).dtype == torch.float32
    if importlib.util.find_spec("deepspeed") and training and full_precision:
        found["DeepSpeed"] = sides.deepspeed(work, halves)
    if importlib.util.find_spec("torchgpipe") and not shared_weights(
        work.stages(halves.cuts), range(sides.RANKS)
    ):
        found["torchgpipe"] = sides.torchgpipe(work, halves)
    return {name: found[name] for name in (_MAIN if compile else SIDES) if name in found}


def measure(
    work: Workload, mode: str, tuning: Mapping[str, Any], names: Collection[str], rounds: int
) -> dict[str, Any]:
    settings = {name: Setting(**setting) for name, setting in tuning["settings"].items()}
    teams: dict[str, Team] = {}
    failed: dict[str, Any] = {}
    # A side that is the same as an earlier one shares its turns.
    twins = {name: "even" for name in ("tuned", "1F1B") if settings[name] == settings["even"]}
    with ExitStack() as stack:
        for name in entries(work, mode, settings):
            lean = teams.get(twins.get("1F1B", "1F1B"))
            if name not in names or twins.get(name) in teams or (name == "limited" and not lean):
                continue
            limit = lean.allocated + work.weight_bytes if lean else None
            try:
                teams[name] = stack.enter_context(Team(entries(work, mode, settings, limit)[name]))
            except SideFailed as error:
                print(f"{name} failed: {error}", file=sys.stderr)
                failed[name] = {"error": str(error).strip().splitlines()[-1]}
        everyones = min(rounds, _LEAST_ROUNDS)
        race(teams, everyones)
        race({name: teams[name] for name in _MAIN if name in teams}, rounds - everyones)
    teams |= {name: teams[twin] for name, twin in twins.items() if twin in teams}
    results = {
        name: {
            "seconds": team.seconds,
            "peak": team.allocated + work.weight_bytes,
            "resident": team.resident + work.weight_bytes,
            "setting": team.setting,
            "start_up": team.start_up,
        }
        for name, team in teams.items()
    }
    return {"shape": work.shape, "sides": results | failed}
