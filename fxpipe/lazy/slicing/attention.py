"""Slices attention, so that some queries read only the keys that they see.

That is one call, `scaled_dot_product_attention`, or else it is spelt out: then the softmax and the
product with the values leave out the hidden keys, and the calls before them follow.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir.axis_rules.axis_map import AxisMap, right_aligned
from fxpipe.lazy.graph import Signature
from fxpipe.lazy.regions import Positions, Region, as_array, contains, size_of
from fxpipe.lazy.slicing.labelled import Chosen, LabelledSlicer, in_signature_order, include
from fxpipe.lazy.slicing.pieces import Run, aten_of, changing, replaced, with_arguments
from fxpipe.lazy.slicing.slicer import Documents, Regions, SlicedCall
from fxpipe.lazy.slicing.visibility import Visibility

KEYS = "k"  # the label of the keys, which is that of the contracted axis in a matrix product
_QUERIES = "queries"


class VisibleKeysSlicer(LabelledSlicer):
    """For a call that works across the axis labelled `KEYS`, and to which hidden keys add nothing.

    Its output has the axes of the queries, and at most one more.
    """

    def __init__(self, signature: Signature, axis_map: AxisMap, visible: Visibility | None) -> None:
        super().__init__(signature, axis_map)
        rank = max(len(signature.outputs[0].shape) - 1, len(visible.shape) if visible else 0)
        self.visible = visible and visible.broadcast_to(signature.outputs[0].shape[:rank])

    def choose(self, wanted: Regions) -> Chosen:
        chosen = super().choose(wanted)
        if self.visible and KEYS in self.lengths:
            include(chosen, KEYS, self.visible.keys(self.queries(chosen)))
        return chosen

    def queries(self, chosen: Chosen) -> Region:
        assert self.visible is not None
        axes = zip(self.axis_map.outputs[0], self.visible.shape, strict=False)
        return tuple(chosen.get(label, range(length)) for label, length in axes)

    def image(self, owned: Regions) -> Regions | None:
        """The keys may be divided too, if the queries see only those that go with them."""
        keyed = {
            index: region
            for index, (region, labels) in enumerate(zip(owned, self.axis_map.inputs, strict=True))
            if region is not None and size_of(region) and KEYS in labels
        }
        widened = list(owned)
        for index, region in keyed.items():
            axis = self.axis_map.inputs[index].index(KEYS)
            widened[index] = replaced(region, axis, range(self.signature.inputs[index].shape[axis]))
        outputs = super().image(tuple(widened))
        if outputs is None or tuple(widened) == owned or not size_of(outputs[0]):
            return outputs
        keys = self.choose(outputs).get(KEYS, range(self.lengths.get(KEYS, 0)))
        has_keys = (
            contains((region[self.axis_map.inputs[index].index(KEYS)],), (keys,))
            for index, region in keyed.items()
        )
        return outputs if all(has_keys) else None

    def documents(self) -> Documents | None:
        if self.visible is None:
            return None
        keys = self.lengths.get(KEYS, 0) - len(self.visible.shared)
        return self.visible.documents() if keys == self.visible.shape[-1] else None


class RowSlicer(VisibleKeysSlicer):
    """For the softmax of each query's scores, or for a reduction such as their maximum."""

    def __init__(self, signature: Signature, visible: Visibility) -> None:
        shape = signature.inputs[0].shape
        scores = (*range(len(shape) - 1), KEYS)
        output = signature.outputs[0].shape
        result = scores if output == shape else (*scores[:-1], None)[: len(output)]
        super().__init__(signature, AxisMap((scores,), (result,) * len(signature.outputs)), visible)

    def slice_nonempty(self, wanted: Regions) -> SlicedCall:
        if any(region is not None for region in wanted[1:]):  # the positions of the maxima
            return self.restricted(LabelledSlicer.choose(self, wanted))
        inputs, outputs, run = super().slice_nonempty(wanted)
        unused = [None] * (len(outputs) - 1)
        if not unused:
            return SlicedCall(inputs, outputs, run)
        return SlicedCall(inputs, (outputs[0], *unused), lambda *given: [run(*given)[0], *unused])

    def documents(self) -> Documents | None:
        return None  # the product with the values tells them


