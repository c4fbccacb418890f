"""How each ATen operation passes taints from its inputs to its results.

Operations that work along given axes take those from `table`. The rules here are for what shapes
cannot show: selecting, sorting and indexing, which take rows apart and put them together again.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir.axis_rules import table
from fxpipe.ir.axis_rules.table import OperatorTable
from fxpipe.ir.graph import AtenCall, leaves_of, map_leaves
from fxpipe.opaque.taint.bits import (
    COUNT,
    MIXED,
    NONE,
    PACKED,
    POSITION,
    ROUTED,
    ROWS,
    SOME,
    STATISTIC,
    TOTAL,
    UNKNOWN,
    ShadowMemory,
    Taint,
    bits_of,
    has_several_rows,
    normalize,
    uniform,
    union,
    varies_along,
)

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_INDEX_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "floor_divide", "remainder", "fmod"}


@dataclass
class TaintedCall:
    """One ATen operation that has run. Its step holds real tensors."""

    step: AtenCall
    memory: ShadowMemory

    def __getitem__(self, name: str) -> Any:
        return self.step.arguments.get(name)

    @property
    def inputs(self) -> list[Tensor]:
        return list(self.step.inputs)  # type: ignore[arg-type]

    @property
    def outputs(self) -> list[Tensor]:
        return list(self.step.outputs)  # type: ignore[arg-type]

    def taint(self, item: Any) -> Taint:
        return self.memory[item] if isinstance(item, Tensor) else uniform(0, ())

    def each(self, taint: Taint | int) -> list[Taint]:
        return [np.asarray(taint, np.int32)] * len(self.outputs)


Rule = Callable[[TaintedCall], list[Taint]]
_RULES: OperatorTable[Rule] = OperatorTable()
rule = _RULES.register


def propagate(call: TaintedCall) -> list[Taint]:
    """The taints of a call's results, each of which broadcasts to its tensor's shape."""
    if found := _RULES.find(call.step.op):
        return found(call)
    if table.is_elementwise(call.step):
        return _pointwise(call)
    if (core := table.core_axes(call.step)) is not None:
        return _across(call, core)
    return _derivative(call) if call.step.name.endswith("backward") else _everything(call)


def existence(compare: Callable[[Any], Any]) -> int:
    """`SOME` or `NONE` if a test of a count only asks whether it is zero; else `MIXED`."""
    zero, *others = (bool(compare(count)) for count in (0, 1, 2**62))
    if zero in others:
        return MIXED
    return NONE if zero else SOME


def _everything(call: TaintedCall) -> list[Taint]:
    """Any element of a result may follow from any element of an input."""
    return call.each(normalize(np.asarray(bits_of(*map(call.taint, call.inputs)), np.int32)))


def _derivative(call: TaintedCall) -> list[Taint]:
    """A built-in backward kernel keeps rows apart if its forward kernel has."""
    taints = {tensor.shape: call.taint(tensor) for tensor in call.inputs if tensor in call.memory}
    weights = {tensor.shape for tensor in call.inputs} - taints.keys()
    if bits_of(*taints.values()) & MIXED:
        return call.each(MIXED)
    return [
        taints.get(output.shape, uniform(TOTAL if output.shape in weights else UNKNOWN, ()))
        for output in call.outputs
    ]


def _join(taints: Sequence[Taint]) -> Taint:
    return np.asarray(reduce(operator.or_, taints, uniform(0, ())))


@rule("_to_copy")
def _pointwise(call: TaintedCall) -> list[Taint]:
    name, result = call.step.name, call.outputs[0]
    taints = [call.taint(tensor) for tensor in call.inputs]
    if name in ("to_copy", "clone") and result.dtype != torch.bool:
        rounds = call.inputs[0].is_floating_point() and not result.is_floating_point()
        return [normalize(taints[0], TOTAL | COUNT) if rounds else taints[0]]
    joined = _join(taints)
    found = bits_of(joined)
    if found & POSITION and name not in (*_INDEX_ARITHMETIC, "where", "masked_fill"):
        joined = np.where(joined & POSITION, MIXED, joined)
    if name in ("add", "sub"):
        return [_added(call, joined)]
    if not found & STATISTIC:
        return call.each(normalize(joined))
    is_tally = len(taints) == 1 and found & STATISTIC in (TOTAL | COUNT, SOME, NONE)
    if is_tally and (answer := _existence_test(call, found & STATISTIC)):
        return call.each(answer)
    holders = [bool(bits_of(taint) & TOTAL) for taint in taints]
    scales = name in ("mul", "neg", "where", "masked_fill") or name.endswith("backward")
    divides = name == "div" and holders[0] and not call["rounding_mode"]
    return call.each(normalize(joined, TOTAL if (scales or divides) and sum(holders) == 1 else 0))


def _added(call: TaintedCall, joined: Taint) -> Taint:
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
    """The flag of a pointwise function of a count or of an answer about one, if it has any."""
    name = call.step.name
    if name in ("logical_not", "bitwise_not") and call.outputs[0].dtype == torch.bool:
        return SOME if statistic == NONE else NONE
    if name in ("to_copy", "clone"):
        return NONE if statistic == NONE else SOME
    if name in _COMPARISONS and statistic & COUNT:
        return existence(lambda count: getattr(float(count), f"__{name}__")(call["other"]))
    return 0


def _across(call: TaintedCall, core: dict[str, set[int]]) -> list[Taint]:
    """Each input is reduced along its core axes, and the other axes line up with the results'."""
    reduced = {name: union(call.taint(call[name]), axes) for name, axes in core.items()}
    if table.names_its_axes(call.step):
        taint, axes = normalize(_join([*reduced.values()])), next(iter(core.values()))
        return [_drop_axes(taint, axes, output) for output in call.outputs]
    free = [_drop_axes(reduced[name], axes) for name, axes in core.items()]
    rank = max(taint.ndim for taint in free)
    free = [taint[(None,) * (rank - taint.ndim)] for taint in free]
    return [
        normalize(_join([_leading(taint, output.shape) for taint in free]))
        for output in call.outputs
    ]


