"""The calls that only move elements: `moves.py`, `lookups.py` and `indexing.py`."""

import random
from functools import partial

import pytest
import torch

from fxpipe.lazy.regions import positions_of, take, whole
from fxpipe.lazy.slicing.table import slicer_for
from tests.lazy.slicing.checks import (
    activation,
    aten,
    call_of,
    check,
    check_slice,
    fresh_inputs,
    random_region,
    record,
    unknown,
)


def reads(device):
    """Calls that need exactly the elements which they return."""
    x, ints = partial(activation, device=device), partial(torch.randint, device=device)
    return {
        "slice": lambda: record(aten.slice.Tensor, x(4, 7), 1, -6, 2**62, 2),
        "select": lambda: record(aten.select.int, x(4, 5, 3), 1, -1),
        "unbind": lambda: record(aten.unbind.int, x(4, 3), 1),
        "split": lambda: record(aten.split_with_sizes.default, x(7, 3), [2, 0, 5]),
        "cat": lambda: record(aten.cat.default, [x(2, 3), x(0), x(0, 3), x(4, 3)]),
        "stack": lambda: record(aten.stack.default, [x(4, 3), x(4, 3), x(4, 3)], -2),
        "flip": lambda: record(aten.flip.default, x(4, 5, 3), [0, 1]),
        "roll": lambda: record(aten.roll.default, x(4, 5, 3), [2, -1], [1, 0]),
        "repeat": lambda: record(aten.repeat.default, x(3, 1, 2), [2, 2, 3, 1]),
        "pad": lambda: record(aten.constant_pad_nd.default, x(4, 5, 3), [0, 0, 2, -1, 1, 3], 7.0),
        "unfold": lambda: record(aten.unfold.default, x(4, 9, 2), 1, 3, 2),
        "index_select": lambda: record(aten.index_select.default, x(4, 5, 3), 1, ints(5, (7,))),
        "embedding": lambda: record(aten.embedding.default, x(9, 3), ints(9, (4, 2))),
        "gather": lambda: record(aten.gather.default, x(4, 5, 3), 1, ints(5, (4, 2, 3))),
        "gather tokens": lambda: record(
            aten.gather.default, x(4, 3, 5), 2, ints(5, (4, 1, 2)).expand(4, 3, 2)
        ),
        "short gather": lambda: record(aten.gather.default, x(4, 5), 1, ints(5, (3, 2))),
        "index": lambda: record(aten.index.Tensor, x(4, 5, 3), [None, ints(-5, 5, (2, 3))]),
        "last tokens": lambda: record(
            aten.index.Tensor, x(4, 5, 3), [torch.arange(4, device=device), ints(5, (4,))]
        ),
        "indices apart": lambda: record(
            aten.index.Tensor, x(2, 4, 3, 5), [None, ints(4, (3, 1)), None, ints(5, (2,))]
        ),
        "scalar index": lambda: record(aten.index.Tensor, x(4, 3), [ints(4, ())]),
    }


def others(device):
    x, ints = partial(activation, device=device), partial(torch.randint, device=device)
    mask = (torch.arange(20, device=device) % 3 == 0).view(4, 5, 1)  # of 7 tokens
    rows, distinct = torch.arange(4, device=device), torch.randperm(5, device=device)[:3]
    put, tokens = aten.index_put.default, list(mask[..., 0].nonzero().T)
    return {
        "masked_scatter": lambda: record(aten.masked_scatter.default, x(4, 5, 6), mask, x(7, 6)),
        "masked_scatter of images": lambda: record(
            aten.masked_scatter.default, x(4, 5, 6), mask.repeat(1, 1, 6), x(4, 2, 6)
        ),
        "masked_scatter of other widths": lambda: record(
            aten.masked_scatter.default, x(4, 5, 6), mask, x(12, 4)
        ),
        "masked_scatter of a rest": lambda: record(
            aten.masked_scatter.default, x(4, 5, 6), mask, x(43)
        ),
        "index_put": lambda: record(put, x(4, 5, 3), tokens, x(7, 3)),
        "index_put of one token": lambda: record(put, x(4, 5, 3), tokens, x(3)),
        "index_put of one feature": lambda: record(put, x(4, 5, 3), tokens, x(7, 1)),
        "accumulate": lambda: record(put, x(4, 5, 3), [None, ints(5, (8,))], x(4, 8, 3), True),
        "complex": lambda: record(
            put, x(4, 3, dtype=torch.complex128), [rows[1:3]], x(2, 3, dtype=torch.complex128)
        ),
        "index_copy": lambda: record(aten.index_copy.default, x(4, 5), 1, distinct, x(4, 3)),
        "index_add": lambda: record(
            aten.index_add.default, x(4, 3), 0, ints(4, (6,)), x(6, 3), alpha=2
        ),
        "index_fill": lambda: record(aten.index_fill.int_Scalar, x(4, 5), 1, distinct, 3.0),
        "scatter": lambda: record(aten.scatter.src, x(4, 5), 1, distinct.expand(4, 3), x(4, 3)),
        "scatter a number": lambda: record(aten.scatter.value, x(4, 5), 1, ints(5, (4, 2)), 3.0),
        "scatter_add": lambda: record(
            aten.scatter_add.default, x(4, 5), 0, ints(4, (6, 5)), x(6, 5)
        ),
        "slice_scatter": lambda: record(aten.slice_scatter.default, x(4, 7), x(4, 3), 1, 1, 6, 2),
        "select_scatter": lambda: record(aten.select_scatter.default, x(4, 5), x(5), 0, -2),
        "promoting cat": lambda: record(aten.cat.default, [x(2, 3), x(2, 3, dtype=torch.float32)]),
        "unknown index": lambda: record(
            aten.index.Tensor, x(4, 5, 3), [None, unknown(ints(5, (2, 3)))]
        ),
        "best of each row": lambda: record(
            aten.index.Tensor, x(4, 5, 3), [rows[:, None], unknown(ints(5, (4, 2)))]
        ),
        "write to each row": lambda: record(
            put, x(4, 5, 3), [rows, unknown(ints(5, (4,)))], x(4, 3)
        ),
        "unknown mask": lambda: record(put, x(4, 5, 3), [unknown(mask[..., 0])], x()),
    }


