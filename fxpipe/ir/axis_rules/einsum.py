"""Axis rules that are written as einsum formulas."""

from __future__ import annotations

from collections.abc import Mapping

from fxpipe.ir.axis_rules.axis_map import (
    AxisMap,
    AxisRule,
    Label,
    Labels,
    Reduction,
    named_inputs,
    right_aligned,
    whole,
)
from fxpipe.ir.graph import AtenCall, InnerTensor

_ANY_AXES, _WHOLE_AXIS = "...", "_"


class Einsum(AxisRule):
    """A rule such as `Einsum("x: ... d, weight: d -> ... d")`.

    Left of the arrow are tensor arguments, by their names in the operator's schema. Right of it are
    all of the results, in order. Each has a word for each of its axes:

        a label   The operator treats the positions along the axes with this label one by one.
        ...       Any number of such axes.
        _         An axis that must stay whole.

    Inputs broadcast as usual. An argument that the formula leaves out stays whole. So does a label
    that some result lacks, unless `reduce` says how that result combines its positions.
    """

    def __init__(
        self,
        formula: str,
        *,
        reduce: Mapping[str, Reduction] | None = None,
        tensor_parallel: bool = False,
    ) -> None:
        super().__init__(tensor_parallel=tensor_parallel)
        arguments, arrow, results = formula.partition("->")
        named = [argument.partition(":") for argument in arguments.split(",")]
        if not arrow or not all(colon for _, colon, _ in named):
            raise ValueError(f"{formula!r} is not a formula like 'x: n k, weight: k m -> n m'.")
        self._formula = formula
        self._reduce = reduce or {}
        self._arguments = {name.strip(): term.split() for name, _, term in named}
        self.argument_names = frozenset(self._arguments)
        self._results = [term.split() for term in results.split(",")]
        for term in (*self._arguments.values(), *self._results):
            if any(term.count(word) > 1 for word in term if word != _WHOLE_AXIS):
                raise ValueError(f"{formula!r} gives two axes of one tensor the same label.")
        in_every_result = set.intersection(*map(set, self._results))
        self._labelled = (in_every_result | set(self._reduce)) - {_WHOLE_AXIS}

    def axis_map(self, call: AtenCall) -> AxisMap:
        if len(call.outputs) != len(self._results):
            raise ValueError(
                f"{call.op} returns {len(call.outputs)} tensors, but its axis rule "
                f"{self._formula!r} describes {len(self._results)}."
            )
        terms = {"out": self._results[0], **self._arguments}
        inputs = tuple(
            self._labels(call, terms[name], tensor) if name in terms else whole(tensor)
            for name, tensor in named_inputs(call)
        )
        outputs = tuple(
            self._labels(call, term, tensor)
            for term, tensor in zip(self._results, call.outputs, strict=True)
        )
        reductions: dict[Label, Reduction] = {}
        for label in {label for labels in inputs for label in labels if label is not None}:
            word = label if isinstance(label, str) else _ANY_AXES
            if word in self._reduce:
                reductions[label] = self._reduce[word]
        return AxisMap(inputs, outputs, reductions).with_broadcasting(call)

    def _labels(self, call: AtenCall, term: list[str], tensor: InnerTensor) -> Labels:
        """Spells out one term of the formula for a tensor. The axes of `...` get numbers."""
        rank = len(tensor.shape)
        labels: list[Label | None] = []
        for word in term:
            own = right_aligned(rank - len(term) + 1) if word == _ANY_AXES else (word,)
            labels += own if word in self._labelled else [None] * len(own)
        if len(labels) < rank:
            raise ValueError(
                f"{call.op} has a tensor of {rank} axes where its axis rule {self._formula!r} "
                f"says {' '.join(term)!r}. Write '...' for any number of axes."
            )
        return tuple(labels[len(labels) - rank :])  # a tensor with fewer axes is broadcast