class AttentionSlicer(VisibleKeysSlicer):
    """For `scaled_dot_product_attention`. `has_only_mask` says that its mask has no learnt bias."""

    def __init__(
        self, signature: Signature, visible: Visibility | None, has_only_mask: bool
    ) -> None:
        call = aten_of(signature)
        own = {"query": (_QUERIES, None), "key": (KEYS, None), "value": (KEYS, None)}
        labels = {}
        for name in ("query", "key", "value", "attn_mask"):
            if tensor := call.arguments[name]:
                rank = len(tensor.shape)
                axes = (*right_aligned(rank - 2), *own.get(name, (_QUERIES, KEYS)))
                labels[tensor.id] = axes[len(axes) - rank :]
        output = (*right_aligned(len(call.outputs[0].shape) - 2), _QUERIES, None)
        # Grouped heads have several lengths under one label, so they stay whole.
        axis_map = AxisMap(tuple(labels[tensor.id] for tensor in call.inputs), (output,))
        axis_map = in_signature_order(axis_map.with_broadcasting(call), call)
        self._is_causal = call.arguments["is_causal"]
        visible = None if self._is_causal else visible
        super().__init__(signature, axis_map, visible)
        self._mask = call.arguments["attn_mask"]
        self._has_only_mask = has_only_mask

    def slice_nonempty(self, wanted: Regions) -> SlicedCall:
        chosen = self.choose(wanted)
        if self.visible and self._has_only_mask and KEYS in chosen:
            # Without a mask, torch can use its flash kernel.
            if self._sees_all_of(chosen[KEYS], chosen):
                return self._unmasked(chosen, is_causal=False)
            square = {**chosen, _QUERIES: chosen[KEYS]}
            if self._is_causal_piece(square) and contains((chosen[KEYS],), (chosen[_QUERIES],)):
                return self._unmasked(square, is_causal=True)
        return self.restricted(chosen)

    def choose(self, wanted: Regions) -> Chosen:
        chosen = super().choose(wanted)
        if self._is_causal and _QUERIES in chosen:
            count = int(as_array(chosen[_QUERIES])[-1]) + 1
            chosen[_QUERIES] = range(count)
            if KEYS in self.lengths:
                chosen[KEYS] = range(min(count, self.lengths[KEYS]))
        return chosen

    def run_for(self, inputs: Sequence[Region], outputs: Sequence[Region]) -> Run:
        mask, signature = self._mask, self.signature
        if not mask or mask.dtype == torch.bool or inputs[mask.id][-1:] == _last(mask.shape):
            return signature.run
        return changing(signature.run, mask.id, Tensor.clone)  # GPU kernels need it aligned

    def _sees_all_of(self, keys: Positions, chosen: Chosen) -> bool:
        assert self.visible is not None
        start, stop, is_plain, _ = self.visible.spans(self.queries(chosen))
        return bool(is_plain.all() and (stop - start == len(keys)).all())

    def _is_causal_piece(self, square: Chosen) -> bool:
        assert self.visible is not None
        keys = square[KEYS]
        if not isinstance(keys, range) or keys.stop > self.lengths[_QUERIES]:
            return False
        start, stop, is_plain, _ = self.visible.spans(self.queries(square))
        return bool(
            np.all(is_plain) and np.all(start == keys.start) and np.all(stop == as_array(keys) + 1)
        )

    def _unmasked(self, chosen: Chosen, is_causal: bool) -> SlicedCall:
        inputs, outputs, _ = self.restricted(chosen)
        needed = tuple(None if i == self._mask.id else region for i, region in enumerate(inputs))
        run = with_arguments(self.signature, attn_mask=None, is_causal=is_causal).run
        return SlicedCall(needed, outputs, run)


def _last(shape: Sequence[int]) -> Region:
    return tuple(map(range, shape[-1:]))
