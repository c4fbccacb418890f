"""Runs a model's Python again at each call, against a tape, without computing anything.

Each torch call is compared with the next one on the tape, and answered with a handle. Whatever the
Python reads, a change that matters shows as another call, so nothing has to list what might change.
Whatever it writes is written here, in order, in every process. A handle that it keeps becomes the
real tensor when the step has computed that.
"""

from __future__ import annotations

import gc
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from fxpipe._torch import compat
from fxpipe.ir.graph import LOSS, ROOT, SourceLine, TensorMeta, Untraceable
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.pytree import TreeSpec, fingerprint, flatten, unflatten
from fxpipe.ir.sizes import SizePoint, SymbolicSize
from fxpipe.state.call_monitor import current_line, line_of
from fxpipe.tracer.autograd_functions import (
    AutogradFunctionCall,
    listener,
    listening,
    run_checkpointed,
)
from fxpipe.tracer.canonical_forms import RESHAPES_IN_PLACE
from fxpipe.tracer.proxy import Proxy, meta_tensor
from fxpipe.tracer.replay.matcher import TapeMatcher
from fxpipe.tracer.replay.overrides import intercepting_modules, not_intercepting, overriding
from fxpipe.tracer.replay.tape import (
    ASKS_IF_FAKE,
    CHECKPOINTS,
    KEEPS,
    RETURNS,
    ArgumentSite,
    CallSignature,
    OpaqueCallKey,
    ReturnedArgument,
    ReturnedProxy,
    Tape,
    TapedCall,
    describe,
    has_tensors,
    leaves_by_path,
    mode_reader,
    repeats,
    returned_tensors,
)
from fxpipe.tracer.request import call_model, call_plainly
from fxpipe.tracer.special_functions import SHAPE_QUERIES

# Another tape, and what gives the call's sizes for it, or None if it does not hold.
Alternative = tuple[Tape, Callable[[], SizePoint | None]]


@dataclass
class Divergence:
    """Where the Python has left a tape."""

    module: str = ROOT
    line: SourceLine | None = None
    sites: set[ArgumentSite] = field(
        default_factory=set
    )  # if there are any, only their numbers differed
    is_pinned: bool = False  # the trace holds for only one value of a number that has changed
    calls: list[Any] = field(default_factory=list)  # that it has made, less the objects among them


class Diverged(BaseException):
    """Ends a replay. Not an `Exception`, which user code may swallow."""

    def __init__(self, divergence: Divergence) -> None:
        self.divergence = divergence


