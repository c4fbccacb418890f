"""The loss terms of a program. Each maps the output layer, a value and the batch to a scalar."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.fuzz.batches import CLASSES, IGNORED, WORDS, Batch
from benchmarks.fuzz.weights import WIDTH, Linear, Weights

_STEPS: dict[str, Callable[[Tensor], Tensor]] = {
    "plain": lambda logits: logits,
    "temperature": lambda logits: logits / 0.07,
    "sharp": lambda logits: logits * 300,
    "soft cap": lambda logits: torch.tanh(logits / 3) * 3,
}


class Head(nn.Module):
    """An output layer, whose bias may ban classes. `targets` are classes that make good labels."""

    def __init__(self, weights: Weights, classes: int) -> None:
        super().__init__()
        random = weights.random
        self.step = random.choice(["plain", *_STEPS])
        bias = nn.Parameter(weights.tensor(classes)) if random.random() < 0.6 else None
        self.layer = Linear(weights.parameter(classes, WIDTH, shared=0.5), bias)
        self.register_buffer("class_weights", weights.tensor(classes).abs() + 0.01)
        self.targets = list(range(classes)) if classes == WORDS else _near_edges(classes)
        if bias is not None and random.random() < 0.5:
            half = classes // 2
            banned = random.choice([slice(half + 2), slice(half - 2, None), slice(1, None, 2)])
            bias.data[banned] = random.choice([-math.inf, torch.finfo(bias.dtype).min, -1e4])
            if random.random() < 0.8:
                self.targets = [target for target in self.targets if bias[target] > -1e4]

    def forward(self, x: Tensor) -> Tensor:
        return _STEPS[self.step](self.layer(x))

    def extra_repr(self) -> str:
        return f"{self.step!r}, {len(self.class_weights)} classes"


def _near_edges(classes: int) -> list[int]:
    edges = range(0, classes + 1, CLASSES // 2)
    nearby = (edge + offset for edge in edges for offset in (-65, -1, 0, 1, 64))
    return [target for target in (*nearby, classes - 1) if 0 <= target < classes]


def _flat(head: Head, x: Tensor, batch: Batch, **options) -> Tensor:
    return F.cross_entropy(head(x).flatten(0, 1), batch.labels.flatten(), **options)


def _next_token(head: Head, x: Tensor, batch: Batch) -> Tensor:
    logits = head(x)[:, :-1].contiguous()
    return F.cross_entropy(logits.view(-1, logits.shape[-1]), batch.labels[:, 1:].reshape(-1))


def _z_loss(head: Head, x: Tensor, batch: Batch) -> Tensor:
    logits = head(x).flatten(0, 1)
    return F.cross_entropy(logits, batch.labels.flatten()) + logits.logsumexp(-1).mean() / 8


def _writes_after(head: Head, x: Tensor, batch: Batch) -> Tensor:
    """Changes the bias between the layer and its loss."""
    logits = head(x).flatten(0, 1)
    if head.layer.bias is not None:
        with torch.no_grad():
            head.layer.bias[::3] -= 0.5
    return F.cross_entropy(logits, batch.labels.flatten())


def _gathered(head: Head, x: Tensor, batch: Batch) -> Tensor:
    chosen = head(x).log_softmax(-1).gather(-1, batch.labels.clamp(min=0)[..., None])[..., 0]
    return -torch.where(batch.labels != IGNORED, chosen, 0).sum(1).mean()


def _contrastive(head: Head, x: Tensor, batch: Batch) -> Tensor:
    similarity = x[:, 0] @ x[:, -1].T
    return F.cross_entropy(similarity, torch.arange(x.shape[0], device=x.device))


Loss = Callable[[Head, Tensor, Batch], Tensor]

OF_LOGITS: dict[str, Loss] = {
    "mean": _flat,
    "sum": lambda head, x, batch: _flat(head, x, batch, reduction="sum") / 8,
    "class weights": lambda head, x, batch: _flat(head, x, batch, weight=head.class_weights),
    "smoothed": lambda head, x, batch: _flat(head, x, batch, label_smoothing=0.1),
    "masked": lambda head, x, batch: (
        _flat(head, x, batch, reduction="none") * batch.mask.flatten()
    ).mean(),
    "class 0 ignored": lambda head, x, batch: F.cross_entropy(
        head(x).flatten(0, 1), batch.labels.flatten().clamp(min=0), ignore_index=0
    ),
    "classes second": lambda head, x, batch: F.cross_entropy(head(x).transpose(1, 2), batch.labels),
    "last token": lambda head, x, batch: F.cross_entropy(head(x)[:, -1], batch.labels[:, -1]),
    "next token": _next_token,
    "z loss": _z_loss,
    "writes after": _writes_after,
    "gathered": _gathered,
}
OF_VALUES: dict[str, Loss] = {
    "every token": lambda head, x, batch: x.square().mean(),
    "first token": lambda head, x, batch: x[:, 0].square().mean(),
    "pooled": lambda head, x, batch: (x * batch.mask[..., None]).sum(1).square().mean(),
    "chosen": lambda head, x, batch: torch.where(batch.mask[..., None], x, 0).square().mean(),
    "per token": lambda head, x, batch: (x.square().sum(-1) * batch.mask).sum() / batch.mask.sum(),
    "not linear": lambda head, x, batch: (x.square().mean(-1) * batch.mask).mean().log1p(),
    "contrastive": _contrastive,
    "penalty": lambda head, x, batch: head.layer.weight.square().mean() + x[:, 1].mean(),
}
LOSSES = OF_LOGITS | OF_VALUES
