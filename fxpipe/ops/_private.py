"""The private parts of torch that this package relies on, in one place."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """The kernel that `torch.compile` uses. The public ones copy to and from oneDNN's layout."""
    dense = weight.is_contiguous() or weight.t().is_contiguous()
    weight = weight if dense else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


@contextmanager
def compiler_settings() -> Iterator[None]:
    """A stage meets more shapes and modes than a model does, and its graph may be retained."""
    with (
        torch._dynamo.config.patch(recompile_limit=32),
        torch._functorch.config.patch(donated_buffer=False),
    ):
        yield
