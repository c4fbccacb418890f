"""Compares one pipelined step with the unsplit model's, and then undoes the effects of both."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import rng
from fxpipe._torch.colocate import colocate_model_calls
from fxpipe._torch.functional_call import swapped_weights
from fxpipe._torch.remote_parameters import is_remote
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.graph import LOSS, ROOT, where
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.pytree import flatten
from fxpipe.opaque.constant_rng import ConstantRngMode
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.engine import Engine
from fxpipe.runtime.params.dtensors import full_tensor
from fxpipe.runtime.side_effects.tensor_backup import TensorBackup, is_dense
from fxpipe.state.reachable import ReachableState, StateSnapshot
from fxpipe.state.watcher import StateWatcher
from fxpipe.tracer.request import default_loss, main_tensors

Errors = dict[tuple[str, str], float]  # by the module, and what of it was compared
Returns = list[tuple[str, list[Tensor]]]  # each module call's, in the order of their ends
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_LEEWAY = 4  # the pipeline's error may be this many times the unsplit model's own rounding error


class Mismatch(AssertionError):
    """The pipeline and the unsplit model disagree."""

    def __init__(self, module: str, what: str, error: float, tolerance: float) -> None:
        super().__init__(
            f"The pipeline first differs from the unsplit model in {where(module, None)}: {what} "
            f"has a relative error of {error:.2g}, and rounding explains {tolerance:.2g}."
        )
        self.module = module


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` compared and found equal."""

    modules: int
    gradients: int
    buffers: int
    largest_error: float
    rounding: float | None = None  # the unsplit model's own error, if the match had to allow for it

    def __repr__(self) -> str:
        text = (
            f"The pipeline matches the unsplit model in {self.modules} module outputs, "
            f"{self.gradients} gradients and {self.buffers} buffers; the largest relative error is "
            f"{self.largest_error:.2g}."
        )
        if self.rounding is None:
            return text
        return (
            f"{text} Half precision explains that: it moves the unsplit model itself by up to "
            f"{self.rounding:.2g}. It could also hide a fault, so verify in float32 too."
        )


@dataclass
class _Outcome:
    """What one side's step has computed."""

    has_loss: bool  # if so, `results` holds the loss, and otherwise the output's tensors
    results: list[Tensor]
    gradients: Mapping[str, Tensor | None]
    buffers: dict[str, Tensor]
    returns: Returns

    @classmethod
    def of(cls, model: nn.Module, has_loss: bool, result: Any, returns: list[Any]) -> _Outcome:
        gradients = {
            n: full_tensor(p.grad) for n, p in model.named_parameters() if not is_remote(p)
        }
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        results = [tensor.detach() for tensor in flatten(result)[0]]
        return cls(has_loss, results, gradients, buffers, returns)


class _ConstantRngSeed(StepSeed):
    """Makes random operations constant, since the two sides would draw different numbers."""

    def seeded(self, device: torch.device, *key: int) -> Any:
        return ConstantRngMode()

    def unmanaged(self) -> Any:
        return ConstantRngMode()


def verify(engine: Engine, inputs: Inputs) -> VerifyReport:
    """Runs a step on both sides, and raises `Mismatch` if they differ by more than rounding.

    Each replica is compared by itself, on its own shard, and each process judges its own gradients.
    """
    runner = engine.runner
    generators = rng.get_state(runner.devices)
    try:
        if runner.rounds:  # The model's Python may draw masks, which a pipeline's ranks share.
            runner.rounds.align_generators()
        with runner.without_replicas():
            return _compare(engine, inputs)
    finally:
        rng.set_state(generators, runner.devices)


