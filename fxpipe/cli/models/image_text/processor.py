"""Builds an architecture's processor around a made-up tokenizer, from no more than its config."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils import cached_file

from fxpipe.cli.models.image_text.tokenizer import OpenTokenizer

# What processors call the number of placeholders for each image or tile.
TOKEN_COUNTS = ("image_seq_length", "image_seq_len", "num_image_tokens", "num_query_tokens")
_TOKEN_FIELD = re.compile(
    r"(?!pad|bos|eos|decoder_start)([a-z]\w*?)(_token_(id|index)|(?<!layer)_id)"
)
_SIDES = ("height", "width", "shortest_edge", "longest_edge")


def assemble_processor(
    cls: Any, images: Any, tokenizer: OpenTokenizer, known: Mapping[str, Any], **given: Any
) -> Any:
    """A processor with those of the `known` settings that it takes, and all that are `given`."""
    parts = {
        "image_processor": images,
        "video_processor": images,  # some copy its settings, but it is given no video
        "tokenizer": tokenizer,
        "qformer_tokenizer": OpenTokenizer({}),
    }
    names = inspect.signature(cls).parameters
    arguments = {name: item for name, item in {**known, **parts}.items() if name in names}
    processor = cls.__new__(cls)
    processor.check_argument_for_proper_class = lambda *argument: None
    cls.__init__(processor, **dict.fromkeys(cls.get_attributes()) | arguments | given)
    del processor.check_argument_for_proper_class
    return processor


def special_token_ids(config: Any, processor: Any) -> dict[str, int]:
    """The processor's number for each special token that the config has a field for."""
    tokenizer, ids = processor.tokenizer, {}
    for name in vars(config):
        if role := _TOKEN_FIELD.fullmatch(name):
            token = f"{role[1]}_token"
            text = getattr(processor, token, None) or getattr(tokenizer, token)
            own = getattr(processor, f"{token}_id", None)
            ids[name] = own or tokenizer.convert_tokens_to_ids(str(text))
    return ids


def processor_for(config: Any, location: str | None) -> tuple[Any, bool]:
    """The processor, and whether its settings are those saved at `location`.

    Otherwise they are the architecture's defaults, changed to suit the config.
    """
    saved = _saved_settings(location, "processor_config.json")
    saved_images = saved.get("image_processor") or _saved_settings(
        location, "preprocessor_config.json"
    )
    names = _entry(IMAGE_PROCESSOR_MAPPING_NAMES, config.model_type) or {}
    default = min(names.values(), key=len, default=None)
    images_class = _first_class(default, saved_images.get("image_processor_type"))
    if saved_images:
        images = images_class.from_dict(saved_images)
    else:
        images = images_class(**_image_settings(config, images_class().to_dict()))
    images.image_seq_length = getattr(images, "image_seq_length", None) or _tokens_per_tile(config)
    known = _processor_settings(config) | {n: item for n, item in saved.items() if item is not None}
    named = (saved_images | saved).get("processor_class")
    cls = _first_class(_entry(PROCESSOR_MAPPING_NAMES, config.model_type), named)
    return assemble_processor(cls, images, OpenTokenizer({}), known), bool(saved_images)


def image_side(config: Any) -> int | None:
    """The pixels along a side of the images or tiles that the tower takes, if that is fixed."""
    return _first_number(_setting(config, "image_size"))


def _entry(mapping: Mapping[str, Any], kind: str) -> Any:
    """A variant, such as `x_moe`, that has no entry shares the processor of `x`."""
    while kind and not mapping.get(kind):
        kind = kind.rpartition("_")[0]
    return mapping.get(kind)


def _first_class(*names: str | None) -> Any:
    for name in filter(None, names):
        if found := getattr(transformers, name.removesuffix("Fast"), None):
            return found
    raise ValueError("transformers has no processor of images and text for it")


def _saved_settings(location: str | None, file: str) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if location and (path := cached_file(location, file)):
            return json.loads(Path(path).read_bytes())
    return {}


def _image_settings(config: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The image processor's settings that the config decides, in the form of its `defaults`."""
    wanted = {
        "patch_size": _setting(config, "patch_size"),
        "temporal_patch_size": _setting(config, "temporal_patch_size"),
        "merge_size": _setting(config, "spatial_merge_size"),
        "image_grid_pinpoints": _setting(config, "image_grid_pinpoints"),
    }
    if "merge_size" not in defaults:  # With one, `size` bounds the area of an image of any shape.
        tile = "max_image_size" if defaults.get("max_image_size") else "size"
        wanted |= dict.fromkeys([tile, "crop_size"], image_side(config))

    def like(default: Any, new: Any) -> Any:
        if isinstance(default, Mapping):
            return {key: _first_number(new) for key in _SIDES if default.get(key)}
        return _first_number(new) if isinstance(default, int) else new

    return {n: like(defaults[n], new) for n, new in wanted.items() if new and defaults.get(n)}


def _processor_settings(config: Any) -> dict[str, Any]:
    strategy = _setting(config, "vision_feature_select_strategy")
    settings = {
        "patch_size": _first_number(_setting(config, "patch_size")),
        "img_size": image_side(config),
        "vision_feature_select_strategy": strategy,
        "num_additional_image_tokens": int(strategy == "default"),  # the class token that it drops
        "spatial_merge_size": _setting(config, "spatial_merge_size"),
        "downsample_factor": _setting(config, "downsample_factor"),
        **dict.fromkeys(TOKEN_COUNTS, _tokens_per_tile(config)),
    }
    return {name: item for name, item in settings.items() if item is not None}


def _tokens_per_tile(config: Any) -> int | None:
    if stated := _setting(config, "mm_tokens_per_image", "resampler_n_latents", *TOKEN_COUNTS):
        return _first_number(stated)
    side, patch = image_side(config), _first_number(_setting(config, "patch_size"))
    merged = _setting(config, "scale_factor", "downsample_factor") or 1
    return int((side // patch / merged) ** 2) if side and patch else None


def _setting(config: Any, *names: str) -> Any:
    """The first of these that the config has, or else one of its parts other than the text's."""
    parts = (getattr(config, name) for name in config.sub_configs if name != "text_config")
    found = (getattr(part, name, None) for part in (config, *parts) for name in names)
    return next(filter(None, found), None)


def _first_number(item: Any) -> int | None:
    return item[0] if isinstance(item, (list, tuple)) else item
