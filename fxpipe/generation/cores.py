"""While one CPU rank computes a token the others on its host wait, so it may use their cores."""

from __future__ import annotations

import ctypes
import os

import torch


class Cores:
    def __init__(self, sharers: int) -> None:
        """`sharers` counts the ranks whose threads are pooled, with this one."""
        self._own = torch.get_num_threads()
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else self._own
        self._total, self._taken = min(self._own * sharers, allowed), False
        self._dismiss = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)

    def take(self) -> None:
        if not self._taken and self._total > self._own:
            torch.set_num_threads(self._total)
            self._taken = True

    def give_back(self) -> None:
        if self._taken:
            torch.set_num_threads(self._own)
            self._taken = False
            if self._dismiss:  # idle OpenMP threads would spin on the cores of the next rank
                self._dismiss(1)
