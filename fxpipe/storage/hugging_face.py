"""Asks transformers and PEFT how they name, tie and initialise a model's weights.

Neither library is imported unless the model comes from it.
"""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

# What PEFT puts between a module's name and its weights.
_WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
# Older files hold these, and `from_pretrained` ignores them.
_LEGACY_BUFFERS = re.compile(
    r"\b(rotary_emb\.inv_freq|position_ids|masked_bias|num_batches_tracked)$"
)


def is_pretrained(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def retie(model: nn.Module) -> None:
    """Restores the ties that `accelerate.init_empty_weights` undoes by copying each parameter."""
    for module in filter(is_pretrained, model.modules()):
        weights = dict(module.named_parameters(remove_duplicate=False))
        for target, source in getattr(module, "all_tied_weights_keys", {}).items():
            if target not in weights or source not in weights:
                continue
            copied, shared = weights[target], weights[source]
            if copied.is_meta and shared.is_meta and copied.shape == shared.shape:
                path, _, key = target.rpartition(".")
                setattr(module.get_submodule(path), key, shared)


def adapter_initialisers(
    model: nn.Module, paths: Container[str]
) -> Iterator[tuple[tuple[str, str], Callable[[], Any]]]:
    """Yields `((path, adapter), initialiser)` for each adapter of the LoRA layers at `paths`."""
    found = (getattr(module, "peft_config", None) for module in model.modules())
    configs: Any = next(filter(None, found), {})
    for path, layer in _lora_layers(model):
        if path not in paths:
            continue
        for adapter in (*layer.lora_A, *layer.lora_embedding_A):
            style = getattr(configs.get(adapter), "init_lora_weights", True)
            if str(style).lower() not in ("true", "false", "gaussian"):
                raise ValueError(
                    f"init_lora_weights={style!r} cannot be repeated for {path}, which was built "
                    "on the meta device. Add the adapters to a model that has its weights."
                )
            yield (path, adapter), partial(layer.reset_lora_parameters, adapter, style)


def _lora_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((p, m) for p, m in model.named_modules() if hasattr(type(m), "reset_lora_parameters"))


def adapter_names(model: nn.Module) -> list[str]:
    """The modules that LoRA added, which no file of the base model holds."""
    return [
        f"{path}.{name}"
        for path, _ in _lora_layers(model)
        for name in ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")
    ]


def adapter_weights(model: Any) -> list[str]:
    """The keys that PEFT's `save_pretrained` reads: adapters, trained weights and embeddings."""
    adapters = set(model.peft_config)
    getters = ("get_input_embeddings", "get_output_embeddings")
    tables = (getattr(model, getter, lambda: None)() for getter in getters)
    embeddings = {id(p) for table in tables if table is not None for p in table.parameters()}
    return [
        name
        for name, tensor in model.state_dict(keep_vars=True).items()
        if adapters & set(name.split(".")) or tensor.requires_grad or id(tensor) in embeddings
    ]


@dataclass(eq=False)
class WeightConversion:
    """Makes model tensors from stored ones, as by stacking experts or splitting q, k and v."""

    model: Any
    converter: Any  # a `WeightConverter` of transformers
    first: str  # the name of its first result
    keys: dict[str, str] = field(default_factory=dict)  # stored keys, with their patterns

    @property
    def results(self) -> list[str]:
        patterns = self.converter.target_patterns
        return [self.first.replace(patterns[0], pattern) for pattern in patterns]

    def __call__(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys.items():
            converter.add_tensor(self.first, key, pattern, read(key))
        made = converter.convert(self.first, model=self.model, config=self.model.config)
        return {name: item[0] if isinstance(item, list) else item for name, item in made.items()}


class PretrainedNaming:
    """Maps the keys in a transformers model's files to the names of the model's tensors.

    The transformers `model` may lie at `prefix` inside a wrapper, such as PEFT's.
    """

    def __init__(self, model: Any, prefix: str) -> None:
        self.model = model
        self.prefix = prefix

    @staticmethod
    def of(model: nn.Module, keys: Collection[str]) -> PretrainedNaming | None:
        """None unless `model` holds one transformers model, and the `keys` are that one's own."""
        outermost: dict[str, nn.Module] = {}
        for path, module in model.named_modules():
            if is_pretrained(module) and not path.startswith(tuple(outermost)):
                outermost[f"{path}." if path else ""] = module
        if len(outermost) != 1:
            return None
        ((prefix, inner),) = outermost.items()
        naming = PretrainedNaming(inner, prefix)
        whole = model.state_dict(keep_vars=True).keys()
        saved_from_wrapper = prefix and sum(key in whole for key in keys) > len(whole) // 2
        return None if saved_from_wrapper else naming

    def inner(self, name: str) -> str:
        """The name that a tensor would have, were the model not wrapped."""
        return _WRAPPED.sub("", f".{name.removeprefix(self.prefix)}")[1:]

    def translate(
        self, keys: Iterable[str], names: Collection[str]
    ) -> dict[str, str | WeightConversion]:
        """Maps each of `names` to the key or conversion that `from_pretrained` would load it from.

        A key that belongs to none of `names` maps to itself.
        """
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        transforms = get_model_conversion_mapping(self.model)
        renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
        by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
        context = self.model.base_model_prefix, dict.fromkeys(names, True)
        origins: dict[str, str | WeightConversion] = {}
        conversions: dict[str, WeightConversion] = {}
        for key in sorted(keys, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, *context)
            if name not in names and key in names:
                name, pattern = loading.rename_source_key(key, [], [], *context)
            if pattern is None or name not in names:
                origins[name if name in names else key] = key
                continue
            if name not in conversions:
                conversions[name] = WeightConversion(self.model, by_pattern[pattern], name)
                origins.update(dict.fromkeys(conversions[name].results, conversions[name]))
            conversions[name].keys[key] = pattern
        return origins

    def may_lack(self, name: str) -> bool:
        """Whether `from_pretrained` accepts files without this tensor."""
        return self._matches_list("_keys_to_ignore_on_load_missing", self.inner(name))

    def ignores(self, key: str) -> bool:
        """Whether `from_pretrained` skips this stored key without a warning."""
        if _LEGACY_BUFFERS.search(key):
            return True
        spellings = key, f"{self.model.base_model_prefix}.{key}"
        return any(self._matches_list("_keys_to_ignore_on_load_unexpected", k) for k in spellings)

    def is_other_head(self, key: str) -> bool:
        """Whether a key belongs to a module that this model lacks, such as another task's head."""
        *path, _ = key.removeprefix(f"{self.model.base_model_prefix}.").split(".")
        modules = [self.model, self.model.base_model]
        for part in takewhile(lambda part: not part.isdigit(), path):
            modules = [child for m in modules for name, child in m.named_children() if name == part]
        return not modules

    def untie(self, name: str) -> None:
        """Gives a tied name a parameter of its own."""
        path, _, key = name.removeprefix(self.prefix).rpartition(".")
        module = self.model.get_submodule(path)
        tied = getattr(module, key)
        setattr(module, key, nn.Parameter(tied.detach().clone(), tied.requires_grad))
        self.model.all_tied_weights_keys.pop(self.inner(name), None)

    def _matches_list(self, attribute: str, name: str) -> bool:
        return any(re.search(p, name) for p in getattr(self.model, attribute, None) or ())
