"""Weights that are spread over processes: how to place, borrow, list and load them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxpipe._torch import compat, remote_parameters, rng
from fxpipe._torch.functional_call import swapped_weights
from fxpipe.comm.backend import contiguous_spec
from fxpipe.partition.plan import Plan
from fxpipe.runtime.params.clipping import clip_grad_norm_, cover_all_ranks
from fxpipe.runtime.params.dtensors import distributed_like, full_tensor
from fxpipe.runtime.params.fsdp import FsdpWeights
from fxpipe.runtime.params.inventory import ModelInventory, admit
from fxpipe.runtime.params.placement import ParameterPlacement
from fxpipe.runtime.params.tensor_parallel import split_weights
from fxpipe.runtime.params.transfers import Transfer
from fxpipe.storage.named_tensors import named_tensors

if TYPE_CHECKING:
    from fxpipe.runtime.runners.processes import ProcessRunner


class DistributedPlacement(ParameterPlacement):
    """A parameter is in one process, and a buffer is in all, kept up by its stage.

    A parameter that the model gains after its placement has no owner, and is in all processes.
    """

    def __init__(self, model: nn.Module, runner: ProcessRunner) -> None:
        super().__init__(model, runner.devices)
        self._crew = runner
        self._inventory = ModelInventory(model)  # as the ranks last compared it
        self._split: Collection[str] = ()  # the weights that tensor ranks divide
        self.placed: dict[int, str] = {}  # the name of each parameter that has an owner, by its id
        self.stale = False  # other ranks may have loaded buffers that this one has not

    def _place(self, name: str, tensor: Tensor, rank: int) -> None:
        runner = self._crew
        if rank == runner.rank or not isinstance(tensor, nn.Parameter):
            super()._place(name, tensor, rank)
        if isinstance(tensor, nn.Parameter) and rank == runner.rank:
            remote_parameters.make_local(tensor)
        elif isinstance(tensor, nn.Parameter):
            remote_parameters.make_remote(
                tensor, f"{name} lives on rank {runner.peers[rank]}", runner.device
            )

    def place(self, plan: Plan) -> None:
        if plan.tensor_parallel > 1:
            own = (n for s in plan.stages if s.rank == self._crew.rank for n in s.parameters)
            with torch.inference_mode(False):
                split_weights(self._crew, own, plan.split_axes)
        super().place(plan)
        if plan.fsdp and self._crew.replicas:
            self.sharding = FsdpWeights(self.model, self._crew)
        if len(self.devices) > 1:
            cover_all_ranks(self._crew)
        self._split = plan.split_axes
        self._take_inventory()

    @property
    def is_placed(self) -> bool:
        return bool(self.stage_ranks)

    def _take_inventory(self) -> None:
        self._inventory = ModelInventory(self.model)
        parameters = self._inventory.parameters
        self.placed = {id(p): name for name, p in parameters.items() if name in self.owners}

    def has_changed(self) -> bool:
        """Whether layers have been added, replaced or resized since the ranks compared theirs."""
        return not self._inventory.is_current()

    def sync_changes(self) -> None:
        """Makes the ranks' models one again. All ranks ask together."""
        runner, parameters = self._crew, dict(self.model.named_parameters())
        before = self._inventory.parameters
        if name := next((n for n in self._split if parameters.get(n) is not before[n]), None):
            raise ValueError(
                f"{name} has been replaced or renamed, but the tensor ranks have divided it "
                "already. Change the model before auto_pipeline."
            )
        # Until the placement, any weight may have been initialised again.
        tensors = self._inventory.newcomers() if self.is_placed else named_tensors(self.model)
        with runner.extended_timeout(), torch.inference_mode(False):
            owners = admit(runner, tensors)
        if self.is_placed:
            buffers = dict(self.model.named_buffers())
            self.owners = owners | {n: rank for n, rank in self.owners.items() if n in buffers}
        if self.sharding:
            self.sharding.rename(parameters)
        self._take_inventory()

    def holders(self, name: str) -> Sequence[int]:
        placed = name in self._inventory.parameters and name in self.owners
        return (self.owners[name],) if placed else super().holders(name)

    def refresh_buffers(self) -> None:
        self.share_buffers(
            {n: self.owners[n] for n, _ in self.model.named_buffers() if n in self.owners}
        )
        self.stale = False

    def share_buffers(self, sources: Mapping[str, int]) -> None:
        everyone, buffer = range(len(self.devices)), self.model.get_buffer
        parcels = (Transfer(n, rank, everyone, None, buffer(n)) for n, rank in sources.items())
        for name, found in self._crew.exchange("buffers", parcels).items():
            if found is not None:
                buffer(name).data = found.clone()  # out of its message

    def align_buffers(self, names: Collection[str], may_resize: bool) -> None:
        if names and (replicas := self._crew.replicas):
            buffers = [buffer for name, buffer in self.model.named_buffers() if name in names]
            alike = replicas.in_step and not may_resize
            shapes = [[buffer.shape for buffer in buffers]] * len(replicas.team) if alike else None
            first = replicas.gather_tensors("aligns buffers", buffers, shapes)[0]
            for buffer, values in zip(buffers, first, strict=True):
                buffer.data = values.to(buffer.device, copy=True)

    def whole(
        self,
        device: torch.device | None = None,
        to_all: bool = True,
        only: Collection[str] | None = None,
    ) -> Any:
        takers = range(len(self.devices) if to_all else 1)
        names = self.placed.values() if only is None else only
        return self.gathered_on(dict.fromkeys(names, takers), device)

    @contextmanager
    def gathered_on(
        self, takers: Mapping[str, Sequence[int]], device: torch.device | None = None
    ) -> Iterator[None]:
        """For a while each parameter is whole on the ranks that take it."""
        runner, stand_ins = self._crew, {}
        for name, parameter in self.model.named_parameters():
            if name not in takers or name not in self.owners:
                continue
            values = (
                None if remote_parameters.is_remote(parameter) else full_tensor(parameter.detach())
            )
            spec = contiguous_spec(parameter.shape, parameter.dtype)
            parcel = Transfer(name, self.owners[name], takers[name], spec, values)
            if arrived := runner.exchange("weights", [parcel]):
                values = arrived[name].to(device or runner.device, copy=True)
            if values is not None and not remote_parameters.has_values(parameter):
                stand_ins[id(parameter)] = nn.Parameter(
                    values.to(device or runner.device), parameter.requires_grad
                )
        runner.synchronize()  # before anything is computed from them, or written
        with swapped_weights(self.model, lambda weight: stand_ins.get(id(weight), weight)):
            yield

    @contextmanager
    def running_unsplit(self, reason: str) -> Iterator[None]:
        """Every process computes everything, from the same draws, and keeps its own gradients."""
        runner = self._crew
        size = 2 * sum(p.numel() * p.element_size() for p in self.model.parameters())
        room = min(device.memory for device in runner.cluster.devices)
        if runner.mesh.grid.size > len(runner.peers) or size > room:
            raise ValueError(
                f"This model cannot run across these processes, because {reason}. Its forward must "
                "then run whole on each, which needs room for all the weights and gradients, and "
                "rules out data and tensor parallelism. If the batch is not at fault, move that "
                "line into a small submodule."
            )
        rng.align(runner.gather, runner.device)
        with self.whole():
            yield

    def _is_foreign(self) -> Any:
        here, owners = self._crew.rank, self.owners
        buffers = {
            id(b) for name, b in self.model.named_buffers() if owners.get(name, here) != here
        }
        return lambda item: remote_parameters.is_remote(item) or id(item) in buffers

    def state_dict(self, *args: Any, keep_vars: bool = False, **kwargs: Any) -> Any:
        state = self.model.state_dict(*args, **kwargs, keep_vars=True)  # type: ignore[call-overload]
        is_foreign, prefix = self._is_foreign(), kwargs.get("prefix", "")
        for key, item in list(state.items()):
            if is_foreign(item):
                del state[key]
            elif isinstance(item, Tensor) and not keep_vars and key.startswith(prefix):
                state[key] = item.detach()
        return state

    def load_state_dict(self, state: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Takes the whole model's state, or just this rank's."""
        state = copy(state) if isinstance(state, OrderedDict) else dict(state)
        is_foreign = self._is_foreign()
        for key, item in self.model.state_dict(keep_vars=True).items():
            if key not in state and is_foreign(item):
                state[key] = item
                self.stale |= not remote_parameters.is_remote(item)
            elif key in state and compat.is_dtensor(item) and type(state[key]) is Tensor:
                state[key] = distributed_like(item, state[key])
        return self.model.load_state_dict(state, *args, **kwargs)

    def clip_grad_norm_(self, max_norm: float, norm_type: float) -> Tensor:
        return clip_grad_norm_(self._crew, max_norm, float(norm_type))
