"""Gives all ranks the results of one rank's task, as the outputs of one node in autograd's graph.

The rank keeps the task's own graph. The node's backward pass is a task of that rank too, whose
results are shared in the same way, so gradients of any order work.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fxpipe._torch import compat, patches, rng
from fxpipe._torch.remote_parameters import is_remote
from fxpipe.comm.backend import contiguous_spec
from fxpipe.comm.distributed_group import DistributedGroup
from fxpipe.ir.pytree import TreeSpec, flatten, unflatten
from fxpipe.kernels.signature import StridedSpec
from fxpipe.runtime.params.transfers import Transfer, exchange
from fxpipe.runtime.turns.isolation import Outcome, Task, run_alone

REFUSED = object()  # in place of a result, if the other ranks cannot skip the task


class _Form(NamedTuple):
    """A tensor without its values."""

    spec: StridedSpec
    kind: type
    is_cpu: bool
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> _Form:
        spec = StridedSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype)
        return cls(spec, type(tensor), tensor.is_cpu, tensor.requires_grad)


class _Report(NamedTuple):
    """What a rank tells the others about its task."""

    spec: TreeSpec
    picks: list[int]  # for each tensor of the result, its index among the operands and then `made`
    made: list[_Form]
    written: list[int]
    has_drawn: bool


class _Graph(NamedTuple):
    """A task's own graph. It is empty on the other ranks."""

    leaves: Sequence[Tensor] = ()
    roots: Sequence[GradientEdge | None] = ()


@dataclass
class _Turn:
    """What a node knows of its task."""

    name: str
    rank: int
    sources: Sequence[Tensor]  # weights, and handles of the other operands that need gradients
    graph: _Graph | None  # None once it has been freed, and in a checkpoint


