"""Times what a user waits for besides the steps themselves, with distilgpt2 on two CPU ranks."""

import os
import tempfile
import time
from contextlib import contextmanager

import torch
from tabulate import tabulate

from benchmarks.gpt2 import make_batch, make_model

rows = []


@contextmanager
def timing(what, repeats=1):
    start = time.perf_counter()
    yield range(repeats)
    rows.append((what, (time.perf_counter() - start) / repeats))


def main(folder):
    os.environ["FXPIPE_CACHE"] = folder
    model, batch, other = make_model(), make_batch(8, 128), make_batch(6, 40)
    with timing("Import, after transformers"):
        from fxpipe import auto_pipeline, make_plan
    with timing("Trace, measure costs and plan"):
        make_plan(model, example_kwargs=batch)
    with timing("Trace and plan, with the costs on disk"):
        pipe = auto_pipeline(model, example_kwargs=batch)
    for what in ("The first train_step", "The second"):
        with timing(what):
            pipe.train_step(**batch)
    for what in ("train_step at a new size, 6 x 40", "The same size again"):
        with timing(what):
            pipe.train_step(**other)
    with torch.no_grad():
        pipe.eval()(**batch)
        for what, module in (
            ("Forward only, 8 x 128", pipe),
            ("The same, unsplit on two cores", model),
        ):
            with timing(what, 3) as repeats:
                for _ in repeats:
                    module(**batch)
    with timing("Export"):
        pipe.export(os.path.join(folder, "stages"))
    print(tabulate(rows, ("CPU", "seconds"), "github", floatfmt=".3f"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
