"""The blocks of a program. Each maps `x`, an earlier value `y` and the batch to a value like `x`.

Values are [rows, length, WIDTH]. No block calls GELU, SiLU or RMS norm by name, so that any such
call in a graph is a fusion.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.fuzz.batches import WORDS, Batch
from benchmarks.fuzz.weights import WIDE, WIDTH, Weights

LOWEST = torch.finfo(torch.float64).min
_ROOT = math.sqrt(2 / math.pi)


@dataclass
class Settings:
    """Python state that blocks read, and that changes between steps."""

    scale: float = 1.0
    enabled: bool = True


class Block(nn.Module):
    """Runs one of its class's `FORMS`, which takes the block, `x`, `y` and the batch."""

    FORMS: ClassVar[dict[str, Callable[..., Tensor]]]

    def __init__(self, weights: Weights, settings: Settings) -> None:
        super().__init__()
        self.form = weights.random.choice(list(self.FORMS))
        self.settings = settings
        self.build(weights)

    def build(self, weights: Weights) -> None:
        self.layer = weights.linear()

    def forward(self, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
        return self.FORMS[self.form](self, x, y, batch)

    def extra_repr(self) -> str:
        return repr(self.form)


def positions(x: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device)


def rms_norm(x: Tensor, power: int = 2, axis: int = -1) -> Tensor:
    return x * torch.rsqrt(x.pow(power).mean(axis, keepdim=True) + 0.1)


def _overwrites_between(x: Tensor) -> Tensor:
    half, curve = 0.5 * x, 1 + torch.erf(x / math.sqrt(2))
    return x.mul_(3) + half * curve


def _overwrites_after(x: Tensor) -> Tensor:
    x += 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))
    return x


def _stops_gradient(x: Tensor) -> Tensor:
    with torch.no_grad():
        gate = x.sigmoid()
    return x * gate


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh gelu": lambda x: 0.5 * x * (1 + torch.tanh(_ROOT * (x + 0.044715 * x**3))),
    "erf gelu": lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    "silu": lambda x: x * torch.sigmoid(x),
    "rms norm": rms_norm,
    "overwrites between": _overwrites_between,
    "overwrites after": _overwrites_after,
    # These only look like the ones that are fused.
    "rounded gelu": lambda x: 0.5 * x * (1 + torch.tanh(0.7979 * (x + 0.0447 * x**3))),
    "quick gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "stops the gradient": _stops_gradient,
    "detached gate": lambda x: x * torch.sigmoid(x.detach()),
    "detached factor": lambda x: x.detach() * torch.sigmoid(x),
    "detached norm": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1).detach(),
    "fourth power": lambda x: rms_norm(x, power=4),
    "norm over tokens": lambda x: rms_norm(x, axis=1),
    "tanh": torch.tanh,
    "relu in place": torch.relu_,
}


class Feedforward(Block):
    """Has a layer that is large enough for tokens to be skipped."""

    FORMS: ClassVar = {
        name: lambda block, x, y, batch, f=f: y + block.down(f(block.middle(block.up(x))))
        for name, f in ACTIVATIONS.items()
    }

    def build(self, weights: Weights) -> None:
        self.up, self.down = weights.linear(WIDTH, WIDE), weights.linear(WIDE, WIDTH)
        self.middle = weights.linear(WIDE, WIDE)


class Tokenwise(Block):
    FORMS: ClassVar = {
        name: lambda block, x, y, batch, f=f: block.gain * f(block.layer(x))
        for name, f in ACTIVATIONS.items()
    } | {
        "product": lambda block, x, y, batch: block.layer(x).tanh() * y,
        "detached": lambda block, x, y, batch: x.detach() + block.layer(y),
        "layer norm": lambda block, x, y, batch: F.layer_norm(x + y, (WIDTH,), block.gain),
        "unit length": lambda block, x, y, batch: x / x.norm(dim=-1, keepdim=True),
        "rotation": lambda block, x, y, batch: torch.cat([-x[..., 4:], y[..., :4]], -1),
        "flattened": lambda block, x, y, batch: block.layer(x.flatten(0, 1)).view(x.shape),
        "weight by hand": lambda block, x, y, batch: block.layer(x) + y @ block.layer.weight,
        "masked": lambda block, x, y, batch: x * batch.mask[..., None],
        "chosen": lambda block, x, y, batch: torch.where(batch.mask[..., None], x, y),
        "infinite": lambda block, x, y, batch: x.masked_fill(block.banned, -math.inf).softmax(-1),
        # A number only if both operands belong to one token.
        "root": lambda block, x, y, batch: ((x.square() + y.square() + 0.1) - y.square()).sqrt(),
        "root, written": lambda block, x, y, batch: (x.abs() + y + 0.1).sub_(y).sqrt_(),
    }

    def build(self, weights: Weights) -> None:
        self.layer, self.gain = weights.linear(), weights.parameter(WIDTH)
        self.register_buffer("banned", torch.arange(WIDTH) % 3 == 0)


