"""Runs a model's Python again at each call, against a tape, without computing anything.

Each torch call is compared with the next one on the tape, and answered with a proxy. Whatever the
Python reads, a change that matters shows as another call, so nothing has to list what might change.
Whatever it writes is written here, in order, in every process. A proxy that it keeps becomes the
real tensor when the step has computed that.
"""

from __future__ import annotations

import gc
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from fxpipe._torch import compat, patches
from fxpipe.ir.graph import LOSS, ROOT, AutogradFunctionCall, SourceLine, TensorMeta, Untraceable
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.pytree import TreeSpec, fingerprint, flatten, unflatten
from fxpipe.ir.sizes import SizePoint, SymbolicSize
from fxpipe.state.call_stack import current_line, line_of
from fxpipe.tracer.autograd_functions import listener, listening, run_checkpointed
from fxpipe.tracer.canonical_forms import RESHAPES_IN_PLACE
from fxpipe.tracer.proxy import Proxy, meta_tensor
from fxpipe.tracer.replay.matcher import TapeMatcher
from fxpipe.tracer.replay.overrides import REPLAY_BUILTINS, intercepting_modules, not_intercepting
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
    add_arguments,
    event_signature,
    leaves_by_path,
    mode_reader,
    returned_tensors,
)
from fxpipe.tracer.request import call_model, call_plainly
from fxpipe.tracer.special_functions import SHAPE_QUERIES


class AlternativeTape(NamedTuple):
    """The tape of another cached trace, to which a replay may switch."""

    tape: Tape
    bind_sizes: Callable[[], SizePoint | None]  # the call's sizes, or None if its guards fail


@dataclass
class Divergence:
    """Where the Python has left a tape."""

    module: str = ROOT
    line: SourceLine | None = None
    sites: set[ArgumentSite] = field(default_factory=set)  # if any, only their numbers differed
    is_pinned: bool = False  # the trace holds for only one value of a number that has changed
    calls: list[Any] = field(default_factory=list)  # each one's arguments, other than objects


class Diverged(BaseException):
    """Ends a replay. Not an `Exception`, which user code may swallow."""

    def __init__(self, divergence: Divergence) -> None:
        self.divergence = divergence


