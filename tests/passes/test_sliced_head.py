"""A sliced head is as exact as the whole one, and takes infinities as it does."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe.passes import sliced_head
from fxpipe.passes.tensor_parallel.collectives import TensorGroup, VocabParallelCrossEntropy
from tests.compare import check_step, on, split

WIDTH, SLICE = 16, sliced_head.MIN_SLICE_ROWS


class Classifier(nn.Module):
    def __init__(self, slices=2, finish=lambda model, logits: logits):
        super().__init__()
        self.first, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, slices * SLICE)
        self.finish = finish

    def forward(self, x, labels):
        logits = self.finish(self, self.head(self.first(x)))
        return F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), labels)


def batch(classes=SLICE, rows=12):
    return torch.randn(rows, WIDTH, dtype=torch.float64), torch.randint(classes, (rows,))


def loss(output):
    return output


def slices(pipe):
    (variant,) = pipe._engine.program_cache._programs.values()
    return sum(node.target is sliced_head.score for node in variant.program.body)


def error(found, exact):
    return float((found.double().cpu() - exact.cpu()).norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("trained", [False, True])
def test_the_error_is_at_most_four_times_the_unsplit_models(dtype, trained, device):
    """GPT-2's head favours few classes, and its rows share a large part. That part cancels in the
    gradient only as far as the probabilities add up to 1."""
    model = Classifier(slices=8)
    if trained:
        model.head.weight.data.mul_(12)[:, 0] -= 20
        model.first.bias.data[0] = 5
    pipe, twin = split(model.to(dtype), device, 2, microbatches=2)
    exact, (x, labels) = copy.deepcopy(twin).double(), on(device, batch(8 * SLICE, 32), dtype)
    exact(x.double(), labels).backward()
    twin(x, labels).backward()
    pipe.train_step(x, labels)
    assert slices(pipe) == 8
    weights = model.named_parameters(), twin.parameters(), exact.parameters()
    for (name, ours), theirs, right in zip(*weights, strict=True):
        assert error(ours.grad, right.grad) <= 4 * error(theirs.grad, right.grad), name


@pytest.mark.parametrize("ban", [-math.inf, torch.finfo(torch.float64).min])
@pytest.mark.parametrize("allowed", range(3))
def test_whole_slices_may_be_banned_under_a_temperature(ban, allowed, device):
    model = Classifier(3, lambda model, logits: logits / 0.07).double()
    model.head.bias.data[torch.arange(3 * SLICE) // SLICE != allowed] = ban
    pipe, twin = split(model, device, 2, microbatches=2)
    x, labels = on(device, batch())
    check_step(pipe, twin, x, labels + allowed * SLICE, loss_fn=loss)
    assert slices(pipe) == 3


def test_a_bias_that_is_written_later_keeps_the_head_whole(device):
    def decay(model, logits):
        with torch.no_grad():
            model.head.bias.mul_(0.5)
        return logits

    pipe, twin = split(Classifier(finish=decay).double(), device, 2)
    check_step(pipe, twin, *on(device, batch()), loss_fn=loss)
    assert slices(pipe) == 0


def test_logits_that_the_loss_also_reads_keep_the_head_whole(device):
    class Penalised(Classifier):
        def forward(self, x, labels):
            logits = self.head(self.first(x))
            return F.cross_entropy(logits, labels) + logits.logsumexp(-1).mean()

    pipe, twin = split(Penalised().double(), device, 2)
    check_step(pipe, twin, *on(device, batch()), loss_fn=loss)
    assert slices(pipe) == 0


def test_features_that_are_written_after_the_loss_still_get_slices(device):
    class Reusing(Classifier):
        def forward(self, x, labels):
            features = self.first(x)
            return F.cross_entropy(self.head(features), labels) + features.mul_(2).mean()

    model = Reusing().double()
    model.head.weight.requires_grad_(False)
    pipe, twin = split(model, device, 2)
    check_step(pipe, twin, *on(device, batch()), loss_fn=loss)
    assert slices(pipe) == 2


def test_reshaping_a_number_of_tokens_that_depends_on_data_keeps_the_head_whole(device):
    class Selecting(Classifier):
        def forward(self, x, labels):
            chosen = labels % 2 == 0
            logits = self.head(self.first(x)[chosen])
            return F.cross_entropy(logits.view(-1, 2 * SLICE), labels[chosen])

    pipe, twin = split(Selecting().double(), device, 2)
    check_step(pipe, twin, *on(device, batch(rows=32)), loss_fn=loss)
    assert slices(pipe) == 0


def test_a_bias_that_is_broadcast_keeps_the_head_whole(device):
    model = Classifier()
    model.head.bias = nn.Parameter(torch.ones(1))
    pipe, twin = split(model.double(), device, 2)
    check_step(pipe, twin, *on(device, batch()), loss_fn=loss)
    assert slices(pipe) == 0


class Stacked(TensorGroup):
    """Both tensor ranks at once: a tensor's first rows are one's, and its last the other's."""

    def all_reduce(self, x, largest=False):
        halves = x.unflatten(-2, (2, -1))
        joined = halves.amax(-3) if largest else halves.sum(-3)
        return torch.cat([joined, joined], -2)

    def local_ids(self, ids, count):
        parts = (
            TensorGroup(2, rank).local_ids(half, count) for rank, half in enumerate(ids.chunk(2))
        )
        return tuple(map(torch.cat, zip(*parts, strict=True)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("banned", [False, True])
def test_a_vocabulary_split_over_tensor_ranks_is_as_exact(dtype, banned):
    def parallel(logits, labels, reduction):
        cross_entropy = VocabParallelCrossEntropy(Stacked(2, 0), -100, reduction, logits.dtype)
        return cross_entropy(torch.cat(logits.chunk(2, 1)), labels.repeat(2))

    def run(cross_entropy, logits):
        logits = logits.clone().requires_grad_()
        losses = cross_entropy(logits, labels, reduction="none")
        (logits.grad,) = torch.autograd.grad(losses, logits, torch.ones_like(losses))
        return losses.detach()[: len(labels)], logits.grad, logits.grad.double().sum(-1)

    logits, labels = (torch.randn(16, 2 * SLICE) * 3 - 100).to(dtype), batch(rows=16)[1]
    if banned:
        logits[:, SLICE:] = -math.inf
    exact, theirs = run(F.cross_entropy, logits.double()), run(F.cross_entropy, logits)
    for found, usual, right in zip(run(parallel, logits), theirs, exact, strict=True):
        assert error(found, right) <= 4 * error(usual, right)
