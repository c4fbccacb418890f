"""How tensors travel between ranks, and how a rank learns that another has failed."""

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
