"""Runs a module or a function on one rank, and undoes it unless the other ranks can skip it."""

from __future__ import annotations

import contextvars
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from fxpipe._torch import compat, rng
from fxpipe._torch.functional_call import swapped_weights
from fxpipe.ir.graph import Untraceable, reachable
from fxpipe.ir.pytree import (
    PLAIN,
    PLAIN_TORCH,
    Constant,
    fingerprint,
    flatten,
    paths,
    unflatten,
)
from fxpipe.opaque.autograd_use import AutogradUseCheck
from fxpipe.opaque.dispatch_log import DispatchLog
from fxpipe.opaque.hidden_writes import HiddenWriteMode
from fxpipe.opaque.periodic_weights import PeriodicWeights
from fxpipe.opaque.probe import outside_checkpoint
from fxpipe.opaque.probe_monitor import ProbeMonitor
from fxpipe.state.watcher import StateWatcher

# Packages whose globals hold only caches.
_UNWATCHED = {*sys.stdlib_module_names, "torch", "fxpipe", "numpy", "sympy", "triton"}


@dataclass
class Task:
    """A call that uses weights of one rank. Every rank describes it alike."""

    name: str  # for messages
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    weights: Sequence[Tensor]
    module: nn.Module | None = None  # whose `forward` it is

    def __post_init__(self) -> None:
        self.tensors, self.spec = flatten((self.args, self.kwargs))
        self.operands = list({id(t): t for t in (*self.tensors, *self.weights)}.values())
        self.buffers = list(self.module.buffers()) if self.module else []


@dataclass
class Outcome:
    """What a task did on its rank."""

    result: Any
    aliases: list[Tensor]  # of the operands, as it was given them: leaves, if they need gradients
    written: list[int]  # the buffers that it changed, by index
    has_drawn: bool  # from torch's generators


def run_alone(task: Task, device: torch.device) -> Outcome | None:
    """None if the task has an effect that the others would miss, or fails. It has then done
    nothing, so that all ranks can run its code, and meet the effect or the error together."""
    aliases = {id(operand): _as_leaf(operand) for operand in task.operands}
    call = unflatten(task.spec, [aliases[id(tensor)] for tensor in task.tensors])
    objects = (leaf.value for _, leaf in paths(task.spec) if isinstance(leaf, Constant))
    context = contextvars.copy_context()
    state = StateWatcher.around(task.module or task.function, *objects, *context.values())
    variables = _variables(context)
    log = DispatchLog(set(), PeriodicWeights())
    arguments, generators = fingerprint(call), rng.get_state([device])
    flags = [(alias, alias.requires_grad) for alias in aliases.values()]
    first_node = compat.next_node_number()
    try:
        with _observing(task, aliases, state, log):
            result = context.run(task.function, *call[0], **call[1])
        log.find_hidden_writes()
        written = _written_buffers(task, log)
        if (
            written is not None
            and not state.changes(state.initial)
            and (fingerprint(call), _variables(context)) == (arguments, variables)
            and all(alias.requires_grad == flag for alias, flag in flags)
            and _can_be_sent(result, task, aliases)
            and _has_own_history(result, [*aliases.values()], state, first_node)
        ):
            has_drawn = not _are_equal(generators, rng.get_state([device]))
            return Outcome(result, [*aliases.values()], written, has_drawn)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (Exception, Untraceable):
        pass
    log.undo()
    for tensor, former in reversed(log.rebound):
        tensor.data = former
    for alias, flag in flags:
        if alias.requires_grad != flag:
            alias.detach_()
    state.restore(state.initial)
    rng.set_state(generators, [device])
    return None


class _Monitor(ProbeMonitor):
    """Also watches the globals of libraries, where some collect auxiliary losses."""

    def _on_first_call(self, code: CodeType, namespace: dict[str, Any]) -> None:
        super()._on_first_call(code, namespace)
        package = namespace.get("__name__", "torch").partition(".")[0]
        if package not in _UNWATCHED and code.co_name != "<module>":
            self._state.watch_code(code, namespace)


