"""Runs a function in pooled processes that have the simulated devices. A finding fails it."""

import functools

from tests.ranks import Ranks, pooled
from tests.simulated import installed


def on_simulated(function, *args, **kwargs):
    """In one process, which has all four devices."""
    return pooled(1, True, function, args, kwargs)[0]


def on_simulated_ranks(size, function, *args, **kwargs):
    """On `size` ranks, each of which may use only `own_device()`."""
    return pooled(size, True, function, args, kwargs)


def simulated_ranks(size, **environment):
    """Fresh processes, for a test that leaves them unfit for another."""
    return Ranks(size, simulated=True, **environment)


def in_simulation(test):
    """Runs a test's body through `on_simulated`. Its arguments must be picklable."""

    @functools.wraps(test)
    def run(**arguments):
        return test(**arguments) if installed() else on_simulated(run, **arguments)

    return run
