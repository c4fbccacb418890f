"""Shrinks a diffusers model by rules on the names of its constructor's arguments."""

from __future__ import annotations

import inspect
import re
from typing import Any

HEADS, HEAD_SIZE, LAYERS, CHANNELS = 2, 16, 3, 4
WIDTH = HEADS * HEAD_SIZE  # also of every embedding that a model is conditioned on

# The first rule whose pattern is found in an argument's name gives the argument's value.
_SIZES = {
    r"refiner|text_blocks|audio_blocks|text_layers|perceiver|LFE_depth": 1,
    r"single|mmdit": 2,
    r"^(num_|n_|n|num_hidden_)layers$|depth$|visual_blocks$": LAYERS,
    r"head_dim|dim_head|d_kv": HEAD_SIZE,
    r"heads$": HEADS,
    r"^(in|out|io|cond_in|audio_in|audio_out|latent|vace_in)_channels?$|visual_dim$": CHANNELS,
    r"^(latent_dim|input_dims|in_dim|out_dim|audio_acoustic_hidden_dim)$": CHANNELS,
    r"intermediate|ffn|ff_dim|ff_inner|d_ff": 2 * WIDTH,
    r"num_experts|groups$": 4,
    r"vocab_size|codebook_size|multiple_of|pos_embed_max_size": 64,
    r"sample_(size|width|height)": 8,
    r"(^|_)dim2?$|_dim_t5|hidden_size|_channels$|d_model": WIDTH,
}
_ROTARY_AXES = re.compile(r"axes_dims?(_rope)?$|rope_(axes_dim|dim|dim_list)$")
# Arguments that default to None and yet are required.
_BLANKS = {
    "in_channels": CHANNELS,
    "cross_attention_dim": WIDTH,
    "caption_channels": WIDTH,
    "patch_size": 2,
}

# What no rule on names can tell. A name stands for the classes whose names begin with it.
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "AceStep": {"in_channels": 2 * CHANNELS, "sliding_window": 4},
    "Allegro": {"sample_frames": 2, "attention_head_dim": 12, "cross_attention_dim": 24},
    "BriaFibo2": {"injection_layer_ids": (1,), "min_num_gist_tokens": 4, "gist_step": 2,
                  "max_num_gist_tokens": 8, "gist_min_text_len": 4, "gist_max_text_len": 16},
    "BriaFiboT": {"text_encoder_dim": WIDTH},
    "Chroma": {"approximator_layers": 1},
    "CogVideoX": {"use_rotary_positional_embeddings": True},
    "ConsisID": {"use_rotary_positional_embeddings": True},
    "CogView4": {"rope_axes_dim": (16, 16)},
    "Cosmos3": {"patch_latent_dim": 4 * CHANNELS, "rope_axes_dim": (4, 2, 2), "dtype": "float32"},
    "CosmosT": {"max_size": (4, 16, 16)},
    "Dual": {"in_channels": WIDTH},
    "EasyAnimate": {"out_channels": CHANNELS},
    "HiDream": {"caption_channels": [WIDTH, WIDTH], "llama_layers": [0] * 5, "num_layers": 2,
                "max_resolution": (16, 16), "axes_dims_rope": (8, 4, 4)},
    "HunyuanDiT": {"text_len": 6, "text_len_t5": 6, "num_layers": 4},
    "HunyuanVideoFramepack": {"has_clean_x_embedder": True, "has_image_proj": True},
    "Ideogram4": {"mrope_section": (4, 2, 2)},
    "Kandinsky6T": {"visual_cond": False},
    "Krea2": {"num_text_layers": 2},
    "Latte": {"norm_type": "ada_norm_single", "num_embeds_ada_norm": 1000, "video_length": 2},
    "LuminaNext": {"num_kv_heads": HEADS},
    "MiniMaxH3": {"rope_freq_dim": 2},
    "MiniMaxMusic3T": {"rotary_dim": HEAD_SIZE // 2},
    "NucleusMoE": {"dense_moe_strategy": "leave_first_block_dense", "capacity_factors": 2.0},
    "OmniGen": {"pad_token_id": 0,
                "rope_scaling": {"short_factor": [1.0] * 8, "long_factor": [1.0] * 8}},
    "PixArt": {"use_additional_conditions": True, "attention_head_dim": 12,
               "cross_attention_dim": 24},
    "PRX": {"axes_dim": [8, 8]},
    "Prior": {"num_embeddings": 6},
    "RFD4": {"feats_seq": ("xt_bb_ca", "xt_local_latents"), "tri_mult_c": 8,
             "feats_cond_seq": ("time_emb_bb_ca",), "feats_pair_repr": ("xt_bb_ca_pair_dists",)},
    "SanaWMT": {"chunk_plucker_channels": 48, "softmax_every_n": 2},
    "StableAudio3": {"num_memory_tokens": 2, "embed_dim": 128},
    "Transformer2D": {"patch_size": None, "caption_channels": None},
    "TransformerTemporal": {"in_channels": CHANNELS, "cross_attention_dim": None},
    "WanAnimateT": {"in_channels": 2 * CHANNELS + 4, "motion_encoder_size": 8, "motion_dim": 4,
                    "motion_encoder_channel_sizes": {"4": 8, "8": 8},
                    "inject_face_latents_blocks": 1},
    "WanVACE": {"vace_layers": [0, 2]},
}  # fmt: skip


def tiny_config(model_class: type) -> dict[str, Any]:
    parameters = inspect.signature(model_class).parameters
    config = {name: _shrink(name, parameter.default) for name, parameter in parameters.items()}
    return config | entries_for(model_class, _EXCEPTIONS)


def entries_for(model_class: type, table: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Merges the entries of a table whose keys the class's name begins with."""
    found = (entry for prefix, entry in table.items() if model_class.__name__.startswith(prefix))
    return {name: item for entry in found for name, item in entry.items()}


def _shrink(name: str, default: Any) -> Any:
    if default is None:
        return _BLANKS.get(name)
    if _ROTARY_AXES.search(name):  # they divide a head among themselves
        others = [4] * (len(default) - 1)
        return type(default)([HEAD_SIZE - sum(others), *others])
    if type(default) is not int or default == 0:
        return default
    return next((size for rule, size in _SIZES.items() if re.search(rule, name)), default)
