"""Writes a folder that `from_pretrained` reads, from weights that no rank could hold at once."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from fxpipe.partition.hardware.resolve import parse_bytes
from fxpipe.storage import hugging_face
from fxpipe.storage.named_tensors import group_by_size, nbytes, split_state_dict
from fxpipe.storage.ranks import Ranks

# Brings whole weights to the first rank. Every rank calls it.
Collect = Callable[[list[str]], dict[str, Tensor]]


def save_pretrained(
    model: Any,
    folder: Path,
    ranks: Ranks,
    collect: Collect,
    max_shard_size: int | str = "5GB",
    **options: Any,
) -> None:
    if unknown := options.keys() & {"state_dict", "variant", "push_to_hub"}:
        raise TypeError(
            f"save_pretrained takes no {min(unknown)}= when the model is spread over processes. "
            "Leave it out, and work on the folder afterwards."
        )
    if getattr(model, "peft_config", None):
        adapters = collect(hugging_face.adapter_weights(model))
        options["state_dict"] = adapters
        ranks.decide("saves adapters", lambda: model.save_pretrained(folder, **options) and None)
        return

    weights = split_state_dict(model)[0]
    total = sum(map(nbytes, weights.values()))
    groups = list(_groups(weights, min(parse_bytes(max_shard_size), total / ranks.size)))
    with ExitStack() as stack:
        writer = _Writer(model, folder, len(groups), options)
        ranks.decide("begins a folder", lambda: writer.begin(stack))
        for names in groups:
            _write_next(writer, collect(names), ranks)
        ranks.decide("finishes save_pretrained", lambda: writer.finish(total))


def _write_next(writer: _Writer, tensors: dict[str, Tensor], ranks: Ranks) -> None:
    ranks.decide("writes a shard", lambda: writer.write(tensors))


class _Writer:
    """Nothing in the folder changes until every shard has been written beside it."""

    def __init__(self, model: Any, folder: Path, shards: int, options: Mapping[str, Any]) -> None:
        self._model, self._folder, self._options = model, folder, options
        self._stem = "model" if hugging_face.is_pretrained(model) else "diffusion_pytorch_model"
        self._names = (f"{self._stem}-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards))
        self._homes: dict[str, str] = {}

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
            self._homes |= dict.fromkeys(file.keys(), name)
        path.rename(self._draft / f"{name}.ready")  # transformers removes shards that it finds

    def finish(self, total: int) -> None:
        index = self._folder / f"{self._stem}.safetensors.index.json"
        text = json.dumps({"metadata": {"total_size": total}, "weight_map": self._homes}, indent=2)
        (self._draft / index.name).write_text(text, encoding="utf-8")
        # Earlier weights go first, so that a kill never leaves a mixture that would load.
        earlier = re.compile(rf"{self._stem}(-\d{{5}}-of-\d{{5}})?\.safetensors")
        index.unlink(missing_ok=True)
        for path in list(self._folder.iterdir()):
            if earlier.fullmatch(path.name):
                path.unlink()
        for path in sorted(self._draft.iterdir(), key=lambda path: path.name == index.name):
            path.replace(self._folder / path.name.removesuffix(".ready"))


def _groups(weights: Mapping[str, Tensor], limit: float) -> Iterator[list[str]]:
    """Whole blocks, since a library may store several of a block's weights as one."""
    blocks = [list(names) for _, names in groupby(weights, _block)]
    named = {names[0]: names for names in blocks}
    sizes = {first: sum(nbytes(weights[name]) for name in names) for first, names in named.items()}
    for batch in group_by_size(sizes, limit):
        yield [name for first in batch for name in named[first]]


def _block(name: str) -> str:
    numbered = re.match(r"(.*?\.)?\d+\.", name)
    return numbered[0] if numbered else name.rsplit(".", 2)[0]
