"""Learns about a call that fake tensors cannot run, by running it alone on small real ones."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from fxpipe._torch import compat
from fxpipe._torch.compat import storage_of
from fxpipe._torch.devices import device_guard
from fxpipe._torch.patches import suppress_output
from fxpipe._torch.remote_parameters import has_values
from fxpipe._torch.rng import reseeded
from fxpipe.ir.graph import Untraceable, Work, concrete_arguments, value
from fxpipe.ir.pytree import flatten
from fxpipe.ir.sizes import SizePoint, SizeSymbols, depends_on_data, evaluate, numel
from fxpipe.opaque.argument_check import ArgumentCheck, InconsistentArguments
from fxpipe.opaque.constant_rng import ConstantRngMode
from fxpipe.opaque.dispatch_log import DispatchLog
from fxpipe.opaque.hidden_writes import HiddenWriteMode
from fxpipe.opaque.periodic_weights import PeriodicWeights
from fxpipe.opaque.probe_monitor import ProbeMonitor
from fxpipe.opaque.work.tally import WorkTally
from fxpipe.state.containers import StateAddress
from fxpipe.state.watcher import StateWatcher

CHEAP_ELEMENTS = 2**18  # up to this many input elements, a probe runs at the real sizes
_SMALL_SIZE = 8  # of each symbolic axis otherwise
_LARGE_INPUT = 2**20  # elements

Arguments = Any  # a node's `(args, kwargs)`, with nodes and symbolic sizes in them


@dataclass
class ProbeRun:
    """One real run of a call. The first three fields set it up; `Prober.run` fills in the rest."""

    point: SizePoint
    inputs: dict[Node, Tensor]
    device: torch.device
    result: Any = None
    random: bool = False
    random_numbers: int = 0  # how many it drew
    has_external_effects: bool = False  # it prints, logs, reads the clock or the like
    state_writes: dict[StateAddress, Any] = field(default_factory=dict)  # with their last values
    input_writes: dict[Node, Tensor] = field(default_factory=dict)  # inputs, as the call left them
    # What else it changed: operands that are weights by their name, other tensors by their storage.
    mutated_tensors: set[Hashable] = field(default_factory=set)
    aliases: set[tuple[int, Node]] = field(default_factory=set)  # outputs that are views of inputs
    aten_calls: tuple[Any, ...] = ()  # each operator, with its scalar arguments
    kept_bytes: int = 0  # for the backward pass
    work: Work = field(default_factory=Work)

    @property
    def outputs(self) -> list[Tensor]:
        return flatten(self.result)[0]

    @property
    def has_effects(self) -> bool:
        """Other than `state_writes` and `input_writes`."""
        return self.has_external_effects or bool(self.mutated_tensors)


class Prober:
    """Makes inputs for the calls of one model, and runs those calls without lasting effects."""

    def __init__(
        self,
        state: StateWatcher,
        device: torch.device,
        periodic_weights: PeriodicWeights | None = None,
        on_large_input: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_large_input` is called before a slow probe, and may raise."""
        self._on_large_input = on_large_input
        self.state = state
        self.device = device
        self.periodic_weights = periodic_weights or PeriodicWeights()
        self.allows_extensions = True  # False for fake tensors, whose pointers lead nowhere
        # For each kind of call that fails on the CPU: its device, and which choice of sizes worked.
        self.known_settings: dict[Hashable, tuple[torch.device, int]] = {}
        self._made: set[StorageWeakRef] = set()
        # These belong to the tracing attempt under way; see `begin_attempt`.
        self._symbols: SizeSymbols
        self.real: Callable[[Node], Tensor | None] = lambda node: None
        self._resized: Callable[[Node, SizePoint], Tensor | None] = lambda node, point: None

    def begin_attempt(
        self,
        symbols: SizeSymbols,
        real: Callable[[Node], Tensor | None],
        resized: Callable[[Node, SizePoint], Tensor | None],
    ) -> None:
        """Tells the prober about the graph whose nodes it is to probe.

        `real` gives a node's true value, or None if that needs a parameter. `resized` gives a large
        value at other sizes, or None if it is better cut from the true one.
        """
        self._symbols = symbols
        self.real = real
        self._resized = resized

    @property
    def devices(self) -> list[torch.device]:
        """Where to try made-up data. A bad index is an exception on the CPU, but on an accelerator
        it ends the process's use of the device; so that comes last, for code that needs it."""
        return list(dict.fromkeys([torch.device("cpu"), self.device]))

    def made(self, tensor: Tensor) -> bool:
        """Whether a probe left this tensor behind."""
        return tensor.layout == torch.strided and storage_of(tensor) in self._made

    def sample(self, node: Node, point: SizePoint, seed: int, device: torch.device) -> Tensor:
        """An input for a probe: the node's true value where that needs no parameter, since indices
        must be valid, and otherwise a random one."""
        meta = value(node)
        is_weight = node.op == "get_attr"
        shape = [evaluate(dim, point) for dim in meta.shape]
        tensor = self._resized(node, point)
        if tensor is None:
            tensor = self.real(node)
        if tensor is not None and self.periodic_weights.replaces(tensor, device):
            tensor = self.periodic_weights.make(shape, meta.dtype, seed, device)
        elif tensor is None or not has_values(tensor):
            tensor = _random_tensor(shape, meta.dtype, seed, is_weight)
        elif not depends_on_data(meta.shape):
            tensor = resize(tensor, shape)
        tensor = tensor.detach().to(device)
        if is_weight:
            return nn.Parameter(tensor, meta.requires_grad)
        if tensor.is_floating_point() and tensor.numel() > _LARGE_INPUT:
            self._on_large_input()
        return tensor.clone().requires_grad_(meta.requires_grad)

    def check_arguments(self, arguments: Arguments, run: ProbeRun) -> ArgumentCheck:
        return ArgumentCheck(arguments, run.inputs, run.point, self._symbols, self.real)

    def run(
        self,
        call: Callable[..., Any],
        arguments: Arguments,
        run: ProbeRun,
        constant_rng: bool = False,
    ) -> ProbeRun:
        """Makes the call, notes in `run` what it did, and undoes its writes to tensors.

        The caller has to open `state.sandbox()`, which undoes the writes to Python state. Raises
        `InconsistentArguments` rather than hand a kernel arguments that disagree, and `Untraceable`
        rather than write to the outside world.
        """
        fault = self.check_arguments(arguments, run).fault() if run.inputs else None
        # Unlike a leaf, a clone may be written in place.
        tensors = {n: t if n.op == "get_attr" else t.clone() for n, t in run.inputs.items()}
        self._made.update(storage_of(t) for n, t in tensors.items() if n.op != "get_attr")
        weight_names = {storage_of(t): n.target for n, t in tensors.items() if n.op == "get_attr"}
        args, kwargs = concrete_arguments(arguments, tensors.__getitem__, run.point, run.device)
        before = self.state.snapshot()
        tally = WorkTally([t for n, t in tensors.items() if n.op == "get_attr"])
        run.work = tally.work
        log = DispatchLog(self._made, self.periodic_weights, tally)
        hidden_writes = HiddenWriteMode(log, call, tensors.values())
        on_extension = hidden_writes.before_extension if self.allows_extensions else _refuse
        monitor = ProbeMonitor(self.state, fault, on_extension)
        try:
            with (
                torch.autograd.set_multithreading_enabled(False),  # or backward passes go unseen
                device_guard(run.device),
                suppress_output(),
                outside_checkpoint(),
                reseeded(self.device, 0),
                log,
                hidden_writes,
                tally,
                ConstantRngMode() if constant_rng else nullcontext(),
                monitor.installed(),
            ):
                run.result = call(*args, **kwargs)
            log.find_hidden_writes()
            operands = {compat.storage_id(tensor): node for node, tensor in tensors.items()}
            for storage in operands.keys() & map(compat.storage_id, log.written.values()):
                run.input_writes[operands[storage]] = tensors[operands[storage]].detach().clone()
        except Untraceable as refusal:
            if not monitor.stopped_kernel:
                raise
            self.state.restore(before)
            raise InconsistentArguments(refusal.reason) from None
        finally:
            log.undo()
            self.state.rebound += log.rebound
            run.has_external_effects = monitor.saw_external_effect
        run.state_writes = self.state.values_at(self.state.changes(before))
        _copy_from_log(run, log, operands, weight_names)
        return run

    def run_closure(
        self, work: Callable[[], Any], device: torch.device, constant_rng: bool = False
    ) -> ProbeRun:
        """As `run`, for a function that has its tensors already, such as a backward pass."""
        return self.run(work, ((), {}), ProbeRun({}, {}, device), constant_rng)


