"""Lets the model's Python run, and leaves no sign that it has."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from fxpipe._torch import patches, rng
from fxpipe._torch.redirect import unredirected
from fxpipe.opaque.probe_monitor import ProbeMonitor
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.lazy_calls.recording import LazyModel
from fxpipe.state.code_origin import FXPIPE_FOLDER
from fxpipe.state.watcher import StateWatcher
from fxpipe.tracer.replay.overrides import RealType


class Irreversible(BaseException):
    """The model is about to do something that cannot be taken back, such as writing to a file."""


@contextmanager
def sandbox(model: LazyModel, call: PipelineCall) -> Iterator[set[str]]:
    """Silences the model, and afterwards restores its Python state and all random generators.

    Yields a set that gets the effects which a `CallMonitor` reports.
    """
    state = StateWatcher.around(model.module, model.loss_fn, *call.inputs.constants.values())
    generators, monitor = rng.get_state([model.device]), _Monitor(state)
    try:
        with patches.suppress_output(), monitor.installed():
            yield monitor.effects
    finally:
        state.restore(state.initial)
        rng.set_state(generators, [model.device])
        # All of the user's files, since a later call may take a branch that this one has not.
        users = ((namespace, "type") for namespace in monitor.user_namespaces)
        model.known.type_users.update((id(each[0]), each) for each in (*monitor.shadowed, *users))


class _Monitor(ProbeMonitor):
    """Stops the model where a probe would be stopped. Its kernels get their real arguments."""

    def __init__(self, state: StateWatcher) -> None:
        super().__init__(state, fault=None, on_extension=lambda: None)
        self._builtins = {"type": RealType}
        self.effects: set[str] = set()

    def _hook(self, frame: FrameType, event: str, callee: Any) -> None:
        # Most events are the recorder's own, and a large model makes millions.
        if event.endswith("call") and not frame.f_code.co_filename.startswith(FXPIPE_FOLDER):
            super()._hook(frame, event, callee)

    def _call_compiler(self, function: Any, args: Any, kwargs: Any) -> Any:
        return unredirected(function)(*args, **kwargs)

    def _note_effect(self, effect: str) -> None:
        self.effects.add(effect)
        super()._note_effect(effect)

    def _refuse(self, reason: str) -> NoReturn:
        self._refusal = Irreversible(reason)
        raise self._refusal
