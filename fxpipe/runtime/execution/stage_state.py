"""Runs one stage's compute instructions, and holds its activations between them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from fxpipe import ops
from fxpipe._torch import compat
from fxpipe._torch.remote_parameters import has_values
from fxpipe.comm import Message
from fxpipe.ops.generators import BACKWARD, StageGenerators
from fxpipe.partition.schedule.actions import ActionKind
from fxpipe.runtime.lowering.instructions import Compute, Keep, Route
from fxpipe.runtime.lowering.outline import StageOutline
from fxpipe.runtime.lowering.ports import Key, Links, Ports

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


class StageDefinition(Protocol):
    """What a stage is, whatever the micro-batch."""

    @property
    def outline(self) -> StageOutline: ...

    @property
    def always_needs_grad_mode(self) -> bool:
        """Whether its code must find gradients on, even in a pass that keeps no graph."""

    @property
    def generators(self) -> StageGenerators: ...

    @property
    def stateful_modules(self) -> Collection[nn.Module]:
        """The modules whose tensors its code may replace."""


class StageWork(NamedTuple):
    """What a stage does with one micro-batch. `code` computes its outputs from its inputs."""

    ports: Ports
    code: Callable[[Sequence[Any]], Sequence[Any]]
    feeds: Mapping[Key, Tensor]  # the inputs that come from no other stage


@dataclass
class StageState:
    """One stage during one step. Sequences and dictionaries are indexed by micro-batch."""

    definition: StageDefinition
    work: Sequence[StageWork]
    context: ops.StageContext
    scopes: CallScopes = field(default_factory=CallScopes)
    threads_draw: bool = False  # whether any stage in a thread of this process is random
    began_backward: bool = False
    results: dict[tuple[Key, int], Tensor] = field(default_factory=dict)
    grad_outputs: dict[tuple[Key, int], Tensor] = field(default_factory=dict)  # of the results
    feed_grads: dict[tuple[Key, int], Tensor] = field(default_factory=dict)
    _inputs: dict[int, dict[Key, Tensor]] = field(default_factory=dict)
    _outputs: dict[int, dict[Key, Tensor]] = field(default_factory=dict)
    _deferred: dict[int, list[ops.DeferredWeightGrad]] = field(default_factory=dict)

    def forward(self, instruction: Compute, mailbox: Mailbox) -> None:
        """Runs a forward action or a recomputation."""
        kind, stage, microbatch = instruction.action
        ports, code, _ = self.work[microbatch]
        if kind is ActionKind.RECOMPUTE:
            inputs, scope = self._inputs[microbatch], self.scopes.recompute
        else:
            inputs, scope = self._gather_inputs(instruction, mailbox), self.scopes.forward
        keeps_graph = instruction.keep is Keep.GRAPH
        arguments = [inputs[key] for key in ports.inputs]
        with (
            scope() as run,
            torch.set_grad_enabled(keeps_graph or self.definition.always_needs_grad_mode),
            self._working_on(microbatch),
        ):
            values = run(code, arguments)
        outputs = dict(zip(ports.outputs, values, strict=True))
        if keeps_graph:
            self._outputs[microbatch] = outputs
        if kind is ActionKind.FORWARD:
            for destination, keys in ports.sends.items():
                route = Route(stage, destination, microbatch)
                mailbox[route] = [outputs[key].detach() for key in keys]
            for key in ports.joined:
                self.results[key, microbatch] = outputs[key].detach()

    def backward(self, instruction: Compute, mailbox: Mailbox, retain_graph: bool) -> None:
        """Runs a backward action, or an input-gradient action, which defers the weights' part."""
        kind, stage, microbatch = instruction.action
        ports, _, feeds = self.work[microbatch]
        self.began_backward = True
        inputs = self._inputs[microbatch]
        roots, grads = self._backward_roots(microbatch, mailbox)
        if not retain_graph:
            del self._inputs[microbatch], self._outputs[microbatch]

        deferred = None
        if kind is ActionKind.INPUT_GRAD:
            deferred = self._deferred.setdefault(microbatch, [])
        is_random = self.definition.generators.seeds_backward(self.threads_draw)
        with (
            self._working_on(microbatch, deferred),
            ops.seeded(BACKWARD) if is_random else nullcontext(),
        ):
            if roots:
                with self.scopes.backward() as run:
                    run(compat.back_propagate, roots, grads, retain_graph)

        found = {}
        for key in ports.differentiated:
            found[key] = inputs[key].grad
            inputs[key].grad = None
        for destination, keys in ports.sends_gradients.items():
            mailbox[Route(stage, destination, microbatch)] = [found[key] for key in keys]
        for feed in feeds:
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

    def _gather_inputs(self, instruction: Compute, mailbox: Mailbox) -> dict[Key, Tensor]:
        """A forward action's inputs, as leaves of a new autograd graph if it needs one."""
        microbatch = instruction.action.microbatch
        ports, _, feeds = self.work[microbatch]
        inputs: dict[Any, Any] = dict(self._take_messages(ports.receives, microbatch, mailbox))
        inputs.update(feeds)
        backward_follows = instruction.keep is not Keep.NOTHING
        if backward_follows or self.definition.always_needs_grad_mode:
            for key in ports.differentiated:
                inputs[key] = inputs[key].detach().requires_grad_()
        if backward_follows:
            self._inputs[microbatch] = inputs
        return inputs

    def _backward_roots(
        self, microbatch: int, mailbox: Mailbox
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The outputs that have a gradient, from a later stage or the tail, and those gradients."""
        ports, outputs = self.work[microbatch].ports, self._outputs[microbatch]
        given = self._take_messages(ports.receives_gradients, microbatch, mailbox)
        given += [(key, self.grad_outputs.pop((key, microbatch), None)) for key in ports.joined]
        pairs = [(outputs[k], g) for k, g in given if g is not None and outputs[k].requires_grad]
        return tuple(root for root, _ in pairs), tuple(grad for _, grad in pairs)

    def _take_messages(
        self, links: Links, microbatch: int, mailbox: Mailbox
    ) -> list[tuple[Key, Tensor | None]]:
        """Each key of these links, with the value or the gradient that has arrived for it."""
        arrived: list[tuple[Key, Tensor | None]] = []
        for source, keys in links.items():
            message = mailbox.pop(Route(source, self.definition.outline.index, microbatch))
            arrived += zip(keys, message, strict=True)
        return arrived

    def _working_on(
        self, microbatch: int, deferred: list[ops.DeferredWeightGrad] | None = None
    ) -> AbstractContextManager[None]:
        self.context.microbatch = microbatch
        self.context.deferred_grads = deferred
        return ops.use_context(self.context)
