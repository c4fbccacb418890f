"""The pass that finds the tokens on which no result depends, so that stages can skip them.

Padding is hidden from attention and ignored by the loss, a masked language model scores one token
in seven, and a classifier reads only the first. Which tokens are *live* follows from the inputs
alone, so the prologue computes masks of them. Layers that treat tokens one by one then run
*packed*, on the live tokens only. Unpacked again, their results have zeros for the other tokens.

`graph_liveness` walks the graph backwards, and `liveness` one node's ATen calls. `packing` then
chooses the nodes that run packed, and `zeroed_tokens` says which others may read the zeros.
"""

from fxpipe.passes.unpad.analysis import skip_tokens

__all__ = ["skip_tokens"]
