"""The same tests cover three paths: torch, the kernel on a GPU, and the kernel interpreted."""

import contextlib

import pytest
import torch

from fxpipe.kernels import jobs, launch, launch_count, packing, slicing


def forget_plans():
    for cache in (slicing._plan_split, slicing._plan_concat, packing._plan_pack):
        cache.cache_clear()


@pytest.fixture(autouse=True)
def always_fuse(monkeypatch):
    """Uses the kernel wherever there is one, even for calls that torch would serve faster."""
    monkeypatch.setattr(jobs, "BREAK_EVEN", 0)
    monkeypatch.setattr(jobs, "BREAK_EVEN_WITH_AUTOGRAD", 0)
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def launches(device):
    """Asserts how often a block launches the kernel, on a device that has it."""

    @contextlib.contextmanager
    def expect(count):
        before = launch_count()
        yield
        assert launch_count() - before == count * launch.has_kernel(torch.device(device))

    return expect
