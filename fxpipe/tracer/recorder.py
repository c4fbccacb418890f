"""Turns the torch calls of a running model into graph nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from fxpipe._torch import compat
from fxpipe._torch.remote_parameters import has_values
from fxpipe.ir.fake_tensors import FakeTensorRunner, Operand
from fxpipe.ir.graph import (
    LOSS,
    ROOT,
    CallSummary,
    ExecutionContext,
    LateBound,
    Untraceable,
    ancestors,
    current_context,
    info,
    map_leaves,
    value,
)
from fxpipe.ir.pytree import SYMBOLIC, Constant, identity_key, unflatten
from fxpipe.ir.rematerialization import outgrows_inputs
from fxpipe.ir.sizes import SymbolicSize, depends_on_data, expression
from fxpipe.opaque.op_inference import InferredOp, OpInference
from fxpipe.opaque.probe import Prober
from fxpipe.passes.fusion import PRODUCTS, fuse
from fxpipe.passes.sliced_head import Head
from fxpipe.state.call_monitor import CallMonitor, call_stack, current_line
from fxpipe.state.code_origin import is_user_code
from fxpipe.tracer.autograd_functions import (
    AutogradFunctionCall,
    listener,
    listening,
    run_checkpointed,
)
from fxpipe.tracer.canonical_forms import RESHAPES_IN_PLACE, REWRITES, classification_loss
from fxpipe.tracer.proxy import Proxy, ProxyTracker, RecordedCall, TrackedTensor
from fxpipe.tracer.replay.python_writes import PythonWrites
from fxpipe.tracer.replay.tape import (
    ASKS_IF_FAKE,
    CHECKPOINTS,
    ArgumentSite,
    TapeWriter,
    leaves_by_path,
)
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


@dataclass(frozen=True)
class ValueGuard:
    """Python code read `node`, which needs only the inputs, and went on as it would for `value`.

    A `shortcut` is a read that the code leaves out when given a fake tensor. It only chooses how a
    result is computed, so each replica may decide it from its own rows.
    """

    node: Node
    value: Any
    shortcut: bool = False


class LongLoop(BaseException):
    """The running module makes so many calls, as a scan over tokens does, that recording each would
    take longer than it could save."""


class Recorder(TorchFunctionMode):
    def __init__(
        self,
        weights: Mapping[str, Tensor],
        prober: Prober,
        findings: dict[Any, InferredOp],
        fakes: FakeTensorRunner,
        varying: Container[ArgumentSite] = (),
    ) -> None:
        super().__init__()
        self.prober, self.device = prober, prober.device
        self.fakes, self.symbols = fakes, fakes.symbols
        self.builder = ProxyTracker(weights, current_context(self.device))
        self.writer = TapeWriter(self.builder, self.symbols, self.device, varying)
        self.writes = PythonWrites(prober.state)
        self.monitor = CallMonitor(prober.state, self._on_effect)
        self.guards: list[ValueGuard] = []
        self.reads: dict[Node, tuple[str, CallStack]] = {}  # the module and place of each guard
        self.fake_checks = FakeChecks()
        self.module = ROOT
        self.may_select = True  # whether a shape may depend on parameters here
        self.calls_left = math.inf  # before the running module is taken to loop
        self.no_guards: Container[str] = ()  # modules whose guards have failed too often
        self.shards = False  # whether other replicas have more rows of the batch
        self.split: Container[str] = ()  # weights that tensor ranks divide
        self.probed: set[Any] = set()  # further functions to probe
        self.fuses = False  # whether to replace functions that the model spells out
        self.busy = False
        self._inside_call = False  # what a rewrite calls is not on the tape
        self._findings = findings
        self._interceptors = compat.interceptors()  # the caller's, which are not the model's
        self._dtype, self._rounding = torch.get_default_dtype(), _rounding()
        self._regions: dict[object, int] = {}
        self._reentrant: object | None = None
        self.heads: list[Head] | None = None  # those broken into slices; None if none may be
        cross_entropy = partial(classification_loss, F.cross_entropy, self._sliced_losses)
        self._rewrites = REWRITES | {F.cross_entropy: cross_entropy}

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with listening(self), self, self.monitor.installed():
                yield
        finally:
            self._regions.clear()  # each holds the handles that it was passed

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Our own work in the middle of the model's, which is not to be recorded."""
        was_busy, self.busy = self.busy, True
        self.monitor.pause()
        try:
            yield
        finally:
            self.busy = was_busy
            if not was_busy:
                self.monitor.resume()

    def is_recording(self) -> bool:
        return listener() is self

    def claims_fake(self, handle: Tensor) -> bool:
        """The answer to code that asks whether a tensor is fake."""
        return self.taped(ASKS_IF_FAKE, self._claims_fake, handle)

    def _claims_fake(self, handle: Tensor) -> bool:
        with self.aside():
            node = self.builder.node(self.track(handle))
            if not info(node).parameter_free or outgrows_inputs(node, self.symbols.hints):
                return True
            given = (self.prober.real(n) for n in ancestors([node]) if n.op != "call_function")
            if not all(tensor is not None and has_values(tensor) for tensor in given):
                return True
            return self.fake_checks.answer(call_stack(), self.module)

    def _on_effect(self, effect: str) -> None:
        raise Untraceable(effect)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.busy:
            return func(*args, **kwargs)
        if func in SHAPE_QUERIES and not self.writer.tape.needs(args):
            return self._record(func, *args, **kwargs)
        return self.taped(func, partial(self._record, func), *args, **kwargs)

    def taped(self, func: Any, record: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Records a call of the model's, and writes it on the tape with its answer."""
        if self._inside_call:
            return record(*args, **kwargs)
        with self.aside():
            call, args, kwargs = self.writer.begin(func, args, kwargs, self.module)
        self._inside_call = True
        try:
            result = record(*args, **kwargs)
        finally:
            self._inside_call = False
        with self.aside():
            self.writer.end(call, result)
        return result

    def _record(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if compat.inside_custom_function():  # its `apply` was bound before tracing began
            raise Untraceable("calls a custom autograd function")
        if func in self._rewrites:
            with self:
                result = self._rewrites[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        with self.aside():
            result = self._dispatch(func, args, kwargs)
        fusable = self.fuses and func in PRODUCTS and not kwargs and isinstance(result, Proxy)
        return fuse(self, result) if fusable else result

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in DESCRIBES:
            return self._answer(func, args, kwargs)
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
            return self._read(func, args, kwargs)
        if func in RESHAPES_IN_PLACE:
            with self:
                self.busy = False
                result = RESHAPES_IN_PLACE[func](*args, **kwargs)
            return self._rebind(args[0], result)
        if func in (Tensor.requires_grad_, Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
            return self._set_requires_grad(*args, **kwargs)
        if getattr(func, "__name__", "") == "__set__":
            if func.__self__.__name__ == "data" and self._is_own_data(*args):
                return None  # the end of `weight.data *= mask`
            raise Untraceable(f"assigns to a tensor's .{func.__self__.__name__}")
        try:
            return self.call(func, args, kwargs, probe=func in PROBED or func in self.probed)
        except (compat.DataDependentOutputException, compat.GuardOnDataDependentSymNode):
            return self._call_with_integers(func, args, kwargs)

    def _sliced_losses(self, logits: Tensor, target: Tensor) -> Tensor | None:
        if self.heads is None or not torch.is_grad_enabled():
            return None
        with self.aside():
            head = Head.find(self, self.builder.node(self.track(logits)))
        if head is None or target.shape != (logits.shape[0], *logits.shape[2:]):
            return None
        if any(weight.target in self.split for weight in head.layer.all_input_nodes[1:]):
            return None
        self.heads.append(head)
        return head.losses(target)

    def _answer(self, func: Any, args: Any, kwargs: Any) -> Any:
        meta = value(self.builder.node(self.track(args[0])))
        answer = func(self.fakes.example(meta), *args[1:], **kwargs)
        if isinstance(answer, torch.Size):
            return torch.Size(map(_settled, answer))
        return _settled(answer)

    def _is_own_data(self, tensor: Tensor, data: Tensor) -> bool:
        origin = self.track(data).origin
        return bool(
            origin and origin[0].func in DATA and origin[0].operands == (self.track(tensor),)
        )

    def _rebind(self, tensor: Tensor, result: Tensor) -> Tensor:
        if not isinstance(tensor, Proxy) or self.track(tensor).node.op == "placeholder":
            raise Untraceable("reshapes a weight or an input in place")
        self.builder.rebind(tensor, self.track(result))
        return tensor

    def _set_requires_grad(self, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        if value(self.builder.node(self.track(tensor))).requires_grad == requires_grad:
            return tensor
        if not isinstance(tensor, Proxy):
            raise Untraceable("freezes or thaws a weight")
        self.builder.rebind(tensor, self.track(self.call(as_leaf, (tensor, requires_grad), {})))
        return tensor

    def track(self, tensor: Tensor) -> TrackedTensor:
        if not self.builder.knows(tensor):
            if isinstance(tensor, Proxy) or self.prober.made(tensor):
                raise Untraceable(
                    "reads a tensor that an untraced module passed out by a side door"
                )
            if tensor.grad_fn is not None and not self.prober.state.holds(tensor):
                raise Untraceable("calls compiled code")
        return self.builder.track(tensor)

    def _read(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Gives Python a tensor's value, if that can be checked before each step."""
        arguments, operands, _ = self.convert(func, args, kwargs)
        for node in map(self.builder.node, operands):
            tensor = self.prober.real(node) if info(node).parameter_free else None
            too_many = func is Tensor.tolist and tensor is not None and tensor.numel() > _MAX_READ
            if (
                tensor is None
                or not has_values(tensor)
                or too_many
                or self.module in self.no_guards
            ):
                raise Untraceable("reads a tensor's value in Python")
        op = CallSummary(Constant(None), ())
        self.builder.record(self.describe(func, arguments, operands, op))
        node = self.builder.calls[-1]
        answer = self.prober.real(node)
        # A count of this shard is not the batch's. A flag in the model mostly picks a shortcut.
        if self.shards and (self.module == LOSS or type(answer) in (int, float)):
            inputs = (n for n in ancestors([node]) if n.op == "placeholder")
            if any(value(each).shape for each in inputs):
                raise Untraceable("reads a value of the whole batch in Python")
        self.guards.append(ValueGuard(node, answer))
        self.reads[node] = self.module, call_stack()
        return answer

    def _call_with_integers(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A tensor that is used as a size or an index is read as Python would read it."""
        found = []

        def read(leaf: Any) -> Any:
            meta = value(self.track(leaf).node) if isinstance(leaf, Tensor) else None
            if meta is None or meta.shape or meta.dtype.is_floating_point:
                return leaf
            found.append(leaf)
            return self._read(Tensor.item, (leaf,), {})

        args, kwargs = map_leaves(read, (args, kwargs))
        if not found:
            raise Untraceable("needs a tensor's values to know a shape")
        return self._dispatch(func, args, kwargs)

    def call(self, func: Any, args: Any, kwargs: Any, probe: bool = False) -> Any:
        """Records a call, and returns what the model should see."""
        arguments, operands, originals = self.convert(func, args, kwargs)
        nodes = [self.builder.node(operand) for operand in operands]
        key = func, self.signature(arguments, operands)
        if probe:
            finding = self.probe(key, func, arguments, nodes)
            if (op := finding.op).effects and finding.changes:
                raise Untraceable("calls a custom autograd function that writes Python state")
        elif (op := self.fakes.known.get(key)) is None:  # type: ignore[assignment]
            was_symbolic = self.symbols.leading_is_free
            op, result = self._observe(func, arguments, operands, nodes)
            if was_symbolic and not self.symbols.leading_is_free and op.outputs and not op.aliases:
                self.probed.add(func)  # it has no symbolic form, and the next attempt will know
            if not op.outputs and not op.writes:
                return result  # a question about tensors, or a change of mode
            self.fakes.known[key] = op
        if not self.may_select and _selects(op, nodes):
            raise Untraceable("selects by value, so a shape depends on data")
        if op.returns and len(op.outputs) == 1 and not op.writes and not _must_stay(func):
            return unflatten(
                op.result, [originals[op.returns[0]]]
            )  # as `.float()` on a float tensor
        return self.finish(self.describe(func, arguments, operands, op), originals)

    def signature(self, arguments: Any, operands: tuple[TrackedTensor, ...]) -> Any:
        """Equal for calls to one function that must behave alike."""
        index = {operand: i for i, operand in enumerate(operands)}
        metas = tuple(value(self.builder.node(operand)) for operand in operands)
        return _freeze(arguments, index), metas, self._context()[:2]

    def finish(self, call: RecordedCall, originals: list[Tensor]) -> Any:
        self.calls_left -= 1
        if self.calls_left < 0:
            raise LongLoop(self.module)
        given = dict(zip(call.operands, originals, strict=True))
        results = self.builder.record(call)
        handles = [given[t] if t in given else self.builder.handle(t) for t in results]
        return unflatten(call.op.result, handles)

    def _observe(
        self, func: Any, arguments: Any, operands: tuple[TrackedTensor, ...], nodes: list[Node]
    ) -> tuple[CallSummary, Any]:
        index = {operand: i for i, operand in enumerate(operands)}

        def abstract(leaf: Any) -> Any:
            if isinstance(leaf, SymbolicSize):
                return self.symbols.symbolic(leaf.expr)
            return Operand(index[leaf]) if isinstance(leaf, TrackedTensor) else leaf

        op, result = self.fakes.observe(func, map_leaves(abstract, arguments), [*map(value, nodes)])
        self.symbols.check_complexity(dim for meta in op.outputs for dim in meta.shape)
        return op, result

    def probe(
        self, key: Any, func: Callable[..., Any], arguments: Any, nodes: Any, kind: Any = None
    ) -> InferredOp:
        """Calls with one `key` behave alike. Those of one `kind` may turn out to."""
        dims = tuple(self.symbols.resolve(dim) for node in nodes for dim in value(node).shape)
        if (key := (key, dims)) not in self._findings:
            linked = map_leaves(lambda a: a.node if isinstance(a, TrackedTensor) else a, arguments)
            survey = OpInference(func, linked, nodes, self.prober, self.symbols)
            self._findings[key] = survey.run(self._findings, kind and (kind, dims))
        self._findings[key].constrain_sizes(self.symbols)
        return self._findings[key]

    def convert(
        self, func: Any, args: Any, kwargs: Any
    ) -> tuple[Any, tuple[TrackedTensor, ...], list[Tensor]]:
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

    def describe(
        self, func: Any, arguments: Any, operands: Any, op: CallSummary, module: str | None = None
    ) -> RecordedCall:
        module = module or self.module
        return RecordedCall(func, arguments, operands, op, self._context(), module, current_line())

    def _context(self) -> ExecutionContext:
        if any(each not in self._interceptors for each in compat.interceptors()):
            raise Untraceable("sets a dispatch mode or saved-tensor hooks")
        if torch.get_default_dtype() != self._dtype or not _rounding() >= self._rounding:
            raise Untraceable("changes torch's default dtype or raises its float32 precision")
        region = self._reentrant or compat.checkpoint_region()
        number = None if region is None else self._regions.setdefault(region, len(self._regions))
        return current_context(self.device, number)

    def apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands in for `autograd.FunctionLayer.apply`."""
        if function is not CheckpointFunction:
            return self.taped(
                AutogradFunctionCall(function), partial(self._apply, function), *args, **kwargs
            )
        with self.aside():
            self.writer.note(CHECKPOINTS, (), self.module)
        outer, self._reentrant = self._reentrant, self._reentrant or object()
        try:
            return run_checkpointed(*args)
        finally:
            self._reentrant = outer

    def _apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self.aside():
            result = self.call(AutogradFunctionCall(function), args, kwargs, probe=True)
            self.writes.note_untraced_call(
                AutogradFunctionCall(function), *leaves_by_path((args, kwargs)).values()
            )
            return result


def as_leaf(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.detach().requires_grad_(requires_grad)


def _rounding() -> set[int]:
    """The backends that may multiply float32 in fewer bits, which a stage would not turn off."""
    backends: Any = torch.backends
    products = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
    return {i for i, product in enumerate(products) if product.fp32_precision in ("tf32", "bf16")}


def _settled(size: Any) -> Any:
    """A size that has become a constant goes back to being an ordinary number."""
    number = expression(size)
    return number if isinstance(number, (int, float)) else size


def _selects(op: CallSummary, operands: list[Node]) -> bool:
    """Whether a call makes a shape that depends on the parameters."""
    if not depends_on_data(dim for meta in op.outputs for dim in meta.shape):
        return False
    inherited = depends_on_data(dim for node in operands for dim in value(node).shape)
    return not inherited and not all(info(node).parameter_free for node in operands)


def _must_stay(func: Any) -> bool:
    """These do nothing to a fake tensor, but a real one may be laid out differently."""
    return func is Tensor.contiguous


def _freeze(item: Any, index: dict[TrackedTensor, int]) -> Any:
    if isinstance(item, (tuple, list)):
        return type(item), *[_freeze(part, index) for part in item]
    if isinstance(item, dict):
        return tuple((key, _freeze(part, index)) for key, part in item.items())
    if isinstance(item, slice):
        return slice, _freeze((item.start, item.stop, item.step), index)
    if isinstance(item, TrackedTensor):
        return TrackedTensor, index[item]
    return item if isinstance(item, SymbolicSize) else identity_key(item)
