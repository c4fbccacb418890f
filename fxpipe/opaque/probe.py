"""Learns about a call that fake tensors cannot run, by running it alone on small real ones."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from fxpipe._torch import compat
from fxpipe._torch.devices import device_guard
from fxpipe._torch.patches import suppress_output
from fxpipe._torch.remote_parameters import has_values
from fxpipe._torch.rng import reseeded
from fxpipe.ir.graph import Untraceable, concrete_arguments, value
from fxpipe.ir.pytree import flatten
from fxpipe.ir.sizes import SizePoint, SizeSymbols, depends_on_data, evaluate, numel
from fxpipe.opaque.argument_check import ArgumentCheck, InconsistentArguments
from fxpipe.opaque.constant_rng import ConstantRngMode
from fxpipe.opaque.dispatch_log import DispatchLog
from fxpipe.opaque.hidden_writes import HiddenWriteMode
from fxpipe.opaque.periodic_weights import PeriodicWeights, storage_of
from fxpipe.opaque.probe_monitor import ProbeMonitor
from fxpipe.state.containers import StateAddress
from fxpipe.state.watcher import StateWatcher

CHEAP_ELEMENTS = 2**18  # up to this many input elements, a probe runs at the real sizes
_SMALL = 8


@dataclass
class ProbeRun:
    """One real run."""

    point: SizePoint
    inputs: dict[Node, Tensor]
    device: torch.device
    result: Any = None
    random: bool = False
    reaches_outside: bool = False  # it prints, logs, reads the clock or the like
    changes: dict[StateAddress, Any] = field(
        default_factory=dict
    )  # Python state, as the call left it
    writes: dict[Node, Tensor] = field(default_factory=dict)  # inputs, as the call left them
    # What else it changed: tensors by their storage, and operands that are weights by their name.
    mutated_tensors: set[Hashable] = field(default_factory=set)
    draws: int = 0  # random numbers
    aliases: set[tuple[int, Node]] = field(default_factory=set)  # outputs that are views of inputs
    steps: tuple[Any, ...] = ()  # its ATen operations, each with its options
    kept_bytes: int = 0

    @property
    def outputs(self) -> list[Tensor]:
        return flatten(self.result)[0]

    @property
    def effects(self) -> bool:
        """Other than on `changes`."""
        return self.reaches_outside or bool(self.mutated_tensors)


class Prober:
    def __init__(
        self, state: StateWatcher, device: torch.device, stand_ins: PeriodicWeights | None = None
    ) -> None:
        self.state, self.device = state, device
        self.real: Callable[[Node], Tensor | None] = lambda node: None  # a node's true value
        self.resized: Callable[[Node, SizePoint], Tensor | None] = lambda node, point: None
        self.symbols: SizeSymbols  # of the attempt under way
        # For each kind of call that needs the accelerator: that, and which of a survey's sizes.
        self.settings: dict[Hashable, tuple[torch.device, int]] = {}
        self._made: set[StorageWeakRef] = set()
        self.stand_ins = stand_ins or PeriodicWeights()

    @property
    def devices(self) -> list[torch.device]:
        """Where to try made-up data. A bad index is an exception on the CPU, but on an accelerator
        it ends the process's use of the device; so that comes last, for code that needs it."""
        return list(dict.fromkeys([torch.device("cpu"), self.device]))

    def made(self, tensor: Tensor) -> bool:
        """Whether a probe left this tensor behind."""
        return tensor.layout == torch.strided and storage_of(tensor) in self._made

    def sample(self, node: Node, point: SizePoint, seed: int, device: torch.device) -> Tensor:
        """The true value where it needs no parameter, since indices must be valid; else noise."""
        meta = value(node)
        shape = [evaluate(dim, point) for dim in meta.shape]
        tensor = self.resized(node, point)
        tensor = self.real(node) if tensor is None else tensor
        if tensor is not None and self.stand_ins.replaces(tensor, device):
            tensor = self.stand_ins.make(shape, meta.dtype, seed, device)
        elif tensor is None or not has_values(tensor):
            tensor = _noise(shape, meta.dtype, seed, node.op == "get_attr")
        elif not depends_on_data(meta.shape):
            tensor = resize(tensor, shape)
        tensor = tensor.detach().to(device)
        if node.op == "get_attr":
            return nn.Parameter(tensor, meta.requires_grad)
        return tensor.clone().requires_grad_(meta.requires_grad)

    def consistency(self, arguments: Any, trial: ProbeRun) -> ArgumentCheck:
        return ArgumentCheck(arguments, trial.inputs, trial.point, self.symbols, self.real)

    def run(
        self, call: Callable[..., Any], arguments: Any, trial: ProbeRun, quiet: bool = False
    ) -> ProbeRun:
        """Runs inside a sandbox that the caller has opened.

        Raises `InconsistentArguments` rather than hand a kernel arguments that disagree, and `Untraceable`
        rather than write to the outside world.
        """
        fault = self.consistency(arguments, trial).fault() if trial.inputs else None
        # A tensor that is no leaf may be written in place.
        tensors = {n: t if n.op == "get_attr" else t.clone() for n, t in trial.inputs.items()}
        self._made.update(storage_of(t) for n, t in tensors.items() if n.op != "get_attr")
        args, kwargs = concrete_arguments(arguments, tensors.__getitem__, trial.point, trial.device)
        before, harness = self.state.snapshot(), DispatchLog(self._made, self.stand_ins)
        weights = {storage_of(t): n.target for n, t in tensors.items() if n.op == "get_attr"}
        hidden = HiddenWriteMode(harness, call, tensors.values())
        monitor = ProbeMonitor(self.state, lambda _: setattr(trial, "reaches_outside", True), fault)
        monitor.on_extension = hidden.before_extension
        try:
            noise = ConstantRngMode() if quiet else contextlib.nullcontext()
            current = device_guard(trial.device)
            seeded = reseeded(self.device, 0)
            watched = torch.autograd.set_multithreading_enabled(False)  # for backward passes
            with (
                watched,
                current,
                suppress_output(),
                seeded,
                harness,
                hidden,
                noise,
                monitor.installed(),
            ):
                trial.result = call(*args, **kwargs)
            harness.find_hidden_writes()
            changed = set(map(compat.storage_id, harness.written.values()))
            mine = {compat.storage_id(t): n for n, t in tensors.items()}
            written = (mine[storage] for storage in changed & mine.keys())
            trial.writes = {node: tensors[node].detach().clone() for node in written}
        except Untraceable as refusal:
            if not monitor.stopped_kernel:
                raise
            self.state.restore(before)
            raise InconsistentArguments(refusal.reason) from None
        finally:
            harness.undo()
            self.state.rebound += harness.rebound
        stores = (compat.storage_id(t) if t.layout == torch.strided else 0 for t in trial.outputs)
        trial.aliases = {(i, mine[store]) for i, store in enumerate(stores) if store in mine}
        cells = self.state.cells
        trial.changes = {
            address: cells[address[0]].read().get(address[1])
            for address in self.state.changes(before)
        }
        mutated_tensors = [former for _, former in harness.rebound]
        mutated_tensors += [t for t in harness.written.values() if compat.storage_id(t) not in mine]
        trial.mutated_tensors = {
            weights.get(storage, storage) for storage in map(storage_of, mutated_tensors)
        }
        trial.random, trial.draws = harness.random, harness.draws
        trial.steps, trial.kept_bytes = tuple(harness.steps), harness.kept_bytes(trial.outputs)
        return trial


def resize(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Cuts each axis short, or repeats it."""
    tensor = tensor.detach()
    for axis, (have, want) in enumerate(zip(tensor.shape, shape, strict=True)):
        if have != want:
            tensor = tensor.index_select(axis, torch.arange(want).to(tensor.device) % have)
    return tensor


def _noise(shape: list[int], dtype: torch.dtype, seed: int, is_weight: bool) -> Tensor:
    generator, tensor = (
        torch.Generator().manual_seed(seed),
        torch.empty(shape, dtype=dtype, device="cpu"),
    )
    if not (dtype.is_floating_point or dtype.is_complex):
        return tensor.random_(0, 2, generator=generator)
    return tensor.normal_(0, max(shape, default=1) ** -0.5 if is_weight else 1, generator=generator)


def probe_sizes(
    operands: Sequence[Node], free: Sequence[sympy.Symbol], point: SizePoint
) -> dict[str, int]:
    """Smaller sizes for a probe, unless the real ones are cheap."""
    size = sum(numel(value(node).shape, point) for node in operands if node.op != "get_attr")
    return {} if size <= CHEAP_ELEMENTS else {s.name: min(point[s.name], _SMALL) for s in free}
