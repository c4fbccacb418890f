"""Swapped weights are put back, and ties survive the swap."""

import pytest
from torch import nn

from fxpipe._torch.functional_call import swapped_slots, swapped_weights


def test_tied_weights_stay_tied_and_come_back_after_an_error():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    before = list(map(id, model.state_dict(keep_vars=True).values()))
    with pytest.raises(KeyError), swapped_weights(model, lambda weight: weight.detach().clone()):
        assert model[0].weight is model[1].weight
        assert set(before).isdisjoint(map(id, model.state_dict(keep_vars=True).values()))
        raise KeyError
    assert list(map(id, model.state_dict(keep_vars=True).values())) == before


def test_a_slot_that_is_listed_twice_gets_its_original_back():
    table = {"weight": "original"}
    with swapped_slots([((table, "weight"), "first"), ((table, "weight"), "second")]):
        assert table["weight"] == "second"
    assert table["weight"] == "original"
