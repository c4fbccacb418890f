"""Rows, images and documents stay apart where they can, and the result never changes."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe.lazy.division.divide import divide, divide_each
from fxpipe.lazy.division.linearity import is_linear
from fxpipe.lazy.recording.recorder import LazyRecorder
from fxpipe.lazy.regions import shape_of
from tests.compare import assert_close
from tests.lazy.division.sequential import SequentialEvaluator, check_division

WIDTH, WORDS, IMAGE = 6, 11, 0


class Layers(nn.Module):
    """Has some layers, and runs the function that it is given."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.a, self.b, self.c, self.vision = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, *args):
        return self.function(self, *args)

    def attend(self, x, mask=None):
        q, k, v = (layer(x)[:, None] for layer in (self.a, self.b, self.c))
        return x + F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)[:, 0]

    def loss(self, x, labels):
        return F.cross_entropy(self.head(x).flatten(0, -2), labels.flatten())


def rows_seen_by(division, module):
    """For each micro-batch, the positions that a layer computes, over all of its calls."""
    return [
        sum(
            torch.Size(shape_of(step.sliced.outputs[0])[:-1]).numel()
            for step in microbatch.steps
            if step.call.module == module
        )
        for microbatch in division.microbatches
    ]


def by_masked_scatter(m, x, is_image, images):
    return x.masked_scatter(is_image[..., None], torch.cat([m.vision(each) for each in images]))


def by_assignment(m, x, is_image, images):
    x = x.clone()
    x[is_image] = m.vision(torch.cat(images))
    return x


def by_a_loop_over_rows(m, x, is_image, images):
    features = m.vision(torch.cat(images)).split(is_image.sum(1).tolist())
    rows = zip(x, features, strict=True)
    return torch.stack([torch.cat([own, row[len(own) :]]) for row, own in rows])


def through_a_permutation(m, x, is_image, images):
    patches = torch.cat(images)
    order = torch.randperm(len(patches), generator=torch.Generator().manual_seed(0)).to(x.device)
    return x.masked_scatter(is_image[..., None], m.vision(patches[order])[order.argsort()])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "merge", [by_masked_scatter, by_assignment, by_a_loop_over_rows, through_a_permutation]
)
def test_images_go_with_the_rows_that_use_them(merge, seed, device):
    draw = random.Random(seed)
    sizes = [[draw.randint(1, 3) for _ in range(draw.randint(0, 2))] for _ in range(7)] + [[2]]
    patches = torch.tensor([sum(row) for row in sizes])
    ids = torch.randint(1, WORDS, (8, 9)).masked_fill(torch.arange(9) < patches[:, None], IMAGE)

    def forward(m, ids, pixels, lengths):
        x = merge(m, m.embed(ids), ids == IMAGE, pixels.split(lengths.tolist()))
        return m.loss(m.attend(x), ids)

    lengths = torch.tensor([size for row in sizes for size in row])
    pixels = torch.randn(int(lengths.sum()), WIDTH)
    division = check_division(Layers(forward), device, ids, pixels, lengths)
    assert rows_seen_by(division, "vision") == patches.view(4, 2).sum(1).tolist()
    assert division.repeated == 0


def packed(m, ids, documents):
    mask = (documents[:, :, None] == documents[:, None, :]).tril()[:, None]
    return m.loss(m.attend(m.attend(m.embed(ids), mask), mask), ids)


def numbered(lengths):
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))


def test_a_packed_row_divides_into_documents_of_about_equal_work(device):
    documents = numbered([1, 2, 8, 3, 5, 4, 4, 5])[None]
    division = check_division(Layers(packed), device, torch.randint(WORDS, (1, 32)), documents)
    assert rows_seen_by(division, "head") == [8, 8, 8, 8]
    assert division.most == 8


def test_too_few_packed_rows_are_cut_into_documents(device):
    documents = torch.stack([numbered([12]), numbered([4, 4, 4])])
    division = check_division(Layers(packed), device, torch.randint(WORDS, (2, 12)), documents)
    assert rows_seen_by(division, "head") == [12, 4, 4, 4]


