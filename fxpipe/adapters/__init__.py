"""Runs our stages on other engines. Each engine is imported only when its adapter is called."""

from fxpipe.adapters.deepspeed import to_deepspeed
from fxpipe.adapters.onnx import to_onnx
from fxpipe.adapters.torch_pipelining import to_torch_pipelining

__all__ = ["to_deepspeed", "to_onnx", "to_torch_pipelining"]
