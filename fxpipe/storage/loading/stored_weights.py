"""Matches a model's tensors with those in its weight files, and says what does not match."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from fxpipe.storage import hugging_face
from fxpipe.storage.checkpoint.folder import MANIFEST, CheckpointSnapshot
from fxpipe.storage.hugging_face import PretrainedNaming, WeightConversion
from fxpipe.storage.local_shard import LocalShard
from fxpipe.storage.named_tensors import format_mismatch, format_names, matches, split_state_dict
from fxpipe.storage.weight_files import WeightFiles, find_weight_files

WeightSource = str | os.PathLike[str] | Mapping[str, Tensor]
Origin = str | WeightConversion  # a key, or what makes the tensor from several


@dataclass(frozen=True)
class Weights:
    """A source of weights that the model does not match exactly."""

    source: WeightSource
    fresh: str | Sequence[str] = ()  # tensors or modules to initialise instead, such as a new head
    unused: str | Sequence[str] = ()  # stored tensors or modules that the model has no use for
    revision: str | None = None  # on the Hugging Face hub


class StoredWeights:
    """Weight files, matched with a model's tensors. The constructor raises if they do not fit.

    `origins` maps each tensor that the files provide to its key, or to its conversion.
    """

    def __init__(self, model: nn.Module, weights: Weights) -> None:
        source = weights.source
        self._where = "the state dict" if isinstance(source, Mapping) else str(source)
        self._model = model
        self._files = _open(weights)
        self._tensors, aliases, _ = split_state_dict(model)
        self._naming = naming = PretrainedNaming.of(model, self._files.locations)
        self._inner: Callable[[str], str] = naming.inner if naming else str

        names = [*self._tensors, *aliases]
        stored: Mapping[str, Origin] = {key: key for key in self._files.locations}
        if naming:
            stored = naming.translate(stored, set(map(self._inner, names)))
        self.origins: dict[str, Origin] = {}
        untied = {}  # tied in the model, but with values of their own in the files
        for name in names:
            first = aliases.get(name, name)
            origin = stored.get(self._inner(name))
            if origin is None or matches(first, weights.fresh):
                continue
            if self._differ(self.origins.setdefault(first, origin), origin):
                untied[name] = origin
        self._check_names(names, stored, weights)
        if not self._files.remote:
            self._check_tensors(self.origins)
        if untied:
            self._untie(untied)

    def _check_tensors(self, names: Iterable[str]) -> None:
        """Refuses the wrong shapes and kinds of number. It fetches the files that hold `names`."""
        convert = lru_cache(1)(partial(self._convert, self._files.describe))
        faults = []
        for name in names:
            wanted = self._tensors[name]
            origin = self.origins[name]
            if isinstance(origin, str):
                found = self._files.describe(origin)
            else:
                found = convert(origin)[self._inner(name)]
            if found.shape != wanted.shape or _number_kind(found) != _number_kind(wanted):
                faults.append(format_mismatch(name, found, wanted))
        self._files.close()
        if faults:
            raise ValueError(
                f"The weights in {self._where} do not fit the model: {format_names(faults)}. "
                "Build the model as they were made, or name what to initialise in "
                "weights=fxpipe.Weights(source, fresh=[...])."
            )

    def fill(self, shards: Mapping[str, LocalShard]) -> None:
        """Copies the stored values into the shards, which are given by their tensors' names."""
        if self._files.remote:  # checking them earlier would have downloaded every file
            self._check_tensors(shards)
        convert = lru_cache(1)(partial(self._convert, self._files.read))
        for name, shard in shards.items():
            if isinstance(origin := self.origins[name], str):
                self._files.copy(origin, shard)
            else:
                shard.take_from(convert(origin)[self._inner(name)])
        self._files.close()

    def _convert(
        self, read: Callable[[str], Tensor], conversion: WeightConversion
    ) -> dict[str, Tensor]:
        try:
            return conversion(read)
        except RuntimeError as error:
            raise ValueError(
                f"{conversion.first} cannot be made from {format_names(conversion.keys)} of "
                f"{self._where} ({error}). Build the model as those weights were made."
            ) from error

    def _differ(self, a: Origin, b: Origin) -> bool:
        """Whether two stored tensors differ. A sample of rows tells if they were trained apart."""
        if a == b or not (isinstance(a, str) and isinstance(b, str)):
            return False
        first, second = (torch.atleast_1d(self._files.view(key)) for key in (a, b))
        step = 1 + len(first) // 64
        return not torch.equal(first[::step], second[::step])

    def _untie(self, untied: Mapping[str, Origin]) -> None:
        """Unties these weights in a transformers model, and refuses any other model."""
        fault = (
            f"{format_names(untied)} is tied in the model, but has its own values in {self._where}"
        )
        if not self._naming:
            raise ValueError(f"{fault}. Build the model without that tie.")
        warnings.warn(f"{fault}, so it is untied, as from_pretrained would.", stacklevel=2)
        for name in untied:
            self._naming.untie(name)
        self._tensors = split_state_dict(self._model).weights
        self.origins.update(untied)
        self._check_tensors(untied)

    def _check_names(self, names: list[str], keys: Iterable[str], weights: Weights) -> None:
        """Refuses missing tensors and unexpected keys. Another task's head only gets a warning."""
        naming = self._naming
        adapters = tuple(f"{name}." for name in hugging_face.adapter_names(self._model))
        missing = [
            name
            for name in self._tensors
            if not (name in self.origins or matches(name, weights.fresh))
            and not (name.startswith(adapters) or name.endswith(".num_batches_tracked"))
            and not (naming and naming.may_lack(name))
        ]
        buffers = (name for name, _ in self._model.named_buffers(remove_duplicate=False))
        known = set(map(self._inner, (*names, *buffers)))
        unexpected = [
            key
            for key in keys
            if not (key in known or matches(key, weights.unused))
            and not (naming and naming.ignores(key))
        ]
        if missing or not all(naming and naming.is_other_head(key) for key in unexpected):
            self._refuse(missing, unexpected)
        if unexpected:
            message = f"The model has no use for {format_names(unexpected)} of {self._where}."
            warnings.warn(message, stacklevel=2)

    def _refuse(self, missing: Collection[str], unexpected: Collection[str]) -> None:
        faults, options = [], []
        if missing:
            faults.append(f"they lack {format_names(missing)}")
            options.append("fresh=[what to initialise]")
        if unexpected:
            faults.append(f"the model has no place for {format_names(unexpected)}")
            options.append("unused=[what to leave out]")
        raise ValueError(
            f"The weights in {self._where} do not fit the model: {'; and '.join(faults)}. If "
            f"that is intended, pass weights=fxpipe.Weights(source, {', '.join(options)})."
        )


def _open(weights: Weights) -> WeightFiles:
    source = weights.source
    if isinstance(source, Mapping):
        return WeightFiles.of(
            {key: item for key, item in source.items() if isinstance(item, Tensor)}
        )
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(
            f"weights is a {type(source).__name__}. Pass a file, a folder, a Hugging Face name or "
            "a state dict."
        )
    if ((folder := Path(source).expanduser()) / MANIFEST).exists():
        snapshot = CheckpointSnapshot.open(folder)
        snapshot.verify()
        return snapshot.files("model")
    return find_weight_files(source, weights.revision)


def _number_kind(tensor: Tensor) -> tuple[bool, bool]:
    return tensor.dtype.is_floating_point, tensor.dtype.is_complex
