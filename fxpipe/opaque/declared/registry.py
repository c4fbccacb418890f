"""`declare_rows`, and the table of the functions that have been declared."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe._torch.redirect import redirect_functions
from fxpipe.ir.graph import AutogradFunctionCall
from fxpipe.opaque.declared.declaration import Declaration
from fxpipe.opaque.declared.libraries import imported_kernels

_declared: dict[Hashable, Declaration] = {}


def declare_rows(
    function: Any,
    formula: str | Callable[..., str | None],
    *,
    rows: str | Callable[..., str | None] | None = None,
    weights: Callable[..., Tensor] | None = None,
    overwrites: str = "",
    random: bool | Callable[..., Any] = True,
) -> None:
    """Says how a function that fxpipe cannot look into treats the rows of the batch.

    The function then runs on micro-batches, and is never run on made-up data. It must be passed
    every tensor that it reads, and have no side effects. A declaration is trusted, for the backward
    pass too, so check it with `pipe.verify`.

        declare_rows(rms_norm, "x: ... d, weight: d -> ... d")
        declare_rows(attend, "qkv: t 3 h d, cu: offsets(t), most: longest(t) -> t h d")
        declare_rows(FusedLoss, "x: t d, weight: v d, y: t -> mean", weights=lambda y: y != -100)

    Args:
        function: A Python function, a subclass of `torch.autograd.Function`, or a custom operator.
        formula: Left of the arrow are arguments by name, and right of it all of the results. Each
            has a label for each axis, and axes with one label have one size, or are broadcast.
            `...` is any number of axes, `_` is one of any size, and a number is that size. A tensor
            that is left out is passed whole.
            `offsets(t)` is a vector like `cu_seqlens`: the axis `t` may be divided only there, and
            each micro-batch gets offsets of its own. `longest(t)` is their largest difference.
            A result may be `None`. It may name its dtype, as in `float32 t`, if that is not the
            first argument's. `sum` or `mean` says that it is one over the rows.
        rows: The labels of the axes whose positions are independent, with spaces between them. By
            default, the first label of the first argument.
        weights: For a `mean`: each row's weight in it, such as whether a token is scored.
        overwrites: The arguments that the function writes to, forward or backward. It gets copies.
        random: Whether it may draw random numbers. False spares each call the seeding.

    `weights` is a function of those arguments that it names. `formula`, `rows` and `random` may be
    such functions too, and see each tensor as an object with only a `shape` and a `dtype`. A
    formula of None leaves that call undeclared.
    """
    if not (isinstance(formula, str) or callable(formula)):
        raise TypeError(f"formula must be a string or a function, and not {formula!r}.")
    if weights is not None and not callable(weights):
        raise TypeError("weights must be a function, such as `lambda labels: labels != -100`.")
    declaration = Declaration(_callee(function), formula, rows, weights, overwrites, random)
    declaration.check()
    _declared[declaration.function] = declaration


def declaration_of(target: Any) -> Declaration | None:
    """For a function, an operator or the target of a node."""
    if isinstance(target, AutogradFunctionCall):
        target = target.function
    if isinstance(target, Declaration):
        return target
    target = compat.operator_of(target)
    if not isinstance(target, (type, FunctionType, compat.OpOverload)):
        return None
    return _declared.get(target) or imported_kernels().get(target)


def intercepting_declared(handler: Callable[..., Any]) -> AbstractContextManager[None]:
    """Turns this thread's calls to declared Python functions into `handler(declaration, ...)`."""
    known = {**imported_kernels(), **_declared}
    return redirect_functions(
        (function for function in known if isinstance(function, FunctionType)),
        lambda function, args, kwargs: handler(known[function], *args, **kwargs),
    )


def _callee(function: Any) -> Any:
    """The one object by which a function is known, of those that may stand for it."""
    if isinstance(function, MethodType) and function.__name__ == "apply":
        function = function.__self__
    function = compat.operator_of(function)
    is_custom = isinstance(function, type) and issubclass(function, torch.autograd.Function)
    if not (is_custom or isinstance(function, (FunctionType, compat.OpOverload))):
        raise TypeError(
            "declare_rows takes a Python function, a subclass of torch.autograd.Function or a "
            f"custom operator, and not {function!r}. Wrap it in a function that takes its tensors."
        )
    return function
