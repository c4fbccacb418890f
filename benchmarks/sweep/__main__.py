"""Compares training steps on three CPU ranks with the unsplit model's, for many architectures.

Progress goes to standard error and a Markdown summary to standard output. The exit status is 1 if
any case is wrong. Nothing is downloaded.
"""

from __future__ import annotations

import argparse
import math
import os
import sys
import time
from itertools import takewhile
from pathlib import Path

from benchmarks.sweep import results
from benchmarks.sweep.groups import GROUPS, is_held_out, select
from benchmarks.sweep.summary import summarise


def main() -> int:
    options = _options()
    deadline = time.monotonic() + options.seconds
    # Libraries read these as they load. A process that has started threads is unsafe to fork.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    from benchmarks.sweep.runner import run

    cases = {
        name: build
        for name, build in select(options.names).items()
        if options.part in ("all", "held-out" if is_held_out(name) else "seen")
    }
    if not cases:
        sys.exit(f"No case in --part {options.part} matches {options.names}. See --help.")
    known = results.load(options.results)
    new = [name for name in cases if name not in known]
    again = [name for name in known if name in cases and known[name].verdict in options.rerun]
    due = takewhile(lambda _: time.monotonic() < deadline, ((n, cases[n]) for n in new + again))
    for result in run(due, options.jobs, options.limit, options.verbose):
        known[result.name] = result
        if options.results:
            results.append(options.results, result)
        print(f"{result.verdict:8} {result.name} {result.reason}", file=sys.stderr, flush=True)

    found = [known[name] for name in cases if name in known]
    print(summarise(found))
    if len(found) < len(cases):
        print(f"\n{len(cases) - len(found)} cases have not run yet.")
    return any(result.verdict == "wrong" for result in found)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        default=["*"],
        help=f"groups ({', '.join(GROUPS)}), or patterns such as 'timm/res*' or '*/bert'",
    )
    add(
        "--part",
        choices=("seen", "held-out", "all"),
        default="seen",
        help="some groups hold out a fifth of their cases (default: %(default)s)",
    )
    add("--jobs", type=int, default=1, help="cases to run at once, each on one thread")
    add("--results", type=Path, help="a JSON-lines file to add to; cases in it are not run again")
    add(
        "--rerun",
        nargs="?",
        type=lambda text: text.split(","),
        default=[],
        const=[verdict for verdict in results.VERDICTS if verdict != "right"],
        metavar="VERDICTS",
        help="run the cases with these verdicts again, oldest first (default: all but right)",
    )
    add("--seconds", type=float, default=math.inf, help="start no case after this long")
    add("--limit", type=int, default=90, help="seconds for each case (default: %(default)s)")
    add("--verbose", action="store_true", help="show warnings and tracebacks")
    return parser.parse_args()


if __name__ == "__main__":
    sys.exit(main())
