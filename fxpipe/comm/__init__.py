"""Communication between ranks, and the detection of a rank's failure.

The rest of fxpipe talks through a `Group` (`group.py`, `distributed_group.py`). A group sends its
tensors through a `Backend` (`backend.py`), which users may supply. The names below are those that a
backend's author or a training script needs.
"""

from fxpipe.comm.backend import Aborted, Backend, Endpoint, Message, MessageSpec, PendingReceive
from fxpipe.comm.c10d.point_to_point import TorchDistributed
from fxpipe.comm.failures.diagnosis import RankFailure
from fxpipe.comm.in_process import InProcess
from fxpipe.comm.log import Log
from fxpipe.comm.registry import register_backend

__all__ = [
    "Aborted",
    "Backend",
    "Endpoint",
    "InProcess",
    "Log",
    "Message",
    "MessageSpec",
    "PendingReceive",
    "RankFailure",
    "TorchDistributed",
    "register_backend",
]
