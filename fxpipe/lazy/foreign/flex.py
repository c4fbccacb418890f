"""Flex attention, on some rows of the batch or on some documents of a row."""

from __future__ import annotations

import copy
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, cached_property
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpipe._torch import compat, patches
from fxpipe._torch.redirect import unredirected
from fxpipe.ir.graph import TensorMeta
from fxpipe.ir.pytree import flatten
from fxpipe.lazy.foreign.flex_mods import ROWS, TOKENS, LiftedMod, for_piece, lift
from fxpipe.lazy.foreign.target import ForeignTarget, laid_out_as
from fxpipe.lazy.graph import Call, Value
from fxpipe.lazy.regions import Positions, as_array
from fxpipe.lazy.slicing.constants import HostArray
from fxpipe.lazy.slicing.foreign import (
    Cuts,
    IndependentAxesSlicer,
    plain_axes,
    positions_in,
    sequences_with,
)
from fxpipe.lazy.slicing.slicer import Documents, SlicedCall, Slicer
from fxpipe.lazy.slicing.visibility import Visibility
from fxpipe.opaque.declared.libraries import FLEX_MODULE

_CHUNK = 2**26  # elements of a mask that are made at once

_compiling = threading.Lock()  # even uncompiled flex attention traces its mods, with global flags


class FlexCalls:
    """Describes the calls of one recording. Layers that share a mask share the work on it."""

    def __init__(self, value_of: Callable[[Tensor], Value]) -> None:
        self._value_of = value_of
        self._masks: dict[Hashable, _Mask] = {}
        self._targets: dict[Hashable, FlexTarget] = {}

    def describe(self, function: Any, args: Any, kwargs: Any) -> tuple[FlexTarget, list[Value]]:
        """The target and the inputs of a call to `flex_attention`."""
        options = inspect.signature(function).bind(*args, **kwargs).arguments
        query, key, value = (options.pop(name) for name in ("query", "key", "value"))
        score_mod, blocks = options.pop("score_mod", None), options.pop("block_mask", None)
        sizes = {ROWS: query.shape[0]}
        if query.shape[2] == key.shape[2]:
            sizes[TOKENS] = query.shape[2]
        is_compiled = compat.is_called_compiled()  # so the model asks for the fused kernel
        score, mask = score_mod and lift(score_mod, True, sizes), None
        if blocks is not None:
            if (known := (id(blocks), *query.shape[:3])) not in self._masks:
                mod = lift(blocks.mask_mod, False, sizes)
                self._masks[known] = _Mask(blocks, mod, query.shape[:3])
            mask = self._masks[known]
        held = [*(mask.mod.tensors if mask else ()), *(score.tensors if score else ())]
        inputs = [self._value_of(tensor) for tensor in (query, key, value, *held)]
        metas = tuple(each.meta for each in inputs)
        modes = is_compiled, torch.is_grad_enabled()
        known = function, metas, mask, score and score.function, flatten(options)[1], modes
        if known not in self._targets:
            self._targets[known] = FlexTarget(function, metas, mask, score, options, is_compiled)
        return self._targets[known], inputs


