"""Runs the evaluations of one lazy call: each body on the stages, and each tail in the caller.

A joined value stays on the rank that has made it, like a weight, until a later stage, a tail or the
model's Python needs it. Every process runs the tails, under ordinary autograd, and so computes the
same gradient for what they read. Only the holder's is passed on.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fxpipe import ops
from fxpipe._torch.devices import device_guard, move
from fxpipe.ir.graph import TensorMeta, TracedWeights
from fxpipe.kernels.signature import StridedSpec
from fxpipe.lazy.division.linearity import is_linear
from fxpipe.lazy.division.result import Division, SlicedStep
from fxpipe.lazy.graph import Call, Value
from fxpipe.lazy.regions import whole
from fxpipe.lazy.slicing.slicer import Slicer
from fxpipe.partition.plan import Plan
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.execution.loss import scale_loss
from fxpipe.runtime.execution.step import without_autocast
from fxpipe.runtime.lazy.chain import AutogradChain
from fxpipe.runtime.lazy.stages.assignment import StageAssigner
from fxpipe.runtime.lazy.stages.body import LazyBody, stand_in
from fxpipe.runtime.lazy.stages.kinds import host_constants
from fxpipe.runtime.lazy.stages.staged import StagedDivision
from fxpipe.runtime.lazy.stages.state import LazyStepState
from fxpipe.runtime.lazy.stages.writer import Script
from fxpipe.runtime.lowering.cache import ExecutableCache
from fxpipe.runtime.lowering.instructions import Executable
from fxpipe.runtime.lowering.mode import CallMode
from fxpipe.runtime.params.fetcher import ParameterFetcher
from fxpipe.runtime.params.transfers import Transfer, exchange
from fxpipe.runtime.runners.rounds import ControlRounds
from fxpipe.runtime.runners.runner import Runner


class LazyRun:
    """One call's evaluations. As a context, it surrounds them and a `train_step`'s backward pass.

    Under torchrun, all processes use it alike. `device` is where the model's Python expects values.
    """

    def __init__(
        self,
        runner: Runner,
        call: PipelineCall,
        executables: ExecutableCache,
        device: torch.device,
    ) -> None:
        self.executable: Executable | None = None  # of the latest body
        self._runner = runner
        self._call = call
        self._executables = executables
        self._device = device
        self._tail_device = runner.devices[(runner.placement.stage_ranks or [0])[-1]]
        self._chain = AutogradChain(runner, call)
        self._bodies: list[LazyBody] = []
        self._draws = 0  # the random calls so far, which are seeded by their numbers

    def __enter__(self) -> LazyRun:
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        bodies, self._bodies = self._bodies, []
        self._chain = AutogradChain(self._runner, self._call)
        if kind:
            if any(body.has_touched_gradients for body in bodies):
                self._runner.rollback.mark_uncommitted({})
            for body in bodies:
                body.release()

    def evaluate(
        self,
        division: Division,
        results: Sequence[Value],
        plan: Plan | None,
        loss: Value | None = None,
        accumulate_in_place: bool = False,
    ) -> None:
        """Turns each of `results` into a source. `plan` is for the division's micro-batches.

        `loss`: this is the last evaluation, and that result will be back-propagated at once.
        `accumulate_in_place`: the stages may add to `.grad` as they go.
        """
        calls = [*division.body, *division.tail]
        random = (call for call in calls if call.signature.random)
        draws = {call: number for number, call in enumerate(random, self._draws)}
        self._draws += len(draws)
        results = [value for value in results if value.call]
        with self._plain_modes():
            if any(value.meta.requires_grad for value in (*division.joined, *results)):
                self._chain.open(_sources(calls), is_last=loss is not None)
            tensors = self._shared(_sources(division.tail))
            if division.microbatches:
                assert plan and plan.microbatches == len(division.microbatches)
                mode = CallMode.of(plan, loss is not None and is_linear(division, loss))
                grads = {}
                if loss and mode is CallMode.FUSED:
                    grads = self._loss_gradients(division, loss, tensors, draws)
                self._run_body(division, plan, mode, grads, draws, accumulate_in_place)
            tensors |= self._shared(v for v in _sources(division.tail) if v not in tensors)
            last = [value for value in results if value.call]
            outputs = self._run_tail(division.tail, last, tensors, draws)
            for value, tensor in zip(last, outputs, strict=True):
                value.call, value.tensor = None, tensor.to(self._device)

    def fetch(self, source: Value) -> Tensor:
        """A source's tensor, with its values in this process."""
        return self.fetch_all([source])[0]

    def fetch_all(self, sources: Sequence[Value]) -> list[Tensor]:
        """The same for several, in one exchange."""
        held = [value for value in sources if value.weight is not None or value.rank is not None]
        with self._plain_modes(torch.is_grad_enabled() or self._chain.is_open):
            if torch.is_grad_enabled() and any(value.meta.requires_grad for value in held):
                self._chain.open(held)
            found = {value: t.to(self._device) for value, t in self._shared(held).items()}
        for value, tensor in found.items():
            if value.weight is None:
                value.tensor = tensor
        return [found.get(value, value.tensor) for value in sources]  # type: ignore[misc]

    def _run_body(
        self,
        division: Division,
        plan: Plan,
        mode: CallMode,
        grads: Mapping[int, Tensor],
        draws: Mapping[Call, int],
        in_place: bool,
    ) -> None:
        """Turns the joined values into sources, each on the rank of its stage."""
        runner, sources = self._runner, _sources(division.body)
        staged = StagedDivision(division, sources, StageAssigner(plan), runner, draws)
        self.executable = executable = self._executables.for_outline(staged.outline, plan, mode)
        weights = TracedWeights()
        weights.update((v.weight, v.tensor) for v in sources if v.weight and v.tensor is not None)
        group = runner.pipeline_group
        parameters = ParameterFetcher(weights, executable, runner.placement, group, in_place)
        on_host = host_constants(division.body, self._device)
        state = LazyStepState(staged, executable, parameters, sources, on_host)
        trained = {index: value for index, value in enumerate(sources) if value.meta.requires_grad}
        devices = {
            index: self._chain.read(value).device if self._is_here(value) else None
            for index, value in trained.items()
        }
        body = LazyBody(state, runner, devices)
        self._bodies.append(body)

        found = zip(body.forward(self._call.seed, grads), staged.joined, strict=True)
        results = [stand_in() if own is None else _laid_out(own, meta) for own, meta in found]
        if mode.has_backward:
            results = self._attach(body, results, division.joined, trained.values())
        for value, tensor, stage in zip(division.joined, results, staged.makers, strict=True):
            value.call, value.tensor, value.rank = None, tensor, plan.stages[stage].rank

    def _run_tail(
        self,
        calls: Sequence[Call],
        results: Sequence[Value],
        tensors: Mapping[Value, Tensor],
        draws: Mapping[Call, int],
    ) -> list[Tensor]:
        """Runs those of the calls that `results` need, on the whole batch."""
        if not results:
            return []
        device = self._tail_device
        script = Script(
            inputs={value: whole(value.meta.shape) for value in tensors},
            steps=[SlicedStep(call, Slicer(call.signature).slice(())) for call in calls],
            outputs=[(value, whole(value.meta.shape)) for value in results],
            draws=draws,
            device=device,
        )
        on_host = host_constants(calls, self._device)
        inputs = [t if value in on_host else move(t, device) for value, t in tensors.items()]
        with device_guard(device), ops.use_context(ops.StageContext(self._call.seed, device)):
            return script.write()(inputs)

    def _loss_gradients(
        self,
        division: Division,
        loss: Value,
        tensors: Mapping[Value, Tensor],
        draws: Mapping[Call, int],
    ) -> dict[int, Tensor]:
        """The gradients of a linear loss with respect to the joined values, by their indices.

        They are the same at any values, so they are computed at zeros, before the body has run.
        """
        zeros = {
            value: torch.zeros((), dtype=value.meta.dtype, device=self._tail_device)
            .expand(value.meta.shape)
            .requires_grad_(value.meta.requires_grad)
            for value in division.joined
        }
        (result,) = self._run_tail(division.tail, [loss], {**tensors, **zeros}, draws)
        trained = {index: each for index, each in enumerate(zeros.values()) if each.requires_grad}
        scaled = scale_loss(result, self._call.loss_scale).sum()
        with torch.autograd.set_multithreading_enabled(False):
            grads = torch.autograd.grad(scaled, list(trained.values()), allow_unused=True)
        return {index: grad for index, grad in zip(trained, grads, strict=True) if grad is not None}

    def _shared(self, sources: Iterable[Value]) -> dict[Value, Tensor]:
        """The tensors of these sources, in every process. A result stays there from now on."""
        found = {value: self._chain.read(value) for value in sources}
        group, rounds = self._runner.pipeline_group, self._runner.rounds
        holders = {value: self._holder(value) for value in found}
        remote = {value: rank for value, rank in holders.items() if rank is not None}
        if remote:
            assert group and rounds
            own = {value: found[value].detach() for value in remote if self._is_here(value)}
            transfers = [
                Transfer(value, rank, range(group.size), _dense_spec(value.meta), own.get(value))
                for value, rank in remote.items()
            ]
            received = exchange(group, "results", transfers)
            tensors = [own[value] if value in own else received[value].clone() for value in remote]
            if self._chain.is_open and any(value.meta.requires_grad for value in remote):
                node = _Broadcast(rounds, [value in own for value in remote], remote)
                tensors = self._attach(node, tensors, remote, remote)
            found.update(zip(remote, tensors, strict=True))
        for value, tensor in found.items():
            if value.rank is not None:
                value.tensor, value.rank = tensor, None
        return found

    def _attach(
        self,
        node: LazyBody | _Broadcast,
        tensors: list[Tensor],
        outputs: Iterable[Value],
        inputs: Iterable[Value],
    ) -> list[Tensor]:
        """Makes the `tensors` of `outputs` a function of the sources `inputs`."""
        pairs = zip(tensors, outputs, strict=True)
        constants = [tensor for tensor, value in pairs if not value.meta.requires_grad]
        given = [
            self._chain.read(value) if value.weight is None or self._is_here(value) else None
            for value in inputs
        ]
        return self._chain.attach(node, tensors, constants, given)

    def _holder(self, source: Value) -> int | None:
        """The one rank whose process has a source's values, or None if every process has them."""
        group = self._runner.pipeline_group
        if group is None or group.size == 1:
            return None
        if source.weight is None:
            return source.rank
        holders = self._runner.placement.holders(source.weight)
        return holders[0] if len(holders) == 1 else None

    def _is_here(self, source: Value) -> bool:
        return self._holder(source) in (None, *self._runner.ranks)

    @contextmanager
    def _plain_modes(self, grad: bool = True) -> Iterator[None]:
        """Python may ask for a value in any mode. Each call enters those that it was made in."""
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(grad),
            without_autocast(self._runner.devices),
        ):
            yield


