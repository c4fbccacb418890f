"""Works out a `CallSummary` by probing, for a call that fake tensors cannot run."""

from __future__ import annotations

import contextlib
import hashlib
import re
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product
from typing import Any

import torch
from torch.fx import Node

from fxpipe._torch import compat
from fxpipe._torch.remote_parameters import has_values
from fxpipe.ir.fake_tensors import dense_meta
from fxpipe.ir.graph import (
    CallSummary,
    InnerTensor,
    Untraceable,
    Work,
    current_context,
    info,
    value,
)
from fxpipe.ir.pytree import Constant, flatten, paths
from fxpipe.ir.sizes import Dim, SizePoint, SizeSymbols
from fxpipe.opaque.argument_check import InconsistentArguments
from fxpipe.opaque.declared.traced import declared_summary
from fxpipe.opaque.module import OpaqueModule
from fxpipe.opaque.probe import Arguments, Prober, ProbeRun, probe_sizes
from fxpipe.opaque.shape_inference import InferredShapes, ResultForm, ShapeInference
from fxpipe.state.containers import StateAddress


@dataclass(eq=False)
class ProbedOp(CallSummary):
    """What a call does, as far as running it shows."""

    injects_gradient: bool = False  # its backward pass gives a gradient even if it is given none


@dataclass(frozen=True)
class InferredOp:
    """All that the probes of one call have found."""

    op: CallSummary
    shapes: InferredShapes
    state_writes: set[StateAddress]
    mutated_tensors: set[Hashable]  # as in a `ProbeRun`
    keeps_graph: bool  # it stores a tensor that can be back-propagated from

    def constrain_sizes(self, sizes: SizeSymbols) -> None:
        """Restricts a trace to the sizes for which the inferred shapes hold."""
        for first, *others in self.shapes.varied:
            for other in others:
                sizes.equate(first, other)
        for symbol in self.shapes.fixed:
            sizes.equate(symbol, sizes.hints[symbol.name])


