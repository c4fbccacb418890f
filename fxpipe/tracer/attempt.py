"""One run of the model on fake tensors, which also finds the modules that must be opaque."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from fxpipe._torch import compat
from fxpipe.ir.evaluator import NodeEvaluator
from fxpipe.ir.fake_tensors import FakeTensorRunner, dense_meta
from fxpipe.ir.graph import (
    LOSS,
    ROOT,
    Untraceable,
    ancestors,
    info,
    inputs_of,
    is_random_node,
    value,
    where,
)
from fxpipe.ir.pytree import Constant, TreeSpec, fingerprint, flatten, paths, unflatten
from fxpipe.ir.rematerialization import outgrows_inputs
from fxpipe.ir.sizes import SizePoint, SymbolicSize, evaluate, expression
from fxpipe.opaque.module import ObservedEffects, OpaqueModule
from fxpipe.opaque.op_inference import InferredOp, ProbedOp
from fxpipe.opaque.probe import Prober, resize
from fxpipe.state.call_monitor import line_of
from fxpipe.state.containers import StateAddress, VolatileSentinel
from fxpipe.tracer.proxy import Proxy
from fxpipe.tracer.recorder import LongLoop, Recorder
from fxpipe.tracer.replay.tape import (
    KEEPS,
    RETURNS,
    ArgumentSite,
    OpaqueCallKey,
    leaves_by_path,
    returned_tensors,
    with_symbols,
)
from fxpipe.tracer.request import TraceRequest, call_model, call_plainly
from fxpipe.tracer.shortcuts import CallStack

_PINS_THE_BATCH = "uses the batch size as a Python number"
MOST_CALLS = 1024  # that one run of a module makes itself, not counting its submodules' own


@dataclass
class RestartState:
    """What the attempts so far have found out."""

    opaque: dict[str, str] = field(default_factory=dict)  # module path -> why
    volatile: set[StateAddress] = field(default_factory=set)  # state that opaque modules write
    suspects: set[StateAddress] = field(default_factory=set)  # state whose writers cannot be traced
    needs_logits: bool = False  # the loss reads them elsewhere too, so a head must stay whole
    irregular: Collection[str] = ()  # opaque modules whose shapes belied their probes
    varying: Collection[ArgumentSite] = ()  # numbers that the graph takes as they come
    unstable: Collection[str] = ()  # modules that keep making other calls
    loops: set[type] = field(default_factory=set)  # classes of modules that make too many calls
    unrolls: bool = False  # those cannot be opaque, so they are traced however long it takes
    cuts: Collection[str] = ()  # modules that begin stages, so a loop around one is unrolled too
    probed: set[Any] = field(default_factory=set)  # functions with no form for symbolic sizes
    effects: Mapping[str, ObservedEffects] = field(
        default_factory=dict
    )  # that no probe shows, by module
    findings: dict[Any, InferredOp] = field(default_factory=dict)
    declined: Collection[CallStack] | None = None  # checks that are told "fake"; None for all

    def copy(self, **changes: Any) -> RestartState:
        """For attempts that may be thrown away. Only what probes find is shared with them."""
        own = {name: copy(item) for name, item in vars(self).items() if name != "findings"}
        return replace(self, **own | changes)


class TraceAttempt:
    def __init__(
        self, subject: TraceRequest, prober: Prober, lessons: RestartState, fakes: FakeTensorRunner
    ) -> None:
        self.subject, self.lessons, self.state = subject, lessons, prober.state
        self.recorder = Recorder(subject.weights, prober, lessons.findings, fakes, lessons.varying)
        self._values = NodeEvaluator(
            self.recorder.builder.weights, self.recorder.symbols.hints, subject.device, subject.seed
        )
        self.prober, prober.real = prober, self._values.of
        prober.resized, prober.symbols = self._resized, fakes.symbols
        self.recorder.heads = [] if subject.loss_only and not lessons.needs_logits else None
        self.recorder.fuses = not subject.for_export
        self.recorder.fake_checks.declined = lessons.declined
        self.recorder.probed, self._probed = lessons.probed, len(lessons.probed)
        self.learnt = False  # if so, part of this run was made on wrong assumptions
        self.writes = self.recorder.writes
        self.changes: set[StateAddress] = set()  # those of its writes that a replay would get wrong
        self.kept: list[Node] = []  # the tensors that it stores in Python state
        self.finished = self.healed = self.cached_noise = False
        self.placeholders: list[Node] = []
        self.returns: list[tuple[str, list[Node]]] = []  # of each module call, as it ended
        self.pinned: str | None = None  # what fixed the size of the first input's first axis

    def run(self, symbolic: Callable[[int, int], bool]) -> None:
        """`symbolic(input, axis)` says which sizes the graph should generalise over."""
        try:
            self._run(symbolic)
        except LongLoop as loop:  # It has pinned its length, at which a probe would be as slow.
            self.lessons.loops.add(type(self.subject.modules[loop.args[0]]))
            self.learnt = True
        finally:
            self._release()

    @property
    def outputs(self) -> list[Node]:
        """The tensors that the caller reads, or that the model keeps."""
        read = [self.loss] if self.subject.loss_only else self.results
        leaves = *read, *self.updates.values(), *self.kept
        return [leaf for leaf in leaves if isinstance(leaf, Node)]

    def _resized(self, node: Node, point: SizePoint) -> Tensor | None:
        """A large value at a probe's sizes, without computing it at the real ones.

        It follows from resized inputs, on the CPU, where a bad index does no harm.
        """
        if not outgrows_inputs(node, self.recorder.symbols.hints):
            return None
        weights, cpu = self.recorder.builder.weights, torch.device("cpu")
        values = NodeEvaluator(weights, point, cpu, self.subject.seed)
        with suppress(Exception):
            for source in inputs_of(node):
                lengths = [evaluate(dim, point) for dim in value(source).shape]
                values.known[source] = resize(self._values.known[source], lengths)
            return values.of(node)
        return None

    def _release(self) -> None:
        """Finds the handles that the model has kept. One that needs no parameter turns real, since
        it may be in a cache that cannot be undone, as `lru_cache` is."""
        recorder = self.recorder
        self.writes.start = {}
        is_final = self.finished and not self.learnt
        held = recorder.builder.release(self.writes.holders if is_final else None)
        held.sort(key=lambda pair: pair[0].tape_index)
        if is_final:
            kept = [(handle, tracked) for handle, tracked in held if handle.tape_index >= 0]
            self.kept = [recorder.builder.node(tracked) for _, tracked in kept]
            recorder.writer.note(KEEPS, [handle.tape_index for handle, _ in kept], ROOT)
            self._check_histories([handle for handle, _ in kept])
            needed = ancestors(self.outputs)
            if any(head.must_stay_whole(needed) for head in recorder.heads or ()):
                self.lessons.needs_logits = self.learnt = True
        for handle, tracked in held:
            node = tracked.node
            with suppress(Exception):  # the attempt may have ended because this value fails
                if node.op == "call_function" and (real := self._values.of(node)) is not None:
                    handle.become(real.detach().clone())
                    self.healed = True
                    self.cached_noise |= any(map(is_random_node, ancestors([node])))

    def _check_histories(self, kept: list[Proxy]) -> None:
        """A kept tensor is a copy beside the graph. Its gradient is not that of what the model went
        on with, and after `train_step` it has none, though a later step may use a weight by it."""
        tensors = [node for node in self.results if isinstance(node, Node)]
        readers = [] if self.subject.loss_only else [*tensors, *self.kept]
        on_the_way = ancestors(source for node in readers for source in node.all_input_nodes)
        for handle, node in zip(kept, self.kept, strict=True):
            is_computed = value(node).requires_grad and node.op == "call_function"
            if is_computed and (node in on_the_way or not inputs_of(node)):
                if handle.tape_index not in self.writes.holders:
                    raise Untraceable("keeps a tensor that has a gradient")
                self.changes |= self.writes.holders[handle.tape_index]

    def _run(self, symbolic: Callable[[int, int], bool]) -> None:
        recorder, subject, inputs = self.recorder, self.subject, self.subject.inputs
        handles: list[Tensor] = []
        for index in range(len(inputs.tensors)):
            twin = inputs.twins.get(index)
            handles.append(self._input(index, symbolic) if twin is None else handles[twin])
            self.placeholders.append(recorder.track(handles[-1]).node)
        given = unflatten(inputs.spec, handles)
        before = fingerprint(given)
        self.state.hide_volatile(self.lessons.volatile)
        self.writes.start = self.state.snapshot()
        try:
            with recorder.recording():
                output, loss = call_model(self.enter, subject.model, subject.loss_fn, given)
            captured = (each.tensor for each in recorder.writer.tape.captured.values())
            wrong = self.writes.finish(captured, recorder.shards)
            self.changes = self.writes.written if subject.for_export else wrong
        finally:
            self.state.reveal_volatile()
        if fingerprint(given) != before:
            raise Untraceable("changes an object that it is passed")

        recorder.builder.check_no_aliases()
        leaves, self.output = flatten(output)
        if _is_poisoned(self.output):
            raise Untraceable("returns a Python value that changes from step to step")
        self.results = [self._result(leaf) for leaf in leaves]
        self.loss = self._result(loss) if isinstance(loss, Tensor) else None
        self.learnt |= len(self.lessons.probed) > self._probed
        final = map(self._result, handles)
        self.updates = {i: n for i, n in enumerate(final) if n is not self.placeholders[i]}
        recorder.writer.note(
            RETURNS, returned_tensors([] if subject.loss_only else leaves, loss), ROOT
        )
        recorder.writer.tape.overrides = recorder.monitor.overrides
        self.finished = True

    def _input(self, index: int, symbolic: Callable[[int, int], bool]) -> Tensor:
        tensor, symbols = self.subject.inputs.tensors[index], self.recorder.symbols
        if tensor.layout != torch.strided or tensor.is_nested:
            raise Untraceable("is passed a sparse or nested tensor")
        shape = [
            expression(symbols.new(size, index, axis))
            if size > 1 and symbolic(index, axis)
            else size
            for axis, size in enumerate(tensor.shape)
        ]
        meta = dense_meta(shape, tensor, tensor.requires_grad)
        handle = self.recorder.builder.input(self.subject.inputs.names[index], meta)
        self._values.known[self.recorder.track(handle).node] = tensor
        self.recorder.writer.number(handle)
        return handle

    def _result(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self.recorder.builder.node(self.recorder.track(leaf))
        return SymbolicSize(expression(leaf))

    def enter(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for every module's `__call__`, and for `loss_fn`."""
        recorder, call = self.recorder, partial(call_plainly, callee)
        if not recorder.is_recording():
            return call(*args, **kwargs)
        path = self.subject.paths.get(id(callee), LOSS)
        recorder.writer.tape.modules.add(path)
        if path not in self.lessons.opaque:
            self._check_suspects()
            try:
                with self._inside(path, type(callee)):
                    result = self._trace(path, callee, partial(call, *args, **kwargs))
                    return self._noted(path, result)
            except (Untraceable, Exception) as error:
                self._give_up_on(path, error)

        def record(values: dict[Any, Any]) -> Any:
            return self._call_opaque(path, callee, *with_symbols((args, kwargs), values))

        with recorder.aside():
            func, values = OpaqueCallKey.of(callee, (args, kwargs)), leaves_by_path((args, kwargs))
            result = recorder.taped(func, record, values)
            recorder.writer.tape.opaque.add(id(callee))
            self.writes.note_untraced_call(func, callee, *values.values())
            return self._noted(path, result)

    @contextmanager
    def _inside(self, path: str, kind: type) -> Iterator[None]:
        recorder, is_needed = self.recorder, path == LOSS or self.subject.is_large(path)
        is_cut = any(name.startswith(f"{path}.") for name in self.lessons.cuts)
        limited = not (is_needed or is_cut or self.lessons.unrolls)
        if limited and kind in self.lessons.loops:
            raise Untraceable(f"makes over {MOST_CALLS} calls in a loop")
        outer = recorder.module, recorder.may_select, recorder.calls_left - 1
        recorder.module, recorder.may_select = path, is_needed
        recorder.calls_left = MOST_CALLS if limited else math.inf
        try:
            yield
        finally:
            recorder.module, recorder.may_select, recorder.calls_left = outer

    def _noted(self, path: str, result: Any) -> Any:
        with self.recorder.aside():
            self.returns.append((path, [self._result(tensor) for tensor in main_tensors(result)]))
        return result

    def _trace(self, path: str, callee: Any, call: Callable[[], Any]) -> Any:
        if isinstance(callee, nn.Module) and compat.has_backward_hooks(callee):
            raise Untraceable("has a backward hook")
        if path in self.lessons.unstable:
            raise Untraceable("makes other torch calls from step to step")
        if path in self.lessons.irregular:
            raise Untraceable("makes a call whose shape depends on its data")
        if path in self.lessons.effects:
            raise Untraceable(self.lessons.effects[path].what)
        symbols = self.recorder.symbols
        was_symbolic = symbols.leading_is_free
        result = call()
        self._check_suspects()
        blamed_on_a_function = len(self.lessons.probed) > self._probed
        if was_symbolic and not symbols.leading_is_free and not blamed_on_a_function:
            if not self.subject.is_large(path):
                raise Untraceable(_PINS_THE_BATCH)
            self.pinned = self.pinned or f"{where(path, None)} {_PINS_THE_BATCH}"
        return result

    def _check_suspects(self) -> None:
        """Blames the running module for a change made since the last module began or ended."""
        if suspects := self.lessons.suspects:
            with self.recorder.aside():
                changed = self.state.changes(self.writes.start, {key for key, _ in suspects})
            if changed & suspects:
                raise Untraceable(self.state.describe(next(iter(changed & suspects))))

    def _give_up_on(self, path: str, error: BaseException) -> None:
        failure = error if isinstance(error, Untraceable) else _explain(error)
        failure.place = failure.place or where(path, line_of(error.__traceback__))
        self.recorder.monitor.resume()  # raising from a profile hook removes it
        if self.subject.is_large(path):
            raise failure from None
        self.lessons.opaque[path], self.learnt = str(failure), True
        with self.recorder.aside():
            self.state.restore(self.writes.start)

    def _call_opaque(self, path: str, callee: Any, args: Any, kwargs: Any) -> Any:
        recorder, subject, reason = self.recorder, self.subject, self.lessons.opaque[path]
        if path in self.lessons.irregular:
            raise Untraceable("returns a shape that depends on its data", place=where(path, None))
        leaves, spec = flatten((args, kwargs))
        if _is_poisoned(spec):
            raise Untraceable("passes on a Python value that changes from step to step")
        opaque = OpaqueModule(path, callee, spec, reason, subject.names, subject.home)
        arguments, operands, originals = recorder.convert(opaque, (leaves, opaque.parameters), {})
        # A stage lends an opaque module its weights, and cannot lend it a value of the graph.
        latest = (recorder.track(parameter).node for parameter in opaque.parameters.values())
        if any(node.op != "get_attr" and info(node).module != path for node in latest):
            raise _moreover(reason, "has a weight that other code has just written")
        key = path, spec, recorder.signature(arguments, operands)
        (tensors, parameters), _ = arguments
        kind = opaque.kind(), spec, recorder.signature((tensors, [*parameters.values()]), operands)
        try:
            nodes = [operand.node for operand in operands]
            finding = recorder.probe(key, opaque, arguments, nodes, kind[0] and kind)
        except (Untraceable, Exception) as error:
            cause = error if isinstance(error, Untraceable) else _explain(error)
            raise _moreover(reason, cause.reason, cause.error) from None
        if effects := self.lessons.effects.get(path):
            finding = self._with_effects(finding, effects, reason)
        opaque.mutated_tensors = finding.mutated_tensors
        opaque.probed_writes = self.state.containers_at(finding.changes)
        if finding.keeps_graph and not (subject.loss_only or subject.for_export):
            # The caller may add that tensor to the loss, and a stage's graph is its own.
            raise _moreover(reason, "keeps a tensor that has a gradient")
        if fresh := finding.changes - self.lessons.volatile:
            self.lessons.volatile |= fresh
            self.learnt = True
            self.state.hide_volatile(fresh)
            self.writes.start = self.state.snapshot()
        call = recorder.describe(opaque, arguments, operands, finding.op, module=path)
        result = recorder.finish(call, originals)
        recorder.builder.mutated_tensors.update(dict.fromkeys(finding.mutated_tensors, path))
        return result

    def _with_effects(
        self, finding: InferredOp, effects: ObservedEffects, reason: str
    ) -> InferredOp:
        if effects.needs_parent:
            raise Untraceable(reason)
        for address, cell in effects.cells.items():
            self.state.adopt(address, cell)
        assert isinstance(finding.op, ProbedOp)
        op = replace(finding.op, effects=True, only_tensor_effects=False)
        changes = finding.changes | effects.cells.keys()
        return replace(
            finding,
            op=op,
            changes=changes,
            mutated_tensors=finding.mutated_tensors | effects.mutated_tensors,
        )


def main_tensors(result: Any) -> list[Tensor]:
    """The tensors that a module returns alone or in a tuple."""
    parts = result if isinstance(result, tuple) else [result]
    return [part for part in parts if isinstance(part, Tensor)]


def _is_poisoned(spec: TreeSpec) -> bool:
    return any(
        isinstance(end, Constant) and type(end.value) is VolatileSentinel for _, end in paths(spec)
    )


def _moreover(first: str, second: str, error: Exception | None = None) -> Untraceable:
    """Why a module can be neither traced nor opaque. Its callers often fail for the same reason."""
    return Untraceable(f"and {second}", error, place=first.removesuffix(f" and {second}"))


def _explain(error: BaseException) -> Untraceable:
    assert isinstance(error, Exception)
    summary = str(error).strip().partition("\n")[0][:120].rstrip(".")
    return Untraceable(f"does not run on fake tensors ({type(error).__name__}: {summary})", error)
