"""`ForeignCalls`: turns what a lazy recording cannot look into, or should not, into single calls.

An expert layer reads which tokens each expert gets, or sorts the tokens by that. Recorded as it is,
it would stop the pipeline or seem to mix all rows. So when a small module first does either, it is
probed, and if it keeps rows independent, what it has recorded is dropped for one opaque call. From
then on its Python runs only in the stages.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.fx.proxy import TraceError

from fxpipe._torch import compat
from fxpipe._torch.redirect import redirect_functions, unredirected
from fxpipe.ir.graph import Untraceable, leaves_of, op_name, reachable
from fxpipe.ir.pytree import Constant, TreeSpec, flatten, paths
from fxpipe.lazy.foreign.declared import declared_target
from fxpipe.lazy.foreign.flex import FlexCalls
from fxpipe.lazy.foreign.padding import plain_form
from fxpipe.lazy.foreign.probed import ProbedCalls, ProbedTarget
from fxpipe.lazy.foreign.probed_state import ProbedState
from fxpipe.lazy.foreign.target import ForeignTarget
from fxpipe.lazy.graph import Call, Signature, Value
from fxpipe.opaque.declared.declaration import Declaration
from fxpipe.opaque.declared.libraries import flex_functions
from fxpipe.opaque.declared.registry import declaration_of, intercepting_declared
from fxpipe.opaque.module import OpaqueModule
from fxpipe.state.call_monitor import ShadowedBuiltin

_LEVELS = 2  # a router may return lists of tokens, and then the module around it has to be opaque
_SHUFFLES = {"sort", "argsort", "index", "index_select", "index_put", "index_add", "index_copy"}
_SHUFFLES_ALONG_AN_AXIS = {"gather", "scatter", "scatter_add", "scatter_reduce"}


class Host(Protocol):
    """The recorder."""

    device: torch.device

    def is_lazy(self, tensor: Tensor) -> bool:
        """Whether an operation on this tensor would be recorded."""

    def value_of(self, tensor: Tensor) -> Value: ...

    def record(self, signature: Signature, inputs: Sequence[Value]) -> Sequence[Tensor]: ...

    def run_now(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Computes the arguments, and makes the call for real."""


class KnownCalls:
    """What the recordings of one model have learnt."""

    def __init__(self, model: nn.Module) -> None:
        self.size = sum(parameter.numel() for parameter in model.parameters())
        self.probed = ProbedCalls()
        self.opaque: set[nn.Module] = set()
        self.examined: set[tuple[str, bool]] = set()  # for shuffles; by path and training mode
        self.is_small: dict[str, bool] = {}
        # The Python modules whose `type` must not give lazy tensors away, by their globals' id.
        self.type_users: dict[int, ShadowedBuiltin] = {}


@dataclass(eq=False)
class _ModuleCall:
    """A module's call that has not yet returned."""

    module: nn.Module
    path: str
    arguments: tuple[Any, Any]
    is_refused: bool = False
    has_shuffled: bool = False  # a submodule has, which could not be opaque by itself


class _BecomesOpaque(BaseException):
    """Unwinds a module's call."""

    def __init__(self, call: _ModuleCall) -> None:
        self.call = call


