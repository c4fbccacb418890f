"""Reads tensors, or parts of them, from weight files, holding little of any file in memory."""

from __future__ import annotations

import json
import os
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fxpipe.storage.local_shard import LocalShard

# Seconds for which a rank waits for work on files: one may download or write far more than another.
FILE_TIMEOUT = 3600.0

_MAPPED = 2**24  # bytes read from a file before it is unmapped, which gives its pages back
_PICKLES = (".bin", ".pt", ".pth")
_USUAL_NAMES = [
    f"{stem}{index}"
    for stem in ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]


class _File(NamedTuple):
    """One open file of weights."""

    keys: Sequence[str]
    tensor: Callable[[str], Tensor]  # a view of the file, which reads nothing until it is used
    offsets: Mapping[str, Sequence[int]]  # of each piece, in a file of a distributed checkpoint


class WeightFiles:
    """Stored tensors by key. Each lies in one file, or in pieces over several.

    `locations` has the names of each key's files, and `read` opens a file by its name. If `remote`,
    opening a file may download it.
    """

    def __init__(
        self,
        locations: Mapping[str, Sequence[str]],
        read: Callable[[str], _File],
        remote: bool = False,
    ) -> None:
        self.locations = locations
        self.remote = remote
        self._read = read
        self._open: dict[str, _File] = {}
        self._mapped: Counter[str] = Counter()  # bytes read from each since it was opened

    @staticmethod
    def at(paths: Iterable[Path]) -> WeightFiles:
        """Indexes the keys of these files."""
        locations: dict[str, list[str]] = {}
        for path in paths:
            file = _read(path)
            for key in file.keys:
                if key in locations and key not in file.offsets:
                    raise ValueError(
                        f"{locations[key][0]} and {path} both hold {key}. Name the file to load, "
                        "or the index of its shards."
                    )
                locations.setdefault(key, []).append(str(path))
        return WeightFiles(locations, lambda name: _read(Path(name)))

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> WeightFiles:
        """The same interface to tensors in memory."""
        file = _File(list(tensors), tensors.__getitem__, {})
        return WeightFiles(dict.fromkeys(tensors, ("",)), lambda name: file)

    def describe(self, key: str) -> Tensor:
        """A meta tensor with the shape and dtype of the whole."""
        pieces = [self._piece(name, key) for name in self.locations[key]]
        ends = ([a + b for a, b in zip(p.offset, p.values.shape, strict=True)] for p in pieces)
        shape = [max(axis) for axis in zip(*ends, strict=True)]
        return torch.empty(shape, dtype=pieces[0].values.dtype, device="meta")

    def copy(self, key: str, shard: LocalShard) -> None:
        """Fills the shard from the stored tensor, a few rows at a time."""
        if not shard.values.dim():
            shard.values.copy_(self._piece(self.locations[key][0], key).values)
            return
        for name in self.locations[key]:
            height = len(self._piece(name, key).values)
            rows = _rows_per_read(self._piece(name, key).values)
            for start in range(0, height, rows):
                # Looked up each time, since a view that is kept would keep the file mapped.
                ours, theirs = shard.overlap(self._piece(name, key))
                ours[start : start + rows].copy_(theirs[start : start + rows])
                self._note_read(name, theirs[start : start + rows].nbytes)

    def read(self, key: str) -> Tensor:
        whole = torch.empty_like(self.describe(key), device="cpu")
        self.copy(key, LocalShard.of(whole))
        return whole

    def view(self, key: str) -> Tensor:
        """The tensor, mapped from its file so that it takes no memory yet. Pieces are copied."""
        first, *others = self.locations[key]
        return self.read(key) if others else self._piece(first, key).values

    def close(self) -> None:
        self._open.clear()
        self._mapped.clear()

    def _note_read(self, name: str, nbytes: int) -> None:
        """Closes the files that have been read most, once too many pages are mapped."""
        self._mapped[name] += nbytes
        while self._mapped.total() > _MAPPED // 2:
            ((fullest, _),) = self._mapped.most_common(1)
            del self._mapped[fullest], self._open[fullest]

    def _piece(self, name: str, key: str) -> LocalShard:
        if name not in self._open:
            self._open[name] = self._read(name)
        try:
            tensor = self._open[name].tensor(key).detach()
        except (KeyError, SafetensorError) as error:
            raise ValueError(
                f"{key} cannot be read from {name} ({error}). Copy or download the weights again."
            ) from None
        return LocalShard(tensor, self._open[name].offsets.get(key, [0] * tensor.dim()))


