"""Expert layers become opaque calls if they keep rows apart, and are right in any case."""

import pytest
import torch
from torch import nn
from transformers import MixtralConfig, MixtralForCausalLM

from fxpipe.opaque.probe import Prober
from tests.lazy.foreign.support import (
    WIDTH,
    Stack,
    assert_overlaps,
    check,
    foreign_names,
    tokens,
    twins,
)


class Looped(nn.Module):
    """Reads which tokens each expert has."""

    def __init__(self, capacity=None):
        super().__init__()
        self.gate, self.capacity, self.scale = nn.Linear(WIDTH, 2), capacity, 1.0
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.register_buffer("bias", torch.tensor([0.1, 0.0]))

    def forward(self, x):
        flat = x.view(-1, WIDTH)
        scores = self.gate(flat).softmax(-1)
        weight, choice = (scores + self.bias).max(-1)
        out = torch.zeros_like(flat)
        for index, expert in enumerate(self.experts):
            chosen = (choice == index).nonzero()[: self.capacity, 0]
            out.index_add_(0, chosen, expert(flat[chosen]) * weight[chosen, None])
        return self.scale * out.view_as(x), scores


class Block(nn.Module):
    """Has weights enough not to be opaque itself, and keeps the router's scores for a loss."""

    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, x):
        x, scores = self.experts(x)
        return x * scores.view(*x.shape[:2], -1)[..., :1]


@pytest.fixture
def probes(monkeypatch):
    """A list that grows with each run of a probe."""
    runs, run = [], Prober.run
    monkeypatch.setattr(Prober, "run", lambda *a, **k: runs.append(0) or run(*a, **k))
    return runs


def test_a_loop_over_experts_is_probed_once_for_all_shapes(device, probes):
    model, twin = twins(Stack(lambda: Block(Looped())), device)
    division = assert_overlaps(check(model, twin, *tokens(6, 5)))
    assert foreign_names(division.body) == ["Looped"] * 2
    probes.clear()
    for each in (model, twin):
        each.blocks[0].experts.bias = each.blocks[0].experts.bias.flip(0)
    assert_overlaps(check(model, twin, *tokens(9, 7)))
    assert not probes

    for each in (model, twin):  # which mixes rows, so the old findings must not be used
        each.blocks[1].experts.capacity = 5
    assert len(check(model, twin, *tokens(6, 5))) > 1


def test_a_module_runs_with_the_settings_that_it_had_when_it_was_called():
    class Twice(Block):
        def forward(self, x):
            self.experts.scale = 3.0
            x = super().forward(x)
            self.experts.scale = 1.0
            return x

    model, twin = twins(Stack(lambda: Twice(Looped())))
    assert_overlaps(check(model, twin, *tokens(6, 5)))
    assert model.blocks[0].experts.scale == 1


def test_a_module_with_effects_is_left_to_ordinary_reads():
    class Counting(Looped):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model, twin = twins(Stack(lambda: Block(Counting())))
    for _ in range(2):
        assert not [
            n for each in check(model, twin, *tokens(4, 3)) for n in foreign_names(each.body)
        ]
    assert [block.experts.calls for block in model.blocks] == [2, 2]


@pytest.mark.parametrize("form", ["eager", "batched_mm", "grouped_mm"])
def test_the_forms_of_transformers_on_a_packed_row(form):
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=1)
    config = MixtralConfig(vocab_size=32, num_hidden_layers=2, num_local_experts=3, **sizes)
    config._experts_implementation = form
    model, twin = twins(MixtralForCausalLM(config), dtype=torch.float32)
    positions = torch.cat([torch.arange(length) for length in (5, 3, 6, 4, 2)])[None]
    ids = torch.randint(32, positions.shape)
    batch = dict(input_ids=ids, labels=ids, position_ids=positions, use_cache=False)
    assert_overlaps(
        check(model, twin, **batch, output_router_logits=True, loss_of=lambda o: o.loss)
    )
