"""Whichever CPU kernel is chosen, the answer is the same."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fxpipe import ops
from fxpipe._torch.rng import StepSeed
from fxpipe.ops import cpu, winograd
from tests.compare import assert_close, check_call, check_step, split, square

RIVALS = {torch.float32: cpu._through_onednn, torch.bfloat16: cpu._through_float32}
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


@pytest.fixture
def rivals_win(monkeypatch):
    monkeypatch.setattr(cpu, "_fastest", RIVALS.get)
    monkeypatch.setattr(cpu, "_BLOCK", 1)


@pytest.fixture(params=["0", "1"])
def turn(request, monkeypatch):
    monkeypatch.setenv(cpu.SWITCH, request.param)
    with ops.use_context(turn := ops.StageContext(StepSeed(), torch.device("cpu"))):
        yield turn


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv1d(4, 128, 3, padding=1), nn.Linear(128, 384)
        self.frozen = nn.Linear(128, 128).requires_grad_(False)
        self.matrix, self.bias = (
            nn.Parameter(torch.randn(128, 300) / 9),
            nn.Parameter(torch.ones(300)),
        )

    def forward(self, x):
        q, k, v = self.up(self.conv(x).mT)[:, None].chunk(3, -1)
        x = F.scaled_dot_product_attention(q, k, v, is_causal=True) + q @ (k.mT @ v) / 64
        return torch.addmm(self.bias, self.frozen(x).flatten(0, 2), self.matrix)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
@pytest.mark.parametrize("dtype", RIVALS, ids=str)
def test_a_model_on_the_other_kernels(dtype, schedule, rivals_win):
    model, x = Mixed().to(dtype), torch.randn(4, 4, 40, dtype=dtype)
    pipe, twin = split(model, ranks=2, loss_fn=square, microbatches=2, schedule=schedule)
    for _ in range(2):
        check_step(pipe, twin, x, tolerance=TOLERANCE[dtype])
    with torch.no_grad():
        check_call(pipe, twin, x, tolerance=TOLERANCE[dtype])


def test_autocast_on_the_other_kernels(rivals_win):
    pipe, twin = split(Mixed(), ranks=2, loss_fn=square, microbatches=2)
    with torch.autocast("cpu", torch.bfloat16):
        check_step(pipe, twin, torch.randn(4, 4, 40), tolerance=3e-2)


@pytest.mark.parametrize("dtype", RIVALS, ids=str)
def test_products_in_any_memory_order(dtype, rivals_win):
    def matrix(rows, columns, order):
        whole = torch.randn(400, 400).to(dtype)
        part = whole[:rows, :columns]
        return [
            part,
            part.contiguous(),
            part.T.contiguous().T,
            whole[:1, :columns].expand_as(part),
        ][order]

    sizes, orders = st.sampled_from([1, 3, 130, 300]), st.integers(0, 3)

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(sizes, sizes, sizes, orders, orders, st.sampled_from([None, 0, slice(None)]))
    def check(rows, inner, columns, first, second, part):
        left, right = matrix(rows, inner, first), matrix(inner, columns, second)
        bias = None if part is None else matrix(rows, columns, 1)[part]
        expected = left.double() @ right.double() + (0 if bias is None else bias)
        assert_close(cpu.product(left, right, bias), expected.to(dtype), TOLERANCE[dtype], floor=1)

    check()


@pytest.mark.parametrize(
    "window",
    [
        dict(kernel_size=1),
        dict(kernel_size=1, stride=2, bias=False),
        dict(kernel_size=(3, 2), stride=(1, 2), padding=(2, 1)),
        dict(kernel_size=3, dilation=2),
        dict(kernel_size=3, groups=2),
    ],
    ids=str,
)
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
def test_convolutions(window, order, turn):
    conv, x = nn.Conv2d(4, 6, **window).double(), torch.randn(3, 4, 7, 8).double()
    x = x.to(memory_format=order).requires_grad_()
    sources = [x, *conv.parameters()]
    expected = torch.autograd.grad(2 * square(conv(x)), sources)
    for _ in range(2):
        options = conv.stride, conv.padding, conv.dilation, conv.groups
        square(ops.convolution(x, conv.weight, conv.bias, *options)).backward()
    assert_close(tuple(source.grad for source in sources), expected)


def test_winograds_gradients(monkeypatch):
    sizes = st.integers(3, 11)

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(
        st.tuples(st.integers(1, 3), st.just(3), sizes, sizes),
        st.tuples(st.integers(0, 1), st.integers(0, 1)),
        st.sampled_from([1, 1500, 2**21]),
        st.sampled_from([torch.contiguous_format, torch.channels_last]),
    )
    def check(shape, padding, block, order):
        monkeypatch.setattr(winograd, "pays", lambda grad, weight: True)
        monkeypatch.setattr(winograd, "_BLOCK", block)
        conv = nn.Conv2d(3, 5, 3, padding=padding).double().to(memory_format=order)
        x = torch.randn(shape).double().to(memory_format=order).requires_grad_()
        sources = [x, *conv.parameters()]
        expected = torch.autograd.grad(square(conv(x)), sources)
        square(ops.convolution(x, conv.weight, conv.bias, 1, padding, 1, 1)).backward()
        assert_close(tuple(source.grad for source in sources), expected)
        assert conv.weight.grad.stride() == conv.weight.stride()

    with ops.use_context(ops.StageContext(StepSeed(), torch.device("cpu"))):
        check()


@pytest.mark.parametrize("dtype", RIVALS, ids=str)
def test_wide_convolutions_in_a_pipeline(dtype, rivals_win, monkeypatch):
    monkeypatch.setattr(cpu, "gain", lambda *kernels, rounds: 2)
    monkeypatch.setattr(winograd, "_is_faster", winograd._is_faster.__wrapped__)
    monkeypatch.setattr(cpu, "_HUGE", 1)
    blocks = (nn.Conv2d(128, 128, 3, padding=1), nn.SiLU(), nn.Conv2d(128, 128, 3))
    model, x = nn.Sequential(*blocks), torch.randn(4, 128, 23, 23)
    pipe, twin = split(model, ranks=2, loss_fn=square, microbatches=2, schedule="zb-h1")
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        for _ in range(2):
            check_step(pipe, twin, x, tolerance=TOLERANCE[dtype])


def error(found, exact):
    return float((found - exact).norm())


def test_winograds_error_is_at_most_four_times_torchs():
    x, grad, weight = (
        torch.randn(2, 128, 18, 18),
        torch.randn(2, 128, 18, 18),
        torch.randn(128, 128, 3, 3),
    )

    def gradients(*tensors):
        options = None, (1, 1), (1, 1), (1, 1), False, (0, 0), 1, (True, True, False)
        return torch.ops.aten.convolution_backward(*tensors, *options)[:2]

    ours = winograd.input_gradient(grad, x, weight), winograd.weight_gradient(grad, x)
    exact = gradients(grad.double(), x.double(), weight.double())
    for found, usual, right in zip(ours, gradients(grad, x, weight), exact, strict=True):
        assert error(found, right) <= 4 * error(usual, right)


def test_a_long_sum_through_onednn_is_at_most_four_times_less_exact():
    shares, weight = torch.randn(32, 8192).softmax(-1), torch.randn(8192, 128) + 3
    exact = shares.double() @ weight.double()
    assert error(cpu._through_onednn(shares, weight), exact) <= 4 * error(shares @ weight, exact)


@pytest.mark.parametrize("noisy", [False, True])
def test_attention_under_autocast_rounds_its_mask_as_torch_does(noisy, turn):
    """A row of float32's lowest becomes one of -inf, for which the result is zero."""
    x, mask = torch.randn(1, 1, 4, 8), torch.full((4, 4), torch.finfo(torch.float32).min)
    attend = torch.nn.functional.scaled_dot_product_attention
    with torch.autocast("cpu", torch.bfloat16):
        if noisy:
            found = ops.attention((0, False), x, x, x, mask, 0.5)
        else:
            found = ops.widened(torch.bfloat16, attend, x, x, x, mask)
        assert torch.equal(found, attend(x, x, x, mask, 0.5 if noisy else 0))


