"""How tensors travel between ranks, and how a rank learns that another has failed."""

from fxpipe.comm.backend import Aborted, Backend, Endpoint, Manifest, Message, Receipt
from fxpipe.comm.distributed import TorchDistributed
from fxpipe.comm.faults import RankFailure
from fxpipe.comm.in_process import InProcess
from fxpipe.comm.log import Log
from fxpipe.comm.registry import register_backend

__all__ = [
    "Aborted",
    "Backend",
    "Endpoint",
    "InProcess",
    "Log",
    "Manifest",
    "Message",
    "RankFailure",
    "Receipt",
    "TorchDistributed",
    "register_backend",
]
