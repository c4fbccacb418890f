"""`attention.py` and `visibility.py`."""

import math
import random

import numpy as np
import pytest
import torch

from fxpipe.lazy.graph import calls_for
from fxpipe.lazy.regions import contains, take, union, whole
from fxpipe.lazy.slicing.table import slicer_for
from fxpipe.lazy.slicing.visibility import summarise
from fxpipe.passes.unpad.masks import hiding_gap
from tests.lazy.slicing.checks import (
    activation,
    assert_same,
    aten,
    check,
    check_slice,
    random_region,
    record,
    unknown,
)

x, attend = activation, aten.scaled_dot_product_attention.default
LOWEST = torch.finfo(torch.float64).min
DOCUMENTS = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 2], [0, 0, 0, 0, 0, 1, 1, 1]])
SAME = (DOCUMENTS[:, :, None] == DOCUMENTS[:, None, :])[:, None]
CAUSAL = SAME.tril()
PADDED = (torch.arange(8) >= torch.tensor([[0], [3]]))[:, None, None] & torch.ones(
    8, 8
).tril().bool()
OFFSETS = [[0, 3, 7, 8], [0, 5, 8]]
SECOND = range(1), range(2), range(3, 7), range(4)  # the second document of the first row


def additive(mask, penalty=LOWEST):
    return torch.zeros(mask.shape, dtype=torch.float64).masked_fill(~mask, penalty)


MASKS = {
    "none": None,
    "documents": SAME,
    "causal documents": CAUSAL,
    "additive": additive(CAUSAL),
    "infinite": additive(CAUSAL, -math.inf),
    "with a bias": additive(CAUSAL) + torch.linspace(0, 1, 128).view(2, 8, 8),
    "weak": additive(CAUSAL, -2.0),
    "left padding": PADDED,
    "additive left padding": additive(PADDED),
    "infinite left padding": additive(PADDED, -math.inf),
    "keys only": PADDED[:, :, -1:],
    "queries only": PADDED[..., :1].expand(2, 1, 8, 8),
    "matrix": CAUSAL[0, 0],
    "holes": torch.arange(64).view(8, 8) % 3 == 0,
}


def qkv(device="cpu"):
    return [x(2, 2, 8, 4, device=device) for _ in range(3)]


@pytest.mark.parametrize("name", MASKS)
def test_a_part_of_attention_is_that_part_of_the_whole(name, device):
    mask = MASKS[name]
    check(record(attend, *qkv(device), None if mask is None else mask.to(device)), rounds=10)


@pytest.mark.parametrize("keys", [1, 5, 8, 11])
@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_causal_attention_with_grouped_heads(keys, key_heads):
    inputs = x(2, 4, 8, 4), x(2, key_heads, keys, 4), x(2, key_heads, keys, 4)
    check(record(attend, *inputs, None, 0.0, True, enable_gqa=True), rounds=4)


@pytest.mark.parametrize("name", ["documents", "causal documents", "additive", "infinite"])
def test_one_document_needs_only_its_keys_and_no_mask(name):
    call = record(attend, *qkv(), MASKS[name]).call
    assert check_slice(call, (SECOND,)).inputs == (SECOND, SECOND, SECOND, None)
    documents = slicer_for(call).documents()
    assert (documents.row_axis, documents.token_axis) == (0, 2)
    assert list(map(list, documents.offsets)) == OFFSETS
    assert slicer_for(call).image((SECOND, SECOND, SECOND, None)) == (SECOND,)


@pytest.mark.parametrize("name", ["none", "weak", "left padding", "additive left padding"])
def test_other_masks_have_no_documents(name):
    slicer = slicer_for(record(attend, *qkv(), MASKS[name]).call)
    assert slicer.documents() is None
    assert slicer.image((SECOND, SECOND, SECOND, None)[: len(slicer.signature.inputs)]) is None


def test_a_learnt_bias_is_kept():
    bias = record(aten.linear.default, x(1, 2, 8, 3), x(8, 3))
    output = record(attend, *qkv(), record(aten.add.Tensor, bias, additive(CAUSAL)))
    check(output)
    assert check_slice(output.call, (SECOND,)).inputs[1:] == (
        SECOND,
        SECOND,
        (*SECOND[:3], SECOND[2]),
    )


# Spelt-out attention


def add(mask):
    return lambda scores: record(aten.add.Tensor, scores, mask)


def softmax(scores):
    return record(aten._softmax.default, scores, -1, False)


def softcap(scores):
    return record(aten.mul.Tensor, record(aten.tanh.default, scores), 30.0)


def with_sinks(scores):
    joined = record(
        aten.cat.default, [scores, record(aten.expand.default, x(2, 1, 1), [2, 2, 8, 1])], -1
    )
    highest, _ = record(aten.max.dim, joined, -1, True)
    return record(aten.slice.Tensor, softmax(record(aten.sub.Tensor, joined, highest)), -1, 0, -1)


def by_hand(scores):
    highest = record(aten.detach.default, record(aten.amax.default, scores, [-1], True))
    weights = record(aten.exp.default, record(aten.sub.Tensor, scores, highest))
    return record(aten.div.Tensor, weights, record(aten.sum.dim_IntList, weights, [-1], True))


def gated(scores):
    gate = record(aten.sigmoid.default, record(aten.logsumexp.default, scores, [-1]))
    return record(aten.mul.Tensor, softmax(scores), record(aten.unsqueeze.default, gate, -1))


def reshape(*shape):
    return lambda value: record(aten.reshape.default, value, list(shape))


def cast(dtype):
    return lambda value: record(aten._to_copy.default, value, dtype=dtype)


