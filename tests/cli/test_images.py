"""`--images`: a vision-language model gets its batch from its config alone."""

import pytest

from fxpipe import Plan

transformers = pytest.importorskip("transformers")
pytest.importorskip("torchvision")

SIZES = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
TEXT = dict(SIZES, vocab_size=200, num_key_value_heads=1, head_dim=16, pad_token_id=0)
VISION = dict(SIZES, image_size=16, patch_size=4)


def llava():
    vision = transformers.CLIPVisionConfig(**VISION)
    return transformers.LlavaConfig(vision_config=vision, text_config=TEXT, image_token_index=150)


def gemma3():
    return transformers.Gemma3Config(
        vision_config=VISION, text_config=TEXT, mm_tokens_per_image=4, image_token_index=150
    )


def qwen():
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 3, 3])
    vision = dict(depth=1, embed_dim=16, hidden_size=32, num_heads=2, patch_size=16)
    return transformers.Qwen2VLConfig(
        text_config=dict(TEXT, rope_parameters=rope), vision_config=vision, image_token_id=150
    )


def tower_seconds(path):
    return sum(part.seconds for part in Plan.load(path).forecast.parts if "vision" in part.module)


def test_the_tower_is_costed_for_its_images(fxpipe):
    llava().save_pretrained("llava")
    line = "plan llava --devices 2xH100 --batch 2 --seq 160 --microbatches 1"
    fxpipe(f"{line} --images 1 -o one.json")
    text = fxpipe(f"{line} --images 8 -o eight.json").text
    assert "input_ids [2, 160]" in text and "pixel_values [16, 3, 16, 16]" in text
    assert "8 images of 16x16 pixels, in 128 positions" in text
    assert tower_seconds("eight.json") > tower_seconds("one.json") > 0


@pytest.mark.parametrize(
    ("config", "expected"),
    [(gemma3, "pixel_values [4, 3, 16, 16]"), (qwen, "pixel_values [96, 1536]")],
)
@pytest.mark.sweep
def test_the_model_accepts_the_batch(fxpipe, config, expected):
    config().save_pretrained("model")
    line = "verify model --random-weights --devices 2 --batch 2 --images 2 --image-size 64x96"
    assert expected in fxpipe(f"{line} --microbatches 2").text


def test_mistakes_are_explained(fxpipe):
    llava().save_pretrained("llava")
    assert "take 34 positions" in fxpipe("plan llava --images 2 --seq 20", status=2).err
    assert "both text and images" in fxpipe("plan nets.py:mlp --images 2", status=2).err
    assert "whole number" in fxpipe("plan llava --image-size 3x", status=2).err
