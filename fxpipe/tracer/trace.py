"""Traces one call of a model: records it, runs the passes, and starts again where that helps.

From the outside in:

    trace               tries fewer symbolic sizes, if their expressions grow or the model fails
      Tracer.run        records, then tries two other recordings, and keeps the best:
                        one with expert routing opaque, and one with the libraries' shortcuts
        Tracer._record  makes attempts until one adds nothing to the `RestartState`
          TraceAttempt  runs the model's Python once
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from fxpipe.ir.fake_tensors import FakeTensorRunner
from fxpipe.ir.graph import LOSS, ROOT, Untraceable, info, listing, value, where
from fxpipe.ir.sizes import SizesTooComplex, SizeSymbols
from fxpipe.ir.trace import Trace, Untraced
from fxpipe.opaque.periodic_weights import PeriodicWeights
from fxpipe.opaque.probe import Prober
from fxpipe.passes.context import PassContext
from fxpipe.passes.manager import When, is_enabled, run_passes
from fxpipe.state.containers import WatchedRng
from fxpipe.state.watcher import StateWatcher
from fxpipe.tracer.attempt import TraceAttempt, may_depend_on_symbols
from fxpipe.tracer.hints import IMAGE_RANK, ImageSizes, TracingHints
from fxpipe.tracer.replay.overrides import intercepting_modules
from fxpipe.tracer.replay.replayable import ReplayableTrace
from fxpipe.tracer.request import TraceRequest
from fxpipe.tracer.restart import RestartState
from fxpipe.tracer.shortcuts import CallStack, is_no_worse, with_most_shortcuts

_MAX_ATTEMPTS = 40  # an attempt finds all the opaque modules that it can, so a few are usual
_MANY_ATTEMPTS = 6
_MASKED_SCATTERS = torch.masked_scatter, torch.Tensor.masked_scatter, torch.Tensor.masked_scatter_


class TracingStopped(BaseException):
    """Says why a trace is unlikely to repay the time that it would still take."""


class SymbolicAxes(enum.Enum):
    """The input axes whose sizes a trace generalises over."""

    MOST = enum.auto()  # all, but an image's height and width only as `hints.image_sizes` says
    FIRST = enum.auto()
    NONE = enum.auto()


def trace(
    request: TraceRequest, hints: TracingHints, fixed_sizes: bool = False
) -> ReplayableTrace | Untraced:
    """Generalises over as many sizes as the model allows, or over none with `fixed_sizes`."""
    for name, weight in request.weights.items():
        if nn.parameter.is_lazy(weight):
            raise ValueError(f"{name} has no shape yet. Call the model once before splitting it.")
    for level in [SymbolicAxes.NONE] if fixed_sizes else SymbolicAxes:
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(request.grad):
                return _trace_at(request, hints, level)
        except SizesTooComplex:  # only raised at the first level
            continue
        except Untraceable as failure:
            failure.place = failure.place or where(ROOT, None)
            untraced = Untraced(str(failure), failure.error)
            if not may_depend_on_symbols(failure):
                break
    return untraced


def _trace_at(request: TraceRequest, hints: TracingHints, level: SymbolicAxes) -> ReplayableTrace:
    """Images seldom change size, so it tries symbols for them only where that should be cheap."""
    if hints.image_sizes is ImageSizes.UNKNOWN:
        is_plain = level is SymbolicAxes.MOST and not (request.for_export or hints.split_weights)
        has_images = any(tensor.dim() >= IMAGE_RANK for tensor in request.inputs.tensors)
        if is_plain and has_images and not any(map(_slides_a_window, request.modules.values())):
            try:
                return Tracer(request, hints, level, tries_images=True).run()
            except SizesTooComplex:
                hints.image_sizes = ImageSizes.FIXED
    return Tracer(request, hints, level).run()


def _slides_a_window(module: nn.Module) -> bool:
    """Whether it is a convolution or pooling, whose sizes are slow to follow. Patches are not."""
    kernel = vars(module).get("kernel_size")
    is_torch_layer = type(module).__module__.startswith("torch.nn.")
    return is_torch_layer and kernel is not None and kernel != vars(module).get("stride")


@dataclass(frozen=True)
class _Candidate:
    """A finished attempt, and its trace after the passes up to the batch axis."""

    attempt: TraceAttempt
    trace: Trace


class Tracer:
    """Traces one call with one choice of symbolic sizes. The model is left as it was."""

    def __init__(
        self,
        request: TraceRequest,
        hints: TracingHints,
        level: SymbolicAxes,
        tries_images: bool = False,
    ) -> None:
        self.request = request
        self.hints = hints
        self.level = level
        self.tries_images = tries_images  # as symbols, which it gives up at the first difficulty
        self._periodic_weights = PeriodicWeights()

    def run(self) -> ReplayableTrace:
        with intercepting_modules(self.request.modules.values(), self._enter):
            state = self._watch_state()
            try:
                best = self._analyse(self._record(state, RestartState()))
                best = self._with_opaque_routing(best) or best
                best = self._with_shortcuts(best) or best
            except BaseException:
                state.restore(state.initial)
                raise
            best.attempt.state.restore(best.attempt.state.initial)
        chosen = run_passes(When.CHOSEN, best.trace, self._pass_context(best.attempt))
        return best.attempt.make_replayable(chosen)

    def _record(self, state: StateWatcher, restart: RestartState) -> TraceAttempt:
        """The first attempt that learns nothing new, and has no effect that a replay gets wrong."""
        prober = self._prober(state)
        caches_are_cold = True  # a first run may fill a cache, and so differ from all later ones
        for earlier in range(_MAX_ATTEMPTS):
            try:
                attempt = self._attempt(prober, restart)
            except Untraceable:
                if restart.unrolls or not restart.looping:
                    raise
                restart = RestartState(unrolls=True)
                continue
            if self.hints.may_stop:
                self._stop_if_unpromising(attempt, earlier + 1)
            if attempt.cached_random_value and caches_are_cold:  # it is a constant from now on
                caches_are_cold = False
                continue
            if attempt.must_restart:
                continue
            if not attempt.unsafe_writes:
                return attempt
            if self.request.for_export and (second := self._after_one_time_writes(attempt)):
                return second
            if attempt.unsafe_writes <= restart.suspects:
                raise Untraceable(state.describe(next(iter(attempt.unsafe_writes))))
            if not (attempt.filled_cache and caches_are_cold):
                restart.suspects |= attempt.unsafe_writes
            caches_are_cold = False
        raise Untraceable("changes other Python state each time that it runs")

    def _attempt(
        self, prober: Prober, restart: RestartState, fakes: FakeTensorRunner | None = None
    ) -> TraceAttempt:
        """Starts with fresh symbols unless given `fakes`: a failed run leaves needless guards."""
        prober.state.restore(prober.state.initial)
        if fakes is None:
            symbols = SizeSymbols(limited=self.level is SymbolicAxes.MOST)
            fakes = FakeTensorRunner(symbols, self.request.device)
        self._current = TraceAttempt(
            self.request, hints=self.hints, restart=restart, prober=prober, fakes=fakes
        )
        self._current.run(self._is_symbolic, is_trial=self.tries_images)
        return self._current

    def _stop_if_unpromising(self, attempt: TraceAttempt, attempts: int) -> None:
        """No trace can divide a `masked_scatter`, unless a small module around it is opaque."""
        if attempt.must_restart and attempts >= _MANY_ATTEMPTS:
            raise TracingStopped(f"its tracing has had to start again {attempts} times")
        for node in attempt.graph.nodes:
            if node.target not in _MASKED_SCATTERS or (about := info(node)).module == LOSS:
                continue
            if self.request.is_large(about.module) and not info(about.operands[-1]).parameter_free:
                place = where(about.module, about.line)
                raise TracingStopped(f"{place} places activations by a mask")

    def _analyse(self, attempt: TraceAttempt) -> _Candidate:
        """Runs the passes up to the batch axis, by which recordings are compared."""
        made = run_passes(When.RECORDED, attempt.make_trace(), self._pass_context(attempt))
        batching = made.batching
        if not is_enabled("batch-axis"):
            batching.pinned = "the batch-axis pass is turned off"
        elif batching.symbol is None:
            batching.pinned = attempt.batch_size_pinned_by
        elif not batching.cross_batch_nodes and self.hints.found_axis is None:
            index, axis = made.sizes.places(batching.symbol)[0]
            self.hints.found_axis = self.request.inputs.names[index], axis
        return _Candidate(attempt, made)

    def _after_one_time_writes(self, first: TraceAttempt) -> TraceAttempt | None:
        """For an export: keeps what `first` wrote, and records again if nothing more is written.

        A write that happens once, as a library sets itself up, is thus made and not exported.
        """
        restart, containers = first.restart, first.state.containers
        draws = any(isinstance(containers[key], WatchedRng) for key, _ in first.unsafe_writes)
        if draws or first.writes.holders or restart.suspects:
            return None
        state = self._watch_state()
        for address in restart.volatile:
            state.adopt(address, containers[address[0]])
        # The first attempt's symbols make the second quick, but what they have learnt since can
        # itself change the graph.
        for fakes in (first.fakes, None):
            second = self._attempt(self._prober(state), restart, fakes)
            if second.unsafe_writes or second.must_restart:
                break
            if listing(first.graph) == listing(second.graph):
                return second
        state.restore(state.initial)
        return None

    def _with_opaque_routing(self, candidate: _Candidate) -> _Candidate | None:
        """Records again with the routers opaque, or else their parents, if rows then stay apart.

        Expert routing shuffles all rows and puts them back, which only a probe can see.
        """
        cross_batch, attempt = candidate.trace.batching.cross_batch_nodes, candidate.attempt
        if not cross_batch or not _routes_rows(cross_batch[0]):
            return None
        routers = {info(node).module for node in cross_batch if _routes_rows(node)}
        parents = {path.rpartition(".")[0] for path in routers}
        for paths in (routers, parents):
            if any(map(self.request.is_large, paths)):
                break
            reasons = {path: f"{where(path, None)} routes rows by their values" for path in paths}
            restart = attempt.restart.fork(opaque=attempt.restart.opaque | reasons)
            with contextlib.suppress(Untraceable):
                other = self._analyse(self._record(attempt.state, restart))
                if not other.trace.batching.cross_batch_nodes:
                    return other
        return None

    def _with_shortcuts(self, general: _Candidate) -> _Candidate | None:
        """Records again, telling libraries that their masks are real (see `shortcuts`).

        An export keeps the general path, since it cannot trace again for another mask.
        """
        first = general.attempt
        checks = first.recorder.fake_checks.asked
        if not checks or self.request.for_export or not self.hints.shortcuts:
            return None

        def record(declined: Collection[CallStack]) -> _Candidate | None:
            restart = first.restart.fork(declined=declined)
            # The known calls make the first attempt quick, but it may pin their sizes for good.
            fakes = None if declined else first.fakes
            with contextlib.suppress(Untraceable, SizesTooComplex):
                attempt = self._attempt(self._prober(first.state), restart, fakes)
                is_clean = not (attempt.must_restart or attempt.unsafe_writes)
                if is_clean and attempt.recorder.mark_shortcuts(first.recorder):
                    other = self._analyse(attempt)
                    if is_no_worse(other.trace, general.trace, self.hints.has_replicas):
                        return other
            return None

        return with_most_shortcuts(checks, record)

    def _enter(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._current.enter(*args, **kwargs)

    def _is_symbolic(self, index: int, axis: int) -> bool:
        if self.level is not SymbolicAxes.MOST:
            return self.level is SymbolicAxes.FIRST and axis == 0
        if self.tries_images or self.hints.image_sizes is ImageSizes.VARYING:
            return True
        return self.request.inputs.tensors[index].dim() < IMAGE_RANK or axis < 2

    def _watch_state(self) -> StateWatcher:
        request = self.request
        passed = request.inputs.constants.values()
        return StateWatcher.around(request.model, request.loss_fn, *passed)

    def _prober(self, state: StateWatcher) -> Prober:
        return Prober(state, self.request.device, self._periodic_weights, self._stop_probing)

    def _stop_probing(self) -> None:
        """For a call that fails on smaller inputs, as a vision tower does without its pictures."""
        if self.hints.may_stop:
            raise TracingStopped("tracing it would take runs of an opaque call at full size")

    def _pass_context(self, attempt: TraceAttempt) -> PassContext:
        return PassContext(
            inputs=self.request.inputs,
            device=self.request.device,
            seed=self.request.seed,
            for_export=self.request.for_export,
            fakes=attempt.fakes,
            prober=attempt.prober,
            batch_axes=self.hints.batch_axes,
            known_batch_axis=self.hints.found_axis,
            split_weights=self.hints.split_weights,
        )


def _routes_rows(node: Node) -> bool:
    """Whether a node works on indices that parameters have chosen."""
    about = info(node)
    chosen = (value(operand) for operand in about.operands if not info(operand).parameter_free)
    return any(not meta.dtype.is_floating_point for meta in chosen) and not about.stores
