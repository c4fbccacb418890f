"""Times the check that a trace still holds, which runs the model's Python again at every call."""

import statistics
import time

import torch
from tabulate import tabulate

from benchmarks import scale
from benchmarks.suite import models
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.inputs import Inputs
from fxpipe.tracer.cache import TraceCache

REPEATS = 40


def milliseconds(model, batch, loss_fn=None):
    """The median, in this thread's processor time."""
    batch = dict(batch)
    target = batch.pop("target") if loss_fn else None
    traces, seconds = TraceCache(model, torch.device("cpu"), {}), []
    for _ in range(REPEATS):
        start = time.thread_time()
        traces.match(Inputs.of(model.forward, (), batch, target), loss_fn, StepSeed(), True)
        seconds.append(time.thread_time() - start)
    return 1000 * statistics.median(seconds)


def main():
    llama = scale.on_meta(scale.MODELS["Llama-3-8B"])
    rows = [("Llama-3-8B", milliseconds(llama, scale.tokens(32, 4096)))]
    for name in models.MODELS:
        work = models.load(name, torch.float32)
        rows.append((name, milliseconds(work.model, work.batch, work.loss_fn)))
    print(tabulate(rows, ("CPU", "ms"), "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