def _rows_per_read(tensor: Tensor) -> int:
    return max(1, _MAPPED * len(tensor) // max(tensor.nbytes, 1))


def find_weight_files(source: str | os.PathLike[str], revision: str | None = None) -> WeightFiles:
    """The weights in a file, in a folder, or under a name on the Hugging Face hub."""
    path = Path(source).expanduser()
    if path.is_file():
        return _from_file(path, path.parent.joinpath)
    if path.is_dir():
        if usual := next((name for name in _USUAL_NAMES if (path / name).exists()), None):
            return _from_file(path / usual, path.joinpath)
        if shards := sorted(path.glob("[!.]*.safetensors")):
            return WeightFiles.at(shards)
        raise FileNotFoundError(f"{path} holds no .safetensors file. Name the weights' own folder.")
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)
    if not is_name or path.suffix in (".safetensors", ".json", *_PICKLES):
        raise FileNotFoundError(f"{path} does not exist. Name a file or a folder of weights.")
    return _from_hub(str(source), revision)


def _from_hub(name: str, revision: str | None) -> WeightFiles:
    """Downloads the index, or the only file. A shard is downloaded when it is first read."""
    try:
        import huggingface_hub as hub
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise FileNotFoundError(
            f"{name} does not exist. If it is a Hugging Face name, install huggingface_hub."
        ) from None

    def fetch(file: str) -> Path:
        return Path(hub.hf_hub_download(name, file, revision=revision))

    failure: Exception | None = None
    for file in _USUAL_NAMES:
        try:
            path = fetch(file)
        except EntryNotFoundError as error:
            failure = error
            continue
        except OSError as error:
            failure = error
            break
        if re.fullmatch("[0-9a-f]{40}", path.parent.name):
            revision = path.parent.name  # so that every shard comes from the index's commit
        return _from_file(path, cache(fetch), remote=True)
    raise FileNotFoundError(
        f"{name} is no file or folder here, and the Hugging Face hub gave no weights for it. "
        f"Check the name. The hub's client said: {failure}"
    ) from failure


def _from_file(path: Path, fetch: Callable[[str], Path], remote: bool = False) -> WeightFiles:
    """Opens a file of weights, or an index of shards, whose paths `fetch` gives."""
    if path.suffix != ".json":
        return WeightFiles.at([path])
    try:
        locations = {
            key: [name] for key, name in json.loads(path.read_bytes())["weight_map"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is no index of shards ({error!r}). Name the weights' folder, or copy it again."
        ) from None
    return WeightFiles(locations, lambda name: _read(fetch(name)), remote)


def _read(path: Path) -> _File:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Copy or download the weights again.")
    try:
        return _read_pickle(path) if path.suffix in _PICKLES else _read_safetensors(path)
    except (SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a file of weights alone ({error}). If it was cut short, "
            "or is a Git LFS pointer, download it again."
        ) from None


def _read_safetensors(path: Path) -> _File:
    file = safe_open(path, "pt")
    pieces = json.loads((file.metadata() or {}).get("DCP_SHARDING_INFO", "{}"))
    return _File(file.keys(), file.get_tensor, {k: v["saved_offsets"] for k, v in pieces.items()})


def _read_pickle(path: Path) -> _File:
    state = torch.load(path, "cpu", weights_only=True, mmap=True)
    if not isinstance(state, Mapping):
        raise RuntimeError(f"it holds a {type(state).__name__}, not a state dict")
    return _File(list(state), state.__getitem__, {})
