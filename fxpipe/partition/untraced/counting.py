"""Runs a model's forward pass without lasting effects, and counts what each unit does.

Fake weights make the run free at any size. Real ones are used where the code needs values.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from fxpipe._torch import compat
from fxpipe._torch.colocate import ColocateMode
from fxpipe._torch.functional_call import swapped_weights
from fxpipe._torch.remote_parameters import has_values
from fxpipe.ir.fake_tensors import bind_arguments
from fxpipe.ir.graph import Untraceable, Work, leaves_of, map_leaves
from fxpipe.ir.inputs import Inputs
from fxpipe.opaque.probe import Prober
from fxpipe.opaque.work.tally import WorkTally
from fxpipe.state.call_monitor import ProfileHookPaused
from fxpipe.state.watcher import StateWatcher

# A real run stops beyond these.
_MOST_FLOPS = 1e12
_MOST_BYTES = 2**33  # allocated in all
_MOST_GUESSES = 20_000  # of values in a fake run; a loop may never end on them
_READS_VALUES = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__}
_NEEDS_VALUES = (compat.DataDependentOutputException, compat.DynamicOutputShapeException)


@dataclass
class UnitCount:
    """What ran from the first read of a unit's weights until that of another's."""

    work: Work = field(default_factory=Work)
    dtype: torch.dtype = torch.float32  # of its first result
    has_backward: bool = False
    is_checkpointed: bool = False
    input_bytes: int = 0  # of the data that it met first
    largest_bytes: int = 0  # of what one call made
    saved_bytes: int = 0  # of what it made that outlives the forward pass


def count_units(
    model: nn.Module, loss_fn: Callable[..., Any] | None, inputs: Inputs, units: Mapping[str, int]
) -> dict[int, UnitCount] | None:
    """By unit, where `units` has each parameter's. None if no run gets through the model."""
    counter = _run(model, loss_fn, inputs, units, fake=True)
    if (counter is None or counter.guesses) and all(map(has_values, model.parameters())):
        counter = _run(model, loss_fn, inputs, units, fake=False) or counter
    return counter.counts if counter else None


def _run(
    model: nn.Module,
    loss_fn: Callable[..., Any] | None,
    inputs: Inputs,
    units: Mapping[str, int],
    fake: bool,
) -> _Counter | None:
    device = next((t.device for t in inputs.tensors if not t.is_meta), torch.device("cpu"))
    fakes = compat.FakeTensorMode(allow_non_fake_inputs=True)

    def stand_in(weight: Tensor) -> Tensor:
        is_parameter = isinstance(weight, nn.Parameter)
        if fake and (is_parameter or not has_values(weight)):
            with fakes:
                values = torch.empty(weight.shape, dtype=weight.dtype, device=device)
        else:
            values = weight.detach().to(device) if fake else weight.detach()
        return nn.Parameter(values, weight.requires_grad) if is_parameter else values

    def forward() -> None:
        args, kwargs, target = call
        with ColocateMode(), counter.tally, counter:
            result = model(*args, **kwargs)
            result = loss_fn(result, *target) if loss_fn else result
        counter.note_saved()

    with suppress(Exception, Untraceable), swapped_weights(model, stand_in):
        call = inputs.detached().call()
        counter = _Counter({p: units[name] for name, p in model.named_parameters()}, fake)
        prober = Prober(StateWatcher.around(model, loss_fn, *inputs.constants.values()), device)
        prober.allows_extensions = not fake
        with prober.state.sandbox():
            prober.run_closure(forward, device)
        return counter
    return None


class _Tally(WorkTally):
    """Also answers the functions that read a fake tensor without an operator."""

    guess: Callable[[Any], Any]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS_VALUES and isinstance(args[0], compat.FakeTensor):
            return func(self.guess(args[0]), *args[1:], **kwargs or {})
        if func is Tensor.data_ptr and isinstance(args[0], compat.FakeTensor):
            raise Untraceable("takes the address of a fake tensor")
        return super().__torch_function__(func, types, args, kwargs)


class _Counter(compat.TorchDispatchMode):
    """Charges each operator to the unit whose weight was read last."""

    def __init__(self, units: Mapping[Tensor, int], fake: bool) -> None:
        super().__init__()
        self.counts = {0: UnitCount()}
        self.guesses = 0  # of values that a fake tensor does not have
        self.tally = _Tally(units)
        self.tally.guess = self._guess
        self._fake = fake
        self._units = {compat.storage_of(w): unit for w, unit in units.items() if _is_strided(w)}
        self._current = self.counts[0]
        self._allocated: dict[StorageWeakRef, tuple[UnitCount, int]] = {}
        self._flops = self._bytes = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "aten":  # it may run the user's Python, which has to be monitored
            result = op(*args, **kwargs)
        with ProfileHookPaused():
            if op.namespace == "aten":
                result = self._call(op, args, kwargs)
            self._charge(op, bind_arguments(op, args, kwargs), result)
        return result

    def note_saved(self) -> None:
        for storage, (count, nbytes) in self._allocated.items():
            count.saved_bytes += 0 if storage.expired() else nbytes

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return op(*args, **kwargs)
        except _NEEDS_VALUES:
            args, kwargs = map_leaves(self._guess, (args, kwargs))
            return op(*args, **kwargs)

    def _guess(self, item: Any) -> Any:
        """Values for a fake tensor: a mask hides nothing, and an index is valid."""
        if not isinstance(item, compat.FakeTensor):
            return item
        self.guesses += 1
        if self.guesses > _MOST_GUESSES:
            raise Untraceable("reads too many values")
        one = torch.tensor(item.dtype == torch.bool or item.is_floating_point(), device=item.device)
        return one.to(item.dtype).expand(item.shape)

    def _charge(self, op: Any, arguments: dict[str, Any], result: Any) -> None:
        read, made = (
            {compat.storage_of(t): t for t in leaves_of(item, Tensor) if _is_strided(t)}
            for item in (arguments, result)
        )
        if not made:
            return
        if weights := [storage for storage in read if storage in self._units]:
            self._current = self.counts.setdefault(self._units[weights[0]], UnitCount())
        count = self._current
        self.tally.work, before = count.work, count.work.flops
        self.tally.count(op, arguments, result)
        if count.work.flops and not before:
            count.dtype = next(iter(made.values())).dtype
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in read.values()):
            count.has_backward = True
            count.is_checkpointed |= compat.checkpoint_region() is not None
        if not count.input_bytes:
            older = (self._allocated.get(storage, (count, 0)) for storage in read)
            count.input_bytes = sum(nbytes for maker, nbytes in older if maker is not count)
        new = {s: t.untyped_storage().nbytes() for s, t in made.items() if s not in read}
        self._allocated.update({storage: (count, nbytes) for storage, nbytes in new.items()})
        count.largest_bytes = max(count.largest_bytes, sum(new.values()))
        self._flops += count.work.flops - before
        self._bytes += sum(new.values())
        if not self._fake and (self._flops > _MOST_FLOPS or self._bytes > _MOST_BYTES):
            raise Untraceable("is too large to run for its costs")


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided
