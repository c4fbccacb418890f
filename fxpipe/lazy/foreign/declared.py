"""Calls to functions that have a declaration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir.axis_rules.axis_map import Label, Reduction
from fxpipe.ir.graph import TensorMeta, map_leaves
from fxpipe.ir.pytree import TreeSpec, unflatten
from fxpipe.lazy.foreign.target import ForeignTarget, laid_out_as
from fxpipe.lazy.graph import Call
from fxpipe.lazy.slicing.foreign import (
    IndependentAxesSlicer,
    LossSlicer,
    OffsetsSlicer,
    plain_axes,
)
from fxpipe.lazy.slicing.slicer import Slicer
from fxpipe.opaque.declared.declaration import (
    Declaration,
    DeclaredCall,
    arguments_for,
    placeholders,
)

_UNKNOWN = object()  # stands for a tensor that only the stages will have


@lru_cache(maxsize=256)
def declared_target(
    declaration: Declaration, arguments: TreeSpec, inputs: tuple[TensorMeta, ...], grad: bool
) -> DeclaredTarget | None:
    """None if nothing is declared about such a call. `grad` is the present gradient mode."""
    args, kwargs = unflatten(arguments, placeholders(inputs))
    declared = declaration.bind(args, kwargs, inputs)
    return DeclaredTarget(declared, arguments, inputs) if declared else None


class DeclaredTarget(ForeignTarget):
    """Runs a declared function, and checks its results against the declaration."""

    def __init__(
        self, declared: DeclaredCall, arguments: TreeSpec, inputs: Sequence[TensorMeta]
    ) -> None:
        super().__init__(declared.declaration.function, inputs, declared.outputs, declared.random)
        self._declared = declared
        self._declaration = declared.declaration
        self._formula = declared.formula
        self._arguments = arguments
        labels = {declared.tensors[name].id: own for name, own in declared.axes.arguments.items()}
        results = zip(declared.axes.results, declared.axes.shapes, strict=True)
        self._axes = (
            [
                plain_axes(labels.get(i, [None] * len(m.shape)), m.shape)
                for i, m in enumerate(inputs)
            ],
            [plain_axes(*result) for result in results],
        )
        self._plain = IndependentAxesSlicer(self.signature, *self._axes)
        self._with_offsets = lru_cache(maxsize=8)(self._offsets_slicer)

    def run(
        self,
        tensors: Sequence[Any],
        shapes: Sequence[tuple[int, ...] | None],
        changes: Mapping[str, Any],
    ) -> list[Tensor]:
        pieces = [
            None if piece is None else laid_out_as(piece, meta)
            for piece, meta in zip(tensors, self.signature.inputs, strict=True)
        ]
        for index in self._declared.overwritten:
            if pieces[index] is tensors[index]:
                pieces[index] = tensors[index].clone()
        args, kwargs = unflatten(self._arguments, pieces)
        if changes:
            args, kwargs = self._declaration.replaced(args, kwargs, changes)
        return self._declared.checked(self._declaration.apply(*args, **kwargs), shapes)

    def result(self, tensors: Sequence[Tensor]) -> Any:
        return self._declared.result(tensors)

    def slicer(self, call: Call) -> Slicer:
        constants = [value.constant for value in call.inputs]
        tensors = self._declared.tensors
        if names := [name for name in self._formula.offsets if name in tensors]:
            given = [constants[tensors[name].id] for name in names]
            if any(offsets is None or offsets.dim() != 1 for offsets in given):
                return self._whole
            lists = (tuple(offsets.tolist()) for offsets in given if offsets is not None)
            return self._with_offsets(tuple(zip(names, lists, strict=True)))
        if self._formula.offsets:  # Without them, each of those axes is one sequence.
            return self._whole
        reductions = [term.reduction for term in self._formula.tensors]
        if any(reductions):
            weights = partial(self._weights, constants if Reduction.MEAN in reductions else [])
            return LossSlicer(self.signature, *self._axes, reductions, weights)
        return self._plain

    def _weights(self, constants: Sequence[Tensor | None]) -> np.ndarray | None:
        """Each row's weight in a mean, unless that needs a value which the stages compute."""
        sizes = self._plain.sizes
        if (find := self._declaration.weights) is None:
            return np.ones(tuple(sizes.values()))
        leaves = [_UNKNOWN if tensor is None else tensor for tensor in constants]
        given = self._declaration.named(*unflatten(self._arguments, leaves))
        needed = arguments_for(find, given)
        if any(item is _UNKNOWN for item in needed.values()):
            return None
        weights = find(**map_leaves(lambda x: x.cpu() if isinstance(x, Tensor) else x, needed))
        with self._declaration.explaining(self._formula.text):
            if not isinstance(weights, Tensor) or weights.shape != tuple(sizes.values()):
                raise ValueError(f"weights= must give a tensor of shape {list(sizes.values())}")
        return weights.detach().cpu().double().numpy()

    def _offsets_slicer(self, given: tuple[tuple[str, tuple[int, ...]], ...]) -> Slicer:
        """The call stays whole unless the sequences fill their axes, and are as many for each."""
        formula, sizes = self._formula, self._declared.axes.sizes
        offsets: dict[Label, np.ndarray] = {formula.offsets[n]: np.array(each) for n, each in given}
        is_regular = all(
            len(each) == len(given[0][1]) > 1
            and (each[0], each[-1]) == (0, sizes.get(formula.offsets[name]))
            and sorted(each) == list(each) == offsets[formula.offsets[name]].tolist()
            for name, each in given
        )
        if not is_regular or offsets.keys() != set(formula.offsets.values()):
            return self._whole
        described = (self._declared.tensors.get(n) for n in (*formula.offsets, *formula.longest))
        replaced = [tensor.id for tensor in described if tensor]
        return OffsetsSlicer(self.signature, *self._axes, offsets, self._describe, replaced)

    def _describe(
        self, offsets: Mapping[Label, np.ndarray], device: torch.device
    ) -> dict[str, Any]:
        """The arguments that give these offsets, and the longest sequence."""
        formula, tensors = self._formula, self._declared.tensors

        @cache  # A kernel may tell self-attention by being passed one tensor twice.
        def vector(numbers: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=True)

        longest = {name: int(np.diff(offsets[t]).max()) for name, t in formula.longest.items()}
        return longest | {
            name: vector(tuple(offsets[label].tolist()), tensors[name].dtype)
            for name, label in formula.offsets.items()
            if name in tensors
        }
