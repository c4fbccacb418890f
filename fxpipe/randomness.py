"""Random numbers that do not depend on how the work is spread over threads and processes.

Dropout takes no generator, so each random operation reseeds torch's own under a lock, from
(step, operation, micro-batch). A seeded run then repeats, and recomputation redraws its masks.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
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


def get_state(devices: Sequence[torch.device] = ()) -> dict[str, Any]:
    """Of every global generator that a model may draw from."""
    kind, keys, *position = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *position),
        "torch": torch.get_rng_state(),
        "devices": [
            (device.type, torch.get_device_module(device).get_rng_state(device))
            for device in _accelerators(devices)
        ],
    }


def set_state(state: dict[str, Any], devices: Sequence[torch.device] = ()) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for device, (kind, saved) in zip(_accelerators(devices), state["devices"], strict=False):
        if device.type == kind:
            torch.get_device_module(device).set_rng_state(saved, device)


def align(gather: Callable[[str, Any], list[Any]], device: torch.device) -> None:
    """Every process that `gather` reaches goes on from the first one's state."""
    set_state(gather("shares its random state", get_state([device]))[0], [device])


@contextmanager
def isolated(*key: object) -> Iterator[None]:
    """Draws on the CPU follow from `key` alone, and leave no trace afterwards."""
    seed = random.Random(repr(key)).getrandbits(63)
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with reseeded(torch.device("cpu"), seed):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _accelerators(devices: Sequence[torch.device]) -> list[torch.device]:
    return [device for device in dict.fromkeys(devices) if device.type != "cpu"]
