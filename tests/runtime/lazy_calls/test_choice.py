"""Which calls run lazily, and that deciding it leaves no mark."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from fxpipe.runtime.lazy.switch import lazy_execution
from fxpipe.runtime.lazy_calls import choice
from tests.compare import assert_close, check_step, split, square
from tests.runtime.lazy_calls.models import (
    LAZY_MODELS,
    Captioner,
    Chatty,
    Decoder,
    Packed,
    check_lazy_step,
    is_lazy,
    seed,
)


@pytest.fixture
def rehearsals(monkeypatch):
    made, rehearse = [], choice.rehearse
    monkeypatch.setattr(choice, "rehearse", lambda *args: made.append(0) or rehearse(*args))
    return made


class Stack(nn.Module):
    """Three layers, with `between(self, x)` after the first."""

    def __init__(self, between, extra=None):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(4, 4) for _ in range(3))
        self.between, self.extra = between, extra
        self.double()

    def forward(self, x):
        return self.third(self.second(self.between(self, self.first(x))).tanh())


def rows(count=8):
    return torch.randn(count, 4, dtype=torch.float64)


@pytest.mark.parametrize("kind", LAZY_MODELS)
def test_a_model_whose_trace_cannot_overlap_gets_its_microbatches(kind, device, rehearsals):
    pipe, twin = split(kind().double(), device, microbatches=4)
    for _ in range(3):
        check_lazy_step(pipe, twin, kind.batch())
    assert is_lazy(pipe)
    assert (pipe.traces, len(rehearsals)) == (1, 1)


def test_a_model_that_traces_well_is_never_rehearsed(rehearsals):
    pipe, twin = split(Decoder().double(), microbatches=4)
    check_lazy_step(pipe, twin, Decoder.batch())
    assert not is_lazy(pipe) and not rehearsals


class Scatters(Stack):
    def __init__(self):
        super().__init__(None)

    def forward(self, x, mask):
        placed = x.masked_scatter(mask[:, None], self.first(x[mask.argsort(descending=True)]))
        return self.third(self.second(placed).tanh())


def test_tracing_stops_at_a_scatter_of_activations():
    pipe, twin = split(Scatters(), loss_fn=square, microbatches=2)
    check_step(pipe, twin, rows(), torch.arange(8) % 3 > 0, loss_fn=square)
    assert "places activations by a mask" in pipe.plan.notes[0]
    assert pipe.plan.microbatches == 2


def test_tracing_stops_before_it_probes_a_call_at_full_size():
    class Tower(nn.Linear):
        def forward(self, pixels, sizes):
            return super().forward(torch.stack([p.mean(0) for p in pixels.split(sizes.tolist())]))

    class Sees(Stack):
        def forward(self, pixels, sizes):
            return super().forward(self.extra(pixels, sizes))

    pipe, twin = split(Sees(lambda _, x: x, Tower(4, 4)), loss_fn=square, microbatches=2)
    check_step(pipe, twin, rows(2**19), torch.full([4], 2**17))
    assert "at full size" in pipe.plan.notes[0]


def test_tracing_goes_on_past_a_scatter_if_the_recorder_refuses():
    pipe, twin = split(Scatters(), loss_fn=square)
    pipe.second.register_full_backward_hook(lambda *_: None)
    check_step(pipe, twin, rows(), torch.arange(8) % 3 > 0, loss_fn=square)
    assert not is_lazy(pipe) and pipe.instructions()


def test_a_scatter_in_the_loss_does_not_stop_tracing():
    def loss_fn(output):
        return square(torch.zeros_like(output).masked_scatter(output > 0, output))

    pipe, twin = split(Stack(lambda _, x: x), loss_fn=loss_fn, microbatches=4)
    check_step(pipe, twin, rows(), loss_fn=loss_fn)
    assert not is_lazy(pipe) and pipe.plan.microbatches == 4


def test_a_rehearsal_prints_stores_and_draws_nothing(capsys, lazily):
    class Noisy(Chatty):
        def forward(self, ids):
            self.history.append((random.random(), np.random.rand(), torch.rand(()).item()))
            return super().forward(ids)

    pipe, twin = split(Noisy().double(), microbatches=2)
    batch = Noisy.batch()
    for model in (twin, pipe.train_step):
        seed(1)
        random.seed(1)
        model(**batch)
    first, second = capsys.readouterr().out.splitlines()
    assert first == second
    assert pipe.history == [twin.history[0], pytest.approx(twin.history[1])]


def test_a_line_of_a_log_file_is_written_once(tmp_path):
    def log(self, x):
        with (tmp_path / "log").open("a") as file:
            file.write("step\n")
        return x

    pipe, twin = split(Stack(log), microbatches=4, loss_fn=square)
    check_step(pipe, twin, rows())
    assert (tmp_path / "log").read_text() == 2 * "step\n"  # one is the twin's
    assert pipe.plan.microbatches == 4


def writes_to_an_activations_array(self, x):
    other = self.second(x).detach()
    other.numpy()[:, 0] = 0
    return x + other


def writes_to_a_weights_array(self, x):
    self.second.weight.detach().numpy()[0] = 0
    return x


def reads_an_array_after_a_write(self, x):
    other = self.second(x).detach()
    array = other.numpy()
    other.mul_(2)
    return x + torch.from_numpy(array)


def reads_a_constants_array_after_a_write(self, x):
    total = torch.zeros(x.shape, dtype=x.dtype)
    array = total.numpy()
    total += x.detach()
    return x + torch.from_numpy(array)


def uses_a_thread(self, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(self.second, x).result()


@pytest.mark.parametrize(
    "between",
    [
        writes_to_an_activations_array,
        writes_to_a_weights_array,
        reads_an_array_after_a_write,
        reads_a_constants_array_after_a_write,
        uses_a_thread,
    ],
)
def test_what_a_recording_cannot_follow_runs_another_way(between):
    pipe, twin = split(Stack(between), loss_fn=square)
    for count in (8, 6):
        check_step(pipe, twin, rows(count))
    assert any("cannot be recorded at each call either" in note for note in pipe.plan.notes)


class KeepsThePeak(nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))
        self.threshold = threshold

    def forward(self, x):
        if x.abs().max() > self.threshold:
            self.peak = self.peak + x.detach().max()
        return x


@pytest.mark.parametrize("threshold", [0, 100], ids=["always", "in no probe"])
def test_a_module_that_reads_a_value_may_assign_to_its_buffer(threshold, lazily):
    model = Stack(lambda self, x: self.extra(x), KeepsThePeak(threshold))
    pipe, twin = split(model, loss_fn=square, microbatches=2)
    for scale in (1, 1e4, 1):
        check_step(pipe, twin, scale * rows())
    assert pipe.extra.peak > 100


def test_a_lazy_tensor_has_the_type_of_a_tensor(lazily):
    def doubles_tensors(self, x):
        return 2 * x if len(x) == 6 and type(x) is torch.Tensor else x

    pipe, twin = split(Stack(doubles_tensors), loss_fn=square, microbatches=2)
    for count in (8, 6):
        check_step(pipe, twin, rows(count))
    assert is_lazy(pipe) and "type" not in globals()


def test_a_loop_over_the_documents_of_a_row_is_divided(device):
    class Loops(Packed):
        def forward(self, ids, positions):
            x, starts = self.embed(ids), (positions[0] == 0).nonzero()[1:, 0].tolist()
            for layer in self.layers:
                x = torch.cat([layer(each, None, True) for each in x.tensor_split(starts, 1)], 1)
            return nn.functional.cross_entropy(self.head(x)[0], ids[0])

    pipe, twin = split(Loops().double(), device, microbatches=4)
    for _ in range(2):
        check_lazy_step(pipe, twin, Packed.batch())


def test_a_first_row_with_one_document_does_not_settle_it(rehearsals):
    pipe, twin = split(Packed().double(), microbatches=4)
    for _ in range(4):
        check_lazy_step(pipe, twin, Packed.batch(documents=1), microbatches=1)
    assert not is_lazy(pipe) and len(rehearsals) == 2
    check_lazy_step(pipe, twin, Packed.batch())
    check_lazy_step(pipe, twin, Packed.batch(documents=2), microbatches=2)


@pytest.mark.parametrize("order", [("text", "pictures"), ("pictures", "text")])
def test_static_and_lazy_calls_share_a_placement(order):
    pipe, twin = split(Captioner().double(), microbatches=4)
    for name in order:
        check_lazy_step(pipe, twin, (Decoder if name == "text" else Captioner).batch())
        assert is_lazy(pipe) == (name == "pictures")


def test_a_run_whose_shapes_keep_ending_its_traces_settles():
    class Tiled(Stack):
        def forward(self, x):
            return super().forward(torch.stack([x[:, i] for i in range(x.shape[1])], 1))

    pipe, twin = split(Tiled(lambda self, x: x), microbatches=4, loss_fn=square)
    for length in range(2, 10):
        check_step(pipe, twin, torch.randn(8, length, 4, dtype=torch.float64))
        assert pipe.plan.microbatches == 4
    assert is_lazy(pipe) and pipe.traces == 4


def test_batch_norm_keeps_its_meaning_for_each_microbatch():
    model = Stack(lambda self, x: self.extra(x), nn.BatchNorm1d(4))
    pipe, twin = split(model, microbatches=2)
    x = rows()
    assert_close(pipe(x), torch.cat([twin(half) for half in x.chunk(2)]))
    assert not is_lazy(pipe)


def test_an_untraceable_model_whose_rows_mix_has_one_microbatch():
    def center(self, x):
        return (x - x.mean(0)) * np.random.uniform(1, 1)

    pipe, twin = split(Stack(center), microbatches=4, loss_fn=square)
    with pytest.warns(UserWarning, match=r"one micro-batch.*test_choice.py:\d+.* mixes"):
        check_step(pipe, twin, rows())
    assert is_lazy(pipe) and pipe.plan.microbatches == 1


def test_a_call_that_the_recorder_refuses_only_later_goes_to_the_last_resort():
    def differentiate(self, x):
        if np.random.uniform(1, 1) * len(x) < 8:
            x.sum().backward(retain_graph=True)
        return x

    pipe, twin = split(Stack(differentiate), microbatches=4, loss_fn=square)
    check_step(pipe, twin, rows(8))
    assert is_lazy(pipe)
    check_step(pipe, twin, rows(6))
    assert "runs a backward pass inside" in pipe.plan.notes[0]
    check_step(pipe, twin, rows(8))
    assert pipe.plan.microbatches == 4


def test_more_ranks_than_layers_are_placed_by_the_trace():
    def pairs(self, x):
        return x.sin().flatten()[torch.arange(x.numel()) ^ 1].view_as(x)

    pipe, twin = split(Stack(pairs), ranks=4, microbatches=4, loss_fn=square)
    check_step(pipe, twin, rows())
    assert is_lazy(pipe) and pipe.plan.microbatches == 4


def test_the_switch_forbids_and_forces_it(monkeypatch):
    with lazy_execution("never"):
        pipe, twin = split(Chatty().double(), microbatches=4)
        check_lazy_step(pipe, twin, Chatty.batch(), microbatches=1)
    monkeypatch.setenv("FXPIPE_LAZY", "always")
    pipe, twin = split(Decoder().double(), microbatches=4)
    check_lazy_step(pipe, twin, Decoder.batch())
    assert is_lazy(pipe) and pipe.traces == 0
    monkeypatch.setenv("FXPIPE_LAZY", "yes")
    with pytest.raises(ValueError, match="Choose from: auto, always, never"):
        pipe.train_step(**Decoder.batch())
