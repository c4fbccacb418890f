"""Tells the user's own code from that of fxpipe, torch, Python and installed libraries."""

from __future__ import annotations

import inspect
import os
import site
import sysconfig
import types
from pathlib import Path

import torch

FXPIPE_FOLDER = str(Path(__file__).parents[1]) + os.sep
TORCH_FOLDER = str(Path(torch.__file__).parent) + os.sep
_STDLIB = (sysconfig.get_path("stdlib"), "<frozen")
_LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    *_STDLIB,
    TORCH_FOLDER,
    FXPIPE_FOLDER,
)


def is_user_code(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES)


def is_stdlib_code(filename: str) -> bool:
    return filename.startswith(_STDLIB) and "-packages" not in filename


def is_user_defined(item: type | types.ModuleType) -> bool:
    """Whether the user has written a class or a Python module."""
    module = inspect.getmodule(item)
    if module is None or module.__name__ == "__main__":
        return True
    return is_user_code(getattr(module, "__file__", None) or "<frozen>")
