"""Liger's real kernels: on a GPU if there is one, and else under Triton's interpreter."""

import importlib.util

import pytest

from tests.gpu.support import python


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs liger-kernel")
def test_under_the_interpreter():
    """In a process of its own, since Triton reads its setting when a kernel is defined."""
    assert python("-m", "tests.gpu.liger", "cpu").endswith("all agree\n")
