"""At most ten Python frames lie between `train_step` and a stage's first line.

Every frame counts, torch's and `threading`'s too. In one process the chain is the caller's stack
down to its hand-off, followed by the whole stack of the worker thread.
"""

import sys
import threading
from contextlib import contextmanager

import pytest

from fxpipe.runtime.pipeline import Pipeline
from fxpipe.runtime.runners.workers import WorkerThreads
from tests.compare import split, spread, square
from tests.models import Layer, Net, rows
from tests.ranks import on_ranks

LIMIT = 10


def callers(frame):
    """The code of a frame and of its callers, innermost first, up to but without `train_step`."""
    while frame and frame.f_code is not Pipeline.train_step.__code__:
        yield frame.f_code
        frame = frame.f_back


@contextmanager
def profiling(function):
    sys.setprofile(function), threading.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(None), threading.setprofile(None)


def chain_to_the_first_stage(make, opaque, loss_fn):
    """The functions between `train_step` and the generated `forward`, outermost first."""
    caller, hand_offs, chains = threading.get_ident(), [[]], []

    def note(frame, event, _):
        code = frame.f_code
        if event != "call":
            return
        if code is WorkerThreads.run.__code__:
            hand_offs.append(list(callers(frame)))
        elif code.co_name == "forward" and code.co_filename.startswith("<fxpipe Stage"):
            above = [] if threading.get_ident() == caller else hand_offs[-1]
            chains.append([*callers(frame.f_back), *above])

    def reads_its_values(layer, x):
        return x * len(x[0].tolist())

    model = Net(block=lambda: Layer(reads_its_values)) if opaque else Net()
    pipe, _ = make(model, loss_fn=loss_fn, microbatches=2, example_args=(rows(),))
    with profiling(note):
        pipe.train_step(rows())
    return [code.co_qualname for code in reversed(chains[0])]


def not_linear(output):
    return square(output).sqrt()


CASES = pytest.mark.parametrize(
    ("opaque", "loss_fn"), [(False, square), (False, not_linear), (True, square)]
)


@CASES
def test_in_threads(opaque, loss_fn):
    chain = chain_to_the_first_stage(split, opaque, loss_fn)
    assert chain[0] == "Engine.call" and "Thread._bootstrap" in chain
    assert len(chain) <= LIMIT, chain


@CASES
def test_in_processes(opaque, loss_fn):
    for chain in on_ranks(2, chain_to_the_first_stage, spread, opaque, loss_fn):
        assert chain[0] == "Engine.call" and len(chain) <= LIMIT, chain
