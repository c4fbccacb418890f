"""Passes run in the listed order, and each can be turned off and printed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe import make_plan
from fxpipe.passes.manager import PASS_NAMES, disabled, observing
from tests.compare import assert_close, assert_same_state, check_step, split, spread
from tests.ranks import on_ranks


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 4)
        self.double()

    def forward(self, x, labels):
        hidden = self.first(x)
        return F.cross_entropy(self.last(hidden * hidden.sigmoid()), labels)


def batch():
    return torch.randn(6, 4, dtype=torch.float64), torch.tensor([0, 1, -100, 3, -100, 2])


def checked_step(**options):
    pipe, twin = split(Classifier(), ranks=2, **options)
    check_step(pipe, twin, *batch(), loss_fn=lambda loss: loss)
    return pipe


def targets_after_each_pass():
    seen = {}

    def observe(name, trace):
        trace.lint()
        seen[name] = {node.target for node in trace.graph.nodes}

    with observing(observe):
        checked_step()
    return seen


def test_the_recorder_only_records_and_the_passes_follow_in_order():
    seen = targets_after_each_pass()
    assert [*seen, "tensor-parallel"] == ["record", *PASS_NAMES]
    assert F.silu in seen["fusions"] - seen["record"]
    assert torch.Tensor.div in seen["loss-means"] - seen["sliced-head"]


def test_an_environment_variable_turns_passes_off(monkeypatch):
    monkeypatch.setenv("FXPIPE_DISABLE_PASSES", "fusions, loss-means")
    seen = targets_after_each_pass()
    assert seen.keys().isdisjoint({"fusions", "loss-means"})
    assert seen["batch-axis"] == seen["record"]


def test_without_the_batch_axis_the_model_runs_as_one_microbatch():
    with disabled("batch-axis"):
        plan = checked_step().plan
        assert plan.microbatches == 1
        assert any("batch-axis pass is turned off" in note for note in plan.notes)


def test_the_graph_is_printed_after_the_named_passes(monkeypatch, capsys):
    monkeypatch.setenv("FXPIPE_PRINT_AFTER", "record,batch-axis")
    checked_step()
    _, recorded, divided = capsys.readouterr().err.split("=== fxpipe: after ")
    assert recorded.startswith("record") and "sigmoid(linear)" in recorded
    assert divided.startswith("batch-axis") and "sigmoid" not in divided
    assert "= linear(x, first.weight, first.bias)  # rows on axis 0" in divided


@pytest.mark.parametrize("variable", ["FXPIPE_DISABLE_PASSES", "FXPIPE_PRINT_AFTER"])
def test_an_unknown_name_is_refused_with_the_choices(variable, monkeypatch):
    monkeypatch.setenv(variable, "fusion")
    with pytest.raises(ValueError, match=rf"{variable} names 'fusion'.*fusions, sliced-head"):
        checked_step()


def test_tensor_ranks_are_refused_without_their_pass():
    options = dict(tensor_parallel=2, tp_plan={"first": "colwise", "last": "rowwise"})
    with disabled("tensor-parallel"), pytest.raises(ValueError, match="pass is turned off"):
        make_plan(Classifier(), batch(), devices="4xH100", **options)


def without_passes_on_two_replicas():
    x, labels = batch()
    with disabled("loss-means"):
        pipe, twin = spread(Classifier(), data_parallel=2)
        own = slice(2, None) if pipe.data_rank else slice(2)
        (expected := twin(x, labels)).backward()
        assert_close(pipe.train_step(x[own], labels[own]), expected)
        assert_same_state(pipe, twin)
    with disabled("batch-axis"), pytest.raises(ValueError, match="pass is turned off"):
        spread(Classifier(), data_parallel=2)[0].train_step(x[own], labels[own])


def test_replicas_need_the_batch_axis_but_not_the_split_means():
    on_ranks(2, without_passes_on_two_replicas)