class Replayer(TorchFunctionMode):
    """One run. Where it leaves its tape, it goes on with an alternative that has come the same way,
    so that switching between modes repeats no effect."""

    busy = False

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[..., Any] | None,
        matcher: TapeMatcher,
        alternatives: Sequence[Alternative] = (),
    ) -> None:
        super().__init__()
        self.model, self.loss_fn, self.matcher = model, loss_fn, matcher
        self.log: list[CallSignature] = []
        self.output: TreeSpec | None = None  # around the graph's results
        self.kept: list[Proxy] = []
        self.deferred: list[Callable[[], None]] = []  # until the call is sure to stand
        self._alternatives = [a for a in alternatives if a[0].opaque == matcher.tape.opaque]
        self._handles: list[Proxy] = []
        self._objects: dict[int, Any] = {}
        self._outer = ROOT  # the running code, if it is in no module
        self._failure: Divergence | None = None
        self._changed: Divergence | None = None  # numbers, after which the run goes on

    def run(self, inputs: Inputs, device: torch.device, loss_only: bool) -> None:
        """Raises `Diverged` unless the Python follows a tape to its end."""
        self._modes = mode_reader(device)
        try:
            with _without_collections():
                self._follow(inputs, loss_only)
                if not self._failure:
                    self._find_kept()
        except Diverged:
            pass
        except (Untraceable, Exception) as error:  # which tracing will meet again, and explain
            self._fail(line_of(error.__traceback__), _frames_of(error))
        if divergence := self._failure or self._changed:
            calls = *(each.values for each in self.log), *divergence.calls
            divergence.calls = [[v for v in values if type(v) is not tuple] for values in calls]
            raise Diverged(divergence)

    def _follow(self, inputs: Inputs, loss_only: bool) -> None:
        handles: list[Proxy] = []
        for index, tensor in enumerate(inputs.tensors):
            twin = inputs.twins.get(index)
            handles.append(
                self._new(meta_tensor(tensor.shape, tensor.dtype))
                if twin is None
                else handles[twin]
            )
        given = unflatten(inputs.spec, handles)
        before, generator, tape = fingerprint(given), torch.get_rng_state(), self.matcher.tape
        tapes = (tape, *(other for other, _ in self._alternatives))
        with ExitStack() as stack:
            stack.enter_context(overriding(pair for each in tapes for pair in each.overrides))
            stack.enter_context(intercepting_modules(tape.intercepted, self._enter))
            stack.enter_context(listening(self))
            stack.enter_context(self)
            output, loss = call_model(self._enter, self.model, self.loss_fn, given)
        if _was_seeded_since(generator):
            torch.set_rng_state(generator)
            raise Untraceable("seeds torch's generator")
        if fingerprint(given) != before:
            raise Untraceable("changes an object that it is passed")
        tensors: list[Any] = []
        if not loss_only:
            tensors, self.output = flatten(output)
        self._note(RETURNS, returned_tensors(tensors, loss))

    def _enter(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for `loss_fn`, and for calls to the modules that are opaque or compiled."""
        if listener() is not self:
            return call_plainly(callee, *args, **kwargs)
        if callee is self.loss_fn:
            self._outer = LOSS
        if id(callee) not in self.matcher.tape.opaque:
            return call_plainly(callee, *args, **kwargs)
        with not_intercepting(callee):  # so that its guard finds it as it was, which is quickest
            call = OpaqueCallKey.of(callee, (args, kwargs))
            return self._answer_aside(call, leaves_by_path((args, kwargs)))

    def apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands in for `autograd.FunctionLayer.apply`."""
        if function is not CheckpointFunction:
            return self._answer_aside(AutogradFunctionCall(function), *args, **kwargs)
        with compat.without_torch_function():
            self._note(CHECKPOINTS, ())
        return run_checkpointed(*args)

    def defer(self, action: Callable[[], None]) -> None:
        self.deferred.append(action)

    def claims_fake(self, handle: Tensor) -> bool:
        return self._answer_aside(ASKS_IF_FAKE, handle)

    def _answer_aside(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        with compat.without_torch_function():
            if (guard := self.matcher.tape.guards.get(func)) and any(guard.changes()):
                raise Untraceable("has changed what an untraced call will read")
            return self.__torch_function__(func, (), args, kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        matcher, log = self.matcher, self.log
        tape = matcher.tape
        if func in SHAPE_QUERIES and not (tape.data_dependent and tape.needs(args)):
            return func(*args, **kwargs) if kwargs else func(*args)
        kinds: list[Any] = []
        values: list[Any] = []
        describe((*args, kwargs) if kwargs else args, kinds, values, self._objects)
        found = tuple.__new__(CallSignature, (func, self._modes(), kinds, values))
        call = tape.calls[len(log)]
        if call.signature != found:
            if func in tape.tensorless and not has_tensors(found):
                return func(*args, **(kwargs or {}))
            if log and repeats(log[-1], found):
                return args[0]
            call = self._reconcile(call, found)
        log.append(found)
        if call.result is None:
            return self._new(self.matcher.blank(call.leaves[0]))
        return unflatten(call.result, [self._answer(leaf, call, found) for leaf in call.leaves])

    def _new(self, like: Tensor) -> Proxy:
        handle = compat.make_subclass(Proxy, like)
        handle.tape_index = len(self._handles)
        self._handles.append(handle)
        return handle

    def _answer(self, leaf: Any, call: TapedCall, found: CallSignature) -> Any:
        kind = type(leaf)
        if kind is TensorMeta:
            return self._new(self.matcher.blank(leaf))
        if kind is ReturnedProxy:
            handle = self._handles[leaf.position]
            if found.func in RESHAPES_IN_PLACE:
                reshaped = compat.make_subclass(Proxy, self.matcher.blank(leaf.meta))
                compat.swap_contents(handle, reshaped)
            return handle
        if kind is ReturnedArgument:
            captured = self.matcher.tensors.get(call.signature.values[leaf.position])
            return self._objects[found.values[leaf.position][0]] if captured is None else captured
        return self.matcher.size(leaf.expr) if kind is SymbolicSize else leaf

    def _note(self, event: str, values: Iterable[Any]) -> None:
        found = CallSignature(event, (), [], [])
        describe(values, found.kinds, found.values, self._objects)
        self._reconcile(self.matcher.tape.calls[len(self.log)], found)
        self.log.append(found)

    def _reconcile(self, call: TapedCall, found: CallSignature) -> TapedCall:
        """The entry that answers a call which is not plainly equal to the expected one."""
        if self.matcher.matches(call, found, self._objects):
            return call
        if not (self._changed or self._failure) and (other := self._switch(found)):
            return other
        sites = self.matcher.changed_numbers(call, found, self._objects)
        if sites is None or found.func is KEEPS:
            failure = self._fail(current_line(), _frames())
            failure.calls.append(found.values)
            raise Diverged(failure)
        self._changed = self._changed or self._divergence(call.line, _frames())
        self._changed.sites.update(sites)
        return call

    def _switch(self, found: CallSignature) -> TapedCall | None:
        position, log = len(self.log), (*self.log, found)
        for tape, bind in self._alternatives:
            if (
                position >= len(tape.calls)
                or (call := tape.calls[position]).signature[:3] != found[:3]
            ):
                continue
            if call.handles == len(self._handles) and (point := self._aside(bind)) is not None:
                matcher = TapeMatcher(tape, point)
                pairs = zip(tape.calls, log, strict=False)
                if all(matcher.matches(old, new, self._objects) for old, new in pairs):
                    self.matcher = matcher
                    return call
        return None

    def _aside(self, work: Callable[[], SizePoint | None]) -> SizePoint | None:
        self.busy = True
        try:
            return work()
        finally:
            self.busy = False

    def _find_kept(self) -> None:
        """The handles that outlive the run are those that the model has stored somewhere."""
        references = list(map(weakref.ref, self._handles))
        self._handles = [None] * len(references)  # type: ignore[list-item]
        if any(reference() is not None for reference in references):
            gc.collect(0)  # which has all the reference cycles that the run has made
        indices = [index for index, reference in enumerate(references) if reference() is not None]
        self._note(KEEPS, indices)
        self.kept = [references[index]() for index in indices]  # type: ignore[misc]

    def _fail(self, line: SourceLine | None, frames: Iterable[FrameType]) -> Divergence:
        """Remembers the first failure, since a bare `except` may catch it."""
        self._failure = self._failure or self._divergence(line, frames)
        return self._failure

    def _divergence(self, line: SourceLine | None, frames: Iterable[FrameType]) -> Divergence:
        """Blames the innermost module that contains both the expected call and the running code."""
        tape = self.matcher.tape
        expected = tape.calls[len(self.log)]
        paths = {id(module): path for path, module in self.model.named_modules()}
        modules = (f.f_locals["self"] for f in frames if f.f_code is compat.CALL_WITH_HOOKS)
        module = next((paths[id(m)] for m in modules if id(m) in paths), self._outer)
        while module and not (module in tape.modules and _contains(module, expected.module)):
            module = module.rpartition(".")[0]
        return Divergence(module, line or expected.line)


@contextmanager
def _without_collections() -> Iterator[None]:
    """What is made inside stays in the garbage collector's youngest generation."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _was_seeded_since(state: Tensor) -> bool:
    """Any other change to torch's generator comes from another thread."""
    if (now := torch.get_rng_state()).equal(state):
        return False
    return now.equal(torch.Generator().manual_seed(torch.initial_seed()).get_state())


def _frames() -> Iterator[FrameType]:
    """The running ones, innermost first."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _frames_of(error: BaseException) -> Iterator[FrameType]:
    return reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)])


def _contains(outer: str, inner: str) -> bool:
    return f"{inner}.".startswith(f"{outer}.")
