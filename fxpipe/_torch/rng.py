"""Random numbers that do not depend on how the work is spread over threads and processes.

Dropout takes no generator, so each random operation reseeds torch's own, under that device's
lock, from (step, operation, micro-batch). A seeded run then repeats, and recomputation redraws its
masks.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")

_locks: dict[torch.device, Any] = {}
_thread = threading.local()


class StepSeed:
    """The seed of one call of the pipeline.

    It is drawn when first needed, so a model with no random operation leaves torch's state alone.
    """

    def __init__(self) -> None:
        self._seed: int | None = None
        self._generator_states: tuple[Tensor, Tensor] | None = None  # before and after its draw
        self.used = False  # whether any operation has been seeded from it

    @staticmethod
    def draw() -> int:
        return int(torch.randint(2**62, (), device="cpu"))

    @classmethod
    def peek(cls) -> int:
        """What the next draw would give."""
        with lock(CPU):
            state = torch.get_rng_state()
            seed = cls.draw()
            torch.set_rng_state(state)
        return seed

    def adopt(self, seed: int) -> None:
        """Takes the seed that all processes have agreed on."""
        self._seed = seed

    def put_back(self) -> None:
        """Undoes the draw, unless others have followed it. It is for a trace that goes unused."""
        if self._generator_states:
            before, after = self._generator_states
            with lock(CPU):
                if torch.get_rng_state().equal(after):
                    torch.set_rng_state(before)
                    self._seed, self._generator_states, self.used = None, None, False

    def for_replica(self, index: int) -> StepSeed:
        """The seed for one data-parallel replica, whose rows need random numbers of their own."""
        return _ReplicaSeed(self, index)

    @property
    def common(self) -> StepSeed:
        """The seed for random tensors with no batch axis, which all replicas draw alike."""
        return self

    def seeded(self, device: torch.device, *key: int) -> AbstractContextManager[Any]:
        """Seeds the generators that code on `device` draws from, for the operation `key`."""
        return reseeded(device, self._derive(*key))

    @contextmanager
    def seeded_by(
        self, reseed: Callable[[int], AbstractContextManager[Any]], *key: int
    ) -> Iterator[Any]:
        """Like `seeded`, but leaves the generators to `reseed`, which is given the seed."""
        with reseed(self._derive(*key)), self.unmanaged() as mode:
            yield mode

    def unmanaged(self) -> AbstractContextManager[Any]:
        """Surrounds random code that `seeded` does not, such as a model that is not traced."""
        return nullcontext()

    def _derive(self, *key: int) -> int:
        if self._seed is None:
            with lock(CPU), drawing_from(torch.default_generator):
                if self._seed is None:  # another thread may have drawn it meanwhile
                    before = torch.get_rng_state()
                    self._seed = self.draw()
                    self._generator_states = before, torch.get_rng_state()
        self.used = True
        return hash((self._seed, *key))


class _ReplicaSeed(StepSeed):
    """Adds a replica's index to every key of the seed that all replicas share."""

    def __init__(self, common: StepSeed, index: int) -> None:
        self._common = common
        self._index = index

    @property
    def common(self) -> StepSeed:
        return self._common

    def seeded(self, device: torch.device, *key: int) -> Any:
        return self._common.seeded(device, *key, self._index)

    def seeded_by(self, reseed: Any, *key: int) -> Any:
        return self._common.seeded_by(reseed, *key, self._index)


@contextmanager
def reseeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds the generators that code on `device` draws from, and puts them back afterwards."""
    # Every thread takes an accelerator's lock before the CPU's.
    on_device = nullcontext() if device.type == "cpu" else reseeded_device(device, seed)
    with on_device, reseeded_device(CPU, seed):
        yield


@contextmanager
def reseeded_device(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds only the device's own generator, and puts it back afterwards."""
    with locked_generator(device) as generator:
        generator.manual_seed(seed % 2**63)
        yield


@contextmanager
def locked_generator(device: torch.device) -> Iterator[torch.Generator]:
    """Locks a device's default generator, and puts its state back afterwards."""
    if device.type == "cpu":
        device, generator = CPU, torch.default_generator
        in_use: AbstractContextManager[Any] = drawing_from(generator)
    else:
        if device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        generator = torch.get_device_module(device).default_generators[device.index]
        in_use = nullcontext()
    with lock(device), in_use:
        state = generator.get_state()
        try:
            yield generator
        finally:
            generator.set_state(state)


def lock(device: torch.device) -> Any:
    """The reentrant lock of a device's default generator."""
    return _locks.get(device) or _locks.setdefault(device, threading.RLock())


def thread_generator() -> torch.Generator:
    """The CPU generator that this thread should draw from; see `ops/generators.py`."""
    return getattr(_thread, "generator", torch.default_generator)


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Makes `generator` what `thread_generator` gives in this thread."""
    outer = thread_generator()
    _thread.generator = generator
    try:
        yield
    finally:
        _thread.generator = outer


def get_state(devices: Sequence[torch.device] = ()) -> dict[str, Any]:
    """The state of every global generator that a model on these devices may draw from."""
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
    """Restores what `get_state` gave. A state of another kind of device is left out."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for device, (kind, saved) in zip(_accelerators(devices), state["devices"], strict=False):
        if device.type == kind:
            torch.get_device_module(device).set_rng_state(saved, device)


def align(gather: Callable[[str, Any], list[Any]], device: torch.device) -> None:
    """Gives every process that `gather` reaches the first one's random state."""
    state = get_state([device])
    state["torch"] = _to_bytes(state["torch"])
    state["devices"] = [(kind, _to_bytes(saved)) for kind, saved in state["devices"]]
    state = gather("shares its random state", state)[0]
    state["torch"] = _from_bytes(state["torch"])
    state["devices"] = [(kind, _from_bytes(saved)) for kind, saved in state["devices"]]
    set_state(state, [device])


def _to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _from_bytes(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


@contextmanager
def isolated(*key: object) -> Iterator[None]:
    """Seeds Python, NumPy and torch's CPU generator from `key` alone, and then restores them."""
    seed = random.Random(repr(key)).getrandbits(63)
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with reseeded(CPU, seed):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _accelerators(devices: Sequence[torch.device]) -> list[torch.device]:
    return [device for device in dict.fromkeys(devices) if device.type != "cpu"]
