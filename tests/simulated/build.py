"""Compiles native/ once for each version of its source, of torch and of Python."""

import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch

SOURCES = Path(__file__).parent / "native"
TORCH = Path(torch.__file__).parent
PYTHON_HEADERS = Path(sysconfig.get_path("include"))
COMPILER = os.environ.get("CXX", "g++")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fxpipe-tests"

_COMPILE = [
    *("-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-w", "-c"),
    *("-DUSE_DISTRIBUTED", f"-I{TORCH / 'include'}", f"-I{PYTHON_HEADERS}"),
]
_LINK = ["-shared", f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]


def why_unavailable():
    """What this machine lacks to build the devices, or None."""
    if not shutil.which(COMPILER):
        return f"the simulated devices need a C++ compiler, and {COMPILER} is not installed"
    if not (PYTHON_HEADERS / "Python.h").exists():
        return f"the simulated devices need Python's headers, and {PYTHON_HEADERS} has none"
    return None


@cache
def build():
    """The path of the compiled module. Of several processes, one builds and the rest wait."""
    if reason := why_unavailable():
        raise RuntimeError(reason)
    CACHE.mkdir(parents=True, exist_ok=True)
    library = CACHE / f"simulated-{_digest(*SOURCES.glob('*.cpp'))}.so"
    if not library.exists():
        with (CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                largest_first = sorted(SOURCES.glob("*.cpp"), key=os.path.getsize, reverse=True)
                with ThreadPoolExecutor(os.cpu_count()) as pool:
                    _make(library, *pool.map(_compile, largest_first), *_LINK)
    return library


@cache
def native():
    spec = importlib.util.spec_from_file_location("simulated_native", build())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _digest(*sources):
    versions = torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")
    texts = [path.read_text() for path in sorted([*sources, *SOURCES.glob("*.h"), Path(__file__)])]
    return hashlib.sha256(repr((versions, texts)).encode()).hexdigest()[:16]


def _compile(source):
    target = CACHE / f"{source.stem}-{_digest(source)}.o"
    if not target.exists():
        _make(target, *_COMPILE, source)
    return target


def _make(target, *arguments):
    """`target` appears only when it is whole."""
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        partial = Path(folder) / target.name
        done = subprocess.run([COMPILER, *arguments, "-o", partial], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{COMPILER} could not build {target.name}:\n{done.stderr}")
        partial.replace(target)
