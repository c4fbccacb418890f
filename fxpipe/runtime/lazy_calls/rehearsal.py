"""A dry run of a call: records its whole graph, runs no stage, and leaves the model as it was."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from fxpipe._torch.remote_parameters import has_values
from fxpipe.ir.graph import Untraceable
from fxpipe.lazy.graph import Call, Value, calls_for
from fxpipe.lazy.recording.checks import NotFinite
from fxpipe.lazy.recording.local import run_calls
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.lazy_calls.recording import CallRecording, LazyModel, RecordedGraph
from fxpipe.runtime.lazy_calls.sandbox import sandbox
from fxpipe.state.call_monitor import DROPS_PADDING, SEEDS_TORCH

_MOST_GUESSES = 5_000  # reads that get zeros, with which a loop may never end


@dataclass(frozen=True)
class Rehearsal:
    """What a dry run has found."""

    graph: RecordedGraph  # as if no read had interrupted it
    longest_stretch: float  # the largest share of its layers that no read comes between
    writes_weights: bool
    is_complete: bool  # or else the model failed, perhaps on the zeros that stood for its values


def rehearse(model: LazyModel, call: PipelineCall) -> Rehearsal:
    """Raises what the model or the recorder raises, or `Irreversible`."""
    with suppress(NotFinite):
        return _rehearse(model, call, expects_finite=True)
    return _rehearse(model, call, expects_finite=False)


def _rehearse(model: LazyModel, call: PipelineCall, expects_finite: bool) -> Rehearsal:
    evaluator = _StandIn(model.device)
    recording = CallRecording(model, evaluator, expects_finite)
    recorder, copy = recording.recorder, call.copied()
    is_complete = True
    with sandbox(model, call) as effects:
        try:
            result = recording.run(copy, needs_loss=False)
            results = list(recorder.alive())
            is_loss = call.for_loss and isinstance(result, Tensor) and recorder.is_lazy(result)
            loss = recorder.value_of(result) if is_loss else None
        except (Exception, NotFinite):
            if not evaluator.guesses:
                raise
            results, loss, is_complete = [], None, False  # What it has read must do.
        finally:
            recorder.abandon()
    stretches = [*evaluator.stretches, _count_layers(calls_for(results))]
    known_loss = loss if loss in results else None
    results = list(dict.fromkeys([*evaluator.latest, *results]))
    evaluator.reconnect()
    if DROPS_PADDING in effects:
        raise Untraceable(DROPS_PADDING, place="a layer")
    if SEEDS_TORCH in effects and any(call.signature.random for call in calls_for(results)):
        raise Untraceable(f"{SEEDS_TORCH}, which the stages do not draw from", place="the model")
    longest = max(stretches) / sum(stretches) if any(stretches) else 1
    graph = recording.graph(results, known_loss)
    return Rehearsal(graph, longest, recorder.writes_weights, is_complete)


def _count_layers(calls: Sequence[Call]) -> int:
    return sum(any(value.weight for value in call.inputs) for call in calls)


class _StandIn:
    """Serves a rehearsal's reads in this thread, or with zeros if the weights are not here."""

    def __init__(self, device: torch.device) -> None:
        self.stretches: list[int] = []  # the number of layers in each evaluation
        self.latest: list[Value] = []  # the values of the latest evaluation
        self.guesses = 0
        self._device = device
        self._origins: dict[Value, Call | None] = {}

    def compute(self, values: Sequence[Value]) -> None:
        calls = calls_for(values)
        self.stretches.append(_count_layers(calls))
        self.latest = list(values)
        self._origins.update((value, value.call) for value in values)
        sources = (value.tensor for call in calls for value in call.inputs)
        tensors = None
        if all(tensor is None or has_values(tensor) for tensor in sources):
            with suppress(torch.OutOfMemoryError):
                tensors = run_calls(values, self.fetch, self._device)
        for value, tensor in zip(values, tensors or self._guess(values), strict=True):
            value.tensor, value.call = tensor, None

    def fetch(self, source: Value) -> Tensor:
        if source.tensor is not None and has_values(source.tensor):
            return source.tensor.detach()
        return self._guess([source])[0]

    def reconnect(self) -> None:
        """Gives the computed values their calls back, which makes one graph of all evaluations."""
        for value, call in self._origins.items():
            if call is not None:
                value.call, value.tensor = call, None

    def _guess(self, values: Sequence[Value]) -> list[Tensor]:
        """Zeros that take no memory."""
        self.guesses += 1
        if self.guesses > _MOST_GUESSES:
            raise RuntimeError("The model goes on reading values that are not known.")
        metas = (value.meta for value in values)
        return [torch.zeros((), dtype=m.dtype, device=self._device).expand(m.shape) for m in metas]
