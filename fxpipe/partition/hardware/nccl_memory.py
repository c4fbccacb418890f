"""The device memory that NCCL's communicators take, which torch's allocator never sees.

The sizes are read from NCCL's source (`transport/p2p.cc`, `channel.cc`), and not measured. What the
library takes once for a process is left to the headroom, as the device's context is.
"""

from __future__ import annotations

from collections.abc import Iterable

from fxpipe.partition.hardware.devices import Cluster
from fxpipe.partition.parallelism import Parallelism

# Bytes for each channel. It has three small tables, and an allocation takes at least 2 MiB.
_TABLES = 6 * 2**20
_TO_SEND = 2 * 2**20
_TO_RECEIVE = 10 * 2**20
# Between two ranks of a pipeline. A receive that is posted ahead spins on one SM for each channel,
# and NCCL would take up to 32.
PAIR_CHANNELS = 4
_GROUP_CHANNELS = 32  # at most, for the ring of a data-parallel or tensor-parallel group


def communicator_bytes(
    cluster: Cluster, parallelism: Parallelism, pairs: Iterable[tuple[int, int]]
) -> list[int]:
    """The bytes on each rank. `pairs` has the source and the destination of every transfer."""
    if not cluster.uses_communicators:
        return [0] * len(cluster)
    groups = sum(size > 1 for size in (parallelism.data, parallelism.tensor))
    nbytes = [groups * _GROUP_CHANNELS * (_TABLES + _TO_SEND + _TO_RECEIVE)] * len(cluster)
    for source, destination in set(pairs):
        if source != destination:
            nbytes[source] += PAIR_CHANNELS * (_TABLES + _TO_SEND)
            nbytes[destination] += PAIR_CHANNELS * (_TABLES + _TO_RECEIVE)
    return nbytes