class AcrossTokens(Block):
    FORMS: ClassVar = {
        "running sum": lambda block, x, y, batch: x.cumsum(1) / 4,
        "reversed": lambda block, x, y, batch: x.flip(1) + y,
        "centred": lambda block, x, y, batch: x - y.mean(1, keepdim=True),
        "softmax": lambda block, x, y, batch: x.softmax(1),
        "first token": lambda block, x, y, batch: x[:, :1] + y,
        "shifted": lambda block, x, y, batch: torch.cat([y[:, :1], x[:, :-1]], 1),
        "transposed": lambda block, x, y, batch: block.layer(x.transpose(0, 1)).transpose(0, 1),
        "reinterpreted": lambda block, x, y, batch: x.mT.reshape(x.shape),
        "linear attention": lambda block, x, y, batch: x @ (y.mT @ y).tanh() / 4,
        "convolution": lambda block, x, y, batch: F.conv1d(x.mT, block.kernel, None, 1, 1, 1, 1).mT,
    }

    def build(self, weights: Weights) -> None:
        self.layer, self.kernel = weights.linear(), weights.parameter(WIDTH, WIDTH, 3)


class AcrossRows(Block):
    FORMS: ClassVar = {
        "centred": lambda block, x, y, batch: x - y.mean(0, keepdim=True),
        "scaled by the total": lambda block, x, y, batch: x * y.sum().tanh(),
        "running sum": lambda block, x, y, batch: x.cumsum(0) / 4,
        "reversed": lambda block, x, y, batch: x.flip(0) + y,
        "softmax": lambda block, x, y, batch: x.softmax(0),
        "reinterpreted": lambda block, x, y, batch: x.transpose(0, 1).reshape(x.shape),
        "flat roll": lambda block, x, y, batch: x.flatten(0, 1).roll(1, 0).view(x.shape),
        "row numbers": lambda block, x, y, batch: x + torch.ones_like(y).cumsum(0) / x.shape[0],
        "token count": lambda block, x, y, batch: x * batch.mask.sum() / batch.mask.numel(),
        "batch norm": lambda block, x, y, batch: block.norm(x.mT).mT,
    }

    def build(self, weights: Weights) -> None:
        if self.form == "batch norm":
            self.norm = nn.BatchNorm1d(WIDTH, eps=0.1, dtype=torch.float64)


def _joined(block: Block, x: Tensor, y: Tensor) -> Tensor:
    return block.layer(torch.cat([x, y])).tanh()


def _interleaved(block: Block, x: Tensor, y: Tensor) -> Tensor:
    return block.layer(torch.stack([x, y], 1).flatten(0, 1)).tanh()


def _contrast(first: Tensor, second: Tensor) -> Tensor:
    return first - 0.5 * second


