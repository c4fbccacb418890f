"""The torch functions that the recorder does not simply run on fake tensors and record."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _getters(*names: str) -> set[Any]:
    return {getattr(Tensor, name).__get__ for name in names}


# Questions that a fake tensor answers. A replay's proxies answer the first kind by themselves.
SHAPE_QUERIES = _getters("shape", "dtype", "ndim") | {
    Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__,
    torch.is_floating_point, torch.numel,
}  # fmt: skip
DESCRIBES = SHAPE_QUERIES | _getters("device", "requires_grad", "is_cuda", "layout")
DATA = _getters("data")
GRAD_FN = _getters("grad_fn")
TENSOR_TEXT = "<traced tensor>"  # what a library gets when it formats one
# These bring a tensor's value into Python.
READS = {
    Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__float__,
    Tensor.__index__, Tensor.__contains__, Tensor.equal, Tensor.allclose, Tensor.is_nonzero,
    torch.equal, torch.allclose, torch.is_nonzero,
}  # fmt: skip
# These make the module that calls them opaque, for the reason given.
REFUSED = {
    **dict.fromkeys((Tensor.numpy, Tensor.__array__), "converts a tensor to numpy"),
    **dict.fromkeys((Tensor.data_ptr, Tensor.untyped_storage), "reads a tensor's memory"),
    **dict.fromkeys((Tensor.as_strided, torch.as_strided), "relies on a tensor's strides"),
    **dict.fromkeys((Tensor.register_hook, Tensor.retain_grad), "hooks into the backward pass"),
    **dict.fromkeys(
        (Tensor.backward, torch.autograd.grad, torch.autograd.backward, *_getters("grad")),
        "works with gradients",
    ),
    **dict.fromkeys(_getters("grad_fn", "is_leaf"), "reads a tensor's autograd history"),
    **dict.fromkeys((Tensor.__deepcopy__, Tensor.__reduce_ex__), "copies or pickles a tensor"),
    **dict.fromkeys((Tensor.resize_, Tensor.set_, Tensor.as_strided_), "resizes a tensor in place"),
}
# Fake tensors cannot run these, or only by unrolling them over a fixed length.
PROBED = {F.ctc_loss, torch.ctc_loss, torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
