"""One run of a traced program: the prologue, the pipelined body, and the tail."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe import ops
from fxpipe._torch.devices import device_guard, move
from fxpipe.codegen.segments import Segment
from fxpipe.ir.graph import value
from fxpipe.ir.sizes import evaluate
from fxpipe.runtime.cached_program import PreparedCall
from fxpipe.runtime.call import PipelineCall, explaining_batch_mismatch
from fxpipe.runtime.execution.loss import back_propagate_loss, scale_loss
from fxpipe.runtime.execution.python_run import PythonRun
from fxpipe.runtime.execution.traced_body import TracedBody
from fxpipe.runtime.execution.traced_state import TracedStepState
from fxpipe.runtime.lowering.instructions import Executable, Phase
from fxpipe.runtime.lowering.mode import CallMode
from fxpipe.runtime.microbatches import Microbatches, dense
from fxpipe.runtime.params.fetcher import ParameterFetcher
from fxpipe.runtime.replicas.averaging import GradientAverager
from fxpipe.runtime.replicas.replica_batch import JoinedValues, ReplicaBatch
from fxpipe.runtime.runners.runner import Runner
from fxpipe.runtime.side_effects.retries import RetryPolicy
from fxpipe.runtime.side_effects.user_code import TracedUserCode

_Values = dict[Node, Any]  # for this replica's whole batch


class PipelineStep:
    """Runs a program once. The prologue and the tail run in the calling thread, on the whole batch
    and under ordinary autograd. The body runs on the ranks, in micro-batches.

    `accumulate_in_place`: the stages add to `.grad` as they go, which saves a second copy of the
    gradients but cannot be undone.
    """

    def __init__(
        self,
        call: PipelineCall,
        prepared: PreparedCall,
        executable: Executable,
        runner: Runner,
        accumulate_in_place: bool = False,
    ) -> None:
        self._call = call
        self._prepared = prepared
        self._staged = staged = prepared.staged
        self._runner = runner
        self._in_place = accumulate_in_place

        replicas, point = runner.replicas, prepared.point
        self._shard = shard = ReplicaBatch(replicas, staged, point) if replicas else None
        self._joined: JoinedValues = {}
        first_row = shard.first_row if shard else 0
        batches = Microbatches.even(staged.program, point, prepared.plan.microbatches, first_row)
        self._total_rows = shard.batches.total if shard else batches.total
        self._own_seed = call.seed.for_replica(shard.index) if shard else call.seed

        self._parameters = ParameterFetcher(
            staged.program.trace.weights,
            executable,
            runner.placement,
            group=runner.pipeline_group,
            accumulate_in_place=accumulate_in_place,
        )
        averager = None
        if replicas:
            averager = GradientAverager(replicas, self._parameters, prepared.is_self_contained)
        self._state = TracedStepState(
            staged,
            executable,
            runner.ranks,
            batches,
            self._parameters,
            replicas=replicas,
            shard=shard,
            averager=averager,
        )
        self._user_code = TracedUserCode(staged, executable, runner)
        self._body = TracedBody(self._state, runner, self._user_code, prepared.is_self_contained)

    @contextmanager
    def undone_on_failure(self, retries: RetryPolicy) -> Iterator[None]:
        """Surrounds `forward` and `finish`, and undoes their changes if either fails."""
        try:
            with (
                self._user_code.journaled(retries, self._call.inputs.tensors, self._in_place),
                self._restoring_gradients() if self._call.for_loss else nullcontext(),
            ):
                yield
        except BaseException:
            self._state.release()  # another attempt may need their activations' memory
            raise

    def forward(self) -> dict[Node, Tensor]:
        """The program's results. In the fused mode, the stages' backward passes have run too."""
        staged, runner = self._staged, self._runner
        runner.run(Phase.BEFORE_PROLOGUE, self._state)
        runner.rollback.save_buffers(self._parameters.written_buffers())
        with explaining_batch_mismatch(self._call.inputs), without_autocast(staged.devices):
            values = self._run_prologue()
            feeds = {f.node: self._read(f.node, values) for s in staged.feeds.values() for f in s}
            is_fused = self._state.executable.mode is CallMode.FUSED
            grad_outputs = self._loss_gradients(values) if is_fused else {}
            self._body.prepare(feeds, grad_outputs, self._own_seed)
            with self._body.schedule_pass(Phase.SCHEDULE):
                runner.run(Phase.SCHEDULE, self._state)
            values |= self._body.results()
            values |= self._run_segment(staged.tail, staged.devices[-1], values)
        self._update_inputs(values)
        results = staged.program.results
        returned_weights = {node: str(node.target) for node in results if node.op == "get_attr"}
        weights = self._parameters.for_all_ranks(returned_weights.values())
        runner.run(Phase.AFTER_TAIL, self._state)
        return {
            node: weights[returned_weights[node]]
            if node in returned_weights
            else self._read(node, values)
            for node in results
        }

    def finish(self, results: dict[Node, Tensor], python: PythonRun) -> Any:
        """What the call returns, on the inputs' device: the model's output, or the loss after its
        backward pass."""
        call, trace = self._call, self._staged.program.trace
        device = call.inputs.tensors[0].device if call.inputs.tensors else self._runner.devices[0]
        self._user_code.check_tail()
        kept = (results[node].to(device) for node in trace.kept)
        python.finish(map(Tensor.detach, kept) if call.for_loss else kept)
        if call.for_loss:
            assert trace.loss is not None
            return back_propagate_loss(results[trace.loss], call.loss_scale).to(device)
        moved = {node: tensor.to(device) for node, tensor in results.items()}
        return python.output(trace, moved, self._prepared.point)

    def _run_prologue(self) -> _Values:
        """The inputs, and everything that the prologue computes from them."""
        staged, masks = self._staged, self._prepared.masks
        inputs = map(dense, self._call.inputs.tensors)
        values: _Values = dict(zip(staged.program.trace.placeholders, inputs, strict=True))
        values.update(masks)
        prologue = staged.token_masks.rest_of_prologue if masks else staged.prologue
        return values | self._run_segment(prologue, staged.devices[0], values, staged.tail.stores)

    def _run_segment(
        self, segment: Segment, device: torch.device, values: _Values, copied: Collection[str] = ()
    ) -> _Values:
        """Runs a segment on the whole batch, in this thread and under ordinary autograd.

        It reads copies of the weights in `copied`, which change while its results are in use.
        Under data parallelism, some parts of it run on the rows of all replicas.
        """
        if not segment.nodes:
            return {}
        staged, shard, values = self._staged, self._shard, dict(values)
        for part, all_rows in shard.segments(segment) if shard else [(segment, False)]:
            code = staged.code(part, device)
            originals = self._parameters.for_all_ranks(part.weights)
            weights = {name: move(w, device, name in copied) for name, w in originals.items()}
            inputs = [move(self._read(node, values, all_rows), device) for node in part.reads]
            point = shard.point if shard and all_rows else self._prepared.point
            context = ops.StageContext(self._call.seed if all_rows else self._own_seed, device)
            with code.bound(weights), device_guard(device), ops.use_context(context):
                outputs = code(inputs, staged.sizes(point, self._total_rows))
            self._parameters.keep_writes(part.stores, weights)
            values.update(zip(part.outputs, outputs, strict=True))
        return {node: values[node] for node in segment.outputs}

    def _read(self, node: Node, values: _Values, all_rows: bool = False) -> Tensor:
        """A node's value, for code that runs on this replica's rows or on all replicas' rows."""
        if self._shard is None:
            return values[node]
        return self._shard.read(node, values[node], all_rows, self._joined)

    def _loss_gradients(self, values: _Values) -> dict[Node, Tensor]:
        """The gradients of a linear loss with respect to the body's totals.

        They are the same at any totals, so they are computed at zeros, before the body has run.
        """
        staged, program = self._staged, self._staged.program
        assert program.loss
        terms = {node: self._zeros(node) for node in program.loss_terms}
        trained = {node: zeros for node, zeros in terms.items() if zeros.requires_grad}
        if not trained:
            return {}
        values = values | terms
        values |= self._run_segment(staged.loss, staged.devices[-1], values)
        loss = scale_loss(self._read(program.loss, values), self._call.loss_scale).sum()
        grads = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        return {node: grad for node, grad in zip(trained, grads, strict=True) if grad is not None}

    def _zeros(self, node: Node) -> Tensor:
        meta, device = value(node), self._staged.devices[-1]
        shape = [evaluate(dim, self._prepared.point) for dim in meta.shape]
        return torch.zeros(shape, dtype=meta.dtype, device=device, requires_grad=meta.requires_grad)

    def _update_inputs(self, values: _Values) -> None:
        """Repeats the model's in-place writes on the caller's own tensors."""
        for index, node in self._staged.program.trace.updates.items():
            tensor = self._call.inputs.tensors[index]
            is_trained_leaf = tensor.requires_grad and tensor.is_leaf
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_trained_leaf):
                tensor.copy_(self._read(node, values))

    @contextmanager
    def _restoring_gradients(self) -> Iterator[None]:
        """Puts `.grad` back after a failure, or has it cleared if the stages have added to it.

        Autograd gives the tail's weights their gradients before the stages have committed theirs.
        """
        weights, outside = self._parameters.traced, self._staged.outline.whole_outside_reads
        early = (weight for name, weight in weights.items() if name in outside and weight.is_leaf)
        before = {w: None if w.grad is None else w.grad.clone() for w in early}
        try:
            yield
        except BaseException:
            if self._body.has_touched_gradients:
                self._runner.rollback.mark_uncommitted(weights)
            for weight, grad in before.items():
                weight.grad = grad
            raise


def without_autocast(devices: Iterable[torch.device]) -> ExitStack:
    """Turns autocast off. Generated code turns it on just where it was on during tracing."""
    stack = ExitStack()
    for kind in {device.type for device in devices}:
        if torch.is_autocast_enabled(kind):
            stack.enter_context(torch.autocast(kind, enabled=False))
    return stack