def outside_checkpoint() -> AbstractContextManager[Any]:
    """Keeps what a call saves from a checkpoint around it, which would run the model again."""
    if compat.checkpoint_region() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _refuse() -> None:
    raise Untraceable("calls an extension")


def _copy_from_log(
    run: ProbeRun,
    log: DispatchLog,
    operands: Mapping[int, Node],
    weight_names: Mapping[StorageWeakRef, Hashable],
) -> None:
    """Fills in what the ATen operations showed. `operands` are keyed by their storage's id."""
    outputs = run.outputs
    for index, output in enumerate(outputs):
        if output.layout == torch.strided and (node := operands.get(compat.storage_id(output))):
            run.aliases.add((index, node))
    mutated = [former for _, former in log.rebound]
    mutated += [t for t in log.written.values() if compat.storage_id(t) not in operands]
    run.mutated_tensors = {weight_names.get(s, s) for s in map(storage_of, mutated)}
    run.random = log.random
    run.random_numbers = log.random_numbers
    run.aten_calls = tuple(log.calls)
    run.kept_bytes = log.kept_bytes(outputs)


def probe_sizes(
    operands: Sequence[Node], symbols: Sequence[sympy.Symbol], point: SizePoint
) -> dict[str, int]:
    """Smaller values of `symbols` for a probe; none if the real sizes at `point` are cheap."""
    elements = sum(numel(value(node).shape, point) for node in operands if node.op != "get_attr")
    if elements <= CHEAP_ELEMENTS:
        return {}
    return {symbol.name: min(point[symbol.name], _SMALL_SIZE) for symbol in symbols}


def resize(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Truncates or repeats each axis to give a tensor this shape."""
    tensor = tensor.detach()
    for axis, (have, want) in enumerate(zip(tensor.shape, shape, strict=True)):
        if have != want:
            tensor = tensor.index_select(axis, torch.arange(want).to(tensor.device) % have)
    return tensor


def _random_tensor(shape: list[int], dtype: torch.dtype, seed: int, is_weight: bool) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if not (dtype.is_floating_point or dtype.is_complex):
        return tensor.random_(0, 2, generator=generator)
    deviation = max(shape, default=1) ** -0.5 if is_weight else 1
    return tensor.normal_(0, deviation, generator=generator)
