"""Models with foreign calls, and a way to compare their lazy runs with the unsplit model."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from fxpipe.lazy.foreign.target import ForeignTarget
from tests.compare import assert_close, assert_same_state, on
from tests.lazy.division.sequential import SequentialEvaluator, call_lazily

WIDTH, WORDS = 8, 13


class Stack(nn.Module):
    """An embedding, two blocks that `make_block` makes, and a head with its loss."""

    def __init__(self, make_block):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.mixers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.blocks = nn.ModuleList(make_block() for _ in range(2))

    def forward(self, ids, labels, *extra):
        x = self.embed(ids)
        for mixer, block in zip(self.mixers, self.blocks, strict=True):
            x = x + block(mixer(x), *extra)
        return self.loss(x.flatten(0, 1), labels.flatten())

    def loss(self, x, labels):
        return F.cross_entropy(self.head(x), labels)


class Calls(nn.Module):
    """A block that runs `function(weight, x, *extra)`."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, *extra):
        return self.function(self.weight, x, *extra)


def tokens(rows, length):
    """Ids and labels. Rows have different numbers of scored tokens, and the second has none."""
    ids, labels = torch.randint(WORDS, (2, rows, length))
    for row in range(rows):
        labels[row, : length if row == 1 else row % length] = -100
    return ids, labels


def offsets(lengths, device):
    return torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32)


def llama_batch(kind, step):
    lengths = torch.randint(2, 9, (5 + step,))
    if kind in ("dense", "padded"):
        ids = torch.randint(32, (len(lengths), 9 + step))
        mask = torch.arange(9 + step) < lengths[:, None] + 99 * (kind == "dense")
        return dict(input_ids=ids, labels=ids.masked_fill(~mask, -100), attention_mask=mask)
    ids = torch.randint(32, (1, lengths.sum()))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    batch = dict(input_ids=ids, labels=ids, position_ids=positions)
    if kind == "cu_seqlens":
        cu, longest = offsets(lengths.tolist(), "cpu"), int(lengths.max())
        batch |= dict(
            cu_seq_lens_q=cu, cu_seq_lens_k=cu, max_length_q=longest, max_length_k=longest
        )
    return batch


def twins(model, device="cpu", dtype=torch.float64):
    model = model.to(device, dtype)
    return model, copy.deepcopy(model)


def check(model, twin, *args, count=4, loss_of=lambda output: output, **kwargs):
    """One lazy step beside an unsplit one. Returns the divisions: one, unless Python has read."""
    weight = next(model.parameters())
    args, kwargs = on(weight.device, (args, kwargs), weight.dtype)
    evaluator = SequentialEvaluator(weight.device, count, [len([*args, *kwargs.values()][0])])
    model.zero_grad(), twin.zero_grad()
    found = loss_of(call_lazily(model, evaluator, *args, **kwargs))
    expected = loss_of(twin(*args, **kwargs))
    assert_close(found, expected)
    if torch.is_grad_enabled():
        found.backward()
        expected.backward()
        for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            if (mine.grad is None) != (theirs.grad is None):  # the runtime fills these in
                empty = mine if mine.grad is None else theirs
                empty.grad = torch.zeros_like(empty)
    assert_same_state(model, twin)
    return [division for division in evaluator.divisions if division.body]


def assert_overlaps(divisions, count=4):
    (division,) = divisions
    assert (len(division.microbatches), division.obstacle) == (count, None)
    assert division.repeated == 0
    return division


def foreign_names(calls):
    targets = (call.signature.target for call in calls)
    return [target.name for target in targets if isinstance(target, ForeignTarget)]
