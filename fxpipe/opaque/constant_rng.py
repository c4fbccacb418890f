"""Turns torch's random operations into constants, so that two ways of computing can be compared."""

from __future__ import annotations

from typing import Any

from fxpipe._torch import compat
from fxpipe.ir.fake_tensors import bind_arguments, is_random_op
from fxpipe.ir.graph import op_name

_CONSTANTS = {"bernoulli": 1, "rand": 0.5, "uniform": 0.5, "randn": 0.5, "normal": 0.5}


class ConstantRngMode(compat.TorchDispatchMode):
    """Inside, dropout keeps every element, and the common distributions give one fixed value."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = bind_arguments(op, args, kwargs)
        if not is_random_op(op, arguments):
            return op(*args, **kwargs)
        name = op_name(op).removesuffix("_like")
        if name == "native_dropout":  # keeps everything, scaled as its backward pass will scale it
            kept = arguments["input"]
            return kept / max(1 - arguments["p"], 1e-9), kept.new_ones(kept.shape, dtype=bool)
        if "dropout_p" in arguments:
            return op(**arguments | {"dropout_p": 0.0})
        result = op(*args, **kwargs)
        return result.fill_(_CONSTANTS[name]) if name in _CONSTANTS else result
