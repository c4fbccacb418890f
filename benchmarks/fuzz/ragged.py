"""Blocks whose calls depend on the batch's values, for programs that run lazily.

The unmasked tokens of a row stand for its images or its documents: any number, at any places.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.fuzz.batches import Batch
from benchmarks.fuzz.blocks import Block


def _chosen(batch: Batch) -> Tensor:
    """A mask that leaves some rows empty."""
    return batch.mask & (batch.ids[:, :1] % 3 != 0)


def _assigned(block: Block, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    x = x.clone()
    x[_chosen(batch)] = block.layer(y[_chosen(batch)])
    return x


def _filled_by_row(block: Block, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    result = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    for row, count in enumerate(_chosen(batch).sum(1).tolist()):
        if count:
            result[row, :count] += block.layer(y[row, -count:]).cumsum(0)
    return x + result


def _padded_again(block: Block, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    rows = block.layer(y[batch.mask]).split(batch.mask.sum(1).tolist())
    padded = nn.utils.rnn.pad_sequence([row.softmax(0) for row in rows], batch_first=True)
    return x + F.pad(padded, (0, 0, 0, x.shape[1] - padded.shape[1]))


def _pooled(block: Block, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    rows = _chosen(batch).nonzero()[:, 0]
    totals = torch.zeros_like(x[:, 0]).index_add(0, rows, block.layer(y[_chosen(batch)]))
    return x + totals[:, None].tanh()


def _shuffled(block: Block, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    order = batch.ids.flatten().argsort(stable=True)
    return x + block.layer(y.flatten(0, 1)[order])[order.argsort()].view_as(x)


def _repeated(block: Block, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    each = block.layer(y.mean(1)).repeat_interleave(batch.mask.sum(1), dim=0)
    places = batch.mask.flatten().nonzero()[:, 0]
    return x.flatten(0, 1).index_copy(0, places, each).view_as(x)


def _documents(batch: Batch) -> Tensor:
    """The document of each token, were the rows packed into one."""
    starts = batch.ids % 3 == 0
    starts[:, 0] = True
    return starts.flatten().cumsum(0)


def _packed(attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Attention within the documents of one packed row."""

    def form(block: Block, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
        q, k = (t.flatten(0, 1)[None, None] for t in (block.layer(y), x))
        return x + attend(q, k, _documents(batch)).reshape(x.shape)

    return form


def _same(documents: Tensor) -> Tensor:
    return documents[:, None] == documents


def _by_document(q: Tensor, k: Tensor, documents: Tensor) -> Tensor:
    lengths = documents.unique_consecutive(return_counts=True)[1].tolist()
    pairs = zip(q.split(lengths, 2), k.split(lengths, 2), strict=True)
    return torch.cat([F.scaled_dot_product_attention(q, k, k, is_causal=True) for q, k in pairs], 2)


class Ragged(Block):
    FORMS: ClassVar = {
        "scattered": lambda block, x, y, batch: x.masked_scatter(
            _chosen(batch)[..., None], block.layer(batch.features[_chosen(batch)])
        ),
        "assigned": _assigned,
        "filled by row": _filled_by_row,
        "padded again": _padded_again,
        "pooled": _pooled,
        "shuffled": _shuffled,
        "repeated": _repeated,
        "packed, masked": _packed(
            lambda q, k, ids: F.scaled_dot_product_attention(q, k, k, _same(ids).tril())
        ),
        "packed, by hand": _packed(
            lambda q, k, ids: (q @ k.mT).masked_fill(~_same(ids), -torch.inf).softmax(-1) @ k
        ),
        "packed, split": _packed(_by_document),
    }


class Reading(Block):
    """Python reads a value that depends on the weights. None is close to a threshold."""

    FORMS: ClassVar = {
        "item": lambda block, x, y, batch: block.layer(x) / (1 + y.abs().mean().item()),
        "branch": lambda block, x, y, batch: block.layer(x) if y.sum() > 0.1234 else x + y,
        "numpy": lambda block, x, y, batch: (
            block.layer(x) + x.new_tensor(y.detach().cpu().numpy().mean(0))
        ),
        "selection": lambda block, x, y, batch: (
            x + block.layer(y)[y[..., 0] > 0.1234].sum(0).tanh()
        ),
    }


LAZY_BLOCKS: dict[type[Block], int] = {Ragged: 20, Reading: 4}
