"""Pipeline parallelism for any PyTorch model, in one line: `pipe = auto_pipeline(model)`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxpipe.api import auto_pipeline, make_plan, recommend
    from fxpipe.comm import RankFailure
    from fxpipe.layer_list import LayerSpec, TiedLayerSpec
    from fxpipe.opaque.declared.registry import declare_rows
    from fxpipe.options import Options
    from fxpipe.partition.hardware.devices import Cluster, Device, Link
    from fxpipe.partition.plan import Plan
    from fxpipe.runtime.params.scaler import GradScaler
    from fxpipe.runtime.pipeline import Pipeline
    from fxpipe.storage.loading.stored_weights import Weights

__all__ = [
    "Cluster",
    "Device",
    "GradScaler",
    "LayerSpec",
    "Link",
    "Options",
    "Pipeline",
    "Plan",
    "RankFailure",
    "TiedLayerSpec",
    "Weights",
    "auto_pipeline",
    "declare_rows",
    "make_plan",
    "recommend",
]

_HOMES = {
    **dict.fromkeys(("auto_pipeline", "make_plan", "recommend"), "api"),
    **dict.fromkeys(("Cluster", "Device", "Link"), "partition.hardware.devices"),
    "declare_rows": "opaque.declared.registry",
    "Options": "options",
    "RankFailure": "comm",
    **dict.fromkeys(("LayerSpec", "TiedLayerSpec"), "layer_list"),
    "GradScaler": "runtime.params.scaler",
    "Weights": "storage.loading.stored_weights",
    "Plan": "partition.plan",
    "Pipeline": "runtime.pipeline",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that reading a plan or using a kernel does not load the tracer."""
    if name not in _HOMES:
        raise AttributeError(f"module 'fxpipe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fxpipe.{_HOMES[name]}"), name)
