"""`Declaration`: what is declared about a function, and `DeclaredCall`: about one call to it."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe._torch.redirect import unredirected
from fxpipe.ir.graph import InnerTensor, TensorMeta, map_leaves
from fxpipe.ir.pytree import flatten, unflatten
from fxpipe.ir.sizes import Dim
from fxpipe.opaque.declared.formula import DeclaredAxes, Formula

_parsed = lru_cache(maxsize=256)(Formula)


@dataclass(eq=False)
class Declaration:
    """The arguments of `declare_rows`."""

    function: Any  # a Python function, an autograd function's class, or an operator
    formula: str | Callable[..., str | None]
    rows: str | Callable[..., str | None] | None = None
    weights: Callable[..., Tensor] | None = None
    overwrites: str = ""
    random: bool | Callable[..., Any] = True
    # For a function whose only caller takes the first result, if there are several.
    first_result: bool = field(default=False, kw_only=True)

    @property
    def __name__(self) -> str:
        return str(getattr(self.function, "__name__", self.function))

    def __post_init__(self) -> None:
        self.__qualname__ = getattr(self.function, "__qualname__", self.__name__)

    @cached_property
    def parameters(self) -> inspect.Signature:
        if isinstance(self.function, FunctionType):
            return inspect.signature(unredirected(self.function))
        if isinstance(self.function, type):
            return _forward_parameters(self.function)
        return _schema_parameters(self.function)

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the function. With this method a Python function can pass for an autograd one."""
        if isinstance(self.function, FunctionType):
            result = unredirected(self.function)(*args, **kwargs)
            return result[0] if self.first_result and isinstance(result, tuple) else result
        return getattr(self.function, "apply", self.function)(*args, **kwargs)

    def check(self) -> None:
        """Raises `ValueError` for whatever is wrong with it for every call."""
        if isinstance(self.formula, str) and not callable(self.rows):
            self._parse(self.formula, self.rows)

    def covers(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether it has a formula for a call with these arguments."""
        if isinstance(self.formula, str):
            return True

        def hidden(leaf: Any) -> Any:
            return InnerTensor(-1, leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf

        return _evaluate(self.formula, self.named(*map_leaves(hidden, (args, kwargs)))) is not None

    def bind(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        metas: Sequence[TensorMeta],
        equal: Callable[[Dim, Dim], bool] = operator.eq,
    ) -> DeclaredCall | None:
        """For arguments with an `InnerTensor` for each tensor, whose id is its index in `metas`.

        None if nothing is declared about such a call.
        """
        given = self.named(args, kwargs)
        if (text := _evaluate(self.formula, given)) is None:
            return None
        formula = self._parse(text, _evaluate(self.rows, given))
        tensors = {name: item for name, item in given.items() if isinstance(item, InnerTensor)}
        with self.explaining(text):
            for name in (*formula.arguments, *formula.offsets):
                if name not in tensors and not isinstance(
                    given.get(name), (int, float, type(None))
                ):
                    raise ValueError(f"{name} is a {type(given[name]).__name__}, and no tensor")
            if not (named := [metas[tensors[n].id] for n in formula.arguments if n in tensors]):
                raise ValueError("none of the arguments that it names is a tensor")
            axes = formula.apply({name: tensor.shape for name, tensor in tensors.items()}, equal)
        written = [tensors[name].id for name in self.overwrites.split() if name in tensors]
        has_grad = torch.is_grad_enabled() and any(meta.requires_grad for meta in metas)
        outputs = []
        for term, shape in zip(formula.tensors, axes.shapes, strict=True):
            dtype = term.dtype or named[0].dtype
            # A result that is computed in place lies in memory as that argument does.
            like = next((metas[index] for index in written if metas[index].shape == shape), None)
            order = _memory_order(like) if like and like.stride else range(len(shape))
            needs_grad = has_grad and (dtype.is_floating_point or dtype.is_complex)
            outputs.append(TensorMeta.dense(shape, order, dtype, needs_grad))
        is_random = bool(_evaluate(self.random, given))
        return DeclaredCall(self, formula, axes, tensors, tuple(outputs), written, is_random)

    def fault(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        """How a call's real arguments disagree with each other, if they do."""
        tensors, spec = flatten((args, kwargs))
        metas = [TensorMeta(tuple(t.shape), (), t.dtype, False) for t in tensors]
        hidden_args, hidden_kwargs = unflatten(spec, placeholders(metas))
        try:
            call = self.bind(hidden_args, hidden_kwargs, metas)
        except ValueError:
            return "operands of different lengths"
        if call is None:
            return None
        given, formula, longest, spare = self.named(args, kwargs), call.formula, {}, set()
        for name in formula.offsets.keys() & call.tensors:
            offsets, label = given[name].tolist(), formula.offsets[name]
            longest[label] = max(map(operator.sub, offsets[1:], offsets), default=0)
            is_ordered = offsets == sorted(offsets) and offsets[:1] >= [0]
            spare.add(call.axes.sizes[label] - offsets[-1] if is_ordered else -1)
        limits = ((given.get(name), longest.get(t, 0)) for name, t in formula.longest.items())
        is_too_short = any(limit is not None and limit < most for limit, most in limits)
        if is_too_short or len(spare) > 1 or min(spare, default=0) < 0:
            return "offsets that do not add up to an operand's length"
        return None

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, with defaults."""
        bound = self.parameters.bind(*args, **kwargs)
        bound.apply_defaults()
        return {**bound.arguments, **bound.kwargs}

    def replaced(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], changes: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call's arguments, with other values for some of those that it passes."""
        names = self.parameters.bind(*args, **kwargs).arguments
        positional = [changes.get(name, item) for name, item in zip(names, args, strict=False)]
        keywords = {name: changes.get(name, item) for name, item in kwargs.items()}
        return (*positional, *args[len(positional) :]), keywords

    @contextmanager
    def explaining(self, text: str) -> Iterator[None]:
        """Says which declaration a `ValueError` is about."""
        try:
            yield
        except ValueError as error:
            message = f"The declaration {text!r} does not fit {self.__name__}: {error}."
            raise ValueError(message) from None

    def _parse(self, text: str, rows: str | None) -> Formula:
        with self.explaining(text):
            formula = _parsed(text, rows)
            known = self.parameters.parameters
            if not any(each.kind is each.VAR_KEYWORD for each in known.values()):
                used = (*formula.arguments, *formula.offsets, *formula.longest)
                for name in (*used, *self.overwrites.split()):
                    if name not in known:
                        raise ValueError(f"it has no argument {name}, only {', '.join(known)}")
        return formula


@dataclass
class DeclaredCall:
    """What a declaration says about one call."""

    declaration: Declaration
    formula: Formula
    axes: DeclaredAxes
    tensors: dict[str, InnerTensor]  # the arguments that are tensors
    outputs: tuple[TensorMeta, ...]
    overwritten: list[int]
    random: bool

    def result(self, tensors: Sequence[Any]) -> Any:
        """What the function returns, given the tensors in it."""
        rest = iter(tensors)
        results = [None if term is None else next(rest) for term in self.formula.results]
        return results[0] if len(results) == 1 else tuple(results)

    def checked(self, result: Any, shapes: Sequence[tuple[int, ...] | None]) -> list[Tensor]:
        """The tensors of a real result. Raises `ValueError` unless they are as declared."""
        results = list(result) if isinstance(result, (tuple, list)) else [result]
        with self.declaration.explaining(self.formula.text):
            if len(results) != len(self.formula.results):
                raise ValueError(f"it returns {len(results)} results")
            pairs = zip(results, self.formula.results, strict=True)
            tensors = [item for item, term in pairs if term is not None]
            for item, shape, meta in zip(tensors, shapes, self.outputs, strict=True):
                if not isinstance(item, Tensor):
                    raise ValueError(f"it returns {item!r} in place of a tensor")
                if shape is not None and (item.shape, item.dtype) != (shape, meta.dtype):
                    raise ValueError(
                        f"it returns a {item.dtype} tensor of shape {list(item.shape)}, and not a "
                        f"{meta.dtype} one of shape {list(shape)}"
                    )
        return tensors


def placeholders(metas: Sequence[TensorMeta]) -> list[InnerTensor]:
    """What `Declaration.bind` takes in place of these tensors."""
    return [InnerTensor(index, meta.shape, meta.dtype) for index, meta in enumerate(metas)]


def arguments_for(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a call's arguments that one of a declaration's functions names."""
    names = _parameter_names(function)
    return {name: item for name, item in given.items() if names is None or name in names}


def _evaluate(setting: Any, given: Mapping[str, Any]) -> Any:
    return setting(**arguments_for(setting, given)) if callable(setting) else setting


@lru_cache(maxsize=256)
def _parameter_names(function: Callable[..., Any]) -> frozenset[str] | None:
    """None if it takes any."""
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return None if takes_any else frozenset(parameters)


def _memory_order(meta: TensorMeta) -> Sequence[int]:
    """The axes from outermost to innermost."""
    axes = range(len(meta.shape))
    if not all(isinstance(step, int) and step for step in meta.stride):
        return axes
    return sorted(axes, key=lambda axis: -meta.stride[axis])


def _forward_parameters(function: Any) -> inspect.Signature:
    """Those of an autograd function's `apply`."""
    parameters = list(inspect.signature(function.forward).parameters.values())
    has_context = function.setup_context is torch.autograd.Function.setup_context
    return inspect.Signature(parameters[1:] if has_context else parameters)


def _schema_parameters(op: compat.OpOverload) -> inspect.Signature:
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return inspect.Signature(
        [
            inspect.Parameter(each.name, kinds[each.kwarg_only], default=each.default_value)
            for each in compat.schema(op).arguments
        ]
    )
