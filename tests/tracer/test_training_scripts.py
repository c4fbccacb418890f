"""What training scripts do: new shapes, checkpointing, and arguments that the model changes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxpipe.runtime.lazy.switch import lazy_execution
from tests.compare import assert_close, assert_same_state, check_step, split, square

WIDTH = 4
IMAGES = ((4, 2, 4, 6), (6, 2, 8, 6), (5, 2, 6, 10))


@pytest.fixture
def static_only():
    with lazy_execution("never"):
        yield


def noise(device, *shape):
    return torch.randn(*shape, dtype=torch.float64, device=device)


class Net(nn.Module):
    def __init__(self, first, body=None):
        super().__init__()
        self.first, self.body = first, body
        self.middle, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.double()

    def forward(self, x, *others):
        if self.body:
            return self.last(self.body(self, x, *others))
        return self.last(self.middle(self.first(x).flatten(2).mT))


class NeedsNumbers(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) * len({x.shape[2], x.shape[3]})


@pytest.mark.parametrize("kernel, traces", [(2, 1), (3, 2)], ids=["patches", "windows"])
def test_images_of_new_sizes_soon_need_no_new_trace(kernel, traces, device, static_only):
    model = Net(nn.Conv2d(2, WIDTH, kernel, stride=2))
    pipe, twin = split(model, device, 2, loss_fn=square, microbatches=2)
    for shape in IMAGES:
        check_step(pipe, twin, noise(device, *shape))
    assert pipe.traces == traces and pipe.plan.microbatches == 2


def test_symbols_for_an_image_are_given_up_if_a_module_fails_on_them(device, static_only):
    pipe, twin = split(Net(NeedsNumbers(2, WIDTH, 2, stride=2)), device, 2, loss_fn=square)
    check_step(pipe, twin, noise(device, *IMAGES[0]))
    assert not any("opaque" in note for note in pipe.plan.notes)


def test_halves_of_the_batch_in_a_loss_need_no_new_trace(device, static_only):
    def preference(output):
        chosen, rejected = output.sum(1).chunk(2)
        return F.softplus(rejected - chosen).mean()

    model = Net(nn.Linear(WIDTH, WIDTH), lambda net, x: net.middle(net.first(x)))
    pipe, twin = split(model, device, 2, loss_fn=preference, microbatches=2)
    for rows in (8, 6, 10):
        check_step(pipe, twin, noise(device, rows, WIDTH), loss_fn=preference)
    assert pipe.traces == 1 and pipe.plan.microbatches == 2


def test_a_modality_with_no_tokens_mixes_no_rows(device, static_only):
    def body(net, video, audio):
        return torch.cat([net.first(video), net.middle(audio)], 1)

    pipe, twin = split(Net(nn.Linear(WIDTH, WIDTH), body), device, loss_fn=square, microbatches=2)
    for rows in (6, 5):
        check_step(pipe, twin, noise(device, rows, 3, WIDTH), noise(device, rows, 0, WIDTH))
    assert pipe.plan.microbatches == 2 and not any("mixes" in note for note in pipe.plan.notes)


class CountsRows(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.stack([x.new_ones(1)] * len(x))


def test_the_module_that_fixes_another_inputs_rows_is_the_opaque_one(device, static_only):
    model = Net(CountsRows(WIDTH, WIDTH), lambda net, x, time: net.middle(x) * net.first(time))
    pipe, twin = split(model, device, 2, loss_fn=square, microbatches=2)
    for rows in (6, 5):
        check_step(pipe, twin, noise(device, rows, WIDTH), noise(device, rows, WIDTH))
    assert pipe.traces == 1 and pipe.plan.microbatches == 2
    assert any("first uses the batch size" in note for note in pipe.plan.notes)


def test_an_opaque_module_inside_a_checkpointed_call(device, static_only):
    def body(net, x):
        return checkpoint(lambda h: net.first(h.sin()), net.middle(x), use_reentrant=False)

    model = Net(CountsRows(WIDTH, WIDTH), body)
    pipe, twin = split(model, device, 2, loss_fn=square, microbatches=2)
    check_step(pipe, twin, noise(device, 6, WIDTH))
    assert pipe.plan.microbatches == 2


def test_what_escapes_a_reentrant_checkpoint_has_no_gradient(device, static_only):
    def body(net, x):
        shared = {}

        def block(h):
            shared["keys"] = net.first(h)
            shared["result"] = shared["keys"].sin() + h
            return shared["result"]

        h = checkpoint(block, net.middle(x), use_reentrant=True)
        return h * shared["keys"] + shared["result"]

    model = Net(nn.Linear(WIDTH, WIDTH), body)
    pipe, twin = split(model, device, 2, loss_fn=square, microbatches=2)
    check_step(pipe, twin, noise(device, 6, WIDTH))
    assert pipe.plan.microbatches == 2


class AddsFeatures(Net):
    """Called as a `SentenceTransformer` is."""

    def forward(self, features):
        features["tokens"] = self.middle(self.first(features.pop("x")))
        features.update(sentence=self.last(features["tokens"]).mean(1))
        return features


def test_a_dictionary_that_the_model_changes_costs_no_overlap(device):
    model = AddsFeatures(nn.Linear(WIDTH, WIDTH))
    pipe, twin = split(model, device, 2, microbatches=2)
    x = noise(device, 4, 3, WIDTH)
    mine, theirs = {"x": x}, {"x": x}
    assert pipe(mine) is mine and twin(theirs) is theirs
    assert_close(mine, theirs)
    for features in (mine, theirs):
        (features["sentence"].square().sum() + features["tokens"].sum()).backward()
    assert_same_state(model, twin)
    assert pipe.plan.microbatches == 2


@pytest.mark.parametrize("kind", ["DynamicCache", "StaticCache"])
def test_a_cache_that_is_passed_is_filled_and_costs_no_overlap(kind, device):
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=16, **sizes)
    model = transformers.LlamaForCausalLM(config)
    pipe, twin = split(model, device, 2, microbatches=2)
    options = {"max_cache_len": 8} if kind == "StaticCache" else {}
    mine, theirs = (getattr(transformers, kind)(config=config, **options) for _ in range(2))
    ids = torch.randint(16, (4, 5), device=device)
    pipe.train_step(input_ids=ids, labels=ids, past_key_values=mine)
    twin(input_ids=ids, labels=ids, past_key_values=theirs).loss.backward()
    assert_close(mine, theirs)
    assert_same_state(model, twin)
    assert pipe.plan.microbatches == 2
