"""Writes a folder that `from_pretrained` reads, from weights that no rank could hold at once."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from fxpipe._text import parse_bytes
from fxpipe.comm.group import Group
from fxpipe.storage import hugging_face
from fxpipe.storage.named_tensors import group_by_size, nbytes, split_state_dict
from fxpipe.storage.weight_files import FILE_TIMEOUT

# Brings the named weights, whole, to the first rank. Every rank calls it.
GatherWeights = Callable[[list[str]], dict[str, Tensor]]


def save_pretrained(
    model: Any,
    folder: Path,
    group: Group,
    gather: GatherWeights,
    max_shard_size: int | str = "5GB",
    **options: Any,
) -> None:
    """The first rank writes one shard at a time, and never holds more than that shard."""
    if unknown := options.keys() & {"state_dict", "variant", "push_to_hub"}:
        raise TypeError(
            f"save_pretrained takes no {min(unknown)}= when the model is spread over processes. "
            "Leave it out, and work on the folder afterwards."
        )
    if getattr(model, "peft_config", None):
        adapters = gather(hugging_face.adapter_weights(model))

        def save_adapters() -> None:
            model.save_pretrained(folder, state_dict=adapters, **options)

        group.run_on_first("saves adapters", save_adapters, FILE_TIMEOUT)
        return

    weights = split_state_dict(model).weights
    total = sum(map(nbytes, weights.values()))
    shards = list(_shards(weights, min(parse_bytes(max_shard_size), total / group.size)))
    with ExitStack() as stack:
        writer = _FolderWriter(model, folder, len(shards), options)
        group.run_on_first("begins a folder", partial(writer.begin, stack), FILE_TIMEOUT)
        for names in shards:
            group.run_on_first("writes a shard", partial(writer.write, gather(names)), FILE_TIMEOUT)
        group.run_on_first("finishes save_pretrained", partial(writer.finish, total), FILE_TIMEOUT)


class _FolderWriter:
    """Writes shards to a hidden draft folder, and moves them into place once all are there."""

    def __init__(self, model: Any, folder: Path, shards: int, options: Mapping[str, Any]) -> None:
        self._model = model
        self._folder = folder
        self._options = options
        self._stem = "model" if hugging_face.is_pretrained(model) else "diffusion_pytorch_model"
        self._names = (f"{self._stem}-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards))
        self._weight_map: dict[str, str] = {}

    def begin(self, stack: ExitStack) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._draft = Path(stack.enter_context(TemporaryDirectory(".draft", ".", self._folder)))

    def write(self, tensors: dict[str, Tensor]) -> None:
        path = self._draft / f"{self._stem}.safetensors"
        if hugging_face.is_pretrained(self._model):  # It knows how its library names each tensor.
            self._model.save_pretrained(
                self._draft, state_dict=tensors, max_shard_size=2**62, **self._options
            )
        else:
            self._model.save_config(self._draft)
            save_file({k: t.contiguous() for k, t in tensors.items()}, path, {"format": "pt"})
        name = next(self._names)
        with safe_open(path, "pt") as file:
            self._weight_map |= dict.fromkeys(file.keys(), name)
        path.rename(self._draft / f"{name}.ready")  # transformers removes shards that it finds

    def finish(self, total: int) -> None:
        index = self._folder / f"{self._stem}.safetensors.index.json"
        contents = {"metadata": {"total_size": total}, "weight_map": self._weight_map}
        (self._draft / index.name).write_text(json.dumps(contents, indent=2), encoding="utf-8")
        # Earlier weights go first, so that a kill never leaves a mixture that would load.
        earlier = re.compile(rf"{self._stem}(-\d{{5}}-of-\d{{5}})?\.safetensors")
        index.unlink(missing_ok=True)
        for path in list(self._folder.iterdir()):
            if earlier.fullmatch(path.name):
                path.unlink()
        for path in sorted(self._draft.iterdir(), key=lambda path: path.name == index.name):
            path.replace(self._folder / path.name.removesuffix(".ready"))


def _shards(weights: Mapping[str, Tensor], limit: float) -> Iterator[list[str]]:
    """Yields each shard's names. Blocks stay whole, as a library may store their weights as one."""
    blocks = [list(names) for _, names in groupby(weights, _block)]
    named = {names[0]: names for names in blocks}
    sizes = {first: sum(nbytes(weights[name]) for name in names) for first, names in named.items()}
    for batch in group_by_size(sizes, limit):
        yield [name for first in batch for name in named[first]]


def _block(name: str) -> str:
    """The numbered module that holds a weight, such as `layers.3.`, or else its layer's parent."""
    numbered = re.match(r"(.*?\.)?\d+\.", name)
    return numbered[0] if numbered else name.rsplit(".", 2)[0]
