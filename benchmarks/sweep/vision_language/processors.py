"""An architecture's own processor, set up for tiny images."""

from __future__ import annotations

import transformers
from transformers import BaseImageProcessor, ProcessorMixin
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from benchmarks.sweep.configs import like
from benchmarks.sweep.vision_language.settings import AREAS, IMAGES, PATCH, SIDE, Architecture
from fxpipe.cli.models.image_text.processor import TOKEN_COUNTS, assemble_processor
from fxpipe.cli.models.image_text.tokenizer import OpenTokenizer


def tiny_processor(kind: str, architecture: Architecture) -> ProcessorMixin:
    cls = getattr(transformers, architecture.processor_class or PROCESSOR_MAPPING_NAMES[kind])
    images = _image_processor(kind, architecture)
    known = {"patch_size": PATCH, "img_size": SIDE}
    known |= dict.fromkeys(TOKEN_COUNTS, architecture.image_tokens)
    tokenizer = OpenTokenizer(architecture.tokens)
    return assemble_processor(cls, images, tokenizer, known, **architecture.processor)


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
