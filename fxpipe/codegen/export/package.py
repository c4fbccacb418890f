"""The text and the tensors of an exported package."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from fxpipe._torch import export_support
from fxpipe.codegen import segments, syntax
from fxpipe.codegen.export.objects import ObjectEmitter
from fxpipe.codegen.segments import Segment
from fxpipe.codegen.syntax import NotEmittable, docstring
from fxpipe.codegen.variables import VariableNames
from fxpipe.codegen.writer import SegmentWriter
from fxpipe.ir.graph import ROOT, value
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.program import Program
from fxpipe.ir.pytree import (
    Attribute,
    Branch,
    Constant,
    KeyPath,
    Leaf,
    TreeSpec,
    children,
    format_path,
    paths,
)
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
_IDLE = "Has work only in train_step, such as slices of the output layer"
_PASS_THE_MODEL = """

    `model` is the original model, or a dictionary of its modules by name. It supplies the
    modules that are defined where they cannot be imported.
    """


class PackageSource:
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
        """With no `program`, the model is itself the package's one opaque module.
        `any_batch`: the graph is known to hold for a batch of one row as well.
        `any_mode`: and in both `train()` and `eval()`."""
        self._any_batch, self._any_mode = any_batch, any_mode
        self._model, self._inputs, self._plan = model, inputs, plan
        self._tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        self._objects = ObjectEmitter({id(tensor): name for name, tensor in self._tensors.items()})
        self._modules: dict[str, str] = {}  # the class in each file
        self._passed: list[str] = []  # opaque modules that the caller of `load` must supply
        self._rebuilt: dict[str, str] = {}  # the others, as code
        self._aliases: dict[str, str] = {}  # a tied weight's other names, within opaque modules
        self.sources = {
            "support.py": inspect.getsource(export_support),
            "plan.json": plan.to_json(),
        }
        self.weights: dict[str, dict[str, Tensor]] = {}

        if program:
            self._tensors |= program.trace.weights
            body = self._write_traced(program, cuts)
        else:
            body = self._write_untraced()
        self._write_weights()
        if self._objects.classes:
            classes = "\n\n".join(text for _, text in self._objects.classes.values())
            self.sources["functions.py"] = self._file(
                "The model's custom autograd functions.", classes, False
            )
        if self._rebuilt:
            self.sources["opaque.py"] = self._file(
                "Modules that run as they are.", self._opaque_code()
            )
        self.sources["__init__.py"] = self._file(self._introduction(), body + self._load_code())

    def _write_traced(self, program: Program, cuts: Sequence[int]) -> str:
        parts = segments.for_export(program, cuts)
        names = VariableNames(program.trace, parts)
        files = {"prologue": parts.prologue} if parts.prologue.nodes else {}
        files |= {f"stage_{index}": stage for index, stage in enumerate(parts.stages)}
        summaries = ["What needs no parameter, such as masks and positions"] * ("prologue" in files)
        planned = zip(self._plan.stages, parts.stages, strict=True)
        summaries += [stage.modules if part.nodes else _IDLE for stage, part in planned]
        self._modules = {file: segment.name for file, segment in files.items()}
        calls = []
        for (file, segment), summary in zip(files.items(), summaries, strict=True):
            source = SegmentWriter(segment, names, self._external, None).write(docstring(summary))
            self.sources[f"{file}.py"] = self._file(
                f"{segment.name} of {self._title}.", source.text
            )
            calls += [self._call(file, segment, names, source.sizes)] * bool(segment.nodes)
            for path in segment.opaque:
                self._add_opaque(path)
        lines = [*self._read_inputs(program, names), *calls, *self._return(program, names)]
        return self._model_code(lines)

    def _write_untraced(self) -> str:
        for index, stage in enumerate(self._plan.stages):
            declared = (
                SegmentWriter.declaration(n, self._tensors[n])
                for n in (*stage.parameters, *stage.buffers)
            )
            lines = [f"class Stage{index}(Stage):", f'    """{docstring(stage.modules)}"""', ""]
            lines += ["    WEIGHTS = {", *(line for some in declared for line in some), "    }", ""]
            summary = f"The weights of stage {index}. The model's own forward computes with them."
            self.sources[f"stage_{index}.py"] = self._file(summary, "\n".join(lines))
            self._modules[f"stage_{index}"] = f"Stage{index}"
        self._add_opaque(ROOT)
        return self._model_code(["return self.model(*args, **kwargs)"])

    @property
    def _title(self) -> str:
        return docstring(type(self._model).__name__)

    def _external(self, item: Any) -> str:
        try:
            return self._objects.spell(item)
        except NotEmittable as error:
            raise ValueError(
                f"The model uses {error.args[0]!r}, which another process could not import. Define "
                "it at the top level of a module other than __main__, then export again."
            ) from None

    def _add_opaque(self, path: str) -> None:
        module = self._model.get_submodule(path)
        held = (
            *module.named_parameters(path, remove_duplicate=False),
            *module.named_buffers(path, remove_duplicate=False),
        )
        names = {id(tensor): name for name, tensor in self._tensors.items()}
        self._aliases |= {name: names[id(t)] for name, t in held if names[id(t)] != name}
        try:
            self._rebuilt[path] = self._objects.spell(module)
        except NotEmittable:
            self._passed.append(path)

    def _call(self, file: str, segment: Segment, names: VariableNames, sizes: Sequence[str]) -> str:
        given = [names.shared[node] for node in segment.reads] + [f"{n}={n}" for n in sizes]
        call = f"self.{file}({', '.join(given)})"
        results = syntax.tuple_of([names.shared[node] for node in segment.outputs])
        return f"{results} = {call}" if segment.outputs else call

    def _read_inputs(self, program: Program, names: VariableNames) -> Iterator[str]:
        """Finds the tensors among the arguments, reads their sizes, and checks the guards."""
        inputs, trace = self._inputs, program.trace
        args, kwargs = (children(part) for part in [*children(inputs.spec).values()][:2])
        given = {inputs.argument_name(i): spec for i, spec in args.items()} | kwargs
        used = [i for i, name in enumerate(inputs.positional) if name in given] + [*args]
        positional = [inputs.argument_name(i) for i in range(max(used, default=-1) + 1)]
        if not self._any_mode:
            yield "self.check_mode()"
        yield f"given = bind(args, kwargs, positional={positional!r}, traced={list(given)!r})"
        for name, spec in given.items():
            for path, size in _lengths(spec, (name,)):
                code = syntax.reach("given", path, self._external)
                yield f"expect(len({code}) == {size}, {f'{format_path(path)} has {size} items'!r})"
            for path, end in paths(spec, (name,)):
                code = syntax.reach("given", path, self._external)
                if isinstance(end, Leaf):
                    yield f"{names.shared[trace.placeholders[end.index]]} = {code}"
                elif isinstance(end, Constant):
                    expected = self._external(end.value)
                    test = "is" if end.value is None else "=="
                    yield f"expect({code} {test} {expected}, {f'{format_path(path)} is {expected}'!r})"
        sizes, tensors = trace.sizes, [names.shared[node] for node in trace.placeholders]
        for symbol, name in names.symbols.items():
            index, axis = sizes.places(symbol)[0]
            yield f"{name} = {tensors[index]}.shape[{axis}]"
        for tensor, node in zip(tensors, trace.placeholders, strict=True):
            shape = names.shape(value(node).shape)
            yield f"expect_tensor({str(node.target)!r}, {tensor}, {shape}, {value(node).dtype})"
        guards = sizes.readable_guards(trace.batching.symbol if self._any_batch else None)
        for fact in dict.fromkeys(map(names.size, guards)):
            yield f"expect({fact}, {fact!r})"

    def _return(self, program: Program, names: VariableNames) -> Iterator[str]:
        trace = program.trace

        def spell(leaf: Any) -> str:
            if not isinstance(leaf, Node):
                return names.size(leaf.expr)
            return f"self.weights[{leaf.target!r}]" if leaf.op == "get_attr" else names.shared[leaf]

        def maker(kind: type) -> str:
            return f"restore({f'{kind.__module__}:{kind.__qualname__}'!r}"

        def constant(item: Any) -> str:
            try:
                code = self._objects.spell(item)
            except NotEmittable:
                return "None"
            return f"optional(lambda: {code})" if "find(" in code else code

        for index, node in trace.updates.items():
            yield f"{spell(trace.placeholders[index])}.detach().copy_({spell(node)}.detach())"
        leaves = [spell(leaf) for leaf in trace.results]
        yield f"return {syntax.structure(trace.output, leaves, constant, maker)}"

    def _model_code(self, forward: Sequence[str]) -> str:
        classes = syntax.dict_of({repr(file): name for file, name in self._modules.items()})
        lines = [
            "class Model(Package):",
            f'    """The stages in order, called like {self._title}."""',
            "",
            *syntax.wrapped(f"STAGES = {classes}", 4),
            *syntax.wrapped(
                f"FILES = {[f'stage_{i}.safetensors' for i in range(len(self._plan.stages))]!r}", 4
            ),
            *syntax.wrapped(f"TIED = {self._aliases!r}", 4) * bool(self._aliases),
            *syntax.wrapped(f"TRAINING = {self._model.training}", 4),
            "",
            "    def forward(self, *args, **kwargs):",
            *(part for line in forward for part in syntax.wrapped(line, 8)),
        ]
        return "\n".join(lines) + "\n"

    def _load_code(self) -> str:
        needs = _PASS_THE_MODEL * bool(self._passed)
        rebuilt = "rebuild" if self._rebuilt else "None"
        return (
            f'\n\ndef load(model=None, device="cpu"):\n'
            f'    """The exported model, with its weights.{needs}"""\n'
            f"    return Model(__file__, device, {rebuilt}, model)\n"
        )

    def _opaque_code(self) -> str:
        modules = syntax.dict_of(
            {repr(path): f"lambda: {code}" for path, code in self._rebuilt.items()}
        )
        return "\n".join(["def rebuild(weights):", *syntax.wrapped(f"return {modules}", 4), ""])

    def _introduction(self) -> str:
        mode = "training" if self._model.training else "evaluation"
        table = "\n".join(map(docstring, str(self._plan).split("\n")))
        return f"{self._title} in {mode} mode, as stages. `load()` returns it.\n\n{table}\n"

    def _write_weights(self) -> None:
        """Each tensor is stored once, with the stage that it lives on."""
        homes = {n: i for i, s in enumerate(self._plan.stages) for n in (*s.parameters, *s.buffers)}
        self.weights = {f"stage_{i}.safetensors": {} for i in range(len(self._plan.stages))}
        for name, tensor in (self._tensors | self._objects.loose).items():
            self.weights[f"stage_{homes.get(name, 0)}.safetensors"][name] = tensor

    def _file(self, summary: str, code: str, local_imports: bool = True) -> str:
        """A source file, with just the imports that its code uses."""
        words = syntax.words(code)
        text = "".join(line for word, line in _IMPORTS.items() if word in words) + "\n"
        offered = {"functions": [name for name, _ in self._objects.classes.values()]}
        if "class Model(" in code:
            offered["opaque"] = ["rebuild"]
            offered |= {file: [name] for file, name in self._modules.items()}
        offered["support"] = sorted(_HELPERS)
        for module, names in offered.items() if local_imports else ():
            if used := ", ".join(name for name in names if name in words):
                line = f"from .{module} import {used}"
                if len(line) > syntax.WIDTH:
                    line = f"from .{module} import ({used})"
                text += "\n".join(syntax.wrapped(line, 0)) + "\n"
        return f'"""{summary}"""\n\n{text.strip()}\n\n\n{code}'


def _lengths(spec: TreeSpec, path: KeyPath) -> Iterator[tuple[KeyPath, int]]:
    """The number of items in each collection among the inputs."""
    parts = children(spec)
    if isinstance(spec, Branch) and issubclass(spec.kind, (tuple, list, dict)):
        yield path, sum(not isinstance(step, Attribute) for step in parts)
    for step, part in parts.items():
        yield from _lengths(part, (*path, step))
