import random

import pytest
import torch

from fxpipe.ir.fake_tensors import meta_of
from fxpipe.lazy.graph import Value
from fxpipe.lazy.regions import whole
from fxpipe.lazy.slicing.table import slicer_for
from tests.lazy.slicing.checks import (
    activation,
    aten,
    call_of,
    check,
    check_partition,
    check_slice,
    random_partition,
    record,
    run_sliced,
    unknown,
)

x = activation


def weight(*shape):
    tensor = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    return Value(meta_of(tensor), tensor=tensor, weight="weight")


def lstm(batch_first):
    weights = [weight(8, 3), weight(8, 2)]
    data, states = x(4, 5, 3) if batch_first else x(5, 4, 3), [x(1, 4, 2), x(1, 4, 2)]
    return record(aten.lstm.input, data, states, weights, False, 1, 0.0, True, False, batch_first)


CALLS = {
    "add": lambda: record(aten.add.Tensor, x(4, 1, 3), x(5, 3)),
    "linear": lambda: record(aten.linear.default, x(4, 5, 3), weight(2, 3), weight(2)),
    "matmul": lambda: record(aten.matmul.default, x(4, 2, 5, 3), x(2, 3, 6)),
    "matrix and vector": lambda: record(aten.matmul.default, x(4, 5, 3), x(3)),
    "vector and matrix": lambda: record(aten.matmul.default, x(3), x(4, 3, 5)),
    "layer_norm": lambda: record(aten.layer_norm.default, x(4, 5, 3), [3], weight(3)),
    "group_norm": lambda: record(aten.group_norm.default, x(4, 6, 3), 2, weight(6)),
    "group_norm kernel": lambda: record(
        aten.native_group_norm.default, x(4, 6, 3), None, None, 4, 6, 3, 2, 1e-5
    ),
    "convolution": lambda: record(
        aten.convolution.default, x(4, 2, 6), weight(3, 2, 3), None, [1], [1], [1], False, [0], 1
    ),
    "dropout": lambda: record(aten.dropout.default, x(4, 5), 0.5, True),
    "expand": lambda: record(aten.expand.default, x(4, 1, 3), [2, -1, 5, 3]),
    "permute": lambda: record(aten.permute.default, x(4, 5, 3), [2, 0, 1]),
    "new_full": lambda: record(aten.new_full.default, x(4, 5), [4, 3, 2], 7.0),
    "fill": lambda: record(aten.fill.Tensor, x(4, 5), x()),
    "as complex": lambda: record(aten.view_as_complex.default, x(4, 3, 2)),
    "as real": lambda: record(aten.view_as_real.default, x(4, 3, dtype=torch.complex128)),
    "as bytes": lambda: record(aten.view.dtype, unknown(torch.randn(4, 3)), torch.uint8),
    "affine_grid": lambda: record(
        aten.affine_grid_generator.default, x(4, 2, 3), [4, 1, 3, 2], True
    ),
    "topk": lambda: record(aten.topk.default, x(4, 5, 6), 2),
    "short index": lambda: record(
        aten.gather.default, x(4, 5), 1, unknown(torch.randint(5, (3, 2)))
    ),
    "embedding by frequency": lambda: record(
        aten.embedding.default, weight(5, 3), torch.randint(5, (4, 3)), -1, True
    ),
    "sum": lambda: record(aten.sum.dim_IntList, x(4, 5, 3), [0, 2], True),
    "mean": lambda: record(aten.mean.dim, x(4, 5, 3), [1]),
    "lstm": lambda: lstm(batch_first=False),
    "lstm, batch first": lambda: lstm(batch_first=True),
    "no elements": lambda: record(aten.add.Tensor, x(4, 0), x(4, 1)),
    "an output without elements": lambda: record(aten.linalg_inv_ex.default, x(4, 0, 0)),
    "no rule": lambda: record(aten.trace.default, x(4, 4)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_part_of_a_call_is_that_part_of_the_whole_call(name):
    check(CALLS[name]())


def test_a_layer_reads_its_rows_and_all_of_its_weight():
    wanted = ((range(1, 3), range(1)),)
    for op, other in ((aten.linear.default, weight(2, 3)), (aten.mm.default, weight(3, 2))):
        call = record(op, x(4, 3), other).call
        sliced = check_slice(call, wanted)
        assert sliced.inputs == ((range(1, 3), range(3)), whole(other.meta.shape))
        assert sliced.run == call.signature.run


def test_a_fill_needs_nothing_of_its_template():
    call = record(aten.zeros_like.default, x(4, 3)).call
    assert check_slice(call, ((range(2), range(3)),)).inputs == (None,)


def test_a_product_of_all_pairs_of_rows_has_no_image():
    slicer = slicer_for(record(aten.matmul.default, x(4, 3), x(3, 4)).call)
    rows, features = range(2), range(3)
    assert slicer.image(((rows, features), None)) == ((rows, range(4)),)
    assert slicer.image(((rows, features), (features, rows))) is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: record(aten.sum.default, x(4, 5)),
        lambda: record(aten.mean.default, x(4, 5)),
        lambda: record(aten.any.default, unknown(torch.arange(20).view(4, 5) == 7)),
        lambda: record(aten.mean.dim, x(4, 5), [0]),
        lambda: record(aten.mse_loss.default, x(4, 5), torch.randn(4, 5).double()),
        lambda: record(aten.smooth_l1_loss.default, x(4, 5), x(4, 5), 2),
    ],
)
def test_the_terms_of_a_sum_add_up(make):
    call, rng = call_of(make()), random.Random(0)
    for _ in range(6):
        _, has_terms = check_partition(call, 0, random_partition((4, 5), rng))
        assert has_terms


def test_a_term_of_a_mean_is_rounded_once(device):
    data = torch.rand(3, 1000, device=device).bfloat16()
    call = record(aten.mean.default, unknown(data)).call
    (term,) = run_sliced(call, slicer_for(call).partial(((range(1), range(1000)),)), [data])
    assert term == (data[0].float().sum() / 3000).bfloat16()
