"""One run of the model's Python on proxies, which also finds the modules that must be opaque."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from fxpipe._torch import compat, patches
from fxpipe.ir.annotations import Batching, TokenPacking
from fxpipe.ir.evaluator import NodeEvaluator
from fxpipe.ir.fake_tensors import FakeTensorRunner, dense_meta
from fxpipe.ir.graph import (
    LOSS,
    ROOT,
    Untraceable,
    ancestors,
    current_context,
    info,
    inputs_of,
    is_random_node,
    value,
    where,
)
from fxpipe.ir.pytree import Constant, TreeSpec, fingerprint, flatten, paths, unflatten
from fxpipe.ir.rematerialization import outgrows_inputs
from fxpipe.ir.sizes import SizePoint, SizesTooComplex, SymbolicSize, evaluate, expression
from fxpipe.ir.trace import Trace
from fxpipe.opaque.module import ObservedEffects, OpaqueModule
from fxpipe.opaque.op_inference import InferredOp
from fxpipe.opaque.probe import Prober, resize
from fxpipe.passes.batch_dim.candidates import input_batch_axes
from fxpipe.state.call_stack import line_of
from fxpipe.state.containers import StateAddress
from fxpipe.state.guard import StateGuard
from fxpipe.state.rollback import StateRollback
from fxpipe.state.sentinels import VolatileSentinel
from fxpipe.tracer.hints import TracingHints
from fxpipe.tracer.proxy import Proxy
from fxpipe.tracer.recorder import LongLoop, Recorder
from fxpipe.tracer.replay.overrides import builtins_for_replay
from fxpipe.tracer.replay.replayable import ReplayableTrace
from fxpipe.tracer.replay.tape import (
    KEEPS,
    RETURNS,
    OpaqueCallKey,
    leaves_by_path,
    returned_tensors,
    with_symbols,
)
from fxpipe.tracer.request import TraceRequest, call_model, call_plainly, main_tensors
from fxpipe.tracer.restart import RestartState

_PINS_THE_BATCH = "uses the batch size as a Python number"
MOST_CALLS = 1024  # that one run of a module makes itself, not counting its submodules' own


class _StartAgain(BaseException):
    """Ends an attempt in which a module that has already returned proves to need to be opaque."""


class TraceAttempt:
    """Runs the model under a `Recorder`, and decides for each module call whether to look inside.

    A module that cannot be recorded is noted in the `RestartState` and called as an opaque module
    on the spot, so that one attempt finds many. Its graph is then of no use (`must_restart`).
    """

    def __init__(
        self,
        request: TraceRequest,
        *,
        hints: TracingHints,
        restart: RestartState,
        prober: Prober,
        fakes: FakeTensorRunner,
    ) -> None:
        self.request = request
        self.hints = hints
        self.restart = restart
        self.prober = prober
        self.fakes = fakes
        self.state = prober.state
        self.recorder = Recorder(
            request.weights, hints=hints, restart=restart, prober=prober, fakes=fakes
        )
        self.writes = self.recorder.writes
        self.graph = self.recorder.tracker.graph
        self._tracker = self.recorder.tracker
        self._writer = self.recorder.writer
        self._values = NodeEvaluator(
            self._tracker.weights, fakes.symbols.hints, request.device, request.seed
        )
        prober.begin_attempt(fakes.symbols, real=self._values.of, resized=self._resized)

        self.must_restart = False  # part of this run was made on wrong assumptions
        self.unsafe_writes: set[StateAddress] = set()  # that a replay would get wrong
        self.filled_cache = False  # the model has kept a value, which is now a real tensor
        self.cached_random_value = False  # and that value was random
        self.batch_size_pinned_by: str | None = None  # what fixed the first input's first axis

        self._finished = False
        self._is_trial = False
        self._probed_at_start = set(restart.probed)
        self._rows_pinned_by: dict[int, str] = {}  # input -> the module that fixed its first axis
        self._placeholders: list[Node] = []
        self._kept: list[Node] = []
        self._returns: list[tuple[str, list[Node]]] = []

    @patches.paused_garbage_collection()  # so that the run's garbage is all young, for `release`
    def run(self, is_symbolic: Callable[[int, int], bool], is_trial: bool = False) -> None:
        """`is_symbolic(input, axis)` says which sizes the graph should generalise over.

        A trial of those symbols raises `SizesTooComplex` if they may have made the model fail.
        """
        self._is_trial = is_trial
        try:
            self._run(is_symbolic)
        except LongLoop as loop:  # It has pinned its length, at which a probe would be as slow.
            self.restart.looping.add(type(self.request.modules[loop.module]))
            self.must_restart = True
        except _StartAgain:
            self.must_restart = True
        finally:
            self._release_proxies()

    def make_trace(self) -> Trace:
        """The graph as it was recorded, before any pass."""
        request, hints = self.request, self.hints
        rows = input_batch_axes(request.inputs, hints.batch_axes) if hints.has_replicas else ()
        sizes = self.fakes.symbols.finish(rows)
        return Trace(
            graph=self.graph,
            weights=self._tracker.weights,
            captured=frozenset(each.name for each in self._writer.tape.captured.values()),
            context=current_context(request.device),
            inputs=request.inputs.spec,
            placeholders=self._placeholders,
            output=self._output,
            results=self._results,
            loss=self._loss,
            loss_only=request.loss_only,
            updates=self._updates,
            kept=self._kept,
            returns=self._returns,
            sizes=sizes,
            size_conditions=self.recorder.monitor.size_conditions,
            guards=self.recorder.guards,
            batching=Batching(sizes),
            needed=TokenPacking(),
        )

    def make_replayable(self, trace: Trace) -> ReplayableTrace:
        """Adds the tape and the guards on Python state. Call it once the model is as it was."""
        tape, writes, volatile = self._writer.tape, self.writes, self.restart.volatile
        ignored = {*volatile, *writes.written, *self.hints.volatile}
        for func, containers in writes.readers.items():
            tape.guards[func] = StateGuard(self.state, containers, ignored)
        tape.intercepted = [
            module
            for module in self.request.modules.values()
            if id(module) in tape.opaque or vars(module).get(compat.CALL_OVERRIDE)
        ]
        return ReplayableTrace(
            **vars(trace),
            tape=tape,
            undo=StateRollback(self.state, writes.written, volatile),
            state=StateGuard(self.state, set().union(*writes.readers.values()), ignored),
        )

    # The run as a whole

    def _run(self, is_symbolic: Callable[[int, int], bool]) -> None:
        recorder, request, inputs = self.recorder, self.request, self.request.inputs
        proxies: list[Tensor] = []
        for index in range(len(inputs.tensors)):
            first = inputs.duplicates.get(index)
            proxies.append(self._add_input(index, is_symbolic) if first is None else proxies[first])
            self._placeholders.append(recorder.track(proxies[-1]).node)
        given = unflatten(inputs.spec, proxies)
        before = fingerprint(given)
        self.state.hide_volatile(self.restart.volatile)
        self.writes.begin()
        try:
            with recorder.recording():
                output, loss = call_model(self.enter, request.model, request.loss_fn, given)
            captured = (each.tensor for each in self._writer.tape.captured.values())
            wrong = self.writes.finish(captured, self.hints.has_replicas)
            self.unsafe_writes = self.writes.written if request.for_export else wrong
        finally:
            self.state.reveal_volatile()
        if fingerprint(given) != before:
            raise Untraceable("changes an object that it is passed")

        self._tracker.check_no_aliases()
        leaves, self._output = flatten(output)
        if _has_volatile_value(self._output):
            raise Untraceable("returns a Python value that changes from step to step")
        self._results = [self._result(leaf) for leaf in leaves]
        self._loss = self._result(loss) if isinstance(loss, Tensor) else None
        self.must_restart |= self._found_function_to_probe()
        final = enumerate(map(self._result, proxies))
        self._updates = {i: node for i, node in final if node is not self._placeholders[i]}
        self._writer.add_event(
            RETURNS, returned_tensors([] if request.loss_only else leaves, loss), ROOT
        )
        self._writer.tape.shadowed_builtins = builtins_for_replay(recorder.monitor)
        self._finished = True

    def _add_input(self, index: int, is_symbolic: Callable[[int, int], bool]) -> Tensor:
        tensor = self.request.inputs.tensors[index]
        if tensor.layout != torch.strided or tensor.is_nested:
            raise Untraceable("is passed a sparse or nested tensor")
        shape = list(tensor.shape)
        for axis, size in enumerate(tensor.shape):
            if size > 1 and is_symbolic(index, axis):
                shape[axis] = expression(self.fakes.symbols.new(size, index, axis))
        meta = dense_meta(shape, tensor, tensor.requires_grad)
        proxy = self._tracker.add_input(self.request.inputs.names[index], meta)
        self._values.known[self.recorder.track(proxy).node] = tensor
        self._writer.add_proxy(proxy)
        return proxy

    def _result(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self.recorder.node_of(leaf)
        return SymbolicSize(expression(leaf))

    def _found_function_to_probe(self) -> bool:
        return self.restart.probed > self._probed_at_start

    def _release_proxies(self) -> None:
        """Finds the proxies that the model has kept.

        One that needs no parameter becomes a real tensor, since it may be in a cache that cannot be
        rolled back, as `lru_cache` is.
        """
        self.writes.release()
        is_final = self._finished and not self.must_restart
        held = self._tracker.release(self.writes.holders if is_final else None)
        held.sort(key=lambda pair: pair[0].tape_index)
        if is_final:
            kept = [(proxy, tracked) for proxy, tracked in held if proxy.tape_index >= 0]
            self._kept = [self._tracker.node(tracked) for _, tracked in kept]
            indices = [proxy.tape_index for proxy, _ in kept]
            self._writer.add_event(KEEPS, indices, ROOT)
            self._check_kept_gradients(indices)
        for proxy, tracked in held:
            self._make_real(proxy, tracked.node)

    def _make_real(self, proxy: Proxy, node: Node) -> None:
        with suppress(Exception):  # the attempt may have ended because this value fails
            if node.op == "call_function" and (real := self._values.of(node)) is not None:
                proxy.become(real.detach().clone())
                self.filled_cache = True
                self.cached_random_value |= any(map(is_random_node, ancestors([node])))

    def _check_kept_gradients(self, tape_indices: list[int]) -> None:
        """Counts it as an unsafe write if a kept tensor's autograd history could be used.

        A kept tensor is a copy beside the graph. Its gradient is not that of what the model went on
        with, and after `train_step` it has none, though a later step may use a weight by it.
        """
        tensors = [node for node in self._results if isinstance(node, Node)]
        readers = [] if self.request.loss_only else [*tensors, *self._kept]
        on_the_way = ancestors(source for node in readers for source in node.all_input_nodes)
        for index, node in zip(tape_indices, self._kept, strict=True):
            is_computed = value(node).requires_grad and node.op == "call_function"
            if is_computed and (node in on_the_way or not inputs_of(node)):
                if index not in self.writes.holders:
                    raise Untraceable("keeps a tensor that has a gradient")
                self.unsafe_writes |= self.writes.holders[index]

    def _resized(self, node: Node, point: SizePoint) -> Tensor | None:
        """A large value at a probe's sizes, without computing it at the real ones.

        It follows from resized inputs, on the CPU, where a bad index does no harm.
        """
        if not outgrows_inputs(node, self.fakes.symbols.hints):
            return None
        values = NodeEvaluator(self._tracker.weights, point, torch.device("cpu"), self.request.seed)
        with suppress(Exception):
            for source in inputs_of(node):
                lengths = [evaluate(dim, point) for dim in value(source).shape]
                values.known[source] = resize(self._values.known[source], lengths)
            return values.of(node)
        return None

    # One module call

    def enter(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of every module's `__call__`, and calls `loss_fn`."""
        recorder, call = self.recorder, partial(call_plainly, callee)
        if not recorder.is_recording():
            return call(*args, **kwargs)
        path = self.request.paths.get(id(callee), LOSS)
        self._writer.tape.modules.add(path)
        if path not in self.restart.opaque:
            self._check_suspects()
            try:
                with self._module_scope(path, type(callee)):
                    result = self._trace_module(path, callee, partial(call, *args, **kwargs))
                    return self._note_return(path, result)
            except (Untraceable, Exception) as error:
                self._make_opaque(path, error)

        def record(values: dict[Any, Any]) -> Any:
            return self._call_opaque(path, callee, *with_symbols((args, kwargs), values))

        with recorder.paused():
            func, values = OpaqueCallKey.of(callee, (args, kwargs)), leaves_by_path((args, kwargs))
            result = recorder.taped(func, record, values)
            self._writer.tape.opaque.add(id(callee))
            self.writes.note_untraced_call(func, callee, *values.values())
            return self._note_return(path, result)

    def _module_scope(self, path: str, kind: type) -> AbstractContextManager[None]:
        """Limits the calls of a module that could be opaque without harm."""
        is_needed = path == LOSS or self.request.is_large(path)
        is_cut = any(name.startswith(f"{path}.") for name in self.hints.cuts)
        is_limited = not (is_needed or is_cut or self.restart.unrolls)
        if is_limited and kind in self.restart.looping:
            raise Untraceable(f"makes over {MOST_CALLS} calls in a loop")
        max_calls = MOST_CALLS if is_limited else math.inf
        return self.recorder.inside(path, may_select=is_needed, max_calls=max_calls)

    def _note_return(self, path: str, result: Any) -> Any:
        with self.recorder.paused():
            self._returns.append((path, [self._result(tensor) for tensor in main_tensors(result)]))
        return result

    def _trace_module(self, path: str, callee: Any, call: Callable[[], Any]) -> Any:
        if isinstance(callee, nn.Module) and compat.has_backward_hooks(callee):
            raise Untraceable("has a backward hook")
        if path in self.hints.unstable:
            raise Untraceable("makes other torch calls from step to step")
        if path in self.hints.wrong_shapes:
            raise Untraceable("makes a call whose shape depends on its data")
        if path in self.hints.effects:
            raise Untraceable(self.hints.effects[path].what)
        symbols = self.fakes.symbols
        was_symbolic = symbols.first_axis_is_symbolic
        result = call()
        self._check_suspects()
        if was_symbolic and symbols.first_axis_is_symbolic:
            for index in symbols.fixed_rows():
                self._rows_pinned_by.setdefault(index, path)
        elif was_symbolic:
            self._blame_for_pinned_batch(path)
        return result

    def _blame_for_pinned_batch(self, path: str) -> None:
        """The batch size became a constant in this module.

        It may only have met another input's rows, which an earlier module is to blame for.
        """
        for earlier in self._rows_pinned_by.values():
            if not self.request.is_large(earlier) and earlier not in self.restart.opaque:
                self.restart.opaque[earlier] = f"{where(earlier, None)} {_PINS_THE_BATCH}"
                self.restart.probed &= self._probed_at_start
                raise _StartAgain
        if self._found_function_to_probe():
            return
        if not self.request.is_large(path):
            raise Untraceable(_PINS_THE_BATCH)
        if self.batch_size_pinned_by is None:
            self.batch_size_pinned_by = f"{where(path, None)} {_PINS_THE_BATCH}"

    def _check_suspects(self) -> None:
        """Blames the running module for a change made since the last module began or ended."""
        if suspects := self.restart.suspects:
            with self.recorder.paused():
                changed = self.writes.so_far(among={key for key, _ in suspects})
            if changed & suspects:
                raise Untraceable(self.state.describe(next(iter(changed & suspects))))

    def _make_opaque(self, path: str, error: BaseException) -> None:
        """Notes why a module cannot be traced. A large one passes the failure to its caller."""
        failure = _as_untraceable(error)
        if self._is_trial and may_depend_on_symbols(failure):
            raise SizesTooComplex
        failure.place = failure.place or where(path, line_of(error.__traceback__))
        self.recorder.monitor.resume()  # raising from a profile hook removes it
        if self.request.is_large(path):
            raise failure from None
        self.restart.opaque[path] = str(failure)
        self.must_restart = True
        with self.recorder.paused():
            self.writes.undo()

    def _call_opaque(self, path: str, callee: Any, args: Any, kwargs: Any) -> Any:
        """Records a module's call as one node, whose shapes and effects come from probes."""
        recorder, request, reason = self.recorder, self.request, self.restart.opaque[path]
        if path in self.hints.wrong_shapes:
            raise Untraceable("returns a shape that depends on its data", place=where(path, None))
        leaves, spec = flatten((args, kwargs))
        if _has_volatile_value(spec):
            raise Untraceable("passes on a Python value that changes from step to step")
        opaque = OpaqueModule(path, callee, spec, reason, request.names, request.original_device)
        arguments, operands, originals = recorder.convert(opaque, (leaves, opaque.parameters), {})
        # A stage gives an opaque module its weights, and cannot give it a graph value as one.
        latest = (recorder.track(parameter).node for parameter in opaque.parameters.values())
        if any(node.op != "get_attr" and info(node).module != path for node in latest):
            raise _with_second_reason(reason, "has a weight that other code has just written")
        key = path, spec, recorder.signature(arguments, operands)
        (tensors, parameters), _ = arguments
        kind = opaque.kind(), spec, recorder.signature((tensors, [*parameters.values()]), operands)
        try:
            nodes = [operand.node for operand in operands]
            inferred = recorder.probe(key, opaque, arguments, nodes, kind if kind[0] else None)
        except (Untraceable, Exception) as error:
            cause = _as_untraceable(error)
            raise _with_second_reason(reason, cause.reason, cause.error) from None
        if effects := self.hints.effects.get(path):
            inferred = self._with_observed_effects(inferred, effects, reason)
        opaque.mutated_tensors = inferred.mutated_tensors
        opaque.probed_writes = self.state.containers_at(inferred.state_writes)
        if inferred.keeps_graph and not (request.loss_only or request.for_export):
            # The caller may add that tensor to the loss, and a stage's graph is its own.
            raise _with_second_reason(reason, "keeps a tensor that has a gradient")
        if fresh := inferred.state_writes - self.restart.volatile:
            self.restart.volatile |= fresh
            self.must_restart = True
            self.state.hide_volatile(fresh)
            self.writes.begin()
        call = recorder.describe(opaque, arguments, operands, inferred.op, module=path)
        result = recorder.finish(call, originals)
        self._tracker.note_mutations(inferred.mutated_tensors, path)
        return result

    def _with_observed_effects(
        self, inferred: InferredOp, effects: ObservedEffects, reason: str
    ) -> InferredOp:
        """Adds what the module has done in a step, though not in its probes."""
        if effects.needs_parent:
            raise Untraceable(reason)
        for address, container in effects.state_writes.items():
            self.state.adopt(address, container)
        return replace(
            inferred,
            op=replace(inferred.op, effects=True, only_tensor_effects=False),
            state_writes=inferred.state_writes | effects.state_writes.keys(),
            mutated_tensors=inferred.mutated_tensors | effects.mutated_tensors,
        )


def may_depend_on_symbols(failure: Untraceable) -> bool:
    """Whether fewer symbolic sizes might help. They change no refusal, and no need for data."""
    needs_data = compat.DataDependentOutputException, compat.GuardOnDataDependentSymNode
    return failure.error is not None and not isinstance(failure.error, needs_data)


def _has_volatile_value(spec: TreeSpec) -> bool:
    constants = (end.value for _, end in paths(spec) if isinstance(end, Constant))
    return any(type(constant) is VolatileSentinel for constant in constants)


def _with_second_reason(first: str, second: str, error: Exception | None = None) -> Untraceable:
    """Why a module can be neither traced nor opaque. Its callers often fail for the same reason."""
    return Untraceable(f"and {second}", error, place=first.removesuffix(f" and {second}"))


def _as_untraceable(error: BaseException) -> Untraceable:
    if isinstance(error, Untraceable):
        return error
    assert isinstance(error, Exception)
    summary = str(error).strip().partition("\n")[0][:120].rstrip(".")
    return Untraceable(f"does not run on fake tensors ({type(error).__name__}: {summary})", error)
