"""Builds the kernel for GPUs that need not be present, and reads the assembly."""

import re

import pytest
import torch

from fxpipe.kernels.launch import CAPACITIES, INTERPRETED
from fxpipe.kernels.signature import StridedSpec
from fxpipe.kernels.table import MemoryRegion, Mover, StridedCopy, build_table

compiler = pytest.importorskip("fxpipe.kernels.compiler", reason="needs Triton")
GPUTarget = pytest.importorskip("triton.backends.compiler").GPUTarget

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

# A target, its assembly's name, and its 128-bit load and store.
WIDE = r"\.global\.(?:v4\.b32|v2\.b64)"
SM_90 = GPUTarget("cuda", 90, 32), "ptx", "ld" + WIDE, "st" + WIDE
GFX942 = GPUTarget("hip", "gfx942", 64), "amdgcn", "global_load_dwordx4", "global_store_dwordx4"


def column_copy(source, target, columns=64, skew=0):
    """The table for some columns of a matrix, and the mover that it picks."""
    read = MemoryRegion(0, 0, StridedSpec((8, columns), (256, 1), source))
    write = MemoryRegion(1, 0, StridedSpec((8, columns), (columns, 1), target))
    table = build_table([StridedCopy(read, write)], [skew, 0])
    return table, table.movers[table.values[1]]


def wide_accesses(variant, gpu):
    target, language, *patterns = gpu
    assembly = compiler.build(variant, target).asm[language]
    return [len(re.findall(pattern, assembly)) for pattern in patterns]


@pytest.mark.parametrize("gpu", [SM_90, GFX942], ids=["sm_90", "gfx942"])
@pytest.mark.parametrize("capacity", [0, CAPACITIES[0], CAPACITIES[-1]])
def test_aligned_copy_moves_128_bits_at_a_time(gpu, capacity):
    table, mover = column_copy(torch.bfloat16, torch.bfloat16)
    loads, stores = wide_accesses(compiler.KernelVariant(capacity, table.rank, table.movers), gpu)
    assert loads >= mover.repeats
    assert stores == mover.repeats


@pytest.mark.parametrize("gpu", [SM_90, GFX942], ids=["sm_90", "gfx942"])
def test_casts_move_128_bits_on_their_wider_side(gpu):
    table, down = column_copy(torch.float32, torch.bfloat16)
    _, up = column_copy(torch.bfloat16, torch.float32)
    loads, stores = wide_accesses(
        compiler.KernelVariant(CAPACITIES[0], table.rank, (down, up)), gpu
    )
    assert loads >= down.repeats
    assert stores == up.repeats


@pytest.mark.parametrize(("columns", "skew", "word"), [(63, 0, torch.int16), (64, 4, torch.int32)])
def test_misaligned_copy_moves_narrower_words(columns, skew, word):
    assert column_copy(torch.bfloat16, torch.bfloat16, columns, skew)[1] == Mover(word, word, 1)
