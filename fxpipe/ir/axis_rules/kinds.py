"""The kinds of axis rule, each of which describes a family of operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fxpipe.ir.axis_rules.axis_map import (
    AxisMap,
    AxisRule,
    Label,
    Labels,
    Reduction,
    named_axes,
    named_inputs,
    padded,
    right_aligned,
    whole,
)
from fxpipe.ir.graph import AtenCall, InnerTensor

# A number of axes, or a function from a call's arguments to one.
AxisCount = int | Callable[[Mapping[str, Any]], int]
ALL_BUT_FIRST = -1


class Whole(AxisRule):
    """Any element of an output may depend on any element of the inputs."""


class _Broadcasting(AxisRule):
    """Loops over all axes, which line up by their ends."""

    def axis_map(self, call: AtenCall) -> AxisMap:
        inputs = tuple(right_aligned(len(tensor.shape)) for tensor in call.inputs)
        outputs = tuple(right_aligned(len(tensor.shape)) for tensor in call.outputs)
        return AxisMap(inputs, outputs).with_broadcasting(call)


class Pointwise(_Broadcasting):
    """Computes each element of an output from the inputs' elements at the same place."""


class Copy(_Broadcasting):
    """Returns its input's elements in their places, perhaps with another dtype."""

    copies_elements = True


class Expand(_Broadcasting):
    """Broadcasts its input to a given shape."""

    copies_elements = True


class Permute(AxisRule):
    """Reorders the axes of its input."""

    copies_elements = True

    def axis_map(self, call: AtenCall) -> AxisMap:
        order = tuple(call.axis_order) if call.inputs[0].shape else ()
        return AxisMap((tuple(range(len(order))),), (order,))


class Along(AxisRule):
    """Works along the axes that its `dim` argument names, and loops over the others.

    A tensor with fewer axes than the first input has dropped the named ones. Axes that the operator
    adds come last. The named axes stay whole, unless `reduction` says how they are combined.
    """

    def __init__(self, reduction: Reduction | None = None, *, tensor_parallel: bool = False):
        super().__init__(tensor_parallel=tensor_parallel)
        self._reduction = reduction

    def axis_map(self, call: AtenCall) -> AxisMap:
        named = named_axes(call)
        axes = range(len(call.inputs[0].shape))
        kept = [None if axis in named else axis for axis in axes]
        dropped = [axis for axis in axes if axis not in named]

        def labels(tensor: InnerTensor) -> Labels:
            return padded(kept if len(tensor.shape) >= len(axes) else dropped, tensor)

        # `index` lists positions along the named axis.
        inputs = [whole(t) if name == "index" else labels(t) for name, t in named_inputs(call)]
        reductions: dict[Label, Reduction] = {}
        if self._reduction:
            inputs[0] = tuple(axes)
            reductions = dict.fromkeys(named, self._reduction)
        outputs = tuple(map(labels, call.outputs))
        return AxisMap(tuple(inputs), outputs, reductions).with_broadcasting(call)


class Batched(AxisRule):
    """Works on the last axes of each input, its *core* axes, and loops over the leading ones.

    `Batched(self=2)` takes `self` for a stack of matrices. An argument that is not named has no
    leading axes. The inputs' leading axes broadcast, and become the first axes of each output.
    Outputs after the first `results` are auxiliary, as a kernel's RNG seed is.
    """

    def __init__(
        self, /, *, tensor_parallel: bool = False, results: int | None = None, **core: AxisCount
    ) -> None:
        super().__init__(tensor_parallel=tensor_parallel)
        self._results = results
        self._core = core
        self.argument_names = frozenset(core)

    def leading_count(self, call: AtenCall, name: str, rank: int) -> int:
        """How many of the `rank` axes of an argument the call loops over."""
        core = self._core.get(name, rank)
        count = core(call.arguments) if callable(core) else core
        return min(rank, 1) if count == ALL_BUT_FIRST else max(rank - count, 0)

    def axis_map(self, call: AtenCall) -> AxisMap:
        counts = [self.leading_count(call, name, len(t.shape)) for name, t in named_inputs(call)]
        inputs = tuple(map(padded, map(right_aligned, counts), call.inputs))
        leading = right_aligned(max(counts, default=0))
        outputs = tuple(padded(leading, tensor) for tensor in call.outputs)
        auxiliary = range(self._results or len(outputs), len(outputs))
        return AxisMap(inputs, outputs, auxiliary_outputs=auxiliary).with_broadcasting(call)


