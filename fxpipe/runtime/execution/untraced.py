"""The last resort: runs a model that cannot be traced through its own `forward`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from fxpipe._text import format_bytes
from fxpipe._torch import rng
from fxpipe._torch.colocate import colocate_model_calls
from fxpipe._torch.devices import device_guard
from fxpipe.comm.distributed_group import DistributedGroup
from fxpipe.ir.pytree import flatten, unflatten
from fxpipe.partition.hardware.devices import Cluster
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.execution.loss import back_propagate_loss, check_loss
from fxpipe.runtime.runners.runner import Runner
from fxpipe.runtime.turns.turn_taking import NeedsGathering, TurnTaking
from fxpipe.state.watcher import StateWatcher
from fxpipe.tracer.request import default_loss

# Calls in which a module has had side effects, before it is no longer tried on its rank alone. The
# first may only have filled a cache.
_PATIENCE = 2


class UntracedModel:
    """Runs the model on its placed weights, with no overlap. Processes take turns (`turns`)."""

    def __init__(
        self, model: nn.Module, loss_fn: Callable[..., Any] | None, runner: Runner, cluster: Cluster
    ) -> None:
        self._memory = min(device.memory for device in cluster.devices)
        self._model = model
        self._loss_fn = loss_fn
        self._runner = runner
        self._opened: Counter[str] = Counter()  # by module: the calls in which all ranks ran it
        self._gathered: set[str] = set()  # the weights that every rank needs throughout a call

    def run(self, call: PipelineCall, reason: str) -> Any:
        """The call's result. `reason` says why the model is not traced."""
        if self._runner.rounds is None:
            return self._call(call, nullcontext())
        groups = self._runner.rounds.groups
        if groups.world.size > groups.pipeline.size:
            raise ValueError(
                f"This model cannot run across these processes, because {reason}. Its own forward "
                "must then run, which rules out data and tensor parallelism. If the batch is not "
                "at fault, move that line into a small submodule."
            )
        rng.align(groups.world.all_gather_object, groups.device)
        if groups.pipeline.size == 1:
            return self._call(call, nullcontext())
        return self._take_turns(call, groups.pipeline)

    def _take_turns(self, call: PipelineCall, group: DistributedGroup) -> Any:
        """Starts again, as it began, whenever it finds more weights that all ranks must hold."""
        model, placement = self._model, self._runner.placement
        state = StateWatcher.around(model, self._loss_fn, *call.inputs.constants.values())
        generators = rng.get_state([group.device])
        buffers = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]
        while True:
            owners = {n: rank for n, rank in placement.owners.items() if n not in self._gathered}
            known = {path for path, count in self._opened.items() if count >= _PATIENCE}
            turns = TurnTaking(model, group, owners, set(known))
            try:
                with placement.whole(only=self._gathered):
                    result = self._call(call, turns.active())
                self._opened.update(turns.opened - known)
                return result
            except NeedsGathering as need:
                self._gather(need)
            state.restore(state.initial)
            rng.set_state(generators, [group.device])
            for buffer, values in buffers:
                buffer.data = values.clone()

    def _gather(self, need: NeedsGathering) -> None:
        names = self._gathered.union(need.names)
        weights = (weight for name, weight in self._model.named_parameters() if name in names)
        needed = sum(p.numel() * p.itemsize * (1 + p.requires_grad) for p in weights)
        if needed > self._memory:
            raise ValueError(
                f"{need.names[0]} {need.why}, so every process must hold it. Such weights and "
                f"their gradients take {format_bytes(needed)}, which does not fit. Move that code "
                "into a submodule that holds the weights which it uses."
            ) from None
        self._gathered = names

    def _call(self, call: PipelineCall, scope: AbstractContextManager[None]) -> Any:
        inputs, devices, loss_fn = call.inputs, self._runner.devices, self._loss_fn
        args, kwargs, target = inputs.call()
        spans_devices = len({*devices, *(tensor.device for tensor in inputs.tensors)}) > 1
        with colocate_model_calls(devices[0]) if spans_devices else device_guard(devices[0]), scope:
            result = self._model(*args, **kwargs)
            if call.for_loss:
                loss = loss_fn(result, *target) if loss_fn else default_loss(result)
                check_loss(loss, loss_fn is not None)
                result = back_propagate_loss(loss, call.loss_scale)
        if not spans_devices or not inputs.tensors:
            return result
        tensors, spec = flatten(result)
        return unflatten(spec, [tensor.to(inputs.tensors[0].device) for tensor in tensors])
