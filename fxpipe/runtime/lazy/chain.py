"""The autograd nodes of one lazy call, which are linked into a chain.

A call may be evaluated in several parts, and the backward pass of each communicates. So each node
also takes an empty output of the one before it, and all processes run them in the reverse order of
their making. The first is a *gate*, through which the call reads its weights and inputs: none of
them gets a gradient until every rank has finished all the rest.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fxpipe._torch import compat, remote_parameters
from fxpipe.lazy.graph import Value
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.execution.body import BackwardNode, attach
from fxpipe.runtime.runners.rounds import ControlRounds
from fxpipe.runtime.runners.runner import Runner


class AutogradChain:
    """Gives the tensors that a call's evaluations compute their places in autograd's graph."""

    def __init__(self, runner: Runner, call: PipelineCall) -> None:
        self._runner = runner
        self._call = call
        self._gate: _Gate | None = None
        self._aliases: dict[int, Tensor] = {}  # by the id of a tensor that passes the gate
        self._link: Tensor | None = None

    @property
    def is_open(self) -> bool:
        return self._gate is not None

    def open(self, sources: Iterable[Value], is_last: bool = False) -> None:
        """Comes before these sources are read with gradients. `is_last`: no others will be."""
        found = (value.tensor for value in sources if value.meta.requires_grad)
        read = {id(t): t for t in found if t is not None and remote_parameters.has_values(t)}
        if self._gate:
            if any(tensor.is_leaf for key, tensor in read.items() if key not in self._aliases):
                self._gate.self_contained = False
            return
        if not is_last:
            read |= {id(tensor): tensor for tensor in self._likely_reads()}
        tensors = list(read.values())
        self_contained = self._call.is_self_contained and all(tensor.is_leaf for tensor in tensors)
        self._gate = _Gate(tensors, self._runner.rounds, self_contained)
        aliases = self.attach(self._gate, [tensor.detach() for tensor in tensors], [], tensors)
        self._aliases = dict(zip(read, aliases, strict=True))

    def read(self, source: Value) -> Tensor:
        """The tensor through which a source's gradient must flow."""
        assert source.tensor is not None
        return self._aliases.get(id(source.tensor), source.tensor)

    def attach(
        self,
        node: BackwardNode,
        results: list[Tensor],
        constants: list[Tensor],
        inputs: Sequence[Tensor | None],
    ) -> list[Tensor]:
        """Adds a node to the chain; see `execution.body.attach`."""
        link = torch.empty(0, dtype=torch.float32, device="cpu")
        *results, self._link = attach(
            _Linked(node), [*results, link], constants, [*inputs, self._link]
        )
        return results

    def _likely_reads(self) -> Iterable[Tensor]:
        """What later evaluations may read. Autograd calls a hook even if there is no gradient, so
        a tensor that has one passes the gate only if it is certain to be read."""
        tensors = (*self._runner.placement.model.parameters(), *self._call.inputs.tensors)
        for tensor in filter(remote_parameters.has_values, tensors):
            if tensor.requires_grad and tensor.is_leaf and not compat.has_gradient_hooks(tensor):
                yield tensor


class _Linked:
    """A node with one more input and one more output, which have no gradients."""

    def __init__(self, node: BackwardNode) -> None:
        self._node = node

    def backward(self, grads: Sequence[Tensor | None], retain_graph: bool) -> list[Tensor | None]:
        return [*self._node.backward(grads[:-1], retain_graph), None]


class _Gate:
    """Passes gradients on unchanged, once all processes have come this far without an error."""

    def __init__(
        self, tensors: Sequence[Tensor], rounds: ControlRounds | None, self_contained: bool
    ) -> None:
        self.traced = {str(index): tensor for index, tensor in enumerate(tensors)}
        self.self_contained = self_contained
        self._rounds = rounds

    def backward(self, grads: Sequence[Tensor | None], retain_graph: bool) -> list[Tensor | None]:
        if self._rounds:
            with self._rounds.groups.guarded():
                self._rounds.commit_gradients(self, None, self.self_contained)
        return list(grads)
