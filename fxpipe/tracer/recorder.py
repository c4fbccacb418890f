"""Turns the torch calls of a running model into graph nodes. It optimises nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from fxpipe._torch import compat
from fxpipe._torch.remote_parameters import has_values
from fxpipe.ir.builder import CallOrigin
from fxpipe.ir.fake_tensors import FakeTensorRunner, call_signature
from fxpipe.ir.graph import (
    LOSS,
    ROOT,
    AutogradFunctionCall,
    CallSummary,
    ExecutionContext,
    LateBound,
    Untraceable,
    ancestors,
    as_leaf,
    current_context,
    info,
    inputs_of,
    map_leaves,
    value,
)
from fxpipe.ir.pytree import SYMBOLIC, Constant, unflatten
from fxpipe.ir.rematerialization import outgrows_inputs
from fxpipe.ir.sizes import SymbolicSize, depends_on_data, expression
from fxpipe.ir.trace import ValueGuard
from fxpipe.opaque.op_inference import InferredOp, OpInference
from fxpipe.opaque.probe import Prober
from fxpipe.state.call_monitor import CallMonitor
from fxpipe.state.call_stack import call_stack, current_line
from fxpipe.state.code_origin import is_user_code
from fxpipe.tracer.autograd_functions import listener, listening, run_checkpointed
from fxpipe.tracer.canonical_forms import CANONICAL_FORMS, RESHAPES_IN_PLACE
from fxpipe.tracer.hints import TracingHints
from fxpipe.tracer.proxy import Proxy, ProxyTracker, RecordedCall, TrackedTensor
from fxpipe.tracer.replay.overrides import TRACING_BUILTINS
from fxpipe.tracer.replay.python_writes import PythonWrites
from fxpipe.tracer.replay.tape import ASKS_IF_FAKE, CHECKPOINTS, leaves_by_path
from fxpipe.tracer.replay.tape_writer import TapeWriter
from fxpipe.tracer.restart import RestartState
from fxpipe.tracer.shortcuts import CallStack, FakeChecks
from fxpipe.tracer.special_functions import (
    DATA,
    DESCRIBES,
    GRAD_FN,
    PROBED,
    READS,
    REFUSED,
    SHAPE_QUERIES,
    TENSOR_TEXT,
)

_MAX_READ = 4096  # elements of a tensor that a guard may compare

Operands = tuple[TrackedTensor, ...]  # the distinct tensors of a call


class LongLoop(BaseException):
    """A module makes so many calls, as a scan over tokens does, that recording them is too slow."""

    def __init__(self, module: str) -> None:
        self.module = module


class Recorder(TorchFunctionMode):
    """Sees each torch call of one attempt, and answers it with proxies.

    A call goes on the tape as the model spelt it (`taped`), takes its canonical form (`_record`),
    and unless it is a special function (`_dispatch`) becomes a node (`call`).
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        *,
        hints: TracingHints,
        restart: RestartState,
        prober: Prober,
        fakes: FakeTensorRunner,
    ) -> None:
        super().__init__()
        self._hints = hints
        self._restart = restart
        self._prober = prober
        self._fakes = fakes
        self._symbols = fakes.symbols
        self._device = prober.device

        self.tracker = ProxyTracker(weights, current_context(self._device))
        self.writer = TapeWriter(
            self.tracker,
            self._symbols,
            self._device,
            hints.varying_numbers,
            has_whole_batch=not hints.has_replicas,
        )
        self.writes = PythonWrites(prober.state)
        self.monitor = CallMonitor(prober.state, _refuse, TRACING_BUILTINS)
        self.fake_checks = FakeChecks(restart.declined)
        self.guards: list[ValueGuard] = []
        self.guard_places: list[tuple[str, CallStack]] = []  # the module and stack of each
        self.busy = False  # fxpipe's own code is running, which is not to be recorded

        self._module = ROOT
        self._may_select = True
        self._calls_left = math.inf
        self._inside_call = False  # what a canonical form calls is not on the tape
        self._regions: dict[object, int] = {}  # numbers the checkpointed calls
        self._reentrant_region: object | None = None
        # The proxies that a reentrant checkpoint has made and not returned, by their `tape_index`.
        # Torch makes them without gradients, and keeps the second ones that it makes to itself.
        self._escaped: set[int] = set()
        # The caller's settings, which the model must leave as they are.
        self._interceptors = compat.interceptors()
        self._default_dtype = torch.get_default_dtype()
        self._reduced_precision = _reduced_precision_backends()

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with listening(self), self, self.monitor.installed():
                yield
        finally:
            self._regions.clear()  # each holds the proxies that it was passed

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For fxpipe's own work in the middle of the model's."""
        was_busy, self.busy = self.busy, True
        self.monitor.pause()
        try:
            yield
        finally:
            self.busy = was_busy
            if not was_busy:
                self.monitor.resume()

    @contextmanager
    def inside(self, module: str, *, may_select: bool, max_calls: float) -> Iterator[None]:
        """Attributes calls to a module, which counts as one call of the module around it.

        `may_select`: a shape may depend on parameters. More than `max_calls` raise `LongLoop`.
        """
        outer = self._module, self._may_select, self._calls_left - 1
        self._module, self._may_select, self._calls_left = module, may_select, max_calls
        try:
            yield
        finally:
            self._module, self._may_select, self._calls_left = outer

    def is_recording(self) -> bool:
        return listener() is self

    # What the model's code reaches

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.busy:
            return func(*args, **kwargs)
        if func in SHAPE_QUERIES and not self.writer.tape.has_shape_query(args):
            return self._record(func, *args, **kwargs)
        return self.taped(func, partial(self._record, func), *args, **kwargs)

    def apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of `autograd.Function.apply`."""
        if function is not CheckpointFunction:
            target = AutogradFunctionCall(function)
            return self.taped(target, partial(self._record_custom, target), *args, **kwargs)
        with self.paused():
            self.writer.add_event(CHECKPOINTS, (), self._module)
        outer = self._reentrant_region
        self._reentrant_region = outer or object()
        first = self.writer.proxies
        try:
            result = run_checkpointed(*args)
        finally:
            self._reentrant_region = outer
        returned = result if isinstance(result, tuple) else (result,)
        indices = {item.tape_index for item in returned if type(item) is Proxy}
        self._escaped |= set(range(first, self.writer.proxies)) - indices
        return result

    def claims_fake(self, proxy: Tensor) -> bool:
        """The answer to code that asks whether a tensor is fake."""
        return self.taped(ASKS_IF_FAKE, self._claims_fake, proxy)

    def taped(self, func: Any, record: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Records a call of the model's, and writes it on the tape with its answer."""
        if self._inside_call:
            return record(*args, **kwargs)
        with self.paused():
            call, args, kwargs = self.writer.begin(func, args, kwargs, self._module)
        self._inside_call = True
        try:
            result = record(*args, **kwargs)
        finally:
            self._inside_call = False
        with self.paused():
            self.writer.end(call, result)
        return result

    def _record(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if compat.inside_custom_function():  # its `apply` was bound before tracing began
            raise Untraceable("calls a custom autograd function")
        if func in CANONICAL_FORMS:
            with self:
                result = CANONICAL_FORMS[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        with self.paused():
            return self._dispatch(func, args, kwargs)

    def _record_custom(self, target: AutogradFunctionCall, /, *args: Any, **kwargs: Any) -> Any:
        with self.paused():
            result = self.call(target, args, kwargs, probe=True)
            self.writes.note_untraced_call(target, *leaves_by_path((args, kwargs)).values())
            return result

    # Special functions

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in DESCRIBES:
            return self._describe_tensor(func, args, kwargs)
        if func in (Tensor.__repr__, Tensor.__format__):
            if (line := current_line()) and is_user_code(line.file):
                raise Untraceable("formats a tensor as text")
            return TENSOR_TEXT  # for a library's error message, which mostly goes unused
        # Torch 2.11's checkpoint asks for the `grad_fn` of an empty tensor, to learn the mode.
        is_marker = func in GRAD_FN and value(self.track(args[0]).node).shape == (0,)
        if func in REFUSED and not is_marker:
            raise Untraceable(REFUSED[func])
        if compat.inside_functorch():
            raise Untraceable("uses a torch.func transform")
        if torch.is_inference_mode_enabled():  # which would hide the steps of a call
            with torch.inference_mode(False), torch.no_grad():
                return self._dispatch(func, args, kwargs)
        if func in READS:
            return self._read_value(func, args, kwargs)
        if func in RESHAPES_IN_PLACE:
            return self._reshape_in_place(func, args, kwargs)
        if func in (Tensor.requires_grad_, Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
            return self._set_requires_grad(*args, **kwargs)
        if getattr(func, "__name__", "") == "__set__":
            if func.__self__.__name__ == "data" and self._is_own_data(*args):
                return None  # the end of `weight.data *= mask`
            raise Untraceable(f"assigns to a tensor's .{func.__self__.__name__}")
        try:
            probe = func in PROBED or func in self._restart.probed
            return self.call(func, args, kwargs, probe=probe)
        except (compat.DataDependentOutputException, compat.GuardOnDataDependentSymNode):
            return self._call_with_integers(func, args, kwargs)

    def _describe_tensor(self, func: Any, args: Any, kwargs: Any) -> Any:
        example = self._fakes.example(value(self.node_of(args[0])))
        answer = func(example, *args[1:], **kwargs)
        if isinstance(answer, torch.Size):
            return torch.Size(map(_plain_if_constant, answer))
        return _plain_if_constant(answer)

    def _is_own_data(self, tensor: Tensor, data: Tensor) -> bool:
        if (origin := self.track(data).origin) is None:
            return False
        call, _ = origin
        return call.func in DATA and call.operands == (self.track(tensor),)

    def _reshape_in_place(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        with self:
            self.busy = False
            result = RESHAPES_IN_PLACE[func](*args, **kwargs)
        tensor = args[0]
        if not isinstance(tensor, Proxy) or self.track(tensor).node.op == "placeholder":
            raise Untraceable("reshapes a weight or an input in place")
        self.tracker.rebind(tensor, self.track(result))
        return tensor

    def _set_requires_grad(self, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        if value(self.node_of(tensor)).requires_grad == requires_grad:
            return tensor
        if not isinstance(tensor, Proxy):
            raise Untraceable("freezes or thaws a weight")
        self.tracker.rebind(tensor, self.track(self.call(as_leaf, (tensor, requires_grad), {})))
        return tensor

    # Values that Python reads

    def _read_value(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Gives Python a tensor's value, if a guard can check that before each step."""
        arguments, operands, _ = self.convert(func, args, kwargs)
        if not all(self._can_guard(func, self.tracker.node(operand)) for operand in operands):
            raise Untraceable("reads a tensor's value in Python")
        op = CallSummary(result=Constant(None), outputs=())
        self.tracker.record(self.describe(func, arguments, operands, op))
        node = self.tracker.calls[-1]
        answer = self._prober.real(node)
        # A count of this shard is not the batch's. A flag in the model mostly picks a shortcut.
        needs_whole_batch = self._module == LOSS or type(answer) in (int, float)
        if (
            self._hints.has_replicas
            and needs_whole_batch
            and any(value(n).shape for n in inputs_of(node))
        ):
            raise Untraceable("reads a value of the whole batch in Python")
        self.guards.append(ValueGuard(node, answer))
        self.guard_places.append((self._module, call_stack()))
        return answer

    def _can_guard(self, func: Any, node: Node) -> bool:
        tensor = self._prober.real(node) if info(node).parameter_free else None
        if tensor is None or not has_values(tensor) or self._module in self._hints.unguardable:
            return False
        return func is not Tensor.tolist or tensor.numel() <= _MAX_READ

    def _call_with_integers(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A tensor that is used as a size or an index is read as Python would read it."""
        found = []

        def read(leaf: Any) -> Any:
            meta = value(self.track(leaf).node) if isinstance(leaf, Tensor) else None
            if meta is None or meta.shape or meta.dtype.is_floating_point:
                return leaf
            found.append(leaf)
            return self._read_value(Tensor.item, (leaf,), {})

        args, kwargs = map_leaves(read, (args, kwargs))
        if not found:
            raise Untraceable("needs a tensor's values to know a shape")
        return self._dispatch(func, args, kwargs)

    def _claims_fake(self, proxy: Tensor) -> bool:
        with self.paused():
            node = self.node_of(proxy)
            if not info(node).parameter_free or outgrows_inputs(node, self._symbols.hints):
                return True
            given = (self._prober.real(n) for n in ancestors([node]) if n.op != "call_function")
            if not all(tensor is not None and has_values(tensor) for tensor in given):
                return True
            return self.fake_checks.answer(call_stack(), self._module)

    def mark_shortcuts(self, general: Recorder) -> bool:
        """Marks the guards that the `general` recording lacks, and says if all are shortcuts.

        A number, such as a count of tokens, is none: it would end the trace at almost every step.
        """
        own_branches = set(general.guard_places)
        for index, (guard, place) in enumerate(zip(self.guards, self.guard_places, strict=True)):
            if place in own_branches:
                continue
            has_asked = info(guard.node).module in self.fake_checks.modules
            if not has_asked or not isinstance(guard.value, bool):
                return False
            self.guards[index] = replace(guard, shortcut=True)
        return True

    # Calls that become nodes

    def call(self, func: Any, args: Any, kwargs: Any, probe: bool = False) -> Any:
        """Records a call, and returns what the model should see."""
        arguments, operands, originals = self.convert(func, args, kwargs)
        nodes = [self.tracker.node(operand) for operand in operands]
        key = func, self.signature(arguments, operands)
        if probe:
            inferred = self.probe(key, func, arguments, nodes)
            op = inferred.op
            if op.effects and inferred.state_writes:
                raise Untraceable("calls a custom autograd function that writes Python state")
        elif (known := self._fakes.known.get(key)) is not None:
            op = known
        else:
            was_symbolic = self._symbols.first_axis_is_symbolic
            op, result = self._fakes.observe(func, arguments, operands, [*map(value, nodes)])
            if (
                was_symbolic
                and not self._symbols.first_axis_is_symbolic
                and op.outputs
                and not op.aliases
            ):
                self._restart.probed.add(func)  # it has no symbolic form
            if not op.outputs and not op.writes:
                return result  # a question about tensors, or a change of mode
            self._fakes.known[key] = op
        if not self._may_select and _selects_by_parameters(op, nodes):
            raise Untraceable("selects by value, so a shape depends on data")
        if func is compat.grouped_mm and self._calls_left < math.inf and _has_chosen_indices(nodes):
            # The batch-axis pass would find this too, but only after all experts had been traced.
            raise Untraceable("routes rows by their values")
        # `contiguous` does nothing to a fake tensor, but a real one may be laid out differently.
        if op.returns and len(op.outputs) == 1 and not op.writes and func is not Tensor.contiguous:
            return unflatten(op.result, [originals[op.returns[0]]])  # as `.float()` on a float
        return self.finish(self.describe(func, arguments, operands, op), originals)

    def track(self, tensor: Tensor) -> TrackedTensor:
        """Follows a proxy, or a real tensor that may join the graph as a weight."""
        if not self.tracker.knows(tensor):
            if isinstance(tensor, Proxy) or self._prober.made(tensor):
                raise Untraceable(
                    "reads a tensor that an untraced module stored instead of returning"
                )
            if tensor.grad_fn is not None and not self._prober.state.holds(tensor):
                raise Untraceable("calls compiled code")
        if type(tensor) is Proxy and tensor.tape_index in self._escaped:
            self._escaped.remove(tensor.tape_index)
            if value(self.node_of(tensor)).requires_grad:
                self.tracker.rebind(tensor, self.track(self.call(Tensor.detach, (tensor,), {})))
        return self.tracker.track(tensor)

    def node_of(self, tensor: Tensor) -> Node:
        """The node that gives a tensor's present value."""
        return self.tracker.node(self.track(tensor))

    def convert(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Operands, list[Tensor]]:
        """A call's arguments in the graph's terms, its distinct tensors, and their objects."""
        operands: dict[TrackedTensor, Tensor] = {}

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray) and not isinstance(func, AutogradFunctionCall):
                leaf = torch.from_numpy(leaf.copy())
            if isinstance(leaf, Tensor):
                tracked = self.track(leaf)
                operands.setdefault(tracked, leaf)
                return tracked
            if isinstance(leaf, SYMBOLIC):
                expr = expression(leaf)
                if depends_on_data([expr]):
                    raise Untraceable("computes with a size that depends on data")
                return expr if isinstance(expr, (int, float)) else SymbolicSize(expr)
            if isinstance(leaf, torch.Generator):
                raise Untraceable("draws from a generator of its own")
            if isinstance(leaf, torch.device) or (func is Tensor.to and isinstance(leaf, str)):
                return LateBound.DEVICE
            return leaf.item() if isinstance(leaf, np.generic) else leaf

        args, kwargs = map_leaves(convert, (args, kwargs))
        makes_tensor = not operands and func in compat.factories()
        if makes_tensor or kwargs.get("device") is not None:
            kwargs["device"] = LateBound.DEVICE
        return (args, kwargs), tuple(operands), list(operands.values())

    def signature(self, arguments: Any, operands: Operands) -> Hashable:
        """Equal for calls to one function that must behave alike."""
        metas = tuple(value(self.tracker.node(operand)) for operand in operands)
        return call_signature(arguments, operands, metas, self._context())

    def probe(
        self,
        key: Hashable,
        func: Callable[..., Any],
        arguments: Any,
        nodes: list[Node],
        kind: Hashable = None,
    ) -> InferredOp:
        """Learns what a call does by running it on real tensors.

        Calls with one `key` behave alike. Those of one `kind` may turn out to.
        """
        known = self._restart.inferred
        dims = tuple(self._symbols.resolve(dim) for node in nodes for dim in value(node).shape)
        if (key := (key, dims)) not in known:
            linked = map_leaves(lambda a: a.node if isinstance(a, TrackedTensor) else a, arguments)
            inference = OpInference(func, linked, nodes, self._prober, self._symbols)
            known[key] = inference.run(known, (kind, dims) if kind else None)
        known[key].constrain_sizes(self._symbols)
        return known[key]

    def describe(
        self,
        func: Any,
        arguments: Any,
        operands: Operands,
        op: CallSummary,
        module: str | None = None,
    ) -> RecordedCall:
        origin = CallOrigin(module or self._module, current_line(), self._context())
        return RecordedCall(func, arguments, operands, op, origin)

    def finish(self, call: RecordedCall, originals: list[Tensor]) -> Any:
        """Adds a call to the graph, and returns its result with a proxy for each new tensor."""
        self._calls_left -= 1
        if self._calls_left < 0:
            raise LongLoop(self._module)
        given = dict(zip(call.operands, originals, strict=True))
        results = self.tracker.record(call)
        proxies = [given[t] if t in given else self.tracker.new_proxy(t) for t in results]
        return unflatten(call.op.result, proxies)

    def _context(self) -> ExecutionContext:
        """The present modes. Refuses those that a stage could not reproduce."""
        if any(each not in self._interceptors for each in compat.interceptors()):
            raise Untraceable("sets a dispatch mode or saved-tensor hooks")
        keeps_precision = _reduced_precision_backends() >= self._reduced_precision
        if torch.get_default_dtype() != self._default_dtype or not keeps_precision:
            raise Untraceable("changes torch's default dtype or raises its float32 precision")
        region = self._reentrant_region or compat.checkpoint_region()
        number = None if region is None else self._regions.setdefault(region, len(self._regions))
        return current_context(self._device, number)


def _refuse(effect: str) -> None:
    raise Untraceable(effect)


def _has_chosen_indices(operands: list[Node]) -> bool:
    chosen = (value(node) for node in operands if not info(node).parameter_free)
    return any(not meta.dtype.is_floating_point for meta in chosen)


def _reduced_precision_backends() -> set[int]:
    """The backends that may multiply float32 in fewer bits, which a stage would not turn off."""
    backends: Any = torch.backends
    products = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
    return {i for i, product in enumerate(products) if product.fp32_precision in ("tf32", "bf16")}


def _plain_if_constant(size: Any) -> Any:
    """A size that has become a constant goes back to being an ordinary number."""
    number = expression(size)
    return number if isinstance(number, (int, float)) else size


def _selects_by_parameters(op: CallSummary, operands: list[Node]) -> bool:
    """Whether a call makes a shape that depends on the parameters."""
    if not depends_on_data(dim for meta in op.outputs for dim in meta.shape):
        return False
    inherited = depends_on_data(dim for node in operands for dim in value(node).shape)
    return not inherited and not all(info(node).parameter_free for node in operands)
