"""Times fxpipe against other pipeline libraries, and prints the tables of docs/benchmarks.md.

Rows that the results file already has are not measured again. It needs Linux.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.suite import compare, emulated, models, overhead, report, tuning
from benchmarks.suite.results import Results

PARTS = ("training", "emulated", "overhead", "forward", "compiled")
Row = tuple[tuple[str, ...], Callable[[], dict[str, Any]]]


def main() -> None:
    options = _parser().parse_args()
    torch.set_num_threads(1)  # the sides are forked from this process
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    transformers.logging.set_verbosity_error()
    results = Results(options.results)
    for key, measure in _rows(options, results):
        began = time.perf_counter()
        results.obtain(key, measure, options.again)
        print(f"{', '.join(key)}: {time.perf_counter() - began:.0f} s", flush=True)
    print(report.text(results))
    if options.publish:
        report.publish(results, options.publish)


def _rows(options: argparse.Namespace, results: Results) -> Iterator[Row]:
    for part in options.parts:
        if part == "overhead":
            for name in overhead.SCHEDULES:
                yield (part, name), partial(overhead.measure, name, options.rounds)
        elif part == "emulated":
            for name in filter(options.models.__contains__, emulated.MODELS):
                yield (part, name), partial(emulated.measure, name, options.rounds)
        else:
            names = filter(options.models.__contains__, models.MODELS)
            for dtype, name in product(options.dtypes, names):
                if part != "compiled" or dtype == "float32":
                    yield _comparison(options, results, (part, dtype, name))


def _comparison(options: argparse.Namespace, results: Results, key: tuple[str, str, str]) -> Row:
    mode, dtype, name = key
    work = cache(partial(compare.prepare, name, dtype, mode, options.tiny, options.enlarge))

    def tune() -> dict[str, Any]:
        layers = ("layers", mode.replace("compiled", "training"), dtype, name)
        profile = results.obtain(layers, lambda: tuning.profile(work()))
        return tuning.tune(work(), profile, options.trials, compile=mode == "compiled")

    def measure() -> dict[str, Any]:
        settings = results.obtain(("tuning", *key), tune)
        return compare.measure(work(), mode, settings, options.sides, options.rounds)

    return (("tuning", *key), tune) if options.only_tune else (key, measure)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.suite", description=__doc__)
    add = parser.add_argument
    for name, choices in {
        "parts": PARTS,
        "models": (*models.MODELS, *emulated.MODELS),
        "dtypes": ("float32", "bfloat16"),
        "sides": compare.SIDES,
    }.items():
        add(f"--{name}", nargs="*", choices=choices, default=choices, help="all by default")
    add("--rounds", type=int, default=5, help="timed steps of each side")
    add("--trials", type=int, default=6, help="the most settings that the peer's search times")
    add("--results", type=Path, default=Path("build/benchmarks.jsonl"))
    add("--again", action="store_true", help="measure anew, keeping the peer's settings")
    add("--only-tune", action="store_true", help="stop at the peer's settings")
    add("--enlarge", type=int, default=1, help="times the rows; use another results file")
    add("--tiny", action="store_true", help="narrow models, to try the suite out")
    add("--publish", type=Path, metavar="PAGE", help="write the tables and the chart into a page")
    return parser


if __name__ == "__main__":
    main()
