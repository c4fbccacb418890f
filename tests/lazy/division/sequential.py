"""Runs divisions one micro-batch after another, with no stages."""

import copy
import weakref

import torch

from fxpipe.ir.graph import entering
from fxpipe.lazy.division.divide import divide
from fxpipe.lazy.foreign.calls import KnownCalls
from fxpipe.lazy.recording.recorder import LazyRecorder
from fxpipe.lazy.regions import join, shape_of, take, whole
from tests.compare import assert_close, assert_same_state


class SequentialEvaluator:
    def __init__(self, device, count, rows):
        self.device = torch.device(device)
        self.count = count
        self.rows = rows
        self.divisions = []

    def compute(self, values):
        self.run(divide(values, self.count, self.rows), values)

    def fetch(self, source):
        return source.tensor

    def run(self, division, values):
        self.divisions.append(division)
        pieces = {value: [] for value in division.joined}
        for microbatch in division.microbatches:
            held = {}
            for step in microbatch.steps:
                self._run_step(step, held)
            for value, region in microbatch.results.items():
                pieces[value].append((region, _piece(value, region, held)))
        held = {}
        for value, parts in pieces.items():
            shape, dtype = value.meta.shape, value.meta.dtype
            zeros = torch.zeros(shape, dtype=dtype, device=self.device)
            held[value.call, value.index] = join(shape, parts) if parts else zeros, whole(shape)
        for call in division.tail:
            inputs = [_piece(value, whole(value.meta.shape), held) for value in call.inputs]
            with entering(call.context, self.device):
                for index, output in enumerate(call.signature.run(inputs, self.device)):
                    held[call, index] = output, whole(output.shape)
        results = {value: _piece(value, whole(value.meta.shape), held) for value in values}
        for value, tensor in results.items():
            value.tensor, value.call = tensor, None

    def _run_step(self, step, held):
        call, sliced = step.call, step.sliced
        wanted = zip(call.inputs, sliced.inputs, strict=True)
        inputs = [
            None if region is None else _piece(value, region, held) for value, region in wanted
        ]
        with entering(call.context, self.device), torch.random.fork_rng(enabled=step.shares_seed):
            if step.shares_seed:
                torch.manual_seed(call.serial)
            outputs = sliced.run(inputs, self.device)
        for index, (output, region) in enumerate(zip(outputs, sliced.outputs, strict=True)):
            if region is not None:
                assert output.shape == shape_of(region), call.signature.target
                held[call, index] = output, region


def _piece(value, region, held):
    if value.call is None:
        return take(value.tensor, whole(value.meta.shape), region)
    return take(*held[value.call, value.index], region)


_known = weakref.WeakKeyDictionary()


def call_lazily(model, evaluator, *args, **kwargs):
    known = _known.setdefault(model, KnownCalls(model))
    recorder = LazyRecorder(model, evaluator.device, evaluator, known=known)
    with recorder.recording():
        output = model(*args, **kwargs)
    evaluator.compute(recorder.alive())
    recorder.finish()
    return output


def check_division(model, device, *args, count=4, rows=None):
    """Compares the loss and the gradients with the unsplit model's. Returns the first division."""
    model = model.to(device, torch.float64)
    args = [a.to(device, torch.float64 if a.is_floating_point() else None) for a in args]
    twin = copy.deepcopy(model)
    evaluator = SequentialEvaluator(device, count, rows or [len(args[0])])
    found, expected = call_lazily(model, evaluator, *args), twin(*args)
    assert_close(found, expected)
    found.backward()
    expected.backward()
    for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        if mine.grad is None and theirs.grad is not None:  # the runtime fills these in
            mine.grad = torch.zeros_like(mine)
    assert_same_state(model, twin)
    return evaluator.divisions[0]
