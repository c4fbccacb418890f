"""The state of every global random generator that a model may draw from."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fxpipe.randomness import reseeded


def get_state(devices: Sequence[torch.device] = ()) -> dict[str, Any]:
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


@contextmanager
def seeded(*key: object) -> Iterator[None]:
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
