import math
import random

import numpy as np
import pytest
import torch

from fxpipe.lazy.regions import positions_of, take, whole
from fxpipe.lazy.slicing.reshapes import reshaping
from tests.lazy.slicing.checks import activation, aten, check, random_region, record


def random_shape(factors, rng):
    sizes = [1] * rng.randint(1, 4)
    for factor in factors:
        sizes[rng.randrange(len(sizes))] *= factor
    return tuple(sizes)


def test_a_reshape_needs_the_smallest_region_that_has_the_wanted_elements():
    rng = random.Random(0)
    for _ in range(400):
        factors = [rng.choice([2, 2, 3, 5]) for _ in range(rng.randint(0, 5))]
        source, result = random_shape(factors, rng), random_shape(factors, rng)
        numbers, wanted = torch.arange(math.prod(factors)), random_region(result, rng)
        needed, convert = reshaping(source, result, wanted)
        expected = take(numbers.view(result), whole(result), wanted)
        assert torch.equal(convert(take(numbers.view(source), whole(source), needed)), expected)
        assert needed == tuple(map(positions_of, np.unravel_index(expected.flatten(), source)))


@pytest.mark.parametrize(
    ("source", "result"),
    [
        ((4, 6), (2, 12)),
        ((4, 1, 6), (24,)),
        ((4, 6), (6, 4)),
        ((1,), ()),
        ((), (1, 1)),
        ((0, 3), (3, 0)),
    ],
)
def test_values_gradients_and_images(source, result):
    check(record(aten.reshape.default, activation(*source), list(result)))


def test_the_cost_of_merging_tokens_is_free_of_their_features():
    width = 2**40
    wanted = positions_of(np.array([0, 2])), range(4 * width)
    needed, _ = reshaping((12, width), (3, 4 * width), wanted)
    assert needed == (positions_of(np.array([0, 1, 2, 3, 8, 9, 10, 11])), range(width))
