"""The architectures that need more than the common settings."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from timm.models._efficientnet_builder import decode_arch_def

from benchmarks.sweep.configs import LAYERS, VOCABULARY, WIDTH
from benchmarks.sweep.vision_language import inputs
from benchmarks.sweep.vision_language.settings import (
    HEAD,
    MERGE,
    MERGED,
    PATCH,
    PATCHES,
    SIDE,
    Architecture,
    Settings,
)
from fxpipe.cli.models.image_text.tokenizer import IMAGE_TOKEN_ID

CODES = 16  # in the codebook of a model that turns images into tokens
FIRST_CODE = VOCABULARY - 2 * CODES


def _timm(architecture: str, **arguments: Any) -> Settings:
    return {"vision_config.architecture": architecture, "vision_config.model_args": arguments}


_MOBILE_BLOCKS = decode_arch_def(
    [
        ["er_r1_k3_s2_e2_c16"],
        ["uir_r1_a3_k3_s2_e2_c16", "mqa_r1_k3_h2_s1_d8_c16", "uir_r1_a0_k0_s1_e2_c16"],
    ]
)
_CAPTIONER = Architecture(counts=(1,), arguments=inputs.flat, mark="")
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
    images={"size": 2 * SIDE},
    config={"image_size": 2 * SIDE},
    processor={"spatial_merge_size": MERGE},
)
_IDEFICS3 = replace(_SHUFFLED, images={"size": 2 * SIDE}, processor_class="Idefics3Processor")
_GEMMA3 = replace(_SHUFFLED, tokens={"image_token_index": "<image>"})
_GEMMA4 = Architecture(
    parts={"vision_config": {}},
    config={"pooling_kernel_size": MERGE, "position_embedding_size": 32, "output_proj_dims": WIDTH},
    images={"pooling_kernel_size": MERGE, "max_soft_tokens": 70},
)
_INKLING2 = Architecture(images={"size": PATCH * MERGE})
_MOLMO = Architecture(
    config={"vision_feature_layer": [1, 0]},
    tokens={"image_patch_id": "<im_patch>"},
    images={"overlap_margins": [1, 1]},
)
_MUSE = Architecture(
    config={"audio_config.out_hidden_size": WIDTH, "out_hidden_size": MERGE**2 * WIDTH}
)
_ROBOT = Architecture(
    config={
        "chunk_size": inputs.ACTIONS[0],
        "num_key_value_heads": 1,
        "vlm_config.image_token_index": IMAGE_TOKEN_ID,
    },
    mark="",
    processor={"state_mean": [0.5, 0.5], "state_std": [1.0, 1.0]},
    arguments=inputs.with_state,
    finish=inputs.with_actions,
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
        }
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
        finish=inputs.with_canvas,
        loss_fn=inputs.denoising_loss,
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
        },
        images={"temporal_patch_size": 1},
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
        images={"size": 128, "crop_size": 128},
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
        images={"size": 64, "crop_size": 64, "image_seq_length": 5},
        finish=inputs.with_answers,
    ),
    "fuyu": replace(
        _CAPTIONER,
        tokens={"image_token_id": "|SPEAKER|", "newline_token_id": "|NEWLINE|"},
        images={"size": 2 * SIDE},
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
        images={"size": 2 * SIDE},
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
        arguments=inputs.interleaved,
        mark="",
    ),
    "idefics2": replace(_SHUFFLED, images={"size": {"shortest_edge": 8, "longest_edge": SIDE}}),
    "idefics3": _IDEFICS3,
    "inkling2": _INKLING2,
    "inkling2_loop": _INKLING2,
    "inkling_mm_model": Architecture(images={"size": 8}, config={"patch_size": 8}),
    "instructblip": _QUERIES,
    "instructblipvideo": replace(
        _QUERIES, images_class="InstructBlipVideoVideoProcessor", arguments=inputs.as_clips
    ),
    "internvl": _TILED,
    "janus": Architecture(config={"num_embeddings": CODES}),
    "kosmos-2": replace(
        _CAPTIONER, processor_class="Kosmos2Processor", call={"num_image_tokens": MERGED}
    ),
    "kosmos-2.5": replace(
        _QUERIES, processor_class="Kosmos2_5Processor", call={"max_patches": PATCHES}
    ),
    "kimi_k25": Architecture(images={"max_patches": 64}),
    "lighton_ocr": _PIXTRAL,
    "llama4": Architecture(
        tokens={"image_token_index": "<|patch|>"},
        finish=inputs.in_float32,
        config={"intermediate_size": MERGE**2 * WIDTH},
    ),
    "llava_onevision1_5": Architecture(images={"temporal_patch_size": 1}),
    "mistral3": _PIXTRAL,
    "mistral4": Architecture(unfit="it takes no images"),
    "mistral_large4": _PIXTRAL,
    "mllama": Architecture(
        counts=(1, 2),
        config={
            "intermediate_layers_indices": [0],
            "vision_output_dim": 2 * WIDTH,
            "cross_attention_layers": [1, 3],
            "num_global_layers": 1,
            "supported_aspect_ratios": list,
        },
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
        config={"num_key_value_heads": 1},
        arguments=inputs.with_suffix,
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
    "smolvlm": _IDEFICS3,  # its own processor needs another package
    "step3p7": Architecture(
        config={"sliding_window": 8, "image_size": 2 * SIDE},
        images={
            "size": 2 * SIDE,
            "patch_size": SIDE,
            "max_image_size": 4 * SIDE,
            "vision_patch_size": PATCH,
        },
    ),
    "t5gemma2": replace(_GEMMA3, finish=inputs.with_answers),
    "udop": replace(
        _CAPTIONER,
        processor_class="BlipProcessor",
        images_class="BlipImageProcessor",
        finish=inputs.with_boxes,
    ),
    "unlimited_ocr": Architecture(
        config={"sam_config.image_size": 2 * SIDE}, images={"size": 2 * SIDE}
    ),
    "vipllava": Architecture(config={"vision_feature_layer": [-2, -1]}),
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
        finish=inputs.captioned,
    ),
}