class ForeignCalls:
    """Serves one recording of a model."""

    def __init__(self, host: Host, model: nn.Module, known: KnownCalls) -> None:
        self._host = host
        self._model = model
        self._known = known
        self._flex = FlexCalls(host.value_of)
        self._open: list[_ModuleCall] = []
        self._states: set[ProbedState] = set()  # that the recorded calls rely on

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """Catches this thread's calls to declared Python functions, and to flex attention."""
        with (
            intercepting_declared(self._call_declared),
            redirect_functions(flex_functions(), self._call_flex),
        ):
            yield
        self._check_states()

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """For an autograd function's class or a custom operator, with some lazy argument."""
        if form := plain_form(function):
            return form(*args, **kwargs)
        tensors, arguments = flatten((args, kwargs))
        inputs = [self._host.value_of(tensor) for tensor in tensors]
        target = _declared(declaration_of(function), arguments, inputs)
        if target is None:
            if _may_hide_weights(arguments):
                raise Untraceable(f"passes a module or a closure to {function.__name__}")
            target = self._known.probed.function_target(
                function, arguments, inputs, self._host.device
            )
        if target is None:
            self.before_read()
            return self._host.run_now(getattr(function, "apply", function), args, kwargs)
        return self._record(target, inputs)

    def call_module(
        self, module: nn.Module, path: str, run: Callable[[], Any], args: Any, kwargs: Any
    ) -> Any:
        """Returns the result of `run`, which records the module's call, or of an opaque call."""
        call = _ModuleCall(module, path, (args, kwargs))
        if module in self._known.opaque and (found := self._as_opaque(call)):
            return self._record(*found)
        self._open.append(call)
        try:
            result = run()
        except _BecomesOpaque as signal:
            if signal.call is not call:
                raise
            is_opaque = True
        else:
            is_opaque = self._replaces_shuffles(call, result)
        finally:
            self._open.pop()
        if is_opaque and (found := self._as_opaque(call)):
            return self._record(*found)
        return result

    def before_read(self) -> None:
        """Python needs a lazy value. Unwinds to a module that can be opaque, if one is running."""
        for call in reversed(self._open[-_LEVELS:]):
            if self._as_opaque(call):
                raise _BecomesOpaque(call)
        self._check_states()

    def _call_declared(self, declaration: Declaration, /, *args: Any, **kwargs: Any) -> Any:
        tensors, arguments = flatten((args, kwargs))
        if any(map(self._host.is_lazy, tensors)):
            inputs = [self._host.value_of(tensor) for tensor in tensors]
            if target := _declared(declaration, arguments, inputs):
                return self._record(target, inputs)
        return declaration.apply(*args, **kwargs)

    def _call_flex(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not any(map(self._host.is_lazy, leaves_of((args, kwargs), Tensor))):
            return unredirected(function)(*args, **kwargs)
        try:
            return self._record(*self._flex.describe(function, args, kwargs))
        except TraceError as error:
            raise Untraceable(
                f"gives flex attention a mod that cannot be traced ({error})"
            ) from None

    def _record(self, target: ForeignTarget, inputs: Sequence[Value]) -> Any:
        if isinstance(target, ProbedTarget):
            self._states.add(target.state)
        return target.result(self._host.record(target.signature, inputs))

    def _check_states(self) -> None:
        """Calls run after the model's Python, which may have changed what they read."""
        if not all(state.holds() for state in self._states):
            for state in self._states:
                state.may_change = True

    # Expert layers

    def _as_opaque(self, call: _ModuleCall) -> tuple[ForeignTarget, list[Value]] | None:
        """The target and the inputs of a module's call as an opaque one, if it can be that."""
        if call.is_refused or not self._is_small(call):
            return None
        module, host = call.module, self._host
        leaves, arguments = flatten(call.arguments)
        weights = (*module.named_parameters(), *module.named_buffers())
        names = {id(weight): name for name, weight in weights}
        opaque = OpaqueModule(call.path, module, arguments, "", names, host.device, True)
        inputs = [host.value_of(tensor) for tensor in (*leaves, *opaque.parameters.values())]
        is_new = module not in self._known.opaque
        if _may_hide_weights(arguments) or (is_new and self._has_outside_ties(module)):
            target = None
        else:
            target = self._known.probed.module_target(opaque, inputs, host.device)
        if target is None:
            call.is_refused = True
            return None
        self._known.opaque.add(module)
        return target, inputs

    def _is_small(self, call: _ModuleCall) -> bool:
        """A module whose submodules have most of the parameters would leave nothing to split."""
        if call.path not in self._known.is_small:
            below = {
                id(p): p.numel() for child in call.module.children() for p in child.parameters()
            }
            is_small = (
                call.module is not self._model and 2 * sum(below.values()) <= self._known.size
            )
            self._known.is_small[call.path] = is_small
        return self._known.is_small[call.path]

    def _has_outside_ties(self, module: nn.Module) -> bool:
        """Whether it holds weights or lazy tensors that a stage would not be passed."""
        own = set(module.modules())
        for each in own:
            hidden = (compat.CALL_OVERRIDE, compat.SUBMODULES)
            tables = compat.weight_tables(each)
            attributes = [
                item
                for name, item in vars(each).items()
                if name not in hidden and not any(item is table for table in tables)
            ]
            tensors, spec = flatten(attributes)
            others = (m for m in _constants(spec) if isinstance(m, nn.Module) and m not in own)
            if any(map(self._host.is_lazy, tensors)) or any(map(_has_parameters, others)):
                return True
        return any(map(compat.has_backward_hooks, own))

    def _replaces_shuffles(self, call: _ModuleCall, result: Any) -> bool:
        """Whether a module that has just returned has shuffled tokens, and can be opaque."""
        key = call.path, call.module.training
        if key in self._known.examined or not self._is_small(call):
            return False
        self._known.examined.add(key)
        given, made = (
            {self._host.value_of(t).call for t in flatten(item)[0] if self._host.is_lazy(t)}
            for item in (call.arguments, result)
        )

        def sources(inner: Call | None) -> list[Call | None]:
            return [] if inner is None or inner in given else [v.call for v in inner.inputs]

        inside = filter(None, reachable(made, sources) - given)
        has_shuffled = any(each.module == call.path and _shuffles(each) for each in inside)
        if not (has_shuffled or call.has_shuffled):
            return False
        if self._as_opaque(call):
            return True
        if has_shuffled and len(self._open) > 1:
            self._open[-2].has_shuffled = True
        return False


def _declared(
    declaration: Declaration | None, arguments: TreeSpec, inputs: Sequence[Value]
) -> ForeignTarget | None:
    if declaration is None:
        return None
    metas = tuple(value.meta for value in inputs)
    return declared_target(declaration, arguments, metas, torch.is_grad_enabled())


def _shuffles(call: Call) -> bool:
    """Whether a call moves data about by integers that depend on parameters."""
    target = call.signature.target
    if not isinstance(target, compat.OpOverload) or not call.inputs or call.inputs[0].weight:
        return False
    if not any(v.constant is None and not v.meta.dtype.is_floating_point for v in call.inputs):
        return False
    if op_name(target) in _SHUFFLES_ALONG_AN_AXIS:
        rank = len(call.inputs[0].meta.shape)
        return rank < 2 or call.signature.args[1] % rank != rank - 1
    return op_name(target) in _SHUFFLES


def _constants(spec: TreeSpec) -> list[Any]:
    return [leaf.value for _, leaf in paths(spec) if isinstance(leaf, Constant)]


def _has_parameters(item: Any) -> bool:
    return isinstance(item, nn.Module) and next(item.parameters(), None) is not None


def _may_hide_weights(arguments: TreeSpec) -> bool:
    """Whether an argument may lead the callee to tensors that are not among its inputs."""
    return any(
        _has_parameters(item)
        or (inspect.ismethod(item) and _has_parameters(item.__self__))
        or (inspect.isfunction(item) and item.__closure__ is not None)
        for item in _constants(arguments)
    )
