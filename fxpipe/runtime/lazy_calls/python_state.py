"""Lets the model's Python run without a trace of it remaining."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fxpipe._torch import patches, rng
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.lazy_calls.recording import LazyModel
from fxpipe.state.call_monitor import OPENS_A_FILE, WRITES_TO_A_FILE, CallMonitor
from fxpipe.state.watcher import StateWatcher


class Irreversible(BaseException):
    """The model is about to do something that a rehearsal could not take back."""


@contextmanager
def without_effects(model: LazyModel, call: PipelineCall) -> Iterator[None]:
    """Silences the model, and afterwards restores its state and all random generators."""

    def refuse_files(effect: str) -> None:
        if effect in (OPENS_A_FILE, WRITES_TO_A_FILE):
            raise Irreversible

    state = StateWatcher.around(model.module, model.loss_fn, *call.inputs.constants.values())
    generators = rng.get_state([model.device])
    try:
        with patches.suppress_output(), CallMonitor(state, refuse_files, {}).installed():
            yield
    finally:
        state.restore(state.initial)
        rng.set_state(generators, [model.device])