def test_one_causal_row_stays_whole(device):
    model = Layers(lambda m, ids: m.loss(m.attend(m.embed(ids)), ids))
    division = check_division(model, device, torch.randint(WORDS, (1, 12)))
    assert len(division.microbatches) == 1
    assert "one row" in division.obstacle


def two_towers(m, x, y):
    scores = m.b(m.a(x).tanh()) @ m.vision(m.c(y).tanh()).T
    return F.cross_entropy(scores, torch.arange(len(x), device=x.device))


def joined_on_the_batch_axis(m, x, y):
    first, second = m.b(torch.cat([m.a(x), y]).tanh()).chunk(2)
    return (m.c(first) - second).square().mean()


def rows_on_the_second_axis(m, x, y):
    steps = torch.stack([x, y, x * y])
    return m.b(m.a(steps).cumsum(0)).square().mean()


def with_a_balancing_loss(m, x, y):
    gates = m.a(x).softmax(-1)
    return m.c(m.b(y) * gates).square().mean() + gates.mean(0).square().sum()


def with_chosen_rows(m, x, y):
    return m.b(m.a(x).tanh()[y[:, 0] > y[:, 0].min()]).square().mean()


@pytest.mark.parametrize(
    "function",
    [
        two_towers,
        joined_on_the_batch_axis,
        rows_on_the_second_axis,
        with_a_balancing_loss,
        with_chosen_rows,
    ],
)
def test_rows_are_found_and_no_layer_is_repeated(function, device):
    division = check_division(Layers(function), device, *torch.randn(2, 8, WIDTH))
    assert (len(division.microbatches), division.repeated) == (4, 0)


def test_mixing_before_a_layer_is_named(device):
    def forward(m, x):
        hidden = m.b(m.a(x))
        return m.c(hidden - hidden.mean(0)).square().mean()

    division = check_division(Layers(forward), device, torch.randn(8, WIDTH))
    assert len(division.microbatches) == 1
    assert f"test_divide.py:{forward.__code__.co_firstlineno + 2}" in division.obstacle


def test_micro_batches_that_share_a_random_value_draw_it_alike(device):
    def forward(m, x):
        return m.c(m.b(x * 0) * 0 + F.dropout(m.embed.weight[0], 0.5))

    model, x = Layers(forward).to(device), torch.randn(8, WIDTH, device=device)
    evaluator = SequentialEvaluator(device, 4, [8])
    recorder = LazyRecorder(model, evaluator.device, evaluator)
    with recorder.recording():
        output = model(x)
    evaluator.compute(recorder.alive())
    recorder.finish()
    assert len(evaluator.divisions[0].microbatches) == 4
    assert_close(output, output[:1].expand_as(output))


@pytest.mark.parametrize(
    ("finish", "linear"), [(lambda loss: loss / 3 + 1, True), (torch.log, False)]
)
def test_a_loss_is_linear_if_the_tail_only_scales_and_adds(finish, linear, device):
    model = Layers(lambda m, ids: finish(m.loss(m.embed(ids), ids))).to(device)
    recorder = LazyRecorder(model, torch.device(device), SequentialEvaluator(device, 4, [8]))
    with recorder.recording():
        loss = model(torch.randint(WORDS, (8, 5), device=device))
    value = recorder.value_of(loss)
    assert is_linear(divide([value], 4, [8]), value) == linear


def test_several_batches_get_micro_batches_of_their_own(device):
    model = Layers(lambda m, ids: m.loss(m.attend(m.embed(ids)), ids)).to(device, torch.float64)
    batches = [torch.randint(WORDS, shape, device=device) for shape in [(1, 9), (4, 3), (1, 5)]]
    evaluator = SequentialEvaluator(device, 2, [])
    recorder = LazyRecorder(model, evaluator.device, evaluator)
    with recorder.recording():
        losses = [model(ids) for ids in batches]
        total = sum(losses)
    each = [
        ([recorder.value_of(loss)], 2, [len(ids)])
        for loss, ids in zip(losses, batches, strict=True)
    ]
    result = recorder.value_of(total)
    division = divide_each(each, [result])
    assert is_linear(division, result)
    evaluator.run(division, [result])
    assert rows_seen_by(division, "head") == [9, 6, 6, 5]
    assert_close(result.tensor, sum(model(ids) for ids in batches))
