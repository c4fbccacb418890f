"""Taint rules for sums, counts and other reductions, which may make a statistic of the batch."""

from __future__ import annotations

from fxpipe.ir.axis_rules import table
from fxpipe.ir.axis_rules.axis_map import named_axes
from fxpipe.opaque.taint.bits import (
    COUNT,
    MIXED,
    NONE,
    PACKED,
    POSITION,
    ROUTED,
    SOME,
    STATISTIC,
    TOTAL,
    Taint,
    bits_of,
    has_several_rows,
    normalize,
    uniform,
    union,
    varies_along,
)
from fxpipe.opaque.taint.rules.common import (
    TaintedCall,
    across_axes,
    drop_axes,
    from_all_inputs,
    rule,
)


@rule("sum cumsum")
def _sum(call: TaintedCall) -> list[Taint]:
    """A sum over rows is a `TOTAL`, and also a `COUNT` if it adds up discrete choices."""
    source, axes = call["self"], named_axes(call.aten)
    taint = call.taint(source)
    if call.name == "cumsum" and varies_along(taint, call["dim"]):
        return call.for_each_output(MIXED)
    found = bits_of(taint)
    counts = found & (ROUTED | COUNT) and not source.is_complex() and not (source < 0).any()
    total = TOTAL | COUNT if counts else TOTAL
    return [drop_axes(normalize(union(taint, axes), total, total), axes, call.outputs[0])]


@rule("mean")
def _mean(call: TaintedCall) -> list[Taint]:
    axes = named_axes(call.aten)
    return [drop_axes(normalize(union(call.taint(call["self"]), axes)), axes, call.outputs[0])]


@rule("any all _is_any_true _is_all_true count_nonzero")
def _any(call: TaintedCall) -> list[Taint]:
    """Over rows, `any` gives `SOME`, `all` gives `NONE`, and `count_nonzero` a `COUNT`."""
    taint, axes, name = call.taint(call["self"]), named_axes(call.aten), call.name
    flag = TOTAL | COUNT if name == "count_nonzero" else SOME if "any" in name else NONE
    if bits_of(taint) & POSITION:
        return call.for_each_output(MIXED)
    keeps = 0 if flag & COUNT else flag
    return [drop_axes(normalize(union(taint, axes), keeps, flag), axes, call.outputs[0])]


@rule("histc bincount")
def _histogram(call: TaintedCall) -> list[Taint]:
    """Fixed bins hold a `COUNT`, as of each expert's tokens."""
    is_ranged_by_data = call.name == "histc" and call["min"] == call["max"] and call["bins"] > 1
    taints = [call.taint(tensor) for tensor in call.inputs]
    if is_ranged_by_data or len(taints) > 1 or bits_of(*taints) & POSITION:
        return from_all_inputs(call)
    return call.for_each_output(normalize(union(taints[0]), 0, TOTAL | COUNT).item())


@rule("searchsorted")
def _searchsorted(call: TaintedCall) -> list[Taint]:
    """Finding where each expert's tokens begin, among tokens sorted by expert, gives a `COUNT`."""
    sequence, sought = (bits_of(call.taint(call[name])) for name in ("sorted_sequence", "self"))
    if sequence & PACKED and not sought and not sequence & (STATISTIC | POSITION):
        return call.for_each_output(TOTAL | COUNT)
    return across_axes(call, table.core_axes(call.aten) or {})


@rule("_unique2 _unique unique_consecutive")
def _unique(call: TaintedCall) -> list[Taint]:
    """The values that occur, such as the experts that have tokens, belong to no row."""
    taint = call.taint(call["self"])
    if bits_of(taint) & (STATISTIC | POSITION) or call["self"].is_floating_point():
        return from_all_inputs(call)
    if not has_several_rows(union(taint)).any():
        return from_all_inputs(call)
    return [uniform(bits, ()) for bits in (PACKED, MIXED, TOTAL | COUNT)][: len(call.outputs)]