def _compare(engine: Engine, inputs: Inputs) -> VerifyReport:
    cache, runner = engine.program_cache, engine.runner
    model = cache.model
    _, _, target = inputs.call()
    loss_fn = None if cache.needs_target and not target else cache.loss_fn
    precision = _precision(model)
    device = runner.devices[0]
    with runner.placement.whole():
        with _restoring_state(model, loss_fn):
            expected = _run_unsplit(model, loss_fn, inputs.copied(), device)
        in_half = precision > torch.finfo(torch.float32).eps
        rounding = _rounding_errors(model, loss_fn, inputs, device, expected) if in_half else {}
    with _restoring_state(model, loss_fn):
        if expected.has_loss:
            call = PipelineCall(inputs.copied(), _ConstantRngSeed(), for_loss=True)
            result = engine.call(call)
        else:
            call = PipelineCall(inputs.without_target().copied(), _ConstantRngSeed())
            result = engine.call(call)
            _back_propagate(result)
        found = _Outcome.of(model, expected.has_loss, result, [])
        lazy_reason = cache.choice.reason(call)
    with _restoring_state(model, loss_fn):
        found.returns = _module_outputs(engine, inputs.without_target().copied(), lazy_reason)

    if expected.has_loss:  # Libraries compute it in float32, even for a model in float64.
        precision = max(precision, torch.finfo(expected.results[0].dtype).eps)
    return _judge(expected, found, precision**0.5, rounding)


def _module_outputs(engine: Engine, inputs: Inputs, lazy_reason: str | None) -> Returns:
    """What each module call returns inside the pipeline."""
    if lazy_reason is None:
        return engine.module_outputs(inputs, _ConstantRngSeed())
    with _keeping_returns(engine.program_cache.model) as returns:
        engine.lazy.run(PipelineCall(inputs, _ConstantRngSeed()), lazy_reason)
    return returns


@contextmanager
def _keeping_returns(model: nn.Module) -> Iterator[Returns]:
    """Yields a list that gets a copy of what each module call returns."""
    returns: Returns = []

    def keep(path: str, module: nn.Module, args: Any, result: Any) -> None:
        returns.append((path, [tensor.detach().clone() for tensor in main_tensors(result)]))

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(keep, path)))
        yield returns


def _judge(expected: _Outcome, found: _Outcome, tolerance: float, rounding: Errors) -> VerifyReport:
    """Raises `Mismatch` for the first error that neither `tolerance` nor `rounding` explains."""
    errors = _errors(expected, found)
    for key, error in errors.items():
        allowed = max(tolerance, _LEEWAY * rounding.get(key, 0))
        if not error <= allowed:
            raise Mismatch(*key, error, allowed)
    worst = max(errors.values(), default=0.0)
    return VerifyReport(
        modules=len(found.returns),
        gradients=sum(grad is not None for grad in expected.gradients.values()),
        buffers=len(expected.buffers),
        largest_error=worst,
        rounding=max(rounding.values()) if worst > tolerance else None,
    )


def _rounding_errors(
    model: nn.Module, loss_fn: Any, inputs: Inputs, device: torch.device, unsplit: _Outcome
) -> Errors:
    """How far half precision takes the unsplit model from its own step in float32."""

    def to_float32(tensor: Tensor) -> Tensor:
        if tensor.dtype not in _HALF_DTYPES:
            return tensor
        return tensor.detach().float().requires_grad_(tensor.requires_grad)

    inputs = replace(inputs, tensors=[*map(to_float32, inputs.tensors)]).copied()
    with _restoring_state(model, loss_fn), swapped_weights(model, to_float32), ExitStack() as modes:
        for kind in {parameter.device.type for parameter in model.parameters()}:
            modes.enter_context(torch.autocast(kind, enabled=False))
        try:
            precise = _run_unsplit(model, loss_fn, inputs, device)
        except RuntimeError:  # it runs only in half precision
            return {}
    return {key: error for key, error in _errors(precise, unsplit).items() if error < math.inf}


def _run_unsplit(model: nn.Module, loss_fn: Any, inputs: Inputs, device: torch.device) -> _Outcome:
    """Runs the model's own forward and backward passes, and records what each module returns."""
    args, kwargs, target = inputs.call()
    with colocate_model_calls(device), ConstantRngMode():
        with _keeping_returns(model) as returns:
            output = model(*args, **kwargs)
        loss = loss_fn(output, *target) if loss_fn else default_loss(output)
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.backward()
            return _Outcome.of(model, True, loss, returns)
        _back_propagate(output)
    return _Outcome.of(model, False, output, returns)


