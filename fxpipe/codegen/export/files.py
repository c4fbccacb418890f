"""Writes an exported package to a folder, with a manifest of its files."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from fxpipe.codegen.export.package import PackageSource

MANIFEST = "manifest.json"
FORMAT_VERSION = 1


def export(folder: Path, package: PackageSource) -> Path:
    """Writes `package`. It replaces an earlier export's files, but never one that was edited."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Export to a folder.")
    earlier = _untouched_files(folder)
    names = [*package.sources, *package.weights]
    taken = [name for name in names if os.path.lexists(folder / name) and name not in earlier]
    if taken:
        raise FileExistsError(
            f"{folder} holds {', '.join(taken)}, which export did not write, or which changed. "
            "Move them away, or export to another folder."
        )

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # so that a failure changes nothing
        draft = Path(scratch)
        for name, text in package.sources.items():
            (draft / name).write_text(text, encoding="utf-8")
        for name, tensors in package.weights.items():
            save_file(_storable(tensors), draft / name)
        files = {name: _digest(draft / name) for name in names}
        manifest = json.dumps({"version": FORMAT_VERSION, "files": files}, indent=2)
        (draft / MANIFEST).write_text(manifest + "\n", encoding="utf-8")
        for name in earlier - files.keys():
            (folder / name).unlink()
        for name in (*names, MANIFEST):
            (draft / name).chmod((draft / MANIFEST).stat().st_mode)
            os.replace(draft / name, folder / name)
    for stale in folder.glob("__pycache__/*.pyc"):  # Python tells versions apart only by the second
        if f"{stale.name.partition('.')[0]}.py" in files:
            stale.unlink()
    return folder


def _untouched_files(folder: Path) -> set[str]:
    """What an earlier export wrote here, and nobody has edited."""
    if not (folder / MANIFEST).exists():
        return set()
    try:
        files = dict(json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))["files"])
    except (ValueError, KeyError, TypeError):
        raise FileExistsError(
            f"{folder / MANIFEST} was not written by export. Move it, or export to another folder."
        ) from None
    present = (path for path in folder.iterdir() if path.name in files and path.is_file())
    return {path.name for path in present if _digest(path) == files[path.name]}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as safetensors takes them: contiguous, and sharing no memory."""
    stored, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        stored[name] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    return stored
