"""A model's inference through its stages on ONNX Runtime, and those stages as files."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.fx import Node

from fxpipe._torch import compat
from fxpipe._torch.rng import StepSeed
from fxpipe.adapters.cutter import CutOptions, ModelCutter, require
from fxpipe.adapters.onnx_graphs import CPU, OnnxGraphs
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.pytree import unflatten
from fxpipe.ir.sizes import SizePoint, evaluate
from fxpipe.ir.trace import Trace
from fxpipe.runtime.cached_program import CachedProgram


def to_onnx(
    model: nn.Module,
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    stages: int | None = None,
    providers: Sequence[Any] | None = None,
    **options: Unpack[CutOptions],
) -> OnnxStages:
    """Cuts `model`, by default into two stages, and exports each as one graph."""
    require("onnxscript", "onnx")
    with torch.inference_mode(False), torch.no_grad():
        cutter = ModelCutter(model, (example_args, example_kwargs), stages, CPU, options)
    return OnnxStages(cutter, providers)


class OnnxStages:
    """Runs the stages on ONNX Runtime when it is called like the model.

    It exports them again for other kinds of input, and after the weights have changed.
    """

    def __init__(self, cutter: ModelCutter, providers: Sequence[Any] | None) -> None:
        self.plan = cutter.plan
        self._cutter = cutter
        self._providers = providers
        self._graphs: WeakKeyDictionary[CachedProgram, OnnxGraphs] = WeakKeyDictionary()
        self._sessions: WeakKeyDictionary[OnnxGraphs, list[Any]] = WeakKeyDictionary()
        self._weights: list[tuple[int, int]] = []  # each one's address and version, as exported
        self._export(cutter.example)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = Inputs.of(self._cutter.model.forward, args, kwargs)
        graphs, trace, point = self._export(inputs)
        given = (tensor.numpy(force=True) for tensor in inputs.tensors)
        arrays = dict(zip(graphs.inputs.values(), given, strict=True))
        for session in self._sessions_for(graphs):
            taken = {port.name: arrays[port.name] for port in session.get_inputs()}
            names = [port.name for port in session.get_outputs()]
            arrays = dict(zip(names, session.run(names, taken), strict=True))
        device = inputs.tensors[0].device if inputs.tensors else CPU

        def leaf(item: Any) -> Any:
            if not isinstance(item, Node):
                return evaluate(item.expr, point)
            if item.op == "get_attr":
                return trace.weights[str(item.target)]
            return torch.from_numpy(arrays[graphs.outputs[item]]).to(device)

        return unflatten(trace.output, [*map(leaf, trace.results)])

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes the example's graphs as `stage_0.onnx` and so on, and returns their paths."""
        if taken := sorted(Path(folder).glob("stage_*.onnx*")):
            raise FileExistsError(f"{taken[0]} exists. Move it away, or save to another folder.")
        return _save(self._export(self._cutter.example)[0], Path(folder))

    def _export(self, inputs: Inputs) -> tuple[OnnxGraphs, Trace, SizePoint]:
        """Graphs that hold for these inputs and the present weights, and their trace and sizes."""
        cutter = self._cutter
        tensors = *cutter.model.parameters(), *cutter.model.buffers()
        weights = [(tensor.data_ptr(), compat.version(tensor)) for tensor in tensors]
        if weights != self._weights:
            self._graphs.clear()
            self._weights = weights
        with torch.inference_mode(False), torch.no_grad():
            cached, point = cutter.trace(inputs, StepSeed())
            program = cached.program
            if cached not in self._graphs or not self._graphs[cached].accepts(inputs.tensors):
                any_batch = cutter.cache.traces.holds_for_one_row(program.trace, inputs)
                cuts = cutter.cuts(cached, point)
                self._graphs[cached] = OnnxGraphs(program, cuts, inputs.tensors, any_batch)
        return self._graphs[cached], program.trace, point

    def _sessions_for(self, graphs: OnnxGraphs) -> list[Any]:
        if graphs not in self._sessions:
            runtime = require("onnxruntime", "onnx")
            options = runtime.SessionOptions()
            options.intra_op_num_threads = torch.get_num_threads()
            # The stages take turns on the same cores, so one that has finished must not spin.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                self._sessions[graphs] = [
                    runtime.InferenceSession(path, options, self._providers)
                    for path in _save(graphs, Path(folder))
                ]
        return self._sessions[graphs]


def _save(graphs: OnnxGraphs, folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"stage_{index}.onnx" for index in range(len(graphs.programs))]
    for program, path in zip(graphs.programs, paths, strict=True):
        program.save(path)
    return paths
