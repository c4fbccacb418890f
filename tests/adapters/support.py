"""Two ranks for another engine, and comparisons with the unsplit model."""

import torch
import torch.distributed as dist

from tests.compare import assert_close
from tests.ranks import Ranks

# Uneven micro-batches, one with no scored token, other lengths, and too few rows.
LENGTHS = [(16, 14, 11, 9, 6, 3, 0), (5, 4, 0, 0, 3, 2, 1, 5), (7, 3), (4,)]


class EngineRanks:
    """Two processes apart from the shared ones, since an engine takes the default process group."""

    def __init__(self):
        self._ranks = None

    def run(self, function, *args):
        try:
            if self._ranks is None:
                self._ranks = Ranks(2, DS_ACCELERATOR="cpu")
                self._ranks.run(start_process_group)
            return self._ranks.run(function, *args)
        except BaseException:
            self.close()  # they may be out of step
            raise

    def close(self):
        if self._ranks is not None:
            self._ranks.close()
            self._ranks = None


def start_process_group():
    dist.init_process_group("gloo")


def assert_same_weights(pipe, twin):
    assert_close(dict(pipe.full_state_dict()), dict(twin.state_dict()), floor=1e-3, what="weights")


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.5, momentum=0.9)
