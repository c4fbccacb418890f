"""Races, host waits, memory and rounding, with two ranks on the first GPU."""

import copy
import gc
import warnings
from contextlib import contextmanager

import pytest
import torch

from fxpipe import auto_pipeline
from tests import simulated
from tests.gpu.support import gpt2, python, text
from tests.models import itself
from tests.ops.test_embedding_grad import FREQUENT, LARGE, SMALL, Weighted, batch, exact_gradient

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_gpu
def test_the_sanitizer_finds_no_race():
    assert "no race" in python("-m", "tests.gpu.sanitized")


def host_waits(action):
    """The lines at which `action` makes any thread wait for a device."""
    if simulated.installed():
        with simulated.watch() as report:
            action()
        return [wait.line for wait in report.host_waits]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            action()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = (w for w in caught if "called a synchronizing CUDA operation" in str(w.message))
    return [f"{wait.filename}:{wait.lineno}" for wait in waits]


@pytest.mark.parametrize("padded", [False, True])
def test_a_steady_step_waits_at_most_once(padded, accelerators):
    gpu = accelerators[0]
    model = gpt2(dropout=0.1).bfloat16()
    pipe = auto_pipeline(model, devices=[gpu] * 2, microbatches=4, copy_at_cuts=True)
    *earlier, steady = (text(gpu, padded=padded) for _ in range(3))
    for each in earlier:
        loss = pipe.train_step(**each)
    assert len(host_waits(loss.item)) == 1
    waits = host_waits(lambda: pipe.train_step(**steady))
    assert len(waits) <= 1, waits


@contextmanager
def memory_cap(gpu, nbytes):
    """Past it the allocator frees its cache and then fails, as it does on a full GPU."""
    total = torch.cuda.get_device_properties(gpu).total_memory
    torch.cuda.set_per_process_memory_fraction(min(nbytes / total, 1.0), gpu)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, gpu)


@needs_gpu
def test_reserved_memory_stays_within_the_plan():
    gpu = torch.device("cuda:0")
    gc.collect()
    torch.cuda.empty_cache()
    others = torch.cuda.memory_allocated(gpu), torch.cuda.memory_reserved(gpu)
    sizes = dict(length=1024, vocab=8192)
    model, inputs = gpt2(8, 768, **sizes), text(gpu, rows=16, padded=False, **sizes)
    pipe = auto_pipeline(model, devices=[gpu] * 2, microbatches=4, schedule="1f1b")
    optimizer = torch.optim.AdamW(pipe.parameters())

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            pipe.train_step(**inputs)
        optimizer.step()
        optimizer.zero_grad()

    step()
    planned = sum(pipe.plan.peak_bytes)
    # A plan fills at most nine tenths of what is free, and leaves out cuBLAS's workspaces.
    allowed = planned / 0.9 + 2**28
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(gpu)
    with memory_cap(gpu, others[1] + allowed):
        for _ in range(3):
            step()
    allocated = torch.cuda.max_memory_allocated(gpu) - others[0]
    reserved = torch.cuda.max_memory_reserved(gpu) - others[1]
    print(f"MiB: {planned >> 20} planned, {allocated >> 20} allocated, {reserved >> 20} reserved")
    assert planned / 2 <= allocated and reserved <= allowed


@pytest.mark.parametrize("vocab", [SMALL, LARGE])
def test_a_token_with_5000_repeats_in_bfloat16(vocab, accelerators):
    gpu = accelerators[0]
    model, inputs = Weighted(vocab).to(gpu, torch.bfloat16), batch(vocab, torch.bfloat16, gpu)
    exact, twin = exact_gradient(model, [inputs])[FREQUENT], copy.deepcopy(model)
    twin(*inputs).backward()
    pipe, grads = auto_pipeline(model, devices=[gpu] * 2, loss_fn=itself, microbatches=32), []
    for _ in range(2):
        model.zero_grad()
        pipe.train_step(*inputs)
        grads.append(model.embed.weight.grad)
    ours, unsplit = (
        (grad[FREQUENT].cpu().double() - exact).norm()
        for grad in (grads[0], twin.embed.weight.grad)
    )
    assert ours <= 4 * unsplit
    assert torch.equal(*grads)
