"""Keeps the traces of one model, and hands one out only while everything it assumed holds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from fxpipe._torch.devices import Readback
from fxpipe._torch.remote_parameters import has_values
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.graph import current_context, info, listing, value
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.pytree import identity_key, leaf_paths
from fxpipe.ir.sizes import SizePoint, evaluate
from fxpipe.ir.trace import Trace, Untraced
from fxpipe.opaque.module import ObservedEffects
from fxpipe.passes.batch_dim.candidates import check_batch_axes
from fxpipe.tracer.hints import TracingHints
from fxpipe.tracer.replay.lookup import BeforeReadback, CacheEntry, TraceLookup, TraceMatch
from fxpipe.tracer.replay.replayable import ReplayableTrace
from fxpipe.tracer.request import TraceRequest
from fxpipe.tracer.trace import trace

CAPACITY = 16  # traces
_VIEW_OR_COPY = ("contiguous", "reshape", "flatten")  # which of the two depends on the sizes


class TraceCache:
    """The tracer's entry point: finds or makes the trace for each call of one model.

    `split_weights` names the weights that tensor ranks divide, `has_replicas` says that replicas
    share the batch, and `cuts` names the modules that are to begin stages.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        batch_axes: Mapping[str, int | None],
        split_weights: Container[str] = (),
        has_replicas: bool = False,
        cuts: Collection[str] = (),
    ) -> None:
        self.model = model
        self.device = device
        self.original_device = next((p.device for p in model.parameters()), device)
        self.made = 0  # traces so far
        self.unchecked_failure: Untraced | None = None  # of a model with no weights to run
        self._hints = TracingHints(
            batch_axes=batch_axes, split_weights=split_weights, has_replicas=has_replicas, cuts=cuts
        )
        self._entries: list[CacheEntry] = []  # the latest used first
        self._missed: TraceLookup | None = None  # a failed `find`, from which `match` goes on

    @contextmanager
    def stoppable(self, may_stop: bool) -> Iterator[None]:
        """Inside, and if `may_stop`, tracing may raise `TracingStopped`."""
        self._hints.may_stop = may_stop
        try:
            yield
        finally:
            self._hints.may_stop = False

    def get(
        self,
        inputs: Inputs,
        loss_fn: Callable[..., Any] | None,
        seed: StepSeed,
        loss_only: bool = False,
        for_export: bool = False,
    ) -> tuple[Trace | Untraced, SizePoint]:
        """A trace that holds for this call, and the call's sizes. The model is left as it was.

        `for_export` keeps every Python value as a constant of the graph.
        """
        match = self.match(inputs, loss_fn, seed, loss_only, for_export)
        match.undo()
        return match.trace, match.point

    def match(
        self,
        inputs: Inputs,
        loss_fn: Callable[..., Any] | None,
        seed: StepSeed,
        loss_only: bool = False,
        for_export: bool = False,
    ) -> TraceMatch:
        """As `get`, for a call that is going to run: its Python effects have been made."""
        lookup = self._lookup(inputs, loss_fn, seed, loss_only, for_export)
        missed, self._missed = self._missed, None
        if not lookup.resume(missed) and (found := self._find(lookup)):
            return found
        check_batch_axes(inputs, self._hints.batch_axes)
        self._learn(lookup)
        # A first run may fill a cache that cannot be emptied, and so differ from all later ones.
        # Each later failure makes a module opaque, and the last of them is the root.
        is_warm = False
        while True:
            made = self._trace(lookup.inputs, loss_fn, seed, loss_only, for_export)
            entry = CacheEntry(made, lookup.key, inputs.shapes, inputs.spec)
            if found := lookup.confirm(entry):
                self._add(entry)
                return found
            if is_warm and lookup.divergence:
                self._hints.unstable.add(lookup.divergence.module)
            is_warm = True

    def find(
        self,
        inputs: Inputs,
        loss_fn: Callable[..., Any] | None,
        seed: StepSeed,
        loss_only: bool,
        readback: Readback,
        before_readback: BeforeReadback,
    ) -> TraceMatch | None:
        """As `match`, among the traces that have been made.

        The guards' values come through `readback`. `before_readback` may add to it for each trace.
        """
        lookup = self._lookup(inputs, loss_fn, seed, loss_only, for_export=False)
        lookup.readback, lookup.before_readback = readback, before_readback
        found = self._find(lookup)
        self._missed = None if found else lookup
        return found

    def _lookup(
        self, inputs: Inputs, loss_fn: Any, seed: StepSeed, loss_only: bool, for_export: bool
    ) -> TraceLookup:
        """Begins a search. Only traces with the same key are considered.

        The key has what a replay cannot check, and the flags among the arguments, whose effect may
        show in no torch call.
        """
        inputs = inputs if for_export else inputs.with_duplicates_marked()
        flags = [(p, v) for p, v in inputs.constants.items() if isinstance(v, (bool, type(None)))]
        arguments = inputs.spec if for_export else (*leaf_paths(inputs.spec), *flags)
        setting = current_context(self.device), torch.get_default_dtype(), self.model.training
        purpose = identity_key(loss_fn), loss_only, for_export, tuple(self._hints.effects.values())
        key = arguments, tuple(inputs.duplicates.items()), inputs.kinds, setting, purpose
        return TraceLookup(
            model=self.model,
            loss_fn=loss_fn,
            inputs=inputs,
            key=key,
            device=self.device,
            seed=seed,
            loss_only=loss_only,
            for_export=for_export,
        )

    def _find(self, lookup: TraceLookup) -> TraceMatch | None:
        found = lookup.find([entry for entry in self._entries if entry.key == lookup.key])
        if found:
            found.entry.calls += 1
            self._entries.sort(key=lambda other: other is not found.entry)
        return found

    def _add(self, entry: CacheEntry) -> None:
        if isinstance(entry.trace, Untraced) and self._hints.note_untraced(entry.key):
            entry.spec = None
            self._entries = [other for other in self._entries if other.key != entry.key]
        self._entries = [entry, *self._entries[: CAPACITY - 1]]

    def _learn(self, lookup: TraceLookup) -> None:
        """Tells the hints what ended the last trace with this key."""
        last = next((entry for entry in self._entries if entry.key == lookup.key), None)
        if last is None or lookup.for_export or isinstance(last.trace, Untraced):
            return
        hints = self._hints
        for old, new in zip(last.shapes, lookup.inputs.shapes, strict=True):
            hints.note_shapes(old, new)
        hints.note_changes(dict(last.trace.state.changes()), last.calls)
        divergence = lookup.divergence
        if divergence and (divergence.calls or divergence.is_pinned or not lookup.failed_guard):
            kind = type(dict(self.model.named_modules()).get(divergence.module)).__name__
            hints.note_divergence(divergence, (kind, lookup.key), last.calls)
        elif guard := lookup.failed_guard:
            hints.note_failed_guard(guard, lookup.key, last.calls)

    def holds_for_one_row(self, made: Trace, inputs: Inputs) -> bool:
        """Whether the graph is also right for a batch of one row.

        A symbolic size is taken to be at least 2, so only a second trace can tell.
        """
        symbol, sizes = made.batching.symbol, made.sizes
        if symbol is None or made.batching.cross_batch_nodes:
            return False
        tensors = list(inputs.tensors)
        for index, axis in sizes.places(symbol):
            tensors[index] = tensors[index].narrow(axis, 0, 1)
        try:
            other = self._retrace(made, replace(inputs, tensors=tensors, given=None))
        except Exception:
            return False
        expected = _outline(made, sizes.vary(sizes.bind(inputs.tensors) or {}, {symbol.name: 1}))
        return isinstance(other, Trace) and _outline(other, other.sizes.hints) == expected

    def holds_in_other_mode(self, made: Trace, inputs: Inputs) -> bool:
        """Whether `train()` and `eval()` give the same graph."""
        flags = {module: module.training for module in self.model.modules()}
        try:
            self.model.train(not self.model.training)
            other = self._retrace(made, inputs)
        except Exception:
            return False
        finally:
            for module, flag in flags.items():
                module.training = flag
        if not isinstance(other, Trace):
            return False
        point = made.sizes.bind(inputs.tensors) or made.sizes.hints
        return listing(other.graph, other.sizes.hints) == listing(made.graph, point)

    def _retrace(self, made: Trace, inputs: Inputs) -> Trace | Untraced:
        """Traces for a comparison with `made`.

        Fixed sizes take half as long, but could change which modules are opaque.
        """
        return self._trace(
            inputs, None, StepSeed(), loss_only=False, for_export=True, fixed_sizes=not made.opaque
        )

    def replace_latest(self, untraced: Untraced) -> None:
        """Runs the model untraced where the latest trace held, which has proved of no use."""
        self._entries[0].trace = untraced
        self._entries[0].spec = None

    def expect(self, effects: Mapping[str, ObservedEffects]) -> None:
        """Until further notice, these modules have effects that their probes do not show."""
        self._hints.effects = effects

    def report_wrong_shape(self, path: str) -> None:
        """Drops all traces, since an opaque module returned a shape that no probe foresaw."""
        self._hints.wrong_shapes.add(path)
        self._entries.clear()

    def _trace(
        self,
        inputs: Inputs,
        loss_fn: Any,
        seed: StepSeed,
        loss_only: bool,
        for_export: bool,
        fixed_sizes: bool = False,
    ) -> ReplayableTrace | Untraced:
        request = TraceRequest(
            model=self.model,
            loss_fn=loss_fn,
            inputs=inputs,
            device=self.device,
            original_device=self.original_device,
            seed=seed,
            grad=torch.is_grad_enabled(),
            loss_only=loss_only,
            for_export=for_export,
        )
        hints = self._hints
        if for_export:
            hints = replace(hints, varying_numbers=set(), has_replicas=False)
        self.made += 1
        made = trace(request, hints, fixed_sizes)
        if isinstance(made, Untraced) and made.error:  # which may be the user's own mistake
            if self.original_device.type == "meta":
                self.unchecked_failure = made
                raise made.error
            if all(map(has_values, self.model.parameters())):
                request.run_for_real()
        return made


def _outline(made: Trace, point: SizePoint) -> list[Any]:
    """The calls that compute something, and the shapes that come out."""
    calls = (node for node in made.graph.nodes if (op := info(node).op) and not op.aliases)
    names = [node.target.__name__ for node in calls if not node.name.startswith(_VIEW_OR_COPY)]
    results = [leaf for leaf in made.results if isinstance(leaf, Node)]
    return names + [[evaluate(dim, point) for dim in value(node).shape] for node in results]
