"""What makes a vision-language model and its images tiny, and how an architecture may differ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from PIL.Image import Image

from benchmarks.sweep.configs import HEADS, WIDTH

SIDE, PATCH, MERGE = 16, 4, 2  # pixels of an image and of a patch; patches of a merged token
PATCHES = (SIDE // PATCH) ** 2
MERGED = PATCHES // MERGE**2
HEAD = WIDTH // HEADS

Settings = dict[str, Any]
Prompts = list[str]
Images = list[list[Image]]  # of each row


def _nested(text: Prompts, images: Images) -> Settings:
    return {"text": text, "images": images}


@dataclass(frozen=True)
class Architecture:
    """An architecture's departures from the settings below."""

    parts: Settings = field(default_factory=dict)  # given to the configuration before it shrinks
    config: Settings = field(default_factory=dict)  # as `Recipe.sets`
    tokens: Settings = field(default_factory=dict)  # for a field of token ids, the tokens' text
    images: Settings = field(default_factory=dict)  # for the image processor
    processor: Settings = field(default_factory=dict)
    call: Settings = field(default_factory=dict)  # for each call of the processor
    processor_class: str = ""  # where the auto mapping has none that works
    images_class: str = ""
    image_tokens: int = PATCHES  # for each image or tile, where the processor must be told
    mark: str | None = None  # an image's place in a prompt, if that is not the image token
    counts: tuple[int, ...] = (0, 1, 2)  # the numbers of images that a row can have
    arguments: Callable[[Prompts, Images], Settings] = _nested  # of the processor, for a batch
    finish: Callable[[Settings], Settings] = dict  # completes what the processor returns
    loss_fn: Callable[..., Any] | None = None  # for a model that computes no loss
    unfit: str = ""  # why it has no place in this group


def _short_sections(rope: Settings | None) -> Settings | None:
    """Multimodal rotary embeddings share a head's frequencies among time, height and width."""
    if rope and "rope_type" in rope:
        return rope | {"mrope_section": [1, 1, 2], "partial_rotary_factor": 1.0}
    return rope


def _two_kinds(kinds: list[str] | None) -> list[str] | None:
    return kinds and [kinds[0], next((kind for kind in kinds if kind != kinds[0]), kinds[0])]


_GRIDS = [[SIDE, SIDE], [SIDE, 2 * SIDE], [2 * SIDE, SIDE]]
CONFIG = {
    "max_position_embeddings": 256,
    "image_size": SIDE,
    "patch_size": PATCH,
    "num_patches": PATCHES,
    "num_position_embeddings": PATCHES,
    "image_grid_pinpoints": _GRIDS,
    "mm_tokens_per_image": MERGED,
    **dict.fromkeys(["num_query_tokens", "latent_query_num", "resampler_n_latents"], MERGED),
    **dict.fromkeys(["pos_emb_height", "pos_emb_width", "posemb_grid_size"], SIDE // PATCH),
    **dict.fromkeys(["base_channels", "latent_channels", "output_channels"], WIDTH),
    "downsample_channels": WIDTH,
    "patch_embed_hidden_size": 3 * PATCH**2,
    "channel_multiplier": [1, 1, 1],
    "num_res_blocks": 1,
    "vision_use_head": False,
    "vision_config.depth": 2,
    "vision_config.num_hidden_layers": 2,
    "vision_config.layer_types": _two_kinds,
    "vision_config.mlp_layer_types": _two_kinds,
    "vision_config.window_size": SIDE,
    "sam_config.window_size": 2,
    "fullatt_block_indexes": [1],
    "global_attn_indexes": [1],
    "deepstack_visual_indexes": [0, 1],
    "insert_layer_id": 0,
    "text_config.rope_parameters": _short_sections,
}
IMAGES = {
    **dict.fromkeys(["size", "crop_size", "pad_size", "high_res_size", "max_image_size"], SIDE),
    **dict.fromkeys(["image_size", "tile_size", "scale_resolution"], SIDE),
    **dict.fromkeys(["patch_size", "encoder_patch_size", "min_size"], PATCH),
    **dict.fromkeys(["max_patches", "max_tiles", "max_num_tiles", "max_slice_nums"], 2),
    "max_crops": 2,
    "min_image_tokens": 1,
    "max_image_tokens": 12,
    "image_grid_pinpoints": _GRIDS,
}
# The `size` of an image processor that keeps an image's shape, and only bounds its area.
AREAS = {"shortest_edge": (PATCH * MERGE) ** 2, "longest_edge": 4 * SIDE**2}
