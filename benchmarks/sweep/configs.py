"""Shrinks a transformers configuration by rules on the names of its fields."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import PreTrainedConfig

from benchmarks.sweep.workload import NOISE

VOCABULARY = 128
WIDTH, HEADS, LAYERS = 32, 4, 4

_DEPTH = re.compile(r"(^|_)(n_layers?|layers|depth|num_blocks)$|layers_per_stack")
_REQUIRED = re.compile(r"vocab_size|experts|per_tok|head_dim|_heads$|^indexer_")
_TOKEN = re.compile(r"token_(id|index)$|token_ids$")

# The first rule whose pattern is found in a field's name gives the field's largest value.
_LIMITS = {
    r"^(en|de)coder_layers$|kv_shared_layers": LAYERS // 2,
    _DEPTH.pattern: LAYERS,
    r"vocab_size|_vocab$": VOCABULARY,
    r"position|n_ctx|seq_len|context_length": 64,
    r"per_tok|top_?k$|moe_k$|n_groups?$|expert_group$": 2,
    r"topk_group|expand$|indexer_kv_heads": 1,
    r"experts$|expert_num$": 4,
    r"(key_value|kv)_heads|query_groups": HEADS // 2,
    r"rotary_dim|attn_chunk_length|compress_ratio": 4,
    r"attention_hidden_size": 2 * WIDTH,
    r"qk_head_dim": 2 * WIDTH // HEADS,
    r"head_?(dim|size)|d_head|dim_head|d_kv|kv_channels": WIDTH // HEADS,
    r"heads?$": HEADS,
    r"intermediate|ffn|d_?ff$|dim_ff|d_inner|feed_forward|mlp_dim": 2 * WIDTH,
    r"rank$|d_state|state_size|num_latents|budget": 8,
    r"(sliding|attention)_window(_size)?$|^window_size|local_attention$": 8,
    r"^(mamba_|attention_)?chunk_size$": 8,
    r"hidden|d_model|embd|emb(ed|edding)?_(size|dim)|(^|_)dim$|width$|d_latents|d_ssm": WIDTH,
}
# Blanks that training needs filled, and a switch that would fix the sequence length.
_DEFAULTS = {
    "pad_token_id": 0,
    "decoder_start_token_id": 0,
    "default_language": "en_XX",
    "axial_pos_embds": False,
}


@dataclass(frozen=True)
class Recipe:
    """Each architecture has its own constraints, so several recipes are tried in turn."""

    name: str
    keeps: str = "^$"  # fields that stay as they are
    grouped_heads: bool = True  # whether there may be fewer key heads than query heads
    fills: bool = False  # whether sizes that default to None get a value
    caches: bool = True
    # Values that come before the rules, or functions of the old value. A key names a field at any
    # depth, or one inside a part, as in "vision_config.depth".
    sets: Mapping[str, Any] = field(default_factory=dict)

    def within(self, part: str) -> Recipe:
        own = {key.removeprefix(f"{part}."): self.sets[key] for key in self.sets if "." in key}
        return replace(self, sets={**self.sets, **own})


RECIPES = (
    Recipe("tiny"),
    Recipe("tiny, ungrouped heads", grouped_heads=False),
    Recipe("tiny, blanks filled", fills=True),
    Recipe("tiny, blanks filled, ungrouped heads", fills=True, grouped_heads=False),
    Recipe("tiny, no cache", caches=False),
    Recipe("tiny, full depth", keeps=_DEPTH.pattern),
    Recipe("tiny, full depth, ungrouped heads", keeps=_DEPTH.pattern, grouped_heads=False),
    Recipe("tiny, full vocabulary", keeps="vocab|token_(id|index)"),
    Recipe("shallow", keeps="head|hidden_size|d_model|dim$|emb|rank|d_ssm"),
)


def shrink(config: PreTrainedConfig, recipe: Recipe, **extra: Any) -> PreTrainedConfig:
    """Only changed fields are passed on, so that the class derives the others afresh."""
    fields = {name: item for name, item in vars(config).items() if not name.startswith("_")}
    depths = {item for name, item in fields.items() if _is_cut_depth(name, item, recipe)}
    changed = {}
    for name, item in fields.items():
        if isinstance(item, PreTrainedConfig):
            changed[name] = shrink(item, recipe.within(name))
        elif name in recipe.sets:
            new = recipe.sets[name]
            changed[name] = new(item) if callable(new) else like(item, new)
        elif (small := _shrink_field(name, item, recipe, depths)) != item:
            changed[name] = small
    if getattr(config, "is_encoder_decoder", False) and "decoder_start_token_id" not in fields:
        changed["decoder_start_token_id"] = 0
    if not recipe.caches:
        changed["use_cache"] = False
    return type(config)(**changed | extra)


def like(old: Any, new: Any) -> Any:
    """One number stands for each of several, as for a height and a width."""
    if type(new) is int and isinstance(old, dict):
        return dict.fromkeys(old, new)
    if type(new) is int and isinstance(old, (list, tuple)):
        return type(old)(new for _ in old)
    return new


def _is_cut_depth(name: str, item: Any, recipe: Recipe) -> bool:
    is_depth = type(item) is int and bool(_DEPTH.search(name))
    return is_depth and item > LAYERS and not re.search(recipe.keeps, name)


def _shrink_field(name: str, item: Any, recipe: Recipe, depths: set[int]) -> Any:
    if re.search(recipe.keeps, name):
        return item
    if isinstance(item, float):
        return 0.0 if NOISE.search(name) else item
    if isinstance(item, (list, tuple)):
        items = _sample_layers(item) if len(item) in depths else item
        if _DEPTH.search(name):  # layer numbers, or kinds
            return type(item)(x for x in items if type(x) is not int or x < LAYERS)
        return type(item)(_shrink_field(name, part, recipe, set()) for part in items)
    if name in _DEFAULTS and (item is None or isinstance(item, bool)):
        return _DEFAULTS[name]
    if item is None and recipe.fills and _REQUIRED.search(name):
        item = VOCABULARY
    if type(item) is not int:
        return item
    if _TOKEN.search(name):  # stays clear of the ordinary tokens
        return item if item < VOCABULARY // 2 else VOCABULARY - 1 - item % 16
    limit = next((limit for rule, limit in _LIMITS.items() if re.search(rule, name)), item)
    if "heads" in name and not recipe.grouped_heads:
        limit = HEADS
    return min(item, limit)


def _sample_layers(kinds: Any) -> list[Any]:
    """A list with an entry for each layer keeps the first of each kind, then the earliest."""
    firsts = sorted(range(len(kinds)), key=lambda i: kinds[i] in kinds[:i])
    return [kinds[i] for i in sorted(firsts[:LAYERS])]
