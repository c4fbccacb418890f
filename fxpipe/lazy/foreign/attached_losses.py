"""Auxiliary losses that are attached to a hidden state, as in Megatron and DeepSeek.

    h = Attach.apply(h, aux_loss)   # returns h; its backward pass gives aux_loss a gradient

The loss is one over the whole batch, so each later layer would have to wait for all rows. But the
call does nothing to `h`. Its only effect comes if the backward pass reaches it, which it does just
when it reaches a result that depends on it. So the call is moved behind those results.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxpipe.ir.graph import TensorMeta
from fxpipe.lazy.foreign.probed import ProbedTarget
from fxpipe.lazy.foreign.target import ForeignTarget
from fxpipe.lazy.graph import Call, Value, calls_for


def move_to_results(results: Sequence[Value]) -> None:
    """Rewrites the graph in place. The same `Value` objects remain its results."""
    calls = calls_for(results)
    carriers = {call: index for call in calls if (index := _carrier(call)) is not None}
    if not carriers:
        return
    behind: dict[Call | None, set[Call]] = {None: set()}  # the moved calls that a gradient reaches
    for call in calls:
        sources = (behind[value.call] for value in call.inputs if value.meta.requires_grad)
        behind[call] = set().union(*sources, [call] if call in carriers else [])

    tied = [value for value in results if value.meta.requires_grad and behind[value.call]]
    plain = {value: Value(value.meta, value.call, value.index) for value in tied}

    def bypassed(value: Value) -> Value:
        if value.call in carriers:
            return value.call.inputs[carriers[value.call]]
        return plain.get(value, value)

    for call in calls:  # in order, so a moved call's inputs are final before they are passed on
        call.inputs = tuple(map(bypassed, call.inputs))
    triggers = {call: _trigger(call, index) for call, index in carriers.items()}
    for value in plain:
        reached = behind[value.call]
        inputs = [bypassed(value), *(triggers[call] for call in triggers if call in reached)]
        assert value.call
        value.call, value.index = (
            _call(_Tied([each.meta for each in inputs]), inputs, value.call),
            0,
        )


def _carrier(call: Call) -> int | None:
    target = call.signature.target
    return target.carrier if isinstance(target, ProbedTarget) else None


def _trigger(call: Call, carrier: int) -> Value:
    target = _Trigger(call.signature.target, carrier)  # type: ignore[arg-type]
    others = [value for index, value in enumerate(call.inputs) if index != carrier]
    return Value(target.signature.outputs[0], _call(target, others, call))


def _call(target: ForeignTarget, inputs: Sequence[Value], like: Call) -> Call:
    context = like.context._replace(grad=True, checkpoint=None)
    return Call(target.signature, tuple(inputs), like.module, context, like.line)


class _Tie(torch.autograd.Function):
    """Returns its first argument, and sends zeros back to the others."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *others: Tensor) -> Tensor:
        ctx.zeros = [other.new_zeros(()).expand(other.shape) for other in others]
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return grad, *ctx.zeros


class _Tied(ForeignTarget):
    """A result, whose backward pass also reaches some triggers."""

    def __init__(self, inputs: Sequence[TensorMeta]) -> None:
        super().__init__(_Tie, inputs, inputs[:1])

    def run(self, tensors: Sequence[Any], shapes: Any, changes: Mapping[str, Any]) -> list[Tensor]:
        return [_Tie.apply(*tensors)]


class _Trigger(ForeignTarget):
    """A scalar with the backward pass of the moved call, which gets zeros for the hidden state."""

    def __init__(self, moved: ProbedTarget, carrier: int) -> None:
        inputs = list(moved.signature.inputs)
        self._moved, self._carrier, self._hidden = moved, carrier, inputs.pop(carrier)
        super().__init__(moved.callee, inputs, [TensorMeta((), (), self._hidden.dtype, True)])

    def run(self, tensors: Sequence[Any], shapes: Any, changes: Mapping[str, Any]) -> list[Tensor]:
        zero = tensors[0].new_zeros((), dtype=self._hidden.dtype)
        given = [*tensors]
        given.insert(self._carrier, zero.expand(self._hidden.shape))
        return [_Tie.apply(zero, *self._moved(*given))]
