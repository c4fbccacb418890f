"""Token liveness within one node: which tokens of its operands its live results depend on.

A *token* is a position along some axes of a tensor, with everything along the others. It is *live*
if a result of the model depends on it. Liveness travels backwards through a node's ATen calls, by
their axis rules. Wherever it cannot be followed, all of an operand is live.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fxpipe._torch import compat
from fxpipe.ir.axis_rules.axis_map import AxisMap
from fxpipe.ir.axis_rules.kinds import Copy, Expand, Permute, Pointwise
from fxpipe.ir.axis_rules.reshape import Reshape
from fxpipe.ir.axis_rules.size_comparer import SizeComparer
from fxpipe.ir.axis_rules.table import rule_for
from fxpipe.ir.graph import AtenCall, CallSummary, LateBound
from fxpipe.ir.sizes import Dim
from fxpipe.passes.unpad import masks
from fxpipe.passes.unpad.masks import MaskCall, shape_argument
from fxpipe.passes.unpad.zeroed_tokens import ACCEPT_ZEROED_TOKENS


@dataclass(frozen=True)
class LiveTokens:
    """The tokens along `axes` for which any of the masks is true."""

    axes: tuple[int, ...]  # ascending, and without those of size 1
    masks: frozenset[MaskCall]


Liveness = LiveTokens | None  # None: the whole tensor is live


def live_tokens(shape: Sequence[Dim], axes: Iterable[int], *calls: MaskCall) -> Liveness:
    axes = tuple(axis for axis in axes if shape[axis] != 1)
    return LiveTokens(axes, frozenset(calls)) if axes else None


def merge(first: Liveness, second: Liveness) -> Liveness:
    """The liveness of a tensor that two calls read."""
    if first is None or second is None or first.axes != second.axes:
        return None
    # Other slices bring other tokens together, so a call that reads both could not be packed.
    if any(mask.func is masks.in_slice for mask in first.masks ^ second.masks):
        return None
    return LiveTokens(first.axes, first.masks | second.masks)


class OperandLiveness:
    """The liveness of one node's operands, given that of its results by their index.

    `operands` lacks those that no live result depends on. `tokenwise` says whether the node treats
    tokens one by one, so that it could be given only the live ones.
    """

    def __init__(
        self, op: CallSummary, results: Mapping[int, Liveness], sizes: SizeComparer
    ) -> None:
        self.tokenwise = True
        self._sizes = sizes
        self._live = {op.output_ids[index]: live for index, live in results.items()}
        assert op.steps is not None
        for call in reversed(op.steps):
            outputs = [self._live[tensor.id] for tensor in call.outputs if tensor.id in self._live]
            if outputs:
                self._visit(call, self._merged(outputs))
            elif compat.schema(call.op).is_mutable:  # it may reach a result through a view
                self._live = dict.fromkeys(op.operand_ids)
                self.tokenwise = False
                break
        operands = enumerate(op.operand_ids)
        self.operands = {index: self._live[key] for index, key in operands if key in self._live}

    def _merged(self, uses: Sequence[Liveness]) -> Liveness:
        merged = uses[0]
        for live in uses[1:]:
            self.tokenwise &= live == merged
            merged = merge(merged, live)
        return merged

    def _visit(self, call: AtenCall, live: Liveness) -> None:
        inputs: Sequence[Liveness] | None
        if call.name in ("slice", "select"):
            inputs = [self._before_slice(call, live)]
        elif live is None:
            inputs = [None] * len(call.inputs)
        elif (inputs := self._before_call(call, live)) is None:
            inputs = [None] * len(call.inputs)
            self.tokenwise = False
        for tensor, own in zip(call.inputs, inputs, strict=True):
            self._live[tensor.id] = self._merged([self._live.get(tensor.id, own), own])

    def _before_call(self, call: AtenCall, live: LiveTokens) -> Sequence[Liveness] | None:
        """The liveness of each input, or None if tokens cannot be followed through the call."""
        rule = rule_for(call.op)
        if isinstance(rule, Reshape):
            axes = rule.axes_before(call, live.axes, self._sizes)
            if axes is None or rule.reinterprets(call):
                return None
            return [live_tokens(call.inputs[0].shape, axes, *live.masks)]
        if isinstance(rule, (Pointwise, Copy, Expand, Permute)):
            self.tokenwise &= not isinstance(rule, Expand)  # its arguments count every token
            return self._by_labels(call, rule.axis_map(call), live)
        if call.name == "cat" and len(call.inputs) == 1:  # as an empty cache is filled
            return [live]
        if rule and call.name in ACCEPT_ZEROED_TOKENS:
            return self._by_leading_axes(call, rule.axis_map(call), live)
        return None

    def _by_labels(self, call: AtenCall, axis_map: AxisMap, live: LiveTokens) -> list[Liveness]:
        """For a call that loops over all axes. An input has tokens if it has all of their axes."""
        token_labels = [axis_map.outputs[0][axis] for axis in live.axes]
        token_sizes = [call.outputs[0].shape[axis] for axis in live.axes]
        inputs: list[Liveness] = []
        for tensor, labels in zip(call.inputs, axis_map.inputs, strict=True):
            axes = [labels.index(label) for label in token_labels if label in labels]
            sizes = [tensor.shape[axis] for axis in axes]
            if axes == sorted(axes) and self._sizes.equal_shapes(sizes, token_sizes):
                inputs.append(replace(live, axes=tuple(axes)))
            else:
                inputs.append(None)
                self.tokenwise &= not axes
        return inputs

    def _by_leading_axes(
        self, call: AtenCall, axis_map: AxisMap, live: LiveTokens
    ) -> list[Liveness] | None:
        """For a call that works on whole axes, all of which must come after the token axes."""
        count, rank = live.axes[-1] + 1, max(len(call.inputs[0].shape), 1)
        leading, shape = axis_map.outputs[0][:count], call.outputs[0].shape[:count]
        if None in leading or any(axis % rank < count for axis in call.named_axes):
            return None
        inputs: list[Liveness] = []
        for tensor, labels in zip(call.inputs, axis_map.inputs, strict=True):
            if labels[:count] == leading and self._sizes.equal_shapes(tensor.shape[:count], shape):
                inputs.append(live)
            elif any(leading[axis] in labels for axis in live.axes):
                return None
            else:
                inputs.append(None)  # such as a weight
        return inputs

    def _before_slice(self, call: AtenCall, live: Liveness) -> Liveness:
        """For `slice` and `select`. Along a token axis, they leave only the tokens taken live."""
        given, shape = call.arguments, call.inputs[0].shape
        if self._sizes.equal_shapes(shape, call.outputs[0].shape):
            return live
        axis, drops_axis = given["dim"] % len(shape), call.name == "select"
        takes_one = drops_axis or call.outputs[0].shape[axis] == 1
        # `hidden[:, 0]` takes one token of each live row, as a classifier does.
        takes_token = takes_one and (len(shape), axis) == (3, 1) and live and live.axes == (0,)
        if live and (drops_axis or axis not in live.axes) and not takes_token:
            self.tokenwise &= axis > live.axes[-1]
            axes = tuple(a + 1 if drops_axis and a >= axis else a for a in live.axes)
            return replace(live, axes=axes)
        self.tokenwise = False
        if live is None and axis == len(shape) - 1:  # it takes some features, and not some tokens
            return None
        axes = live.axes if live and not takes_token else tuple(range(axis + 1))
        part = given["index"] if drops_axis else slice(given["start"], given["end"], given["step"])
        inner = live.masks if live else None
        tokens = shape_argument(shape[a] for a in axes)
        taken = MaskCall.of(masks.in_slice, inner, tokens, axes.index(axis), part, LateBound.DEVICE)
        return live_tokens(shape, axes, taken)