def _drop_axes(taint: Taint, axes: set[int], output: Tensor | None = None) -> Taint:
    """Removes the reduced axes, unless `output` has kept them."""
    if not taint.ndim or (output is not None and output.dim() == taint.ndim):
        return taint
    return taint.squeeze(tuple(axes))


def _leading(taint: Taint, shape: Sequence[int]) -> Taint:
    """Lines axes up with the first of `shape`, and reduces those of another size."""
    odd = [a for a, size in enumerate(taint.shape) if a >= len(shape) or size != shape[a]]
    taint = union(taint, odd)
    return taint.reshape((*taint.shape, *[1] * len(shape))[: len(shape)])


@rule("zeros_like ones_like full_like rand_like randn_like randint_like")
def _like(call: TaintedCall) -> list[Taint]:
    return [call.taint(call["self"]) & PACKED]


@rule("new_zeros new_ones new_full zero uniform exponential random cauchy geometric log_normal")
def _overwrites(call: TaintedCall) -> list[Taint]:
    return call.each(0)


@rule("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
def _uninitialised(call: TaintedCall) -> list[Taint]:
    """A kernel that fills a tensor made like another is taken to keep its rows."""
    is_like = call.step.name == "empty_like"
    return call.each(UNKNOWN | (call.taint(call["self"]) & ROWS if is_like else 0))


@rule("copy fill bernoulli normal")
def _replaces(call: TaintedCall) -> list[Taint]:
    """These only write `self`, unless it holds the probabilities."""
    draws_from_self = call.step.name == "bernoulli" and "p" not in call.step.arguments
    sources = call.inputs[1:] if "self" in call.step.arguments and not draws_from_self else None
    taints = [call.taint(tensor) for tensor in (call.inputs if sources is None else sources)]
    return [taints[0] if call.step.name == "copy" else normalize(_join(taints))]


@rule(
    "cat stack repeat flip roll rot90 constant_pad_nd diag_embed select_scatter slice_scatter "
    "diagonal_scatter select_backward slice_backward"
)
def _moves(call: TaintedCall) -> list[Taint]:
    """The operation itself moves the taints."""

    def shadow(leaf: Any) -> Any:
        return torch.from_numpy(call.taint(leaf).copy()) if isinstance(leaf, Tensor) else leaf

    arguments = map_leaves(shadow, call.step.arguments)
    if "value" in arguments:
        arguments["value"] = 0
    return [call.step.op.overloadpacket.default(**arguments).numpy()]


@rule("sum cumsum")
def _sum(call: TaintedCall) -> list[Taint]:
    source, axes = call["self"], table.named_axes(call.step)
    taint = call.taint(source)
    if call.step.name == "cumsum" and varies_along(taint, call["dim"]):
        return call.each(MIXED)
    found = bits_of(taint)
    counts = found & (ROUTED | COUNT) and not source.is_complex() and not (source < 0).any()
    total = TOTAL | COUNT if counts else TOTAL
    return [_drop_axes(normalize(union(taint, axes), total, total), axes, call.outputs[0])]


@rule("mean")
def _mean(call: TaintedCall) -> list[Taint]:
    axes = table.named_axes(call.step)
    return [_drop_axes(normalize(union(call.taint(call["self"]), axes)), axes, call.outputs[0])]


@rule("any all _is_any_true _is_all_true count_nonzero")
def _any(call: TaintedCall) -> list[Taint]:
    taint, axes, name = call.taint(call["self"]), table.named_axes(call.step), call.step.name
    flag = TOTAL | COUNT if name == "count_nonzero" else SOME if "any" in name else NONE
    if bits_of(taint) & POSITION:
        return call.each(MIXED)
    keeps = 0 if flag & COUNT else flag
    return [_drop_axes(normalize(union(taint, axes), keeps, flag), axes, call.outputs[0])]


@rule("histc bincount")
def _histogram(call: TaintedCall) -> list[Taint]:
    is_ranged_by_data = (
        call.step.name == "histc" and call["min"] == call["max"] and call["bins"] > 1
    )
    taints = [call.taint(tensor) for tensor in call.inputs]
    if is_ranged_by_data or len(taints) > 1 or bits_of(*taints) & POSITION:
        return _everything(call)
    return call.each(normalize(union(taints[0]), 0, TOTAL | COUNT).item())


@rule("searchsorted")
def _searchsorted(call: TaintedCall) -> list[Taint]:
    """Where each expert's tokens begin, among tokens that are sorted by expert."""
    sequence, sought = (bits_of(call.taint(call[name])) for name in ("sorted_sequence", "self"))
    if sequence & PACKED and not sought and not sequence & (STATISTIC | POSITION):
        return call.each(TOTAL | COUNT)
    return _across(call, table.core_axes(call.step) or {})


@rule("_unique2 _unique unique_consecutive")
def _unique(call: TaintedCall) -> list[Taint]:
    """The values that occur, such as the experts that have tokens, belong to no row."""
    taint = call.taint(call["self"])
    if bits_of(taint) & (STATISTIC | POSITION) or call["self"].is_floating_point():
        return _everything(call)
    if not has_several_rows(union(taint)).any():
        return _everything(call)
    return [uniform(bits, ()) for bits in (PACKED, MIXED, TOTAL | COUNT)][: len(call.outputs)]


@rule("sort")
def _sort(call: TaintedCall) -> list[Taint]:
    taint, axis = call.taint(call["self"]), call["dim"]
    if not varies_along(taint, axis) or bits_of(taint) & STATISTIC:
        return call.each(normalize(union(taint, table.named_axes(call.step))))
    moved = np.take_along_axis(taint, call.outputs[1].numpy(force=True), axis)
    # Sorting a permutation gives its inverse, which puts the elements back in their places.
    moved = moved & ~PACKED if bits_of(taint) & POSITION else moved | PACKED
    return [moved, moved | POSITION]


@rule("repeat_interleave")
def _repeat_interleave(call: TaintedCall) -> list[Taint]:
    taint = call.taint(call["repeats"])
    if bits_of(taint) & STATISTIC == TOTAL | COUNT:
        return call.each(PACKED)
    if not varies_along(taint, 0):
        return _everything(call)
    return [taint[call.outputs[0].numpy(force=True)] | POSITION | PACKED]


class _Index(NamedTuple):
    values: Any  # an array of integers
    taint: Taint


def _selected(mask: Tensor, taint: Taint) -> list[_Index]:
    """The coordinates of a mask's true elements."""
    places = np.nonzero(np.atleast_1d((mask != 0).numpy(force=True)))
    taint, found = np.atleast_1d(taint), bits_of(taint)
    if found & STATISTIC in (SOME, NONE, TOTAL | COUNT) and not found & ROWS:
        return [_Index(place, uniform(PACKED, place.shape)) for place in places]
    if found & (STATISTIC | POSITION):
        return [_Index(place, uniform(MIXED, place.shape)) for place in places]
    varying = [varies_along(taint, axis) for axis in range(taint.ndim)]
    chosen = taint[places] | PACKED if any(varying) else uniform(found, places[0].shape)
    return [
        _Index(place, chosen | POSITION if varies else chosen)
        for place, varies in zip(places, varying, strict=True)
    ]


@rule("nonzero")
def _nonzero(call: TaintedCall) -> list[Taint]:
    columns = [index.taint for index in _selected(call["self"], call.taint(call["self"]))]
    return [np.stack(columns, -1)[:, : call["self"].dim()]]


class _Indexing:
    """Any of the indexing operations, as NumPy's advanced indexing of one tensor."""

    def __init__(self, call: TaintedCall, tensor: Tensor) -> None:
        self.call, self.taint = call, np.atleast_1d(call.taint(tensor))
        self.indices = self._indices(tensor)
        self.key: Any = tuple(
            slice(None) if index is None else index.values for index in self.indices
        )
        self.axes = [axis for axis, index in enumerate(self.indices) if index is not None]
        self.given = [index for index in self.indices if index is not None]
        self.joined = _join([index.taint for index in self.given])

    def _indices(self, tensor: Tensor) -> list[_Index | None]:
        call = self.call
        if call["mask"] is not None:
            mask = call["mask"].expand(torch.broadcast_shapes(call["mask"].shape, tensor.shape))
            self.taint = np.broadcast_to(self.taint, mask.shape or (1,))
            return [*_selected(mask, call.taint(mask))]
        if call["index"] is None:
            given = call["indices"] if isinstance(call["indices"], list) else [call["indices"]]
            return [index for item in given for index in self._expand(item)]
        axis, (index,) = call["dim"] % self.taint.ndim, self._expand(call["index"])
        assert index is not None
        index = _Index(*map(np.atleast_1d, index))
        if not call.step.name.startswith(("gather", "scatter")):
            return [*[None] * axis, index]
        grid = np.indices(index.values.shape, sparse=True)
        others = [_Index(values, uniform(0, values.shape)) for values in grid]
        return [*others[:axis], index, *others[axis + 1 :]]

    def _expand(self, item: Tensor | None) -> Sequence[_Index | None]:
        if item is None:
            return [None]
        if item.dtype in (torch.bool, torch.uint8):
            return _selected(item, self.call.taint(item))
        return [_Index(item.numpy(force=True), self.call.taint(item))]

    def spread(self, taint: Taint) -> Taint:
        """Takes the indices' common shape to that of the indexed elements."""
        are_adjacent = self.axes[-1] - self.axes[0] < len(self.axes)
        before = self.axes[0] if are_adjacent else 0
        after = self.taint.ndim - len(self.axes) - before
        return taint.reshape((*[1] * before, *taint.shape, *[1] * after))

    def addresses_rows_by_value(self) -> bool:
        """Whether a row's own data says which row to read or write."""
        return any(
            bits_of(index.taint) & (ROWS | POSITION) in range(1, ROWS + 1)
            and varies_along(self.taint, axis)
            for axis, index in zip(self.axes, self.given, strict=True)
        )

    def may_collide(self) -> bool:
        """Whether two rows could name one element, even if in this batch they do not."""
        if bits_of(self.joined) & POSITION:
            return False
        counted = [index.values.shape for index in self.given if not bits_of(index.taint) & ROWS]
        apart = np.broadcast_shapes(*counted, (1,) * self.joined.ndim)
        return any(size == 1 and varies_along(self.joined, a) for a, size in enumerate(apart))


@rule("index _unsafe_index index_select gather masked_select embedding")
def _gather(call: TaintedCall) -> list[Taint]:
    if not call.outputs[0].numel():
        return call.each(0)
    at = _Indexing(call, call.inputs[0])
    if at.addresses_rows_by_value() or call["scale_grad_by_freq"]:
        return _everything(call)
    source, index = bits_of(at.taint), at.spread(at.joined)
    taken = at.taint[at.key] if source else np.int32(0)
    is_blank = not source and call.inputs[0] in call.memory and not call.inputs[0].any()
    if (source & (ROWS | UNKNOWN) or is_blank) and bits_of(index) & POSITION:  # a new order
        taken, index = taken & ~PACKED, index & ~POSITION
    taint = normalize(np.asarray(taken | index), 0 if bits_of(index) & STATISTIC else STATISTIC)
    return [taint if call.outputs[0].dim() else taint.reshape(())]


@rule(
    "index_put _index_put_impl _unsafe_index_put index_add index_copy index_fill index_reduce "
    "scatter scatter_add scatter_reduce masked_scatter"
)
def _scatter(call: TaintedCall) -> list[Taint]:
    target, name = call["self"], call.step.name
    at = _Indexing(call, target)
    given = next(call[key] for key in ("values", "source", "src", "value") if call[key] is not None)
    values, found = call.taint(given), bits_of(at.joined)
    if name == "masked_scatter":
        values = values.reshape(-1)[: at.joined.size]
    elif name.startswith("scatter") and values.ndim:
        values = values[tuple(map(slice, call["index"].shape or (1,)))]
    adds = name.endswith("add") or call["accumulate"] or call["reduce"] in ("add", "sum")
    if found & STATISTIC or at.addresses_rows_by_value() or _deals_out(at, values):
        return call.each(MIXED)
    if at.may_collide():
        total = TOTAL if bits_of(values) & (ROWS | TOTAL) else TOTAL | COUNT
        mixed = (bits_of(values, at.taint) & (MIXED | POSITION)) or not adds
        return call.each(MIXED if mixed else total)
    index, taint = at.spread(at.joined), at.taint.copy()
    if found & POSITION:  # the elements go back to their own places
        values, index = values & ~PACKED, index & ~(POSITION | PACKED)
    if not adds and not call["reduce"]:
        taint[at.key] = 0
    if taint[at.key].size:
        values = values | index
        np.bitwise_or.at(taint, at.key, values.reshape(values.shape[-taint[at.key].ndim :]))
    keeps = TOTAL | COUNT if adds else 0 if call["reduce"] else STATISTIC
    return [normalize(taint, keeps, TOTAL if adds else MIXED).reshape(target.shape)]


def _deals_out(at: _Indexing, values: Taint) -> bool:
    """Whether a plain list of values goes to selected places in turn, as images to their tokens."""
    call, index = at.call, at.spread(at.joined)
    if call.step.name == "masked_scatter":  # even if this batch selects nothing
        source = call.taint(call["source"])
        is_selection = bits_of(source) & PACKED or not source.size
        return not is_selection and bool(has_several_rows(union(call.taint(call["mask"]))).any())
    if not bits_of(index) & PACKED or bits_of(values) & (PACKED | POSITION | UNKNOWN):
        return False
    axes = range(-min(values.ndim, index.ndim), 0)
    return any(values.shape[axis] > 1 and varies_along(index, axis) for axis in axes)


@rule("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(call: TaintedCall) -> list[Taint]:
    others = (call.taint(call[name]) for name in ("weight", "offsets"))
    if bits_of(*others) & ~POSITION or call["scale_grad_by_freq"]:
        return _everything(call)
    items = call.taint(call["indices"]) | call.taint(call["per_sample_weights"])
    bags = np.split(items, call["offsets"].tolist())[1 : 1 + len(call.outputs[0])]
    taint = normalize(np.array([bits_of(bag) for bag in bags], np.int32))
    return [taint[:, None], *call.each(UNKNOWN)[1:]]


@rule("mm addmm bmm baddbmm mv addmv")
def _matmul(call: TaintedCall) -> list[Taint]:
    *bias, left, right = map(call.taint, call.inputs)
    is_vector = right.ndim == 1
    right = right[:, None] if is_vector else right
    factors = [union(left, [left.ndim - 1]), union(right, [right.ndim - 2])]
    terms = union(left, [left.ndim - 2]) | union(right, [right.ndim - 1]).swapaxes(-1, -2)
    # Each term of the sum has to come from one row, or from one total and a constant.
    found = [bits_of(left), bits_of(right)]
    scales = not all(bits & (ROWS | STATISTIC) for bits in found)
    is_linear = scales or not (has_several_rows(terms).any() or (found[0] | found[1]) & STATISTIC)
    product = normalize(_join(factors), TOTAL * scales, TOTAL if is_linear else MIXED)
    product = product[..., 0] if is_vector else product
    return [normalize(_join([product, *bias]), 0 if bias else TOTAL)]


@rule("_grouped_mm")
def _grouped_mm(call: TaintedCall) -> list[Taint]:
    """Each token is multiplied by its group's matrix, if the groups are not cut short."""
    left, right, offsets = (call.taint(call[name]) for name in ("self", "mat2", "offs"))
    if bits_of(offsets) & STATISTIC not in (0, TOTAL | COUNT) or bits_of(left, right) & MIXED:
        return call.each(MIXED)
    if left.ndim == right.ndim == 2:  # the gradient of the matrices
        return call.each(TOTAL)
    if bits_of(right, call.taint(call["bias"])) or not bits_of(offsets) & (COUNT | UNKNOWN):
        return _everything(call)
    return [normalize(union(left, [left.ndim - 1]))]


@rule(table.BATCH_NORMS)
def _batch_norm(call: TaintedCall) -> list[Taint]:
    taint, *others = map(call.taint, call.inputs)
    if call["training"]:
        taint = union(taint, [axis for axis in range(taint.ndim) if axis != 1])
    channels = _join(others).reshape(-1, *[1] * (taint.ndim - 2))
    return [normalize(taint | channels), *call.each(UNKNOWN)[1:]]


@rule(table.LOSSES)
def _loss(call: TaintedCall) -> list[Taint]:
    return _pointwise(call) if call["reduction"] == 0 else _everything(call)


@rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(call: TaintedCall) -> list[Taint]:
    scores, (whole, total_weight) = call.taint(call["self"]), _everything(call)
    if call["reduction"] != 0 or scores.ndim < 2:
        return [whole, total_weight]
    others = call.taint(call["target"]) | bits_of(call.taint(call["weight"]))
    return [normalize(union(scores, [1])[:, 0] | others), total_weight]


def _by_sequence(call: TaintedCall, inputs: dict[str, int], outputs: Sequence[int]) -> list[Taint]:
    """Given the axis of each input and result along which independent sequences lie."""
    taints = []
    for name, item in call.step.arguments.items():
        for taint in map(call.taint, leaves_of(item, Tensor)):
            kept = inputs[name] % taint.ndim if name in inputs else None
            taints.append(union(taint, set(range(taint.ndim)) - {kept}).reshape(-1))  # type: ignore[arg-type]
    taint, results = normalize(_join(taints)), call.each(UNKNOWN)
    for i, (axis, output) in enumerate(zip(outputs, call.outputs, strict=False)):
        if output.numel():
            results[i] = taint.reshape(-1, *[1] * (output.dim() - 1 - axis % output.dim()))
    return results


@rule("mkldnn_rnn_layer")
def _rnn_layer(call: TaintedCall) -> list[Taint]:
    return _by_sequence(call, {"input": 1, "hx_": -2, "cx_": -2}, (1, -2, -2))


@rule("_cudnn_rnn miopen_rnn")
def _rnn(call: TaintedCall) -> list[Taint]:
    if call["batch_sizes"]:  # packed sequences, whose lengths come as Python numbers
        return call.each(UNKNOWN)
    axis = 0 if call["batch_first"] else 1
    return _by_sequence(call, {"input": axis, "hx": 1, "cx": 1}, (axis, 1, 1))


@rule("_ctc_loss")
def _ctc_loss(call: TaintedCall) -> list[Taint]:
    if call["targets"].dim() < 2:
        return _everything(call)
    axes = {"log_probs": 1, "targets": 0, "input_lengths": 0, "target_lengths": 0}
    return _by_sequence(call, axes, (0,))


@rule("_pack_padded_sequence")
def _pack(call: TaintedCall) -> list[Taint]:
    taint = torch.from_numpy(call.taint(call["input"]).copy())
    packed, _ = call.step.op(taint, call["lengths"], call["batch_first"])
    return [packed.numpy() | PACKED, uniform(TOTAL | COUNT, ())]
