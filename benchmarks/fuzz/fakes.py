"""Lets programs share what calls do to fake tensors, which takes most of a trace's time.

The attempts of one trace share that too. Their guards on sizes pile up, which is safe, since a
guard can only cause a new trace.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from benchmarks.fuzz.patches import wrapped
from benchmarks.fuzz.programs import USUAL_SHAPES
from fxpipe.ir.fake_tensors import FakeTensorRunner
from fxpipe.ir.sizes import SizeSymbols, depends_on_data, evaluate
from fxpipe.tracer.trace import SymbolicAxes, Tracer

_shared: dict[Any, FakeTensorRunner] = {}


@contextmanager
def sharing_fakes() -> Iterator[None]:
    """Forgets what a program added if it would make every later one trace each shape anew."""
    before: dict[Any, tuple[int, int]] = {}

    def attempt(original: Any, tracer: Tracer, prober: Any, restart: Any, fakes: Any = None) -> Any:
        request = tracer.request
        is_usual = (
            request.inputs.tensors[0].shape == USUAL_SHAPES[0] and not tracer.hints.varying_numbers
        )
        if fakes is None and is_usual and tracer.level is SymbolicAxes.MOST:
            if (key := request.device) not in _shared:
                _shared[key] = FakeTensorRunner(SizeSymbols(limited=True), request.device)
            fakes = _shared[key]
            before.setdefault(key, (len(fakes.known), fakes.symbols.guard_count))
        return original(tracer, prober, restart, fakes)

    with wrapped(Tracer, "_attempt", attempt):
        yield
    for key, (calls, guards) in before.items():
        if not _holds_at_usual_shapes(_shared[key].symbols, guards):
            _shared[key] = _rolled_back(_shared[key], calls, guards)


def _holds_at_usual_shapes(symbols: SizeSymbols, start: int) -> bool:
    facts = [guard.expr for guard in symbols.env.guards[start:]]
    for shape in USUAL_SHAPES:
        sizes = {symbol.name: shape[axis] for symbol, (_, axis) in symbols.axes.items() if axis < 2}
        if any(depends_on_data([f]) or not evaluate(f, symbols.hints | sizes) for f in facts):
            return False
    return True


def _rolled_back(fakes: FakeTensorRunner, calls: int, guards: int) -> FakeTensorRunner:
    """A copy with only the first `calls` and `guards`."""
    old, new = fakes.symbols, SizeSymbols(limited=True)
    for symbol, place in old.axes.items():
        new.new(old.hints[symbol.name], *place)
    for guard in old.env.guards[:guards]:
        new.env.evaluate_expr(guard.expr)
    copy = FakeTensorRunner(new, fakes.device)
    copy.known.update(islice(fakes.known.items(), calls))
    return copy