class OpInference:
    """Probes one call: twice on different data, at other sizes, and backwards."""

    def __init__(
        self,
        call: Callable[..., Any],
        arguments: Arguments,
        operands: Sequence[Node],
        prober: Prober,
        sizes: SizeSymbols,
    ) -> None:
        self._call = call
        self._arguments = arguments
        self._operands = operands
        self._prober = prober
        self._sizes = sizes
        self._shapes = ShapeInference(arguments, operands, sizes, self._probe)
        self._device = prober.device  # the first run chooses it
        self._runs: list[ProbeRun] = []

    def run(self, known: dict[Any, InferredOp], kind: Hashable = None) -> InferredOp:
        """Raises `Untraceable` if the call cannot be a node.

        Calls of one `kind` whose first runs agree to the bit share a result, which is cached in
        `known`. So the blocks of a deep model are probed once, and tested for mixing rows once.
        """
        if declared := declared_summary(self._call, self._arguments, self._operands, self._sizes):
            shapes = InferredShapes([meta.shape for meta in declared.outputs])
            return InferredOp(declared, shapes, set(), set(), keeps_graph=False)
        twin = self._twin_key(kind)
        if twin in known:
            return known[twin]
        with self._prober.state.sandbox():
            first = self._first_run()
            is_shareable = kind is not None and not (first.state_writes or first.has_effects)
            key = (kind, _digest(first)) if is_shareable else None
            if key in known:
                return known[key]
            base = {symbol.name: first.point[symbol.name] for symbol in self._shapes.symbols}
            second = self._probe(base, seed=1000)
            if ResultForm.of(first) != ResultForm.of(second):
                raise Untraceable("returns a shape that depends on its data")
            shapes = self._shapes.infer(second, base)
            backward = self._backward(second)
            if backward.has_external_effects or backward.state_writes:  # perhaps only as set-up
                backward = self._backward(first)
            typical = second
            if self._device != self._prober.device:  # dtypes and strides are the real device's
                typical = self._probe_on(self._prober.device, base, seed=0)
        op = self._describe_results([typical, first, second], shapes.shapes)
        self._describe_effects(op, first, second, backward)
        has_backward = any(meta.requires_grad for meta in op.outputs)
        if op.effects and has_backward and compat.checkpoint_region() is not None:
            raise Untraceable("has side effects inside a checkpoint")
        op.needs_accelerator = self._device.type != "cpu"
        op.shares = tuple(self._possible_aliases(op))
        op.saved = _saved_tensors(op, [run for run in self._runs if run.device == self._device])
        op.work = _work(op, self._runs)
        stored = flatten([*second.state_writes.values()])[0] if op.effects else ()
        inferred = InferredOp(
            op,
            shapes,
            state_writes={*first.state_writes, *second.state_writes},
            mutated_tensors=first.mutated_tensors | second.mutated_tensors,
            keeps_graph=any(tensor.requires_grad for tensor in stored),
        )
        if key and not op.effects and not inferred.state_writes:
            known[key] = inferred
            if twin:
                known[twin] = inferred
        return inferred

    def _twin_key(self, kind: Hashable) -> Hashable:
        """Equal for calls whose probes cannot differ, as all their tensors are made up alike."""
        if kind is None or any(map(self._has_true_value, self._operands)):
            return None
        numbers = self._call.numbers() if isinstance(self._call, OpaqueModule) else None
        return None if numbers is None else (kind, numbers)

    def _has_true_value(self, node: Node) -> bool:
        """Tells without computing it, which for the whole batch's mask would take much memory."""
        if node.op != "get_attr":
            return info(node).parameter_free
        weight = self._prober.real(node)
        return weight is not None and has_values(weight)

    def rerun(self, seed: int) -> ProbeRun:
        """After `run`: makes the call again at the smallest sizes, on a seed's data."""
        return self._probe_on(self._device, self._runs[0].point, seed)

    # Running

    def _first_run(self) -> ProbeRun:
        """With periodic weights in place of large ones, unless it fails on them or copies them."""
        periodic, cpu = self._prober.periodic_weights, torch.device("cpu")
        weights = (self._prober.real(node) for node in self._operands if node.op == "get_attr")
        if periodic.enabled and any(w is not None and periodic.replaces(w, cpu) for w in weights):
            before = self._prober.state.snapshot()
            with contextlib.suppress(Exception):
                run = self._cheapest_run()
                if periodic.enabled:
                    return run
            periodic.disable()
            self._runs.clear()
            self._prober.state.restore(before)
        return self._cheapest_run()

    def _cheapest_run(self) -> ProbeRun:
        """Finds the smallest sizes at which the call runs, on the CPU or else on the accelerator.

        If a call of its kind has needed the accelerator, what worked for that one is tried first.
        """
        small = probe_sizes(self._operands, self._shapes.symbols, self._sizes.point({}))
        few_rows = dict(islice(small.items(), 1))
        choices = [small | dict.fromkeys(few_rows, 2), small, few_rows, {}]
        distinct = [i for i, sizes in enumerate(choices) if sizes not in choices[:i]]
        *settings, last_resort = ((device, i) for i in distinct for device in self._prober.devices)
        kind = self._call.kind() if isinstance(self._call, OpaqueModule) else self._call
        if known := self._prober.known_settings.get(kind):
            settings = list(dict.fromkeys([known, *settings]))
        out_of_range = set()  # choices at which an index would do harm on an accelerator
        for device, choice in settings:
            if choice in out_of_range:
                continue
            self._device = device
            try:
                run = self._probe(choices[choice])
                break
            except Exception as error:
                if _is_bad_index(error):
                    out_of_range.add(choice)
        else:
            self._device, choice = last_resort
            try:
                run = self._probe(choices[choice])
            except InconsistentArguments as error:  # the module around it computes them for real
                raise Untraceable(str(error)) from None
        if kind and self._device.type != "cpu":
            self._prober.known_settings[kind] = self._device, choice
        return run

    def _probe(self, sizes: SizePoint, seed: int = 0) -> ProbeRun:
        """Runs the call on the chosen device, with some symbols at other values."""
        self._runs.append(self._probe_on(self._device, sizes, seed))
        return self._runs[-1]

    def _probe_on(self, device: torch.device, sizes: SizePoint, seed: int) -> ProbeRun:
        """If a kernel may not be given the sampled inputs, tries again with indices clamped."""
        prober, point = self._prober, self._sizes.point(sizes)
        operands = enumerate(self._operands)
        inputs = {node: prober.sample(node, point, seed + i, device) for i, node in operands}
        dtype = current_context(prober.device).autocast
        run = ProbeRun(point, inputs, device)
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            with contextlib.suppress(InconsistentArguments):
                return prober.run(self._call, self._arguments, run)
            inputs = prober.check_arguments(self._arguments, run).clamped()
            return prober.run(self._call, self._arguments, ProbeRun(point, inputs, device))

    def _backward(self, forward: ProbeRun) -> ProbeRun:
        """Back-propagates zeros, which shows what hooks do and what gradient the call adds."""
        periodic = self._prober.periodic_weights
        roots = [tensor for tensor in forward.outputs if tensor.requires_grad]
        sources = [t for t in forward.inputs.values() if t.requires_grad and t not in periodic]
        zeros = [torch.zeros_like(root) for root in roots]
        grad = partial(torch.autograd.grad, roots, sources, zeros, allow_unused=True)
        backward = ProbeRun(forward.point, {}, forward.device)
        if roots and sources:
            with contextlib.suppress(Exception):
                self._prober.run(grad, ((), {}), backward)
        return backward

    # Summarising

    def _describe_results(
        self, runs: list[ProbeRun], shapes: Sequence[tuple[Dim, ...]]
    ) -> ProbedOp:
        """The results, with dtypes and strides from the first run, and the writes to inputs."""
        tensors, spec = flatten(runs[0].result)
        if any(isinstance(leaf, Constant) and leaf.value is not None for _, leaf in paths(spec)):
            raise Untraceable("returns a Python value that may differ between steps")
        # Whether a result has a gradient may depend on the data, so any that could is taken to.
        has_grad = torch.is_grad_enabled() and any(value(n).requires_grad for n in self._operands)
        outputs = [
            dense_meta(shape, t, t.requires_grad or (has_grad and t.is_floating_point()))
            for shape, t in zip(shapes, tensors, strict=True)
        ]
        written = {node for run in runs for node in run.input_writes}
        return ProbedOp(
            spec,
            tuple(outputs),
            writes=tuple(i for i, node in enumerate(self._operands) if node in written),
            random=any(run.random for run in runs),
        )

    def _describe_effects(
        self, op: ProbedOp, first: ProbeRun, second: ProbeRun, backward: ProbeRun
    ) -> None:
        # A cache that the first run fills is no lasting effect, and neither is a tensor that every
        # run stores alike, such as a normalised weight.
        lasting = [
            item
            for address, item in second.state_writes.items()
            if not all(
                _are_equal_tensors(first.state_writes.get(address), run.state_writes.get(address))
                for run in self._runs
            )
        ]
        in_forward = second.has_external_effects or not all(map(_is_weight_list, lasting))
        in_backward = backward.has_external_effects or bool(backward.state_writes)
        has_python_effects = in_forward or in_backward
        op.effects = has_python_effects or second.has_effects or bool(lasting)
        op.only_tensor_effects = op.effects and not has_python_effects
        op.injects_gradient = any(g.to_dense().nan_to_num(0, 0, 0).any() for g in backward.outputs)

    def _possible_aliases(self, op: CallSummary) -> Iterator[tuple[int, int]]:
        """The (output, operand) pairs that may share memory.

        A module that skips itself at random, as under LayerDrop, may return its input in a later
        step. So for a call that is random or has effects, every pair of equal shapes counts.
        """
        for (i, output), (j, node) in product(enumerate(op.outputs), enumerate(self._operands)):
            was_seen = any((i, node) in run.aliases for run in self._runs)
            has_same_shape = [*map(self._sizes.resolve, value(node).shape)] == [*output.shape]
            may_skip = (op.effects or op.random) and has_same_shape and node.op != "get_attr"
            if was_seen or may_skip:
                yield i, j


