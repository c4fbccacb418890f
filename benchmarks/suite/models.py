"""The seven models, in their published shapes with random weights, and their stages by hand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import Tensor, nn

from benchmarks.suite.workload import Layer, Workload

IGNORED = -100


@dataclass(frozen=True)
class Size:
    rows: int
    length: int  # in tokens, or an image's side in pixels
    dtype: torch.dtype = torch.float32
    tiny: bool = False  # a narrow model with no dropout, for checking answers

    def shrink(self, **options: Any) -> dict[str, Any]:
        return options if self.tiny else {}

    def images(self) -> Tensor:
        return torch.randn(self.rows, 3, self.length, self.length, dtype=self.dtype)

    def tokens(self, vocabulary: int, length: int | None = None) -> tuple[Tensor, Tensor]:
        """Token ids, and the mask of rows that fill from all to half of the length, shuffled."""
        length = length or self.length
        filled = torch.linspace(length, length // 2, self.rows)[torch.randperm(self.rows), None]
        return torch.randint(1, vocabulary, (self.rows, length)), (torch.arange(length) < filled)


def distilgpt2(size: Size) -> Workload:
    """Fine-tuning on padded rows."""
    quiet = dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    tiny = size.shrink(n_embd=24, vocab_size=64, **quiet)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6, use_cache=False, **tiny)).to(size.dtype)
    body = model.transformer

    def stem(ids: Tensor) -> Any:
        return (body.drop(body.wte(ids) + body.wpe(torch.arange(ids.shape[1]))),)

    # Padding is on the right, so the stages spare themselves the mask.
    layers = [Layer(stem, body.wte, body.wpe), *map(_plain, body.h)]
    layers.append(_plain(body.ln_f, model.lm_head))
    ids, mask = size.tokens(model.config.vocab_size)
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    labels = ids.masked_fill(~mask, IGNORED)
    return _scored(model, inputs, labels, layers, (ids,), _next(labels), _tokens(size, "padded"))


def smollm2(size: Size) -> Workload:
    """Pre-training on full rows."""
    options = dict(hidden_size=576, intermediate_size=1536, num_hidden_layers=30, vocab_size=49_152)
    options |= size.shrink(hidden_size=36, intermediate_size=32, num_hidden_layers=4, vocab_size=64)
    heads = dict(num_attention_heads=9, num_key_value_heads=3)
    config = hf.LlamaConfig(**options, **heads, tie_word_embeddings=True, use_cache=False)
    model = hf.LlamaForCausalLM(config).to(size.dtype)
    body = model.model
    rotary = body.rotary_emb(torch.empty(0, dtype=size.dtype), torch.arange(size.length)[None])

    def block(module: nn.Module, x: Tensor) -> Any:
        return (module(x, position_embeddings=rotary),)

    layers = [_plain(body.embed_tokens), *_each(block, body.layers)]
    layers.append(_plain(body.norm, model.lm_head))
    ids, _ = size.tokens(config.vocab_size)
    shape = _tokens(size, "full")
    return _scored(model, {"input_ids": ids}, ids.clone(), layers, (ids,), _next(ids), shape)


def bert(size: Size) -> Workload:
    quiet = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    tiny = size.shrink(hidden_size=24, intermediate_size=32, num_hidden_layers=4, vocab_size=64)
    model = hf.BertForMaskedLM(hf.BertConfig(**tiny, **size.shrink(**quiet))).to(size.dtype)
    body = model.bert

    def block(module: nn.Module, x: Tensor, mask: Tensor) -> Any:
        return module(x, _keys(mask)), mask

    layers = [
        Layer(lambda ids, mask: (body.embeddings(ids), mask), body.embeddings),
        *_each(block, body.encoder.layer),
        Layer(lambda x, mask: (model.cls(x),), model.cls),
    ]
    ids, mask = size.tokens(model.config.vocab_size)
    draws = torch.rand(ids.shape).masked_fill(~mask, 1)
    labels = ids.masked_fill(draws > draws[mask].quantile(0.15), IGNORED)
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    shape = _tokens(size, "padded, 15% scored")
    return _scored(model, inputs, labels, layers, tuple(inputs.values()), labels, shape)


def t5(size: Size) -> Workload:
    """Summarising: the target is a quarter as long as the source."""
    tiny = size.shrink(d_model=16, d_ff=32, d_kv=4, num_layers=2, vocab_size=64, dropout_rate=0.0)
    config = hf.T5Config(decoder_start_token_id=0, use_cache=False, **tiny)
    model = hf.T5ForConditionalGeneration(config).to(size.dtype)
    encoder, decoder = model.encoder, model.decoder
    ids, mask = size.tokens(config.vocab_size)
    answers, answered = size.tokens(config.vocab_size, max(size.length // 4, 2))
    labels = answers.masked_fill(~answered, IGNORED)
    causal = torch.ones(1, 1, labels.shape[1], labels.shape[1], dtype=torch.bool).tril()

    def stem(ids: Tensor, mask: Tensor, shifted: Tensor) -> Any:
        return encoder.dropout(encoder.embed_tokens(ids)), mask, shifted

    def encode(
        module: nn.Module, x: Tensor, mask: Tensor, shifted: Tensor, bias: Any = None
    ) -> Any:
        x, bias, _ = module(x, _keys(mask), bias)
        return x, mask, shifted, bias

    def decode(module: nn.Module, x: Tensor, mask: Tensor, memory: Tensor, bias: Tensor) -> Any:
        x, bias, _ = module(x, causal, bias, memory, _keys(mask))
        return x, mask, memory, bias

    def bridge(x: Tensor, mask: Tensor, shifted: Tensor, _: Tensor) -> Any:
        memory = encoder.dropout(encoder.final_layer_norm(x))
        # The peer infers shapes from uninitialised ids.
        y = decoder.embed_tokens(shifted.clamp(0, config.vocab_size - 1))
        bias = decoder.block[0].layer[0].SelfAttention.compute_bias(y.shape[1], y.shape[1])
        # Its zero-bubble schedules fail on a shared value that no input of the stage leads to.
        link = 0 * x[0, 0, 0]
        return decode(decoder.block[0], decoder.dropout(y + link), mask, memory, bias + link)

    def head(x: Tensor, *_: Tensor) -> Any:
        return (model.lm_head(decoder.dropout(decoder.final_layer_norm(x)) * config.d_model**-0.5),)

    layers = [
        Layer(stem, encoder.embed_tokens),
        *_each(encode, encoder.block),
        Layer(bridge, encoder.final_layer_norm, decoder.embed_tokens, decoder.block[0]),
        *_each(decode, decoder.block[1:]),
        Layer(head, decoder.final_layer_norm, model.lm_head),
    ]
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels)
    shape = _tokens(size, f"to {labels.shape[1]}, padded")
    return _scored(model, inputs, labels, layers, tuple(inputs.values()), labels, shape)


def vit(size: Size) -> Workload:
    tiny = size.shrink(hidden_size=24, intermediate_size=32, num_hidden_layers=4)
    config = hf.ViTConfig(image_size=size.length, num_labels=1000, **tiny)
    model = hf.ViTForImageClassification(config).to(size.dtype)
    body = model.vit

    def head(x: Tensor) -> Any:
        return (model.classifier(body.layernorm(x[:, 0])),)

    layers = [_plain(body.embeddings), *map(_plain, body.layers)]
    layers.append(Layer(head, body.layernorm, model.classifier))
    images, labels = size.images(), torch.randint(1000, (size.rows,))
    return _scored(
        model, {"pixel_values": images}, labels, layers, (images,), labels, _pixels(size)
    )


def resnet50(size: Size) -> Workload:
    resnet = torchvision.models.resnet
    tiny = partial(resnet.ResNet, resnet.Bottleneck, [1] * 4, width_per_group=2)
    model = (tiny() if size.tiny else resnet.resnet50()).to(size.dtype)
    layers = [
        _plain(model.conv1, model.bn1, model.relu, model.maxpool),
        *map(_plain, (*model.layer1, *model.layer2, *model.layer3, *model.layer4)),
        _plain(model.avgpool, nn.Flatten(), model.fc),
    ]
    inputs, labels = {"x": size.images()}, torch.randint(1000, (size.rows,))
    batch, state, share = inputs | {"target": labels}, (inputs["x"],), _cross_entropy(labels)
    shape = _pixels(size)
    return Workload(model, inputs, batch, _classify, layers, state, labels, share, shape, True)


def unet(size: Size) -> Workload:
    """The U-Net of DDPM for CIFAR-10, predicting noise."""
    options = dict(block_out_channels=(128, 256, 256, 256), layers_per_block=2, dropout=0.1)
    options |= size.shrink(block_out_channels=(8,) * 4, layers_per_block=1, dropout=0.0)
    model = diffusers.UNet2DModel(
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        norm_num_groups=2 if size.tiny else 32,
        **options,
    ).type(size.dtype)

    def stem(images: Tensor, steps: Tensor) -> Any:
        return model.time_embedding(model.time_proj(steps).to(size.dtype)), model.conv_in(images)

    # Going down, the latest skip is also the running value.
    def down(parts: Any, time: Tensor, *skips: Tensor) -> Any:
        resnet, attention, resize = parts
        x = attention(resnet(skips[-1], time))
        return time, *skips, x, *(module(x) for module in resize)

    def middle(time: Tensor, *skips: Tensor) -> Any:
        return time, *skips, model.mid_block(skips[-1], time)

    def up(parts: Any, time: Tensor, *skips: Tensor) -> Any:
        (resnet, attention, resize), (*rest, skip, x) = parts, skips
        return time, *rest, resize(attention(resnet(torch.cat([x, skip], 1), time)))

    end = nn.Sequential(model.conv_norm_out, model.conv_act, model.conv_out)
    layers = [
        Layer(stem, model.time_embedding, model.conv_in),
        *_each(down, _resnets(model.down_blocks, "downsamplers")),
        Layer(middle, model.mid_block),
        *_each(up, _resnets(model.up_blocks, "upsamplers")),
        Layer(lambda time, x: (end(x),), end),
    ]
    inputs = {"sample": size.images(), "timestep": torch.randint(1000, (size.rows,))}
    noise = size.images()

    def share(predicted: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(predicted, target, reduction="sum") / noise.numel()

    batch, state = inputs | {"target": noise}, tuple(inputs.values())
    return Workload(model, inputs, batch, _denoise, layers, state, noise, share, _pixels(size))


# Each model's rows and length: as timed, where bfloat16 is slow, and as checked.
MODELS: dict[str, tuple[Callable[[Size], Workload], list[tuple[int, int]]]] = {
    "distilgpt2": (distilgpt2, [(8, 64), (4, 4), (4, 8)]),
    "SmolLM2-135M": (smollm2, [(8, 64), (4, 4), (4, 8)]),
    "BERT-base": (bert, [(8, 64), (4, 4), (4, 8)]),
    "T5-small": (t5, [(8, 128), (4, 8), (4, 12)]),
    "ViT-base": (vit, [(8, 112), (4, 32), (4, 32)]),
    "ResNet-50": (resnet50, [(16, 128), (4, 48), (8, 64)]),
    "U-Net": (unet, [(8, 32), (4, 8), (4, 16)]),
}


def load(name: str, dtype: torch.dtype, tiny: bool = False, enlarge: int = 1) -> Workload:
    build, (usual, short, checked) = MODELS[name]
    slow = dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    torch.manual_seed(0)
    rows, length = checked if tiny else short if slow else usual
    return build(Size(enlarge * rows, length, dtype, tiny))


def _plain(*modules: nn.Module) -> Layer:
    chain = nn.Sequential(*modules)
    return Layer(lambda x: (chain(x),), chain)


def _each(function: Callable[..., Any], modules: Any) -> list[Layer]:
    return [Layer(partial(function, module), module) for module in modules]


def _resnets(blocks: Any, resizers: str) -> Iterator[nn.Module]:
    """Each residual block of a U-Net, with the attention and the resizing that follow it."""
    for block in blocks:
        for index, resnet in enumerate(block.resnets):
            attention = block.attentions[index] if hasattr(block, "attentions") else nn.Identity()
            resize = getattr(block, resizers) if resnet is block.resnets[-1] else None
            yield nn.ModuleList([resnet, attention, nn.Sequential(*resize or ())])


def _keys(mask: Tensor) -> Tensor:
    return mask[:, None, None, :].bool()


def _next(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def _scored(
    model: nn.Module,
    inputs: dict[str, Tensor],
    labels: Tensor,
    layers: list[Layer],
    state: tuple[Tensor, ...],
    target: Tensor,
    shape: str,
) -> Workload:
    """For a model that computes its own cross-entropy from `labels`."""
    batch, share = inputs | {"labels": labels}, _cross_entropy(target)
    return Workload(model, inputs, batch, None, layers, state, target, share, shape)


def _cross_entropy(labels: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    scored = int((labels != IGNORED).sum())

    def share(logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, -2), target.flatten(), reduction="sum") / scored

    return share


def _classify(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target)


def _denoise(output: Any, target: Tensor) -> Tensor:
    return F.mse_loss(output.sample, target)


def _tokens(size: Size, remark: str) -> str:
    return f"{size.rows} x {size.length} tokens, {remark}"


def _pixels(size: Size) -> str:
    return f"{size.rows} images of {size.length} x {size.length}"
