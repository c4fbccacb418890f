"""Gives chosen tensors of a meta model the values that its own initialisers would.

Each module's initialisers run on the CPU under a seed of their own, so a tensor's values do not
depend on which others are asked for. They write to stand-ins, which have memory only while in use.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import compat, rng
from fxpipe.ir.fake_tensors import bind_arguments, written_by
from fxpipe.ir.graph import leaves_of
from fxpipe.storage import hugging_face
from fxpipe.storage.named_tensors import format_names, tensor_slots

# Each with the number of arguments that it takes.
_INITIALISERS = dict(reset_parameters=0, _reset_parameters=0, _init_weights=1, init_weights=0)


def initial_values(model: nn.Module, names: Collection[str], seed: int) -> dict[str, Tensor]:
    """Raises if any element of them is left unset."""
    values = _run(model, names, seed, blank=0)
    unset = {name for name, t in values.items() if _has_nan(t) and t.isnan().any()}
    # Other dtypes have no NaN. There, an element is unset if it follows the blank.
    if exact := [name for name, tensor in values.items() if not _has_nan(tensor)]:
        again = _run(model, exact, seed, blank=1)
        unset.update(name for name in exact if not torch.equal(values[name], again[name]))
    if unset:
        raise ValueError(
            f"Nothing gives values to {format_names([name for name in names if name in unset])}: built "
            "on the meta device, read from no file, and not wholly set by any initialiser. Set "
            "each in its module's reset_parameters(), or create it with device='cpu'."
        )
    return values


def _run(model: nn.Module, names: Collection[str], seed: int, blank: int) -> dict[str, Tensor]:
    kept = set(names)
    while True:
        with ExitStack() as stack:
            memory, places = _Memory(kept, blank), {}
            for name, table, key in list(tensor_slots(model)):
                stack.callback(table.__setitem__, key, table[key])
                table[key], places[name] = memory.stand_in(name, table[key]), (table, key)
            holders = {name[:i] for name in kept for i, c in enumerate(name) if c == "."} | {""}
            with torch.no_grad(), torch.device("cpu"), memory:
                own = _initialisers(model, "", holders, None, set())
                for path, initialiser in (*own, *hugging_face.adapter_initialisers(model, holders)):
                    with rng.isolated(seed, *path):
                        initialiser()
                if not memory.missed:
                    # Looked up again, since an initialiser may assign a new tensor.
                    return {name: places[name][0][places[name][1]].detach() for name in names}
        kept |= memory.missed


def _initialisers(
    module: Any,
    path: str,
    holders: Collection[str],
    inherited: Callable[[nn.Module], Any] | None,
    seen: set[nn.Module],
) -> Iterator[tuple[tuple[str, int], Callable[[], Any]]]:
    """In a constructor's order: children first, torch's defaults, and then the model's own."""
    seen.add(module)
    kind: type = type(module)
    names = initialiser_names(kind)
    if "_init_weights" in names:
        inherited = module._init_weights
    for name, child in module.named_children():
        if (inner := f"{path}.{name}".lstrip(".")) in holders and child not in seen:
            yield from _initialisers(child, inner, holders, inherited, seen)

    def methods(*wanted: str) -> list[Any]:
        return [getattr(module, name) for name in wanted if name in names]

    calls = methods("reset_parameters", "_reset_parameters")
    calls += [partial(inherited, module)] if inherited else []
    # In transformers, that method only repeats the above, and ties weights again.
    calls += [] if hugging_face.is_pretrained(module) else methods("init_weights")
    yield from (((path, index), call) for index, call in enumerate(calls))


@cache
def initialiser_names(kind: type) -> list[str]:
    return [name for name, arguments in _INITIALISERS.items() if _takes(kind, name, arguments)]


def _takes(kind: type, method: str, arguments: int) -> bool:
    """Whether a method exists, and needs just that many arguments."""
    function = getattr(kind, method, None)
    if not callable(function):
        return False
    parameters = list(inspect.signature(function).parameters.values())
    parameters = parameters[inspect.isfunction(inspect.getattr_static(kind, method)) :]
    plain = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return sum(p.default is p.empty for p in plain) == arguments


def _has_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _Memory(compat.TorchDispatchMode):
    """Gives a stand-in memory at its first use. One that is not kept loses it to the next."""

    def __init__(self, kept: Collection[str], blank: int) -> None:
        super().__init__()
        self.missed: set[str] = set()  # were read, but their values had not been kept
        self._kept, self._blank = kept, blank
        self._stand_ins: dict[int, tuple[str, Tensor, Tensor]] = {}  # name, memory, original
        self._passing: set[int] = set()
        self._written: set[int] = set()

    def stand_in(self, name: str, original: Tensor) -> Tensor:
        memory = torch.empty(original.shape, dtype=original.dtype, device="cpu")
        memory.untyped_storage().resize_(0)
        self._stand_ins[compat.storage_id(memory)] = name, memory, original
        if isinstance(original, nn.Parameter):
            return nn.Parameter(memory, original.requires_grad)
        return memory.detach()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = bind_arguments(op, args, kwargs or {})
        used, written = self._among(arguments), self._among(list(written_by(op, arguments)))
        passing = {key for key in used if self._stand_ins[key][0] not in self._kept}
        if passing - self._passing:
            for key in self._passing - passing:
                self._stand_ins[key][1].untyped_storage().resize_(0)
                self._written.discard(key)
            self._passing = passing
        for key in used:
            self._allocate(*self._stand_ins[key][1:])
        name = op.overloadpacket.__name__
        if not (op.is_view or name.startswith("new_") or name.endswith("_like")):
            self.missed.update(self._stand_ins[key][0] for key in passing - written - self._written)
        self._written |= written
        return op(*args, **(kwargs or {}))

    def _among(self, arguments: Any) -> set[int]:
        dense = (t for t in leaves_of(arguments, Tensor) if t.layout == torch.strided)
        return {key for key in map(compat.storage_id, dense) if key in self._stand_ins}

    def _allocate(self, memory: Tensor, original: Tensor) -> None:
        if memory.untyped_storage().nbytes() < memory.nbytes:
            memory.untyped_storage().resize_(memory.nbytes)
            if type(original) in (Tensor, nn.Parameter) and not original.is_meta:
                memory.copy_(original.detach())
            else:
                memory.fill_(math.nan if _has_nan(memory) else self._blank)
