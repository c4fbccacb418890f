"""What a stage calls in place of some torch functions, for the same result with less work."""

from fxpipe.ops.context import StageContext, current_context, seeded, use_context
from fxpipe.ops.conv import convolution
from fxpipe.ops.cpu import enabled as cpu_plugin_enabled
from fxpipe.ops.embedding_grad import add_gradients, to_dense
from fxpipe.ops.noise import attention, dropout
from fxpipe.ops.tokens import Tokens
from fxpipe.ops.weight_grad import DeferredWeightGrad, compute_weight_grads, reserve_grad_buffer
from fxpipe.ops.weighted import addmm, embedding, linear
from fxpipe.ops.widening import widened

__all__ = [
    "DeferredWeightGrad",
    "StageContext",
    "Tokens",
    "add_gradients",
    "addmm",
    "attention",
    "compute_weight_grads",
    "convolution",
    "cpu_plugin_enabled",
    "current_context",
    "dropout",
    "embedding",
    "linear",
    "reserve_grad_buffer",
    "seeded",
    "to_dense",
    "use_context",
    "widened",
]
