"""What a stage calls in place of some torch functions, for the same result with less work."""

from fxpipe.layers.embeddings import add_gradients, to_dense
from fxpipe.layers.gradients import Share, add_up, reserve
from fxpipe.layers.noise import attention, dropout
from fxpipe.layers.tokens import Tokens
from fxpipe.layers.turn import Turn, current, seeded, taking
from fxpipe.layers.weighted import addmm, embedding, linear
from fxpipe.layers.widening import widened
from fxpipe.layers.windows import convolution

__all__ = [
    "Share",
    "Tokens",
    "Turn",
    "add_gradients",
    "add_up",
    "addmm",
    "attention",
    "convolution",
    "current",
    "dropout",
    "embedding",
    "linear",
    "reserve",
    "seeded",
    "taking",
    "to_dense",
    "widened",
]
