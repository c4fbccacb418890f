"""Runs one stage's compute instructions, and holds its activations between them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe import ops
from fxpipe._torch import compat
from fxpipe._torch.remote_parameters import has_values
from fxpipe.comm import Message
from fxpipe.ir.layouts import MicrobatchInput
from fxpipe.ops.generators import BACKWARD
from fxpipe.partition.schedule.actions import ActionKind
from fxpipe.runtime.lowering.instructions import Compute, Keep, Route
from fxpipe.runtime.staged_program import Links, ProgramStage

Mailbox = dict[Route, Message]  # a rank's messages that are ready to be read or sent
# Enters a context, and gives the function that makes a call there: `run(function, *args)`.
CallScope = Callable[[], AbstractContextManager[Callable[..., Any]]]


def _plain_scope() -> AbstractContextManager[Callable[..., Any]]:
    return nullcontext(operator.call)


class CallScopes(NamedTuple):
    """The context that the user's code in a stage expects, for each kind of action."""

    forward: CallScope = _plain_scope
    recompute: CallScope = _plain_scope
    backward: CallScope = _plain_scope


class StageCode(Protocol):
    """A stage's generated module, or a wrapper that exchanges rows with other replicas."""

    def bind(self, weights: Mapping[str, Tensor | None]) -> None: ...

    def __call__(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> tuple[Any, ...]: ...


@dataclass
class StageState:
    """One stage during one step. Sequences and dictionaries are indexed by micro-batch."""

    definition: ProgramStage
    code: StageCode
    weights: dict[str, Tensor]  # the stage's own aliases or copies
    feeds: Mapping[MicrobatchInput, Sequence[Tensor]]  # what it reads from the prologue
    sizes: Sequence[Mapping[str, int]]
    context: ops.StageContext
    scopes: CallScopes = field(default_factory=CallScopes)
    threads_draw: bool = False  # whether any stage in a thread of this process is random
    began_backward: bool = False
    results: dict[tuple[Node, int], Tensor] = field(default_factory=dict)
    grad_outputs: dict[tuple[Node, int], Tensor] = field(default_factory=dict)  # of the results
    feed_grads: dict[tuple[MicrobatchInput, int], Tensor] = field(default_factory=dict)
    _inputs: dict[int, dict[Node | MicrobatchInput, Tensor]] = field(default_factory=dict)
    _outputs: dict[int, dict[Node, Tensor]] = field(default_factory=dict)
    _deferred: dict[int, list[ops.DeferredWeightGrad]] = field(default_factory=dict)

    def forward(self, instruction: Compute, mailbox: Mailbox) -> None:
        """Runs a forward action or a recomputation."""
        stage = self.definition
        kind, _, microbatch = instruction.action
        if kind is ActionKind.RECOMPUTE:
            inputs, scope = self._inputs[microbatch], self.scopes.recompute
        else:
            inputs, scope = self._gather_inputs(instruction, mailbox), self.scopes.forward
        keeps_graph = instruction.keep is Keep.GRAPH
        arguments = [inputs[key] for key in stage.segment.inputs]
        with (
            scope() as run,
            torch.set_grad_enabled(keeps_graph or stage.always_needs_grad_mode),
            self._working_on(microbatch),
        ):
            values = run(self.code, arguments, self.sizes[microbatch])
        outputs = dict(zip(stage.segment.outputs, values, strict=True))
        if keeps_graph:
            self._outputs[microbatch] = outputs
        if kind is ActionKind.FORWARD:
            for destination, nodes in stage.sends.items():
                route = Route(stage.index, destination, microbatch)
                mailbox[route] = [outputs[node].detach() for node in nodes]
            for node in stage.joined:
                self.results[node, microbatch] = outputs[node].detach()

    def backward(self, instruction: Compute, mailbox: Mailbox, retain_graph: bool) -> None:
        """Runs a backward action, or an input-gradient action, which defers the weights' part."""
        stage = self.definition
        kind, _, microbatch = instruction.action
        self.began_backward = True
        inputs = self._inputs[microbatch]
        roots, grads = self._backward_roots(microbatch, mailbox)
        if not retain_graph:
            del self._inputs[microbatch], self._outputs[microbatch]

        deferred = None
        if kind is ActionKind.INPUT_GRAD:
            deferred = self._deferred.setdefault(microbatch, [])
        is_random = stage.generators.seeds_backward(self.threads_draw)
        with (
            self._working_on(microbatch, deferred),
            ops.seeded(BACKWARD) if is_random else nullcontext(),
        ):
            if roots:
                with self.scopes.backward() as run:
                    run(compat.back_propagate, roots, grads, retain_graph)

        found = {}
        for key in stage.differentiated:
            found[key] = inputs[key].grad
            inputs[key].grad = None
        for destination, nodes in stage.sends_gradients.items():
            mailbox[Route(stage.index, destination, microbatch)] = [found[node] for node in nodes]
        for feed in self.feeds:
            if (grad := found.get(feed)) is not None:
                self.feed_grads[feed, microbatch] = grad

    def weight_grads(self, microbatches: Iterable[int]) -> None:
        """Computes the weight gradients that these micro-batches' backward passes have deferred."""
        with torch.no_grad(), self._working_on(0):
            ops.compute_weight_grads([grad for i in microbatches for grad in self._deferred.pop(i)])

    def tensors_it_may_free(self) -> Iterator[Tensor]:
        """The caller's tensors that an action might free: the results' gradients, and whatever an
        opaque module can replace. Feeds and weights stay with the stage until the step ends."""
        yield from self.grad_outputs.values()
        for module in self.definition.stateful_modules:
            parameters, buffers = compat.weight_tables(module)
            for item in (*parameters.values(), *buffers.values(), *vars(module).values()):
                if isinstance(item, Tensor) and not item.is_cpu and has_values(item):
                    yield item.detach()  # which keeps the memory if `item.data` is assigned to

    def _gather_inputs(
        self, instruction: Compute, mailbox: Mailbox
    ) -> dict[Node | MicrobatchInput, Tensor]:
        """A forward action's inputs, as leaves of a new autograd graph if it needs one."""
        stage, microbatch = self.definition, instruction.action.microbatch
        inputs: dict[Any, Any] = dict(self._take_messages(stage.receives, microbatch, mailbox))
        for feed, pieces in self.feeds.items():
            inputs[feed] = pieces[microbatch]
        backward_follows = instruction.keep is not Keep.NOTHING
        if backward_follows or stage.always_needs_grad_mode:
            for key in stage.differentiated:
                inputs[key] = inputs[key].detach().requires_grad_()
        if backward_follows:
            self._inputs[microbatch] = inputs
        return inputs

    def _backward_roots(
        self, microbatch: int, mailbox: Mailbox
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The outputs that have a gradient, from a later stage or the tail, and those gradients."""
        stage, outputs = self.definition, self._outputs[microbatch]
        given = self._take_messages(stage.receives_gradients, microbatch, mailbox)
        given += [(node, self.grad_outputs.pop((node, microbatch), None)) for node in stage.joined]
        pairs = [(outputs[n], g) for n, g in given if g is not None and outputs[n].requires_grad]
        return tuple(root for root, _ in pairs), tuple(grad for _, grad in pairs)

    def _take_messages(
        self, links: Links, microbatch: int, mailbox: Mailbox
    ) -> list[tuple[Node, Tensor | None]]:
        """Each node of these links, with the value or the gradient that has arrived for it."""
        arrived: list[tuple[Node, Tensor | None]] = []
        for source, nodes in links.items():
            message = mailbox.pop(Route(source, self.definition.index, microbatch))
            arrived += zip(nodes, message, strict=True)
        return arrived

    def _working_on(
        self, microbatch: int, deferred: list[ops.DeferredWeightGrad] | None = None
    ) -> AbstractContextManager[None]:
        self.context.microbatch = microbatch
        self.context.deferred_grads = deferred
        return ops.use_context(self.context)
