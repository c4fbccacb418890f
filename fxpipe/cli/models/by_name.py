"""Finds the model that a name means."""

from __future__ import annotations

import importlib.util
import os
import re

from fxpipe.cli.models import hugging_face, python_file, vision
from fxpipe.cli.models.workload import Workload, WorkloadSpec

_LOADERS = {
    "hf": hugging_face.load,
    "timm": vision.from_timm,
    "torchvision": vision.from_torchvision,
}


def load(name: str, spec: WorkloadSpec) -> Workload:
    """Loads from a file, from the library that a prefix names, or from the first to know it."""
    prefix, _, rest = name.partition(":")
    if prefix in _LOADERS and rest:
        return _LOADERS[prefix](rest, spec)
    if match := re.fullmatch(r"(.+\.py)(?::(.*))?", name):
        return python_file.load(os.path.expanduser(match[1]), match[2], spec)
    if not re.fullmatch(r"\w+(\.[\w-]+)?", name) or _is_local(name):
        return hugging_face.load(name, spec)

    installed = [library for library in vision.LIBRARIES if importlib.util.find_spec(library)]
    architecture = name.partition(".")[0]
    for library in installed:
        if vision.knows(library, name):
            return _LOADERS[library](name, spec)
    try:
        return hugging_face.load(name, spec)
    except hugging_face.ModelNotFound as error:
        message = str(error) + vision.suggestion(architecture, installed)
        if absent := [library for library in vision.LIBRARIES if library not in installed]:
            message += f" A name from {' or '.join(absent)} needs that library installed."
        raise ValueError(message) from error


def _is_local(name: str) -> bool:
    return os.path.isfile(name) or os.path.isfile(os.path.join(name, "config.json"))
