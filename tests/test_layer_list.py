"""Models given as a list of layers and `LayerSpec`s."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe import LayerSpec, TiedLayerSpec, auto_pipeline, make_plan
from fxpipe.layer_list import LayerList
from tests.compare import check_step, square
from tests.models import rows

DOUBLE = dict(dtype=torch.float64)


class Block(nn.Linear):
    """Takes a pair. Its constructor sets values that no initialiser would."""

    def __init__(self, gain):
        super().__init__(8, 8, **DOUBLE)
        self.gain = nn.Parameter(torch.full((8,), gain, **DOUBLE))
        self.register_buffer("shift", torch.arange(8.0), persistent=False)
        self.mask = torch.arange(8) % 2

    def forward(self, pair):
        x, skip = pair
        return (super().forward(x) * self.gain + self.shift * self.mask).tanh() + skip, skip


def project(embedding, x):
    return F.linear(x, embedding.weight)


class Unsplit(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module("0", nn.Embedding(12, 8, **DOUBLE))
        for index, gain in ((2, 0.5), (3, 2.0), (4, 3.0)):
            self.add_module(str(index), Block(gain))

    def forward(self, ids):
        embedding, *blocks = self.children()
        pair = (x := embedding(ids)), x
        for block in blocks:
            pair = block(pair)
        return project(embedding, pair[0])


def layers():
    return [
        TiedLayerSpec("words", nn.Embedding, 12, 8, **DOUBLE),
        lambda x: (x, x),
        LayerSpec(Block, 0.5),
        Block(2.0),
        LayerSpec(Block, gain=3.0),
        lambda pair: pair[0],
        TiedLayerSpec("words", nn.Embedding, 12, 8, forward_fn=project, **DOUBLE),
    ]


def homes(plan):
    return [sorted({int(name.split(".")[0]) for name in s.parameters}) for s in plan.stages]


@pytest.mark.parametrize("partition", [None, "uniform", [1, 3, 3], [3, 2, 2]])
def test_a_list_trains_like_its_layers_in_turn(device, partition):
    ids = torch.randint(12, (4, 5), device=device)
    options = dict(devices=[device] * 3, loss_fn=square, microbatches=2, copy_at_cuts=True)
    pipe, twin = auto_pipeline(layers(), ids, partition=partition, **options), Unsplit()
    state = pipe.full_state_dict()
    assert torch.equal(state.pop("6.weight"), state["0.weight"])
    assert [state[f"{index}.gain"][0] for index in (2, 3, 4)] == [0.5, 2.0, 3.0]
    twin.load_state_dict(state)
    for block in list(twin.to(device).children())[1:]:
        block.mask = block.mask.to(device)
    check_step(pipe, twin, ids)


class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 32, **DOUBLE), nn.Linear(32, 8, **DOUBLE))


@pytest.mark.parametrize(
    ("partition", "expected"),
    [
        ("uniform", [[0, 1, 2, 3], [4, 5, 6]]),
        ("Parameters", [[0, 1, 2, 3, 4, 5], [6]]),
        ("type:linear", [[0, 1, 2], [3, 4, 5, 6]]),
        ([2, 5], [[0, 1], [2, 3, 4, 5, 6]]),
        ([1, 2, 3, 1], [[0], [1, 2], [3, 4, 5], [6]]),
    ],
)
def test_simple_splits(partition, expected):
    specs = [*[LayerSpec(nn.Linear, 8, 8, **DOUBLE)] * 6, LayerSpec(Wide)]
    assert homes(make_plan(specs, rows(), devices=2, partition=partition)) == expected


def test_a_sequential_with_a_repeated_layer_can_be_split():
    act = nn.Tanh()
    model = nn.Sequential(nn.Linear(8, 8), act, nn.Linear(8, 8), act, nn.Linear(8, 8)).double()
    assert homes(make_plan(model, rows(), devices=2, partition=[3, 2])) == [[0, 2], [4]]


def test_specs_have_no_storage_and_the_same_values_for_a_seed():
    model = LayerList(layers())
    assert {name[0] for name, p in model.named_parameters() if not p.is_meta} == {"3"}

    def weights(seed, ranks):
        torch.manual_seed(seed)
        return auto_pipeline(layers(), devices=["cpu"] * ranks).full_state_dict()

    torch.testing.assert_close(weights(1, 2), weights(1, 3), rtol=0, atol=0)
    assert not torch.equal(weights(1, 2)["2.weight"], weights(2, 2)["2.weight"])
    assert not torch.equal(weights(1, 2)["2.weight"], weights(1, 2)["4.weight"])


def test_a_constructor_may_read_its_weights_or_be_given_some():
    class Normalised(nn.Linear):
        def __init__(self, bias):
            super().__init__(8, 8)
            self.weight.data /= self.weight.norm().item()
            self.bias = bias

    first = nn.Linear(8, 8)
    state = dict(auto_pipeline([first, LayerSpec(Normalised, first.bias)]).named_parameters())
    assert list(state) == ["0.weight", "0.bias", "1.weight"]
    assert state["1.weight"].norm().item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ([], {}, "empty"),
        ([nn.ReLU(), 3], {}, "Layer 1 is 3"),
        ([nn.ReLU], {}, "Layer 0 is <class"),
        ([LayerSpec(dict)], {}, "must build a module"),
        ([TiedLayerSpec("a", nn.ReLU)], {}, "has no parameter 'weight'"),
        ([TiedLayerSpec("a", nn.Linear, 2, n) for n in (2, 3)], {}, "disagree"),
        ([nn.ReLU()], dict(partition="uniform"), "cannot fill 2 stages"),
        (layers(), dict(partition="even"), "give 'uniform'"),
        (layers(), dict(partition=[3, 3]), "add up to 7"),
        (layers(), dict(partition=[7, 0]), "positive"),
        (layers(), dict(partition=[3, 2, 2]), "over 2 devices"),
        (layers(), dict(partition="type:conv"), "matches no layer.*Embedding"),
        (layers(), dict(partition="type:("), "no regular expression"),
        (layers(), dict(partition="uniform", split_at="3"), "Pass one of them"),
        (Unsplit(), dict(partition="uniform"), "not a Unsplit"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        auto_pipeline(model, devices=["cpu"] * 2, **options)
