"""The architectures that need more than the common settings."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from timm.models._efficientnet_builder import decode_arch_def
from torch import Tensor

from benchmarks.sweep.configs import LAYERS, VOCABULARY, WIDTH
from benchmarks.sweep.vision_language.settings import (
    HEAD,
    MERGE,
    MERGED,
    PATCH,
    PATCHES,
    SIDE,
    Architecture,
    Images,
    Prompts,
    Settings,
)
from benchmarks.sweep.vision_language.tokenizer import IMAGE_TOKEN_ID, random_words

ONE = range(1, 2)
CODES = 16  # in the codebook of a model that turns images into tokens
FIRST_CODE = VOCABULARY - 2 * CODES
ACTIONS = (4, 32)  # a robot's steps, and the numbers in each


def _flat(text: Prompts, images: Images) -> Settings:
    return {"text": text, "images": [image for row in images for image in row]}


def _interleaved(text: Prompts, images: Images) -> Settings:
    rows = zip(text, images, strict=True)
    return {"text": [[random_words(2), *row, words] for words, row in rows]}


def _as_clips(text: Prompts, images: Images) -> Settings:
    clips = [[row[0].rotate(90 * turn) for turn in range(4)] for row in images]
    return {"text": text, "images": clips}


def _with_suffix(text: Prompts, images: Images) -> Settings:
    suffix = [random_words(2 + row) for row in range(len(text))]
    return {"text": text, "images": images, "suffix": suffix}


def _with_state(text: Prompts, images: Images) -> Settings:
    return {"text": text, "images": images, "state": torch.rand(len(text), 2)}


def _answers(rows: int) -> Tensor:
    """A decoder's labels, each row shorter than the one before."""
    real = torch.arange(6) < 6 - torch.arange(rows)[:, None]
    return torch.randint(4, 32, (rows, 6)).where(real, -100)


def _with_answers(inputs: Settings) -> Settings:
    return inputs | {"labels": _answers(len(inputs["labels"]))}


def _captioned(inputs: Settings) -> Settings:
    """The encoder sees only the image."""
    kept = ("pixel_values", "flattened_patches", "labels")
    return {name: inputs[name] for name in kept if name in inputs}


def _with_boxes(inputs: Settings) -> Settings:
    corners = torch.rand(*inputs["input_ids"].shape, 2, 2).sort(dim=2).values
    return _with_answers(inputs) | {"bbox": corners.flatten(2)}


def _with_actions(inputs: Settings) -> Settings:
    rows = len(inputs.pop("labels"))
    drawn = {name: torch.randn(rows, *ACTIONS) for name in ("actions", "noise")}
    return inputs | drawn | {"timestep": torch.rand(rows)}


def _with_canvas(inputs: Settings) -> Settings:
    answers = _answers(len(inputs.pop("labels")))
    return inputs | {"decoder_input_ids": torch.randint_like(answers, 4, 32), "target": answers}


def _denoising_loss(output: Any, target: Tensor) -> Tensor:
    return F.cross_entropy(output.logits.flatten(0, 1), target.flatten())


def _in_float32(inputs: Settings) -> Settings:
    return inputs | {"pixel_values": inputs["pixel_values"].float()}


def _timm(architecture: str, **arguments: Any) -> Settings:
    return {"vision_config.architecture": architecture, "vision_config.model_args": arguments}


