"""Which rank is blamed for a failure, given what each has published."""

import time

import torch.distributed as dist

from fxpipe.comm.failures.diagnosis import FailureDiagnosis, RankStatus

LOST_RANK_0 = RankStatus(awaited_peer=0, connection_error="Connection closed by peer")


def test_a_rank_whose_connection_closes_with_no_status_has_died():
    failure = FailureDiagnosis(dist.HashStore(), 1, 2, LOST_RANK_0).result("Rank {}".format)
    assert (failure.rank, failure.status) == (0, None) and "killed" in str(failure)


def test_a_rank_whose_timeout_closed_its_connections_is_not_taken_for_dead():
    store = dist.HashStore()
    diagnosis = FailureDiagnosis(store, 1, 2, LOST_RANK_0)
    time.sleep(0.05)
    FailureDiagnosis(store, 0, 2, RankStatus(awaited_peer=1, timeout=3))
    failure = diagnosis.result("Rank {}".format)
    assert isinstance(failure, TimeoutError) and failure.status is not None
