"""Random numbers that do not depend on the order in which threads happen to run.

Dropout takes no generator, so each random operation reseeds torch's own under a lock, from
(step, operation, micro-batch). A seeded run then repeats, and recomputation redraws its masks.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

LOCK = threading.RLock()


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index or 0]


class StepSeed:
    """One call's seed. It is drawn when first needed, so a model with no noise draws nothing."""

    def __init__(self) -> None:
        self._seed: int | None = None
        self.used = False

    @staticmethod
    def draw() -> int:
        return int(torch.randint(2**62, (), device="cpu"))

    @classmethod
    def peek(cls) -> int:
        """What the next draw would give."""
        with LOCK:
            state, seed = torch.get_rng_state(), cls.draw()
            torch.set_rng_state(state)
        return seed

    def adopt(self, seed: int) -> None:
        """Takes the seed that all processes have agreed on."""
        self._seed = seed

    def for_replica(self, index: int) -> StepSeed:
        """Another replica has other rows, which need other noise."""
        return _ReplicaSeed(self, index)

    @contextmanager
    def seeded(self, device: torch.device, *key: int) -> Iterator[None]:
        with LOCK:
            if self._seed is None:
                self._seed = self.draw()
            self.used = True
            with reseeded(device, hash((self._seed, *key))):
                yield

    def unmanaged(self) -> AbstractContextManager[Any]:
        """Surrounds a model that runs in one thread, and so can draw as it likes."""
        return nullcontext()


class _ReplicaSeed(StepSeed):
    def __init__(self, common: StepSeed, index: int) -> None:
        self._common, self._index = common, index

    def seeded(self, device: torch.device, *key: int) -> Any:
        return self._common.seeded(device, *key, self._index)


@contextmanager
def reseeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds the generators that code on `device` draws from, and puts them back afterwards."""
    with LOCK:
        saved = {g: g.get_state() for g in (torch.default_generator, _generator(device))}
        for generator in saved:
            generator.manual_seed(seed % 2**63)
        try:
            yield
        finally:
            for generator, state in saved.items():
                generator.set_state(state)
