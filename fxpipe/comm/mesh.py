"""Which process does what: the job's ranks, arranged as pipeline x data x tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fxpipe.partition.parallelism import check_sizes

PIPELINE, DATA, TENSOR = AXES = "pp", "dp", "tp"
_SPELLINGS = {
    **dict.fromkeys(("pp", "pipe", "pipeline", "pipeline_parallel"), PIPELINE),
    **dict.fromkeys(("dp", "data", "data_parallel", "dp_shard", "dp_replicate", "fsdp"), DATA),
    **dict.fromkeys(("tp", "tensor", "tensor_parallel", "model"), TENSOR),
}


@dataclass(frozen=True, eq=False)
class Mesh:
    grid: np.ndarray  # of ranks, with an axis for each of AXES
    rank: int

    def size(self, axis: str) -> int:
        return self.grid.shape[AXES.index(axis)]

    def index(self, axis: str) -> int:
        """This process's place along an axis."""
        return self._here[AXES.index(axis)]

    def team(self, *axes: str) -> list[int]:
        """The ranks that differ from this one only along `axes`."""
        where = tuple(slice(None) if axis in axes else self.index(axis) for axis in AXES)
        return self.grid[where].flatten().tolist()

    def place(self, rank: int) -> list[int]:
        return np.argwhere(self.grid == rank)[0].tolist()

    @cached_property
    def _here(self) -> list[int]:
        return self.place(self.rank)


def grid_of_sizes(
    processes: int, pipeline: int | None, data: int | None, tensor: int | None
) -> np.ndarray:
    """The pipeline takes the ranks that are left; if its size is given, the replicas do."""
    check_sizes(pipeline, data, tensor)
    sizes = {"pipeline_parallel": pipeline, "data_parallel": data, "tensor_parallel": tensor}
    product = math.prod(size or 1 for size in sizes.values())
    rest = max(processes // product, 1)
    shape = pipeline or rest, data or (rest if pipeline else 1), tensor or 1
    if math.prod(shape) != processes:
        given = " x ".join(f"{name}={size}" for name, size in sizes.items() if size)
        raise ValueError(
            f"{given} does not fit this job's {processes} process(es): the three sizes must "
            f"multiply to that number. Change them, or start {math.prod(shape)} with torchrun."
        )
    return np.arange(processes).reshape(shape)


def grid_of_mesh(processes: int, mesh: Any) -> np.ndarray:
    names = getattr(mesh, "mesh_dim_names", None) or ()
    axes = [_SPELLINGS.get(name.lower()) for name in names]
    if not axes or None in axes:
        raise ValueError(
            f"mesh={mesh!r}: give a DeviceMesh with mesh_dim_names from 'pp', 'dp' and 'tp'."
        )
    grid = mesh.mesh.numpy()
    if grid.size != processes:
        raise ValueError(f"The mesh has {grid.size} of the job's {processes} ranks. Give it all.")
    order = [dim for axis in AXES for dim, found in enumerate(axes) if found == axis]
    shape = [math.prod(n for n, a in zip(grid.shape, axes, strict=True) if a == x) for x in AXES]
    return grid.transpose(order).reshape(shape)
