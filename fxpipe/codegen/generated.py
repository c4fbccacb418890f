"""Loads a segment's generated source as a module that runs, and points its errors at the model."""

from __future__ import annotations

import inspect
import itertools
import math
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
from fxpipe._torch import compat, export_support, patches
from fxpipe._torch.functional_call import WeightSlot, swapped_slots
from fxpipe.codegen.expressions import CodeTarget, opaque_path
from fxpipe.codegen.segments import Segment
from fxpipe.codegen.variables import VariableNames
from fxpipe.codegen.writer import write_segment
from fxpipe.ir.graph import SourceLine, info, where
from fxpipe.opaque.module import OpaqueModule
from fxpipe.ops.opaque_layers import DeferringProducts

_serials = itertools.count()
# Surrounds each opaque call. It is given the module, its parameters and its arguments.
opaque_call_observer: ContextVar[Callable[..., AbstractContextManager[Any]]] = ContextVar(
    "opaque_call_observer", default=lambda *call: nullcontext()
)


class GeneratedModule:
    """A segment's code on one device. It owns no weights: `bind` or `bound` supplies them.

    `live` code runs in the pipeline, under an `ops.StageContext`. Other code is plain torch.
    """

    def __init__(
        self,
        segment: Segment,
        names: VariableNames,
        device: torch.device,
        live: bool = True,
        compiled: bool = False,
    ) -> None:
        self.segment = segment
        self.device = device
        self._namespace: dict[str, Any] = {
            **vars(export_support),
            "F": torch.nn.functional,
            "math": math,
            "ops": ops,
            "checkpoint": checkpoint,
            "seeded": ops.seeded,
        }
        target = CodeTarget(self._add_global, device if live else None, compiled)
        self.source = write_segment(segment, names, target, summary=segment.name)
        self._file = f"<fxpipe {segment.name} #{next(_serials)}>"
        patches.register_source(self._file, self.source.text, owner=self)
        exec(compile(self.source.text, self._file, "exec"), self._namespace)
        self.module = self._namespace[segment.name](device)

        self._slots = {name: self._find_slot(name) for name in segment.weights}
        deferring = {node.target for node in segment.nodes if info(node).defers_weight_grad}
        for path, opaque in segment.opaque.items():
            holder = export_support.group_at(self.module, opaque_path(path))
            defers = live and segment.divided and opaque in deferring
            vars(holder)[compat.CALL_OVERRIDE] = partial(_call_opaque, opaque, self._slots, defers)
        self._forward = self._compile() if compiled else self.module.forward

    def bind(self, weights: Mapping[str, Tensor | None]) -> None:
        """Gives the module its weights, by their names in the model. `bind({})` lets go of them."""
        for name, (table, key) in self._slots.items():
            table[key] = weights.get(name)

    def bound(self, weights: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """Gives the module these weights until the context ends."""
        return swapped_slots((slot, weights.get(name)) for name, slot in self._slots.items())

    def __call__(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> tuple[Any, ...]:
        """Computes the segment's outputs. `sizes` may hold more than `source.sizes` names."""
        try:
            return self._forward(*inputs, **{name: sizes[name] for name in self.source.sizes})
        except Exception as error:
            self._add_model_line(error)
            raise

    def _add_global(self, item: Any) -> str:
        name = f"_object{len(self._namespace)}"
        self._namespace[name] = item
        return name

    def _find_slot(self, name: str) -> WeightSlot:
        path, _, key = name.rpartition(".")
        tables = compat.weight_tables(export_support.group_at(self.module, path))
        return next(table for table in tables if key in table), key

    def _compile(self) -> Callable[..., Any]:
        from fxpipe.ops.compilable import compile_stage

        with torch.inference_mode(False):
            anchor = torch.zeros((), dtype=torch.float32, device=self.device, requires_grad=True)
        self._namespace["anchor"] = anchor
        read_weight = partial(_read_weight, self._slots)
        return compile_stage(self.module.forward, self.segment.nodes, self.device, read_weight)

    def _add_model_line(self, error: Exception) -> None:
        """Adds the model's own line to the traceback, below the line generated from it."""
        found, step = None, error.__traceback__
        while step:
            is_ours = step.tb_frame.f_code.co_filename == self._file
            if is_ours and step.tb_lineno in self.source.nodes:
                found = step
            step = step.tb_next
        if found:
            about = info(self.source.nodes[found.tb_lineno])
            error.add_note(f"Raised in {where(about.module, about.line)}.")
            if about.line:
                found.tb_next = _traceback_at(about.line, found.tb_next)


def _read_weight(slots: Mapping[str, WeightSlot], name: str) -> Tensor:
    table, key = slots[name]
    return table[key]


def _call_opaque(
    opaque: OpaqueModule,
    slots: Mapping[str, WeightSlot],
    defers: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs one of the model's own modules on the weights that are bound to the stage."""
    parameters = {name: _read_weight(slots, name) for name in opaque.parameters}
    addresses = {name: bound.data_ptr() for name, bound in parameters.items()}
    observer = opaque_call_observer.get()(opaque, parameters, (args, kwargs))
    with DeferringProducts(parameters.values()) if defers else nullcontext():
        result = opaque.invoke(parameters, args, kwargs, observer)
    for name, bound in parameters.items():
        if bound.data_ptr() != addresses[name]:  # the module assigned to `weight.data`
            opaque.parameters[name].data = bound.data.to(opaque.parameters[name].device)
    return result


def _traceback_at(line: SourceLine, below: TracebackType | None) -> TracebackType:
    """A traceback needs a frame, so one is made by running code that claims to be that line."""
    code = compile("frame = current()", line.file, "exec")
    scope: dict[str, Any] = {"current": inspect.currentframe}
    exec(code.replace(co_name=line.function, co_firstlineno=line.number), scope)
    return TracebackType(below, scope.pop("frame"), -1, line.number)
