"""Lets the cases of one test share their runs on fake tensors, which take most of a trace's time.

The guards on sizes that one case learns then hold for the later ones too. That can only cause a new
trace, and never a wrong one.
"""

from contextlib import contextmanager
from unittest.mock import patch

import pytest

from fxpipe.ir.fake_tensors import FakeTensorRunner
from fxpipe.ir.sizes import SizeSymbols
from fxpipe.tracer.trace import SymbolicAxes, Tracer

_runners = {}


@contextmanager
def sharing_fakes(group):
    """Traces with equal input shapes share a `FakeTensorRunner` with others of this `group`."""
    original = Tracer._attempt

    def attempt(tracer, prober, restart, fakes=None):
        if fakes is None and tracer.level is SymbolicAxes.MOST:
            request = tracer.request
            key = group, request.device, *(tensor.shape for tensor in request.inputs.tensors)
            if key not in _runners:
                _runners[key] = FakeTensorRunner(SizeSymbols(limited=True), request.device)
            fakes = _runners[key]
        return original(tracer, prober, restart, fakes)

    with patch.object(Tracer, "_attempt", attempt):
        yield


@pytest.fixture
def shared_fakes(request):
    with sharing_fakes(request.function):
        yield
