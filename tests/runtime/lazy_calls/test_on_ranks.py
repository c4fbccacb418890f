"""Lazy calls when each rank is a process."""

import numpy as np
import pytest
import torch

from fxpipe import auto_pipeline
from fxpipe.comm.world import Disagreement
from fxpipe.runtime.lazy.switch import lazy_execution
from tests.compare import assert_close, assert_same_state, check_call, on, spread
from tests.ranks import on_ranks, rank
from tests.runtime.lazy_calls.models import (
    LAZY_MODELS,
    Augmented,
    Captioner,
    Decoder,
    Matcher,
    Packed,
    check_lazy_step,
    check_steps,
    is_lazy,
)


def trains_each_model(device):
    for kind in LAZY_MODELS:
        pipe, twin = spread(kind().double(), device, microbatches=4)
        for _ in range(2):
            check_lazy_step(pipe, twin, kind.batch())
        assert is_lazy(pipe)


def test_each_model_matches_with_four_microbatches(device):
    on_ranks(2, trains_each_model, device)


def chooses_after_placement(device):
    pipe, twin = spread(Packed().double(), device, microbatches=4)
    check_lazy_step(pipe, twin, Packed.batch(documents=1), microbatches=1)
    check_lazy_step(pipe, twin, Packed.batch())
    with lazy_execution("always"):  # Its rehearsals read values, with half of the weights away.
        pipe, twin = spread(Matcher().double(), device, microbatches=4)
        check_lazy_step(pipe, twin, Matcher.batch())
        check_call(pipe, twin, **on(device, Matcher.batch()))
        assert pipe.verify(**on(device, Matcher.batch())).largest_error < 1e-9
    pipe, twin = spread(Captioner().double(), device, microbatches=4)
    check_steps(pipe, twin, [Captioner.batch(), Decoder.batch(2, 9)], [1, 2])


def test_ranks_choose_alike_after_their_weights_are_placed(device):
    on_ranks(2, chooses_after_placement, device)


def draws_masks():
    with lazy_execution("always"):
        pipe, twin = spread(Augmented().double(), microbatches=4)
        batch = Augmented.batch()
        np.random.seed(0)
        expected = [twin(**batch) for _ in range(3)]
        np.random.seed(rank())
        assert_close([pipe.train_step(**batch) for _ in range(3)], expected)
    assert len({loss.item() for loss in expected}) == 3


def test_ranks_draw_the_first_ones_masks_and_new_ones_at_each_step():
    on_ranks(2, draws_masks)


class Wayward(Decoder):
    """Differs between the ranks in the way that `fault` names."""

    def forward(self, ids, fault=None):
        x, own = self.embed(ids), np.random.default_rng(rank())
        if fault == "mask":
            x = x * torch.from_numpy(own.random(x.shape) < 0.5)
        if fault == "noise":
            x = x + torch.from_numpy(own.random(x.shape))
        return self.score(x.sin() if fault == "call" and rank() else x, ids)


def disagrees():
    with lazy_execution("always"):
        pipe, twin = spread(Wayward().double(), microbatches=4)
        check_lazy_step(pipe, twin, Decoder.batch())
        for fault in ("mask", "noise", "call"):
            with pytest.raises(Disagreement, match="computes something else on rank 1"):
                pipe.train_step(**Decoder.batch(), fault=fault)
        check_lazy_step(pipe, twin, Decoder.batch())


def test_ranks_that_record_different_graphs_get_an_error():
    on_ranks(2, disagrees)


def sums_over_replicas():
    model, twin = Decoder().double(), Decoder().double()
    twin.load_state_dict(model.state_dict())
    pipe = auto_pipeline(model, devices=["cpu"], data_parallel=2)
    batches = [Decoder.batch(4, 5), Decoder.batch(4, 7)]
    expected = twin(**batches[0]) + 3 * twin(**batches[1])
    expected.backward()
    shards = [dict(ids=batch["ids"].chunk(2)[pipe.data_rank]) for batch in batches]
    assert_close(pipe.train_steps(shards, [1, 3]), expected)
    assert_same_state(pipe, twin)


def test_replicas_add_up_several_batches_one_by_one():
    on_ranks(2, sums_over_replicas)
