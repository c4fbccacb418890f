"""What one attempt at tracing hands on to the next."""

from __future__ import annotations

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from fxpipe.opaque.op_inference import InferredOp
from fxpipe.state.containers import StateAddress
from fxpipe.tracer.shortcuts import CallStack


@dataclass(kw_only=True)
class RestartState:
    """What the attempts so far have found out. One that adds to it is followed by another.

    It lasts for one call of `trace`. `TracingHints` has what lasts from one trace to the next.
    """

    opaque: dict[str, str] = field(default_factory=dict)  # module path -> why
    volatile: set[StateAddress] = field(default_factory=set)  # state that opaque modules write
    suspects: set[StateAddress] = field(default_factory=set)  # whoever writes these must be opaque
    looping: set[type] = field(default_factory=set)  # classes of modules that make too many calls
    unrolls: bool = False  # those cannot be opaque, so they are traced however long it takes
    probed: set[Any] = field(default_factory=set)  # functions with no form for symbolic sizes
    inferred: dict[Any, InferredOp] = field(default_factory=dict)  # what probes found, by call
    declined: Collection[CallStack] | None = None  # fake checks that are told "fake"; None for all

    def fork(self, **changes: Any) -> RestartState:
        """A copy for attempts that may be thrown away. It shares only what probes find."""
        own = {name: copy(item) for name, item in vars(self).items() if name != "inferred"}
        return replace(self, **own | changes)