class SharedResults:
    """Runs tasks on their ranks. All ranks make the same calls to it."""

    def __init__(self, group: DistributedGroup, weights: Collection[Tensor]) -> None:
        self.is_alone = False  # this rank is inside a task
        self.is_recomputing = False  # for a checkpoint
        # The weights whose gradients the model's own code has asked for, and so all ranks get.
        self.requested: Collection[int] | None = None
        self._group = group
        # The hooks of another rank's weight would be called without a gradient.
        self._stand_ins = {
            id(weight): _without_values(weight).requires_grad_()
            for weight in weights
            if is_remote(weight) and compat.has_gradient_hooks(weight)
        }
        self._weights = {*map(id, weights), *map(id, self._stand_ins.values())}
        self._recomputed: dict[int, _Graph] = {}
        self._serials = itertools.count()

    def in_graph(self, weight: Any) -> Any:
        """What stands for a weight in this rank's graph."""
        return self._stand_ins.get(id(weight), weight)

    def run(self, task: Task, rank: int) -> Any:
        """The task's result, or `REFUSED`."""
        outcome = None
        if rank == self._group.rank:
            with self._alone():
                outcome = run_alone(task, self._group.device)
        with compat.without_torch_function():
            tracked = [
                index
                for index, operand in enumerate(task.operands)
                if operand.requires_grad and torch.is_grad_enabled()
            ]
            sources = [self._source(task.operands[index]) for index in tracked]
            leaves = [outcome.aliases[index] for index in tracked] if outcome else []
            turn = _Turn(task.name, rank, sources, _Graph(leaves))
            return self._share(turn, outcome, task.operands, task.buffers)

    def differentiate(self, turn: _Turn, ticket: Tensor | None, grads: Sequence[Any]) -> list[Any]:
        """The gradients of a turn's sources. A weight's stays on its rank, unless requested."""
        graph = turn.graph if ticket is None else self._recomputed.pop(int(ticket))
        if graph is None:
            raise RuntimeError(
                f"The backward pass has been through {turn.name} before, and has freed its graph. "
                "Pass retain_graph=True the first time."
            )
        if not compat.keeps_graph():
            turn.graph = None
        requested, create_graph = self.requested, torch.is_grad_enabled()
        is_shared = [id(s) not in self._weights or id(s) in (requested or ()) for s in turn.sources]
        given = [grad for grad in grads if grad is not None]
        tracked = [create_graph and grad.requires_grad for grad in given]
        found: list[Any] = [None] * len(turn.sources)
        outcome, leaves = None, []
        if turn.rank == self._group.rank:
            aliases = [g.detach().requires_grad_(t) for g, t in zip(given, tracked, strict=True)]
            roots = [r for r, grad in zip(graph.roots, grads, strict=True) if grad is not None]
            wanted = [i for i, shared in enumerate(is_shared) if shared or requested is None]
            with self._alone():
                for index, grad in _gradients(roots, aliases, graph.leaves, wanted, create_graph):
                    found[index] = grad
            result = [_dense(grad) for grad in itertools.compress(found, is_shared)]
            outcome = Outcome(result, aliases, written=[], has_drawn=False)
            leaves = [*graph.leaves, *itertools.compress(aliases, tracked)]
        sources = [*turn.sources, *map(self._source, itertools.compress(given, tracked))]
        backward = _Turn(f"the backward pass of {turn.name}", turn.rank, sources, _Graph(leaves))
        with self._group.guarded(), compat.without_torch_function():
            shared = iter(self._share(backward, outcome, given, buffers=()))
        local = (None if grad is None else grad.detach() for grad in found)
        return [
            next(shared) if is_sent else own for own, is_sent in zip(local, is_shared, strict=True)
        ]

    @contextmanager
    def _alone(self) -> Iterator[None]:
        self.is_alone = True
        try:
            yield
        finally:
            self.is_alone = False

    def _source(self, operand: Tensor) -> Tensor:
        if id(operand) in self._weights:
            return self.in_graph(operand)
        return patches.original_function_apply(_Handle, operand)

    def _share(
        self,
        turn: _Turn,
        outcome: Outcome | None,
        operands: Sequence[Tensor],
        buffers: Sequence[Tensor],
    ) -> Any:
        group, rank = self._group, turn.rank
        own, made = _report(outcome) if outcome else (None, [])
        report = group.all_gather_object(f"runs {turn.name}", own)[rank]
        if report is None:
            return REFUSED
        written = [buffers[index] for index in report.written]
        forms = [*report.made, *map(_Form.of, written)]
        values = self._broadcast(rank, forms, [*made, *written] if outcome else None)
        if not outcome:
            for buffer, new in zip(written, values[len(report.made) :], strict=True):
                buffer.data.copy_(new)
        if report.has_drawn:
            rng.align(lambda *item: group.all_gather_object(*item)[rank:], group.device)
        outputs = values[: len(report.made)]
        if any(form.requires_grad for form in report.made):
            outputs = self._attach(turn, made, outputs, report.made)
        tensors = [*operands, *map(_as_class, outputs, report.made)]
        return unflatten(report.spec, [tensors[index] for index in report.picks])

    def _broadcast(
        self, rank: int, forms: Sequence[_Form], tensors: Sequence[Tensor] | None
    ) -> list[Tensor]:
        """The tensors that `rank` has. Copies lie in memory as they do, so views work alike."""
        group = self._group
        transfers = [
            Transfer(
                index,
                rank,
                range(group.size),
                contiguous_spec(form.spec.shape, form.spec.dtype),
                None if tensors is None else _plain(tensors[index]).to(group.device),
            )
            for index, form in enumerate(forms)
            if form.spec.numel
        ]
        arrived = exchange(group, "activations", transfers)
        if tensors is not None:
            return [tensor.detach() for tensor in tensors]
        copies = []
        for index, (spec, _, is_cpu, _) in enumerate(forms):
            device = "cpu" if is_cpu else group.device
            copy = torch.empty_permuted(spec.shape, spec.order(), dtype=spec.dtype, device=device)
            copies.append(copy.copy_(arrived[index]) if index in arrived else copy)
        return copies

    def _attach(
        self, turn: _Turn, made: Sequence[Tensor], values: list[Tensor], forms: Sequence[_Form]
    ) -> Any:
        """Makes `values` the outputs of a node. In a checkpoint it saves only a ticket, and so
        gets the graph of the task's second run when all ranks run that region again."""
        assert turn.graph
        roots = [get_gradient_edge(tensor) if tensor.requires_grad else None for tensor in made]
        turn.graph, ticket = turn.graph._replace(roots=roots), None
        if compat.checkpoint_region() is not None:
            ticket = torch.tensor(next(self._serials), device="cpu")
            if self.is_recomputing:
                self._recomputed[int(ticket)] = turn.graph
            turn.graph = None
        outputs = values, forms, ticket
        return patches.original_function_apply(_Node, self, turn, outputs, *turn.sources)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: SharedResults, turn: _Turn, outputs: Any, *sources: Any) -> Any:
        values, forms, ticket = outputs
        ctx.results, ctx.turn = results, turn
        ctx.save_for_backward(ticket)
        ctx.set_materialize_grads(False)
        pairs = zip(values, forms, strict=True)
        ctx.mark_non_differentiable(*(value for value, form in pairs if not form.requires_grad))
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, None, *ctx.results.differentiate(ctx.turn, *ctx.saved_tensors, grads)


class _Handle(torch.autograd.Function):
    """A tensor's place in the graph, which a node can keep without keeping its values."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return _without_values(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:  # type: ignore[override]
        return grad


def _report(outcome: Outcome) -> tuple[_Report, list[Tensor]]:
    """The report, and the distinct tensors of the result that are not operands."""
    tensors, spec = flatten(outcome.result)
    known = {id(tensor): tensor for tensor in (*outcome.aliases, *tensors)}
    positions = {key: index for index, key in enumerate(known)}
    made = [*known.values()][len(outcome.aliases) :]
    picks = [positions[id(tensor)] for tensor in tensors]
    return _Report(spec, picks, [*map(_Form.of, made)], outcome.written, outcome.has_drawn), made


def _gradients(
    roots: Sequence[Any],
    grads: Sequence[Tensor],
    leaves: Sequence[Tensor],
    wanted: Sequence[int],
    create_graph: bool,
) -> Iterator[tuple[int, Tensor | None]]:
    """The graph is retained, since a gradient of a higher order goes through it too."""
    if roots and wanted:
        inputs = [leaves[index] for index in wanted]
        found = torch.autograd.grad(
            roots, inputs, grads, retain_graph=True, create_graph=create_graph, allow_unused=True
        )
        yield from zip(wanted, found, strict=True)


def _without_values(tensor: Tensor) -> Tensor:
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape).detach()


def _dense(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.to_dense()


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().resolve_neg()


def _as_class(tensor: Tensor, form: _Form) -> Tensor:
    return tensor if type(tensor) is form.kind else tensor.as_subclass(form.kind)
