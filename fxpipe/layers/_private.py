"""The private parts of torch that this package relies on, in one place."""

import torch
from torch import Tensor


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """The kernel that `torch.compile` uses. The public ones copy to and from oneDNN's layout."""
    dense = weight.is_contiguous() or weight.t().is_contiguous()
    weight = weight if dense else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
