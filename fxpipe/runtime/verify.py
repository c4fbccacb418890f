"""Compares one pipelined step with the unsplit model's, and leaves no mark of either."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxpipe.absent import is_absent
from fxpipe.colocate import Colocate
from fxpipe.randomness import StepSeed
from fxpipe.runtime.distributed.dtensors import full
from fxpipe.tracer import Inputs
from fxpipe.tracer.attempt import default_loss, main_tensors
from fxpipe.tracer.graph import ROOT, where
from fxpipe.tracer.noise import Silence
from fxpipe.tracer.state import State
from fxpipe.tracer.structure import flatten

if TYPE_CHECKING:
    from fxpipe.runtime.engine import Engine


class Mismatch(AssertionError):
    """The pipeline and the unsplit model disagree."""

    def __init__(self, module: str, what: str, error: float, tolerance: float) -> None:
        super().__init__(
            f"The pipeline first differs from the unsplit model in {where(module, None)}: {what} "
            f"has a relative error of {error:.2g}, and rounding explains {tolerance:.2g}."
        )
        self.module = module


@dataclass(frozen=True)
class Report:
    """What `verify` compared and found equal."""

    modules: int
    gradients: int
    buffers: int
    largest_error: float

    def __repr__(self) -> str:
        return (
            f"The pipeline matches the unsplit model in {self.modules} module outputs, "
            f"{self.gradients} gradients and {self.buffers} buffers; the largest relative error is "
            f"{self.largest_error:.2g}."
        )


@dataclass
class _Outcome:
    results: list[Tensor]
    gradients: Mapping[str, Tensor | None]
    buffers: dict[str, Tensor]

    @classmethod
    def of(cls, model: nn.Module, result: Any) -> _Outcome:
        gradients = {n: full(p.grad) for n, p in model.named_parameters() if not is_absent(p)}
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        return cls([tensor.detach() for tensor in flatten(result)[0]], gradients, buffers)


class _Silent(StepSeed):
    """The two sides would draw their noise differently, so neither gets any."""

    def seeded(self, device: torch.device, *key: int) -> Any:
        return Silence()

    def unmanaged(self) -> Any:
        return Silence()


def verify(engine: Engine, inputs: Inputs) -> Report:
    """Each replica is compared by itself, on its own shard. A process judges its own gradients."""
    crew = engine.crew
    replicas, crew.replicas = crew.replicas, None
    try:
        return _compare(engine, inputs)
    finally:
        crew.replicas = replicas


def _compare(engine: Engine, inputs: Inputs) -> Report:
    model, loss_fn = engine.planning.model, engine.planning.loss_fn
    if engine.planning.needs_target and not inputs.call()[2]:
        loss_fn = None
    returns: list[tuple[str, list[Tensor]]] = []
    with engine.crew.residence.whole(), _undone(model, loss_fn):
        output, loss = _run_unsplit(model, loss_fn, inputs.copied(), returns)
        expected = _Outcome.of(model, output if loss is None else loss)
    with _undone(model, loss_fn):
        if loss is None:
            result = engine.call(inputs.without_target().copied(), None, _Silent())
            _back_propagate(result)
        else:
            result = engine.call(inputs.copied(), 1.0, _Silent())
        found = _Outcome.of(model, result)
    with _undone(model, loss_fn):
        traced = engine.module_outputs(inputs.without_target().copied(), _Silent())

    judge = _Judge(_tolerance(model))
    judge.modules(returns, traced)
    for theirs, mine in zip(expected.results, found.results, strict=True):
        judge.compare(ROOT, "the output" if loss is None else "the loss", theirs, mine)
    for name, buffer in expected.buffers.items():
        judge.compare(name.rpartition(".")[0], f"the buffer {name}", buffer, found.buffers[name])
    judge.gradients(expected.gradients, found.gradients)
    gradients = sum(grad is not None for grad in expected.gradients.values())
    return Report(len(traced), gradients, len(expected.buffers), judge.worst)


def _run_unsplit(model: nn.Module, loss_fn: Any, inputs: Inputs, returns: list[Any]) -> Any:
    def note(path: str, module: nn.Module, args: Any, result: Any) -> None:
        returns.append((path, [tensor.detach().clone() for tensor in main_tensors(result)]))

    args, kwargs, target = inputs.call()
    with Colocate(), Silence():
        with ExitStack() as hooks:
            for path, module in model.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(note, path)))
            output = model(*args, **kwargs)
        loss = loss_fn(output, *target) if loss_fn else default_loss(output)
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.backward()
            return output, loss
        _back_propagate(output)
    return output, None


def _back_propagate(output: Any) -> None:
    """Stands in for a loss where there is none."""
    if terms := [t.abs().square().mean() for t in flatten(output)[0] if t.requires_grad]:
        torch.autograd.backward(terms)


def _tolerance(model: nn.Module) -> float:
    dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()} or {torch.float32}
    kinds = {p.device.type for p in model.parameters()}
    dtypes |= {torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    return max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.5


class _Judge:
    def __init__(self, tolerance: float) -> None:
        self.tolerance, self.worst = tolerance, 0.0

    def compare(self, module: str, what: str, expected: Any, found: Any, floor: float = 0) -> None:
        error = float("inf")
        if expected is None and found is None:
            error = 0
        elif expected is not None and found is not None and expected.shape == found.shape:
            expected, found = _plain(expected), _plain(found)
            error = float((expected - found).norm()) / (max(float(expected.norm()), floor) or 1)
        if not error <= self.tolerance:
            raise Mismatch(module, what, error, self.tolerance)
        self.worst = max(self.worst, error)

    def modules(self, expected: list[Any], found: list[Any]) -> None:
        """Both list the calls as they ended; the pipeline's lack those inside opaque modules."""
        calls: dict[str, list[list[Tensor]]] = {}
        for path, tensors in expected:
            calls.setdefault(path, []).append(tensors)
        for path, tensors in found:
            for theirs, mine in zip(calls[path].pop(0), tensors, strict=False):
                self.compare(path, "its output", theirs, mine)

    def gradients(self, expected: Mapping[str, Any], found: Mapping[str, Any]) -> None:
        """Last layer first, as a wrong gradient spreads backwards. A tiny one is all rounding."""
        present = [_plain(grad).norm() for grad in expected.values() if grad is not None]
        floor = 0.1 * float(torch.stack(present).norm()) if present else 0
        for name in reversed(list(found)):
            module = name.rpartition(".")[0]
            self.compare(module, f"the gradient of {name}", expected[name], found[name], floor)


def _plain(tensor: Tensor) -> Tensor:
    """Comparable by subtraction, also where a mask holds infinities."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.detach().to_dense().to("cpu", torch.float64).nan_to_num(0).clamp(-1e100, 1e100)


@contextmanager
def _undone(model: nn.Module, loss_fn: Any) -> Iterator[None]:
    """Starts with no gradients, and puts back the gradients, weights, buffers and Python state."""
    state = State.around(model, loss_fn)
    gradients = {p: p.grad for p in model.parameters()}
    weights = *model.parameters(), *model.buffers()
    saved = {t: t.detach().clone() for t in weights if not is_absent(t)}
    model.zero_grad()
    try:
        accelerators = {t.device for t in saved if not t.is_cpu}
        with torch.random.fork_rng(list(accelerators)), torch.enable_grad():
            yield
    finally:
        state.restore(state.initial)
        for tensor, original in saved.items():
            tensor.data.copy_(original)
        for parameter, grad in gradients.items():
            parameter.grad = grad