class Replayer(TorchFunctionMode):
    """One replay of a model and its `loss_fn`.

    Where the Python leaves the tape, it goes on with an alternative that has had the same calls so
    far. So a model that switches between modes runs its Python only once.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[..., Any] | None,
        matcher: TapeMatcher,
        device: torch.device,
        alternatives: Sequence[AlternativeTape] = (),
    ) -> None:
        super().__init__()
        self.matcher = matcher  # of the tape that is being followed
        self.output: TreeSpec | None = None  # the model's output, around the graph's results
        self.kept: list[Proxy] = []  # that the model has stored
        self.deferred: list[Callable[[], None]] = []  # effects that wait until the replay is kept
        self.busy = False  # with fxpipe's own work
        self._model = model
        self._loss_fn = loss_fn
        self._read_modes = mode_reader(device)
        self._alternatives = [a for a in alternatives if a.tape.opaque == matcher.tape.opaque]
        self._log: list[CallSignature] = []
        self._proxies: list[Any] = []  # by their `tape_index`
        self._objects: dict[int, Any] = {}  # the arguments that signatures give by id
        self._top_level = ROOT  # the running code, where it is in no module
        self._failure: Divergence | None = None
        # Only numbers have differed. The replay then goes on, so as to find them all.
        self._changed_numbers: Divergence | None = None

    def run(self, inputs: Inputs, loss_only: bool) -> None:
        """Raises `Diverged` unless the Python follows a tape to its end."""
        try:
            with patches.paused_garbage_collection():
                self._call_model(inputs, loss_only)
                if not self._failure:
                    self._find_kept()
        except Diverged:
            pass
        except (Untraceable, Exception) as error:  # which tracing will meet again, and explain
            self._fail(line_of(error.__traceback__), _frames_of(error))
        if divergence := self._failure or self._changed_numbers:
            calls = *(each.values for each in self._log), *divergence.calls
            divergence.calls = [[v for v in values if type(v) is not tuple] for values in calls]
            raise Diverged(divergence)

    def _call_model(self, inputs: Inputs, loss_only: bool) -> None:
        proxies: list[Proxy] = []
        for index, tensor in enumerate(inputs.tensors):
            if (first := inputs.duplicates.get(index)) is not None:  # it is passed twice
                proxies.append(proxies[first])
            else:
                proxies.append(self._new_proxy(meta_tensor(tensor.shape, tensor.dtype)))
        given = unflatten(inputs.spec, proxies)
        given_before = fingerprint(given)
        rng_before = torch.get_rng_state()
        tapes = self.matcher.tape, *(other.tape for other in self._alternatives)
        builtins = (place for tape in tapes for place in tape.shadowed_builtins)
        with (
            patches.shadow_builtins(builtins, REPLAY_BUILTINS),
            intercepting_modules(self.matcher.tape.intercepted, self._enter),
            listening(self),
            self,
        ):
            output, loss = call_model(self._enter, self._model, self._loss_fn, given)
        if _was_seeded_since(rng_before):
            torch.set_rng_state(rng_before)
            raise Untraceable("seeds torch's generator")
        if fingerprint(given) != given_before:
            raise Untraceable("changes an object that it is passed")
        tensors: list[Any] = []
        if not loss_only:
            tensors, self.output = flatten(output)
        self._match_event(RETURNS, returned_tensors(tensors, loss))

    def _find_kept(self) -> None:
        """The proxies that outlive the run are those that the model has stored somewhere."""
        references = list(map(weakref.ref, self._proxies))
        self._proxies = [None] * len(references)
        if any(reference() is not None for reference in references):
            gc.collect(0)  # collection was paused, so the run's cycles are all in that generation
        indices = [index for index, reference in enumerate(references) if reference() is not None]
        self._match_event(KEEPS, indices)
        self.kept = [references[index]() for index in indices]  # type: ignore[misc]

    # What the model's Python calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # This runs for each torch call of every step, so the usual path avoids function calls.
        tape, log = self.matcher.tape, self._log
        if func in SHAPE_QUERIES and not (tape.data_dependent and tape.has_shape_query(args)):
            return func(*args, **kwargs) if kwargs else func(*args)
        kinds: list[Any] = []
        values: list[Any] = []
        add_arguments((*args, kwargs) if kwargs else args, kinds, values, self._objects)
        found = tuple.__new__(CallSignature, (func, self._read_modes(), kinds, values))
        call = tape.calls[len(log)]
        if call.signature != found:
            if func in tape.tensorless and not found.has_tensors:
                return func(*args, **(kwargs or {}))
            if log and found.repeats(log[-1]):
                return args[0]
            call = self._match(call, found)
        log.append(found)
        if call.result is None:
            return self._new_proxy(self.matcher.meta_tensor(call.leaves[0]))
        return unflatten(
            call.result, [self._result_leaf(leaf, call, found) for leaf in call.leaves]
        )

    def _enter(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Replaces the call of `loss_fn`, and those of the modules that are opaque or compiled."""
        if listener() is not self:
            return call_plainly(callee, *args, **kwargs)
        if callee is self._loss_fn:
            self._top_level = LOSS
        if id(callee) not in self.matcher.tape.opaque:
            return call_plainly(callee, *args, **kwargs)
        with not_intercepting(callee):  # so that its guard finds it untouched, which is quickest
            key = OpaqueCallKey.of(callee, (args, kwargs))
            return self._answer_from_tape(key, leaves_by_path((args, kwargs)))

    def apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Replaces `autograd.Function.apply`."""
        if function is not CheckpointFunction:
            return self._answer_from_tape(AutogradFunctionCall(function), *args, **kwargs)
        with compat.without_torch_function():
            self._match_event(CHECKPOINTS, ())
        return run_checkpointed(*args)

    def claims_fake(self, proxy: Tensor) -> bool:
        """The answer that the traced code got when it asked whether this tensor is fake."""
        return self._answer_from_tape(ASKS_IF_FAKE, proxy)

    def defer(self, effect: Callable[[], None]) -> None:
        self.deferred.append(effect)

    def _answer_from_tape(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For a call that no function mode sees."""
        with compat.without_torch_function():
            if (guard := self.matcher.tape.guards.get(func)) and not guard.holds():
                raise Untraceable("has changed what an untraced call will read")
            return self.__torch_function__(func, (), args, kwargs)

    # Building results

    def _new_proxy(self, like: Tensor) -> Proxy:
        proxy = compat.make_subclass(Proxy, like)
        proxy.tape_index = len(self._proxies)
        self._proxies.append(proxy)
        return proxy

    def _result_leaf(self, leaf: Any, call: TapedCall, found: CallSignature) -> Any:
        """Turns one of a taped call's `leaves` into what the model gets."""
        kind = type(leaf)
        if kind is TensorMeta:
            return self._new_proxy(self.matcher.meta_tensor(leaf))
        if kind is ReturnedProxy:
            proxy = self._proxies[leaf.position]
            if found.func in RESHAPES_IN_PLACE:
                reshaped = compat.make_subclass(Proxy, self.matcher.meta_tensor(leaf.meta))
                compat.swap_contents(proxy, reshaped)
            return proxy
        if kind is ReturnedArgument:
            captured = self.matcher.tensors.get(call.signature.values[leaf.position])
            return self._objects[found.values[leaf.position][0]] if captured is None else captured
        return self.matcher.size(leaf.expr) if kind is SymbolicSize else leaf

    # Matching calls that are not plainly equal to the tape's

    def _match_event(self, event: str, values: Iterable[Any]) -> None:
        found = event_signature(event, values, self._objects)
        self._match(self.matcher.tape.calls[len(self._log)], found)
        self._log.append(found)

    def _match(self, expected: TapedCall, found: CallSignature) -> TapedCall:
        """The entry of this tape or another that answers a call. Raises `Diverged` if none does."""
        if self.matcher.matches(expected, found, self._objects):
            return expected
        if not (self._changed_numbers or self._failure) and (other := self._switch_tape(found)):
            return other
        sites = self.matcher.changed_numbers(expected, found, self._objects)
        if sites is None or found.func is KEEPS:
            failure = self._fail(current_line(), _running_frames())
            failure.calls.append(found.values)
            raise Diverged(failure)
        if not self._changed_numbers:
            self._changed_numbers = self._locate(expected.line, _running_frames())
        self._changed_numbers.sites.update(sites)
        return expected

    def _switch_tape(self, found: CallSignature) -> TapedCall | None:
        """Moves to an alternative that matches every call so far and this one, if there is one."""
        position, log = len(self._log), (*self._log, found)
        for tape, bind_sizes in self._alternatives:
            if position >= len(tape.calls):
                continue
            call = tape.calls[position]
            if not call.signature.has_form_of(found) or call.proxies_before != len(self._proxies):
                continue
            self.busy = True
            try:
                point = bind_sizes()
            finally:
                self.busy = False
            if point is not None:
                matcher = TapeMatcher(tape, point)
                pairs = zip(tape.calls, log, strict=False)
                if all(matcher.matches(old, new, self._objects) for old, new in pairs):
                    self.matcher = matcher
                    return call
        return None

    def _fail(self, line: SourceLine | None, frames: Iterable[FrameType]) -> Divergence:
        """Remembers the first failure, since a bare `except` in the model may catch it."""
        self._failure = self._failure or self._locate(line, frames)
        return self._failure

    def _locate(self, line: SourceLine | None, frames: Iterable[FrameType]) -> Divergence:
        """Names the innermost module that contains both the expected call and the running code."""
        tape = self.matcher.tape
        expected = tape.calls[len(self._log)]
        paths = {id(module): path for path, module in self._model.named_modules()}
        running = (f.f_locals["self"] for f in frames if f.f_code is compat.CALL_WITH_HOOKS)
        module = next((paths[id(m)] for m in running if id(m) in paths), self._top_level)
        while module and not (module in tape.modules and _contains(module, expected.module)):
            module = module.rpartition(".")[0]
        return Divergence(module, line or expected.line)


def _was_seeded_since(state: Tensor) -> bool:
    """Whether torch's generator was just seeded. A replay draws nothing, so any other change to it
    comes from another thread."""
    if (now := torch.get_rng_state()).equal(state):
        return False
    return now.equal(torch.Generator().manual_seed(torch.initial_seed()).get_state())


def _running_frames() -> Iterator[FrameType]:
    """Innermost first."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _frames_of(error: BaseException) -> Iterator[FrameType]:
    """Innermost first."""
    return reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)])


def _contains(outer: str, inner: str) -> bool:
    """Whether one module's path is another's, or that of a module around it."""
    return f"{inner}.".startswith(f"{outer}.")
