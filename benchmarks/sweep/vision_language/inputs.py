"""What some training scripts do besides calling the processor with prompts and their images.

A function of text and images gives the processor's arguments, and one of inputs completes them.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.sweep.vision_language.settings import Images, Prompts, Settings
from fxpipe.cli.models.image_text.tokenizer import random_words

ACTIONS = (4, 32)  # a robot's steps, and the numbers in each


def flat(text: Prompts, images: Images) -> Settings:
    return {"text": text, "images": [image for row in images for image in row]}


def interleaved(text: Prompts, images: Images) -> Settings:
    rows = zip(text, images, strict=True)
    return {"text": [[random_words(2), *row, words] for words, row in rows]}


def as_clips(text: Prompts, images: Images) -> Settings:
    clips = [[row[0].rotate(90 * turn) for turn in range(4)] for row in images]
    return {"text": text, "images": clips}


def with_suffix(text: Prompts, images: Images) -> Settings:
    suffix = [random_words(2 + row) for row in range(len(text))]
    return {"text": text, "images": images, "suffix": suffix}


def with_state(text: Prompts, images: Images) -> Settings:
    return {"text": text, "images": images, "state": torch.rand(len(text), 2)}


def _answers(rows: int) -> Tensor:
    """A decoder's labels, each row shorter than the one before."""
    real = torch.arange(6) < 6 - torch.arange(rows)[:, None]
    return torch.randint(4, 32, (rows, 6)).where(real, -100)


def with_answers(inputs: Settings) -> Settings:
    return inputs | {"labels": _answers(len(inputs["labels"]))}


def captioned(inputs: Settings) -> Settings:
    """The encoder sees only the image."""
    kept = ("pixel_values", "flattened_patches", "labels")
    return {name: inputs[name] for name in kept if name in inputs}


def with_boxes(inputs: Settings) -> Settings:
    corners = torch.rand(*inputs["input_ids"].shape, 2, 2).sort(dim=2).values
    return with_answers(inputs) | {"bbox": corners.flatten(2)}


def with_actions(inputs: Settings) -> Settings:
    rows = len(inputs.pop("labels"))
    drawn = {name: torch.randn(rows, *ACTIONS) for name in ("actions", "noise")}
    return inputs | drawn | {"timestep": torch.rand(rows)}


def with_canvas(inputs: Settings) -> Settings:
    answers = _answers(len(inputs.pop("labels")))
    return inputs | {"decoder_input_ids": torch.randint_like(answers, 4, 32), "target": answers}


def denoising_loss(output: Any, target: Tensor) -> Tensor:
    return F.cross_entropy(output.logits.flatten(0, 1), target.flatten())


def in_float32(inputs: Settings) -> Settings:
    return inputs | {"pixel_values": inputs["pixel_values"].float()}
