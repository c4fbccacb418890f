"""Finds the modules and the calls that use placed weights, and has their ranks run them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxpipe._torch import compat, patches, remote_parameters
from fxpipe.comm.distributed_group import DistributedGroup
from fxpipe.generation.placed_blocks import PlacedBlock, replaced_forwards
from fxpipe.ir.graph import leaves_of, map_leaves
from fxpipe.runtime.turns.isolation import Task
from fxpipe.runtime.turns.results import REFUSED, SharedResults

_READS_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_ASSIGNMENTS = {Tensor.data.__set__, Tensor.grad.__set__}  # type: ignore[attr-defined,union-attr]
_ADDRESSES = {Tensor.data_ptr, Tensor.untyped_storage}  # mean nothing in another process


class NeedsGathering(BaseException):
    """All ranks must hold these weights throughout. All raise it at the same point."""

    def __init__(
        self, names: Sequence[str], why: str = "is used in a torch.func transform"
    ) -> None:
        self.names = names
        self.why = why


class TurnTaking(TorchFunctionMode):
    """One call of the model, and its backward pass.

    `owners` has the rank of each weight that is on only one. `opened` has the paths of the modules
    whose code all ranks run, and gains those that turn out to need it.
    """

    def __init__(
        self, model: nn.Module, group: DistributedGroup, owners: Mapping[str, int], opened: set[str]
    ) -> None:
        super().__init__()
        weights = {name: p for name, p in model.named_parameters() if name in owners}
        self.opened = opened
        self._group = group
        self._names = {id(weight): name for name, weight in weights.items()}
        self._ranks = {id(weight): owners[name] for name, weight in weights.items()}
        self._results = SharedResults(group, weights.values())
        self._placed = {
            PlacedBlock(path, module, self._ranks[id(placed[0])]): placed
            for path, module in model.named_modules()
            if path and type(module).forward is not nn.Module.forward
            if (placed := self._weights_among([*module.parameters()]))
        }
        self._has_forwards = False
        self._exposed: list[Tensor] = []  # copies whose address the model has taken

    @contextmanager
    def active(self) -> Iterator[None]:
        """Surrounds the model's code. It may nest."""
        with ExitStack() as stack:
            if not self._has_forwards:
                stack.enter_context(self._group.guarded())
                # Autograd orders nodes by numbers that each thread counts for itself.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(remote_parameters.showing_gradient_access())
                stack.enter_context(patches.intercept_function_apply(self._apply))
                stack.enter_context(replaced_forwards([*self._placed], self._call_module))
                stack.callback(setattr, self, "_has_forwards", False)
                self._has_forwards = True
            if self not in compat.callers_modes():
                stack.enter_context(self)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._results.is_alone or _needs_no_values(func):
            return func(*args, **kwargs)
        if func is torch.autograd.grad:
            return self._differentiate(*args, **kwargs)
        if func in (Tensor.backward, torch.autograd.backward):
            return func(*args, **map_leaves(self._results.in_graph, kwargs))
        return self._call(func, args, kwargs)

    def _call_module(
        self, block: PlacedBlock, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._results.is_alone:
            return forward(*args, **kwargs)
        names = [self._names[id(weight)] for weight in self._placed[block]]
        if _is_transformed():
            raise NeedsGathering(names)
        if isinstance(block.module, torch.jit.ScriptModule):
            raise NeedsGathering(names, "is in a TorchScript module")
        weights = [*block.module.parameters()]  # which `functional_call` may have replaced
        operands = [*weights, *self._weights_among((args, kwargs))]
        is_on_one_rank = {self._ranks.get(id(weight)) for weight in operands} == {block.rank}
        if is_on_one_rank and block.path not in self.opened:
            task = Task(block.path, forward, args, kwargs, operands, block.module)
            with self._resumable():
                if (result := self._results.run(task, block.rank)) is not REFUSED:
                    return result
            self.opened.add(block.path)
        with self.active():
            return forward(*args, **kwargs)

    def _apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of each custom autograd function's `apply`."""
        apply = partial(patches.original_function_apply, function)
        if self._results.is_alone:
            return apply(*args, **kwargs)
        if function.__name__ == "CheckpointFunction" and callable(args[0]):
            return apply(self._active_in(args[0]), *args[1:], **kwargs)
        return self._call(apply, args, kwargs)

    def _active_in(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, for code that runs it again in a backward pass."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with self.active():
                return function(*args, **kwargs)

        return call

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A torch function's result. With weights of one rank, that rank computes it if it can."""
        weights = self._weights_among((args, kwargs))
        if weights and _is_transformed():
            raise NeedsGathering([self._names[id(weight)] for weight in weights])
        with self._resumable():
            if not weights:
                return func(*args, **kwargs)
            first = weights[0]
            rank = self._ranks[id(first)]
            if func == _READS_GRAD:
                return self._fetch(first, lambda _: first.grad)
            if func in _ASSIGNMENTS and args[0] is first:
                new = map_leaves(self._fetched, args[1])
                return func(first, new) if rank == self._group.rank else None
            if func not in _ADDRESSES and all(self._ranks[id(w)] == rank for w in weights):
                task = Task(f"a call on {self._names[id(first)]}", func, args, kwargs, weights)
                if (result := self._results.run(task, rank)) is not REFUSED:
                    return result
            args, kwargs = map_leaves(self._fetched, (args, kwargs))
            if func in _ADDRESSES:
                self._exposed.append(args[0])
            return func(*args, **kwargs)

    def _fetched(self, item: Any) -> Any:
        """A copy of a weight, on every rank. Its own rank gets a view, and so sees any write."""
        return self._fetch(item, lambda w: w.view_as(w)) if id(item) in self._ranks else item

    def _fetch(self, weight: Tensor, read: Callable[[Tensor], Any]) -> Any:
        name = self._names[id(weight)]
        task = Task(f"a read of {name}", read, (weight,), {}, [weight])
        if (result := self._results.run(task, self._ranks[id(weight)])) is REFUSED:
            raise NeedsGathering([name], "is read as a tensor of a kind that cannot be sent")
        return result

    def _differentiate(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`torch.autograd.grad`, whose results all ranks get."""
        results, outer = self._results, self._results.requested
        inputs = map_leaves(results.in_graph, inputs)
        results.requested = set(map(id, leaves_of(inputs, Tensor)))
        try:
            return torch.autograd.grad(outputs, inputs, *args, **kwargs)
        finally:
            results.requested = outer

    def _resumable(self) -> AbstractContextManager[Any]:
        """In a checkpoint, makes what is saved for the backward pass be recomputed in turns."""
        if compat.checkpoint_region() is None:
            return nullcontext()
        pack, unpack = compat.saved_tensor_hooks()
        if getattr(unpack, "func", None) == self._recompute:
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(pack, partial(self._recompute, unpack))

    def _recompute(self, unpack: Callable[[Any], Tensor], packed: Any) -> Tensor:
        results, outer = self._results, self._results.is_recomputing
        results.is_recomputing = True
        try:
            with self.active():
                return unpack(packed)
        finally:
            results.is_recomputing = outer

    def _weights_among(self, item: Any) -> list[Tensor]:
        tensors = map(compat.without_transforms, leaves_of(item, Tensor))
        return [tensor for tensor in tensors if id(tensor) in self._ranks]


def _is_transformed() -> bool:
    """Whether tensors may carry batch axes or tangents that a message would lose."""
    return compat.inside_functorch() or compat.inside_forward_ad()


def _needs_no_values(func: Any) -> bool:
    is_special = func == _READS_GRAD or func in _ASSIGNMENTS or func in _ADDRESSES
    return remote_parameters.reads_only_metadata(func) and not is_special
