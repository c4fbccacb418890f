"""Runs the Python of a call on lazy tensors, and keeps track of which batch each value is from."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxpipe.ir.graph import LOSS, Untraceable
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.pytree import flatten
from fxpipe.lazy.division.divide import divide, divide_each
from fxpipe.lazy.division.result import Division
from fxpipe.lazy.foreign.calls import KnownCalls
from fxpipe.lazy.graph import Evaluator, Value, calls_for
from fxpipe.lazy.recording.recorder import LazyRecorder
from fxpipe.passes.batch_dim.candidates import check_batch_axes
from fxpipe.runtime.call import PipelineCall, WeightedBatch, explaining_batch_mismatch
from fxpipe.runtime.execution.loss import check_loss
from fxpipe.tracer.request import default_loss

_LIST_ITEM = re.compile(r"(?P<list>.*?)\.(?P<index>\d+)(\.|$)")  # as in `targets.2.boxes`
_MOST_BATCH_SIZES = 3  # to try


class LazyModel(NamedTuple):
    """What is recorded, and the device on which the code that needs no weight runs."""

    module: nn.Module
    loss_fn: Callable[..., Any] | None
    batch_axes: Mapping[str, int | None]
    device: torch.device
    known: KnownCalls


@dataclass
class RecordedGraph:
    """Values that are to be computed together. `batches` has each batch's, and its likely sizes."""

    results: Sequence[Value]
    batches: Sequence[tuple[Sequence[Value], Sequence[int]]]
    loss: Value | None = None  # one of the results, if its backward pass follows at once
    _divisions: dict[int, Division] = field(default_factory=dict)

    def divide(self, count: int) -> Division:
        """Up to `count` micro-batches of one batch, or at least that many of several."""
        if count not in self._divisions:
            division = self._divisions[count] = self._divide(count)
            if division.obstacle is None:
                self._divisions.setdefault(len(division.microbatches), division)
        return self._divisions[count]

    def _divide(self, count: int) -> Division:
        if len(self.batches) < 2:
            return divide(self.results, count, self.batches[0][1] if self.batches else ())
        each = -(-count // len(self.batches))
        while True:  # Some batches may have too few rows for their share.
            batches = [(own, each, rows) for own, rows in self.batches]
            division = divide_each(batches, self.results)
            found = len(division.microbatches)
            if found >= min(count, division.most) or each >= count:
                return division
            each += 1


class CallRecording:
    """One run of the model's Python, for one call. `evaluator` serves its reads of values.

    With `expects_finite`, the model's tests for overflow are no reads, but may raise `NotFinite`.
    """

    def __init__(self, model: LazyModel, evaluator: Evaluator, expects_finite: bool) -> None:
        self.recorder = LazyRecorder(
            model.module, model.device, evaluator, expects_finite, model.known
        )
        self._model = model
        self._rows: Sequence[int] = ()  # the likely sizes of the latest batch
        # The rest is for several batches. Each is divided from its own loss.
        self._losses: list[Tensor] = []
        self._finished: list[tuple[set[Value], Sequence[int]]] = []
        self._is_complete = False

    def run(self, call: PipelineCall, needs_loss: bool = True) -> Any:
        """The model's output; or for a `train_step` only its loss, so that the rest is dropped.

        Without `needs_loss`, a model that turns out to have no loss gives its output.
        """
        with self.recorder.recording():
            if call.batches:
                result = self._run_batches(call.batches)
            else:
                result = self._run_batch(call.inputs, call.for_loss, needs_loss)
        self._check_kept_gradients(result, call.for_loss)
        return result

    def graph(self, results: Sequence[Value], loss: Value | None = None) -> RecordedGraph:
        """These values of the recording so far, sorted by their batches."""
        batches = [([v for v in results if v in own], rows) for own, rows in self._finished]
        if not self._is_complete:
            batches.append((self._unclaimed(results), self._rows))
        return RecordedGraph(results, [batch for batch in batches if batch[0]], loss)

    def _run_batches(self, batches: Sequence[WeightedBatch]) -> Tensor:
        for inputs, _ in batches:
            self._losses.append(self._run_batch(inputs, for_loss=True, needs_loss=True))
            self._finished.append((set(self._unclaimed(self.recorder.alive())), self._rows))
        self._is_complete = True
        pairs = zip(self._losses, batches, strict=True)
        terms = [loss.sum() * batch.weight for loss, batch in pairs]
        return sum(terms[1:], start=terms[0])

    def _run_batch(self, inputs: Inputs, for_loss: bool, needs_loss: bool) -> Any:
        module, loss_fn, batch_axes, *_ = self._model
        check_batch_axes(inputs, batch_axes)
        self._rows = likely_batch_sizes(inputs, batch_axes)
        args, kwargs, target = inputs.call()
        with explaining_batch_mismatch(inputs):
            output = module(*args, **kwargs)
            if not for_loss:
                return output
            with self.recorder.inside(LOSS):
                loss = loss_fn(output, *target) if loss_fn else default_loss(output)
        if needs_loss:
            check_loss(loss, loss_fn is not None)
        return loss if isinstance(loss, Tensor) else output

    def _check_kept_gradients(self, result: Any, for_loss: bool) -> None:
        """Refuses a model that has kept a tensor whose autograd history could be used.

        A kept tensor is a copy beside the graph. Its gradient is not that of what the model went on
        with, and it would not follow a weight that it is a view of.
        """
        recorder = self.recorder
        values = recorder.alive()
        returned = {recorder.value_of(t) for t in flatten(result)[0] if recorder.is_lazy(t)}
        if not (kept := [v for v in values if v.meta.requires_grad and v not in returned]):
            return
        read = set() if for_loss else {v for call in calls_for(values) for v in call.inputs}
        for value in kept:
            if value.call and (value in read or _is_view_of_weight(value)):
                raise Untraceable("keeps a tensor that has a gradient", place=value.call.place)

    def _unclaimed(self, values: Sequence[Value]) -> list[Value]:
        return [v for v in values if not any(v in own for own, _ in self._finished)]


def _is_view_of_weight(value: Value) -> bool:
    while value.call and (aten := value.call.signature.aten) and aten.op.is_view:
        value = value.call.inputs[0]
    return value.weight is not None


def likely_batch_sizes(inputs: Inputs, batch_axes: Mapping[str, int | None]) -> list[int]:
    """The size that the user has named; or else the inputs' first sizes, the commonest first."""
    shapes = dict(zip(inputs.names, inputs.shapes, strict=True))
    for name, axis in batch_axes.items():
        if axis is not None and name in shapes:
            return [shapes[name][axis]]
    shapes = {n: shape for n, shape in shapes.items() if shape and n not in batch_axes}
    # A list with a tensor for each row, such as each picture's boxes, must not outvote the rest.
    items = {name: found for name in shapes if (found := _LIST_ITEM.match(name))}
    lengths = {found["list"]: int(found["index"]) + 1 for found in items.values()}
    outer = [shape for name, shape in shapes.items() if name not in items]
    votes = Counter(shape[0] for shape in outer if len(shape) > 1)
    sizes = [size for size, _ in votes.most_common()] + [shape[0] for shape in outer]
    if outer and len(outer[0]) > 1 and outer[0][0] > 1:
        sizes.insert(len(votes), outer[0][1])  # as in [length, batch, features]
    sizes += [*lengths.values(), *(shapes[name][0] for name in items)]
    return list(dict.fromkeys(sizes))[:_MOST_BATCH_SIZES]