FORMS = {
    "added": [softcap, add(additive(CAUSAL)), softmax, cast(torch.float64)],
    "filled": [lambda s: record(aten.masked_fill.Scalar, s, ~CAUSAL, -math.inf), softmax],
    "chosen": [
        lambda s: record(aten.where.self, SAME, s, torch.tensor(LOWEST, dtype=torch.float64)),
        softmax,
    ],
    "two masks": [add(additive(SAME)), add(additive(torch.ones(8, 8).tril().bool())), softmax],
    "merged heads": [add(additive(CAUSAL)), reshape(4, 8, 8), softmax, reshape(2, 2, 8, 8)],
    "any bias": [add(unknown(torch.randn(8, 8))), add(additive(CAUSAL, -math.inf)), softmax],
    "by hand": [add(additive(CAUSAL)), by_hand],
    "gated": [add(additive(CAUSAL)), gated],
    "decayed": [lambda s: record(aten.mul.Tensor, s, CAUSAL * torch.linspace(1, 2, 8))],
    "zeroed": [lambda s: record(aten.masked_fill.Scalar, s, ~CAUSAL, 0)],
    "sinks": [add(additive(CAUSAL)), with_sinks],
}
WITHOUT_DOCUMENTS = {
    "left padding": [add(additive(PADDED)), softmax],
    "weak": [add(additive(CAUSAL, -2.0)), softmax],
    "capped mask": [add(additive(CAUSAL)), softcap, softmax],
    "clamped mask": [add(additive(CAUSAL)), lambda s: record(aten.clamp.default, s, -1.0), softmax],
    "masks that hide each other's keys": [add(additive(CAUSAL)), add(additive(~CAUSAL)), softmax],
    "unknown mask": [add(additive(CAUSAL)), lambda s: add(unknown(additive(~CAUSAL)))(s), softmax],
    "bias that masks": [add(unknown(additive(~CAUSAL, -math.inf))), add(additive(CAUSAL)), softmax],
    "smoothed": [add(additive(CAUSAL)), softmax, add(0.1)],
    "transposed": [add(additive(CAUSAL)), softmax, lambda p: record(aten.transpose.int, p, 2, 3)],
}


def spelt_out(steps):
    query, key, value = inputs = qkv()
    result = record(aten.matmul.default, query, record(aten.transpose.int, key, 2, 3))
    for step in steps:
        result = step(result)
    return record(aten.matmul.default, result, value), inputs


def slice_graph(output, region):
    """A region of a value, computed from pieces, and what that needs of each value."""
    calls, needs, steps = calls_for([output]), {(output.call, 0): region}, []

    def key(value):
        return (value.call, value.index) if value.call else value

    for call in reversed(calls):
        wanted = tuple(needs.get((call, index)) for index in range(len(call.signature.outputs)))
        if any(each is not None for each in wanted):
            steps.append((call, sliced := slicer_for(call).slice(wanted)))
            for value, needed in zip(call.inputs, sliced.inputs, strict=True):
                needs[key(value)] = union(needs.get(key(value)), needed)
    held = {}
    for call, sliced in reversed(steps):
        pieces = [
            None
            if needed is None
            else take(*held.get(key(v), (v.tensor, whole(v.meta.shape))), needed)
            for v, needed in zip(call.inputs, sliced.inputs, strict=True)
        ]
        for index, pair in enumerate(zip(sliced.run(pieces, "cpu"), sliced.outputs, strict=True)):
            held[call, index] = pair
    return take(*held[output.call, 0], region), needs


@pytest.mark.parametrize("name", [*FORMS, *WITHOUT_DOCUMENTS])
def test_a_part_of_spelt_out_attention_is_that_part_of_the_whole(name):
    (output, inputs), rng = spelt_out((FORMS | WITHOUT_DOCUMENTS)[name]), random.Random(0)
    shape = output.meta.shape
    for region in [SECOND, *(random_region(shape, rng) for _ in range(6))]:
        found, needs = slice_graph(output, region)
        expected = take(output.tensor, whole(shape), region)
        assert_same([found], [expected], [value.tensor for value in inputs])
        if region is SECOND and name in FORMS:
            assert all(contains(SECOND, needs[value]) for value in inputs)
    documents = slicer_for(output.call).documents()
    offsets = documents and list(map(list, documents.offsets))
    assert offsets == (OFFSETS if name in FORMS else None)


def test_trailing_padding_stays_with_the_last_document():
    mask = additive(CAUSAL[1:] & (torch.arange(8) < 7)[:, None])
    inputs = [x(1, 2, 8, 4) for _ in range(3)]
    (offsets,) = slicer_for(record(attend, *inputs, mask).call).documents().offsets
    assert np.array_equal(offsets, [0, 5, 8])


def test_a_constant_matrix_reads_only_what_it_picks():
    call = record(aten.mm.default, SAME[0, 0].double(), x(8, 4)).call
    assert check_slice(call, (SECOND[2:],)).inputs[1] == SECOND[2:]


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("length", [5, 128, 300])
def test_the_summary_of_a_mask_has_each_querys_span(length, dtype, device):
    keys = torch.arange(length)
    start = torch.randint(length, (40, 1))
    stop = (start + torch.randint(1, length, (40, 1))).clamp(max=length)
    start[0], stop[0] = 0, length
    has_hole = (stop - start > 2) & (torch.arange(40)[:, None] % 2 == 1)
    mask = (keys >= start) & (keys < stop) & ~(has_hole & (keys == start + 1))
    if dtype != torch.bool:
        mask = torch.zeros(mask.shape, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)
    found = summarise(mask.to(device), (40, length), hiding_gap(dtype)).table.array
    assert found[:3].tolist() == torch.cat([start, stop, ~has_hole], 1).T.tolist()
