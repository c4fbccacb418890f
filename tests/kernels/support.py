"""Awkward tensors, and comparisons that look at bits."""

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from fxpipe.kernels.launch import INTERPRETED

REAL = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
REAL += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*REAL, torch.complex64, torch.complex128, torch.float8_e4m3fn]

quick = settings(
    max_examples=30 if INTERPRETED else 60,  # the interpreter takes 10 ms a tile
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def noise(shape, dtype, device, seed=0):
    """Random bits: NaNs with payloads and denormals included."""
    count = torch.Size(shape).numel()
    generator = torch.Generator().manual_seed(seed)
    top = 2 if dtype == torch.bool else 256
    raw = torch.randint(top, ((count + 1) * dtype.itemsize,), generator=generator).byte()
    return raw.to(device).view(dtype)[:count].view(shape)


def bits(tensor):
    flat = torch.empty(tensor.numel() + 1, dtype=tensor.dtype)[1:]
    flat.view(tensor.shape).copy_(tensor.detach().resolve_conj().resolve_neg())
    return flat.view(torch.uint8)


def assert_same(got, want):
    assert len(got) == len(want)
    for a, b in zip(got, want, strict=True):
        assert (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
        assert torch.equal(bits(a), bits(b))


def shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def is_dense(tensor):
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def shapes(min_rank=1):
    return st.lists(st.sampled_from([3, 8, 1, 2, 16, 5, 0]), min_size=min_rank, max_size=3)


@st.composite
def strided(draw, shape, dtype, device):
    """A tensor of this shape, perhaps permuted, offset, stepped or expanded."""
    order = draw(st.permutations(range(len(shape))))
    ways = st.sampled_from([(0, 1), (0, 1), (1, 1), (8, 1), (0, 2), None])
    extents, index = [], []
    for dim in order:
        way = draw(ways)
        start, step = way or (0, 1)
        extents.append(start + step * shape[dim] if way else 1)
        index.append(slice(start, None, step))
    base = noise(extents, dtype, device, draw(st.integers(0, 99)))[tuple(index)]
    return base.permute([order.index(dim) for dim in range(len(shape))]).expand(shape)


@st.composite
def tensors(draw, device, min_rank=1):
    return draw(strided(draw(shapes(min_rank)), draw(st.sampled_from(DTYPES)), device))
