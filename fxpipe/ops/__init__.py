"""What a stage calls in place of some torch functions, for the same result with less work.

`substitution.py` decides which node gets which of these. Linear, convolution and embedding layers
leave their weight gradients to the schedule; dropout draws without holding up other threads.
"""

from fxpipe.ops.context import StageContext, current_context, seeded, use_context
from fxpipe.ops.conv import convolution
from fxpipe.ops.dropout import seeded_dropout
from fxpipe.ops.embedding import embedding_lookup
from fxpipe.ops.embedding_grad import add_gradients, to_dense
from fxpipe.ops.linear_layer import addmm, linear
from fxpipe.ops.opaque_layers import stack_call
from fxpipe.ops.plugin import cpu_plugin_enabled
from fxpipe.ops.tokens import Tokens
from fxpipe.ops.weight_grad import DeferredWeightGrad, compute_weight_grads, reserve_grad_buffer

__all__ = [
    "DeferredWeightGrad",
    "StageContext",
    "Tokens",
    "add_gradients",
    "addmm",
    "compute_weight_grads",
    "convolution",
    "cpu_plugin_enabled",
    "current_context",
    "embedding_lookup",
    "linear",
    "reserve_grad_buffer",
    "seeded",
    "seeded_dropout",
    "stack_call",
    "to_dense",
    "use_context",
]
