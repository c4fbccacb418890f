"""Learns what one torch call does by running it on fake tensors and logging its ATen steps."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.ir.graph import (
    AtenCall,
    CallSummary,
    ExecutionContext,
    InnerTensor,
    LateBound,
    TensorMeta,
    Untraceable,
    leaves_of,
    map_leaves,
)
from fxpipe.ir.pytree import SYMBOLIC, flatten, identity_key
from fxpipe.ir.sizes import SizeSymbols, SymbolicSize, expression


@cache
def _parameters(op: compat.OpOverload) -> tuple[dict[str, Any], list[str]]:
    """An ATen operation's defaults, in order, and the names of the arguments that it writes."""
    parameters = compat.schema(op).arguments
    written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    return {parameter.name: parameter.default_value for parameter in parameters}, written


def bind_arguments(
    op: compat.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """An ATen call's arguments by name."""
    defaults, _ = _parameters(op)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def written_by(op: compat.OpOverload, arguments: dict[str, Any]) -> list[Tensor]:
    """The tensors that an ATen call changes in place."""
    _, names = _parameters(op)
    if arguments.get("training"):  # batch norm's schema does not admit to these
        names = [*names, "running_mean", "running_var"]
    return leaves_of([arguments.get(name) for name in names], Tensor)


def is_random_op(op: compat.OpOverload, arguments: dict[str, Any]) -> bool:
    """Whether an ATen call draws random numbers. Attention without dropout does not."""
    rate = arguments.get("dropout_p", arguments.get("dropout", 1))
    return torch.Tag.nondeterministic_seeded in op.tags and rate != 0


def meta_of(tensor: Tensor) -> TensorMeta:
    shape, stride = (tuple(map(expression, dims)) for dims in (tensor.shape, tensor.stride()))
    return TensorMeta(shape, stride, tensor.dtype, tensor.requires_grad)


def dense_meta(shape: Sequence[Any], like: Tensor, requires_grad: bool) -> TensorMeta:
    """A tensor without gaps whose axes lie in memory as those of `like` do."""
    return TensorMeta.dense(shape, memory_order(like), like.dtype, requires_grad)


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The axes from outermost to innermost."""
    axes = range(tensor.dim())
    if tensor.is_contiguous() or 0 in tensor.stride():
        return tuple(axes)
    strides = tensor.stride()
    return tuple(sorted(axes, key=lambda axis: -strides[axis]))


def _inner(tensor: Tensor) -> InnerTensor:
    return InnerTensor(compat.tensor_id(tensor), tuple(map(expression, tensor.shape)), tensor.dtype)


class _StepLog(compat.TorchDispatchMode):
    """Notes the ATen operations of one call, and the storages that they write."""

    def __init__(self, symbols: SizeSymbols) -> None:
        super().__init__()
        self._symbols = symbols
        self.steps: list[AtenCall] = []
        self.written: set[int] = set()
        self.random = False
        self._alive: list[Any] = []  # ids are addresses, so nothing may be freed

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        known_guards = self._symbols.guard_count
        result = op(*args, **kwargs)
        if op is torch.ops.aten.convolution.default:
            self._symbols.kernel_choices += (
                g.expr for g in self._symbols.env.guards[known_guards:]
            )
        arguments = bind_arguments(op, args, kwargs)
        outputs = leaves_of(result, Tensor)
        if not outputs and written_by(op, arguments):  # rules follow tensors by a step's results
            raise Untraceable(f"calls {op}, which writes in place and returns nothing")
        if outputs:
            self.written.update(map(compat.storage_id, written_by(op, arguments)))
            _match_masks(arguments)
            self.random |= is_random_op(op, arguments)
            self._alive.append((arguments, outputs))
            described = map_leaves(self._describe, arguments)
            inputs = tuple(leaves_of(described, InnerTensor))
            self.steps.append(AtenCall(op, described, inputs, tuple(map(_inner, outputs))))
        return result

    @staticmethod
    def _describe(leaf: Any) -> Any:
        if isinstance(leaf, SYMBOLIC):
            return SymbolicSize(expression(leaf))
        return _inner(leaf) if isinstance(leaf, Tensor) else leaf


def _match_masks(arguments: dict[str, Any]) -> None:
    """Fake tensors do not check that a mask fits what it indexes, and so would not learn it."""
    indices = arguments.get("indices")
    if not isinstance(indices, (list, tuple)):
        return
    axis = 0
    for index in indices:
        if isinstance(index, Tensor) and index.dtype == torch.bool:
            for size in index.shape:
                compat.assume(size == arguments["self"].shape[axis])
                axis += 1
        else:
            axis += 1


class _Computed(torch.autograd.Function):
    """Makes a tensor that requires gradients and yet, being no leaf, may be written in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        return make()


class FakeTensorRunner:
    """Runs calls on fake tensors of one device."""

    def __init__(self, symbols: SizeSymbols, device: torch.device) -> None:
        self.symbols = symbols
        self.device = device
        self.known: dict[Any, CallSummary] = {}  # by function and `call_signature`
        self._examples: dict[TensorMeta, Tensor] = {}

    def example(self, meta: TensorMeta) -> Tensor:
        """A shared fake tensor, for reading sizes and types from."""
        if (fake := self._examples.get(meta)) is None:
            with self.symbols.fake_mode:
                fake = self._examples[meta] = self._empty(meta).requires_grad_(meta.requires_grad)
        return fake

    def observe(
        self, func: Any, arguments: Any, operands: Sequence[object], metas: Sequence[TensorMeta]
    ) -> tuple[CallSummary, Any]:
        """Runs one call. Returns what it does, and its result.

        `arguments` is (args, kwargs). Its tensors are given as the objects in `operands`, which
        `metas` describe.
        """
        saved: list[Tensor] = []
        with self.symbols.fake_mode, compat.enable_python_dispatcher(), _quietly():
            fakes = [self._fresh(meta) for meta in metas]
            by_id = dict(zip(map(id, operands), fakes, strict=True))
            args, kwargs = map_leaves(lambda leaf: self._fill(leaf, by_id), arguments)
            keep = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: fakes[0])
            with keep, _StepLog(self.symbols) as log:
                result = func(*args, **kwargs)

        leaves, spec = flatten(result)
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        sources = {compat.storage_id(fake): i for i, fake in enumerate(fakes)}
        stores = [compat.storage_id(output) for output in outputs]
        aliases = {i: sources[store] for i, store in enumerate(stores) if store in sources}
        holders = {compat.storage_id(t): _inner(t) for t in (*saved, *outputs, *fakes)}
        op = CallSummary(
            result=spec,
            outputs=tuple(map(meta_of, outputs)),
            aliases=aliases,
            returns={i: j for i, j in aliases.items() if outputs[i] is fakes[j]},
            writes=tuple(i for store, i in sources.items() if store in log.written),
            steps=tuple(log.steps),
            operand_ids=tuple(map(compat.tensor_id, fakes)),
            output_ids=tuple(map(compat.tensor_id, outputs)),
            saved=tuple({holders[compat.storage_id(tensor)] for tensor in saved}),
            random=log.random,
        )
        self.symbols.check_complexity(dim for meta in op.outputs for dim in meta.shape)
        return op, result

    def _fill(self, leaf: Any, fakes: Mapping[int, Tensor]) -> Any:
        if isinstance(leaf, SymbolicSize):
            return self.symbols.symbolic(leaf.expr)
        return self.device if leaf is LateBound.DEVICE else fakes.get(id(leaf), leaf)

    def _empty(self, meta: TensorMeta) -> Tensor:
        shape, stride = ([*map(self.symbols.symint, dims)] for dims in (meta.shape, meta.stride))
        return torch.empty_strided(shape, stride, dtype=meta.dtype, device=self.device)

    def _fresh(self, meta: TensorMeta) -> Tensor:
        if not meta.requires_grad:
            return self._empty(meta)
        with torch.enable_grad():
            anchor = torch.empty((), requires_grad=True)
            return _Computed.apply(anchor, lambda: self._empty(meta))


@contextmanager
def _quietly() -> Iterator[None]:
    """Fake tensors log the errors that they raise, and we handle those."""
    logger = logging.getLogger(compat.FakeTensor.__module__)
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


def call_signature(
    arguments: Any,
    operands: Sequence[object],
    metas: tuple[TensorMeta, ...],
    context: ExecutionContext,
) -> Hashable:
    """Equal for calls to one function that must behave alike. Takes what `observe` does."""
    positions = {id(operand): index for index, operand in enumerate(operands)}
    return _freeze(arguments, positions), metas, context.grad, context.autocast


def _freeze(item: Any, positions: Mapping[int, int]) -> Hashable:
    if isinstance(item, (tuple, list)):
        return type(item), *[_freeze(part, positions) for part in item]
    if isinstance(item, dict):
        return tuple((key, _freeze(part, positions)) for key, part in item.items())
    if isinstance(item, slice):
        return slice, _freeze((item.start, item.stop, item.step), positions)
    if id(item) in positions:
        return Tensor, positions[id(item)]
    return item if isinstance(item, SymbolicSize) else identity_key(item)
