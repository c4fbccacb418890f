"""Fine-tunes each transformer as the training scripts of diffusers do."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import peft
import torch
from diffusers.models import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from benchmarks.sweep.diffusion.configs import tiny_config
from benchmarks.sweep.diffusion.inputs import Sample, make_inputs
from benchmarks.sweep.workload import ROWS, Batch, Unbuildable, Workload, first_that_trains, prepare

# Rows, frames, height, width and words. They differ, so that a wrong layout of the latents fails.
SIZES = ((ROWS, 2, 6, 8, 7), (ROWS + 2, 3, 8, 10, 9))
LAYOUTS = ("PC", "CHW", "CFHW", "FCHW", "CP")
_NOT_TRAINABLE = {
    "KandinskyS2VTransformer3DModel": "it takes only one row",
    "WanAnimate2Transformer3DModel": "it only fills a cache, or denoises against one",
}


def diffusion_cases() -> dict[str, Callable[[], Workload]]:
    classes = inspect.getmembers(transformers, inspect.isclass)
    return {name: partial(_tiny, kind) for name, kind in classes if issubclass(kind, nn.Module)}


def _tiny(model_class: type) -> Workload:
    if reason := _NOT_TRAINABLE.get(model_class.__name__):
        raise Unbuildable(reason)
    model = cache(partial(_with_lora, model_class))
    return first_that_trains(lambda axes=axes: _workload(model(), axes) for axes in LAYOUTS)


def _with_lora(model_class: type) -> nn.Module:
    """Adapts the linear layers of the blocks, which are those in a list of modules."""
    model = prepare(_initialised(model_class)).requires_grad_(False)
    layers = [name for name, layer in model.named_modules() if type(layer) is nn.Linear]
    in_attention = [name for name in layers if "att" in name.lower()]
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=in_attention or layers)
    peft.inject_adapter_in_model(config, model)
    if getattr(model, "_supports_gradient_checkpointing", False):
        # The library's own function takes no keywords, though some of its models pass them.
        model.enable_gradient_checkpointing(partial(checkpoint, use_reentrant=False))
    return model


def _initialised(model_class: type) -> nn.Module:
    """Some constructors leave weights empty, which deterministic mode fills with NaN."""
    torch.use_deterministic_algorithms(True)
    try:
        model = model_class(**tiny_config(model_class))
    finally:
        torch.use_deterministic_algorithms(False)
    for parameter in model.parameters():
        if parameter.isnan().any():
            nn.init.normal_(parameter, std=0.1)
    return model


def _workload(model: nn.Module, layout: str) -> Workload:
    batches = []
    for sizes in SIZES:
        inputs = make_inputs(Sample(model, *sizes), layout)
        with torch.no_grad():
            velocity = torch.randn_like(_prediction(model(**inputs)))
        batches.append(Batch(inputs, target=(velocity, torch.rand(len(velocity)))))
    return Workload(type(model).__name__, model, batches, _flow_matching_loss)


def _prediction(output: Any) -> Tensor:
    """The first output. A few models return a tensor for each row."""
    first = output if isinstance(output, Tensor) else output[0]
    return first if isinstance(first, Tensor) else torch.stack(tree_leaves(first))


def _flow_matching_loss(output: Any, target: tuple[Tensor, Tensor]) -> Tensor:
    velocity, weights = target
    errors = (_prediction(output) - velocity).square().reshape(velocity.shape[0], -1)
    return (weights[:, None] * errors).mean(1).mean()
