"""Compares random programs with the unsplit model: loss, gradients, buffers and Python state.

A seed fixes the program and how it is split. The exit status is 1 if any program differs. With
--plant it is 1 if a fault goes unnoticed.
"""

from __future__ import annotations

import argparse
import gc
import sys
from collections import Counter

import torch

from benchmarks.fuzz.check import Outcome, check
from benchmarks.fuzz.faults import FAULTS
from benchmarks.fuzz.patches import OVERLAP
from benchmarks.fuzz.programs import REWRITES, generate
from fxpipe.passes.manager import PASS_NAMES
from tests.ranks import on_ranks


def main() -> int:
    options = _options()
    torch.set_num_threads(1)
    gc.freeze()  # or every full collection would walk through all of torch
    if options.plant is None:
        return int(not _is_clean(options))
    caught = [_catches(fault, options) for fault in options.plant or FAULTS]
    return int(not all(caught))


def _is_clean(options: argparse.Namespace) -> bool:
    seeds, fired, seconds, failed = _seeds(options), Counter[str](), 0.0, []
    for seed in seeds:
        outcome = _check(seed, options)
        fired.update(outcome.fired)
        seconds += outcome.seconds
        if outcome.difference:
            failed.append(seed)
            print(f"Seed {seed}: {outcome.difference}", flush=True)
        if options.verbose:
            program = generate(seed, lazy=options.lazy)
            print(program.model, program.split, f"{program.whole_output=}", sep="\n")
    across = sum(_is_across_processes(seed, options) for seed in seeds)
    print(f"Seeds {seeds[0]} to {seeds[-1]}, of which {across} across two processes")
    print(f"{len(failed)} differ{f': {failed}' if failed else ''}")
    print(f"{seconds / len(seeds):.3f} s of processor time for each")
    for name in [*REWRITES, OVERLAP]:
        print(f"{fired[name]:7} with {name}")
    return not failed


def _catches(fault: str, options: argparse.Namespace) -> bool:
    """Whether a program differs with the fault, and not without it."""
    for seed in _seeds(options):
        difference = _check(seed, options, fault).difference
        if difference and not _check(seed, options).difference:
            print(f"{fault}: caught by seed {seed}, {difference.splitlines()[-1]}", flush=True)
            return True
    print(f"{fault}: NOT caught")
    return False


def _check(seed: int, options: argparse.Namespace, fault: str | None = None) -> Outcome:
    arguments = seed, options.device, fault, options.without, options.cold, options.lazy
    if not _is_across_processes(seed, options):
        return check(*arguments)
    try:
        first, second = on_ranks(2, check, *arguments)
    except (AssertionError, EOFError) as error:  # a rank hangs, or has died
        return Outcome(repr(error), set(), 0)
    difference = first.difference or second.difference
    return Outcome(difference, first.fired | second.fired, first.seconds + second.seconds)


def _seeds(options: argparse.Namespace) -> range:
    return range(options.start, options.start + options.count)


def _is_across_processes(seed: int, options: argparse.Namespace) -> bool:
    return options.processes > 0 and seed % options.processes == 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.fuzz", description=__doc__)
    add = parser.add_argument
    names = ", ".join(PASS_NAMES)
    add("--start", type=int, default=0, help="the first seed")
    add("--count", type=int, default=1000, help="how many seeds")
    add("--processes", type=int, default=12, metavar="N", help="every Nth seed uses two; 0: none")
    add("--device", default="cpu")
    add("--without", choices=PASS_NAMES, nargs="+", default=(), metavar="PASS", help=names)
    add("--plant", nargs="*", choices=FAULTS, metavar="PASS", help="a fault in these, or in all")
    add("--cold", action="store_true", help="trace each program with nothing known from others")
    add("--lazy", action="store_true", help="run lazily, with blocks that depend on values")
    add("--verbose", action="store_true", help="print each program")
    options = parser.parse_args()
    if options.count < 1:
        parser.error(f"--count {options.count}: give 1 or more")
    return options


if __name__ == "__main__":
    sys.exit(main())
