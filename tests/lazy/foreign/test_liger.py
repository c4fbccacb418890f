"""Liger's real kernels, under Triton's interpreter."""

import importlib.util

import pytest

from tests.gpu.support import python


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs liger-kernel")
def test_under_the_interpreter(monkeypatch):
    """In a process of its own, since Triton reads its setting when a kernel is defined."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert python("-m", "tests.gpu.liger", "cpu").endswith("all agree\n")