def test_winograds_method_needs_products_at_full_precision(monkeypatch):
    monkeypatch.setattr(winograd, "_is_faster", lambda: True)
    assert winograd.suits([128, 128, 3, 3])
    with torch.backends.mkldnn.flags(enabled=True, allow_tf32=None, fp32_precision="bf16"):
        assert not winograd.suits([128, 128, 3, 3])
    assert winograd.suits([128, 128, 3, 3])


def test_the_switch_leaves_torch_its_defaults(rivals_win, monkeypatch):
    assert cpu.widens(torch.bfloat16)
    monkeypatch.setenv("FXPIPE_CPU_KERNELS", "0")
    assert not any(map(cpu.route_for, RIVALS))


@pytest.mark.parametrize("p", [0.1, 0.5, 1.0])
def test_dropout_has_its_rate_and_repeats_only_at_one_site(p, turn):
    ones = torch.ones(301, 333)
    first, again, other = (ops.dropout((serial, False), ones, p) for serial in (0, 0, 1))
    assert set(first.unique().tolist()) == set(F.dropout(ones, p).unique().tolist())
    assert torch.equal(first, again)
    assert (first == 0).float().mean() == pytest.approx(p, abs=0.01)
    assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(p * p, abs=0.01)


@pytest.mark.parametrize("mask", ["none", "causal", "boolean", "additive"])
def test_attention_is_torchs_apart_from_the_noise(mask, turn):
    q, k, v = (torch.randn(2, heads, 5, 4).double().requires_grad_() for heads in (4, 2, 2))
    allowed = torch.rand(2, 1, 5, 5) > 0.4
    allowed[0, 0, 0] = False
    masks = {"boolean": allowed, "additive": allowed.double().log() + torch.randn(5)}
    options = dict(attn_mask=masks.get(mask), is_causal=mask == "causal", enable_gqa=True)
    found = ops.attention((0, False), q, k, v, **options)
    expected = F.scaled_dot_product_attention(q, k, v, **options)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(square(y), (q, k, v)) for y in (found, expected)))
    assert not torch.equal(ops.attention((0, False), q, k, v, dropout_p=0.5, **options), found)
