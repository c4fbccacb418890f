"""Keeps the traces of one model, and hands one out only while everything it assumed holds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass, replace
from functools import partial
from inspect import getattr_static
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from fxpipe.absent import has_values
from fxpipe.randomness import StepSeed
from fxpipe.tracer.advice import Advice
from fxpipe.tracer.axes import check_stated
from fxpipe.tracer.graph import current_context, info, listing, value
from fxpipe.tracer.guards import failed_guard
from fxpipe.tracer.inputs import Inputs
from fxpipe.tracer.opaque import Effects
from fxpipe.tracer.recorder import ValueGuard
from fxpipe.tracer.sizes import Point, evaluate
from fxpipe.tracer.structure import identity
from fxpipe.tracer.subject import Subject
from fxpipe.tracer.trace import Trace, Untraced, trace
from fxpipe.tracer.values import Values, best_device
from fxpipe.transfers import Readback

CAPACITY = 16
_MAY_BE_FREE = ("contiguous", "reshape", "flatten")

# Is given a trace that may hold, the call's sizes, and whether a branch is still unchecked.
Meanwhile = Callable[[Trace, Point, bool], None]


@dataclass(eq=False)
class _Entry:
    trace: Trace | Untraced
    key: Any
    mode: Any  # the key, without the values of Python arguments
    constants: dict[Any, Any]  # those values, by their paths
    shapes: list[torch.Size]
    weights: list[Any]
    calls: int = 1


class Traces:
    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        batch_axes: Mapping[str, int | None],
        split: Container[str] = (),
        shards: bool = False,
        cuts: Collection[str] = (),
    ) -> None:
        self.model, self.device = model, device
        self.home = next((p.device for p in model.parameters()), device)
        self.made = 0
        self._advice = Advice(batch_axes, split, shards, cuts)
        self._entries: list[_Entry] = []  # the latest used first

    def get(
        self,
        inputs: Inputs,
        loss_fn: Callable[..., Any] | None,
        seed: StepSeed,
        loss_only: bool = False,
        for_export: bool = False,
    ) -> tuple[Trace | Untraced, Point]:
        """A trace that holds for this call, and the call's sizes.

        `for_export` keeps every Python argument as a constant of the graph.
        """
        if found := self.find(inputs, loss_fn, seed, loss_only, for_export):
            return found
        general = inputs if for_export else inputs.generalised(self._advice.numbers)
        purpose = self._purpose(inputs, loss_fn, loss_only, for_export)
        check_stated(inputs, self._advice.batch_axes)
        mode = tuple(inputs.names), tuple(inputs.constants), purpose
        last = next((entry for entry in self._entries if entry.mode == mode), None)
        hopeless = self._learn(last, general, seed) if last and not for_export else None
        general = inputs if for_export else inputs.generalised(self._advice.numbers)
        made = hopeless or self._trace(general, loss_fn, seed, loss_only, for_export)
        shapes = [tensor.shape for tensor in inputs.tensors if not tensor.is_nested]
        key = general.spec, general.twins, purpose
        entry = _Entry(made, key, mode, inputs.constants, shapes, _facts(made))
        self._entries = [entry, *self._entries[: CAPACITY - 1]]
        return made, made.sizes.hints if isinstance(made, Trace) else {}

    def find(
        self,
        inputs: Inputs,
        loss_fn: Callable[..., Any] | None,
        seed: StepSeed,
        loss_only: bool = False,
        for_export: bool = False,
        readback: Readback | None = None,
        meanwhile: Meanwhile | None = None,
    ) -> tuple[Trace | Untraced, Point] | None:
        """As `get`, among the traces that have been made.

        The guards' values come through `readback`, to which `meanwhile` may add for each candidate.
        """
        general = inputs if for_export else inputs.generalised(self._advice.numbers)
        key = general.spec, general.twins, self._purpose(inputs, loss_fn, loss_only, for_export)
        for entry in (entry for entry in self._entries if entry.key == key):
            if (point := self._check(entry, general, seed, readback, meanwhile)) is not None:
                entry.calls += 1
                self._entries.sort(key=lambda other: other is not entry)
                return entry.trace, point
        return None

    def _purpose(self, inputs: Inputs, loss_fn: Any, loss_only: bool, for_export: bool) -> Any:
        setting = current_context(self.device), torch.get_default_dtype(), self.model.training
        effects = tuple(self._advice.effects.values())
        return setting, identity(loss_fn), loss_only, for_export, inputs.kinds, effects

    def holds_for_one_row(self, made: Trace, inputs: Inputs) -> bool:
        """A symbolic size is taken to be at least 2, so only a second trace can tell."""
        symbol, sizes = made.batching.symbol, made.sizes
        if symbol is None or made.batching.middle:
            return False
        tensors = list(inputs.tensors)
        for index, axis in sizes.places(symbol):
            tensors[index] = tensors[index].narrow(axis, 0, 1)
        try:
            other = self._retrace(made, replace(inputs, tensors=tensors, given=None))
        except Exception:
            return False
        expected = _outline(
            made, sizes.vary(sizes.bind(inputs.tensors, ()) or {}, {symbol.name: 1})
        )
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
        point = made.sizes.bind(inputs.tensors, ()) or made.sizes.hints
        return listing(other.graph, other.sizes.hints) == listing(made.graph, point)

    def _retrace(self, made: Trace, inputs: Inputs) -> Trace | Untraced:
        """For comparison, at fixed sizes, which takes half as long. Sizes decide what is opaque."""
        return self._trace(inputs, None, StepSeed(), False, True, fixed=not made.opaque)

    def give_up(self, untraced: Untraced) -> None:
        """The latest trace turned out to be of no use."""
        self._entries[0].trace = untraced

    def expect(self, effects: Mapping[str, Effects]) -> None:
        """Until further notice, these modules have effects that their probes do not show."""
        self._advice.effects = effects

    def distrust(self, path: str) -> None:
        """An opaque module returned a shape that its probe did not foresee."""
        self._advice.irregular.add(path)
        self._entries.clear()

    def _trace(
        self,
        inputs: Inputs,
        loss_fn: Any,
        seed: StepSeed,
        loss_only: bool,
        for_export: bool,
        fixed: bool = False,
    ) -> Trace | Untraced:
        grad = torch.is_grad_enabled()
        subject = Subject(
            self.model, loss_fn, inputs, self.device, self.home, seed, grad, loss_only, for_export
        )
        made = trace(
            subject,
            replace(self._advice, variables={}, shards=False) if for_export else self._advice,
            fixed,
        )
        self.made += 1
        if isinstance(made, Untraced) and made.error:
            if self.home.type == "meta":
                raise made.error
            if all(map(has_values, self.model.parameters())):
                subject.rehearse()
        return made

    def _check(
        self,
        entry: _Entry,
        inputs: Inputs,
        seed: StepSeed,
        readback: Readback | None,
        meanwhile: Meanwhile | None,
    ) -> Point | None:
        made = entry.trace
        if isinstance(made, Untraced):
            return {}
        point = _bind(made, entry, inputs)
        if point is None or any(made.state.changes()) or _facts(made) != entry.weights:
            return None
        also = meanwhile and partial(meanwhile, made, point)
        failed = self._failed_guard(made, inputs, point, seed, readback, also)
        return point if failed is None else None

    def _failed_guard(
        self,
        made: Trace,
        inputs: Inputs,
        point: Point,
        seed: StepSeed,
        readback: Readback | None = None,
        meanwhile: Callable[[bool], None] | None = None,
    ) -> ValueGuard | None:
        """The first read that would give another value than it did."""
        device = best_device((g.node for g in made.guards), inputs.tensors, point, self.device)
        values = Values(made.weights, point, device, seed)
        values.known.update(zip(made.placeholders, inputs.tensors, strict=True))
        return failed_guard(made.guards, values, readback or Readback(), meanwhile)

    def _learn(self, last: _Entry, inputs: Inputs, seed: StepSeed) -> Untraced | None:
        """Finds what ended the last trace of this kind. Returns an `Untraced` if nothing helps."""
        advice, made = self._advice, last.trace
        now = inputs.constants | dict(zip(inputs.number_paths, inputs.numbers, strict=True))
        changed = [p for p, old in last.constants.items() if identity(old) != identity(now[p])]
        advice.numbers.update(p for p in changed if type(now[p]) in (int, float))
        for index, (old, new) in enumerate(zip(last.shapes, inputs.tensors, strict=False)):
            advice.varying |= {(index, a) for a, size in enumerate(old) if size != new.shape[a]}
        if any(not isinstance(now[path], (bool, type(None))) for path in changed):
            if advice.exhausted(("text", last.mode), last.calls, leniency=2):
                advice.numbers.update(path for path in changed if type(now[path]) is str)
            if advice.exhausted(("arguments", last.mode), last.calls, leniency=4):
                return Untraced("the model's Python arguments differ at every call")
        elif isinstance(made, Trace) and not changed:
            advice.note_changes(changes := dict(made.state.changes()), last.calls)
            point = None if changes or last.key[0] != inputs.spec else _bind(made, last, inputs)
            if not changes and point is None and [t.shape for t in inputs.tensors] == last.shapes:
                advice.distrust_variables(last.calls)
            if point is not None and (guard := self._failed_guard(made, inputs, point, seed)):
                advice.note_failed_guard(guard, last.mode, last.calls)
        return None


def _bind(made: Trace, entry: _Entry, inputs: Inputs) -> Point | None:
    symbolic = set(made.sizes.axes.values())
    fits = all(
        size == tensor.shape[axis] or (inputs.twins.get(index, index), axis) in symbolic
        for index, (shape, tensor) in enumerate(zip(entry.shapes, inputs.tensors, strict=True))
        for axis, size in enumerate(shape)
    )
    numbers = [n for n in inputs.numbers if not isinstance(n, str)]
    numbers += [cell.read().get(name) for cell, name in made.variables]
    kinds = [type(made.sizes.hints[symbol.name]) for symbol in made.sizes.numbers]
    fits &= [*map(type, numbers)] == kinds
    return made.sizes.bind(inputs.tensors, numbers) if fits else None


def _outline(made: Trace, point: Point) -> list[Any]:
    """The calls that compute something, and the shapes that come out."""
    calls = (node for node in made.graph.nodes if (op := info(node).op) and not op.aliases)
    names = [node.target.__name__ for node in calls if not node.name.startswith(_MAY_BE_FREE)]
    results = [leaf for leaf in made.results if isinstance(leaf, Node)]
    return names + [[evaluate(dim, point) for dim in value(node).shape] for node in results]


def _facts(made: Trace | Untraced) -> list[Any]:
    """What can change about weights and modules while they stay the same objects."""
    if isinstance(made, Untraced):
        return []
    weights = [(t.requires_grad, t.dtype, t.shape) for t in made.weights.values()]
    classes = list(map(type, made.modules))
    return [weights, classes, {kind: getattr_static(kind, "forward") for kind in set(classes)}]
