"""How a value lies across the tensor ranks, and what each ATen operation makes of that.

An operation without a rule here simply runs whole, on gathered operands.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import sympy
import torch

from fxpipe.ir.graph import AtenCall, CallSummary, InnerTensor
from fxpipe.ir.sizes import Dim, TraceSizes, depends_on_data


@dataclass(frozen=True)
class TensorShard:
    """`axis` reads as [outer, count, inner], and each rank has a run of the `count`.

    Features are split evenly, and their count is the number of ranks. Tokens may not divide, so the
    last ranks fill up with copies of the last token, which get no gradient.
    """

    axis: int
    outer: Dim
    count: Dim


class Unsplit(enum.Enum):
    WHOLE = "every rank has the value, and its gradient"
    COPIED = "every rank has the value, and a term of its gradient"
    PARTIAL = "every rank has a term of the value, and its gradient"


WHOLE, COPIED, PARTIAL = Unsplit.WHOLE, Unsplit.COPIED, Unsplit.PARTIAL
TensorLayout = TensorShard | Unsplit


class Stuck(Exception):
    """A rank's part of the result needs more than its parts of the operands."""


@dataclass(frozen=True)
class Algebra:
    """Exact arithmetic on a trace's sizes."""

    sizes: TraceSizes
    ranks: int

    def quotient(self, a: Dim, b: Dim) -> Dim | None:
        """`a / b`, if that is a whole number at every size."""
        if isinstance(a, int) and isinstance(b, int):
            return a // b if b and a % b == 0 else None
        ratio = self.sizes.resolve(sympy.S(a)) / self.sizes.resolve(sympy.S(b))
        ratio = ratio if ratio.is_integer else sympy.cancel(ratio)
        return int(ratio) if ratio.is_Integer else ratio if ratio.is_integer else None

    def equal(self, a: Dim, b: Dim) -> bool:
        return a == b or self.quotient(a, b) == 1


@dataclass(frozen=True)
class Site:
    """One step, of which some input is split or partial."""

    step: AtenCall
    found: Mapping[int, TensorLayout]
    algebra: Algebra
    trusted: bool  # whole inputs are known to fit

    def at(self, slot: InnerTensor) -> TensorLayout:
        return self.found.get(slot.id, WHOLE)

    def first(self) -> tuple[InnerTensor, TensorShard]:
        """The first input, which has to be split."""
        slot = self.step.inputs[0]
        if not isinstance(split := self.at(slot), TensorShard):
            raise Stuck
        return slot, split

    def broadcasts(self, slot: InnerTensor, result: TensorLayout) -> bool:
        """Whether an input lines up with a result that lies like this."""
        shape, own = self.step.outputs[0].shape, self.at(slot)
        if not isinstance(result, TensorShard):
            return own is result
        axis = result.axis + len(slot.shape) - len(shape)
        if own is WHOLE:
            return self.trusted or axis < 0 or slot.shape[axis] == 1
        return own == replace(result, axis=axis)


Rule = Callable[[Site], TensorLayout]
_RULES: dict[str, Rule] = {}


def follow(
    op: CallSummary, operands: Sequence[TensorLayout], algebra: Algebra, trusted: bool = False
) -> dict[int, TensorLayout]:
    """Where each tensor inside a call lies, by its slot, unless it is whole. Raises `Stuck`.

    `trusted`: the call is known to work on parts, and its inside matters only for its costs.
    """
    found = {i: p for i, p in zip(op.operand_ids, operands, strict=True) if p is not WHOLE}
    for step in op.steps or ():
        if any(slot.id in found for slot in step.inputs):
            try:
                result = _rule_for(step)(Site(step, found, algebra, trusted))
            except Stuck:
                if trusted:
                    continue
                raise
            # Beside its results, a kernel may return seeds and the like.
            rank = result.axis + 1 if isinstance(result, TensorShard) else 0
            found.update((slot.id, result) for slot in step.outputs if len(slot.shape) >= rank)
        elif torch.Tag.nondeterministic_seeded in step.op.tags and not trusted:
            raise Stuck  # every rank would need the same noise here, and its own elsewhere
    return found


def _rule_for(step: AtenCall) -> Rule:
    if torch.Tag.pointwise in step.op.tags:
        return _elementwise
    if step.name not in _RULES:
        raise Stuck
    return _RULES[step.name]


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


