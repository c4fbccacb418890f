"""The job's ranks, arranged in a grid whose axes are named for the kinds of parallelism."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fxpipe.partition.parallelism import mesh_shape

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

PIPELINE = "pp"
DATA = "dp"
TENSOR = "tp"
AXES = PIPELINE, DATA, TENSOR

# The names that a user's `DeviceMesh` may have for each axis.
_ALIASES = {
    **dict.fromkeys(("pp", "pipe", "pipeline", "pipeline_parallel"), PIPELINE),
    **dict.fromkeys(("dp", "data", "data_parallel", "dp_shard", "dp_replicate", "fsdp"), DATA),
    **dict.fromkeys(("tp", "tensor", "tensor_parallel", "model"), TENSOR),
}


@dataclass(frozen=True, eq=False)
class Mesh:
    """A grid of ranks, and this process's place in it. Its methods take the axes by name."""

    grid: np.ndarray  # of ranks, with one dimension for each of AXES
    rank: int

    def size(self, axis: str) -> int:
        return self.grid.shape[AXES.index(axis)]

    def index(self, axis: str) -> int:
        """This process's coordinate along an axis."""
        return self._own_coordinates[axis]

    def coordinates(self, rank: int) -> dict[str, int]:
        return dict(zip(AXES, np.argwhere(self.grid == rank)[0].tolist(), strict=True))

    def ranks_along(self, *axes: str) -> list[int]:
        """The ranks that differ from this one only along `axes`."""
        where = tuple(slice(None) if axis in axes else self.index(axis) for axis in AXES)
        return self.grid[where].flatten().tolist()

    def ranks_at(self, axis: str, index: int) -> list[int]:
        """All ranks that have this coordinate along an axis."""
        return self.grid.take(index, AXES.index(axis)).flatten().tolist()

    @cached_property
    def _own_coordinates(self) -> dict[str, int]:
        return self.coordinates(self.rank)


def grid_of_sizes(
    processes: int, pipeline: int | None, data: int | None, tensor: int | None
) -> np.ndarray:
    """The grid for the sizes that the user gave. `mesh_shape` fills in the others."""
    shape = mesh_shape(processes, pipeline, data, tensor)
    if math.prod(shape) != processes:
        sizes = {"pipeline_parallel": pipeline, "data_parallel": data, "tensor_parallel": tensor}
        given = " x ".join(f"{name}={size}" for name, size in sizes.items() if size)
        raise ValueError(
            f"{given} does not fit this job's {processes} process(es): the three sizes must "
            f"multiply to that number. Change them, or start {math.prod(shape)} with torchrun."
        )
    return np.arange(processes).reshape(shape)


def grid_of_mesh(processes: int, mesh: DeviceMesh) -> np.ndarray:
    """The grid for a user's `DeviceMesh`. Dimensions that name the same axis are merged."""
    names = getattr(mesh, "mesh_dim_names", None) or ()
    axes = [_ALIASES.get(name.lower()) for name in names]
    if not axes or None in axes:
        raise ValueError(
            f"mesh={mesh!r}: give a DeviceMesh with mesh_dim_names from 'pp', 'dp' and 'tp'."
        )
    grid = mesh.mesh.numpy()
    if grid.size != processes:
        raise ValueError(f"The mesh has {grid.size} of the job's {processes} ranks. Give it all.")
    order, shape = [], []
    for axis in AXES:
        dims = [dim for dim, found in enumerate(axes) if found == axis]
        order += dims
        shape.append(math.prod(grid.shape[dim] for dim in dims))
    return grid.transpose(order).reshape(shape)
