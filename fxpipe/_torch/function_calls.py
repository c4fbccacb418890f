"""These have moved to `patches.py`."""

from fxpipe._torch.patches import (
    intercept_function_apply,  # noqa: F401  MOVED
    original_function_apply,  # noqa: F401  MOVED
)
