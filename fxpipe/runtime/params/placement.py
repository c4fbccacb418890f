"""Puts each weight on the device of its stage, and gives access to all of the model's weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import remote_parameters
from fxpipe.partition.plan import Plan
from fxpipe.runtime.params.fsdp import FsdpWeights
from fxpipe.runtime.params.optimizer_state import move_state_at_next_step


class ParameterPlacement:
    """Records which rank owns each parameter and buffer.

    This class serves ranks that are threads, any of which can read any weight. So the methods that
    collect weights have nothing to do here; `DistributedPlacement` overrides them.
    """

    def __init__(self, model: nn.Module, devices: Sequence[torch.device]) -> None:
        self.model = model
        self.devices = devices  # of each pipeline rank
        self.is_placed = False
        # The rank of each parameter and buffer. It is replaced, never changed: caches key on it.
        self.owners: dict[str, int] = {}
        self.stage_ranks: Sequence[int] = ()
        self.sharding: FsdpWeights | None = None

    def place(self, plan: Plan, load: Callable[[Mapping[str, torch.device]], None]) -> None:
        """Moves the weights to their stages, and then calls `load` with the device of each."""
        self._move_weights(plan)
        load({name: self.devices[rank] for name, rank in self.owners.items()})
        self.is_placed = True

    def _move_weights(self, plan: Plan) -> None:
        """Each tensor stays the same object, so an optimizer that holds it stays valid."""
        weights = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        owners = {
            name: stage.rank
            for stage in plan.stages
            for name in (*stage.parameters, *stage.buffers)
            if name in weights
        }
        move_state_at_next_step(
            weights[name]
            for name, rank in owners.items()
            if weights[name].device != self.devices[rank]
        )
        with torch.inference_mode(False):
            for name, rank in owners.items():
                self._move_weight(name, weights[name], rank)
        self.owners = owners
        self.stage_ranks = plan.ranks

    def _move_weight(self, name: str, tensor: Tensor, rank: int) -> None:
        device = self.devices[rank]
        if tensor.device != device and not tensor.is_meta:
            grad, tensor.grad = tensor.grad, None
            tensor.data = tensor.data.to(device)
            tensor.grad = None if grad is None else grad.to(device)

    def holders(self, name: str) -> Sequence[int]:
        """The ranks that can read a weight without a message."""
        return range(len(self.devices))

    def share_buffers(self, sources: Mapping[str, int]) -> None:
        """Copies each named buffer from the given rank to the rest. Its shape may have changed."""

    def whole(
        self,
        device: torch.device | None = None,
        to_all: bool = True,
        only: Collection[str] | None = None,
    ) -> AbstractContextManager[None]:
        """Inside it the model has all its weights, or `only` these, with their full values.

        Those that had to be gathered are on `device`. Without `to_all`, only the first process gets
        them.
        """
        return nullcontext()

    def local_keys(self) -> set[str]:
        """The keys of the model's state dict whose tensors are whole in this process."""
        return {
            key
            for key, item in self.model.state_dict(keep_vars=True).items()
            if isinstance(item, Tensor) and remote_parameters.has_values(item)
        }

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The part of the model's state dict that this process keeps up to date."""
        return self.model.state_dict(*args, **kwargs)

    def load_state_dict(self, state: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Takes the whole model's state, or just this process's."""
        return self.model.load_state_dict(state, *args, **kwargs)

    def clip_grad_norm_(self, max_norm: float, norm_type: float) -> Tensor:
        """Clips by the norm of the whole model's gradients, and returns that norm."""
        return nn.utils.clip_grad_norm_(self.model.parameters(), max_norm, norm_type)
