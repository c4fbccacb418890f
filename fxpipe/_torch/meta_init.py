"""Builds modules with their parameters on the meta device, while other tensors keep their values.

`torch.device("meta")` would also empty the buffers and constants, which tracing reads.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fxpipe._torch import patches


class MetaParameters:
    """Replaces parameters by copies on the meta device. Tied parameters get the same copy.

    Lazy parameters, and those for which `keep` is true, stay as they are.
    """

    def __init__(self, keep: Callable[[nn.Parameter], bool] = lambda parameter: False) -> None:
        self._keep = keep
        self._copies = WeakIdKeyDictionary()

    def replacement(self, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta or nn.parameter.is_lazy(parameter) or self._keep(parameter):
            return parameter
        if parameter not in self._copies:
            copy = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            vars(copy).update(vars(parameter))
            self._copies[parameter] = copy
        return self._copies[parameter]

    @contextmanager
    def on_registration(self) -> Iterator[None]:
        """Replaces each parameter as soon as this thread assigns it to a module."""
        thread = threading.current_thread()

        def hook(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
            return self.replacement(parameter) if threading.current_thread() is thread else None

        with patches.on_parameter_registration(hook):
            yield