class Slice(AxisRule):
    """Takes a range of one axis. A range from the start leaves each position in its place."""

    copies_elements = True

    def axis_map(self, call: AtenCall) -> AxisMap:
        is_prefix = call.arguments["start"] in (None, 0) and call.arguments["step"] == 1
        labels = _labels_except(set() if is_prefix else named_axes(call), call.inputs[0])
        return AxisMap((labels,), (labels,))


class Concat(AxisRule):
    """Joins tensors along the axis that `dim` names."""

    def axis_map(self, call: AtenCall) -> AxisMap:
        rank = len(call.outputs[0].shape)
        if any(len(tensor.shape) != rank for tensor in call.inputs):  # an empty vector among them
            return super().axis_map(call)
        labels = _labels_except(named_axes(call), call.outputs[0])
        return AxisMap((labels,) * len(call.inputs), (labels,))


class Stack(AxisRule):
    """Joins tensors along a new axis."""

    def axis_map(self, call: AtenCall) -> AxisMap:
        rank = len(call.outputs[0].shape)
        output = _labels_except({call.arguments["dim"] % rank}, call.outputs[0])
        each = tuple(label for label in output if label is not None)
        inputs = tuple(output if name == "out" else each for name, _ in named_inputs(call))
        return AxisMap(inputs, (output,))


class Gather(AxisRule):
    """Looks up `self` along `dim`, where the output takes the axis of `index`.

    `index` has as many axes as `self`, or just that one. Nothing broadcasts: an axis of size 1
    reads only the first position of `self`.
    """

    def axis_map(self, call: AtenCall) -> AxisMap:
        named, axes = named_axes(call), range(len(call.outputs[0].shape))
        source = _labels_except(named, call.inputs[0])
        output: Labels = tuple("index" if axis in named else axis for axis in axes)
        index: InnerTensor = call.arguments["index"]
        labels = {
            "self": source,
            "index": padded(["index"], index) if len(index.shape) < 2 else output,
            "out": output,
        }
        return AxisMap(tuple(labels[name] for name, _ in named_inputs(call)), (output,))


class Scatter(AxisRule):
    """Writes to places along `dim` that `index` chooses. As in `Gather`, nothing broadcasts."""

    def axis_map(self, call: AtenCall) -> AxisMap:
        named = named_axes(call)
        inputs = tuple(_labels_except(named, tensor) for tensor in call.inputs)
        return AxisMap(inputs, inputs[:1])


class DiagonalEmbed(AxisRule):
    """Puts the last axis of its input on the diagonal of two new axes."""

    def axis_map(self, call: AtenCall) -> AxisMap:
        rank = len(call.outputs[0].shape)
        output = _labels_except({axis % rank for axis in call.named_axes}, call.outputs[0])
        leading = (label for label in output if label is not None)
        return AxisMap((padded(leading, call.inputs[0]),), (output,))


class BatchNorm(AxisRule):
    """Loops over the channels, and over the other axes too if it takes no statistics of them.

    Instance norm folds the batch into the channels.
    """

    def axis_map(self, call: AtenCall) -> AxisMap:
        is_training, channels = call.arguments.get("training"), 1
        axes = range(len(call.inputs[0].shape))
        data = tuple(None if is_training and axis != channels else axis for axis in axes)
        inputs = data, *(padded([channels], vector) for vector in call.inputs[1:])
        outputs = data, *(padded([channels], vector) for vector in call.outputs[1:])
        return AxisMap(inputs, outputs, auxiliary_outputs=range(1, len(outputs)))


class ByArguments(AxisRule):
    """Chooses another rule from a call's arguments, such as a loss's `reduction`."""

    def __init__(
        self, choose: Callable[[Mapping[str, Any]], AxisRule], *, tensor_parallel: bool = False
    ) -> None:
        super().__init__(tensor_parallel=tensor_parallel)
        self._choose = choose

    def axis_map(self, call: AtenCall) -> AxisMap:
        return self._choose(call.arguments).axis_map(call)


# Labels cannot describe the following kinds, nor `Reshape`, so their maps keep every axis whole. An
# analysis that can do better recognises them by their class.


class Fill(AxisRule):
    """Makes a tensor of a given shape, with the same value or distribution at every place."""


class Arange(AxisRule):
    """Makes a vector whose values follow from their positions."""


class Tile(AxisRule):
    """Repeats each axis of its input as often as `repeats` says."""


class AdvancedIndex(AxisRule):
    """Reads or writes `self[indices]`, where the indices are tensors of positions or masks."""


def _labels_except(whole_axes: set[int], tensor: InnerTensor) -> Labels:
    """Labels each axis with its own number, except those that stay whole."""
    return tuple(None if axis in whole_axes else axis for axis in range(len(tensor.shape)))
