"""The CPU plug-in is chosen by a fixed rule, and gives the answer of torch's default kernels."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fxpipe.ops import cpu
from fxpipe.ops.matmul import TORCH_KERNELS
from fxpipe.ops.plugin import kernels_for
from tests.compare import assert_close, check_call, check_step, split, square

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
ZEN_WITHOUT_BF16 = frozenset({"avx2", "avx512_f", "sse4a"})

needs_onednn = pytest.mark.skipif(
    not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()),
    reason="needs MKL and oneDNN",
)


@pytest.fixture
def plugin(monkeypatch):
    """A processor on which the plug-in replaces the kernels of every dtype."""
    monkeypatch.delenv("FXPIPE_CPU_KERNELS", raising=False)
    monkeypatch.setattr(cpu, "processor_features", lambda: ZEN_WITHOUT_BF16)
    monkeypatch.setattr(cpu, "_BLOCK", 1)


@needs_onednn
@pytest.mark.parametrize(
    "features, replaced",
    [
        ("avx2 sse4a", "bfloat16 float16"),
        ("avx512_f sse4a", "float32 bfloat16 float16"),
        ("avx512_f sse4a avx512_bf16", "float32 float16"),
        ("avx512_f", "bfloat16 float16"),
        ("avx512_f amx_bf16 avx512_fp16", ""),
        ("neon bf16 fp16_arith", ""),
        ("", ""),
    ],
)
def test_the_processors_features_decide_which_dtypes_change(
    features, replaced, plugin, monkeypatch
):
    monkeypatch.setattr(cpu, "processor_features", lambda: frozenset(features.split()))
    for name in ("float64", "float32", "bfloat16", "float16"):
        is_replaced = kernels_for(getattr(torch, name), on_cpu=True) is not TORCH_KERNELS
        assert is_replaced == (name in replaced.split()), name


@pytest.mark.parametrize("setting, is_on", [("0", False), ("1", True)])
def test_the_variable_turns_the_plugin_off(setting, is_on, plugin, monkeypatch):
    monkeypatch.setenv("FXPIPE_CPU_KERNELS", setting)
    assert (kernels_for(torch.bfloat16, on_cpu=True) is not TORCH_KERNELS) == is_on


@pytest.mark.slow
def test_nothing_imports_the_plugin_until_a_cpu_tensor_needs_it():
    script = """
import sys, torch
from fxpipe import auto_pipeline
from fxpipe.ops import compilable, plugin
assert plugin.kernels_for(torch.bfloat16, on_cpu=False) is plugin.TORCH_KERNELS
assert "fxpipe.ops.cpu" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv1d(4, 128, 3, padding=1), nn.Linear(128, 384)
        self.frozen = nn.Linear(128, 128).requires_grad_(False)
        self.matrix = nn.Parameter(torch.randn(128, 300) / 9)
        self.bias = nn.Parameter(torch.ones(300))

    def forward(self, x):
        q, k, v = self.up(self.conv(x).mT)[:, None].chunk(3, -1)
        x = F.scaled_dot_product_attention(q, k, v, is_causal=True) + q @ (k.mT @ v) / 64
        return torch.addmm(self.bias, self.frozen(x).flatten(0, 2), self.matrix)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_a_model_matches_on_the_plugin(dtype, schedule, plugin):
    model, x = Mixed().to(dtype), torch.randn(4, 4, 40, dtype=dtype)
    pipe, twin = split(model, ranks=2, loss_fn=square, microbatches=2, schedule=schedule)
    for _ in range(2):
        check_step(pipe, twin, x, tolerance=TOLERANCE[dtype])
    with torch.no_grad():
        check_call(pipe, twin, x, tolerance=TOLERANCE[dtype])


def test_a_model_matches_on_the_plugin_under_autocast(plugin):
    pipe, twin = split(Mixed(), ranks=2, loss_fn=square, microbatches=2)
    with torch.autocast("cpu", torch.bfloat16):
        check_step(pipe, twin, torch.randn(4, 4, 40), tolerance=3e-2)


@needs_onednn
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_products_take_operands_in_any_memory_order(dtype, plugin):
    whole = torch.randn(400, 400).to(dtype)

    def matrix(rows, columns, order):
        part = whole[:rows, :columns]
        expanded = whole[:1, :columns].expand_as(part)
        return [part, part.contiguous(), part.T.contiguous().T, expanded][order]

    sizes, orders = st.sampled_from([1, 3, 130, 300]), st.integers(0, 3)

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(sizes, sizes, sizes, orders, orders, st.sampled_from([None, 0, slice(None)]))
    def check(rows, inner, columns, first, second, part):
        left, right = matrix(rows, inner, first), matrix(inner, columns, second)
        bias = None if part is None else matrix(rows, columns, 1)[part]
        expected = left.double() @ right.double() + (0 if bias is None else bias)
        found = cpu.choose_kernels(dtype).matmul(left, right, bias)
        assert_close(found, expected.to(dtype), TOLERANCE[dtype], floor=1)

    check()


@needs_onednn
def test_a_long_sum_through_onednn_is_at_most_four_times_less_exact():
    shares, weight = torch.randn(32, 8192).softmax(-1), torch.randn(8192, 128) + 3
    exact = shares.double() @ weight.double()
    error = (cpu.OneDnnKernels().mm(shares, weight) - exact).norm()
    assert error <= 4 * (shares @ weight - exact).norm()


def test_widened_attention_under_autocast_rounds_its_mask_as_torch_does():
    """A row of float32's lowest becomes one of -inf, for which the result is zero."""
    x, mask = torch.randn(1, 1, 4, 8), torch.full((4, 4), torch.finfo(torch.float32).min)
    attend = F.scaled_dot_product_attention
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(
            cpu.widened(torch.bfloat16, attend, x, x, x, mask), attend(x, x, x, mask)
        )
