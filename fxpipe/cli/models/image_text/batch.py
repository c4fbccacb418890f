"""A batch in which every row has the same images, followed by words."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from fxpipe._text import counted
from fxpipe.cli.models.image_text.processor import image_side, processor_for, special_token_ids
from fxpipe.cli.models.image_text.tokenizer import WORDS, random_words
from fxpipe.cli.models.workload import Workload, WorkloadSpec, any_loss, dtype_of

_SIDE = 448  # of an image, for a model that takes any size
_LEAST_WORDS = 16  # in a row whose images need more than the default length


def with_images(model: Any, source: str, location: str | None, spec: WorkloadSpec) -> Workload:
    """The model with `spec.images` images in each row. `location` may have a saved processor."""
    config = model.config
    height, width = spec.image_size or [image_side(config) or _SIDE] * 2
    picture = Image.effect_noise((width, height), 64).convert("RGB")  # some skip blank images
    try:
        processor, is_saved = processor_for(config, location)
        least = _row(model, processor, [picture] * spec.images, words=1)["input_ids"].shape[1]
    except Exception as error:
        raise ValueError(
            f"Images cannot be made up for {type(model).__name__} ({error}). Write a function that "
            "returns the model with a batch, and pass file.py:function."
        ) from error
    seq = spec.seq or max(spec.default_seq, least + _LEAST_WORDS)
    if seq < least:
        raise ValueError(
            f"The images of a row take {least - 1:,} positions, so --seq {seq} leaves no room for "
            "text. Give a larger --seq, or fewer or smaller images."
        )
    row = _row(model, processor, [picture] * spec.images, words=1 + seq - least)
    ids = row["input_ids"]
    is_word = torch.isin(ids, torch.tensor(processor.tokenizer.convert_tokens_to_ids(WORDS)))
    row["input_ids"] = _renumbered(ids, is_word, config, processor)
    workload = Workload(model, source, rows=spec.rows, tokens=spec.rows * ids.shape[1])
    workload.images = spec.images
    if spec.labelled and "labels" in inspect.signature(model.forward).parameters:
        row["labels"] = row["input_ids"].where(is_word, -100)
    elif spec.labelled:
        workload.loss_fn = any_loss
    workload.kwargs = {name: _repeated(item, spec.rows, model) for name, item in row.items()}
    settings = "its saved" if is_saved else "the architecture's default"
    workload.notes.append(
        f"Each row has {counted(spec.images, 'image')} of {height}x{width} pixels, in "
        f"{int((~is_word).sum()):,} positions with {settings} image processing."
    )
    return workload


def _row(model: Any, processor: Any, images: list[Any], words: int) -> dict[str, Any]:
    mark = getattr(processor, "image_token", "")
    options: dict[str, Any] = {"return_tensors": "pt"}
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        options["return_mm_token_type_ids"] = True
    text = f"{f'{random_words(1)} {mark} ' * len(images)}{random_words(words)}"
    return dict(processor(text=[text], images=[images], **options))


def _renumbered(ids: Tensor, is_word: Tensor, config: Any, processor: Any) -> Tensor:
    """`ids` with the config's numbers for its special tokens. The commonest is the placeholder."""
    numbers = {
        own: getattr(config, name) for name, own in special_token_ids(config, processor).items()
    }
    vocabulary = getattr(config.get_text_config(), "vocab_size", math.inf)
    numbers = {own: n for own, n in numbers.items() if isinstance(n, int) and n < vocabulary}
    if not is_word.all() and (placeholder := getattr(config, "image_token_id", None)) is not None:
        numbers = {own: number for own, number in numbers.items() if number != placeholder}
        numbers[int(ids[~is_word].mode().values)] = placeholder
    renumbered = ids.clone()
    for own, number in numbers.items():
        renumbered[ids == own] = number
    return renumbered


def _repeated(item: Any, rows: int, model: Any) -> Any:
    """The first axis counts rows, or the images or patches of one row after another."""
    if not isinstance(item, Tensor):
        return item * rows if isinstance(item, list) else item
    tensor = item.to(dtype_of(model)) if item.is_floating_point() else item
    return torch.cat([tensor] * rows) if tensor.dim() else tensor
