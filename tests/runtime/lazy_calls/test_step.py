"""The pipeline's interface, for calls that run lazily."""

import pytest
import torch
from torch import nn

from fxpipe import GradScaler
from tests.compare import (
    assert_close,
    assert_same_state,
    assert_same_weights,
    check_call,
    import_package,
    on,
    split,
)
from tests.runtime.lazy_calls.models import (
    Augmented,
    Captioner,
    Chatty,
    Decoder,
    Matcher,
    check_lazy_step,
    is_lazy,
)

pytestmark = pytest.mark.usefixtures("lazily")


class WithLogits(Captioner):
    def score(self, x, ids, mask=None):
        logits = self.logits(x)
        return {"loss": logits.square().mean(), "logits": logits}


def test_the_output_can_be_back_propagated_or_only_read(device):
    pipe, twin = split(WithLogits().double(), device, microbatches=3)
    batch = on(device, Captioner.batch())
    check_call(pipe, twin, loss_fn=lambda out: out["logits"].sin().mean(), **batch)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            check_call(pipe.eval(), twin.eval(), **batch)
        assert pipe.plan.microbatches == 3 and not pipe.plan.backward


def test_train_step_does_not_gather_an_output_that_it_drops():
    pipe, _ = split(WithLogits().double(), microbatches=4, schedule="1f1b")
    pipe.train_step(**Captioner.batch())
    assert pipe.instructions().mode.name == "FUSED"
    assert not any("forward pass without gradients" in note for note in pipe.plan.notes)


def test_a_failed_call_leaves_the_model_as_it_was():
    class Failing(Chatty):
        def forward(self, ids, fails=False):
            self.calls += 1
            loss = super().forward(ids)
            assert not fails, "as asked"
            return loss

    model = Failing().double()
    model.register_buffer("calls", torch.zeros(()))
    pipe, twin = split(model, microbatches=4)
    check_lazy_step(pipe, twin, Failing.batch())
    with pytest.raises(AssertionError, match="as asked"):
        pipe.train_step(**Failing.batch(), fails=True)
    assert len(pipe.history) == 1
    check_lazy_step(pipe, twin, Failing.batch())


def test_a_test_for_overflow_costs_overlap_only_once_it_has_found_some():
    class Guarded(Decoder):
        def forward(self, ids, scale):
            x = self.layers[2](self.embed(ids))
            if not (x * scale).isfinite().all():
                x = x.clamp(-0.5, 0.5)
            return self.score(x, ids)

    pipe, twin = split(Guarded().double(), microbatches=4)
    check_lazy_step(pipe, twin, dict(Decoder.batch(), scale=1.0))
    assert not any("turns" in note for note in pipe.plan.notes)
    check_lazy_step(pipe, twin, dict(Decoder.batch(), scale=float("inf")))
    assert any("2 turns" in note and "test_step.py" in note for note in pipe.plan.notes)


def test_autocast_and_a_scaled_loss(device):
    pipe, twin = split(Captioner(), device, microbatches=4)
    batch, kind = on(device, Captioner.batch(), torch.float32), torch.device(device).type
    scaler = GradScaler(kind, init_scale=8.0)
    with torch.autocast(kind, torch.bfloat16):
        expected = twin(**batch)
        found = pipe.train_step(**batch, loss_scale=scaler)
    (8 * expected).backward()
    assert_close(found, expected, tolerance=0.01)
    assert_same_state(pipe, twin, tolerance=0.05)


@pytest.mark.parametrize("kind", [Captioner, Augmented, Matcher])
def test_verify_compares_every_module(kind):
    model = kind().double()
    model.head = nn.Sequential(nn.Dropout(0.5), model.head)
    pipe, _ = split(model, microbatches=4)
    report = pipe.verify(**kind.batch())
    assert report.modules > 12 and report.largest_error < 1e-9
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_recorded_step_has_every_stage_run_every_microbatch():
    pipe, _ = split(Captioner().double(), microbatches=4, schedule="1f1b")
    with pipe.record() as recording:
        pipe.train_step(**Captioner.batch())
    assert recording.plan is pipe.plan
    assert [len(step) for lane in recording.lanes for step in lane.steps] == [8, 8, 8]


def test_compile_says_that_it_does_not_apply():
    pipe, twin = split(Captioner().double(), microbatches=4, compile=True)
    check_lazy_step(pipe, twin, Captioner.batch())
    assert any("compile=True does not apply" in note for note in pipe.plan.notes)


def test_a_checkpoint_loads_into_a_lazy_pipeline(tmp_path):
    (pipe, twin), (other, _) = (split(Captioner().double(), microbatches=4) for _ in range(2))
    for each in (pipe, other):
        each.train_step(**Captioner.batch())
    pipe.save(tmp_path)
    other.load(tmp_path)
    other.zero_grad()
    assert_same_weights(other, twin)
    check_lazy_step(other, twin, Captioner.batch())


def test_an_export_uses_the_static_trace(tmp_path):
    class Scattered(Decoder):
        def forward(self, ids, patches):
            features = self.layers[0](patches)
            return self.score(self.embed(ids).masked_scatter(ids[..., None] == 19, features), ids)

    pipe, twin = split(Scattered().double(), microbatches=4)
    ids = Decoder.batch()["ids"].index_fill(1, torch.tensor([1, 2]), 19)
    batch = dict(ids=ids, patches=torch.randn(6, 2, 8, dtype=torch.float64))
    check_lazy_step(pipe, twin, batch)
    assert is_lazy(pipe)
    assert_close(import_package(pipe.export(tmp_path)).load()(**batch), twin(**batch))