def _back_propagate(output: Any) -> None:
    """Back-propagates the output's mean square, for a model that has no loss."""
    if terms := [t.abs().square().mean() for t in flatten(output)[0] if t.requires_grad]:
        torch.autograd.backward(terms)


def _precision(model: nn.Module) -> float:
    """The machine epsilon of the coarsest dtype in use, autocast's included."""
    dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()} or {torch.float32}
    kinds = {p.device.type for p in model.parameters()}
    dtypes |= {torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def _errors(expected: _Outcome, found: _Outcome) -> Errors:
    """The relative errors, in the order in which a fault spreads: forwards, and then backwards."""
    errors: Errors = {}

    def compare(module: str, what: str, theirs: Any, mine: Any, floor: float = 0) -> None:
        error = 0 if theirs is None and mine is None else math.inf
        if theirs is not None and mine is not None and theirs.shape == mine.shape:
            theirs, mine = _comparable(theirs), _comparable(mine)
            # The unsplit model may spread a NaN from a token that the pipeline leaves out.
            if not (mine.isnan() & ~theirs.isnan()).any():
                theirs, mine = theirs.nan_to_num(0), mine.nan_to_num(0)
                error = float((theirs - mine).norm()) / (max(float(theirs.norm()), floor) or 1)
        errors[module, what] = max(error, errors.get((module, what), 0))

    calls = defaultdict(list)  # the pipeline's lack those inside opaque modules
    for path, tensors in expected.returns:
        calls[path].append(tensors)
    for path, tensors in found.returns:
        if calls[path]:
            for pair in zip(calls[path].pop(0), tensors, strict=False):
                compare(path, "its output", *pair)
    for pair in zip(expected.results, found.results, strict=True):
        compare(ROOT, "the loss" if expected.has_loss else "the output", *pair)
    for name, buffer in expected.buffers.items():
        compare(name.rpartition(".")[0], f"the buffer {name}", buffer, found.buffers[name])
    gradients = (_comparable(grad) for grad in expected.gradients.values() if grad is not None)
    norms = [grad.nan_to_num(0).norm() for grad in gradients]
    # A tiny gradient is all rounding, so each is judged against a share of the whole norm.
    floor = 0.1 * float(torch.stack(norms).norm()) if norms else 0
    for name, grad in reversed(list(found.gradients.items())):
        what = f"the gradient of {name}"
        compare(name.rpartition(".")[0], what, expected.gradients[name], grad, floor)
    return errors


def _comparable(tensor: Tensor) -> Tensor:
    """A dense float64 copy on the CPU. Infinities, as in a mask, become large numbers."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.detach().to_dense().to("cpu", torch.float64).clamp(-1e100, 1e100)


@contextmanager
def _restoring_state(model: nn.Module, loss_fn: Any) -> Iterator[None]:
    """Starts with no gradients, and puts back the gradients, all tensors and the Python state."""
    state = StateWatcher.around(model, loss_fn)
    reachable = ReachableState({ROOT: model, LOSS: loss_fn})
    snapshot = StateSnapshot(reachable)
    owned = {*map(id, model.buffers()), *map(id, model.parameters())}
    loose = [
        TensorBackup.of(t) for t in reachable.tensors.values() if id(t) not in owned and is_dense(t)
    ]
    gradients = {p: p.grad for p in model.parameters()}
    weights = *model.parameters(), *model.buffers()
    saved = {t: t.detach().clone() for t in weights if not is_remote(t)}
    model.zero_grad()
    try:
        devices = list({t.device for t in saved if not t.is_cpu})
        kind = devices[0].type if devices else "cpu"
        with torch.random.fork_rng(devices, device_type=kind), torch.enable_grad():
            yield
    finally:
        state.restore(state.initial)
        snapshot.restore()  # which has the globals too
        for backup in loose:
            backup.restore()
        for tensor, values in saved.items():
            if tensor.shape == values.shape:
                tensor.data.copy_(values)
            else:  # a buffer that grows
                tensor.data = values
        for parameter, grad in gradients.items():
            parameter.grad = grad
