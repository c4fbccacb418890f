"""The chain of a model that has no graph: its blocks, or the modules that have weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from fxpipe.ir.inputs import Inputs
from fxpipe.partition.blocks import block_of
from fxpipe.partition.cost.chain import Chain, ChainEdge
from fxpipe.partition.cost.chain_weights import list_weights
from fxpipe.partition.cost.roofline import counted_seconds
from fxpipe.partition.cost.timing import with_python
from fxpipe.partition.hardware.devices import Cluster, Device
from fxpipe.partition.untraced.counting import UnitCount, count_units

# Seconds in the interpreter, by pass: for each kernel, and more where processes take turns.
_PYTHON_CALL = np.array([10e-6, 10e-6, 0.0])
_PYTHON_WATCHED = np.array([300e-6, 0.0, 0.0])
_PYTHON_TURN = np.array([4e-3, 2e-3, 0.0])


class ModuleChain:
    """Cuts fall between blocks if `whole_blocks` and there are enough, since a block that has
    weights on two ranks cannot run on one. Otherwise they fall between any two layers."""

    def __init__(self, model: nn.Module, cluster: Cluster, whole_blocks: bool) -> None:
        self._model = model
        self._cluster = cluster
        sizes = {name: weight.numel() for name, weight in model.named_parameters()}
        paths = {name: name.rpartition(".")[0] for name in sizes}
        blocks = {name: block_of(path) or path for name, path in paths.items()}
        totals: Counter[str] = Counter()
        for name, block in blocks.items():
            totals[block] += sizes[name]
        ranks = len(cluster)
        if (
            whole_blocks
            and len(totals) >= 2 * ranks
            and max(totals.values()) * ranks <= totals.total()
        ):
            paths = blocks
        self._modules = tuple(dict.fromkeys(paths.values())) or ("",)
        index = {path: unit for unit, path in enumerate(self._modules)}
        self._units = {name: index[path] for name, path in paths.items()}
        readers = {name: [unit] for name, unit in self._units.items()}
        self._weights = list_weights(model, readers, self._modules)
        self._weight_bytes = np.zeros(len(self._modules))
        for weight in self._weights:
            self._weight_bytes[weight.readers[0]] += weight.nbytes

    def of_weights(self) -> Chain:
        """Takes each unit to be one pass over its weights, with no activations."""
        zeros, devices = np.zeros(len(self._modules)), self._cluster.devices
        seconds = {d: np.outer(d.seconds(0, self._weight_bytes, ""), (1, 2, 0)) for d in devices}
        return Chain(
            names=tuple(f"{path}:module" for path in self._modules),
            modules=self._modules,
            seconds=seconds,
            saved_bytes=zeros,
            deferred_bytes=zeros,
            scratch_bytes=zeros,
            edges=(),
            weights=self._weights,
        )

    def of_run(self, inputs: Inputs, loss_fn: Callable[..., Any] | None) -> Chain | None:
        """The costs that a run on this batch shows. None if no run gets through the model."""
        found = count_units(self._model, loss_fn, inputs, self._units)
        if found is None:
            return None
        counts = [found.get(unit, UnitCount()) for unit in range(len(self._modules))]
        edges = (
            ChainEdge(unit, (unit + 1,), reader.input_bytes, counts[unit].has_backward)
            for unit, reader in enumerate(counts[1:])
        )
        return replace(
            self.of_weights(),
            seconds={device: self._seconds(counts, device) for device in self._cluster.devices},
            saved_bytes=np.array([count.saved_bytes for count in counts], float),
            # A call's results and their gradients; a checkpoint makes all of its own again.
            scratch_bytes=np.array([2 * c.largest_bytes + _recomputed(c) for c in counts], float),
            edges=tuple(edge for edge in edges if edge.nbytes),
            replicated_bytes=sum(tensor.numel() * tensor.itemsize for tensor in inputs.tensors),
        )

    def _seconds(self, counts: list[UnitCount], device: Device) -> np.ndarray:
        busy, python = np.zeros((2, len(counts), 3))
        cluster = self._cluster
        takes_turns = cluster.present and not cluster.one_process
        for unit, count in enumerate(counts):
            nbytes = int(self._weight_bytes[unit])
            forward, *backward = counted_seconds(count.work, 1, nbytes, count.dtype, device)
            busy[unit, :2] = forward, sum(backward) + forward * count.is_checkpointed
            python[unit] = _PYTHON_CALL * count.work.launches
            if takes_turns and count.work.launches:  # Each other rank is sent its result.
                sending = (len(cluster) - 1) * device.link.seconds(count.input_bytes)
                busy[unit, :2] += sending
                python[unit] += _PYTHON_WATCHED * count.work.launches + _PYTHON_TURN
            if not count.has_backward:
                busy[unit, 1] = python[unit, 1] = 0
        return with_python(busy, python, device)


def _recomputed(count: UnitCount) -> float:
    """Kernels write about half of the bytes that they move."""
    return (count.work.product_bytes + count.work.other_bytes) / 2 if count.is_checkpointed else 0
