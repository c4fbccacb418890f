"""Puts together the source files and the tensors of an exported package."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from fxpipe._torch import export_support
from fxpipe.codegen import segments, syntax
from fxpipe.codegen.export import forward
from fxpipe.codegen.export.objects import ObjectEmitter
from fxpipe.codegen.expressions import CodeTarget
from fxpipe.codegen.syntax import NotEmittable, docstring
from fxpipe.codegen.variables import VariableNames
from fxpipe.codegen.writer import class_header, write_segment
from fxpipe.ir.graph import ROOT
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.program import Program
from fxpipe.partition.plan import Plan

_IMPORTS = {
    "math": "import math\n\n",
    "torch": "import torch\n",
    "F": "import torch.nn.functional as F\n",
    "checkpoint": "from torch.utils.checkpoint import checkpoint\n",
}
_HELPERS = ["ITEM"] + [
    name
    for name, item in vars(export_support).items()
    if getattr(item, "__module__", "") == export_support.__name__
]
_PROLOGUE = "What needs no parameter, such as masks and positions"
_IDLE = "Has work only in train_step, such as slices of the output layer"
_PASS_THE_MODEL = """

    `model` is the original model, or a dictionary of its modules by name. It supplies the
    modules that are defined where they cannot be imported.
    """


class PackageSource:
    """An exported package in memory: `sources` holds text, and `weights` tensors, by file name.

    With no `program`, the model is itself the package's one opaque module. `any_batch`: the graph
    is known to hold for a batch of one row as well. `any_mode`: in both `train()` and `eval()`.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        program: Program | None,
        cuts: Sequence[int],
        plan: Plan,
        any_batch: bool = False,
        any_mode: bool = True,
    ) -> None:
        self._model = model
        self._plan = plan
        self._title = docstring(type(model).__name__)
        self._tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        self._objects = ObjectEmitter({id(tensor): name for name, tensor in self._tensors.items()})
        self._classes: dict[str, str] = {}  # the `Stage` class in each module of the package
        self._passed: list[str] = []  # opaque modules that the caller of `load` must supply
        self._rebuilt: dict[str, str] = {}  # the other opaque modules, as code
        self._aliases: dict[str, str] = {}  # a tied weight's other names, within opaque modules
        self.sources = {
            "support.py": inspect.getsource(export_support),
            "plan.json": plan.to_json(),
        }

        if program:
            self._tensors |= program.trace.weights
            body = [] if any_mode else ["self.check_mode()"]
            body += self._write_traced(inputs, program, cuts, any_batch)
        else:
            body = self._write_untraced()
        self.weights = self._weight_files()
        if self._objects.classes:
            classes = "\n\n".join(self._objects.classes.values())
            summary = "The model's custom autograd functions."
            self.sources["functions.py"] = _source_file(summary, classes, {})
        if self._rebuilt:
            self._add_module("opaque", "Modules that run as they are.", self._opaque_code())
        members = {"opaque": ["rebuild"]} | {file: [name] for file, name in self._classes.items()}
        code = self._model_code(body) + self._load_code()
        self._add_module("__init__", self._introduction(), code, members)

    def _write_traced(
        self, inputs: Inputs, program: Program, cuts: Sequence[int], any_batch: bool
    ) -> list[str]:
        """Adds a module for each segment. Returns the body of `Model.forward`."""
        parts = segments.for_export(program, cuts)
        names = VariableNames(program.trace, parts)
        modules = {"prologue": (parts.prologue, _PROLOGUE)} if parts.prologue.nodes else {}
        for index, (stage, segment) in enumerate(zip(self._plan.stages, parts.stages, strict=True)):
            modules[f"stage_{index}"] = segment, stage.modules if segment.nodes else _IDLE

        calls = []
        target = CodeTarget(self._objects.require)
        for module, (segment, summary) in modules.items():
            source = write_segment(segment, names, target, docstring(summary))
            self._add_module(module, f"{segment.name} of {self._title}.", source.text)
            self._classes[module] = segment.name
            if segment.nodes:
                calls.append(forward.call_segment(module, segment, names, source.sizes))
            for path in segment.opaque:
                self._add_opaque(path)
        return [
            *forward.read_arguments(inputs, program.trace, names, self._objects),
            *forward.check_sizes(program.trace, names, any_batch),
            *calls,
            *forward.return_output(program.trace, names, self._objects),
        ]

    def _write_untraced(self) -> list[str]:
        """Adds stages that only hold weights. Returns the body of `Model.forward`."""
        for index, stage in enumerate(self._plan.stages):
            weights = {name: self._tensors[name] for name in (*stage.parameters, *stage.buffers)}
            lines = class_header(f"Stage{index}", docstring(stage.modules), weights)
            summary = f"The weights of stage {index}. The model's own forward computes with them."
            self._add_module(f"stage_{index}", summary, "\n".join(lines))
            self._classes[f"stage_{index}"] = f"Stage{index}"
        self._add_opaque(ROOT)
        return ["return self.model(*args, **kwargs)"]

    def _add_module(
        self, name: str, summary: str, code: str, members: Mapping[str, list[str]] | None = None
    ) -> None:
        """`members`: what it may import from the package, beside custom functions and helpers."""
        functions = [cls.__name__ for cls in self._objects.classes]
        offered = {"functions": functions, **(members or {}), "support": sorted(_HELPERS)}
        self.sources[f"{name}.py"] = _source_file(summary, code, offered)

    def _add_opaque(self, path: str) -> None:
        """Notes how `load` gets the opaque module at `path`, and which of its weights are tied."""
        module = self._model.get_submodule(path)
        held = (
            *module.named_parameters(path, remove_duplicate=False),
            *module.named_buffers(path, remove_duplicate=False),
        )
        names = {id(tensor): name for name, tensor in self._tensors.items()}
        self._aliases |= {name: names[id(t)] for name, t in held if names[id(t)] != name}
        try:
            self._rebuilt[path] = self._objects.emit(module)
        except NotEmittable:
            self._passed.append(path)

    def _weight_files(self) -> dict[str, dict[str, Tensor]]:
        """Each tensor is stored once, with the stage that holds it."""
        stages = self._plan.stages
        owners = {n: i for i, s in enumerate(stages) for n in (*s.parameters, *s.buffers)}
        tensors: list[dict[str, Tensor]] = [{} for _ in stages]
        for name, tensor in (self._tensors | self._objects.loose).items():
            tensors[owners.get(name, 0)][name] = tensor
        return {f"stage_{index}.safetensors": held for index, held in enumerate(tensors)}

    def _model_code(self, body: Sequence[str]) -> str:
        classes = syntax.dict_of({repr(module): name for module, name in self._classes.items()})
        constants = [f"STAGES = {classes}", f"FILES = {list(self.weights)!r}"]
        if self._aliases:
            constants.append(f"TIED = {self._aliases!r}")
        constants.append(f"TRAINING = {self._model.training}")
        lines = [
            "class Model(Package):",
            f'    """The stages in order, called like {self._title}."""',
            "",
            *(part for line in constants for part in syntax.wrapped(line, 4)),
            "",
            "    def forward(self, *args, **kwargs):",
            *(part for line in body for part in syntax.wrapped(line, 8)),
        ]
        return "\n".join(lines) + "\n"

    def _load_code(self) -> str:
        needs = _PASS_THE_MODEL if self._passed else ""
        rebuild = "rebuild" if self._rebuilt else "None"
        return (
            f'\n\ndef load(model=None, device="cpu"):\n'
            f'    """The exported model, with its weights.{needs}"""\n'
            f"    return Model(__file__, device, {rebuild}, model)\n"
        )

    def _opaque_code(self) -> str:
        makers = {repr(path): f"lambda: {code}" for path, code in self._rebuilt.items()}
        body = syntax.wrapped(f"return {syntax.dict_of(makers)}", 4)
        return "\n".join(["def rebuild(weights):", *body, ""])

    def _introduction(self) -> str:
        mode = "training" if self._model.training else "evaluation"
        table = "\n".join(map(docstring, str(self._plan).split("\n")))
        return f"{self._title} in {mode} mode, as stages. `load()` returns it.\n\n{table}\n"


def _source_file(summary: str, code: str, offered: Mapping[str, Sequence[str]]) -> str:
    """A source file, with just the imports that its code uses.

    `offered`: the names that it may import from each of the package's other modules.
    """
    read = syntax.names_read(code)
    text = "".join(line for name, line in _IMPORTS.items() if name in read) + "\n"
    for module, names in offered.items():
        if used := ", ".join(name for name in names if name in read):
            line = f"from .{module} import {used}"
            if len(line) > syntax.WIDTH:
                line = f"from .{module} import ({used})"
            text += "\n".join(syntax.wrapped(line, 0)) + "\n"
    return f'"""{summary}"""\n\n{text.strip()}\n\n\n{code}'