@rule(
    "alias clone detach to_copy copy fill zero masked_fill where rsub expand native_dropout "
    "bernoulli rand_like randn_like zeros_like ones_like full_like empty_like gelu hardswish "
    "hardsigmoid hardtanh leaky_relu softplus elu mish"
)
def _elementwise(site: Site) -> TensorLayout:
    step = site.step
    slot = next(slot for slot in step.inputs if site.at(slot) is not WHOLE)
    result = site.at(slot)
    if isinstance(result, TensorShard):
        result = replace(result, axis=result.axis + len(step.outputs[0].shape) - len(slot.shape))
    elif step.name not in ("clone", "to_copy", "expand") and not (
        step.name == "add" and len(step.inputs) == 2
    ):
        raise Stuck
    if not all(site.broadcasts(slot, result) for slot in step.inputs):
        raise Stuck
    return result


@rule("t transpose permute")
def _transpose(site: Site) -> TensorLayout:
    _, split = site.first()
    return replace(split, axis=site.step.axis_order.index(split.axis))


@rule("view unsafe_view reshape_alias squeeze unsqueeze view_as_real view_as_complex")
def _view(site: Site) -> TensorLayout:
    """The count of elements that lie before the split in row-major order cannot change."""
    if "dtype" in site.step.arguments:
        raise Stuck
    if site.at(site.step.inputs[0]) is PARTIAL:
        return PARTIAL
    (slot, split), shape = site.first(), site.step.outputs[0].shape
    before, quotient = math.prod(slot.shape[: split.axis]) * split.outer, site.algebra.quotient
    for axis, size in enumerate(shape):
        outer = quotient(before, math.prod(shape[:axis]))
        known = outer is not None and not depends_on_data([outer])
        if known and quotient(size, outer * split.count) is not None:
            return TensorShard(axis, outer, split.count)
    raise Stuck


@rule(
    "softmax log_softmax safe_softmax cumsum slice select unbind split split_with_sizes "
    "unsafe_split flip roll glu cat stack sum mean amax amin max min var std var_mean logsumexp "
    "linalg_vector_norm"
)
def _along_other_axes(site: Site) -> TensorLayout:
    step, (slot, split) = site.step, site.first()
    given, rank, new_rank = step.arguments, len(slot.shape), len(step.outputs[0].shape)
    if any(site.at(other) != split for other in step.inputs):
        raise Stuck
    named = {a % max(rank, new_rank) for a in step.named_axes}
    if step.name == "stack":
        return replace(split, axis=split.axis + (min(named) <= split.axis))
    everything = step.name == "slice" and (given["start"] or 0, given["step"]) == (0, 1)
    if everything and given["end"] in (None, 2**63 - 1):
        return split
    if not named or split.axis in named:
        raise Stuck
    return replace(split, axis=split.axis - sum(a < split.axis for a in named if new_rank < rank))


@rule("native_layer_norm fused_rms_norm")
def _normalisation(site: Site) -> TensorLayout:
    slot, split = site.first()
    inside = split.axis >= len(slot.shape) - len(site.step.arguments["normalized_shape"])
    if inside or any(site.at(other) is not WHOLE for other in site.step.inputs[1:]):
        raise Stuck
    return split


@rule("mm addmm bmm baddbmm")
def _product(site: Site) -> TensorLayout:
    *added, left, right = site.step.inputs
    mine, theirs, last = site.at(left), site.at(right), len(right.shape) - 1
    if not isinstance(
        theirs, TensorShard
    ):  # Many tokens on a whole matrix would reduce its gradient.
        raise Stuck
    if theirs.axis == last:
        result, needed = theirs, WHOLE  # type: tuple[TensorLayout, Placement]
    elif theirs.axis < last - 1:
        result, needed = theirs, theirs
    elif theirs.count == site.algebra.ranks:  # a sum over the split axis, which has no filling
        result, needed = PARTIAL, replace(theirs, axis=last)
    else:
        raise Stuck
    if mine != needed or not all(site.broadcasts(slot, result) for slot in added):
        raise Stuck
    return result


@rule("embedding")
def _embedding(site: Site) -> TensorLayout:
    (_, split), given = site.first(), site.step.arguments
    if split.axis != 1 or site.at(given["indices"]) is not WHOLE or given["sparse"]:
        raise Stuck
    return replace(split, axis=len(given["indices"].shape))


@rule(
    "scaled_dot_product_flash_attention scaled_dot_product_flash_attention_for_cpu "
    "scaled_dot_product_efficient_attention scaled_dot_product_cudnn_attention"
)
def _attention(site: Site) -> TensorLayout:
    if not site.trusted:
        raise Stuck
    return site.first()[1]