def _is_bad_index(error: Exception) -> bool:
    """Some of torch's kernels raise a `RuntimeError` for one."""
    return isinstance(error, IndexError) or bool(re.search("out of (bounds|range)", str(error)))


def _digest(run: ProbeRun) -> Hashable:
    """Equal for runs that made the same ATen calls and returned the same bits."""
    values = hashlib.sha256()
    for tensor in run.outputs:
        dense = tensor.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format)
        values.update(dense.flatten().view(torch.uint8).numpy().tobytes())
    return run.aten_calls, repr(ResultForm.of(run)), values.digest()


def _saved_tensors(op: CallSummary, runs: list[ProbeRun]) -> tuple[InnerTensor, ...]:
    """The bytes kept for the backward pass, which are taken to grow as the first result does."""
    if not op.outputs:
        return ()
    samples = sorted((run.outputs[0].numel(), run.kept_bytes) for run in runs if run.outputs)
    (fewest, least_bytes), (most, most_bytes) = samples[0], samples[-1]
    per_element = (most_bytes - least_bytes) // (most - fewest) if most > fewest else 0
    if per_element <= 0:
        return ()
    return (InnerTensor(-1, (*op.outputs[0].shape, per_element), torch.uint8),)


def _work(op: CallSummary, runs: list[ProbeRun]) -> Work | None:
    """The work of the largest run, if it was seen to multiply by a weight."""
    run = max(runs, key=lambda each: each.work.flops)
    data = [(value(n).shape, t.numel()) for n, t in run.inputs.items() if n.op != "get_attr"]
    data += [(meta.shape, t.numel()) for meta, t in zip(op.outputs, run.outputs, strict=False)]
    shape, elements = max(data, key=lambda each: each[1], default=((), 0))
    is_known = run.work.layer_flops and elements
    return replace(run.work, shape=shape, elements=elements) if is_known else None


def _is_weight_list(item: Any) -> bool:
    """Whether it lists parameters, as a recurrent layer does anew whenever they are swapped."""
    if not isinstance(item, list) or not item:
        return False
    parts = (part() if isinstance(part, weakref.ref) else part for part in item)
    return all(isinstance(part, torch.nn.Parameter) for part in parts)


def _are_equal_tensors(a: Any, b: Any) -> bool:
    return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.equal(b)
