"""Gets each weight to the code that reads it during one step, and each change back to its holder.

A stage never reads the model's own tensor. It gets a detached alias, or a copy if the weight is on
another device or in another process, and sums its gradient on that (see `gradients.py`).
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping

from torch import Tensor, nn

from fxpipe import ops
from fxpipe._torch.devices import move
from fxpipe.comm.group import Group
from fxpipe.ir.graph import TracedWeights
from fxpipe.kernels.signature import StridedSpec
from fxpipe.runtime.lowering.instructions import Executable, WeightRoute
from fxpipe.runtime.lowering.outline import StageOutline
from fxpipe.runtime.params.fsdp import GradientUsage
from fxpipe.runtime.params.gradients import ALL_ROWS, GradientAccumulator
from fxpipe.runtime.params.placement import ParameterPlacement
from fxpipe.runtime.params.transfers import Transfer, exchange


class ParameterFetcher:
    """The weights and the weight gradients of one step, in one process.

    `group` is the pipeline if its ranks are processes, and None if they are all in this one.
    `accumulate_in_place`: gradients may be added straight to `.grad`.
    """

    def __init__(
        self,
        weights: TracedWeights,
        executable: Executable,
        placement: ParameterPlacement,
        group: Group | None,
        accumulate_in_place: bool,
    ) -> None:
        self.outline = executable.outline
        self.placement = placement
        self.traced = weights  # the model's own tensors
        self.gradients: dict[str, GradientAccumulator] = {}  # of weights held here, by whole name
        self.usage: GradientUsage | None = None  # under FSDP
        self._holders = executable.holders
        self._has_backward = executable.mode.has_backward
        self._group = group
        self._in_place = accumulate_in_place
        self._weights = self.traced  # `unshard` replaces them by gathered ones
        self._fetched: dict[str, Tensor] = {}
        self._fetched_gradients: dict[str, GradientAccumulator] = {}
        self._written: dict[str, Tensor] = {}  # the stages' copies of the weights that they write

    # Reading weights

    def unshard(self, again: bool) -> None:
        sharding = self.placement.sharding
        assert sharding
        if again:
            sharding.reopen()
        else:
            self._weights, self.usage = sharding.open(self._weights, self.outline.stores)

    def reshard(self) -> None:
        assert self.placement.sharding
        self.placement.sharding.close()

    def fetch(self, routes: Iterable[WeightRoute], group: Group) -> None:
        """Receives the weights for `for_stage`. It does not wait for this rank's own to leave."""
        transfers = [self._weight_transfer(route) for route in routes]
        self._fetched = exchange(group, "weights", transfers, wait=False)

    def for_stage(self, stage: StageOutline, context: ops.StageContext) -> dict[str, Tensor]:
        """The tensors that one stage uses as its weights. Call it in the order of the stages."""
        outline, found = self.outline, {}
        for name in stage.weights:
            source = self._fetched[name] if name in self._fetched else self._weights[name]
            # A stage may read its weights again for the backward pass, after the tail has written.
            weight = move(source.detach(), stage.device, copy=name in outline.tail_stores)
            if self._has_backward and outline.weights[name].requires_grad:
                weight = nn.Parameter(weight)
                accumulator, rows = self._accumulator(name)
                accumulator.add_reader(context, weight, rows)
            found[name] = weight
        self._written.update((name, found[name]) for name in stage.stores)
        return found

    def for_all_ranks(self, names: Collection[str]) -> dict[str, Tensor]:
        """Weights for code that every process runs. Only the holder keeps their gradients."""
        found = {}
        if self._group is not None and names:
            everyone, holders = range(self._group.size), self._holders
            held_once = (name for name in names if len(holders[name]) == 1)
            routes = [WeightRoute(name, holders[name][0], everyone) for name in held_once]
            transfers = [self._weight_transfer(route) for route in routes]
            for name, tensor in exchange(self._group, "weights", transfers).items():
                found[name] = tensor.clone().requires_grad_(
                    self.outline.weights[name].requires_grad
                )
        sharding = self.placement.sharding
        for name in names:
            if name not in found:
                found[name] = self._weights[name]
            if sharding and name in sharding.names:
                found[name] = found[name].clone()  # FSDP2 may free it before autograd is done
        return found

    # Writing weights

    def written_buffers(self) -> Iterator[Tensor]:
        """The model's tensors, other than parameters, that this step may write."""
        for name in self.outline.stores:
            if not isinstance(self.traced[name], nn.Parameter):
                yield self.traced[name]
        for name in self.outline.opaque_writes:
            yield self.placement.model.get_buffer(name)

    def keep_writes(self, names: Iterable[str], copies: Mapping[str, Tensor]) -> None:
        """Copies what code has written to copies of these weights into the model's own."""
        for name in names:
            if self._is_held(name) and self._weights[name].data_ptr() != copies[name].data_ptr():
                self._weights[name].detach().copy_(copies[name].detach())

    def keep_stage_writes(self) -> None:
        self.keep_writes(self._written, self._written)

    def sync_written(self, routes: Iterable[WeightRoute], group: Group) -> None:
        """Sends what this process's stages have written to the other holders, and takes theirs."""
        own = self._written
        transfers = [self._transfer(route.name, route, own.get(route.name)) for route in routes]
        received = exchange(group, "buffers", transfers)
        self.keep_writes(received, received)

    # Gradients

    def trained_weights(self) -> list[Tensor]:
        """The weights held here that any stage trains, in the order of `take_gradients`."""
        return [accumulator.weight for accumulator in self.gradients.values()]

    def begin_gradients(self) -> None:
        """Comes before a pass through the schedule that has backward actions."""
        for accumulator in self._fetched_gradients.values():
            accumulator.begin(may_add_in_place=False)
        for name, accumulator in self.gradients.items():
            # What a process sends on to other holders must be this step's gradient alone.
            is_sent_on = self._group is not None and len(self._holders[name]) > 1
            accumulator.begin(self._in_place and not is_sent_on)

    @property
    def has_added_in_place(self) -> bool:
        return any(accumulator.in_place for accumulator in self.gradients.values())

    def collect_gradients(self) -> None:
        """Sums what this process's stages have computed for each weight."""
        for accumulator in (*self.gradients.values(), *self._fetched_gradients.values()):
            accumulator.collect()

    def return_gradients(self, routes: Iterable[WeightRoute], group: Group) -> None:
        """Afterwards the accumulator of each weight held here has every stage's part."""
        accumulators = self.gradients | self._fetched_gradients
        transfers = []
        for route in routes:
            total = accumulators[route.name].total if route.source == group.rank else None
            transfers.append(self._transfer((route.name, route.source), route, total))
        received = exchange(group, "weight gradients", transfers, optional=True)
        for (name, _), grad in received.items():
            if grad is not None:
                whole, rows = self._whole_and_rows(name)
                self.gradients[whole].add(rows, grad)
        for accumulator in self._fetched_gradients.values():
            accumulator.finish()

    def take_gradients(self) -> list[Tensor | None]:
        """What is left for autograd to add to the `.grad` of each of `trained_weights`."""
        return [accumulator.finish() for accumulator in self.gradients.values()]

    def unused_sharded(self) -> frozenset[str] | None:
        """The sharded weights that got no gradient. None if code outside the stages reads one."""
        assert self.placement.sharding
        names = self.placement.sharding.trained()
        if not self.outline.whole_outside_reads.isdisjoint(names):
            return None
        used = {name for name, each in self.gradients.items() if each.total is not None}
        return frozenset(names - used)

    def create_accumulators(self) -> None:
        """One for each trained weight held here, even if only other processes' stages read it."""
        if not self._has_backward:
            return
        for name in self.outline.stage_reads:
            whole = self._weights.whole(name)
            is_trained_here = self.outline.weights[name].requires_grad and self._is_held(name)
            if is_trained_here and whole not in self.gradients:
                self.gradients[whole] = GradientAccumulator(self._weights[whole])

    def _accumulator(self, name: str) -> tuple[GradientAccumulator, slice]:
        """Where the gradient of a stage's weight is summed, and which rows of that it covers."""
        if name not in self._fetched:
            whole, rows = self._whole_and_rows(name)
            return self.gradients[whole], rows
        if name not in self._fetched_gradients:
            self._fetched_gradients[name] = GradientAccumulator(self._fetched[name])
        return self._fetched_gradients[name], ALL_ROWS

    def _whole_and_rows(self, name: str) -> tuple[str, slice]:
        return self._weights.parts.get(name, (name, ALL_ROWS))

    def _is_held(self, name: str) -> bool:
        return self._group is None or self._group.rank in self._holders[name]

    def _weight_transfer(self, route: WeightRoute) -> Transfer:
        weight = self._weights[route.name] if self._is_held(route.name) else None
        return self._transfer(route.name, route, weight)

    def _transfer(self, key: Hashable, route: WeightRoute, tensor: Tensor | None) -> Transfer:
        meta = self.outline.weights[route.name]
        spec = StridedSpec(meta.shape, meta.stride, meta.dtype)  # type: ignore[arg-type]
        return Transfer(key, route.source, route.destinations, spec, tensor)
