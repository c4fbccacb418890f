"""Writes the tape while a model is traced."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxpipe.ir.graph import AutogradFunctionCall, TensorMeta, map_leaves, value
from fxpipe.ir.pytree import Leaf, flatten
from fxpipe.ir.sizes import SizeSymbols, SymbolicSize, depends_on_data, expression
from fxpipe.state.call_stack import current_line
from fxpipe.tracer.proxy import Proxy, ProxyTracker
from fxpipe.tracer.replay.tape import (
    ArgumentSite,
    CallSignature,
    CapturedTensor,
    DynamicNumber,
    OpaqueCallKey,
    ReturnedArgument,
    ReturnedProxy,
    Tape,
    TapedCall,
    add_arguments,
    event_signature,
    mode_reader,
)


class TapeWriter:
    """Writes the tape of one attempt. The recorder calls `begin` and `end` around each call."""

    def __init__(
        self,
        tracker: ProxyTracker,
        symbols: SizeSymbols,
        device: torch.device,
        dynamic_sites: Container[ArgumentSite],
        has_whole_batch: bool,
    ) -> None:
        """Each number at one of the `dynamic_sites` becomes a symbol. `has_whole_batch` says
        whether a replay sees the sizes of the whole batch, and not those of one replica."""
        self.tape = Tape()
        self._tracker = tracker
        self._symbols = symbols
        self._read_modes = mode_reader(device)
        self._dynamic_sites = dynamic_sites
        self._has_whole_batch = has_whole_batch
        self.proxies = 0  # that the model has been given

    def add_proxy(self, proxy: Proxy) -> TensorMeta:
        """Gives the next `tape_index` to a proxy that the model is about to get."""
        proxy.tape_index = self.proxies
        self.proxies += 1
        meta = self._meta(proxy)
        if depends_on_data(meta.shape):
            self.tape.data_dependent.add(proxy.tape_index)
        return meta

    def begin(self, func: Any, args: Any, kwargs: Any, module: str) -> tuple[TapedCall, Any, Any]:
        """The entry for a call, and the `args` and `kwargs` that the call is to be recorded with.

        In those, dynamic numbers are symbols and NumPy arrays are tensors.
        """
        signature = CallSignature(func, self._read_modes(), [], [])
        arguments = (*args, kwargs) if kwargs else args
        add_arguments(arguments, signature.kinds, signature.values, self.tape.objects)
        call = TapedCall(signature, module, current_line(), self.proxies)
        original_values = list(signature.values)
        positions = itertools.count()

        def generalise(leaf: Any) -> Any:
            index = next(positions)
            if type(leaf) is not Proxy and call.site(index) in self._dynamic_sites:
                return self._make_dynamic(call, index, leaf)
            if type(leaf) is np.ndarray and _is_torch_function(func):
                leaf = torch.from_numpy(leaf.copy())
                signature.values[index] = (id(leaf),)
                self.tape.objects[id(leaf)] = leaf
            return leaf

        generalised = map_leaves(generalise, (args, kwargs))
        if signature.values != original_values:
            args, kwargs = generalised
        return call, args, kwargs

    def end(self, call: TapedCall, result: Any) -> None:
        """Adds an entry from `begin` to the tape, with its result."""
        signature, calls = call.signature, self.tape.calls
        leaves, spec = flatten(result)
        has_tensors = signature.has_tensors or any(isinstance(leaf, Tensor) for leaf in leaves)
        if not has_tensors and _is_torch_function(signature.func):
            self.tape.tensorless.add(signature.func)  # such as a change of mode
            return
        if calls and signature.repeats(calls[-1].signature):
            return
        call.leaves = tuple(self._result_leaf(leaf, signature) for leaf in leaves)
        is_new_proxy = isinstance(spec, Leaf) and isinstance(call.leaves[0], TensorMeta)
        call.result = None if is_new_proxy else spec
        self._append(call)

    def add_event(self, event: str, values: Iterable[Any], module: str) -> None:
        """Adds an event that has no result, such as `RETURNS`."""
        signature = event_signature(event, values, self.tape.objects)
        self._append(TapedCall(signature, module, None, self.proxies))

    def _append(self, call: TapedCall) -> None:
        call.signature.values[:] = map(self._capture, call.signature.values)
        self.tape.calls.append(call)

    def _make_dynamic(self, call: TapedCall, index: int, leaf: Any) -> Any:
        """Returns a symbolic number for an argument, if it is a number that can become one."""
        given = call.signature.values[index]
        if type(given) in (int, float):
            result = symbol = self._symbols.new_number(given)
            factor = 1
        elif type(leaf) is torch.SymFloat and self._has_whole_batch:  # as in `beta / len(x)`
            symbol = self._symbols.new_number(1.0)
            result = leaf * symbol
            factor = given.expr
        else:
            return leaf
        name = expression(symbol).name
        call.signature.values[index] = DynamicNumber(name, factor)
        self.tape.dynamic_numbers[name] = call
        return result

    def _result_leaf(self, leaf: Any, signature: CallSignature) -> Any:
        """What a replay needs to rebuild one tensor or size of a result."""
        if type(leaf) is Proxy:
            is_new = leaf.tape_index < 0
            return (
                self.add_proxy(leaf) if is_new else ReturnedProxy(leaf.tape_index, self._meta(leaf))
            )
        if isinstance(leaf, Tensor):
            return ReturnedArgument(signature.values.index((id(leaf),)))
        return leaf if depends_on_data([expression(leaf)]) else SymbolicSize(expression(leaf))

    def _meta(self, proxy: Proxy) -> TensorMeta:
        return value(self._tracker.track(proxy).node)

    def _capture(self, item: Any) -> Any:
        """Replaces a signature's value by a `CapturedTensor`, if it is such a tensor's id."""
        tensor = self.tape.objects[item[0]] if type(item) is tuple else None
        if not isinstance(tensor, Tensor) or isinstance(tensor, nn.Parameter):
            return item
        if id(tensor) not in self.tape.captured:
            name = str(self._tracker.track(tensor).weight)
            self.tape.captured[id(tensor)] = CapturedTensor(name, tensor)
        return self.tape.captured[id(tensor)]


def _is_torch_function(func: Any) -> bool:
    """The others run the user's code, which gets its arguments as they are."""
    return not isinstance(func, (AutogradFunctionCall, OpaqueCallKey))
