"""A copy of a tensor, from which a write or an assignment to its `.data` can be undone."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe._torch.remote_parameters import has_values, is_plain
from fxpipe.comm.backend import raw_bytes


class TensorBackup(NamedTuple):
    """A tensor, and the memory and values that it had."""

    tensor: Tensor
    view: Tensor  # of that memory
    values: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> TensorBackup:
        return cls(tensor, tensor.data, tensor.data.clone())

    @property
    def is_intact(self) -> bool:
        """Whether the tensor has the same memory and the same bits as before."""
        in_place = view_key(self.tensor) == view_key(self.view)
        return in_place and torch.equal(raw_bytes(self.view), raw_bytes(self.values))

    def restore(self) -> None:
        if self.is_intact:  # it may not even be writable
            return
        with torch.inference_mode(self.view.is_inference()):
            self.view.data.copy_(self.values)
            if view_key(self.tensor) != view_key(self.view):
                self.tensor.data = self.view


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor's values lie in this process, in one strided block of memory."""
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    return is_plain(tensor) and has_values(tensor) and is_strided


def view_key(tensor: Tensor) -> Hashable:
    """Equal for tensors that read the same memory in the same way."""
    return compat.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
