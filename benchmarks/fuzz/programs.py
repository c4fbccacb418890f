"""Draws a model, its batches and a way to split it, all from one seed."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.fuzz.batches import CLASSES, WORDS, Batch, random_batch
from benchmarks.fuzz.blocks import BLOCKS, Block, Pairs, Settings, Stateful
from benchmarks.fuzz.losses import LOSSES, OF_LOGITS, OF_VALUES, Head
from benchmarks.fuzz.ragged import LAZY_BLOCKS
from benchmarks.fuzz.results import TOLERANCE, Results, differences
from benchmarks.fuzz.weights import WIDTH, Weights
from fxpipe._torch.remote_parameters import is_remote

# Most programs begin with the first and go on with any, so they can share what tracing learns.
USUAL_SHAPES = [(4, 5), (3, 5), (5, 6)]
# The passes that only make a step faster. Their order decides which a seed turns off.
REWRITES = (
    "sliced-head",
    "token-skipping",
    "fusions",
    "deferred-weight-gradients",
    "hoisting",
    "cse",
)
# Without these, nothing overlaps or the loss is computed on the whole batch.
_DIVIDING_PASSES = ("loss-means", "batch-axis")
# The errors of an unsplit model for which another is drawn.
_REDRAWN = ("inplace", "does not require grad", "reshape tensor of 0 elements")
_LAPS = {"fthenb": 1, "1f1b": 1, "zb-h1": 1, "interleaved": 2, "zb-v": 2}


class Model(nn.Module):
    def __init__(self, random: Random, odds: Mapping[type[Block], float]) -> None:
        super().__init__()
        weights, self.settings = Weights(random), Settings()
        classes = random.choices([WORDS, CLASSES, CLASSES + 67, CLASSES * 3 // 2], [20, 7, 2, 1])[0]
        self.table = weights.parameter(random.choice([WORDS, classes]), WIDTH)
        self.first = weights.linear()
        kinds = random.choices([*odds], [*odds.values()], k=random.randint(2, 5))
        self.blocks = nn.ModuleList(kind(weights, self.settings) for kind in kinds)
        self.has_state = Stateful in kinds
        self.skips = [random.randint(0, index) for index in range(len(kinds))]
        self.head = Head(weights, classes)
        of_logits = 0.6 if classes == WORDS else 0.85
        self.terms = [
            (random.choice([*(OF_LOGITS if random.random() < of_logits else OF_VALUES)]), source)
            for source in [-1, *random.choices([-1, -2], k=random.choice([0, 0, 0, 1, 1, 2]))]
        ]

    def forward(self, ids: Tensor, mask: Tensor, labels: Tensor, features: Tensor) -> Results:
        batch = Batch(ids, mask, labels, features)
        values = [F.embedding(ids, self.table) + self.first(features)]
        for block, skip in zip(self.blocks, self.skips, strict=True):
            values.append(block(values[-1], values[skip], batch))
        terms = [LOSSES[name](self.head, values[source], batch) for name, source in self.terms]
        return {"loss": sum(terms[1:], terms[0]), "hidden": values[-1]}

    def extra_repr(self) -> str:
        return f"skips={self.skips}, terms={self.terms}"


class Split(NamedTuple):
    ranks: int
    schedule: str
    laps: int  # stages for each rank
    microbatches: int  # where the tracer allows more than one
    recompute: bool
    copy_at_cuts: bool
    disabled: tuple[str, ...]  # passes


@dataclass
class Program:
    seed: int
    model: Model
    batches: list[Batch]
    split: Split
    whole_output: bool  # whether it runs as `pipe(...)` and `backward`, or else as `train_step`
    accumulates: bool  # gradients over the steps; or else the weights are updated after each
    expected: list[Results] = field(default_factory=list)  # from the unsplit model

    def run(self, model: Model, pipe: Any = None) -> list[Results]:
        """What can be seen after each step of `model`, through `pipe` if there is one."""
        results = []
        for step, batch in enumerate(self.batches):
            if model.has_state:
                model.settings.scale, model.settings.enabled = 0.5**step, step % 2 == 0
            if pipe is None or self.whole_output:
                output = (model if pipe is None else pipe)(*batch)
                output["loss"].backward()
            else:
                output = {"loss": pipe.train_step(*batch)}
            read = ["loss", "hidden"] if self.whole_output else ["loss"]
            results.append({name: output[name].detach() for name in read} | _state(model))
            if not self.accumulates:
                _update(model)
        return results


def _state(model: Model) -> Results:
    """Leaves out what another process holds."""
    state: Results = {"calls": [getattr(block, "calls", None) for block in model.blocks]}
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if not is_remote(weight):
            state[f"gradient of {name}"] = None if weight.grad is None else weight.grad.clone()
            state[name] = weight.detach().clone()
    return state


def _update(model: Model) -> None:
    """Changes the weights as an optimizer would, but by no amount that rounding could alter."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.mul_(0.875)
    model.zero_grad()


