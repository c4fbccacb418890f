"""The pass that finds the batch axis of every value, and the nodes that need the whole batch.

`candidates` proposes input axes, and `analysis` follows each through the graph. `verdicts` decides
one node, and `propagation` one ATen call. `hazards` checks a request for micro-batches where rows
mix.
"""

from fxpipe.passes.batch_dim.analysis import find_batch_axis

__all__ = ["find_batch_axis"]
