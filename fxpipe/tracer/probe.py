"""Learns about a call that fake tensors cannot run, by running it alone on small real ones."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from fxpipe import torch_internals as internals
from fxpipe.absent import has_values
from fxpipe.randomness import reseeded
from fxpipe.tracer.cells import Slot
from fxpipe.tracer.graph import concrete, leaves_of, value
from fxpipe.tracer.monitor import Monitor
from fxpipe.tracer.noise import Silence
from fxpipe.tracer.ops import bind, is_random, written_by
from fxpipe.tracer.sizes import Point, depends_on_data, evaluate, numel
from fxpipe.tracer.stand_ins import StandIns
from fxpipe.tracer.state import State
from fxpipe.tracer.structure import flatten

CHEAP = 2**18  # up to this many input elements, a probe runs at the real sizes
_SMALL = 8
_CHOICES = ("topk", "argmax", "max", "sort", "multinomial")
_PICKS = ("select", "index", "unbind")


class Harness(internals.TorchDispatchMode):
    """Notes and undoes writes to tensors that were there before, and sees what Python reads."""

    def __init__(self, made: set[StorageWeakRef], contrary: bool, stand_ins: StandIns) -> None:
        super().__init__()
        self._stand_ins = stand_ins
        self.made, self._contrary = made, contrary
        self.originals: dict[int, tuple[Tensor, Tensor]] = {}
        self.random = False
        self.reads: set[torch.dtype] = set()  # of the statistics of the batch that Python read
        self._own: set[StorageWeakRef] = set()
        self._routed: set[StorageWeakRef] = set()  # follows from a choice made for each row
        self._tests: set[StorageWeakRef] = set()  # comparisons of the data
        self._statistics: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = bind(op, args, kwargs or {})
        for tensor in written_by(op, arguments):
            if _storage(tensor) not in self._own:
                self.originals.setdefault(id(tensor), (tensor, tensor.clone()))
        self.random |= is_random(op, arguments)
        result = op(*self._stand_ins.lighten(op, args), **(kwargs or {}))

        inputs, outputs = (
            {_storage(t): t for t in leaves_of(item, Tensor) if t.layout == torch.strided}
            for item in (arguments, result)
        )
        for made in (self.made, self._own):
            made.update(outputs.keys() - inputs.keys())
        name = op.overloadpacket.__name__.strip("_")
        if name == "local_scalar_dense" and not self._statistics.isdisjoint(inputs):
            self.reads.add(args[0].dtype)
            return not result if self._contrary and isinstance(result, bool) else result
        self._follow(name, inputs, outputs)
        return result

    def _follow(self, name: str, inputs: dict[Any, Tensor], outputs: dict[Any, Tensor]) -> None:
        """Asking whether an expert got any rows is harmless; asking about the data is not."""
        chooses = name in _CHOICES and any(tensor.numel() > 1 for tensor in outputs.values())
        if chooses or not self._routed.isdisjoint(inputs):
            self._routed.update(outputs)
            return
        data = any(
            tensor.numel() > 1 and (tensor.is_floating_point() or storage in self._tests)
            for storage, tensor in inputs.items()
            if not isinstance(tensor, nn.Parameter)
        )
        if data:
            self._tests.update(s for s, tensor in outputs.items() if not tensor.is_floating_point())
        if (data and name not in _PICKS) or not self._statistics.isdisjoint(inputs):
            self._statistics.update(s for s, tensor in outputs.items() if tensor.numel() == 1)

    def undo(self) -> None:
        for tensor, original in reversed(self.originals.values()):
            tensor.data.copy_(original)


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


@dataclass
class Trial:
    """One real run."""

    point: Point
    inputs: dict[Node, Tensor]
    device: torch.device
    contrary: bool = False  # Python gets the opposite answer to each question about the batch
    result: Any = None
    random: bool = False
    effects: bool = False  # other than on `slots`
    reads: set[torch.dtype] = field(default_factory=set)
    slots: dict[Slot, Any] = field(default_factory=dict)  # Python state, as the call left it
    writes: set[Node] = field(default_factory=set)
    aliases: set[tuple[int, Node]] = field(default_factory=set)  # outputs that are views of inputs

    @property
    def outputs(self) -> list[Tensor]:
        return flatten(self.result)[0]


class Prober:
    def __init__(self, state: State, device: torch.device) -> None:
        self.state, self.device = state, device
        self.real: Callable[[Node], Tensor | None] = lambda node: None  # a node's true value
        self._made: set[StorageWeakRef] = set()
        self.stand_ins = StandIns()

    @property
    def devices(self) -> list[torch.device]:
        """Where to try made-up data. A bad index is an exception on the CPU, but on an accelerator
        it ends the process's use of the device; so that comes last, for code that needs it."""
        return list(dict.fromkeys([torch.device("cpu"), self.device]))

    def made(self, tensor: Tensor) -> bool:
        """Whether a probe left this tensor behind."""
        return tensor.layout == torch.strided and _storage(tensor) in self._made

    def sample(self, node: Node, point: Point, seed: int, device: torch.device) -> Tensor:
        """The true value where it needs no parameter, since indices must be valid; else noise."""
        meta = value(node)
        shape = [evaluate(dim, point) for dim in meta.shape]
        tensor = self.real(node)
        if tensor is None or not has_values(tensor):
            is_weight = node.op == "get_attr"
            tensor = self.stand_ins.get(shape, meta.dtype) if is_weight else None
            tensor = _noise(shape, meta.dtype, seed, is_weight) if tensor is None else tensor
        elif not depends_on_data(meta.shape):
            tensor = tensor.detach()
            for axis, (have, want) in enumerate(zip(tensor.shape, shape, strict=True)):
                if have != want:
                    tensor = tensor.index_select(axis, torch.arange(want).to(tensor.device) % have)
        tensor = tensor.detach().to(device)
        if node.op == "get_attr":
            return nn.Parameter(tensor, meta.requires_grad)
        return tensor.clone().requires_grad_(meta.requires_grad)

    def run(
        self, call: Callable[..., Any], arguments: Any, trial: Trial, quiet: bool = False
    ) -> Trial:
        """Runs inside a sandbox that the caller has opened."""
        # A tensor that is no leaf may be written in place.
        tensors = {n: t if n.op == "get_attr" else t.clone() for n, t in trial.inputs.items()}
        self._made.update(_storage(t) for n, t in tensors.items() if n.op != "get_attr")
        args, kwargs = concrete(arguments, tensors.__getitem__, trial.point, trial.device)
        places = {node: tensor.data_ptr() for node, tensor in tensors.items()}
        before, harness = self.state.snapshot(), Harness(self._made, trial.contrary, self.stand_ins)
        monitor = Monitor(self.state, lambda effect: setattr(trial, "effects", True))
        try:
            noise = Silence() if quiet else contextlib.nullcontext()
            with _hushed(), reseeded(self.device, 0), harness, noise, monitor.installed():
                trial.result = call(*args, **kwargs)
        finally:
            harness.undo()
        changed = {internals.storage_id(tensor) for tensor, _ in harness.originals.values()}
        mine = {internals.storage_id(t): n for n, t in tensors.items()}
        trial.writes = {mine[storage] for storage in changed & mine.keys()}
        stores = (
            internals.storage_id(t) if t.layout == torch.strided else 0 for t in trial.outputs
        )
        trial.aliases = {(i, mine[store]) for i, store in enumerate(stores) if store in mine}
        cells = self.state.cells
        trial.slots = {
            slot: cells[slot[0]].read().get(slot[1]) for slot in self.state.changes(before)
        }
        replaced = any(t.data_ptr() != places[n] for n, t in tensors.items())  # through `.data =`
        trial.effects |= bool(changed - mine.keys() or replaced)
        trial.random, trial.reads = harness.random, harness.reads
        return trial


def _noise(shape: list[int], dtype: torch.dtype, seed: int, is_weight: bool) -> Tensor:
    generator, tensor = (
        torch.Generator().manual_seed(seed),
        torch.empty(shape, dtype=dtype, device="cpu"),
    )
    if not (dtype.is_floating_point or dtype.is_complex):
        return tensor.random_(0, 2, generator=generator)
    return tensor.normal_(0, max(shape, default=1) ** -0.5 if is_weight else 1, generator=generator)


def shrunk(operands: Sequence[Node], free: Sequence[sympy.Symbol], point: Point) -> dict[str, int]:
    """Smaller sizes for a probe, unless the real ones are cheap."""
    size = sum(numel(value(node).shape, point) for node in operands if node.op != "get_attr")
    return {} if size <= CHEAP else {s.name: min(point[s.name], _SMALL) for s in free}


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """A rehearsal on made-up data should not show in the user's output."""
    logger = logging.getLogger()
    level = logger.manager.disable
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(level)
