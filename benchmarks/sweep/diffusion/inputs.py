"""Makes a diffusers model's inputs from the names of its `forward`'s arguments."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models import embeddings
from torch import Tensor, nn

from benchmarks.sweep.diffusion.configs import CHANNELS, HEAD_SIZE, WIDTH, entries_for


@dataclass(frozen=True)
class Sample:
    """The sizes of one batch, and tensors of those sizes."""

    model: nn.Module
    rows: int
    frames: int
    height: int
    width: int
    words: int

    @property
    def pixels(self) -> int:
        return self.height * self.width

    def noise(self, axes: str) -> Tensor:
        """Rows, then a letter for each axis: channels, frames, height, width, pixels or text.

        `E` is the width of an embedding.
        """
        sizes = {"C": CHANNELS, "F": self.frames, "H": self.height, "W": self.width}
        sizes |= {"P": self.pixels, "T": self.words, "E": WIDTH}
        return torch.randn(self.rows, *(sizes.get(axis) or int(axis) for axis in axes))

    def times(self, *more_axes: int) -> Tensor:
        return torch.rand(self.rows, *more_axes)

    def lengths(self) -> Tensor:
        return self.words - torch.arange(self.rows)

    def mask(self) -> Tensor:
        return torch.arange(self.words) < self.lengths()[:, None]

    def each_row(self, *numbers: float) -> Tensor:
        return torch.tensor([numbers] * self.rows)

    def image_ids(self, axes: int = 3) -> Tensor:
        """Each pixel's position along the rotary axes."""
        sizes = (1, self.height, self.width, 1)[:axes]
        return torch.cartesian_prod(*map(torch.arange, sizes)).float()

    def joint_ids(self) -> Tensor:
        return torch.cat([torch.zeros(self.words, 3), self.image_ids()])

    def roles(self, text: int, image: int) -> Tensor:
        """A label for each token of the text, and then for each pixel."""
        return torch.tensor([text] * self.words + [image] * self.pixels)

    def rotary_axes(self) -> int:
        return len(self.model.config.axes_dims_rope)


Maker = Callable[[Sample], Any]


def noise(axes: str) -> Maker:
    return lambda sample: sample.noise(axes)


def constant(item: Any) -> Maker:
    return lambda sample: item


def _named(names: str, maker: Maker) -> dict[str, Maker]:
    return dict.fromkeys(names.split(), maker)


_BY_NAME: dict[str, Maker] = {
    **_named("timestep timesteps t timestep_r r_timestep decoder_noise_time", Sample.times),
    **_named(
        "encoder_hidden_states encoder_hidden_states_t5 audio_encoder_hidden_states text_bth",
        noise("TE"),
    ),
    **_named("encoder_attention_mask encoder_hidden_states_mask encoder_mask", Sample.mask),
    **_named("pooled_projections pooled_embeds proj_embedding", noise("E")),
    **_named("original_size target_size crop_coords", lambda s: s.each_row(s.height, s.width)),
    "guidance": lambda s: s.times() if s.model.config.get("guidance_embeds") else None,
    "img_ids": lambda s: s.image_ids(s.rotary_axes()),
    "txt_ids": lambda s: torch.zeros(s.words, s.rotary_axes()),
    "img_shapes": lambda s: [[(1, s.height, s.width)]] * s.rows,
    "num_frames": constant(1),
    "height": lambda s: s.height,
    "width": lambda s: s.width,
    "return_dict": constant(False),
}


def _cosmos3_sequence(s: Sample) -> dict[str, Any]:
    """One sequence, of the text and then a single video's patches."""
    shape = s.frames, s.height // 2, s.width // 2
    length = s.words + math.prod(shape)
    patches = torch.arange(s.words, length)
    return {
        "input_ids": torch.randint(64, (s.words,)),
        "text_indexes": torch.arange(s.words),
        "position_ids": torch.arange(length).expand(3, -1),
        "und_len": s.words,
        "sequence_length": length,
        "vision_tokens": [s.noise("CFHW")[:1]],
        "vision_token_shapes": [shape],
        "vision_sequence_indexes": patches,
        "vision_mse_loss_indexes": patches,
        "vision_timesteps": torch.rand(len(patches)),
        "vision_noisy_frame_indexes": [torch.arange(s.frames)],
    }


def _patch_grid(s: Sample) -> tuple[int, int, int]:
    return s.frames, s.height // 2, s.width // 2


def _video_rotary(s: Sample) -> tuple[Tensor, Tensor]:
    frames, *grid = _patch_grid(s)
    return embeddings.get_3d_rotary_pos_embed(HEAD_SIZE, ((0, 0), grid), grid, frames)


