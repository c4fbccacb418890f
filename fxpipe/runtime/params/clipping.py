"""The norm of gradients that lie in several processes, and clipping by it.

While a model is spread over processes, `torch.nn.utils.get_total_norm` of its gradients is a
collective too.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import compat, patches, remote_parameters
from fxpipe._torch.devices import Readback, move
from fxpipe.comm.distributed_group import MeshGroups
from fxpipe.runtime.params.dtensors import local_tensor, shard_count

_local_norm = compat.total_norm_implementation()
_clippers: weakref.WeakSet[GradientClipper] = weakref.WeakSet()  # that `get_total_norm` consults


class GradientClipper:
    """Computes norms over all processes' gradients of one model. All ranks call it together."""

    def __init__(self, model: nn.Module, groups: MeshGroups) -> None:
        self._model = model
        self._groups = groups
        self._owned: set[int] = set()

    def set_owned(self, parameters: Iterable[Tensor]) -> None:
        """Notes the parameters that one pipeline rank owns. All ranks have a copy of the rest."""
        self._owned = set(map(id, parameters))

    def extend_get_total_norm(self) -> None:
        """Makes `get_total_norm` a collective for this model's gradients."""
        _clippers.add(self)
        _patch_get_total_norm()

    def clip_grad_norm_(self, max_norm: float, order: float) -> Tensor:
        grads = [p.grad for p in self._model.parameters() if p.grad is not None]
        total = self.total_norm("clips gradients", grads, self.gradient_storages(), order)
        scale = max_norm / (float(total) + 1e-6)
        if grads and (scale < 1 or math.isnan(scale)):
            compat.scale_all(list(map(local_tensor, grads)), scale)
        return self.to_device(total)

    def to_device(self, norm: Tensor) -> Tensor:
        return move(norm, self._groups.device)

    def gradient_storages(self) -> dict[int, bool]:
        """By the storage of each gradient here, whether the pipeline's other ranks lack it."""
        pairs = ((p, p.grad) for p in self._model.parameters())
        return {_storage(grad): id(p) in self._owned for p, grad in pairs if grad is not None}

    def total_norm(
        self,
        what: str,
        tensors: Sequence[Tensor],
        storages: Mapping[int, bool],
        order: float,
        local_norm: Callable[[list[Tensor], float], Tensor] = _local_norm,
    ) -> Tensor:
        """The norm of all processes' `tensors`, on the host.

        Values that several processes hold count once. `storages` is from `gradient_storages`.
        """
        world = self._groups.world
        by_copies: dict[int, list[Tensor]] = {}  # by the number of processes that have their values
        for tensor in tensors:
            copies = world.size // shard_count(tensor)
            if storages.get(_storage(tensor)):
                copies //= self._groups.pipeline.size
            by_copies.setdefault(copies, []).append(local_tensor(tensor))
        readback = Readback()
        with torch.no_grad():
            norms = {n: readback.start(local_norm(some, order)) for n, some in by_copies.items()}
        readback.wait()
        ours = [(float(norm) / copies ** (1 / order), norm.dtype) for copies, norm in norms.items()]
        with world.guarded(begins=True):
            found = [entry for theirs in world.all_gather_object(what, ours) for entry in theirs]
        parts, dtypes = zip(*found or [(0.0, torch.get_default_dtype())], strict=True)
        values = torch.tensor(parts, dtype=torch.float64, device="cpu")
        return torch.linalg.vector_norm(values, order).to(dtypes[0])

    def refuse_copies(self, tensors: Sequence[Tensor]) -> None:
        """Raises if these are copies of just this rank's gradients, which only shapes can tell."""
        parameters = list(self._model.parameters())
        shapes = [p.shape for p in parameters if p.grad is not None]
        if [tensor.shape for tensor in tensors] == shapes and any(
            remote_parameters.is_remote(p) and p.requires_grad for p in parameters
        ):
            raise RuntimeError(
                "get_total_norm was given copies of this rank's gradients, which are a part of the "
                "model's. Pass the gradients themselves, on every rank, for the norm of them all."
            )


@cache
def _patch_get_total_norm() -> None:
    patches.replace_total_norm(_get_total_norm)


def _get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Torch's function, but a collective if it is given gradients of a model that is spread out."""
    given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    storages = {clipper: clipper.gradient_storages() for clipper in list(_clippers)}
    given_storages = set(map(_storage, given)) if storages else set()
    # A rank that has none of the gradients in question passes an empty list.
    matches = (c for c in storages if not given or not given_storages.isdisjoint(storages[c]))
    clipper = next(matches, None)
    if clipper is None:
        for each in storages:
            each.refuse_copies(given)
        return _local_norm(given, norm_type, error_if_nonfinite, *args, **kwargs)

    def local_norm(some: list[Tensor], order: float) -> Tensor:
        return _local_norm(some, order, False, *args, **kwargs)

    order = float(norm_type)
    total = clipper.total_norm("calls get_total_norm", given, storages[clipper], order, local_norm)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The total norm of order {norm_type} of the gradients is non-finite.")
    return clipper.to_device(total).as_subclass(TotalNorm)


def _storage(tensor: Tensor) -> int:
    """An id that is the same for a gradient and its views, such as `grad.detach()`."""
    tensor = local_tensor(tensor)
    if tensor.layout != torch.strided or remote_parameters.is_remote(tensor):
        return compat.tensor_id(tensor)
    return compat.storage_id(tensor)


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