class _Mask:
    """A `BlockMask` for the whole batch, and those for its pieces."""

    def __init__(self, blocks: Any, mod: LiftedMod, shape: Sequence[int]) -> None:
        """`shape` has the numbers of rows, heads and queries."""
        self.blocks = blocks
        self.mod = mod
        self._shape = tuple(shape)
        self._pieces: dict[Hashable, Any] = {}

    @cached_property
    def documents(self) -> Documents | None:
        """Only for self-attention, and if the tensors of the mod are constants."""
        (rows, heads, length), device = self._shape, self.blocks.kv_num_blocks.device
        rows, heads = rows if self.mod.reads_row else 1, heads if self.mod.reads_head else 1
        tensors = [tensor.to(device) for tensor in self.mod.tensors]
        allowed = self.blocks.to_dense().bool()
        query_blocks, key_blocks = (
            torch.arange(length, device=device) // size for size in self.blocks.BLOCK_SIZE
        )
        step, tables = max(_CHUNK // (rows * heads * length), 1), []
        for first in range(0, length, step):

            def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor, first: int = first) -> Tensor:
                return self.mod.function(None, None, b, h, q + first, k, b, q + first, k, *tensors)

            count = min(step, length - first)
            seen = _flex().create_mask(mask_mod, rows, heads, count, length, device).byte()
            start, stop = seen.argmax(-1), length - seen.flip(-1).argmax(-1)
            is_blind = 1 - seen.amax(-1).long()
            inside = allowed[..., query_blocks[first : first + count], :][..., key_blocks]
            tables.append(torch.stack([start, stop, (seen > inside).any(-1).long(), is_blind]))
        table = torch.cat(tables, -1).cpu().numpy()
        if table[2].any():  # The blocks were made by hand, and hide more than the mod does.
            return None
        return Visibility(self._shape, HostArray(table)).documents()

    def piece(self, cuts: Cuts, numbers: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        """The mask for the rows, queries and keys that have these `numbers`."""
        mask_mod = for_piece(self.mod.function, False, tensors, numbers)
        if (key := (cuts.get(ROWS), cuts.get(TOKENS), numbers[0].device)) not in self._pieces:
            blocks = self._blocks_of_rows(numbers[0])
            self._pieces[key] = self._of_tokens(blocks, mask_mod, numbers) if key[1] else blocks
        piece = copy.copy(self._pieces[key])
        piece.mask_mod = mask_mod
        return piece

    def _blocks_of_rows(self, rows: Tensor) -> Any:
        blocks = self.blocks.to(rows.device)
        if blocks.kv_num_blocks.dim() < 3 or len(blocks.kv_num_blocks) == 1:
            return blocks
        names = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
        tables = (getattr(blocks, name) for name in names)
        return _flex().BlockMask.from_kv_blocks(
            *(None if table is None else table[rows] for table in tables),
            BLOCK_SIZE=blocks.BLOCK_SIZE,
            seq_lengths=blocks.seq_lengths,
        )

    def _of_tokens(self, blocks: Any, mask_mod: Any, numbers: Sequence[Tensor]) -> Any:
        """Documents do not begin where blocks do, so the blocks are found anew."""
        rows, tokens, _ = numbers
        heads = self._shape[1] if self.mod.reads_head else None
        count = len(rows) if self.mod.reads_row else None
        size, length = blocks.BLOCK_SIZE, len(tokens)
        return _flex().create_block_mask(mask_mod, count, heads, length, length, rows.device, size)


class FlexTarget(ForeignTarget):
    """Its inputs are the query, the key, the value, and the tensors that the two mods hold."""

    def __init__(
        self,
        function: Any,
        inputs: Sequence[TensorMeta],
        mask: _Mask | None,
        score: LiftedMod | None,
        options: Mapping[str, Any],
        is_compiled: bool,
    ) -> None:
        query, _, value = inputs[:3]
        self._request = request = options.get("return_aux")
        has_lse = bool(request.lse if request else options.get("return_lse"))
        grad = torch.is_grad_enabled() and any(meta.requires_grad for meta in inputs)
        order = sorted(range(4), key=lambda axis: -query.stride[axis])
        wide = torch.promote_types(query.dtype, torch.float32)
        outputs = [TensorMeta.dense((*query.shape[:3], value.shape[3]), order, query.dtype, grad)]
        for needs_grad in [grad] * has_lse + [False] * bool(request and request.max_scores):
            outputs.append(TensorMeta.dense(query.shape[:3], range(3), wide, needs_grad))
        super().__init__(function, inputs, outputs)
        self.mask = mask
        self._score = score and score.function
        self._labels = [*(mask.mod.labels if mask else ()), *(score.labels if score else ())]
        self._options = options
        self._is_compiled = is_compiled
        self._slicer = cache(self._make_slicer)

    def run(
        self,
        tensors: Sequence[Any],
        shapes: Sequence[tuple[int, ...] | None],
        changes: Mapping[Any, Any],
    ) -> list[Tensor]:
        """`changes` has the positions of the rows and of the tokens, if they are not all."""
        inputs, device = self.signature.inputs, tensors[0].device
        (rows, _, queries, _), keys = inputs[0].shape, inputs[1].shape[2]
        numbers = [
            _numbers(changes.get(label, range(size)), device)
            for label, size in ((ROWS, rows), (TOKENS, queries), (TOKENS, keys))
        ]
        first = 3 + len(self.mask.mod.tensors if self.mask else ())
        call = _compiled(self.callee) if self._is_compiled else unredirected(self.callee)
        with _compiling, patches.compiler_settings():
            result = call(
                *map(laid_out_as, tensors[:3], inputs),
                score_mod=self._score and for_piece(self._score, True, tensors[first:], numbers),
                block_mask=self.mask and self.mask.piece(dict(changes), numbers, tensors[3:first]),
                **self._options,
            )
        pairs = zip(flatten(result)[0], self.signature.outputs, strict=True)
        return [tensor.to(meta.dtype) for tensor, meta in pairs]

    def result(self, tensors: Sequence[Tensor]) -> Any:
        output, *rest = tensors
        if self._request is None:
            return (output, *rest) if rest else output
        lse = rest[0] if self._request.lse else None
        return output, _flex().AuxOutput(lse, rest[-1] if self._request.max_scores else None)

    def slicer(self, call: Call) -> Slicer:
        query, key = self.signature.inputs[:2]
        if self.mask is None or query.shape[2] != key.shape[2]:
            return self._slicer(False)
        held = call.inputs[3 : 3 + len(self.mask.mod.tensors)]
        return self._slicer(all(value.constant is not None for value in held))

    def _make_slicer(self, may_have_documents: bool) -> Slicer:
        inputs, outputs = self.signature.inputs, self.signature.outputs
        tokens = TOKENS if may_have_documents else None

        def axes(meta: TensorMeta, labels: Sequence[str | None] | None = None) -> Any:
            if labels is None:  # keys may be shared by all rows
                labels = (ROWS if meta.shape[0] == inputs[0].shape[0] else None, None, TOKENS, None)
            labels = [tokens if label == TOKENS else label for label in labels]
            return plain_axes(labels[: len(meta.shape)], meta.shape)

        held = map(axes, inputs[3:], self._labels)
        return _FlexSlicer(self.signature, [*map(axes, inputs[:3]), *held], [*map(axes, outputs)])


class _FlexSlicer(IndependentAxesSlicer):
    """Divides rows anywhere, and tokens only between documents."""

    target: FlexTarget

    def documents(self) -> Documents | None:
        return self.target.mask.documents if self.target.mask and TOKENS in self.sizes else None

    def sliced(self, cuts: Cuts) -> SlicedCall:
        cuts = dict(cuts)
        wanted = cuts.pop(TOKENS, None)
        is_part = wanted is not None and len(wanted) < self.sizes[TOKENS]
        if wanted is not None and is_part and (documents := self.documents()):
            rows = as_array(cuts.get(ROWS, range(self.sizes[ROWS])))
            shared = set.intersection(*(set(documents.offsets[row].tolist()) for row in rows))
            offsets = np.array(sorted(shared))
            tokens = positions_in(offsets, sequences_with(offsets, wanted))
            if len(tokens) < self.sizes[TOKENS]:
                cuts[TOKENS] = tokens
        return self.restricted(cuts, lambda device: cuts)


def _flex() -> Any:
    return sys.modules[FLEX_MODULE]


@cache
def _compiled(function: FunctionType) -> Callable[..., Any]:
    return torch.compile(unredirected(function))


def _numbers(positions: Positions, device: torch.device) -> Tensor:
    """A tensor even for a run, since the compiler would specialise on where a run starts."""
    return torch.from_numpy(as_array(positions).astype(np.int32)).to(device, non_blocking=True)
