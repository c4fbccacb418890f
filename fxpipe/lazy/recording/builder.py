"""Adds calls to the graph, each with its module, its line and its modes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from fxpipe._torch import compat
from fxpipe.ir.graph import ROOT, ExecutionContext, Untraceable, entering, where
from fxpipe.lazy.graph import Call, Signature, Value
from fxpipe.lazy.recording.signatures import SIGNATURES, InferredCall, arguments_key, infer
from fxpipe.state.call_stack import current_line

_interned_context = lru_cache(maxsize=4096)(ExecutionContext)
_thread = threading.local()


def is_recording() -> bool:
    """Whether this thread's torch calls are being recorded."""
    builder = getattr(_thread, "builder", None)
    return builder is not None and not builder.is_paused


class CallBuilder:
    """Knows where the model's Python is, and what its caller's modes were."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.module = ROOT
        self.is_paused = False
        self._callers_modes: Callable[[], AbstractContextManager[None]] = nullcontext
        self._regions: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._region_count = 0
        self._reentrant_region: int | None = None

    @property
    def place(self) -> str:
        return where(self.module, current_line())

    def refusal(self, reason: str) -> Untraceable:
        return Untraceable(reason, place=self.place)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Takes the present modes for the caller's."""
        self._callers_modes = compat.DispatchState().restored
        outer, _thread.builder = getattr(_thread, "builder", None), self
        try:
            yield
        finally:
            _thread.builder = outer
            self._callers_modes = nullcontext

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For real work in the middle of the model's, under the caller's modes and autograd."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            with (
                self._callers_modes(),
                entering(ExecutionContext(True, None, None), self.device),
            ):
                yield
        finally:
            self.is_paused = was_paused

    @contextmanager
    def reentrant_checkpoint(self) -> Iterator[None]:
        outer = self._reentrant_region
        self._reentrant_region = self._new_region() if outer is None else outer
        try:
            yield
        finally:
            self._reentrant_region = outer

    def context(self, grad: bool, autocast: torch.dtype | None = None) -> ExecutionContext:
        number = self._reentrant_region
        if number is None and (region := compat.checkpoint_region()) is not None:
            if region not in self._regions:
                self._regions[region] = self._new_region()
            number = self._regions[region]
        return _interned_context(grad, autocast, number)

    def _new_region(self) -> int:
        self._region_count += 1
        return self._region_count - 1

    def infer(
        self, target: Any, args: Any, kwargs: Any, context: ExecutionContext
    ) -> tuple[InferredCall, list[Value]]:
        """The signature of a call whose tensors are given as `Value`s, and those values."""
        inputs: list[Value] = []
        positional = arguments_key(args, inputs)
        named = (*kwargs, arguments_key(kwargs.values(), inputs)) if kwargs else None
        modes = context.grad, context.autocast, self.device, torch.get_default_dtype()
        key = target, positional, named, modes
        if (inferred := SIGNATURES.recent.get(key)) is None:
            with self.paused():
                make = partial(infer, target, args, kwargs, context, self.device)
                inferred = SIGNATURES.get(key, make)
        return inferred, inputs

    def add(
        self, signature: Signature, inputs: Sequence[Value], context: ExecutionContext
    ) -> list[Value]:
        """Records a call, and returns its outputs."""
        call = Call(signature, tuple(inputs), self.module, context, current_line())
        return [Value(meta, call, index) for index, meta in enumerate(signature.outputs)]

    def add_or_compute(
        self, signature: Signature, inputs: Sequence[Value], context: ExecutionContext
    ) -> list[Value]:
        """A call that reads only constants, such as indices that were fetched, runs at once."""
        for value in inputs:
            if value.call is not None or value.constant is None:
                return self.add(signature, inputs, context)
        with self.paused(), entering(context, self.device):
            tensors = [value.tensor.to(self.device) for value in inputs]  # type: ignore[union-attr]
            results = signature.run(tensors, self.device)
        return [Value(meta, tensor=t) for meta, t in zip(signature.outputs, results, strict=True)]

    def call(self, op: compat.OpOverload, *args: Any, **kwargs: Any) -> Value:
        """A call of the recorder's own that has one output, and passes on any gradient."""
        context = self.context(grad=any(_requires_grad(item) for item in args))
        inferred, inputs = self.infer(op, args, kwargs, context)
        return self.add_or_compute(inferred.signature, inputs, context)[0]


def _requires_grad(item: Any) -> bool:
    return isinstance(item, Value) and item.meta.requires_grad
