"""Declarations for the kernels of flash attention, torch and Liger.

None of these is imported here. A kernel is declared once the model's code has imported it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from functools import cache, partial
from types import FunctionType
from typing import Any

from torch import Tensor

from fxpipe.ir.graph import InnerTensor
from fxpipe.opaque.declared.declaration import Declaration

Declare = Callable[[Any], Declaration]

FLEX_MODULE = "torch.nn.attention.flex_attention"

_KERNELS: dict[str, dict[str, Declare]] = {}  # by their Python module, and their name in it


def imported_kernels() -> dict[Hashable, Declaration]:
    """The declarations of those kernels that have been imported."""
    found: dict[Hashable, Declaration] = {}
    for module, kernels in _KERNELS.items():
        if (loaded := sys.modules.get(module)) is not None:
            for name, declare in kernels.items():
                if isinstance(function := vars(loaded).get(name), (type, FunctionType)):
                    found.setdefault(function, declare(function))
    return found


def flex_functions() -> list[FunctionType]:
    """`flex_attention`, if it has been imported. No formula can describe its mods."""
    function = getattr(sys.modules.get(FLEX_MODULE), "flex_attention", None)
    return [function] if isinstance(function, FunctionType) else []


def _declare(modules: str, names: str, formula: Any, random: Any = False, **settings: Any) -> None:
    declare = cache(partial(Declaration, formula=formula, random=random, **settings))
    for module in modules.split():
        _KERNELS.setdefault(module, {}).update(dict.fromkeys(names.split(), declare))


# Flash attention

_FLASH_TENSORS = {
    "q": "t h d",
    "k": "s g d",
    "v": "s g e",
    "kv": "s 2 g d",
    "qkv": "t 3 h d",
    "query": "t h d",
    "key": "s g d",
    "value": "s g e",
}
_FLASH_LENGTHS = {
    **dict.fromkeys(("cu_seqlens", "cu_seqlens_q", "cu_seq_q"), "offsets(t)"),
    **dict.fromkeys(("cu_seqlens_k", "cu_seq_k"), "offsets(s)"),
    **dict.fromkeys(("max_seqlen", "max_seqlen_q", "max_q"), "longest(t)"),
    **dict.fromkeys(("max_seqlen_k", "max_k"), "longest(s)"),
}
_FOR_EACH_HEAD = ("alibi_slopes", "s_aux", "learnable_sink", "sinks")
_MORE_RESULTS = ("return_attn_probs", "return_softmax_lse", "return_lse", "return_aux")


def _flash(returns_lse: bool = False, /, **given: Any) -> str | None:
    """Any of the variants, by the arguments that it is passed. Not those with a paged cache."""
    passed = {name: item for name, item in given.items() if item is not None}
    lengths = {name: term for name, term in _FLASH_LENGTHS.items() if name in passed}
    batch = "" if lengths else "b "
    terms = {name: batch + term for name, term in _FLASH_TENSORS.items() if name in passed}
    if not terms or any(passed.get(name) for name in _MORE_RESULTS):
        return None
    for name, item in passed.items():
        if isinstance(item, InnerTensor) and name not in terms | lengths:
            if name not in _FOR_EACH_HEAD or (lengths and len(item.shape) > 1):
                return None
            terms[name] = f"{batch}h"
    first = passed[next(iter(terms))]
    if len(first.shape) != len(next(iter(terms.values())).split()) or first.dtype.itemsize < 2:
        return None
    if lengths and "qkv" not in terms and "offsets(s)" not in lengths.values():
        return None
    result = f"{batch}t h {'e' if terms.keys() & {'v', 'value'} else 'd'}"
    if returns_lse:
        result += f", float32 {batch}h t"
    return (
        ", ".join(f"{name}: {term}" for name, term in (terms | lengths).items()) + " -> " + result
    )


def _flash_3(**given: Any) -> str | None:
    """Until it had an argument to ask for them, it always returned the log-sum-exps too."""
    return _flash("return_attn_probs" not in given, **given)


def _has_dropout(dropout_p: float = 0) -> bool:
    return dropout_p != 0


_FLASH_FUNCTIONS = " ".join(
    f"flash_attn_{length}{packing}func"
    for length in ("", "varlen_")
    for packing in ("", "kvpacked_", "qkvpacked_")
)
_declare("flash_attn flash_attn.flash_attn_interface", _FLASH_FUNCTIONS, _flash, _has_dropout)
_declare("flash_attn_interface flash_attn_3.flash_attn_interface", _FLASH_FUNCTIONS, _flash_3)
_declare("torch.nn.attention.varlen", "varlen_attn", _flash)
# Whatever transformers has loaded in their place, such as a kernel from the hub.
_declare(
    "transformers.modeling_flash_attention_utils",
    "_flash_fn _flash_varlen_fn",
    _flash,
    _has_dropout,
    first_result=True,
)

# Liger


def _cross_entropy(arguments: str, dtype: str, z_dtype: str, given: dict[str, Any]) -> str:
    """The results are the loss, its z-loss, the accuracy and the predictions."""
    each = {"none": "t", "sum": "sum", "mean": "mean"}[given["reduction"]]
    results = [f"{dtype} {each}", f"{z_dtype} {each}" if given.get("return_z_loss") else "None"]
    if "return_token_accuracy" in given:
        accuracy = "float32 t" if each == "t" else "float32 mean"
        results.append(accuracy if given["return_token_accuracy"] else "None")
    if "return_predicted_tokens" in given:
        results.append("int64 t" if given["return_predicted_tokens"] else "None")
    return f"{arguments} -> {', '.join(results)}"


def _plain_loss(**given: Any) -> str:
    chosen = given.get("loss_dtype") is not None
    dtype = "float32" if chosen else ""
    return _cross_entropy("_input: t v, target: t", dtype, dtype, given)


def _fused_loss(**given: Any) -> str:
    return _cross_entropy("_input: t d, weight: v d, target: t", "float32", "", given)


def _loss_rows(classes: str, /, **given: Any) -> str:
    """With weights for the classes, only the cross-entropy itself is a mean by those weights."""
    others = ("lse_square_scale", "label_smoothing", "return_z_loss", "return_token_accuracy")
    has_two_means = given.get(classes) is not None and any(given.get(name) for name in others)
    return "" if has_two_means and given["reduction"] != "none" else "t"


def _token_weights(target: Tensor, ignore_index: int, classes: Tensor | None = None) -> Tensor:
    scored = target != ignore_index
    return scored if classes is None else classes[target * scored] * scored


def _causal_loss(**given: Any) -> str | None:
    """What Liger's models call, whichever of its backends computes the loss."""
    if given["return_token_accuracy"] or given.get("return_predicted_tokens") or given["kwargs"]:
        return None
    if given["num_items_in_batch"] is not None:
        return None
    return "hidden_states: t d, lm_head_weight: v d, target: t -> float32 mean"


