"""Private torch names appear only in compat.py, and global patches only in patches.py."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import fxpipe
from fxpipe._torch import patches

PACKAGE = Path(fxpipe.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8")
    for path in sorted(PACKAGE.rglob("*.py"))
}
TREES = {name: ast.parse(text) for name, text in SOURCES.items()}

# Exports hold a copy of the support file, which therefore cannot import compat.
MAY_USE_PRIVATE_NAMES = {"_torch/compat.py", "_torch/export_support.py"}
# Underscore names that are not torch's.
NOT_TORCHS = {
    *("_replace", "_asdict", "_fields", "_make", "_getframe", "_exit"),  # Python
    *("_from_config", "_init_weights"),  # transformers
    "_init_handles",  # Triton's launcher
}
# What a string or a method of ours might name on one of torch's objects.
TORCHS_ATTRIBUTES = {
    *vars(nn.Module()),
    *dir(nn.MultiheadAttention),
    *dir(torch.Tensor),
    *dir(torch.amp.GradScaler),
    *dir(torch.optim.Optimizer),
}

# Functions that change what the whole process shares, and objects whose methods do.
PATCHING = re.compile(
    r"""sys\.(set\w+|addaudithook|monitoring\..*)
    | threading\.set\w+
    | (sys\.(path|modules|meta_path|argv)|os\.environ|linecache\.cache)
        \.(update|setdefault|insert|append|extend|pop|remove|clear)
    | os\.(putenv|unsetenv|chdir|sched_set\w+|register_at_fork)
    | contextlib\.redirect_\w+
    | warnings\.(catch_warnings|\w*filter\w*|resetwarnings)
    | logging\.(disable|basicConfig|set\w+)
    | gc\.(disable|enable|freeze|unfreeze|set_\w+)
    | signal\.signal
    | ctypes\.pythonapi\..*
    | unittest\.mock\..*
    | torch\.set_(num_\w+|default_\w+|float32_matmul_precision)
    | torch\..*\.register_(module|optimizer)_\w+
    | fxpipe\._torch\.compat\.(FOREACH_TYPE_LISTS|total_norm_cell|compiler_configs)""",
    re.VERBOSE,
)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def is_own(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def imported_names(tree):
    """The full name behind each name that a file imports."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                names[alias.asname or root] = alias.name if alias.asname else root
        elif isinstance(node, ast.ImportFrom):
            names |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    return names


def full_name(node, imported):
    """`os.environ` for `environ`. Empty for what does not start from an imported name."""
    if isinstance(node, ast.Name):
        return imported.get(node.id, "")
    if isinstance(node, ast.Attribute) and (owner := full_name(node.value, imported)):
        return f"{owner}.{node.attr}"
    return ""


def defined_names(tree):
    """The methods and attributes that a file's own classes have."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and is_own(node.value):
            yield node.attr
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id


def private_names(tree, ours=frozenset()):
    """Each use of a private name that may be torch's. `ours`: those that the package defines."""
    imported = imported_names(tree)
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch" and any(map(is_private, parts)):
                    yield node
        elif isinstance(node, ast.Attribute) and is_private(node.attr) and not is_own(node.value):
            on_torch = full_name(node, imported).startswith("torch.")
            if on_torch or node.attr not in NOT_TORCHS | ours:
                yield node
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names_attribute = is_private(node.value) and node.value in TORCHS_ATTRIBUTES
            if names_attribute or node.value.startswith("torch._"):
                yield node
        elif isinstance(node, ast.FunctionDef) and node.name == "_unscale_grads_":
            yield node


def global_patches(tree):
    """Each assignment into another library, and each use of a function that patches."""
    imported = imported_names(tree)

    def is_foreign(node):
        name = full_name(node, imported)
        return bool(name) and not name.startswith("fxpipe.")

    for node in ast.walk(tree):
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            if is_foreign(node.value):
                yield node
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("setattr", "delattr"):
            if is_foreign(node.args[0]):
                yield node
        elif PATCHING.fullmatch(full_name(node, imported)):
            yield node


def places(name, nodes):
    lines = SOURCES[name].splitlines()
    return [f"{name}:{node.lineno}: {lines[node.lineno - 1].strip()}" for node in nodes]


def test_private_torch_names_appear_only_in_compat():
    ours = {name for tree in TREES.values() for name in defined_names(tree)}
    found = []
    for name in sorted(TREES.keys() - MAY_USE_PRIVATE_NAMES):
        # A name that torch has too counts as ours only in the file that defines it.
        own = (ours - TORCHS_ATTRIBUTES) | set(defined_names(TREES[name]))
        found += places(name, private_names(TREES[name], own))
    assert not found, "\n".join(found)


def test_global_patches_are_made_only_in_patches():
    found = []
    for name in sorted(TREES.keys() - {"_torch/patches.py"}):
        found += places(name, global_patches(TREES[name]))
    assert not found, "\n".join(found)


def test_the_docstring_of_patches_lists_every_patch():
    body = TREES["_torch/patches.py"].body
    names = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    names += [node.targets[0].id for node in body if isinstance(node, ast.Assign)]
    public = {name for name in names if name.islower() and not is_private(name)}
    assert public - set(re.findall(r"\w+", patches.__doc__)) == {"original_function_apply"}


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch import _C",
        "import torch as t; t._foreach_add_",
        "tensor._version",
        "getattr(module, '_parameters')",
        "frame.f_globals['__name__'] == 'torch._ops'",
    ],
)
def test_the_scan_finds_a_private_name(code):
    assert list(private_names(ast.parse(code)))


@pytest.mark.parametrize(
    "code",
    [
        "from torch.autograd import Function; Function.apply = f",
        "import sys; old, sys.stdout = sys.stdout, stream",
        "import os; os.environ['A'] = '1'",
        "from os import environ; environ.update(A='1')",
        "import builtins; setattr(builtins, 'print', f)",
        "from sys import setprofile; setprofile(f)",
        "import warnings; warnings.simplefilter('ignore')",
        "from torch import nn; nn.modules.module.register_module_forward_hook(f)",
    ],
)
def test_the_scan_finds_a_patch(code):
    assert list(global_patches(ast.parse(code)))
