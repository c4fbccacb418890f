"""The table of axis rules: its formulas, its names, and its agreement with numbers."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fxpipe.ir.axis_rules.axis_map import Reduction
from fxpipe.ir.axis_rules.einsum import Einsum
from fxpipe.ir.axis_rules.table import AXIS_RULES, rule_for
from fxpipe.ir.graph import AtenCall, InnerTensor
from fxpipe.opaque.taint.propagation import TAINT_RULES


def axis_map(rule, outputs, **inputs):
    """Applies a rule to a call whose tensors have these shapes."""
    arguments = {name: InnerTensor(0, shape, torch.float32) for name, shape in inputs.items()}
    results = tuple(InnerTensor(1, shape, torch.float32) for shape in outputs)
    return rule.axis_map(AtenCall("mylib::op", arguments, tuple(arguments.values()), results))


def test_an_einsum_labels_the_axes_that_every_result_keeps():
    found = axis_map(Einsum("x: ... k, w: n k -> ... n"), [(2, 3, 5)], x=(2, 3, 4), w=(5, 4))
    assert found.inputs == ((-2, -1, None), ("n", None))
    assert found.outputs == ((-2, -1, "n"),)


def test_an_einsum_keeps_whole_what_one_result_reduces_in_an_unstated_way():
    formula, shapes = "x: b d -> b d, d", [(2, 3), (3,)]
    assert axis_map(Einsum(formula), shapes, x=(2, 3)).inputs == ((None, "d"),)
    summed = axis_map(Einsum(formula, reduce={"b": Reduction.SUM}), shapes, x=(2, 3))
    assert (summed.inputs, summed.reductions) == ((("b", "d"),), {"b": Reduction.SUM})


def test_an_einsum_broadcasts_inputs_and_keeps_unnamed_ones_whole():
    rule = Einsum("x: b d, scale: b d, shift: b d -> b d")
    found = axis_map(rule, [(2, 3)], x=(2, 3), scale=(1, 3), shift=(3,), other=(2, 3))
    assert found.inputs == (("b", "d"), (None, "d"), ("d",), (None, None))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("b d -> b d", "is not a formula like"),
        ("x: b d", "is not a formula like"),
        ("x: b b -> b", "the same label"),
        ("x: d -> b d", "mylib::op has a tensor of 2 axes where"),
        ("x: b d -> b d, b", "mylib::op returns 1 tensors"),
    ],
)
def test_a_formula_that_does_not_fit_is_refused(formula, message):
    with pytest.raises(ValueError, match=message):
        axis_map(Einsum(formula), [(2, 3)], x=(2, 3))


def test_a_custom_operator_gets_no_rule_by_its_name_or_tags():
    library = torch.library.Library("lookalike", "FRAGMENT")
    library.define("gelu(Tensor x) -> Tensor", tags=[torch.Tag.pointwise])
    assert rule_for(torch.ops.lookalike.gelu.default) is None


def test_each_aten_rule_names_an_operator():
    for key in (*AXIS_RULES.entries, *TAINT_RULES.entries):
        namespace, name = key.split("::")
        if namespace == "aten":
            assert hasattr(torch.ops.aten, name) or hasattr(torch.ops.aten, f"{name}_")


def test_each_aten_rule_names_an_argument_of_its_operator():
    for key, rule in AXIS_RULES.entries.items():
        namespace, name = key.split("::")
        if namespace == "aten" and rule.argument_names:
            packet = getattr(torch.ops.aten, name)
            schemas = (getattr(packet, overload)._schema for overload in packet.overloads())
            names = {argument.name for schema in schemas for argument in schema.arguments}
            assert rule.argument_names & names, key


@pytest.mark.slow
def test_rules_agree_with_numbers_on_a_sample_of_torchs_operators():
    pytest.importorskip("expecttest")
    command = [sys.executable, "-m", "tests.ir.operator_oracle", "--samples=2", "--share=0.1"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "for 0 calls" not in done.stdout
