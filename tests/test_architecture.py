"""The structure that docs/architecture.md describes, checked against the source."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Each part of the package may import only those before it.
LAYERS = [
    "_text",
    "_torch",
    "layer_list",
    "kernels",
    "ir",
    "state",
    "opaque",
    "passes",
    "tracer",
    "lazy",
    "ops",
    "partition",
    "codegen",
    "viz",
    "comm",
    "storage",
    "generation",
    "runtime",
    "layer_partition",
    "options",
    "api",
    "adapters",
    "cli",
]
MOST_FILES_IN_A_FOLDER = 15


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SOURCES = sorted((ROOT / "fxpipe").rglob("*.py"))
TREES = {module_name(path): ast.parse(path.read_text("utf-8")) for path in SOURCES}


def imports_of(module):
    """The package's modules that `module` imports anywhere: lazily and for type checking too."""
    found = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                found.add(submodule if submodule in TREES else node.module)
    if module == "fxpipe.partition.plan":  # a plan loads what draws it when it is asked to
        found = {name for name in found if not name.startswith("fxpipe.viz")}
    return found & TREES.keys()


def layer_of(module):
    return LAYERS.index(module.split(".")[1])


def test_no_files_import_each_other_in_a_circle():
    try:
        graphlib.TopologicalSorter({module: imports_of(module) for module in TREES}).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_each_package_imports_only_the_layers_below_it():
    upwards = [
        f"{module} imports {imported}"
        for module in TREES.keys() - {"fxpipe", "fxpipe.__main__"}
        for imported in imports_of(module) - {"fxpipe"}
        if layer_of(imported) > layer_of(module)
    ]
    assert not upwards


def test_the_manual_lists_the_packages_in_their_order():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    listed = re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE)
    assert listed == [name for name in LAYERS if (ROOT / "fxpipe" / name).is_dir()]


def test_no_folder_holds_too_many_files():
    folders = defaultdict(list)
    for path in SOURCES:
        folders[path.parent].append(path.name)
    assert not [folder for folder, names in folders.items() if len(names) > MOST_FILES_IN_A_FOLDER]


def public_classes():
    for module, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                yield module, node


def test_no_public_class_name_is_defined_twice():
    modules = defaultdict(list)
    for module, node in public_classes():
        modules[node.name].append(module)
    assert not {name: found for name, found in modules.items() if len(found) > 1}


def test_every_module_and_public_class_has_a_docstring():
    missing = [module for module, tree in TREES.items() if not ast.get_docstring(tree)]
    for module, node in public_classes():
        if not ast.get_docstring(node):
            missing.append(f"{module}.{node.name}")
    assert not missing
