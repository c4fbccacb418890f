"""Proposes *slicing criteria*: one value of the graph, and each micro-batch's part of it.

A criterion is only a guess at where the rows or the documents lie. Slicing then shows whether the
micro-batches stay apart.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fxpipe.lazy.division.parts import Parts, along
from fxpipe.lazy.division.subgraph import Subgraph
from fxpipe.lazy.graph import Call, Value
from fxpipe.lazy.regions import Region, whole
from fxpipe.lazy.slicing.slicer import Documents, Slicer

_ROW_GUESSES = 5  # for each batch size
_DOCUMENT_GUESSES = 3
# A transformer block costs 24 w^2 for a token, and 2 w more for each token of its document.
_WIDTHS_PER_DOUBLING = 12


class Criterion(NamedTuple):
    """A value to divide, its parts, and the most parts that it could have."""

    value: Value
    parts: Parts
    most: int


def criteria(
    graph: Subgraph, count: int, rows: Sequence[int], slicer: Callable[[Call], Slicer]
) -> Iterator[Criterion]:
    """The likeliest first. Rows are only cut into documents if there are too few of them."""
    sizes = list(dict.fromkeys(rows))
    by_rows = (
        criterion
        for size in sizes
        if size > 1
        for criterion in itertools.islice(_by_rows(graph, count, size), _ROW_GUESSES)
    )
    by_attention, by_joins = (
        itertools.islice(_by_documents(graph, count, slicer, is_attention), _DOCUMENT_GUESSES)
        for is_attention in (True, False)
    )
    if sizes and sizes[0] >= count:
        return itertools.chain(by_rows, by_attention, by_joins)
    return itertools.chain(by_attention, by_rows, by_joins)


def row_parts(shape: Sequence[int], axis: int, rows: int, count: int) -> Parts:
    """Runs of rows along an axis. The first ones take a row more if the batch does not divide."""
    count = min(count, rows)
    size, spare = divmod(rows, count)
    ends = [0, *itertools.accumulate([size + 1] * spare + [size] * (count - spare))]
    step, everything = shape[axis] // rows, whole(shape)
    return tuple(
        (
            microbatch,
            (*everything[:axis], range(start * step, stop * step), *everything[axis + 1 :]),
        )
        for microbatch, (start, stop) in enumerate(itertools.pairwise(ends))
    )


def row_axes(shape: Sequence[int], rows: int) -> list[int]:
    """The axes that may hold the rows: one of that length, or a first one that is a multiple."""
    axes = [axis for axis, size in enumerate(shape[:-1] or shape) if size == rows]
    return axes or ([0] if shape and shape[0] and shape[0] % rows == 0 else [])


def _by_rows(graph: Subgraph, count: int, rows: int) -> Iterator[Criterion]:
    """The last layer is best, but it may see only chosen tokens, so earlier ones follow."""
    seen = set()
    for layer in reversed(graph.layers):
        value = next(filter(None, graph.outputs[layer]))
        shape = value.meta.shape
        for axis in row_axes(shape, rows):
            if (key := (shape[:-1], axis)) not in seen:
                seen.add(key)
                yield Criterion(value, row_parts(shape, axis, rows, count), rows)


def _by_documents(
    graph: Subgraph, count: int, slicer: Callable[[Call], Slicer], is_attention: bool
) -> Iterator[Criterion]:
    seen = set()
    for call in reversed(graph.calls):
        value, rule = next(iter(graph.outputs[call])), slicer(call)
        if value is None or rule in seen or call not in graph.before_layers:
            continue
        seen.add(rule)
        documents = rule.documents()
        if documents is None or documents.is_attention != is_attention:
            continue
        most = sum(len(offsets) - 1 for offsets in documents.offsets)
        if most > len(documents.offsets) and count >= len(documents.offsets):
            regions = _document_regions(value.meta.shape, documents, min(count, most))
            yield Criterion(value, tuple(enumerate(regions)), most)


def _document_regions(shape: Sequence[int], documents: Documents, count: int) -> Iterator[Region]:
    """Regions of about equal work. Each has documents of one row, as a region must."""
    tokens = shape[documents.token_axis] * len(documents.offsets)
    width = max(math.prod(shape) / tokens, 1)
    lengths = [np.diff(offsets) for offsets in documents.offsets]
    work = [each * (1 + each / (_WIDTHS_PER_DOUBLING * width)) for each in lengths]
    for row, groups in enumerate(_shares(work, count)):
        region, offsets = whole(shape), documents.offsets[row]
        if documents.row_axis is not None:
            region = along(region, documents.row_axis, [row])
        for group in _balanced_groups(work[row], groups):
            runs = [np.arange(offsets[index], offsets[index + 1]) for index in group]
            yield along(region, documents.token_axis, np.concatenate(runs))


def _shares(work: Sequence[np.ndarray], count: int) -> list[int]:
    """How many of `count` micro-batches each row gets: at least one, and at most its documents."""
    shares = [1] * len(work)
    for _ in range(count - len(work)):
        rows = (row for row, documents in enumerate(work) if shares[row] < len(documents))
        shares[max(rows, key=lambda row: work[row].sum() / shares[row])] += 1
    return shares


def _balanced_groups(work: np.ndarray, count: int) -> list[list[int]]:
    """Longest processing time first: each item joins the group that has the least work so far."""
    groups: list[tuple[float, int, list[int]]] = [(0.0, index, []) for index in range(count)]
    for item in np.argsort(-work, kind="stable").tolist():
        load, index, items = groups[0]
        heapq.heapreplace(groups, (load + work[item], index, [*items, item]))
    return sorted(sorted(items) for _, _, items in groups if items)
