"""Pieces of random regions, against plain indexing."""

import random

import numpy as np
import pytest
import torch

from fxpipe.lazy.division.parts import are_disjoint, as_partition
from fxpipe.lazy.regions import as_array, contains, join, overlap, positions_of, take, union, whole


def random_region(draw, shape):
    return tuple(positions_of(np.array(draw.sample(range(n), draw.randint(1, n)))) for n in shape)


def mask_of(region, shape):
    mask = np.zeros(shape, dtype=bool)
    mask[np.ix_(*map(as_array, region))] = True
    return torch.from_numpy(mask)


@pytest.mark.parametrize("seed", range(4))
def test_regions_behave_as_sets_of_elements(seed, device):
    draw = random.Random(seed)
    for _ in range(30):
        shape = tuple(draw.randint(1, 5) for _ in range(draw.randint(1, 3)))
        tensor, everything = torch.randn(shape, device=device), whole(shape)
        first, second = random_region(draw, shape), random_region(draw, shape)
        both, masks = union(first, second), [mask_of(first, shape), mask_of(second, shape)]
        assert contains(both, first) and contains(both, second)
        assert overlap(first, second) == bool((masks[0] & masks[1]).any())

        piece = take(take(tensor, everything, both), both, first)
        assert torch.equal(piece.flatten().cpu(), tensor.cpu()[masks[0]])
        joined = join(shape, [(first, piece), (second, take(tensor, everything, second))])
        assert torch.equal(joined.cpu(), sum(tensor.cpu() * mask for mask in masks))

        parts = ((0, first), (1, second))
        if are_disjoint(parts):
            (_, larger), (_, other) = as_partition(parts, shape)
            assert contains(larger, first) and contains(other, second)
            assert (mask_of(larger, shape) ^ mask_of(other, shape)).all()