@pytest.mark.parametrize("name", [*reads("cpu"), *others("cpu")])
def test_a_part_of_a_call_is_that_part_of_the_whole_call(name, device):
    check((reads(device) | others(device))[name](), rounds=8)


@pytest.mark.parametrize("name", reads("cpu"))
def test_only_the_elements_that_are_returned_are_needed(name):
    call, rng = call_of(reads("cpu")[name]()), random.Random(0)
    for _ in range(5):
        tensors = fresh_inputs(call)
        first, *rest = call.signature.run(tensors, None)
        region = random_region(first.shape, rng)
        take(first, whole(first.shape), region).sum().backward()
        needed = slicer_for(call).slice((region, *[None] * len(rest))).inputs
        for tensor, found in zip(tensors, needed, strict=True):
            is_read = tensor.grad is not None and tensor.grad.any()
            used = tuple(map(positions_of, tensor.grad.nonzero().T.numpy())) if is_read else None
            assert found == used


def test_images_follow_their_rows():
    counts = torch.tensor([2, 0, 1, 0])
    mask = (torch.arange(5) < 2 * counts[:, None])[..., None].expand(4, 5, 6)
    call = record(aten.masked_scatter.default, activation(4, 5, 6), mask, activation(3, 2, 6)).call
    for row, images in enumerate([range(2), None, range(2, 3), None]):
        wanted = range(row, row + 1), range(5), range(6)
        features = images and (images, range(2), range(6))
        assert check_slice(call, (wanted,)).inputs == (wanted, None, features)


def test_an_unknown_index_of_each_row_needs_only_that_row():
    call = others("cpu")["best of each row"]().call
    sliced = check_slice(call, ((range(1, 3), range(2), range(3)),))
    assert sliced.inputs[0] == (range(1, 3), range(5), range(3))


def test_padding_belongs_to_its_row():
    rows, tokens = torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 1, 2])
    padded = record(
        aten.index_put.default, torch.zeros(2, 3, 4).double(), [rows, tokens], activation(4, 4)
    )
    image = slicer_for(padded.call).image((None, None, None, (range(2, 4), range(4))))
    assert image == ((range(1, 2), range(3), range(4)),)


def test_an_index_out_of_range_is_still_an_error():
    index = torch.tensor([0, 1])
    call = record(aten.index.Tensor, activation(3, 2), [index]).call
    index[1] = 3
    with pytest.raises(IndexError):
        check_slice(call, ((range(1, 2), range(2)),))


@pytest.mark.parametrize("mode", range(3), ids=["sum", "mean", "max"])
@pytest.mark.parametrize("has_last_offset", [False, True])
def test_bags_need_only_their_own_indices(mode, has_last_offset):
    offsets = torch.tensor([0, 2, 2, 5, 7][: 4 + has_last_offset])
    weights = activation(7) if mode == 0 else None
    inputs = activation(6, 3), torch.randint(6, (7,)), offsets
    call = call_of(
        record(aten._embedding_bag.default, *inputs, False, mode, False, weights, has_last_offset)
    )
    for bags, indices in [
        (range(1, 3), range(2, 5)),
        (range(1, 2), range(0)),
        (range(4), range(7)),
    ]:
        assert check_slice(call, ((bags, range(3)), None, None, None)).inputs[1] == (indices,)
