"""The gradients of a 3 x 3 convolution by Winograd's method, which torch's CPU kernels do not use.

A convolution is a product of polynomials, and that is an elementwise product of their values. So a
tile of 3 x 3 results takes 5 x 5 multiplications for each pair of channels, and not 81:

    result = A' [(G weight G') * (B' pixels B)] A

Each pair of matrices is applied as one, their Kronecker product, to all tiles at once. The rounding
is up to three times that of the plain sum, and larger tiles would make it five times. That is
harmless in a backward pass, which is linear. In a forward pass it would tip values over a ReLU's
edge, so that stays torch's own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxpipe.ops import cpu

_POINTS = (0.375, -0.375, 1.25, -1.25)  # where the polynomials are evaluated, besides at infinity
_SIDE, _REACH = 3, 5  # of a tile of results, and of the pixels that it reads
_LEAST_CHANNELS = 128
_LEAST_TILES = 64  # with fewer, transforming the weight takes as long as is saved
_BLOCK = 2**21  # elements of a transformed tensor that exist at a time


class _Transforms(NamedTuple):
    results: Tensor  # A
    weights: Tensor  # G
    pixels: Tensor  # B'


def suits(weight: Sequence[Any]) -> bool:
    """Given a weight's shape. The first time that matters, the kernels are timed."""
    fits = tuple(weight[2:]) == (3, 3) and min(weight[:2]) >= _LEAST_CHANNELS
    # The method would magnify the error of products that torch is allowed to round.
    is_exact = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    return bool(fits and is_exact and cpu.chosen(_is_faster))


def pays(grad: Tensor, weight: Tensor) -> bool:
    images, _, height, width = grad.shape
    return images * (height // _SIDE) * (width // _SIDE) >= _LEAST_TILES and suits(weight.shape)


def input_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """It is the convolution of `grad` with the weight turned around."""
    results, weights, pixels = _transforms(grad.dtype)
    kernels = (weights.flip(1) @ weight.reshape(-1, 9).t()).view(-1, *weight.shape[:2])
    found = torch.empty_like(x, dtype=grad.dtype)
    for part, tiles in _blocks(found, grad):
        products = _transformed(pixels, tiles) @ kernels
        squares = (results.t() @ products.flatten(1)).view(_SIDE, _SIDE, *tiles.shape[2:5], -1)
        joined = squares.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)
        joined = joined[:, : part.shape[2], : part.shape[3]]
        part.copy_(joined.movedim(-1, 1) if part.stride(1) == 1 else cpu.channels_first(joined))
    return found


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    results, weights, pixels = _transforms(grad.dtype)
    total, fresh = grad.new_empty(_REACH**2, grad.shape[1], x.shape[1]), True
    for part, tiles in _blocks(grad, x):
        left = _transformed(results, _tiles(part, part, 0, 0, _SIDE))
        total.baddbmm_(left.mT, _transformed(pixels, tiles), beta=0 if fresh else 1)
        fresh = False
    return (weights.t() @ total.flatten(1)).view(3, 3, *total.shape[1:]).permute(2, 3, 0, 1)


@cache
def _is_faster() -> bool:
    ones = partial(torch.ones, dtype=torch.float32, device="cpu")
    x, weight = ones(2, 256, 24, 24), ones(256, 256, 3, 3)
    options = None, (1, 1), (1, 1), (1, 1), False, (0, 0), 1, (True, True, False)
    gain = cpu.gain(
        lambda: (input_gradient(x, x, weight), weight_gradient(x, x)),
        lambda: torch.ops.aten.convolution_backward(x, x, weight, *options),
        rounds=3,
    )
    return gain > 1


def _blocks(result: Tensor, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Several images of a convolution's result, or some rows of one, with their tiles of `x`."""
    images, channels, height, width = result.shape
    top, left = (height - x.shape[2]) // 2 + 1, (width - x.shape[3]) // 2 + 1
    per_row = max(channels, x.shape[1]) * -(-width // _SIDE) * _REACH**2
    rows = max(_BLOCK // per_row, 1) * _SIDE
    step = max(rows // height, 1)
    for first, row in product(range(0, images, step), range(0, height, rows)):
        part = result[first : first + step, :, row : row + rows]
        yield part, _tiles(x[first : first + step], part, top - row, left, _REACH)


def _tiles(x: Tensor, result: Tensor, top: int, left: int, reach: int) -> Tensor:
    """[reach, reach, image, down, across, channel], with `x` laid on zeros at `top` and `left`."""
    height, width = (n + -n % _SIDE + reach - _SIDE for n in result.shape[2:])
    canvas = x.new_zeros(len(x), height, width, x.shape[1])
    x = cpu.channels_last(x[:, :, max(-top, 0) : height - top])
    canvas[:, max(top, 0) :, left:][:, : x.shape[1], : x.shape[2]] = x
    return canvas.unfold(1, reach, _SIDE).unfold(2, reach, _SIDE).permute(4, 5, 0, 1, 2, 3)


def _transformed(matrix: Tensor, tiles: Tensor) -> Tensor:
    """[point, tile, channel]"""
    return (matrix @ tiles.reshape(matrix.shape[1], -1)).view(len(matrix), -1, tiles.shape[-1])


@cache
def _transforms(dtype: torch.dtype) -> _Transforms:
    def values(terms: int) -> np.ndarray:
        """Evaluates a polynomial at the points. At infinity only its last term counts."""
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    matrices = values(_SIDE), values(3), np.linalg.inv(values(_REACH)).T
    with torch.inference_mode(False):
        return _Transforms(*(torch.from_numpy(np.kron(m, m)).to(dtype) for m in matrices))