def _rope(cos: InnerTensor) -> str | None:
    table = "b t r" if len(cos.shape) < 4 else "b 1 t r" if cos.shape[1] == 1 else None
    return table and f"q: b h t d, k: b g t d, cos: {table}, sin: {table} -> b h t d, b g t d"


def _liger(module: str, name: str, formula: Any, **settings: Any) -> None:
    _declare(f"liger_kernel.ops.{module}", f"Liger{name}Function", formula, **settings)


_liger(
    "fused_linear_cross_entropy",
    "FusedLinearCrossEntropy",
    _fused_loss,
    rows=partial(_loss_rows, "ce_weight"),
    weights=lambda target, ignore_index, ce_weight: _token_weights(target, ignore_index, ce_weight),
)
_liger(
    "cross_entropy",
    "CrossEntropy",
    _plain_loss,
    rows=partial(_loss_rows, "weight"),
    weights=lambda target, ignore_index, weight: _token_weights(target, ignore_index, weight),
    overwrites="_input",
)
_declare(
    "liger_kernel.transformers.model.loss_utils",
    "fixed_fused_linear_cross_entropy",
    _causal_loss,
    weights=_token_weights,
)
_liger("rms_norm", "RMSNorm", "X: ... d, W: d -> ... d")
_liger("fused_add_rms_norm", "FusedAddRMSNorm", "X: ... d, R: ... d, W: d -> ... d, ... d")
_liger("layer_norm", "LayerNorm", "X: ... d, W: d, B: d -> ... d")
_liger("swiglu", "SiLUMul", "a: ... d, b: ... d -> ... d", overwrites="a b")
_liger("geglu", "GELUMul", "a: ... d, b: ... d -> ... d", overwrites="a b")
_liger("rope", "Rope", _rope, rows="b t", overwrites="q k")
_liger(
    "qwen2vl_mrope",
    "Qwen2VLMRope",
    "q: b h t d, k: b g t d, cos: 3 b t d, sin: 3 b t d -> b h t d, b g t d",
    rows="b t",
    overwrites="q k",
)
