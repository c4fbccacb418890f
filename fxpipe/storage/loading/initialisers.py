"""Gives chosen tensors of a meta model the values that its own initialisers would.

Each module's initialisers run on the CPU under a seed of their own, so a tensor's values do not
depend on which others are asked for. They write to scratch tensors, which have memory only while
they are in use.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxpipe._torch import compat, rng
from fxpipe._torch.functional_call import swapped_slots
from fxpipe.ir.fake_tensors import bind_arguments, written_by
from fxpipe.ir.graph import leaves_of
from fxpipe.storage import hugging_face
from fxpipe.storage.named_tensors import format_names, tensor_slots

# The methods that initialise a module, each with the number of arguments that it takes.
_INITIALISERS = {
    "reset_parameters": 0,
    compat.PRIVATE_INITIALISER: 0,
    "_init_weights": 1,
    "init_weights": 0,
}


def initial_values(model: nn.Module, names: Collection[str], seed: int) -> dict[str, Tensor]:
    """Returns these tensors' initial values. Raises if any element of them is left unset."""
    values = _run(model, names, seed, filler=0)
    unset = {name for name, t in values.items() if _has_nan(t) and t.isnan().any()}
    # Other dtypes have no NaN. There, an element is unset if it changes with the filler.
    if exact := [name for name, tensor in values.items() if not _has_nan(tensor)]:
        again = _run(model, exact, seed, filler=1)
        unset.update(name for name in exact if not torch.equal(values[name], again[name]))
    if unset:
        in_order = [name for name in names if name in unset]
        raise ValueError(
            f"Nothing gives values to {format_names(in_order)}: built "
            "on the meta device, read from no file, and not wholly set by any initialiser. Set "
            "each in its module's reset_parameters(), or create it with device='cpu'."
        )
    return values


def _run(model: nn.Module, names: Collection[str], seed: int, filler: int) -> dict[str, Tensor]:
    """Runs the initialisers of the modules around `names`.

    If one of them reads another tensor, all run again with that tensor's values kept as well.
    """
    kept = set(names)
    slots = {name: (table, key) for name, table, key in tensor_slots(model)}
    while True:
        memory = _LazyMemory(kept, filler)
        scratch = [
            ((table, key), memory.scratch_tensor(name, table[key]))
            for name, (table, key) in slots.items()
        ]
        modules = {name[:i] for name in kept for i, char in enumerate(name) if char == "."} | {""}
        with swapped_slots(scratch), torch.no_grad(), torch.device("cpu"), memory:
            own = _initialisers(model, "", modules, None, set())
            for path, initialiser in (*own, *hugging_face.adapter_initialisers(model, modules)):
                with rng.isolated(seed, *path):
                    initialiser()
            if not memory.missed:
                # Looked up again, since an initialiser may assign a new tensor.
                wanted = {name: slots[name] for name in names}
                return {name: table[key].detach() for name, (table, key) in wanted.items()}
        kept |= memory.missed


def _initialisers(
    module: Any,
    path: str,
    paths: Collection[str],
    inherited: Callable[[nn.Module], Any] | None,
    seen: set[nn.Module],
) -> Iterator[tuple[tuple[str, int], Callable[[], Any]]]:
    """Yields the initialisers of the modules at `paths`, each after the key of its seed.

    The order is a constructor's: children first, then torch's defaults, and then the model's own.
    `inherited` is the nearest `_init_weights` above, which transformers applies to each submodule.
    """
    seen.add(module)
    kind: type = type(module)
    names = initialiser_names(kind)
    if "_init_weights" in names:
        inherited = module._init_weights
    for name, child in module.named_children():
        if (inner := f"{path}.{name}".lstrip(".")) in paths and child not in seen:
            yield from _initialisers(child, inner, paths, inherited, seen)

    defaults = ("reset_parameters", compat.PRIVATE_INITIALISER)
    calls = [getattr(module, name) for name in defaults if name in names]
    if inherited:
        calls.append(partial(inherited, module))
    # In transformers, `init_weights` only repeats the above, and ties weights again.
    if "init_weights" in names and not hugging_face.is_pretrained(module):
        calls.append(module.init_weights)
    for index, call in enumerate(calls):
        yield (path, index), call


@cache
def initialiser_names(kind: type) -> list[str]:
    return [name for name, arguments in _INITIALISERS.items() if _takes(kind, name, arguments)]


def _takes(kind: type, method: str, arguments: int) -> bool:
    """Whether a method exists, and needs just that many arguments."""
    function = getattr(kind, method, None)
    if not callable(function):
        return False
    parameters = list(inspect.signature(function).parameters.values())
    if inspect.isfunction(inspect.getattr_static(kind, method)):
        parameters = parameters[1:]  # self
    plain = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return sum(p.default is p.empty for p in plain) == arguments


def _has_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _Scratch(NamedTuple):
    name: str
    memory: Tensor
    original: Tensor  # the model's own tensor


class _LazyMemory(compat.TorchDispatchMode):
    """Allocates each scratch tensor at its first use.

    One that is not `kept` is freed again as soon as an operation uses another such tensor. Unset
    elements hold NaN, or `filler` in a dtype that has no NaN.
    """

    def __init__(self, kept: Collection[str], filler: int) -> None:
        super().__init__()
        self.missed: set[str] = set()  # tensors that were read, though their values were not kept
        self._kept = kept
        self._filler = filler
        # All by storage.
        self._scratch: dict[int, _Scratch] = {}
        self._temporary: set[int] = set()  # allocated, and not kept
        self._written: set[int] = set()

    def scratch_tensor(self, name: str, original: Tensor) -> Tensor:
        """A CPU tensor like `original`, whose storage is empty for now."""
        memory = torch.empty(original.shape, dtype=original.dtype, device="cpu")
        memory.untyped_storage().resize_(0)
        self._scratch[compat.storage_id(memory)] = _Scratch(name, memory, original)
        if isinstance(original, nn.Parameter):
            return nn.Parameter(memory, original.requires_grad)
        return memory.detach()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = bind_arguments(op, args, kwargs or {})
        used = self._scratch_among(arguments)
        written = self._scratch_among(list(written_by(op, arguments)))
        temporary = {key for key in used if self._scratch[key].name not in self._kept}
        if temporary - self._temporary:
            for key in self._temporary - temporary:
                self._scratch[key].memory.untyped_storage().resize_(0)
                self._written.discard(key)
            self._temporary = temporary
        for key in used:
            self._allocate(self._scratch[key])
        name = op.overloadpacket.__name__
        reads_values = not (op.is_view or name.startswith("new_") or name.endswith("_like"))
        if reads_values:
            unset = temporary - written - self._written
            self.missed.update(self._scratch[key].name for key in unset)
        self._written |= written
        return op(*args, **(kwargs or {}))

    def _scratch_among(self, arguments: Any) -> set[int]:
        dense = (t for t in leaves_of(arguments, Tensor) if t.layout == torch.strided)
        return {key for key in map(compat.storage_id, dense) if key in self._scratch}

    def _allocate(self, scratch: _Scratch) -> None:
        _, memory, original = scratch
        if memory.untyped_storage().nbytes() < memory.nbytes:
            memory.untyped_storage().resize_(memory.nbytes)
            if type(original) in (Tensor, nn.Parameter) and not original.is_meta:
                memory.copy_(original.detach())
            else:
                memory.fill_(math.nan if _has_nan(memory) else self._filler)
