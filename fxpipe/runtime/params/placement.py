"""Where the model's weights live, and what it takes to see or change all of them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxpipe._torch import remote_parameters
from fxpipe.partition.plan import Plan
from fxpipe.runtime.params.optimizer_state import move_state_at_next_step

if TYPE_CHECKING:
    from fxpipe.runtime.params.fsdp import FsdpWeights


class ParameterPlacement:
    """In one process: each weight lies on its stage's device, where any rank can read it."""

    def __init__(self, model: nn.Module, devices: Sequence[torch.device]) -> None:
        self.model, self.devices = model, devices
        self.owners: dict[str, int] = {}  # the rank of each parameter and buffer, once placed
        self.stage_ranks: Sequence[int] = ()
        self.sharding: FsdpWeights | None = None

    def place(self, plan: Plan) -> None:
        """Each tensor stays the same object, so an optimizer that holds it stays valid."""
        weights = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        owners = {
            n: s.rank for s in plan.stages for n in (*s.parameters, *s.buffers) if n in weights
        }
        move_state_at_next_step(
            weights[n] for n, r in owners.items() if weights[n].device != self.devices[r]
        )
        with torch.inference_mode(False):
            for name, rank in owners.items():
                self._place(name, weights[name], rank)
        self.owners, self.stage_ranks = owners, plan.ranks

    def _place(self, name: str, tensor: Tensor, rank: int) -> None:
        if tensor.device != (device := self.devices[rank]) and not tensor.is_meta:
            grad, tensor.grad = tensor.grad, None
            tensor.data = tensor.data.to(device)
            tensor.grad = None if grad is None else grad.to(device)

    def holders(self, name: str) -> Sequence[int]:
        """The ranks that have a weight's values without asking."""
        return range(len(self.devices))

    def share_buffers(self, sources: Mapping[str, int]) -> None:
        """Copies buffers from these ranks to the rest. Their shapes may have changed."""

    def align_buffers(self, names: Collection[str], may_resize: bool) -> None:
        """Gives every replica the first one's values, as DistributedDataParallel does."""

    @contextmanager
    def whole(
        self,
        device: torch.device | None = None,
        to_all: bool = True,
        only: Collection[str] | None = None,
    ) -> Iterator[None]:
        """For a while the model has all its weights: in every process, or only in the first."""
        yield

    @contextmanager
    def running_unsplit(self, reason: str) -> Iterator[None]:
        """Surrounds a call of the model's own `forward`."""
        yield

    def local_keys(self) -> set[str]:
        """The keys of the model's state dict whose tensors are whole in this process."""
        state = self.model.state_dict(keep_vars=True)
        return {
            k
            for k, item in state.items()
            if isinstance(item, Tensor) and remote_parameters.has_values(item)
        }

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.state_dict(*args, **kwargs)

    def load_state_dict(self, state: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return self.model.load_state_dict(state, *args, **kwargs)

    def clip_grad_norm_(self, max_norm: float, norm_type: float) -> Tensor:
        return nn.utils.clip_grad_norm_(self.model.parameters(), max_norm, norm_type)
