"""The pass that turns the model's trace into the trace of one tensor-parallel rank.

`tp_plan` says which weights are sharded. Sharding flows forward from them for as long as calls can
work on shards, and collectives are inserted as ordinary nodes where it cannot:

    x ── copy ─────── colwise ── heads, attention ── rowwise ── all-reduce ───── residual, norm
    x ── all-gather ─ colwise ── heads, attention ── rowwise ── reduce-scatter ─ the same, by token

The second line is sequence parallelism. The result is an ordinary trace on plain tensors, with the
same shapes on every rank, so it is planned, cut, generated and run like any other.
"""

from fxpipe.passes.tensor_parallel.rewrite import (
    TensorParallelContext,
    shard_tensors,
    unshardable_weights,
)

__all__ = ["TensorParallelContext", "shard_tensors", "unshardable_weights"]
