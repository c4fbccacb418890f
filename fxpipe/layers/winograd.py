"""The gradients of a 3 x 3 convolution by Winograd's method, which torch's CPU kernels do not use.

A convolution is a product of polynomials, and that is an elementwise product of their values. So a
tile of 4 x 4 results takes 6 x 6 multiplications for each pair of channels, and not 144:

    result = A' [(G weight G') * (B' pixels B)] A

Each pair of matrices is applied as one, their Kronecker product, to all tiles at once. The rounding
is a few times that of the plain sum. That is harmless in a backward pass, which is linear. In a
forward pass it would tip values over a ReLU's edge, so that stays torch's own.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxpipe.layers import cpu

# For each side of a tile, where the polynomials are evaluated, besides at infinity.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_LEAST_CHANNELS = 128
_LEAST_TILES = 48  # with fewer, transforming the weight takes as long as is saved
_BLOCK = 2**21  # elements of a transformed tensor that exist at a time


class _Transforms(NamedTuple):
    results: Tensor  # A
    weights: Tensor  # G
    pixels: Tensor  # B'


def tile_side(grad: Tensor, weight: Tensor) -> int:
    """The side of the tiles to use, or 0 if the plain sum is as fast."""
    if weight.shape[2:] != (3, 3) or min(weight.shape[:2]) < _LEAST_CHANNELS:
        return 0
    images, _, height, width = grad.shape
    fits = (s for s in (4, 2) if images * (height // s) * (width // s) >= _LEAST_TILES)
    side = next(fits, 0)
    return side if side and cpu.chosen(_is_faster) else 0


def input_gradient(grad: Tensor, x: Tensor, weight: Tensor, side: int) -> Tensor:
    """It is the convolution of `grad` with the weight turned around."""
    results, weights, pixels = _transforms(side, grad.dtype)
    found = torch.empty_like(x, dtype=grad.dtype)
    kernels = (weights.flip(1) @ weight.reshape(-1, 9).t()).view(-1, *weight.shape[:2])
    margins = [(new - old + 2) // 2 for new, old in zip(found.shape, grad.shape, strict=True)][2:]
    for images, rows in _blocks(found, side, max(weight.shape[:2])):
        part = found[images, :, rows]
        tiles = _tiles(grad[images], part, (margins[0] - rows.start, margins[1]), side, side + 2)
        products = _transformed(pixels, tiles) @ kernels
        squares = (results.t() @ products.flatten(1)).view(side, side, *tiles.shape[2:5], -1)
        joined = squares.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)
        joined = joined[:, : part.shape[2], : part.shape[3]]
        part.copy_(joined.movedim(-1, 1) if part.stride(1) == 1 else cpu.channels_first(joined))
    return found


def weight_gradient(grad: Tensor, x: Tensor, side: int) -> Tensor:
    results, weights, pixels = _transforms(side, grad.dtype)
    margins = [(new - old + 2) // 2 for new, old in zip(grad.shape, x.shape, strict=True)][2:]
    total = None
    for images, rows in _blocks(grad, side, max(grad.shape[1], x.shape[1])):
        part = grad[images, :, rows]
        tiles = _tiles(x[images], part, (margins[0] - rows.start, margins[1]), side, side + 2)
        pair = (
            _transformed(results, _tiles(part, part, (0, 0), side, side)).mT,
            _transformed(pixels, tiles),
        )
        total = torch.bmm(*pair) if total is None else total.baddbmm_(*pair)
    assert total is not None
    return (weights.t() @ total.flatten(1)).view(3, 3, *total.shape[1:]).permute(2, 3, 0, 1)


@cache
def _is_faster() -> bool:
    ones = partial(torch.ones, dtype=torch.float32, device="cpu")
    x, weight = ones(2, 256, 24, 24), ones(256, 256, 3, 3)
    options = None, (1, 1), (1, 1), (1, 1), False, (0, 0), 1, (True, True, False)
    gain = cpu.gain(
        lambda: (input_gradient(x, x, weight, 4), weight_gradient(x, x, 4)),
        lambda: torch.ops.aten.convolution_backward(x, x, weight, *options),
        rounds=3,
    )
    return gain > 1


def _blocks(result: Tensor, side: int, channels: int) -> Iterator[tuple[slice, slice]]:
    """Several images at a time, or some rows of one."""
    images, _, height, width = result.shape
    rows = max(_BLOCK // (channels * -(-width // side) * (side + 2) ** 2), 1) * side
    step = max(rows // height, 1)
    for first in range(0, images, step):
        for top in range(0, height, rows):
            yield slice(first, first + step), slice(top, top + rows)


def _tiles(x: Tensor, result: Tensor, margins: tuple[int, int], side: int, reach: int) -> Tensor:
    """[reach, reach, image, down, across, channel]: what each tile of `result` reads of `x`."""
    (top, left), sizes = margins, (n + -n % side + reach - side for n in result.shape[2:])
    canvas = x.new_zeros(len(x), *sizes, x.shape[1])
    x = cpu.channels_last(x[:, :, max(-top, 0) : canvas.shape[1] - top])
    canvas[:, max(top, 0) :, left:][:, : x.shape[1], : x.shape[2]] = x
    return canvas.unfold(1, reach, side).unfold(2, reach, side).permute(4, 5, 0, 1, 2, 3)


def _transformed(matrix: Tensor, tiles: Tensor) -> Tensor:
    """[point, tile, channel]"""
    return (matrix @ tiles.reshape(matrix.shape[1], -1)).view(len(matrix), -1, tiles.shape[-1])


@cache
def _transforms(side: int, dtype: torch.dtype) -> _Transforms:
    def values(terms: int) -> np.ndarray:
        """Evaluates a polynomial at the points. At infinity only its last term counts."""
        return np.vstack([np.vander(_POINTS[side], terms, increasing=True), np.eye(terms)[-1]])

    matrices = values(side), values(3), np.linalg.inv(values(side + 2)).T
    with torch.inference_mode(False):
        return _Transforms(*(torch.from_numpy(np.kron(m, m)).to(dtype) for m in matrices))
