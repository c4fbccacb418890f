"""NCCL itself, on one GPU. It lets two ranks share a device if they claim different hosts."""

import pytest
import torch

from fxpipe import RankFailure
from tests.comm.test_rank_failures import recovers, survives
from tests.compare import assert_same_weights, check_call, check_step, spread
from tests.models import Language, itself, tokens
from tests.ranks import Ranks
from tests.runtime.replicas.test_data_parallel import check

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = "cuda:0"


def apart(size):
    loopback = dict(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE=1, NCCL_NET="Socket")
    return Ranks(size, NCCL_HOSTID="host-{rank}", **loopback)


def train(schedule):
    pipe, twin = spread(Language(), GPU, schedule=schedule, microbatches=4, backend="nccl")
    for lengths in ((16, 14, 11, 9, 6, 3), (5, 4, 3)):
        check_step(pipe, twin, *tokens(GPU, lengths), loss_fn=itself)
    check_call(pipe, twin, *tokens(GPU), loss_fn=itself)
    assert_same_weights(pipe, twin)


def test_schedules_match_the_unsplit_model():
    with apart(3) as ranks:
        for schedule in ("1f1b", "interleaved", "zb-v"):
            ranks.run(train, schedule)


def replicas(fsdp):
    options = dict(data_parallel=2, microbatches=2, fsdp=fsdp, backend="nccl")
    pipe, twin = spread(Language(), GPU, example_args=tokens(GPU), **options)
    check(pipe, twin, tokens(GPU), 4)


def test_replicas_match_the_unsplit_model():
    with apart(4) as ranks:
        for fsdp in (False, True):
            ranks.run(replicas, fsdp)


def test_an_error_ends_the_step_and_the_next_one_runs():
    with apart(2) as ranks:
        error, _ = ranks.run(recovers, {1: "raise"}, GPU, backend="nccl")
    assert isinstance(error, RankFailure) and error.rank == 1


def test_a_killed_rank_is_named():
    with apart(2) as ranks:
        ranks.start(survives, {1: "kill"}, device=GPU, backend="nccl")
        failure, message = ranks.result(0)
    assert not failure, failure
    assert "Rank 1 (stage 1) has exited or been killed" in message
