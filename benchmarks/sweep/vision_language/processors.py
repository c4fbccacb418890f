"""An architecture's own processor, set up for tiny images."""

from __future__ import annotations

import inspect
from unittest import mock

import transformers
from transformers import BaseImageProcessor, ProcessorMixin
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from benchmarks.sweep.configs import like
from benchmarks.sweep.vision_language.settings import AREAS, IMAGES, PATCH, SIDE, Architecture
from benchmarks.sweep.vision_language.tokenizer import OpenTokenizer

_TOKEN_COUNTS = ("image_seq_length", "image_seq_len", "num_image_tokens", "num_query_tokens")


def tiny_processor(kind: str, architecture: Architecture) -> ProcessorMixin:
    cls = getattr(transformers, architecture.processor_class or PROCESSOR_MAPPING_NAMES[kind])
    images = _image_processor(kind, architecture)
    known = {
        "image_processor": images,
        "video_processor": images,  # some copy its settings, but it is given no video
        "tokenizer": OpenTokenizer(architecture.tokens),
        "qformer_tokenizer": OpenTokenizer({}),
        "patch_size": PATCH,
        "img_size": SIDE,
        **dict.fromkeys(_TOKEN_COUNTS, architecture.image_tokens),
    }
    names = inspect.signature(cls).parameters
    arguments = dict.fromkeys(cls.get_attributes()) | {n: known[n] for n in names if n in known}
    with mock.patch.object(cls, "check_argument_for_proper_class"):
        return cls(**arguments | architecture.processor)


def _image_processor(kind: str, architecture: Architecture) -> BaseImageProcessor:
    name = architecture.images_class or min(IMAGE_PROCESSOR_MAPPING_NAMES[kind].values(), key=len)
    cls = getattr(transformers, name)
    defaults = cls().to_dict()
    settings = {n: like(defaults[n], new) for n, new in IMAGES.items() if defaults.get(n)}
    if "merge_size" in defaults and defaults.get("size", {}).keys() == AREAS.keys():
        settings["size"] = AREAS
    if "image_seq_length" in defaults:
        settings["image_seq_length"] = architecture.image_tokens
    return cls(
        **settings | {n: like(defaults.get(n), new) for n, new in architecture.images.items()}
    )