def _variables(context: contextvars.Context) -> dict[Any, int]:
    return {variable: id(item) for variable, item in context.items()}


def _as_leaf(tensor: Tensor) -> Tensor:
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    leaf = nn.Parameter(tensor.detach()) if isinstance(tensor, nn.Parameter) else tensor.detach()
    vars(leaf).update(vars(tensor))
    return leaf.requires_grad_()


@contextmanager
def _observing(
    task: Task, aliases: Mapping[int, Tensor], state: StateWatcher, log: DispatchLog
) -> Iterator[None]:
    """Gives the module its aliases, and watches it as a probe would."""
    module, stderr = task.module, sys.stderr
    hidden_writes = HiddenWriteMode(log, module or task.function, aliases.values())
    monitor = _Monitor(state, None, on_extension=hidden_writes.before_extension)
    with (
        swapped_weights(module, lambda w: aliases.get(id(w), w)) if module else nullcontext(),
        outside_checkpoint(),
        log,
        hidden_writes,
        AutogradUseCheck([*aliases.values()]),
        monitor.installed(),
    ):
        captured: Any = sys.stderr
        yield
    stderr.write(captured.getvalue())


def _written_buffers(task: Task, log: DispatchLog) -> list[int] | None:
    """None if it has changed an older tensor that is neither its weight nor its buffer."""
    storages = set(map(compat.storage_id, log.written.values())) - _storages(task.weights)
    if log.rebound or not storages <= _storages(task.buffers):
        return None
    return [index for index, buffer in enumerate(task.buffers) if _storages([buffer]) & storages]


def _can_be_sent(result: Any, task: Task, aliases: Mapping[int, Tensor]) -> bool:
    """Whether copies would serve as well. That of a view would not follow a later write."""
    tensors, spec = flatten(result)
    given = set(map(id, aliases.values()))
    made = [tensor for tensor in tensors if id(tensor) not in given]
    constants = (leaf.value for _, leaf in paths(spec) if isinstance(leaf, Constant))
    older = _storages([*task.tensors, *task.buffers]) - _storages(task.weights)
    return (
        all(isinstance(constant, (*PLAIN, *PLAIN_TORCH)) for constant in constants)
        and all(_is_dense(tensor) and not vars(tensor) for tensor in made)
        and not _storages(made) & older
        and bool(pickle.dumps((spec, [*map(type, made)])))  # which raises for a local class
    )


def _has_own_history(result: Any, leaves: list[Tensor], state: StateWatcher, first: int) -> bool:
    """Whether `autograd.grad` for `leaves` gives every gradient that the result leads to."""
    roots = (get_gradient_edge(t).node for t in flatten(result)[0] if t.requires_grad)
    own = set(map(id, leaves))

    def is_foreign(node: Any) -> bool:
        if (leaf := getattr(node, "variable", None)) is not None:
            return id(leaf) not in own and (isinstance(leaf, nn.Parameter) or state.holds(leaf))
        # A reentrant checkpoint makes its graph only in the backward pass.
        return compat.node_number(node) < first or node.name() == "CheckpointFunctionBackward"

    def sources(node: Any) -> list[Any]:
        return [] if is_foreign(node) else [each for each, _ in node.next_functions if each]

    return not any(map(is_foreign, reachable(roots, sources)))


def _is_dense(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (
        is_wrapper or tensor.is_nested or tensor.is_quantized or tensor.is_meta
    )


def _storages(tensors: Sequence[Tensor]) -> set[int]:
    return {compat.storage_id(tensor) for tensor in tensors if _is_dense(tensor)}


def _are_equal(first: Any, second: Any) -> bool:
    return all(map(torch.equal, *(flatten([s["torch"], s["devices"]])[0] for s in (first, second))))