def _ranges(join: Callable[..., Tensor], ranges: Callable[[int], Any]) -> Callable[..., Tensor]:
    """A form that joins `x` and `y`, and parts them at the `ranges` for so many rows."""

    def form(block: Block, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
        both = join(block, x, y)
        return _contrast(*(both[each] for each in ranges(x.shape[0])))

    return form


class Pairs(Block):
    """Runs a layer on two values at once, as guidance and preference losses do."""

    FORMS: ClassVar = {
        "chunk": lambda block, x, y, batch: _contrast(*_joined(block, x, y).chunk(2)),
        "split": lambda block, x, y, batch: _contrast(*_joined(block, x, y).split(x.shape[0])),
        "slices": _ranges(_joined, lambda n: (slice(n), slice(n, None))),
        "from the end": _ranges(_joined, lambda n: (slice(-n, None), slice(-n))),
        "every other": _ranges(_interleaved, lambda n: (slice(0, None, 2), slice(1, None, 2))),
        "flat condition": lambda block, x, y, batch: (
            x + block.layer(batch.features.reshape(-1, WIDTH)).reshape(x.shape[0], -1, WIDTH)
        ),
        # These only look like pairs, and mix rows.
        "off by one": _ranges(_joined, lambda n: (slice(n), slice(1, n + 1))),
        "joined, every other": _ranges(_joined, lambda n: (slice(0, None, 2), slice(n))),
        "interleaved, halves": _ranges(_interleaved, lambda n: (slice(n), slice(n, None))),
    }


def _attend(block: Attention, x: Tensor, y: Tensor, mask: Tensor | None = None, **options):
    query, key = block.layer(y), block.keys(x)
    if "scale" in options:  # The gradient of large scores is nothing but rounding.
        query, key = query.detach(), key.detach()
    heads = (each.unflatten(-1, (2, -1)).transpose(1, 2) for each in (query, key, x))
    mixed = F.scaled_dot_product_attention(*heads, mask, **options)
    return y + mixed.transpose(1, 2).flatten(2)


def _padding(batch: Batch) -> Tensor:
    return batch.mask[:, None, None]


def _distance(x: Tensor) -> Tensor:
    return positions(x)[:, None] - positions(x)


def _additive(allowed: Tensor, penalty: float) -> Tensor:
    return torch.zeros_like(allowed, dtype=torch.float64).masked_fill(~allowed, penalty)


class Attention(Block):
    """The `penalty` on a masked score may be too small to hide a token."""

    FORMS: ClassVar = {
        "unmasked": lambda block, x, y, batch: _attend(block, x, y),
        "causal": lambda block, x, y, batch: _attend(block, x, x, is_causal=True),
        "padding": lambda block, x, y, batch: _attend(block, x, x, _padding(batch)),
        "cross": lambda block, x, y, batch: _attend(block, x, y, _padding(batch)),
        "window": lambda block, x, y, batch: _attend(block, x, x, _distance(x).abs() < 2),
        "causal padding": lambda block, x, y, batch: _attend(
            block, x, x, _padding(batch) & (_distance(x) >= 0)
        ),
        "additive": lambda block, x, y, batch: _attend(
            block, x, x, _additive(_padding(batch), block.penalty)
        ),
        "additive causal": lambda block, x, y, batch: _attend(
            block, x, y, _additive(_padding(batch) & (_distance(x) >= 0), block.penalty)
        ),
        "large scores": lambda block, x, y, batch: _attend(
            block, x, y, _additive(_padding(batch), -65504.0), scale=1e6
        ),
        "learnt bias": lambda block, x, y, batch: _attend(
            block, x, y, block.bias(x) + _additive(_padding(batch), block.penalty)
        ),
        "filled bias": lambda block, x, y, batch: _attend(
            block, x, y, block.bias(x).masked_fill(~_padding(batch), block.penalty)
        ),
        "by hand": lambda block, x, y, batch: (
            (block.layer(y) @ x.mT).masked_fill(~batch.mask[:, None], block.penalty).softmax(-1) @ x
        ),
    }

    def build(self, weights: Weights) -> None:
        self.layer, self.keys = weights.linear(), weights.linear()
        self.penalty = weights.random.choice([-math.inf, LOWEST, LOWEST, -1e9, -3.0])
        if "bias" in self.form:
            self.table = nn.Parameter(weights.tensor(3, 2))
            if weights.random.random() < 0.5:
                self.table.data[0] = -math.inf

    def bias(self, x: Tensor) -> Tensor:
        """By whether a key comes after the query, is its own, or comes before it."""
        return F.embedding(_distance(x).sign() + 1, self.table).permute(2, 0, 1)[None]


def _scatters(block: Indexing, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    result = y.clone()
    result[batch.mask] = block.layer(x[batch.mask])
    return result


class Indexing(Block):
    FORMS: ClassVar = {
        "lookup": lambda block, x, y, batch: x + F.embedding(batch.ids, block.table, 0),
        "codebook": lambda block, x, y, batch: y + F.embedding(x.argmax(-1), block.table),
        "sorted features": lambda block, x, y, batch: y.gather(-1, x.argsort(stable=True)),
        "best token": lambda block, x, y, batch: (
            y + x.gather(1, batch.features.argmax(1, keepdim=True))
        ),
        "tokens by id": lambda block, x, y, batch: x.gather(
            1, (batch.ids % x.shape[1])[..., None].expand_as(x)
        ),
        "last token": lambda block, x, y, batch: (
            y + x[torch.arange(x.shape[0], device=x.device), batch.mask.sum(1) - 1][:, None]
        ),
        "rows by id": lambda block, x, y, batch: x[batch.ids[:, 0] % x.shape[0]],
        "selected": _scatters,
    }

    def build(self, weights: Weights) -> None:
        self.layer, self.table = weights.linear(), weights.parameter(WORDS, WIDTH)


def _writes_through_a_view(block: Block, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    y[:, 1].mul_(0.5)
    return x + y


def _writes_without_history(block: Block, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    with torch.no_grad():
        y[..., 0] = 0.25
    return block.layer(x + y)


def _writes_a_row(block: Block, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    x[0] = y[-1].sin()
    return x


class InPlace(Block):
    FORMS: ClassVar = {
        "residual": lambda block, x, y, batch: x.add_(block.layer(y + 0)),
        "an earlier value": lambda block, x, y, batch: y.mul_(0.5) + x,
        "padding": lambda block, x, y, batch: x.masked_fill_(~batch.mask[..., None], 0.5),
        "through a view": _writes_through_a_view,
        "without history": _writes_without_history,
        "a row": _writes_a_row,
    }


def _steps(x: Tensor) -> Tensor:
    return positions(x).to(x.dtype)[:, None]


def _counted(batch: Batch) -> Tensor:
    return batch.mask.cumsum(1)[..., None]


class Repeats(Block):
    """Works out from the inputs alone what another block, or another term, may work out too."""

    FORMS: ClassVar = {
        "positions": lambda block, x, y, batch: x * _steps(x).cos() + y * _steps(x).sin(),
        "other constants": lambda block, x, y, batch: x * (_steps(x) + 1) - y * (_steps(x) + 2),
        "counts": lambda block, x, y, batch: x / (_counted(batch) + 1) + y * _counted(batch),
        "one is written": lambda block, x, y, batch: x * _counted(batch).add_(1) - _counted(batch),
        "features": lambda block, x, y, batch: x * batch.features.sin() + batch.features.sin(),
    }

    def build(self, weights: Weights) -> None:
        pass


def _counts(block: Upkeep, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    block.state += 1
    return block.layer(x) / block.state.exp()


def _counts_between(block: Upkeep, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    x = x + block.state
    block.state.mul_(0.5)
    return block.layer(x) - block.state


def _decays(block: Upkeep, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    with torch.no_grad():
        block.shift.mul_(0.9)
    return x + block.shift


def _decays_after(block: Upkeep, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    x = x + block.shift
    with torch.no_grad():
        block.shift.mul_(0.9)
    return x


def _clamps(block: Upkeep, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    with torch.no_grad():
        block.layer.weight.clamp_(-0.3, 0.3)
    return block.layer(x)


def _iterates(block: Upkeep, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    with torch.no_grad():
        block.state.copy_(F.normalize(block.layer.weight @ block.state, dim=0))
    return block.layer(x) * block.state.clone()


def _averages(block: Upkeep, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    centred = x - block.state
    block.state.lerp_(y.detach().mean((0, 1)), 0.25)
    return centred


class Upkeep(Block):
    """Writes to its own weights."""

    FORMS: ClassVar = {
        "counter": _counts,
        "counter between reads": _counts_between,
        "decay": _decays,
        "decay after a read": _decays_after,
        "clamp": _clamps,
        "power iteration": _iterates,
        "running mean": _averages,
    }

    def build(self, weights: Weights) -> None:
        self.layer, self.shift = weights.linear(), weights.parameter(WIDTH)
        self.register_buffer("state", weights.tensor(WIDTH))


def _counts_calls(block: Stateful, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    block.calls += 1
    return block.layer(x) / block.calls


class Stateful(Block):
    FORMS: ClassVar = {
        "number": lambda block, x, y, batch: x * block.settings.scale,
        "flag": lambda block, x, y, batch: block.layer(x) if block.settings.enabled else x + y,
        "calls": _counts_calls,
    }

    def build(self, weights: Weights) -> None:
        self.layer, self.calls = weights.linear(), 0


# How often each kind is drawn, relative to the others.
BLOCKS: dict[type[Block], float] = {
    Feedforward: 5,
    Tokenwise: 4,
    Attention: 4,
    AcrossTokens: 1.5,
    AcrossRows: 1,
    Indexing: 1.5,
    InPlace: 2,
    Repeats: 1.5,
    Upkeep: 1.5,
    Stateful: 0.4,
}
