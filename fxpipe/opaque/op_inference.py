"""Finds the shapes that an opaque call returns, as expressions, by probing it at several sizes."""

from __future__ import annotations

import contextlib
import hashlib
import re
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from typing import Any

import sympy
import torch
from torch.fx import Node

from fxpipe.ir.fake_tensors import dense_meta
from fxpipe.ir.graph import CallSummary, InnerTensor, Untraceable, current_context, leaves_of, value
from fxpipe.ir.pytree import Constant, flatten, paths
from fxpipe.ir.sizes import Dim, SizePoint, SizeSymbols, SymbolicSize, evaluate, symbols_in
from fxpipe.opaque.argument_check import InconsistentArguments
from fxpipe.opaque.module import OpaqueModule
from fxpipe.opaque.probe import Prober, ProbeRun, probe_sizes
from fxpipe.state.containers import StateAddress

Tied = tuple[sympy.Symbol, ...]  # sizes that the call needs to be equal


@dataclass(eq=False)
class ProbedOp(CallSummary):
    """What a call does, as far as running it shows."""

    only_tensor_effects: bool = False  # it has `effects`, but none on Python state or outside
    injects_gradient: bool = False  # its backward pass gives a gradient even if it is given none


@dataclass(frozen=True)
class InferredOp:
    op: CallSummary
    groups: Sequence[Tied]  # the sizes that it was seen to generalise over
    fixed: Sequence[sympy.Symbol]  # and the others
    changes: set[StateAddress]  # Python state that it writes
    keeps_graph: bool  # whether it stores a tensor that can be back-propagated from
    mutated_tensors: set[Hashable]  # as in a `ProbeRun`

    def constrain_sizes(self, sizes: SizeSymbols) -> None:
        for first, *others in self.groups:
            for other in others:
                sizes.equate(first, other)
        for symbol in self.fixed:
            sizes.equate(symbol, sizes.hints[symbol.name])


