"""One call of a pipeline: the prologue, the scheduled stages, and the tail."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe import ops
from fxpipe._torch.devices import device_guard, move
from fxpipe._torch.rng import StepSeed
from fxpipe.codegen.segments import Segment
from fxpipe.ir.graph import value
from fxpipe.ir.sizes import evaluate
from fxpipe.runtime.execution.body import PipelinedBody
from fxpipe.runtime.microbatches import Microbatches, dense
from fxpipe.runtime.params.fetcher import ParameterFetcher
from fxpipe.runtime.program_cache import PreparedCall
from fxpipe.runtime.replicas.cross_replica_stage import with_cross_replica_stages
from fxpipe.runtime.replicas.replica_batch import ReplicaBatch
from fxpipe.runtime.runners.threads import ThreadRunner

Values = dict[Node, Any]  # for the whole batch


class PipelineStep:
    def __init__(self, prepared: PreparedCall, seed: StepSeed, runner: ThreadRunner) -> None:
        compiled, plan, point = prepared.compiled, prepared.plan, prepared.point
        self.compiled, self.plan, self.point, self.seed = compiled, plan, point, seed
        self.program, self.trace = compiled.program, compiled.program.trace
        self.batches = Microbatches.even(self.program, point, plan.microbatches)
        self.total, self.own_seed = self.batches.total, seed
        self.shard = shard = runner.replicas and ReplicaBatch(runner.replicas, compiled, point)
        if shard:
            self.total, self.own_seed = shard.batches.total, seed.for_replica(shard.index)
            self.batches.first_row = shard.first_row
        self._masks = prepared.masks
        runner.connect_stages(compiled)
        self.supply = supply = ParameterFetcher(compiled, runner)
        alone = prepared.alone
        staged = with_cross_replica_stages(shard) if shard else compiled
        self.stages = PipelinedBody(
            staged, plan, self.batches, self.own_seed, runner, supply, alone
        )

    def forward(self, inputs: Sequence[Tensor], loss_scale: Any = None) -> Values:
        """The program's results. With `loss_scale`, the caller goes on to back-propagate just that
        multiple of the loss, so the schedule may start on it."""
        compiled, results = self.compiled, self.program.results
        first, last = compiled.devices[0], compiled.devices[-1]
        with _without_autocast(compiled.devices):
            values = dict(zip(self.trace.placeholders, map(dense, inputs), strict=True))
            values |= self._masks
            prologue = compiled.token_masks.rest_of_prologue if self._masks else compiled.prologue
            values |= self._run_whole(prologue, first, values, compiled.tail.stores)
            early = loss_scale is not None and self.program.linear
            fed = {f.node: self._read(f.node, values) for s in compiled.feeds.values() for f in s}
            seeds = self._seeds(values, loss_scale) if early else None
            values |= self.stages.run(fed, seeds, self.total)
            values |= self._run_whole(compiled.tail, last, values)
        for index, node in self.trace.updates.items():
            with torch.set_grad_enabled(torch.is_grad_enabled() and not _is_trained(inputs[index])):
                inputs[index].copy_(self._read(node, values))
        weights = self.supply.for_everyone([str(n.target) for n in results if n.op == "get_attr"])
        if self.supply.sharding and not self.plan.backward:
            self.supply.sharding.close()
        return {
            node: weights[str(node.target)] if node.op == "get_attr" else self._read(node, values)
            for node in results
        }

    def _read(self, node: Node, values: Values, everywhere: bool = False) -> Tensor:
        return self.shard.read(node, values[node], everywhere) if self.shard else values[node]

    def _run_whole(
        self, whole: Segment, device: torch.device, values: Values, private: Collection[str] = ()
    ) -> Values:
        """Runs a segment on the whole batch, in this thread and under ordinary autograd.

        It reads copies of the `private` weights, which change before its results are done with.
        """
        if not whole.nodes:
            return {}
        values, shard = dict(values), self.shard
        for segment, everywhere in shard.segments(whole) if shard else [(whole, False)]:
            code = self.compiled.code(segment, device)
            originals = self.supply.for_everyone(segment.weights)
            weights = {name: move(w, device, name in private) for name, w in originals.items()}
            code.bind(weights)
            inputs = [move(self._read(node, values, everywhere), device) for node in segment.reads]
            point = shard.point if shard and everywhere else self.point
            turn = ops.StageContext(self.seed if everywhere else self.own_seed, device)
            try:
                with device_guard(device), ops.use_context(turn):
                    outputs = code(inputs, self.compiled.sizes(point, self.total))
            finally:
                code.bind({})
            self.supply.keep(segment.stores, weights)
            values.update(zip(segment.outputs, outputs, strict=True))
        return {node: values[node] for node in whole.outputs}

    def _seeds(self, values: Values, loss_scale: Any) -> dict[Node, Tensor]:
        """The gradients of the totals. For a linear loss they are the same at any totals."""
        assert self.program.loss
        terms = {node: self._zeros(node) for node in self.program.loss_terms}
        trained = {node: zeros for node, zeros in terms.items() if zeros.requires_grad}
        if not trained:
            return {}
        values = values | terms
        values |= self._run_whole(self.compiled.loss, self.compiled.devices[-1], values)
        loss = self._read(self.program.loss, values)
        scaled = scale(loss, loss_scale).sum()
        grads = torch.autograd.grad(scaled, list(trained.values()), allow_unused=True)
        return {node: grad for node, grad in zip(trained, grads, strict=True) if grad is not None}

    def _zeros(self, node: Node) -> Tensor:
        meta, device = value(node), self.compiled.devices[-1]
        shape = [evaluate(dim, self.point) for dim in meta.shape]
        return torch.zeros(shape, dtype=meta.dtype, device=device, requires_grad=meta.requires_grad)


def scale(loss: Tensor, factor: Any) -> Tensor:
    """A scaler's factor is a tensor, on the device that was current."""
    elsewhere = isinstance(factor, Tensor) and not factor.is_cpu
    return loss * (factor.to(loss.device) if elsewhere else factor)


def _is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def _without_autocast(devices: Iterable[torch.device]) -> ExitStack:
    """Generated code turns autocast on just where it was on when traced."""
    stack = ExitStack()
    for kind in {device.type for device in devices}:
        if torch.is_autocast_enabled(kind):
            stack.enter_context(torch.autocast(kind, enabled=False))
    return stack
