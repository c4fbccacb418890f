"""The placement of weights that are spread over processes: how to gather, list and load them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import compat, remote_parameters
from fxpipe._torch.functional_call import swapped_weights
from fxpipe.comm.backend import contiguous_spec
from fxpipe.comm.distributed_group import MeshGroups
from fxpipe.partition.plan import Plan
from fxpipe.runtime.params.clipping import GradientClipper
from fxpipe.runtime.params.dtensors import distributed_like, full_tensor
from fxpipe.runtime.params.fsdp import FsdpWeights
from fxpipe.runtime.params.inventory import ModelInventory, broadcast_new_weights
from fxpipe.runtime.params.placement import ParameterPlacement
from fxpipe.runtime.params.tensor_parallel import split_weights
from fxpipe.runtime.params.transfers import Transfer, exchange
from fxpipe.storage.named_tensors import named_tensors


class DistributedPlacement(ParameterPlacement):
    """The placement when each rank is a process.

    A parameter has values only in its owner's process, and is a `RemoteParameter` in the others. A
    buffer is in all processes, and its owner keeps it up to date. A parameter that the model gains
    after its placement has no owner, and is in all processes.
    """

    def __init__(self, model: nn.Module, groups: MeshGroups) -> None:
        super().__init__(model, [groups.device] * groups.pipeline.size)
        self._groups = groups
        self._pipeline = groups.pipeline
        self._inventory = ModelInventory(model)  # as the ranks last compared it
        self._tensor_parallel_names: Collection[str] = ()
        self._clipper = GradientClipper(model, groups)
        self.stale = False  # other ranks may have loaded buffers that this one has not

    def _move_weights(self, plan: Plan) -> None:
        """Divides weights between the tensor ranks, frees other stages', and shards the rest."""
        if plan.tensor_parallel > 1:
            own_stages = (stage for stage in plan.stages if stage.rank == self._pipeline.rank)
            names = (name for stage in own_stages for name in stage.parameters)
            with torch.inference_mode(False):
                split_weights(self.model, self._groups.tensor, names, plan.split_axes)
        super()._move_weights(plan)
        if plan.fsdp and self._groups.data.size > 1:
            self.sharding = FsdpWeights(self.model, self._groups.data)
        if self._pipeline.size > 1:
            self._clipper.extend_get_total_norm()
        self._tensor_parallel_names = plan.split_axes
        self._update_inventory()

    def _move_weight(self, name: str, tensor: Tensor, rank: int) -> None:
        if not isinstance(tensor, nn.Parameter):
            super()._move_weight(name, tensor, rank)
        elif rank == self._pipeline.rank:
            super()._move_weight(name, tensor, rank)
            remote_parameters.make_local(tensor)
        else:
            location = f"{name} lives on rank {self._pipeline.ranks[rank]}"
            remote_parameters.make_remote(tensor, location, self._groups.device)

    def _update_inventory(self) -> None:
        self._inventory = ModelInventory(self.model)
        parameters = self._inventory.parameters
        self._clipper.set_owned(p for name, p in parameters.items() if name in self.owners)

    def has_changed(self) -> bool:
        """Whether layers have been added, replaced or resized since the ranks compared theirs."""
        return not self._inventory.is_current()

    def sync_changes(self) -> None:
        """Makes the ranks' models equal again after such a change. All ranks call it together."""
        parameters = dict(self.model.named_parameters())
        for name in self._tensor_parallel_names:
            if parameters.get(name) is not self._inventory.parameters[name]:
                raise ValueError(
                    f"{name} has been replaced or renamed, but the tensor ranks have divided it "
                    "already. Change the model before auto_pipeline."
                )
        # Until the placement, any weight may have been initialised again.
        tensors = self._inventory.new_tensors() if self.is_placed else named_tensors(self.model)
        with self._groups.world.extended_timeout(), torch.inference_mode(False):
            owners = broadcast_new_weights(self.model, self._groups, tensors)
        if self.is_placed:
            buffers = dict(self.model.named_buffers())
            self.owners = owners | {n: rank for n, rank in self.owners.items() if n in buffers}
        if self.sharding:
            self.sharding.rename(parameters)
        self._update_inventory()

    def holders(self, name: str) -> Sequence[int]:
        if name in self._inventory.parameters and name in self.owners:
            return (self.owners[name],)
        return super().holders(name)

    def refresh_buffers(self) -> None:
        """Copies every buffer from its owner to the other ranks."""
        names = (name for name, _ in self.model.named_buffers())
        self.share_buffers({name: self.owners[name] for name in names if name in self.owners})
        self.stale = False

    def share_buffers(self, sources: Mapping[str, int]) -> None:
        everyone = range(self._pipeline.size)
        transfers = (
            Transfer(name, rank, everyone, None, self.model.get_buffer(name))
            for name, rank in sources.items()
        )
        for name, values in exchange(self._pipeline, "buffers", transfers).items():
            if values is not None:
                self.model.get_buffer(name).data = values.clone()  # out of its message

    def whole(
        self,
        device: torch.device | None = None,
        to_all: bool = True,
        only: Collection[str] | None = None,
    ) -> AbstractContextManager[None]:
        ranks = range(self._pipeline.size if to_all else 1)
        names = self._inventory.parameters if only is None else only
        return self.gathered_on(dict.fromkeys(names, ranks), device)

    @contextmanager
    def gathered_on(
        self, readers: Mapping[str, Sequence[int]], device: torch.device | None = None
    ) -> Iterator[None]:
        """Inside it, each named parameter has its full values on the ranks given for it."""
        device = device or self._groups.device
        copies = {}  # by the id of the parameter that each replaces
        for name, parameter in self.model.named_parameters():
            if name not in readers or name not in self.owners:
                continue
            values = None
            if not remote_parameters.is_remote(parameter):
                values = full_tensor(parameter.detach())
            spec = contiguous_spec(parameter.shape, parameter.dtype)
            transfer = Transfer(name, self.owners[name], readers[name], spec, values)
            if arrived := exchange(self._pipeline, "weights", [transfer]):
                values = arrived[name].to(device, copy=True)
            if values is not None and not remote_parameters.has_values(parameter):
                copies[id(parameter)] = nn.Parameter(values.to(device), parameter.requires_grad)
        self._groups.synchronize()  # before anything is computed from them, or written
        with swapped_weights(self.model, lambda weight: copies.get(id(weight), weight)):
            yield

    def _remote_test(self) -> Callable[[Any], bool]:
        """A function that says whether another rank owns an item of the state dict."""
        rank = self._pipeline.rank
        remote_buffers = {
            id(buffer)
            for name, buffer in self.model.named_buffers()
            if self.owners.get(name, rank) != rank
        }
        return lambda item: remote_parameters.is_remote(item) or id(item) in remote_buffers

    def state_dict(self, *args: Any, keep_vars: bool = False, **kwargs: Any) -> dict[str, Any]:
        state = self.model.state_dict(*args, **kwargs, keep_vars=True)  # type: ignore[call-overload]
        is_remote = self._remote_test()
        prefix = kwargs.get("prefix", "")
        for key, item in list(state.items()):
            if is_remote(item):
                del state[key]
            elif isinstance(item, Tensor) and not keep_vars and key.startswith(prefix):
                state[key] = item.detach()
        return state

    def load_state_dict(self, state: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        state = copy(state) if isinstance(state, OrderedDict) else dict(state)
        is_remote = self._remote_test()
        for key, item in self.model.state_dict(keep_vars=True).items():
            if key not in state and is_remote(item):
                state[key] = item
                self.stale |= not remote_parameters.is_remote(item)  # it is a buffer
            elif key in state and compat.is_dtensor(item) and type(state[key]) is Tensor:
                state[key] = distributed_like(item, state[key])
        return self.model.load_state_dict(state, *args, **kwargs)

    def clip_grad_norm_(self, max_norm: float, norm_type: float) -> Tensor:
        return self._clipper.clip_grad_norm_(max_norm, float(norm_type))
