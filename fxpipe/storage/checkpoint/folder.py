"""A checkpoint on disk: a manifest that names one finished snapshot, and each file's checksum.

fxpipe-checkpoint.json         replaced in one step, once the new snapshot is on the disk
fxpipe-snapshot-<random>/      earlier ones are removed after that
    model/, optimizer/         safetensors, as torch.distributed.checkpoint writes them
    common.pt, rank-0.pt, ...  all that is not a large tensor
"""

from __future__ import annotations

import json
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fxpipe.storage.weight_files import WeightFiles

FORMAT_VERSION = 1
MANIFEST = "fxpipe-checkpoint.json"

_SNAPSHOT = re.compile(r"fxpipe-snapshot-[0-9a-f]{32}")
_OWN_FILES = ("*/shard-*-model-*.safetensors", "common.pt", "rank-*.pt", MANIFEST)

Digest = list[int]  # a file's size and CRC-32


@dataclass(frozen=True)
class CheckpointSnapshot:
    """The folder that one save writes, and once it is committed, the digest of each file in it."""

    path: Path
    digests: dict[str, Digest] = field(default_factory=dict)

    @staticmethod
    def begin(folder: Path) -> CheckpointSnapshot:
        """Makes an empty snapshot in `folder`, and removes those of saves that were killed."""
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"{folder} is a file. A checkpoint needs a folder.")
        path = folder / f"fxpipe-snapshot-{uuid.uuid4().hex}"
        path.mkdir(parents=True)
        with suppress(ValueError, FileNotFoundError):  # there is no readable manifest
            _remove_others(folder, keep=(path, CheckpointSnapshot.open(folder).path))
        return CheckpointSnapshot(path)

    @staticmethod
    def open(folder: Path) -> CheckpointSnapshot:
        """The snapshot that the manifest names."""
        if not (folder / MANIFEST).is_file():
            raise FileNotFoundError(
                f"{folder} holds no checkpoint: it has no {MANIFEST}. Pass a folder that pipe.save "
                "wrote, or give other weights to auto_pipeline as weights=."
            )
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            version = manifest["version"]
            checksum = manifest.pop("checksum", None)
            newer = version > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            raise _damaged(folder, f"{MANIFEST} cannot be read") from None
        if newer:
            raise ValueError(
                f"The checkpoint in {folder} has format version {version}, and this fxpipe reads "
                f"up to {FORMAT_VERSION}. Upgrade fxpipe."
            )
        if checksum != _checksum(manifest):
            raise _damaged(folder, f"{MANIFEST} fails its checksum")
        return CheckpointSnapshot(folder / manifest["snapshot"], manifest["files"])

    def flush(self, names: Iterable[str]) -> dict[str, Digest]:
        """Flushes newly written files to the disk, and returns their digests."""
        digests = {}
        for name in names:
            _fsync(self.path / name)
            _fsync((self.path / name).parent)
            digests[name] = _digest(self.path / name)
        return digests

    def commit(self, digests: Mapping[str, Digest]) -> None:
        """Makes this the folder's checkpoint by one atomic rename, and removes the others."""
        folder = self.path.parent
        if unseen := next((name for name in digests if not (self.path / name).exists()), None):
            raise FileNotFoundError(
                f"Another rank wrote {self.path / unseen}, and this one cannot see it. Save to a "
                "folder that every machine shares."
            )
        manifest = dict(version=FORMAT_VERSION, snapshot=self.path.name, files=dict(digests))
        text = json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1)
        (self.path / MANIFEST).write_text(text, encoding="utf-8")
        for path in (self.path / MANIFEST, self.path, folder):
            _fsync(path)
        os.replace(self.path / MANIFEST, folder / MANIFEST)
        _fsync(folder)
        _remove_others(folder, keep=(self.path,))

    def discard(self) -> None:
        """Removes the files that a save writes. Any other file stays, with its folder."""
        with suppress(OSError):
            for pattern in _OWN_FILES:
                for path in self.path.glob(pattern):
                    path.unlink()
            for path in (*self.path.glob("model"), *self.path.glob("optimizer"), self.path):
                path.rmdir()

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks the size of every file, and the contents of this rank's share of them."""
        for index, (name, digest) in enumerate(self.digests.items()):
            path = self.path / name
            if not path.is_file():
                fault = "is missing"
            elif path.stat().st_size != digest[0]:
                fault = f"has {path.stat().st_size} bytes, not {digest[0]}"
            elif index % ranks == rank and _digest(path) != digest:
                fault = "fails its checksum"
            else:
                continue
            raise _damaged(self.path.parent, f"{self.path.name}/{name} {fault}")

    def files(self, part: str) -> WeightFiles:
        """The tensors under `model` or `optimizer`."""
        return WeightFiles.at(
            self.path / name for name in self.digests if name.startswith(f"{part}/")
        )

    def read(self, name: str) -> Any:
        return torch.load(self.path / name, "cpu", weights_only=True)


def _fsync(path: Path) -> None:
    if os.name == "posix":  # Elsewhere a folder cannot be opened.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_others(folder: Path, keep: tuple[Path, ...]) -> None:
    for path in folder.iterdir():
        if _SNAPSHOT.fullmatch(path.name) and path not in keep and not path.is_symlink():
            CheckpointSnapshot(path).discard()


def _digest(path: Path) -> Digest:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
        return [file.tell(), checksum]


def _checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _damaged(folder: Path, fault: str) -> ValueError:
    return ValueError(
        f"The checkpoint in {folder} is damaged: {fault}. Nothing was loaded. Copy it again, or "
        "resume from another."
    )