_MOBILE_BLOCKS = decode_arch_def(
    [["er_r1_k3_s2_e2_c16"], ["uir_r1_a3_k3_s2_e2_c16", "mqa_r1_k3_h2_s1_d8_c16"]]
)
_CAPTIONER = Architecture(counts=ONE, arguments=_flat, mark="")
_QUERIES = replace(_CAPTIONER, image_tokens=MERGED)
_SHUFFLED = Architecture(image_tokens=MERGED)
_TILED = replace(_SHUFFLED, images={"crop_to_patches": True})
_GLM = Architecture(processor_class="Glm4vProcessor", images_class="Glm4vImageProcessor")
_QWEN = Architecture(processor_class="Qwen3VLProcessor", images_class="Qwen2VLImageProcessor")
_OMNI = replace(
    _QWEN,
    parts={"vision_start_token_id": 0},
    processor_class="Qwen2_5OmniProcessor",
    mark="<vision_start><image><vision_end>",
)
_PIXTRAL = Architecture(
    images={"size": {"longest_edge": 2 * SIDE}},
    config={"image_size": 2 * SIDE},
    processor={"spatial_merge_size": MERGE},
)
_IDEFICS3 = replace(
    _SHUFFLED, images={"size": {"longest_edge": 2 * SIDE}}, processor_class="Idefics3Processor"
)
_GEMMA3 = replace(_SHUFFLED, tokens={"image_token_index": "<image>"})
_GEMMA4 = Architecture(
    parts={"vision_config": {}},
    config={"pooling_kernel_size": MERGE, "position_embedding_size": 32, "output_proj_dims": WIDTH},
    images={"pooling_kernel_size": MERGE, "max_soft_tokens": 70},
)
_INKLING2 = Architecture(images={"size": {"height": PATCH * MERGE, "width": PATCH * MERGE}})
_MINICPM = Architecture()
_MOLMO = Architecture(
    config={"vision_feature_layer": [1, 0], "adapter_config.hidden_size": WIDTH},
    tokens={"image_patch_id": "<im_patch>"},
    images={"overlap_margins": [1, 1]},
)
_MUSE = Architecture(
    config={"audio_config.out_hidden_size": WIDTH, "out_hidden_size": MERGE**2 * WIDTH}
)
_ROBOT = Architecture(
    config={
        "chunk_size": ACTIONS[0],
        "num_key_value_heads": 1,
        "vlm_config.image_token_index": IMAGE_TOKEN_ID,
    },
    mark="",
    counts=range(1, 3),
    processor={"state_mean": [0.5, 0.5], "state_std": [1.0, 1.0]},
    arguments=_with_state,
    finish=_with_actions,
)

