"""Plain forms of the autograd functions with which flash attention removes and restores padding.

They only spell out indexing, to be quicker. As indexing, they let tokens follow their rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


def _restore(values: Tensor, indices: Tensor, length: int) -> Tensor:
    return values.new_zeros(length, *values.shape[1:]).index_put((indices,), values)


_FORMS: dict[str, Callable[..., Any]] = {
    "IndexFirstAxis": lambda padded, indices: padded[indices],
    "IndexFirstAxisResidual": lambda padded, indices: (padded[indices], padded.view_as(padded)),
    "IndexPutFirstAxis": _restore,
}


def plain_form(function: Any) -> Callable[..., Any] | None:
    is_flash = getattr(function, "__module__", None) == "flash_attn.bert_padding"
    return _FORMS.get(function.__name__) if is_flash else None
