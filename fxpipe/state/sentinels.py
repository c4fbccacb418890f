"""Placeholders that take the place of Python values which traced code must not use.

Using one raises `Untraceable`, so the module that does so becomes opaque and gets the real value.
"""

from __future__ import annotations

import threading
from typing import Any, NoReturn

from fxpipe.ir.graph import Untraceable
from fxpipe.ir.pytree import Sealed


class VolatileSentinel(Sealed):
    """Replaces a value that an opaque module writes during the step.

    Traces and replays run before the step, so they would read the value of the step before.
    """

    def __init__(self, hidden: Any, name: Any) -> None:
        self.hidden = hidden
        self.name = name

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Untraceable(f"reads {self.name!r}, which changes from step to step")

    __getattr__ = __call__ = __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = refuse
    __int__ = __float__ = __index__ = __format__ = __str__ = __neg__ = __abs__ = refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = refuse
    __class__ = property(refuse)  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise Untraceable("reads a value that changes from step to step")


class IteratorSentinel(Sealed):
    """Replaces an iterator during a run that may be undone, since iterators cannot be rewound.

    Other threads, such as a data loader's, still reach the real iterator through it.
    """

    def __init__(self, hidden: Any) -> None:
        self.hidden = hidden
        self._thread = threading.get_ident()

    def _real_iterator(self) -> Any:
        if threading.get_ident() == self._thread:
            raise Untraceable("advances an iterator")
        return self.hidden

    def __iter__(self) -> IteratorSentinel:
        return self

    def __next__(self) -> Any:
        return next(self._real_iterator())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real_iterator(), name)
