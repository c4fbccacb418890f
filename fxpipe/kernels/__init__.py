"""Slice, join, pack and unpack many tensors for the price of one kernel launch.

Each operation describes its work as strided copies (`jobs`), and one Triton kernel performs them
all (`launch`, `table`, `kernel`). Wherever that kernel cannot run, or would be slower, torch gives
the same result. Triton is imported only when a GPU could use it, and need not be installed.
"""

from fxpipe.kernels.launch import launch_count
from fxpipe.kernels.packing import Layout, pack, unpack
from fxpipe.kernels.slicing import concat, split

__all__ = ["Layout", "concat", "launch_count", "pack", "split", "unpack"]