class OpInference:
    def __init__(
        self,
        call: Callable[..., Any],
        arguments: Any,
        operands: Sequence[Node],
        prober: Prober,
        sizes: SizeSymbols,
    ) -> None:
        self.call, self.arguments, self.operands = call, arguments, operands
        self.prober, self.sizes = prober, sizes
        self.given = [sizes.resolve(dim) for node in operands for dim in value(node).shape]
        self.given += [sizes.resolve(size.expr) for size in leaves_of(arguments, SymbolicSize)]
        self.device = prober.device
        self.trials: list[ProbeRun] = []
        self.free = [symbol for symbol in sizes.axes if symbol in symbols_in(self.given)]

    def run(self, known: dict[Any, InferredOp], kind: Hashable = None) -> InferredOp:
        """Calls of one `kind` whose first trials agree to the bit share a finding, as the blocks of
        a deep model do. Rows are then tested once, too, since they share its `CallSummary`."""
        with self.prober.state.sandbox():
            first = self._first_trial()
            is_plain = kind is not None and not (first.changes or first.effects)
            twins = (kind, _digest(first)) if is_plain else None
            if twins in known:
                return known[twins]
            base = {symbol.name: first.point[symbol.name] for symbol in self.free}
            again = self._trial(base, seed=1000)
            if _form(first) != _form(again):
                raise Untraceable("returns a shape that depends on its data")
            groups, fixed, shapes = self._generalise(again, base)
            backward = self._backward(again)
            if backward.reaches_outside or backward.changes:  # perhaps only to set itself up
                backward = self._backward(first)
            typical = again
            if self.device != self.prober.device:  # dtypes and strides are the real device's
                typical = self._run(base, 0, self.prober.device)
        # A cache that the first run fills is no lasting effect, and neither is a tensor that every
        # run stores alike, such as a normalised weight.
        lasting = [
            again.changes[address]
            for address in again.changes
            for trial in self.trials
            if not _is_same_tensor(first.changes.get(address), trial.changes.get(address))
        ]
        op = _summarise([typical, first, again], shapes, self.operands)
        in_python = again.reaches_outside or not all(map(_lists_weights, lasting))
        in_python |= backward.reaches_outside or bool(backward.changes)
        op.effects = effects = in_python or again.effects or bool(lasting)
        op.only_tensor_effects = effects and not in_python
        op.injects_gradient = any(g.to_dense().nan_to_num(0, 0, 0).any() for g in backward.outputs)
        op.needs_accelerator = self.device.type != "cpu"
        op.shares = tuple(self._sharing(op))
        op.saved = _saved(op, [trial for trial in self.trials if trial.device == self.device])
        kept = flatten([*again.changes.values()])[0] if effects else ()
        keeps_graph = any(tensor.requires_grad for tensor in kept)
        changes, mutated_tensors = (
            {*first.changes, *again.changes},
            first.mutated_tensors | again.mutated_tensors,
        )
        finding = InferredOp(op, groups, fixed, changes, keeps_graph, mutated_tensors)
        if twins and not effects and not finding.changes:
            known[twins] = finding
        return finding

    def _first_trial(self) -> ProbeRun:
        """With stand-ins for large weights, unless the call fails on them or copies them."""
        stand_ins, cpu = self.prober.stand_ins, self.prober.devices[0]
        weights = (self.prober.real(node) for node in self.operands if node.op == "get_attr")
        if stand_ins.suffice and any(w is not None and stand_ins.replaces(w, cpu) for w in weights):
            before = self.prober.state.snapshot()
            with contextlib.suppress(Exception):
                trial = self._cheapest_trial()
                if stand_ins.suffice:
                    return trial
            stand_ins.suffice, self.trials = False, []
            self.prober.state.restore(before)
        return self._cheapest_trial()

    def _cheapest_trial(self) -> ProbeRun:
        """Finds the smallest sizes at which the call runs, on the CPU or else on the accelerator.

        If a call of its kind has needed the accelerator, what served that one is tried first.
        """
        small = probe_sizes(self.operands, self.free, self.sizes.point({}))
        few_rows = dict(islice(small.items(), 1))
        choices = [small | dict.fromkeys(few_rows, 2), small, few_rows, {}]
        distinct = [i for i, sizes in enumerate(choices) if sizes not in choices[:i]]
        *options, last = ((device, i) for i in distinct for device in self.prober.devices)
        kind = self.call.kind() if isinstance(self.call, OpaqueModule) else self.call
        known = self.prober.settings.get(kind)
        out_of_range = set()  # sizes at which an index would do harm on an accelerator
        for self.device, choice in dict.fromkeys([known, *options] if known else options):
            if choice in out_of_range:
                continue
            try:
                trial = self._trial(choices[choice])
                break
            except Exception as error:
                if _is_bad_index(error):
                    out_of_range.add(choice)
        else:
            self.device, choice = last
            try:
                trial = self._trial(choices[choice])
            except InconsistentArguments as error:  # the module around it computes them for real
                raise Untraceable(str(error)) from None
        if kind and self.device.type != "cpu":
            self.prober.settings[kind] = self.device, choice
        return trial

    def _backward(self, trial: ProbeRun) -> ProbeRun:
        """Back-propagates zeros, which shows what hooks do and what gradient the call adds."""
        stand_ins, roots = self.prober.stand_ins, [t for t in trial.outputs if t.requires_grad]
        sources = [t for t in trial.inputs.values() if t.requires_grad and t not in stand_ins]
        zeros = [torch.zeros_like(root) for root in roots]
        grad = partial(torch.autograd.grad, roots, sources, zeros, allow_unused=True)
        backward = ProbeRun(trial.point, {}, trial.device)
        if roots and sources:
            with contextlib.suppress(Exception):
                self.prober.run(grad, ((), {}), backward)
        return backward

    def _sharing(self, op: CallSummary) -> Iterator[tuple[int, int]]:
        """A module that skips itself at random may return its input on a day that no probe saw."""
        for (i, output), (j, node) in product(enumerate(op.outputs), enumerate(self.operands)):
            seen = any((i, node) in trial.aliases for trial in self.trials)
            alike = [*map(self.sizes.resolve, value(node).shape)] == [*output.shape]
            if seen or ((op.effects or op.random) and alike and node.op != "get_attr"):
                yield i, j

    def _generalise(self, trial: ProbeRun, base: SizePoint) -> tuple[list[Tied], list[Any], Any]:
        """Over every size if possible; else over the first alone; else over none."""
        if not any(_form(trial)[1]):  # only scalars, as from a loss
            return [], [], _form(trial)[1]
        hints = self.sizes.hints
        for wanted in (self.free, self.free[:1], []):
            real = {s.name: hints[s.name] for s in self.free if s not in wanted}
            if not real.items() <= base.items():
                base = {**base, **real}
                trial = self._trial(base)
            varied = dict(self._variations(trial, base, wanted))
            fixed = [s for s in self.free if not any(s in group for group in varied)]
            shapes = _fit_shapes([trial, *varied.values()], self.given, [g[0] for g in varied])
            if shapes is not None and all(base[s.name] == hints[s.name] for s in fixed):
                return list(varied), fixed, shapes
        raise AssertionError("one run always explains itself")

    def _variations(
        self, trial: ProbeRun, base: SizePoint, wanted: Sequence[sympy.Symbol]
    ) -> Iterator[tuple[Tied, ProbeRun]]:
        """Changes one size at a time, with those of equal length if it cannot change alone."""
        hints, axes, left = self.sizes.hints, self.sizes.axes, list(self.free)
        for symbol in (symbol for symbol in wanted if symbol in left):
            equal = [s for s in left if s != symbol and hints[s.name] == hints[symbol.name]]
            same_axis = [s for s in equal if axes[s][1] == axes[symbol][1]]
            # A short list of lengths may raise no error, so a vector goes along from the start.
            vectors = [s for s in same_axis if self._is_vector(s) or self._is_vector(symbol)]
            company = dict.fromkeys(
                [tuple(vectors), (), tuple(same_axis), *((s,) for s in equal), tuple(equal)]
            )
            size = base[symbol.name]
            larger, smaller = (size + 3, size * 2), [n for n in (size // 2, size - 1) if n > 1]
            for others, other in (*product(company, larger), *product(company, smaller)):
                group = symbol, *others
                changed = self._try({**base, **{s.name: other for s in group}})
                if changed and _form(changed)[0] == _form(trial)[0]:
                    left[:] = [s for s in left if s not in group]
                    yield group, changed
                    break

    def _is_vector(self, symbol: sympy.Symbol) -> bool:
        shapes = (tuple(map(self.sizes.resolve, value(node).shape)) for node in self.operands)
        return (symbol,) in shapes

    def _trial(self, changes: SizePoint, seed: int = 0) -> ProbeRun:
        self.trials.append(self._run(changes, seed, self.device))
        return self.trials[-1]

    def _run(self, changes: SizePoint, seed: int, device: torch.device) -> ProbeRun:
        point, sample = self.sizes.point(changes), self.prober.sample
        inputs = {n: sample(n, point, seed + i, device) for i, n in enumerate(self.operands)}
        dtype = current_context(self.prober.device).autocast
        trial = ProbeRun(point, inputs, device)
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            with contextlib.suppress(InconsistentArguments):
                return self.prober.run(self.call, self.arguments, trial)
            inputs = self.prober.consistency(self.arguments, trial).clamped()
            return self.prober.run(self.call, self.arguments, ProbeRun(point, inputs, device))

    def _try(self, changes: SizePoint) -> ProbeRun | None:
        with contextlib.suppress(Exception):
            return self._trial(changes)
        return None


def _is_bad_index(error: Exception) -> bool:
    """Some of torch's kernels raise a `RuntimeError` for one."""
    return isinstance(error, IndexError) or bool(re.search("out of (bounds|range)", str(error)))


def _digest(trial: ProbeRun) -> Hashable:
    values = hashlib.sha256()
    for tensor in trial.outputs:
        dense = tensor.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format)
        values.update(dense.flatten().view(torch.uint8).numpy().tobytes())
    return trial.steps, repr(_form(trial)), values.digest()


def _saved(op: CallSummary, trials: list[ProbeRun]) -> tuple[InnerTensor, ...]:
    """The bytes that a call keeps inside, which are taken to grow as its first result does."""
    seen = sorted((t.outputs[0].numel(), t.kept_bytes) for t in trials if t.outputs)
    if not op.outputs or seen[0][0] == seen[-1][0]:
        return ()
    each = (seen[-1][1] - seen[0][1]) // (seen[-1][0] - seen[0][0])
    return (InnerTensor(-1, (*op.outputs[0].shape, each), torch.uint8),) if each > 0 else ()


def _lists_weights(item: Any) -> bool:
    """As a recurrent layer does anew whenever it is lent other weights."""
    if not isinstance(item, list) or not item:
        return False
    parts = (part() if isinstance(part, weakref.ref) else part for part in item)
    return all(isinstance(part, torch.nn.Parameter) for part in parts)


def _is_same_tensor(a: Any, b: Any) -> bool:
    return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.equal(b)


def _form(trial: ProbeRun) -> tuple[Any, list[tuple[int, ...]]]:
    tensors, spec = flatten(trial.result)
    return [path for path, _ in paths(spec)], [tuple(tensor.shape) for tensor in tensors]


def _fit_shapes(
    trials: list[ProbeRun], given: list[Dim], free: Sequence[sympy.Symbol]
) -> list[tuple[Dim, ...]] | None:
    """Explains each size as a constant, one of the inputs' sizes, or a product of symbols."""

    def fit(seen: tuple[int, ...]) -> Dim | None:
        scaling = [
            symbol
            for symbol in free
            for trial, size in zip(trials, seen, strict=True)
            if trial.point[symbol.name] != trials[0].point[symbol.name] and size != seen[0]
        ]
        product = sympy.Mul(*scaling)
        product *= seen[0] // evaluate(product, trials[0].point)
        for dim in (seen[0], *given, product):
            if all(evaluate(dim, t.point) == n for t, n in zip(trials, seen, strict=True)):
                return dim
        return None

    forms = [_form(trial)[1] for trial in trials]
    if len({tuple(map(len, form)) for form in forms}) > 1:
        return None
    per_output = zip(*forms, strict=True)
    shapes = [tuple(map(fit, zip(*seen, strict=True))) for seen in per_output]
    return None if any(None in shape for shape in shapes) else shapes


def _summarise(trials: list[ProbeRun], shapes: Any, operands: Sequence[Node]) -> ProbedOp:
    tensors, spec = flatten(trials[0].result)
    if any(isinstance(end, Constant) and end.value is not None for _, end in paths(spec)):
        raise Untraceable("returns a Python value that may differ between steps")
    # Whether a result has a gradient may depend on the data, so any that could is taken to.
    learns = torch.is_grad_enabled() and any(value(node).requires_grad for node in operands)
    outputs = [
        dense_meta(shape, tensor, tensor.requires_grad or (learns and tensor.is_floating_point()))
        for shape, tensor in zip(shapes, tensors, strict=True)
    ]
    return ProbedOp(
        spec,
        tuple(outputs),
        writes=tuple(i for i, node in enumerate(operands) if any(node in t.writes for t in trials)),
        random=any(trial.random for trial in trials),
    )
