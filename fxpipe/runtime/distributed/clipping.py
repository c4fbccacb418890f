"""The norm of gradients that lie in several processes, and clipping by it.

While a model is spread over processes, `torch.nn.utils.get_total_norm` of its gradients is a
collective too.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxpipe import absent
from fxpipe import torch_internals as internals
from fxpipe.runtime.distributed.dtensors import local, shards
from fxpipe.transfers import Readback, move

if TYPE_CHECKING:
    from fxpipe.runtime.distributed.processes import Processes

_local_norm = internals.total_norm_implementation()
_spread: weakref.WeakSet[Processes] = weakref.WeakSet()


def clip_grad_norm_(crew: Processes, max_norm: float, order: float) -> Tensor:
    grads = [p.grad for p in crew.residence.model.parameters() if p.grad is not None]
    total = _total_norm(crew, "clips gradients", grads, _placed_gradients(crew), order)
    scale = max_norm / (float(total) + 1e-6)
    if grads and (scale < 1 or math.isnan(scale)):
        internals.scale_all(list(map(local, grads)), scale)
    return move(total, crew.device)


def cover_all_ranks(crew: Processes) -> None:
    """Makes `get_total_norm` a collective for the gradients of this crew's model."""
    _spread.add(crew)
    _intercept()


@cache
def _intercept() -> None:
    internals.set_total_norm_implementation(_get_total_norm)


def _get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    crews = list(_spread)
    placed = {crew: _placed_gradients(crew) for crew in crews}
    memory = set(map(_memory, given)) if crews else set()
    # A rank that has none of the gradients in question passes an empty list.
    crew = next((c for c in crews if not given or not memory.isdisjoint(placed[c])), None)
    if crew is None:
        for each in crews:
            _refuse_copies(each, given)
        return _local_norm(given, norm_type, error_if_nonfinite, *args, **kwargs)

    def norm(some: list[Tensor], order: float) -> Tensor:
        return _local_norm(some, order, False, *args, **kwargs)

    total = _total_norm(crew, "calls get_total_norm", given, placed[crew], float(norm_type), norm)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The total norm of order {norm_type} of the gradients is non-finite.")
    return move(total, crew.device).as_subclass(TotalNorm)


def _placed_gradients(crew: Processes) -> dict[int, bool]:
    """By the memory of each gradient here, whether the pipeline's other ranks lack it."""
    residence = crew.residence
    pairs = ((p, p.grad) for p in residence.model.parameters())
    return {_memory(grad): id(p) in residence.placed for p, grad in pairs if grad is not None}


def _refuse_copies(crew: Processes, given: Sequence[Tensor]) -> None:
    """Copies of just this rank's gradients can be told only by their shapes."""
    parameters = list(crew.residence.model.parameters())
    if [t.shape for t in given] == [p.shape for p in parameters if p.grad is not None] and any(
        absent.is_absent(p) and p.requires_grad for p in parameters
    ):
        raise RuntimeError(
            "get_total_norm was given copies of this rank's gradients, which are a part of the "
            "model's. Pass the gradients themselves, on every rank, for the norm of them all."
        )


def _memory(tensor: Tensor) -> int:
    """The same for a gradient and its views, such as `grad.detach()`."""
    tensor = local(tensor)
    if tensor.layout != torch.strided or absent.is_absent(tensor):
        return internals.tensor_id(tensor)
    return internals.storage_id(tensor)


def _total_norm(
    crew: Processes,
    what: str,
    tensors: Sequence[Tensor],
    placed: Mapping[int, bool],
    order: float,
    norm: Callable[[list[Tensor], float], Tensor] = _local_norm,
) -> Tensor:
    """On the host. Values that several processes hold count once."""
    by_copies: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        ranks = len(crew.peers) if placed.get(_memory(tensor)) else 1
        copies = crew.mesh.grid.size // ranks // shards(tensor)
        by_copies.setdefault(copies, []).append(local(tensor))
    readback = Readback()
    with torch.no_grad():
        norms = {copies: readback.start(norm(some, order)) for copies, some in by_copies.items()}
    readback.wait()
    ours = [(float(each) / copies ** (1 / order), each.dtype) for copies, each in norms.items()]
    with crew.guarded(begins=True):
        found = [entry for entries in crew.gather(what, ours) for entry in entries]
    parts, dtypes = zip(*found or [(0.0, torch.get_default_dtype())], strict=True)
    values = torch.tensor(parts, dtype=torch.float64, device="cpu")
    return torch.linalg.vector_norm(values, order).to(dtypes[0])


class TotalNorm(Tensor):
    """A norm that covers all ranks. It and its powers refuse to be added up over the ranks."""

    _POWERS = frozenset({"pow", "pow_", "__pow__", "__ipow__", "square", "clone", "to", "float"})
    _AS_PLAIN = (Tensor.__format__, Tensor.__repr__, Tensor.__reduce_ex__, Tensor.__deepcopy__)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.distributed.all_reduce:
            raise RuntimeError(
                "get_total_norm has covered every rank's gradients already, so its result is the "
                "same on all of them. Remove this all_reduce."
            )
        with internals.without_torch_function():
            if func in cls._AS_PLAIN:
                args = (args[0].as_subclass(Tensor), *args[1:])
            result = func(*args, **(kwargs or {}))
            is_power = getattr(func, "__name__", "") in cls._POWERS and isinstance(args[0], cls)
            return result.as_subclass(cls) if is_power else result