ARCHITECTURES = {
    "apertus1p5": Architecture(
        config={
            "num_filters": 2,
            "codebook_size": CODES,
            "image_token_offset": FIRST_CODE,
            "audio_token_offset": FIRST_CODE + CODES,
        },
        images={"spatial_factor": PATCH, "size": {"min_pixels": 64, "max_pixels": 1024}},
    ),
    "aria": Architecture(
        config={
            "image_size": 490,
            "patch_size": 122,
            "projector_patch_to_query_dict": {PATCHES: MERGED},
        },
        call={"max_image_size": 490},
        processor={"size_conversion": {490: MERGED}},
    ),
    "aya_vision": replace(_TILED, processor={"downsample_factor": MERGE}),
    "blip": _CAPTIONER,
    "blip-2": _QUERIES,
    "chameleon": Architecture(
        config={
            "num_embeddings": 10,
            "resolution": SIDE,
            "vocabulary_map": {"<image>": IMAGE_TOKEN_ID}
            | {f"IMGIMG{chr(65 + i)}Z": FIRST_CODE + i for i in range(10)},
        },
    ),
    "cohere2_vision": Architecture(images={"patch_size": MERGE}),
    "cohere_compass": Architecture(
        tokens={"image_token_id": "<|IMAGE_PAD|>"},
        config={
            "text_config.rope_parameters": {
                "full_attention": {
                    "rope_type": "default",
                    "rope_theta": 1e4,
                    "mrope_section": [2, 1, 1],
                }
            }
        },
    ),
    "cosmos3_omni": _QWEN,
    "deepseek_ocr2": Architecture(
        config={"text_config.mlp_layer_types": ["dense", "sparse"] * 2},
        processor={"downsample_ratio": 1 / 3},  # it has 144 queries for any tile
        call={"max_patches": 2},
    ),
    "deepseek_vl_hybrid": Architecture(
        config={
            "high_res_vision_config.num_hidden_layers": 2,
            "high_res_vision_config.window_size": 2,
        }
    ),
    "diffusion_gemma": replace(
        _GEMMA4,
        images_class="Gemma4ImageProcessor",
        finish=_with_canvas,
        loss_fn=_denoising_loss,
        config=_GEMMA4.config
        | {
            "canvas_length": 6,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": WIDTH,
        },
    ),
    "dots3_note": Architecture(
        config={
            "adapter_input_size": WIDTH,
            "text_config.layer_types": ["indexed_attention"] * LAYERS,
        }
    ),
    "emu3": Architecture(
        config={
            "codebook_size": CODES,
            "channel_multiplier": [1, 1, 1, 1],
            "vocabulary_map": {"<image>": IMAGE_TOKEN_ID, "<|extra_200|>": FIRST_CODE - 1}
            | {f"<|visual token {i:06}|>": FIRST_CODE + i for i in range(CODES)},
        },
        images={"min_pixels": 64, "max_pixels": 1024},
    ),
    "evolla": Architecture(unfit="it takes proteins, not images"),
    "fast_vlm": Architecture(
        config=_timm(
            "fastvit_mci3",
            inference_mode=True,
            embed_dims=(WIDTH,) * 5,
            layers=(1,) * 5,
            cls_ratio=1.0,
        ),
        images={"size": {"shortest_edge": 128}, "crop_size": {"height": 128, "width": 128}},
        processor={"patch_size": 64},
        processor_class="LlavaProcessor",
        images_class="CLIPImageProcessor",
    ),
    "florence2": replace(
        _CAPTIONER,
        config={
            "depths": 1,
            "patch_size": tuple,
            "num_heads": 2,
            "num_groups": 2,
            "window_size": 2,
        },
        images={
            "size": {"shortest_edge": 64},
            "crop_size": {"height": 64, "width": 64},
            "image_seq_length": 5,
        },
        finish=_with_answers,
    ),
    "fuyu": replace(
        _CAPTIONER,
        tokens={"image_token_id": "|SPEAKER|", "newline_token_id": "|NEWLINE|"},
        images={"size": {"height": 2 * SIDE, "width": 2 * SIDE}},
    ),
    "gemma3": _GEMMA3,
    "gemma3n": Architecture(
        image_tokens=MERGED,
        config=_timm(
            "mobilenetv5_300m_enc", block_args=_MOBILE_BLOCKS, stem_size=8, msfa_output_resolution=2
        )
        | {
            "vision_soft_tokens_per_image": MERGED,
            "vision_config.hidden_size": 2048,
            "vision_config.vocab_offset": FIRST_CODE,
            "audio_config.vocab_offset": FIRST_CODE + CODES,
            "vision_config.vocab_size": CODES,
            "audio_config.vocab_size": CODES,
            "num_kv_shared_layers": 2,
            "text_config.layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "git": _CAPTIONER,
    "glm4v_moe": _GLM,
    "glm5_next": Architecture(config={"index_kpool": 2, "index_topk": 8}),
    "glm_ocr": _GLM,
    "glmga": Architecture(processor_class="Glm46VProcessor"),
    "got_ocr2": replace(
        _CAPTIONER,
        mark=None,
        call={"num_image_tokens": MERGED},
        config={"image_size": 2 * SIDE, "window_size": 2},
        images={"size": {"height": 2 * SIDE, "width": 2 * SIDE}},
    ),
    "granite4_vision": Architecture(
        config={
            "deepstack_layer_map": [(-1, 0), (-2, 1)],
            "downsample_rate": "2/4",
            "spatial_target_layers": [2, 3],
            "vision_config.hidden_size": 64,
        },
        processor={"downsample_rate": "2/4"},
    ),
    "granite_docling": Architecture(image_tokens=1),
    "hunyuan_vl": Architecture(
        mark="<image_start><image><image_end>",
        config={"head_dim": HEAD, "max_image_size": 2 * SIDE},
    ),
    "hy_v4_vl": Architecture(config={"max_image_size": 2 * SIDE}),
    "idefics": Architecture(
        config={"freeze_text_layers": False, "freeze_vision_layers": False, "use_resampler": True},
        arguments=_interleaved,
        mark="",
    ),
    "idefics2": replace(_SHUFFLED, images={"size": {"shortest_edge": 8, "longest_edge": SIDE}}),
    "idefics3": _IDEFICS3,
    "inkling2": _INKLING2,
    "inkling2_loop": _INKLING2,
    "inkling_mm_model": Architecture(
        images={"size": {"height": 8, "width": 8}}, config={"patch_size": 8}
    ),
    "instructblip": _QUERIES,
    "instructblipvideo": replace(
        _QUERIES, images_class="InstructBlipVideoVideoProcessor", arguments=_as_clips
    ),
    "internvl": _TILED,
    "janus": Architecture(config={"num_embeddings": CODES}),
    "kosmos-2": replace(
        _CAPTIONER, processor_class="Kosmos2Processor", call={"num_image_tokens": MERGED}
    ),
    "kosmos-2.5": replace(
        _QUERIES, processor_class="Kosmos2_5Processor", call={"max_patches": PATCHES}
    ),
    "kimi_k25": Architecture(images={"max_patches": 64, "size": {"max_height": 8, "max_width": 8}}),
    "lighton_ocr": _PIXTRAL,
    "llama4": Architecture(
        tokens={"image_token_index": "<|patch|>"},
        finish=_in_float32,
        config={"intermediate_size": MERGE**2 * WIDTH},
    ),
    "llava_onevision1_5": Architecture(images={"temporal_patch_size": 1}),
    "minicpm_ocr": _MINICPM,
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "minimax_m3_vl": Architecture(config={"merged_hidden_size": MERGE**2 * WIDTH}),
    "mistral3": _PIXTRAL,
    "mistral4": Architecture(unfit="it takes no images"),
    "mistral_large4": _PIXTRAL,
    "mllama": Architecture(
        config={
            "intermediate_layers_indices": [0],
            "vision_output_dim": 2 * WIDTH,
            "cross_attention_layers": [1, 3],
            "num_global_layers": 1,
            "supported_aspect_ratios": list,
        },
        counts=range(1, 3),
    ),
    "molmo2": _MOLMO,
    "molmo3": replace(_MOLMO, tokens={}),
    "muse_glimmer": _MUSE,
    "muse_spark": _MUSE,
    "nemotron_h_omni": Architecture(
        config={"video_temporal_patch_size": 2, "max_img_size": 2 * SIDE},
        images={"min_num_patches": 4, "max_num_patches": 48},
    ),
    "ovis2": Architecture(
        tokens={
            "image_token_id": "<IMG_ATOM>",
            "visual_indicator_token_ids": [
                "<IMG_START>",
                "<IMG_GRID>",
                "<IMG_COL>",
                "<IMG_ROW>",
                "<IMG_END>",
            ],
        },
        images={"crop_to_patches": True},
    ),
    "paligemma": Architecture(
        images={"image_seq_length": PATCHES},
        counts=range(1, 3),
        config={"num_key_value_heads": 1},
        arguments=_with_suffix,
    ),
    "perception_lm": Architecture(
        config=_timm(
            "vit_pe_core_large_patch14_336",
            embed_dim=WIDTH,
            depth=2,
            num_heads=2,
            img_size=SIDE,
            patch_size=PATCH,
            global_pool="",
            ref_feat_shape=(4, 4),
        ),
        processor={"pooling_ratio": 1},
        images={"max_num_tiles": 1},
    ),
    "pi0": _ROBOT,
    "pi05": _ROBOT,
    "pix2struct": replace(_CAPTIONER, call={"max_patches": PATCHES}),
    "pp_formulanet": replace(
        _CAPTIONER,
        config=dict.fromkeys(
            ["post_conv_in_channels", "post_conv_mid_channels", "post_conv_out_channels"], WIDTH
        )
        | {"window_size": 2},
        processor_class="BlipProcessor",
        images_class="BlipImageProcessor",
    ),
    "qianfan_ocr": replace(_TILED, mark="<image>"),
    "qwen2_5_omni_thinker": _OMNI,
    "qwen3_omni_moe_thinker": replace(_OMNI, processor_class="Qwen3OmniMoeProcessor"),
    "qwen3_vl_moe": _QWEN,
    "smolvlm": _IDEFICS3,
    "step3p7": Architecture(
        config={"sliding_window": 8, "image_size": 2 * SIDE},
        images={
            "size": {"height": 2 * SIDE, "width": 2 * SIDE},
            "patch_size": SIDE,
            "max_image_size": 4 * SIDE,
            "vision_patch_size": PATCH,
        },
    ),
    "t5gemma2": replace(_GEMMA3, finish=_with_answers),
    "udop": replace(
        _CAPTIONER,
        processor_class="BlipProcessor",
        images_class="BlipImageProcessor",
        finish=_with_boxes,
    ),
    "unlimited_ocr": Architecture(
        config={"sam_config.image_size": 2 * SIDE},
        images={"size": {"height": 2 * SIDE, "width": 2 * SIDE}},
    ),
    "vipllava": Architecture(
        config={"vision_feature_layers": [-2, -1], "vision_feature_layer": [-2, -1]}
    ),
    "vision-encoder-decoder": replace(
        _CAPTIONER,
        parts={
            "encoder": {"model_type": "vit"},
            "decoder": {"model_type": "gpt2"},
            "pad_token_id": 0,
            "decoder_start_token_id": 1,
        },
        config={"add_cross_attention": True, "decoder_start_token_id": 1},
        processor_class="BlipProcessor",
        images_class="ViTImageProcessor",
        finish=_captioned,
    ),
}