def _omnigen_length(s: Sample) -> int:
    return s.words + 1 + s.pixels // 4


# A name stands for the classes whose names begin with it.
_BY_CLASS: dict[str, dict[str, Maker]] = {
    "AceStep": {"context_latents": noise("PC")},
    "AnyFlow": {
        **_named("timestep r_timestep", lambda s: s.times(s.frames)),
        "hidden_states": noise("FCHW"),
        "chunk_partition": lambda s: [1, s.frames - 1],
    },
    "Bria": {"pooled_projections": constant(None)},
    "BriaFibo2": {"encoder_hidden_states": noise("2TE")},
    "BriaFiboT": {"text_encoder_layers": lambda s: [s.noise("TE") for _ in range(5)]},
    "CogVideoX": {"image_rotary_emb": _video_rotary},
    "ConsisID": {"image_rotary_emb": _video_rotary},
    "CosmosT": {"padding_mask": lambda s: torch.zeros(1, 1, s.height, s.width)},
    "DiT": {
        "hidden_states": lambda s: s.noise("CWW"),
        "class_labels": lambda s: torch.randint(1000, (s.rows,)),
    },
    "Dual": {
        "hidden_states": noise("EHW"),
        "encoder_hidden_states": lambda s: torch.randn(s.rows, 77 + 257, WIDTH),
    },
    "EasyAnimate": {"encoder_hidden_states_t5": constant(None)},
    "Ernie": {"text_lens": Sample.lengths},
    "GlmImage": {
        "prior_token_id": lambda s: torch.randint(64, (s.rows, s.pixels // 4)),
        "prior_token_drop": lambda s: torch.arange(s.rows) == 1,
    },
    "Helios": {"indices_hidden_states": lambda s: s.each_row(*range(s.frames))},
    "HiDream": {
        "encoder_hidden_states_llama3": lambda s: s.noise("TE")[None],
        "img_ids": constant(None),
    },
    "HunyuanDiT": {
        **_named("encoder_hidden_states encoder_hidden_states_t5", noise("6E")),
        **_named(
            "text_embedding_mask text_embedding_mask_t5",
            lambda s: torch.arange(6) < 6 - torch.arange(s.rows)[:, None],
        ),
        "image_meta_size": lambda s: s.each_row(s.height, s.width, s.height, s.width, 0, 0),
        "style": lambda s: torch.zeros(s.rows, dtype=torch.long),
    },
    "HunyuanImage": {"timestep_r": constant(None)},
    "HunyuanVideo15": {
        **_named("encoder_hidden_states_2 image_embeds", noise("TE")),
        "encoder_attention_mask_2": Sample.mask,
        "timestep_r": constant(None),
    },
    "HunyuanVideoFramepack": {
        "image_embeds": noise("TE"),
        "indices_latents": lambda s: 7 + torch.arange(s.frames),
        "latents_clean": noise("C1HW"),
        "indices_latents_clean": lambda s: torch.arange(6, 7),
        "latents_history_2x": noise("C2HW"),
        "indices_latents_history_2x": lambda s: torch.arange(4, 6),
        "latents_history_4x": noise("C4HW"),
        "indices_latents_history_4x": lambda s: torch.arange(4),
    },
    "Ideogram4": {
        "hidden_states": lambda s: torch.cat([s.noise("TC"), s.noise("PC")], 1),
        "encoder_hidden_states": lambda s: torch.cat([s.noise("TE"), s.noise("PE")], 1),
        "position_ids": lambda s: s.joint_ids().long().repeat(s.rows, 1, 1),
        "segment_ids": lambda s: s.roles(1, 1).repeat(s.rows, 1),
        "indicator": lambda s: s.roles(3, 2).repeat(s.rows, 1),
    },
    "JoyImageEditPlus": {
        "hidden_states": noise("PC122"),
        "shape_list": lambda s: [[(1, s.height, s.width)]] * s.rows,
    },
    "Kandinsky": {
        "hidden_states": noise("FHWC"),
        "visual_rope_pos": lambda s: [torch.arange(size) for size in _patch_grid(s)],
        "text_rope_pos": lambda s: torch.arange(s.words),
    },
    "Kandinsky6SR": {"hidden_states": lambda s: s.noise("F889")},
    "Krea2": {"encoder_hidden_states": noise("T2E"), "position_ids": Sample.joint_ids},
    "LTX2": {"audio_hidden_states": noise("TC"), "audio_num_frames": lambda s: s.words},
    "Latte": {"hidden_states": noise("C2HW"), "encoder_attention_mask": constant(None)},
    "LongCatAudio": {"attention_mask": lambda s: torch.ones(s.rows, s.pixels, dtype=torch.bool)},
    "LongCatImage": {
        "img_ids": Sample.image_ids,
        "txt_ids": lambda s: torch.zeros(s.words, 3),
    },
    "LuminaNext": {
        "image_rotary_emb": lambda s: embeddings.get_2d_rotary_pos_embed_lumina(HEAD_SIZE, 16, 16),
        "cross_attention_kwargs": constant({}),
    },
    "MiniMaxH3": {
        "hidden_states": lambda s: torch.randn(s.rows, s.pixels, 4 * CHANNELS),
        "audio_hidden_states": noise("0C"),
        "timestep": lambda s: torch.rand(2),
        "timestep_indices": lambda s: s.roles(0, 1),
        "token_tags": lambda s: s.roles(1, 0),
        "position_ids": Sample.joint_ids,
        **_named("image_indices video_indices", lambda s: s.words + torch.arange(s.pixels)),
        "audio_indices": lambda s: torch.arange(0),
        "text_indices": lambda s: torch.arange(s.words),
        "pdd_step_index": constant(0),
    },
    "MiniMaxMusic3R": {"inputs_embeds": noise("TE")},
    "MiniMaxMusic3T": {"encoder_hidden_states": noise("PE")},
    "NucleusMoE": {"img_shapes": lambda s: [(1, s.height, s.width)] * s.rows},
    "OmniGen": {
        "input_ids": lambda s: torch.randint(1, 64, (s.rows, s.words)),
        "input_img_latents": constant([]),
        "input_image_sizes": constant({}),
        "attention_mask": lambda s: torch.ones(s.rows, *[_omnigen_length(s)] * 2).tril(),
        "position_ids": lambda s: s.each_row(*range(_omnigen_length(s))),
    },
    "PixArt": {
        "added_cond_kwargs": lambda s: {
            "resolution": s.each_row(float(s.height), s.width),
            "aspect_ratio": s.each_row(s.height / s.width),
        }
    },
    "Prior": {"hidden_states": noise("E"), "encoder_hidden_states": noise("6E")},
    "QwenImage21": {
        "img_mask": lambda s: s.each_row(*[False] * s.words, *[True] * (s.pixels // 4))
    },
    "RFD4": {
        "bb_ca": noise("T3"),
        "local_latents": noise("TC"),
        **_named("bb_ca_time local_latents_time", Sample.times),
        "padding_mask": Sample.mask,
        "conditioning": lambda s: {
            "is_in_context_conditioning": ~s.mask(),
            "supports_local_latent": s.mask(),
        },
    },
    "SanaWML": {
        "timestep": lambda s: s.times(s.pixels),
        "video_rotary_emb": lambda s: s.model.build_rotary_emb_for_absolute_positions(
            s.rows, [0], s.height, s.width, torch.device("cpu"), fps=24.0
        ),
    },
    "SanaWMT": {"timestep": lambda s: s.times(1, s.frames), "encoder_hidden_states": noise("1TE")},
    "StableAudio3": {"global_hidden_states": noise("E")},
    "StableAudioDiT": {
        "global_hidden_states": noise("1E"),
        "rotary_embedding": lambda s: embeddings.get_1d_rotary_pos_embed(
            HEAD_SIZE // 2, s.pixels + 1, use_real=True, repeat_interleave_real=False
        ),
    },
    "T5Film": {
        "encodings_and_masks": lambda s: [(s.noise("TE"), s.mask())],
        "decoder_input_tokens": noise("PC"),
    },
    "TransformerTemporal": {"encoder_hidden_states": constant(None)},
    "WanAnimateT": {
        "hidden_states": lambda s: torch.randn(s.rows, 12, s.frames + 1, s.height, s.width),
        "pose_hidden_states": noise("CFHW"),
        "face_pixel_values": lambda s: torch.randn(s.rows, 3, 4 * s.frames - 3, 8, 8),
    },
    "WanVACE": {"control_hidden_states": noise("CFHW")},
    "ZImage": {
        "x": lambda s: list(s.noise("C1HW")),
        "cap_feats": lambda s: [torch.randn(length, WIDTH) for length in s.lengths()],
    },
}


def make_inputs(sample: Sample, layout: str) -> dict[str, Any]:
    """`layout` gives the axes of the latents, unless the model's class has an entry for them."""
    model = sample.model
    if type(model).__name__.startswith("Cosmos3"):
        return _cosmos3_sequence(sample) | {"return_dict": False}
    makers = _BY_NAME | {"hidden_states": noise(layout)} | entries_for(type(model), _BY_CLASS)
    names = inspect.signature(model.forward).parameters
    return {name: makers[name](sample) for name in names if name in makers}
