"""Taint rules for operations that compute, fill, copy or move elements one by one."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir.graph import map_leaves
from fxpipe.opaque.taint.bits import (
    COUNT,
    MIXED,
    NONE,
    PACKED,
    POSITION,
    ROWS,
    SOME,
    STATISTIC,
    TOTAL,
    UNKNOWN,
    Taint,
    bits_of,
    existence_flag,
    normalize,
)
from fxpipe.opaque.taint.rules.common import TaintedCall, join, rule

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_INDEX_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "floor_divide", "remainder", "fmod"}


@rule("_to_copy")
def pointwise(call: TaintedCall) -> list[Taint]:
    """Joins the inputs' taints. A `TOTAL` survives only linear operations, a `POSITION` only index
    arithmetic, and a test of a `COUNT` against zero gives `SOME` or `NONE`."""
    name, result = call.name, call.outputs[0]
    taints = [call.taint(tensor) for tensor in call.inputs]
    if name in ("to_copy", "clone") and result.dtype != torch.bool:
        rounds = call.inputs[0].is_floating_point() and not result.is_floating_point()
        return [normalize(taints[0], TOTAL | COUNT) if rounds else taints[0]]
    joined = join(taints)
    found = bits_of(joined)
    if found & POSITION and name not in (*_INDEX_ARITHMETIC, "where", "masked_fill"):
        joined = np.where(joined & POSITION, MIXED, joined)
    if name in ("add", "sub"):
        return [_sum_of_two(call, joined)]
    if not found & STATISTIC:
        return call.for_each_output(normalize(joined))
    is_count_or_flag = len(taints) == 1 and found & STATISTIC in (TOTAL | COUNT, SOME, NONE)
    if is_count_or_flag and (answer := _existence_test(call, found & STATISTIC)):
        return call.for_each_output(answer)
    is_total = [bool(bits_of(taint) & TOTAL) for taint in taints]
    scales = name in ("mul", "neg", "where", "masked_fill") or name.endswith("backward")
    divides = name == "div" and is_total[0] and not call["rounding_mode"]
    is_linear = (scales or divides) and sum(is_total) == 1
    return call.for_each_output(normalize(joined, keeps=TOTAL if is_linear else 0))


def _sum_of_two(call: TaintedCall, joined: Taint) -> Taint:
    """A total stays one unless a constant is added, which each micro-batch would add again."""
    terms = call["self"], call["other"]
    found = [bits_of(call.taint(term)) for term in terms]
    pairs = zip(terms, found, strict=True)
    shifts = (not bits & (ROWS | STATISTIC | UNKNOWN) and _is_nonzero(t) for t, bits in pairs)
    if (found[0] | found[1]) & TOTAL and any(shifts):
        return normalize(joined)
    counts = all(bits & COUNT or not bits & (ROWS | TOTAL) for bits in found)
    return normalize(joined, TOTAL | COUNT if counts else TOTAL, TOTAL)


def _is_nonzero(term: Any) -> bool:
    return bool(term.any() if isinstance(term, Tensor) else term)


def _existence_test(call: TaintedCall, statistic: int) -> int:
    """The flag of a pointwise function of a `COUNT`, a `SOME` or a `NONE`; 0 if it has none."""
    name = call.name
    if name in ("logical_not", "bitwise_not") and call.outputs[0].dtype == torch.bool:
        return SOME if statistic == NONE else NONE
    if name in ("to_copy", "clone"):
        return NONE if statistic == NONE else SOME
    if name in _COMPARISONS and statistic & COUNT:
        return existence_flag(lambda count: getattr(float(count), f"__{name}__")(call["other"]))
    return 0


@rule("zeros_like ones_like full_like rand_like randn_like randint_like")
def _like(call: TaintedCall) -> list[Taint]:
    """Only the shape is read, which depends on other rows if the input is a selection."""
    return [call.taint(call["self"]) & PACKED]


@rule("new_zeros new_ones new_full zero uniform exponential random cauchy geometric log_normal")
def _overwrites(call: TaintedCall) -> list[Taint]:
    return call.for_each_output(0)


@rule("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
def _uninitialised(call: TaintedCall) -> list[Taint]:
    """A kernel that fills a tensor made like another is taken to keep its rows."""
    is_like = call.name == "empty_like"
    return call.for_each_output(UNKNOWN | (call.taint(call["self"]) & ROWS if is_like else 0))


@rule("copy fill bernoulli normal")
def _replaces(call: TaintedCall) -> list[Taint]:
    """These only write `self`, unless it holds the probabilities."""
    draws_from_self = call.name == "bernoulli" and "p" not in call.aten.arguments
    skips_self = "self" in call.aten.arguments and not draws_from_self
    taints = [call.taint(tensor) for tensor in (call.inputs[1:] if skips_self else call.inputs)]
    return [taints[0] if call.name == "copy" else normalize(join(taints))]


@rule(
    "cat stack repeat flip roll rot90 constant_pad_nd diag_embed select_scatter slice_scatter "
    "diagonal_scatter select_backward slice_backward"
)
def _move_elements(call: TaintedCall) -> list[Taint]:
    """Runs the operation itself on the taints."""

    def shadow(leaf: Any) -> Any:
        return torch.from_numpy(call.taint(leaf).copy()) if isinstance(leaf, Tensor) else leaf

    arguments = map_leaves(shadow, call.aten.arguments)
    if "value" in arguments:
        arguments["value"] = 0
    return [call.aten.op.overloadpacket.default(**arguments).numpy()]
