"""Four accelerators, sim:0 to sim:3, that compute on the CPU and enforce CUDA's and NCCL's rules.

See docs/testing.md. Importing this package changes nothing; `install` changes the whole process.
"""

from tests.simulated.device import DEVICES, install, installed, limit_memory, own_device
from tests.simulated.report import Report, checked, watch
from tests.simulated.transport import BACKEND, break_link, communicators, stall_link
from tests.simulated.triton_like import launch

__all__ = [
    "BACKEND",
    "DEVICES",
    "Report",
    "break_link",
    "checked",
    "communicators",
    "install",
    "installed",
    "launch",
    "limit_memory",
    "own_device",
    "stall_link",
    "watch",
]
