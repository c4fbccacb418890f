"""Turns generated source into modules that run, and their errors into the user's own lines."""

from __future__ import annotations

import importlib
import inspect
import itertools
import linecache
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fxpipe import ops
from fxpipe._torch import compat, export_support
from fxpipe._torch.functional_call import swapped_slots
from fxpipe.codegen.segments import Segment
from fxpipe.codegen.variables import VariableNames
from fxpipe.codegen.writer import SegmentWriter, opaque_path
from fxpipe.ir.graph import SourceLine, info, where
from fxpipe.opaque.module import OpaqueModule

_serials = itertools.count()
# Surrounds each opaque call. It is given the module, its parameters and its arguments.
opaque_call_observer: ContextVar[Callable[..., AbstractContextManager[Any]]] = ContextVar(
    "observer", default=lambda *call: nullcontext()
)


class GeneratedModule:
    """A segment as a module on one device. Unless `live`, it runs under ordinary autograd."""

    def __init__(
        self,
        segment: Segment,
        names: VariableNames,
        device: torch.device,
        live: bool = True,
        compiled: bool = False,
    ) -> None:
        self.segment, self.device = segment, device
        self._namespace: dict[str, Any] = {
            **vars(export_support),
            "F": torch.nn.functional,
            "math": math,
            "layers": ops,
            "checkpoint": checkpoint,
            "seeded": ops.seeded,
        }
        compilable = None
        if compiled:  # importing it registers operators
            compilable = importlib.import_module("fxpipe.ops.compilable")
            with torch.inference_mode(False):
                anchor = torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)
            self._namespace.update(compilable=compilable, anchor=anchor)
        writer = SegmentWriter(segment, names, self._external, device if live else None, compilable)
        self.source = writer.write(segment.name)
        self._file = file = f"<fxpipe {segment.name} #{next(_serials)}>"
        linecache.cache[file] = 0, None, self.source.text.splitlines(keepends=True), file
        weakref.finalize(self, linecache.cache.pop, file, None)
        exec(compile(self.source.text, file, "exec"), self._namespace)
        self.module = self._namespace[segment.name](device)
        self._forward, self._handovers = self.module.forward, {}
        if compilable:
            self._forward = compilable.compiled(self._forward)
            found = {node.name: compilable.handover(node) for node in segment.nodes}
            self._handovers = {key: handover for key, handover in found.items() if handover}

        self._slots = {name: self._slot(name) for name in segment.weights}
        for path, opaque in segment.opaque.items():
            stand_in = export_support.group_at(self.module, opaque_path(path))
            vars(stand_in)[compat.CALL_OVERRIDE] = partial(_call, opaque, self._slots)

    def _external(self, item: Any) -> str:
        name = f"_object{len(self._namespace)}"
        self._namespace[name] = item
        return name

    def _slot(self, name: str) -> tuple[dict[str, Any], str]:
        path, _, key = name.rpartition(".")
        tables = compat.weight_tables(export_support.group_at(self.module, path))
        return next(table for table in tables if key in table), key

    def bind(self, weights: Mapping[str, Tensor | None]) -> None:
        for name, (table, key) in self._slots.items():
            table[key] = weights.get(name)

    def bound(self, weights: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """Gives the module these weights until the context ends."""
        return swapped_slots((slot, weights.get(name)) for name, slot in self._slots.items())

    def __call__(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> tuple[Any, ...]:
        if self._handovers and not (taken := ops.current_context().handovers):
            for key, (weight, handover) in self._handovers.items():
                table, name = self._slots[weight]
                taken[key] = partial(handover, table[name])
        try:
            return self._forward(*inputs, **{name: sizes[name] for name in self.source.sizes})
        except Exception as error:
            self._locate(error)
            raise

    def _locate(self, error: Exception) -> None:
        """Adds the model's own line to the traceback, below the line generated from it."""
        found, step = None, error.__traceback__
        while step:
            if (
                step.tb_frame.f_code.co_filename == self._file
                and step.tb_lineno in self.source.nodes
            ):
                found = step
            step = step.tb_next
        if found:
            about = info(self.source.nodes[found.tb_lineno])
            error.add_note(f"Raised in {where(about.module, about.line)}.")
            if about.line:
                found.tb_next = _traceback_at(about.line, found.tb_next)


def _call(opaque: OpaqueModule, slots: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    parameters = {name: slots[name][0][slots[name][1]] for name in opaque.parameters}
    places = {name: stand_in.data_ptr() for name, stand_in in parameters.items()}
    watching = opaque_call_observer.get()(opaque, parameters, (args, kwargs))
    result = opaque.invoke(parameters, args, kwargs, watching)
    for name, stand_in in parameters.items():
        if stand_in.data_ptr() != places[name]:  # the module assigned to `weight.data`
            opaque.parameters[name].data = stand_in.data.to(opaque.parameters[name].device)
    return result


def _traceback_at(line: SourceLine, below: TracebackType | None) -> TracebackType:
    """A traceback needs a frame, so one is made by running code that claims to be that line."""
    code = compile("frame = current()", line.file, "exec")
    scope: dict[str, Any] = {"current": inspect.currentframe}
    exec(code.replace(co_name=line.function, co_firstlineno=line.number), scope)
    return TracebackType(below, scope.pop("frame"), -1, line.number)
