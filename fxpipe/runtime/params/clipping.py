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

from fxpipe._torch import compat, remote_parameters
from fxpipe._torch.devices import Readback, move
from fxpipe.runtime.params.dtensors import local_tensor, shard_count

if TYPE_CHECKING:
    from fxpipe.runtime.runners.processes import ProcessRunner

_local_norm = compat.total_norm_implementation()
_spread: weakref.WeakSet[ProcessRunner] = weakref.WeakSet()


def clip_grad_norm_(runner: ProcessRunner, max_norm: float, order: float) -> Tensor:
    grads = [p.grad for p in runner.placement.model.parameters() if p.grad is not None]
    total = _total_norm(runner, "clips gradients", grads, _placed_gradients(runner), order)
    scale = max_norm / (float(total) + 1e-6)
    if grads and (scale < 1 or math.isnan(scale)):
        compat.scale_all(list(map(local_tensor, grads)), scale)
    return move(total, runner.device)


def cover_all_ranks(runner: ProcessRunner) -> None:
    """Makes `get_total_norm` a collective for the gradients of this crew's model."""
    _spread.add(runner)
    _intercept()


@cache
def _intercept() -> None:
    compat.set_total_norm_implementation(_get_total_norm)


def _get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    crews = list(_spread)
    placed = {runner: _placed_gradients(runner) for runner in crews}
    memory = set(map(_memory, given)) if crews else set()
    # A rank that has none of the gradients in question passes an empty list.
    runner = next((c for c in crews if not given or not memory.isdisjoint(placed[c])), None)
    if runner is None:
        for each in crews:
            _refuse_copies(each, given)
        return _local_norm(given, norm_type, error_if_nonfinite, *args, **kwargs)

    def norm(some: list[Tensor], order: float) -> Tensor:
        return _local_norm(some, order, False, *args, **kwargs)

    total = _total_norm(
        runner, "calls get_total_norm", given, placed[runner], float(norm_type), norm
    )
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The total norm of order {norm_type} of the gradients is non-finite.")
    return move(total, runner.device).as_subclass(TotalNorm)


def _placed_gradients(runner: ProcessRunner) -> dict[int, bool]:
    """By the memory of each gradient here, whether the pipeline's other ranks lack it."""
    placement = runner.placement
    pairs = ((p, p.grad) for p in placement.model.parameters())
    return {_memory(grad): id(p) in placement.placed for p, grad in pairs if grad is not None}


def _refuse_copies(runner: ProcessRunner, given: Sequence[Tensor]) -> None:
    """Copies of just this rank's gradients can be told only by their shapes."""
    parameters = list(runner.placement.model.parameters())
    if [t.shape for t in given] == [p.shape for p in parameters if p.grad is not None] and any(
        remote_parameters.is_remote(p) and p.requires_grad for p in parameters
    ):
        raise RuntimeError(
            "get_total_norm was given copies of this rank's gradients, which are a part of the "
            "model's. Pass the gradients themselves, on every rank, for the norm of them all."
        )


def _memory(tensor: Tensor) -> int:
    """The same for a gradient and its views, such as `grad.detach()`."""
    tensor = local_tensor(tensor)
    if tensor.layout != torch.strided or remote_parameters.is_remote(tensor):
        return compat.tensor_id(tensor)
    return compat.storage_id(tensor)


def _total_norm(
    runner: ProcessRunner,
    what: str,
    tensors: Sequence[Tensor],
    placed: Mapping[int, bool],
    order: float,
    norm: Callable[[list[Tensor], float], Tensor] = _local_norm,
) -> Tensor:
    """On the host. Values that several processes hold count once."""
    by_copies: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        ranks = len(runner.peers) if placed.get(_memory(tensor)) else 1
        copies = runner.mesh.grid.size // ranks // shard_count(tensor)
        by_copies.setdefault(copies, []).append(local_tensor(tensor))
    readback = Readback()
    with torch.no_grad():
        norms = {copies: readback.start(norm(some, order)) for copies, some in by_copies.items()}
    readback.wait()
    ours = [(float(each) / copies ** (1 / order), each.dtype) for copies, each in norms.items()]
    with runner.guarded(begins=True):
        found = [entry for entries in runner.gather(what, ours) for entry in entries]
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
        with compat.without_torch_function():
            if func in cls._AS_PLAIN:
                args = (args[0].as_subclass(Tensor), *args[1:])
            result = func(*args, **(kwargs or {}))
            is_power = getattr(func, "__name__", "") in cls._POWERS and isinstance(args[0], cls)
            return result.as_subclass(cls) if is_power else result