def generate(seed: int, device: str = "cpu", lazy: bool = False) -> Program:
    """Draws until the unsplit model runs, gives no NaN, and is not ill-conditioned.

    A block may overwrite what the backward pass needs, say, or a batch may score no token.
    With `lazy`, some blocks make calls that depend on values.
    """
    for attempt in itertools.count():
        program = _draw(seed, Random(f"{seed} {attempt}"), device, lazy)
        try:
            program.expected = program.run(copy.deepcopy(program.model))
        except RuntimeError as error:
            if not any(words in str(error) for words in _REDRAWN):
                raise
            continue
        values = (item for results in program.expected for item in results.values())
        has_nan = any(isinstance(item, Tensor) and item.isnan().any() for item in values)
        # Lazy micro-batches divide by the count before they add up, and so overflow later.
        overflows = lazy and any(results["loss"].isinf() for results in program.expected)
        if not (has_nan or overflows) and not _magnifies_rounding(program):
            return program
    raise AssertionError("unreachable")


def _magnifies_rounding(program: Program) -> bool:
    """Whether the unsplit model differs from itself when its first weights move by one bit."""
    if not any(block.form == "large scores" for block in program.model.blocks):
        return False
    model = copy.deepcopy(program.model)
    model.table.data.mul_(1 + 2**-52)
    return any(differences(program.run(model), program.expected, TOLERANCE / 100))


def _draw(seed: int, random: Random, device: str, lazy: bool) -> Program:
    odds = BLOCKS | LAZY_BLOCKS if lazy else BLOCKS
    if seed % 10 == 3:
        odds = odds | {Pairs: sum(odds.values()) / 2}
    model = Model(random, odds).to(device)
    first, later = USUAL_SHAPES[0], random.choice(USUAL_SHAPES)
    if random.random() < 0.01:
        first, later = ((random.randint(1, 5), random.randint(2, 5)) for _ in range(2))
    elif model.has_state:  # Each change of state may need a trace.
        later = first
    shapes = [first, later, first][: 3 if model.has_state else 2]
    batches = [random_batch(random, *shape, model.head.targets) for shape in shapes]
    batches = [Batch(*(tensor.to(device) for tensor in batch)) for batch in batches]

    ranks, schedule = random.choice([2, 2, 3]), random.choice([*_LAPS, "zb-h1"])
    disabled = random.sample(REWRITES, random.choice([0] * 9 + [1, 3, len(REWRITES)]))
    if seed % 25 == 24:
        disabled.append(_DIVIDING_PASSES[seed % 2])
    split = Split(
        ranks,
        schedule,
        laps=_LAPS[schedule],
        microbatches=random.choice([1, 2, 2, 2, 3, 6]),
        recompute=random.random() < 0.15,
        copy_at_cuts=random.random() < 0.5,
        disabled=tuple(disabled),
    )
    return Program(seed, model, batches, split, random.random() < 0.15, random.random() < 0.4)