class _Broadcast:
    """The autograd node of sources that their holders have sent to all processes."""

    def __init__(
        self, rounds: ControlRounds, held: Sequence[bool], values: Iterable[Value]
    ) -> None:
        self._rounds = rounds
        self._held = held
        self._has_stand_in = [value.weight is None for value in values]

    def backward(self, grads: Sequence[Tensor | None], retain_graph: bool) -> list[Tensor | None]:
        with self._rounds.backward(grads):  # which checks that all processes have the same
            return [
                grad if held or grad is None else stand_in() if has_stand_in else None
                for grad, held, has_stand_in in zip(
                    grads, self._held, self._has_stand_in, strict=True
                )
            ]


def _sources(calls: Iterable[Call]) -> list[Value]:
    """The sources that these calls read, in the order of their first use."""
    return list({value: None for call in calls for value in call.inputs if value.call is None})


def _dense_spec(meta: TensorMeta) -> StridedSpec:
    """A recorded tensor's layout without gaps or overlaps, which allows any view that it allows."""
    order = list(range(len(meta.shape)))
    if 0 not in meta.stride:
        order.sort(key=lambda axis: -meta.stride[axis])
    return StridedSpec(meta.shape, (), meta.dtype).dense(tuple(order), meta.dtype)


def _laid_out(tensor: Tensor, meta: TensorMeta) -> Tensor:
    """A tensor of its own with these values, in the order in memory that the model expects."""
    shape, strides, _ = _dense_spec(meta)
    axes = zip(shape, strides, tensor.stride(), strict=True)
    if all(size <= 1 or expected == found for size, expected, found in axes):
        return tensor
    return tensor.new_empty_strided(shape, strides).copy_(tensor)
