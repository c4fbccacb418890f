"""When and how the kernel is started."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fxpipe.kernels import concat, launch, launch_count, pack, split, unpack

from .support import assert_same, noise

HERE = Path(__file__).parent

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ROUND_TRIP = """
import torch
from fxpipe.kernels import *
x = torch.randn(4, 6)
assert torch.equal(unpack(*pack(concat(split([x], [1], [[2, 4]]), [1])))[0], x)
"""


def python(*arguments, interpret):
    env = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=env, cwd=HERE.parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_suite_in_the_interpreter():
    pytest.importorskip("triton")
    files = [HERE / "test_slicing.py", HERE / "test_packing.py"]
    python("-m", "pytest", "-qx", "-p", "no:cacheprovider", *files, interpret=True)


@pytest.mark.slow
def test_neither_triton_nor_the_compiler_is_imported_until_needed():
    check = "import sys; assert not {'triton', 'torch._dynamo', 'sympy'} & sys.modules.keys()"
    python("-c", ROUND_TRIP + check, interpret=False)


def test_triton_need_not_be_installed():
    hide = "import sys; sys.modules['triton'] = None"
    python("-c", hide + ROUND_TRIP + "assert launch_count() == 0", interpret=True)


def test_a_triton_that_cannot_start_is_done_without(monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(pytest.importorskip("triton").runtime, "driver", None)
    with pytest.warns(UserWarning, match="Triton cannot start"):
        assert not launch.has_kernel.__wrapped__(torch.device("cuda:0"))


@needs_gpu
def test_one_concatenation_is_left_to_torch(monkeypatch):
    monkeypatch.undo()  # Back to the real thresholds.
    group = [torch.ones(4, 4, device="cuda") for _ in range(4)]
    before = launch_count()
    concat([group], [0])
    assert launch_count() == before
    concat([group] * 8, [0] * 8)
    assert launch_count() == before + 1


@needs_gpu
@pytest.mark.parametrize("pieces", [4, 300])
def test_the_host_does_not_wait(pieces):
    x = noise((2, 4 * pieces), torch.float32, "cuda")

    def round_trip():
        return unpack(*pack(concat(split([x], [1], [[4] * pieces]), [1])))

    round_trip()  # Loading a kernel may wait, once.
    with torch.Stream("cuda") as stream:  # A new stream, which needs its own tables.
        torch.cuda.synchronize()
        torch.cuda._sleep(2**31)
        result = round_trip()
        assert not stream.query()
        assert_same(result, [x])


@needs_gpu
def test_cuda_graph_capture():
    x = torch.zeros(4, 8, device="cuda")
    split([x], [1], [[4, 4]])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        [pieces] = split([x], [1], [[4, 4]])
    x.normal_()
    graph.replay()
    assert_same(pieces, x.split(4, 1))
