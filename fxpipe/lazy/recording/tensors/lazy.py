"""The tensors that the model's Python holds in place of those that are not computed yet."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.ir.graph import ROOT, TensorMeta, Untraceable, leaves_of, where
from fxpipe.lazy.recording.local import LocalEvaluator, run_calls
from fxpipe.lazy.recording.tensors.aliasing import TensorState
from fxpipe.state.call_stack import current_line
from fxpipe.tracer.replay.overrides import TensorStandIn
from fxpipe.tracer.special_functions import SHAPE_QUERIES


class LazyTensor(TensorStandIn):
    """It has a shape, strides, a type and a device, but no data. It is no fake tensor, so libraries
    take their ordinary paths."""

    lazy_state: TensorState
    __torch_function__ = compat.disabled_torch_function

    @staticmethod
    def of(state: TensorState, meta: TensorMeta, device: torch.device) -> LazyTensor:
        start = 0 if state.geometry is None else state.geometry.start
        tensor = compat.make_wrapper_subclass(
            LazyTensor, meta.shape, meta.stride, start, None, meta.dtype, torch.strided, device,
            False, meta.requires_grad,
        )  # fmt: skip
        compat.refuse_data_pointer(tensor)  # or a C++ extension would write to address 0
        tensor.lazy_state = state
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise Untraceable("uses a tensor in another thread", place=where(ROOT, current_line()))

    def postpone(self) -> None:
        """For a tensor that outlives its recording without being computed."""
        self.__class__ = PostponedTensor

    def become(self, tensor: Tensor) -> None:
        """Turns into an ordinary tensor, for whatever holds it."""
        compat.swap_contents(
            self, tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()
        )
        del self.lazy_state
        self.__class__ = Tensor  # type: ignore[assignment]


class PostponedTensor(LazyTensor):
    """A lazy tensor that its recording has left in a cache or the like. The next recording that
    uses it takes it over. Any other use computes it, in this process."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func not in SHAPE_QUERIES:
            for tensor in postponed_in((args, kwargs)):
                with compat.without_subclass_functions():
                    device = tensor.device
                value = tensor.lazy_state.value
                assert value is not None
                tensor.become(*run_calls([value], LocalEvaluator().fetch, device))
            return func(*args, **(kwargs or {}))
        with compat.without_subclass_functions():
            return func(*args, **(kwargs or {}))


def postponed_in(arguments: Any) -> list[PostponedTensor]:
    return list({id(each): each for each in leaves_of(arguments, PostponedTensor)}.values())
