"""A model with its batch, both as a user calls it and as a chain of layers written by hand."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


class Layer(nn.Module):
    """A function from tensors to a tuple of tensors, with the modules that it calls."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], *modules: nn.Module) -> None:
        super().__init__()
        self.function, self.used = function, nn.ModuleList(modules)


class Stage(nn.Module):
    def __init__(self, layers: Iterable[Layer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, *inputs: Tensor) -> Any:
        state = inputs = tuple(map(_with_contiguous_gradient, inputs))
        for layer in self.layers:
            state = layer.function(*state)
        # Gloo sends only contiguous tensors, and the peers mishandle an input that is returned.
        state = tuple(
            tensor.clone() if any(tensor is x for x in inputs) else tensor.contiguous()
            for tensor in state
        )
        return state if len(state) > 1 else state[0]


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    inputs: dict[str, Tensor]  # the model's arguments for a forward-only call
    batch: dict[str, Tensor]  # and for training, with `target` if there is a `loss_fn`
    loss_fn: Callable[[Any, Tensor], Tensor] | None
    layers: Sequence[Layer]  # a stem, the blocks, and a head
    state: tuple[Tensor, ...]  # what the stem takes
    target: Tensor
    share: Callable[[Tensor, Tensor], Tensor]  # a micro-batch's term of the whole batch's loss
    shape: str = ""
    mixes_rows: bool = False  # in training, so that the micro-batch count changes the answer

    @property
    def rows(self) -> int:
        return len(self.target)

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.model.parameters())

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        """By the unsplit model."""
        output = self.model(**{name: t for name, t in batch.items() if name != "target"})
        return self.loss_fn(output, batch["target"]) if self.loss_fn else output.loss

    def stages(self, cuts: Sequence[int]) -> list[Stage]:
        bounds = zip((0, *cuts), (*cuts, None), strict=True)
        return [Stage(self.layers[start:end]) for start, end in bounds]

    def even_cuts(self, stages: int) -> tuple[int, ...]:
        """Equally many blocks each. Spare ones go to early stages, since the last has the head."""
        blocks = len(self.layers) - 2
        return tuple(1 - (-blocks * stage // stages) for stage in range(1, stages))

    def gradients(self) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}

    def keep_only(self, stages: Iterable[nn.Module]) -> None:
        """Frees the weights of other ranks."""
        kept = {weight for stage in stages for weight in stage.parameters()}
        for weight in set(self.model.parameters()) - kept:
            weight.data = torch.empty(0, dtype=weight.dtype)


def shared_weights(stages: Sequence[nn.Module], ranks: Sequence[int]) -> list[nn.Parameter]:
    """Those that stages on different ranks read."""
    readers: dict[nn.Parameter, set[int]] = {}
    for stage, rank in zip(stages, ranks, strict=True):
        for weight in stage.parameters():
            readers.setdefault(weight, set()).add(rank)
    return [weight for weight, owners in readers.items() if len(owners) > 1]


def _with_contiguous_gradient(tensor: Tensor) -> Tensor:
    """The gradient of a U-Net's skip is a slice, which the peer would fail to send."""
    if tensor.requires_grad and torch.is_grad_enabled():
        tensor = tensor.view_as(tensor)
        tensor.register_hook(lambda grad: grad if grad is None else grad.contiguous())
    return tensor
