"""Tells the user's own code from that of installed libraries."""

from __future__ import annotations

import inspect
import site
import sysconfig
import types
from pathlib import Path

import torch

_LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    str(Path(torch.__file__).parent),
    str(Path(__file__).parents[1]) + "/",
    "<frozen",
)


def is_user_code(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES)


def is_user_defined(item: type | types.ModuleType) -> bool:
    """Whether the user has written a class or a Python module."""
    module = inspect.getmodule(item)
    if module is None or module.__name__ == "__main__":
        return True
    return is_user_code(getattr(module, "__file__", None) or "<frozen>")
